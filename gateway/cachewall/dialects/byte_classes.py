"""Finding which bytes of a text are in each of eight classes, with a few passes over it.

Each class comes out as one integer with a bit for each byte, so that a pattern is found by shifting and masking, and
counted by `int.bit_count`. That is several times as fast as `bytes.count` for each pattern.
"""

from collections.abc import Sequence

from cachewall.walls.slices import SLICE_LENGTH

CLASSES = 8
MAX_BYTES = 2 * SLICE_LENGTH

_SHORT_BYTES = 400  # Up to here, packing the bits costs more than it saves.


def _repeated(byte: int) -> int:
    return int.from_bytes(bytes([byte]) * (MAX_BYTES // CLASSES), "little")


def _swaps() -> list[tuple[int, int, int, int]]:
    """List the steps that transpose a matrix of 8 by 8 bits: the two rows, their distance, and the bits to swap."""
    swaps = []
    for distance, byte in ((4, 0b00001111), (2, 0b00110011), (1, 0b01010101)):
        mask = _repeated(byte)
        swaps += [(row, row + distance, distance, mask) for row in range(CLASSES) if not row & distance]
    return swaps


_SWAPS = _swaps()


def class_table(classes: Sequence[bytes]) -> bytes:
    """Return a table that turns a byte into flags: bit N is set if it is a member of class N."""
    table = bytearray(256)
    for index, members in enumerate(classes):
        for byte in members:
            table[byte] |= 1 << index
    return bytes(table)


def positions(data: bytes, table: bytes) -> tuple[list[int], int, int]:
    """Return the positions of each class of the table, the positions of all bytes, and the width of a position.

    Byte N of `data` is in a class if that class's integer has bit N times the width set.
    """
    if len(data) > MAX_BYTES:
        raise ValueError("a long text must be taken a slice at a time")
    flags = data.translate(table)
    if len(data) > _SHORT_BYTES:
        return _transposed(flags), (1 << len(data)) - 1, 1
    every_byte = int.from_bytes(b"\x01" * len(data), "little")
    all_flags = int.from_bytes(flags, "little")
    return [(all_flags >> index) & every_byte for index in range(CLASSES)], every_byte, CLASSES


def _transposed(flags: bytes) -> list[int]:
    """Pack each class's flags with no gaps. Eight bytes in a row make a matrix of bits, and all are turned at once."""
    rows = [int.from_bytes(flags[row::CLASSES], "little") for row in range(CLASSES)]
    for upper, lower, distance, mask in _SWAPS:
        differences = ((rows[upper] >> distance) ^ rows[lower]) & mask
        rows[lower] ^= differences
        rows[upper] ^= differences << distance
    return rows
