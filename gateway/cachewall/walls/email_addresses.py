"""Finding e-mail addresses, in any script."""

import re
import struct
import sys
from collections.abc import Iterator
from functools import cache
from itertools import pairwise

from cachewall.walls.candidates import Search, Span, compile_re2, spans_of

EMAIL_HINT = r"[^\s]@[^\s@]+\."  # Every address has this in it.

_ADDRESS = r"[\pL\pN._%+-]+@[\pL\pN-]+(?:\.[\pL\pN-]+)*\.\pL{2,}"

# Python's `re` has no classes for Unicode's letters and numbers, and its tables may be older than RE2's. So it gets a
# copy of the text in which each character outside ASCII is replaced by a stand-in of the same length in UTF-8. Every
# byte of a stand-in shows whether it is for a letter, a number or something else.
_LETTER_STAND_INS = (b"\xc2\x80", b"\xe1\x80\x80", b"\xf1\x80\x80\x80")
_NUMBER_STAND_INS = (b"\xc3\x81", b"\xe2\x81\x81", b"\xf2\x81\x81\x81")
_OTHER_STAND_INS = (b"\xc4\x82", b"\xe3\x82\x82", b"\xf3\x82\x82\x82")
_LETTER_START = r"A-Za-z\xc2\xe1\xf1"
_LABEL = rf"{_LETTER_START}\x800-9\xc3\xe2\xf2\x81\-"
_LOCAL = rf"{_LABEL}._%+"
# It skips a word at a time, since a search that began again at each letter of a long word would be quadratic.
_NEXT_ADDRESS = re.compile(
    rf"[^{_LOCAL}]*+(?:[{_LOCAL}]++[^{_LOCAL}]++)*?"
    rf"([{_LOCAL}]++@[{_LABEL}]++(?:\.[{_LABEL}]++)*\.[{_LETTER_START}]\x80*+[{_LETTER_START}][{_LETTER_START}\x80]*+)"
    r"|.+".encode(),
    re.DOTALL,
)

_GIT_REMOTE = b"git@"
_DENSE_IMAGE_ENDINGS = frozenset(
    f"@{scale}x.{extension}".encode()
    for scale in range(10)
    for extension in ("png", "jpg", "jpeg", "webp", "gif", "svg")
)
_DOUBTFUL = r"\\|git@|@\dx\."  # Addresses near none of these need no second look.

# Blocks of code points, in each of which all have one length in UTF-8. The later planes have no letter or number.
_BLOCK_STARTS = (0x80, 0x800, *range(0x4000, 0x40001, 0x4000))


def email_addresses(data: bytes) -> Iterator[list[Span]]:
    """Yield the e-mail addresses, but for Git remotes and the names of images for dense screens."""
    for candidates in Search(_ADDRESS, _candidates_in_window).candidates(data):
        if not compile_re2(_DOUBTFUL).search(data, max(0, candidates[0][0] - 1), candidates[-1][1]):
            yield candidates
            continue
        spans = []
        for start, end in candidates:
            if start and data[start - 1] == ord("\\") and data[start] in b"nrt" and data[start + 1] != ord("@"):
                start += 1  # That letter belongs to an escape.
            if data.startswith(_GIT_REMOTE, start):
                continue
            # The ending of such an image's name has 7 or 8 bytes.
            if end - start > 7 and (
                data[end - 7 : end] in _DENSE_IMAGE_ENDINGS or data[end - 8 : end] in _DENSE_IMAGE_ENDINGS
            ):
                continue
            spans.append((start, end))
        yield spans


def _candidates_in_window(data: bytes, start: int, end: int) -> list[Span]:
    window = data[start:end]
    if not window.isascii():
        # A stray byte, as of a character that the window's end cuts, becomes a question mark.
        text = window.decode(errors="surrogateescape").encode(errors="replace").decode()
        window = text.translate(_stand_ins()).encode()
    return [(start + first, start + last) for first, last in spans_of(_NEXT_ADDRESS.finditer(window))]


@cache
def _stand_ins() -> str:
    """Return a table for `str.translate` that gives each character's stand-in, going by RE2's own classes."""
    pieces = ["".join(map(chr, range(_BLOCK_STARTS[0])))]
    for first, end in pairwise(_BLOCK_STARTS):
        code_points = struct.pack(f"<{end - first}I", *range(first, end))
        block = code_points.decode("utf-32-le", "surrogatepass").encode(errors="surrogatepass")
        width = len(block) // (end - first)
        stand_ins = bytearray(_OTHER_STAND_INS[width - 2] * (end - first))
        for pattern, by_width in ((r"\pL+", _LETTER_STAND_INS), (r"\pN+", _NUMBER_STAND_INS)):
            for run in compile_re2(pattern).finditer(block):
                stand_ins[run.start() : run.end()] = by_width[width - 2] * (len(run[0]) // width)
        pieces.append(stand_ins.decode())
    pieces.append(_OTHER_STAND_INS[-1].decode() * (sys.maxunicode + 1 - _BLOCK_STARTS[-1]))
    return "".join(pieces)
