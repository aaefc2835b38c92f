"""Working on long texts a slice at a time.

One call into C keeps the interpreter until it returns, so even on a thread it stalls the event loop for that long.
"""

from collections.abc import Iterable, Iterator
from typing import AnyStr

from cachewall_wire.long_job import checkpoint

SLICE_LENGTH = 256 * 1024


def slices_of(text: AnyStr, start: int = 0) -> Iterator[AnyStr]:
    """Yield the text from `start` on, in slices that are quick to copy, encode or translate."""
    for offset in range(start, len(text), SLICE_LENGTH):
        checkpoint()
        yield text[offset : offset + SLICE_LENGTH]


def encode(text: str) -> bytes:
    """Return the text in UTF-8."""
    if len(text) <= SLICE_LENGTH:
        return text.encode()
    return b"".join([piece.encode() for piece in slices_of(text)])  # A long join of bytes lets other threads run.


def concatenate(pieces: Iterable[str]) -> str:
    """Join texts, none of which is much longer than a slice.

    `str.join` would copy them all in one call. CPython grows a string in place when nothing else refers to it.
    """
    joined = ""
    for piece in pieces:
        checkpoint()
        joined += piece
    return joined
