"""Estimating the tokens of a text without a tokenizer.

Texts may be megabytes long, so all the counting is done by `bytes.translate` and `bytes.count`, a slice at a time.
"""

import math
import string
from typing import NamedTuple

from cachewall.walls.slices import SLICE_LENGTH, encode, slices_of

_LETTERS = string.ascii_letters.encode()
_CONSONANTS = _LETTERS.translate(None, b"aeiouyAEIOUY")
_RARE_LETTERS = b"jqxzJQXZ"
_DIGITS = string.digits.encode()
_ASCII = bytes(range(128))


def _class_table(**classes: bytes) -> bytes:
    """Return a table that turns each byte into the one-letter name of its class, and any other byte into a space."""
    table = bytearray(b" " * 256)
    for name, members in classes.items():
        for byte in members:
            table[byte] = ord(name)
    return bytes(table)


_WORD_TABLE = _class_table(a=_LETTERS)
_CONSONANT_TABLE = _class_table(c=_CONSONANTS)
_CASE_TABLE = _class_table(a=string.ascii_lowercase.encode(), A=string.ascii_uppercase.encode())


class _ByteCounts(NamedTuple):
    """How many bytes of a text fall in each class. Each byte is in exactly one."""

    letters: int
    spaces: int
    digits: int
    signs: int
    non_ascii: int


def estimate_tokens(text: str) -> int:
    """Return an estimate that errs high on prose and code."""
    counts = _count_bytes(encode(text))
    tokens = counts.letters / 3 + counts.spaces / 16 + 1.25 * (counts.digits + counts.signs) + counts.non_ascii / 2
    return math.ceil(tokens)


def likely_tokens(text: str) -> int:
    """Return a close estimate for the hold, whose deadline must be neither short nor long."""
    data = encode(text)
    counts = _count_bytes(data)
    word_tokens = max(_word_tokens(data), counts.letters / 6)
    indents = _count_pattern(b"    ", data, None)
    return math.ceil(word_tokens + 0.6 * counts.digits + 0.8 * counts.signs + indents / 2 + counts.non_ascii / 2)


def _word_tokens(data: bytes) -> float:
    """Count a token for each word, and more for each sign of text that tokenizers split finely."""
    words = _count_pattern(b" a", data, _WORD_TABLE) + data[:1].isalpha()
    long_words = _count_pattern(b"a" * 11, data, _WORD_TABLE)
    consonant_runs = _count_pattern(b"cccc", data, _CONSONANT_TABLE)
    case_changes = _count_pattern(b"aA", data, _CASE_TABLE)
    rare_letters = _count_of(_RARE_LETTERS, data)
    return words + long_words + consonant_runs + 1.5 * case_changes + rare_letters


def _count_pattern(pattern: bytes, data: bytes, table: bytes | None) -> int:
    """Return `data.translate(table).count(pattern)`, for two different bytes or for a run of one."""
    if len(data) <= SLICE_LENGTH:
        return data.translate(table).count(pattern)
    count = 0
    started = b""  # how much of the pattern the last slice ended with
    for piece in slices_of(data):
        masked = started + piece.translate(table)
        count += masked.count(pattern)
        run_length = len(masked) - len(masked.rstrip(pattern[:1]))
        if pattern[0] != pattern[1]:
            run_length = min(run_length, 1)
        started = pattern[: run_length % len(pattern)]
    return count


def _count_bytes(data: bytes) -> _ByteCounts:
    if len(data) > SLICE_LENGTH:
        counts_by_slice = map(_count_bytes, slices_of(data))
        return _ByteCounts(*map(sum, zip(*counts_by_slice, strict=True)))
    non_letters = data.translate(None, _LETTERS)
    ascii_bytes = _count_of(_ASCII, non_letters)
    spaces = non_letters.count(b" ")
    digits = _count_of(_DIGITS, non_letters)
    return _ByteCounts(
        letters=len(data) - len(non_letters),
        spaces=spaces,
        digits=digits,
        signs=ascii_bytes - spaces - digits,
        non_ascii=len(non_letters) - ascii_bytes,
    )


def _count_of(members: bytes, data: bytes) -> int:
    if len(data) > SLICE_LENGTH:
        return sum(_count_of(members, piece) for piece in slices_of(data))
    return len(data) - len(data.translate(None, members))
