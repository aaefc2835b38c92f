"""How a canary may be written in a text.

A model may repeat one in upper case, with lookalike letters, or with spaces and punctuation between its characters. To
find it quickly, a text is first reduced to its *letters*: its ASCII letters and digits in lower case, without escapes.
"""

import re
import string
from collections.abc import Iterator
from functools import lru_cache
from itertools import compress

from cachewall.walls.canary import CANARY_LENGTH, CANARY_PREFIX, key_digits
from cachewall.walls.keyring import Keyring
from cachewall_wire.long_job import checkpoint

# What may stand between two characters of a canary. The escapes are for JSON inside a tool's arguments.
_MAX_SEPARATORS = 32
_ESCAPES = (rb"\n", rb"\r", rb"\t")
_GAP = rf"(?:\\[nrt]|[\W_]){{0,{_MAX_SEPARATORS}}}+"
_ONLY_A_GAP = re.compile(_GAP)
# `re` is much quicker at a gap that has no escape or underscore, so that is tried first.
_NEXT_LETTER = rf"(?:[^\w\\]{{0,{_MAX_SEPARATORS}}}+[0-9a-zA-Z]|{_GAP}[0-9a-zA-Z])"
_SPELT_OUT = re.compile(f"{_NEXT_LETTER}++")
_UNFINISHED_CANARY = re.compile(rf"[zZ](?:{_GAP}[qQ](?:{_GAP}[xX]{_NEXT_LETTER}*+)?)?({_GAP})\Z")

MAX_WRITTEN_LENGTH = CANARY_LENGTH + (CANARY_LENGTH - 1) * _MAX_SEPARATORS * len(r"\n")
SCAN_SLICE_LENGTH = 32768

_PREFIX = CANARY_PREFIX.encode()
_ALPHANUMERIC = (string.ascii_letters + string.digits).encode()
_NOT_ALPHANUMERIC = bytes(range(256)).translate(None, _ALPHANUMERIC)
_LOWER_CASE = bytes(range(256)).lower()
_LOOKALIKES = bytes.maketrans(b"ilo", b"110")
_WITHOUT_LOOKALIKES = _LOWER_CASE.translate(_LOOKALIKES)
_IS_LETTER = bytes(byte in _ALPHANUMERIC for byte in range(256))


class Letters:
    """The letters of a slice of text, with lookalikes replaced, and where each stands in it."""

    __slots__ = ("_bytes", "letters")

    def __init__(self, text: str) -> None:
        self._bytes = _blank_escapes(text.encode("ascii", "replace"))  # one for each character
        self.letters = self._bytes.translate(_WITHOUT_LOOKALIKES, _NOT_ALPHANUMERIC)

    def positions(self) -> list[int]:
        """Return the position of each letter."""
        return list(compress(range(len(self._bytes)), self._bytes.translate(_IS_LETTER)))

    def possible_starts(self) -> Iterator[int]:
        """Yield, in order, each position from which the remaining letters are the first few of a canary."""
        last_letters = self.letters[1 - CANARY_LENGTH :]
        index = last_letters.find(b"z")
        while index >= 0:
            if _PREFIX.startswith(last_letters[index : index + len(_PREFIX)]):
                before, *_ = self._bytes.lower().rsplit(b"z", last_letters.count(b"z", index))
                yield len(before)
            index = last_letters.find(b"z", index + 1)


def unfinished_canary(text: str) -> re.Match[str] | None:
    """Match the longest end of a text that could be the start of a canary. Its group is the last gap."""
    if len(text) < CANARY_LENGTH:
        return _UNFINISHED_CANARY.search(text)
    for start in Letters(text).possible_starts():
        if match := _UNFINISHED_CANARY.match(text, start):
            return match
    return None


def is_spelt_out(text: str, start: int, end: int) -> bool:
    """Return whether a stretch between two letters has only letters and gaps such as a canary may have."""
    return _SPELT_OUT.fullmatch(text, start, end) is not None


def is_gap(text: str, start: int) -> bool:
    """Return whether the text from `start` on could stand between two characters of a canary."""
    return _ONLY_A_GAP.fullmatch(text, start) is not None


def letter_slices(encoded: bytes, before: bytes = b"", *, lookalikes: bool = True) -> Iterator[bytes]:
    """Yield the letters of encoded JSON in slices, which overlap so that each canary is whole in one.

    `before` has the letters that came before. Without `lookalikes`, those are left as they are.
    """
    table = _WITHOUT_LOOKALIKES if lookalikes else _LOWER_CASE
    start = 0
    while start < len(encoded):
        checkpoint()
        end = start + SCAN_SLICE_LENGTH
        if encoded[end - 1 : end + 1] in _ESCAPES:
            end += 1
        letters = before + _blank_escapes(encoded[start:end]).translate(table, _NOT_ALPHANUMERIC)
        yield letters
        before = letters[1 - CANARY_LENGTH :]
        start = end


@lru_cache(maxsize=64)
def candidate_pattern(keyring: Keyring) -> re.Pattern[bytes]:
    """Return a pattern for letters, which matches at each possible canary. Its group has the digits after `zqx`."""
    other_digits = CANARY_LENGTH - len(CANARY_PREFIX) - 1
    return re.compile(f"{CANARY_PREFIX}(?=([{key_digits(keyring)}].{{{other_digits}}}))".encode(), re.DOTALL)


def _blank_escapes(data: bytes) -> bytes:
    if ord("\\") in data:
        for escape in _ESCAPES:
            data = data.replace(escape, b"  ")
    return data
