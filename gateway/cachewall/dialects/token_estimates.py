"""Estimating the tokens of a text without a tokenizer.

Texts may be megabytes long, so all the counting is done by `bytes.translate` and `bytes.count`.
"""

import math
import string
from typing import NamedTuple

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
    counts = _count_bytes(text.encode())
    tokens = counts.letters / 3 + counts.spaces / 16 + 1.25 * (counts.digits + counts.signs) + counts.non_ascii / 2
    return math.ceil(tokens)


def likely_tokens(text: str) -> int:
    """Return a close estimate for the hold, whose deadline must be neither short nor long."""
    data = text.encode()
    counts = _count_bytes(data)
    word_tokens = max(_word_tokens(data), counts.letters / 6)
    indents = data.count(b"    ")
    return math.ceil(word_tokens + 0.6 * counts.digits + 0.8 * counts.signs + indents / 2 + counts.non_ascii / 2)


def _word_tokens(data: bytes) -> float:
    """Count a token for each word, and more for each sign of text that tokenizers split finely."""
    masked_words = (b" " + data).translate(_WORD_TABLE)
    words = masked_words.count(b" a")
    long_words = masked_words.count(b"a" * 11)
    consonant_runs = data.translate(_CONSONANT_TABLE).count(b"cccc")
    case_changes = data.translate(_CASE_TABLE).count(b"aA")
    rare_letters = _count_of(_RARE_LETTERS, data)
    return words + long_words + consonant_runs + 1.5 * case_changes + rare_letters


def _count_bytes(data: bytes) -> _ByteCounts:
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
    return len(data) - len(data.translate(None, members))
