"""Estimating the tokens of a text without a tokenizer. `benchmarks/token_estimates.py` compares them with real ones."""

import math
import string
from operator import add, sub
from typing import NamedTuple

from cachewall.dialects.byte_classes import class_table, positions
from cachewall.walls.slices import SLICE_LENGTH, encode, slices_of

_LETTERS = string.ascii_letters.encode()
_TABLE = class_table(
    [
        _LETTERS,
        _LETTERS.translate(None, b"aeiouyAEIOUY"),  # consonants
        string.ascii_uppercase.encode(),
        b"jqxzJQXZ",  # rare letters
        string.digits.encode(),
        b" ",
        bytes(range(0x80, 0x100)),  # beyond ASCII
        bytes(range(0xE3, 0x100)),  # the first byte of a Chinese, Japanese or Korean character, or of an emoji
    ]
)
_LONG_WORD_LETTERS = 11
_CONSONANT_RUN_LETTERS = 4
_INDENT_SPACES = 4
_LOOKBACK_BYTES = _LONG_WORD_LETTERS  # that any count needs before the byte at which it counts


class Estimates(NamedTuple):
    """The tokens of a text, by three measures."""

    low: int  # Even a tokenizer with a large vocabulary finds this many.
    likely: int  # as close as can be, for the hold, whose deadline must be neither short nor long
    high: int  # It errs high on prose and code.


class _Counts(NamedTuple):
    """What a text is made of. Each byte is in exactly one of the first five counts."""

    letters: int
    spaces: int
    digits: int
    signs: int  # and line breaks and tabs
    non_ascii_bytes: int
    wide_characters: int
    rare_letters: int
    case_changes: int  # from a small letter to a capital
    words: int
    other_pieces: int  # the runs of signs or of spaces, less those that a tokenizer may join to a word
    # A run counts its whole length, in bytes, once it is long enough.
    long_word_bytes: int
    consonant_run_bytes: int
    indent_bytes: int


def estimate_tokens(text: str) -> Estimates:
    """Estimate the tokens of a text, which may be megabytes long."""
    counts = _count_in_slices(encode(text))
    return Estimates(math.ceil(_low(counts)), math.ceil(_likely(counts)), math.ceil(_high(counts)))


def _low(counts: _Counts) -> float:
    """Count the pieces that a tokenizer cuts a text into before it looks them up, less those that it may join."""
    splits = 0.7 * counts.case_changes + counts.consonant_run_bytes / _CONSONANT_RUN_LETTERS
    word_tokens = max(0.9 * counts.words + splits, counts.letters / 14)
    other_tokens = 0.9 * counts.other_pieces + (counts.signs + counts.spaces) / 128
    return word_tokens + other_tokens + counts.digits / 3 + counts.non_ascii_bytes / 10 + counts.wide_characters / 5


def _likely(counts: _Counts) -> float:
    """Count a token for each word, and more for each sign of text that tokenizers split finely."""
    splits = counts.long_word_bytes / _LONG_WORD_LETTERS + counts.consonant_run_bytes / _CONSONANT_RUN_LETTERS
    splits += 1.5 * counts.case_changes + counts.rare_letters
    word_tokens = max(counts.words + splits, counts.letters / 6)
    return word_tokens + 0.6 * counts.digits + 0.8 * counts.signs + counts.indent_bytes / 8 + counts.non_ascii_bytes / 2


def _high(counts: _Counts) -> float:
    return counts.letters / 3 + counts.spaces / 16 + 1.25 * (counts.digits + counts.signs) + counts.non_ascii_bytes / 2


def _count_in_slices(data: bytes) -> _Counts:
    if len(data) <= SLICE_LENGTH:
        return _count(data)
    total = _count(b"")
    before = b""  # the end of the last slice, in which a word or a run may have begun
    for piece in slices_of(data):
        in_piece = map(sub, _count(before + piece), _count(before))
        total = _Counts(*map(add, total, in_piece))
        before = piece[-_LOOKBACK_BYTES:]
    return total


def _count(data: bytes) -> _Counts:
    """Count what a slice is made of. A shift by `width` moves each position to the byte after it."""
    classes, every_byte, width = positions(data, _TABLE)
    letters, consonants, capitals, rare_letters, digits, spaces, non_ascii, wide = classes
    signs = every_byte ^ (letters | digits | spaces | non_ascii)
    small_letters = letters ^ capitals
    lone_signs = signs & ~((signs | spaces) << width)
    joined_words = letters & ((lone_signs | non_ascii) << width)
    further_spaces = spaces & (spaces << width)
    other_pieces = _run_starts(signs, width) | _run_starts(further_spaces, width)
    return _Counts(
        letters.bit_count(),
        spaces.bit_count(),
        digits.bit_count(),
        signs.bit_count(),
        non_ascii.bit_count(),
        wide.bit_count(),
        rare_letters.bit_count(),
        (capitals & (small_letters << width)).bit_count(),
        _run_starts(letters, width).bit_count(),
        other_pieces.bit_count() - joined_words.bit_count(),
        _bytes_in_runs(letters, width, _LONG_WORD_LETTERS),
        _bytes_in_runs(consonants, width, _CONSONANT_RUN_LETTERS),
        _bytes_in_runs(spaces, width, _INDENT_SPACES),
    )


def _run_starts(members: int, width: int) -> int:
    return members & ~(members << width)


def _bytes_in_runs(members: int, width: int, least_length: int) -> int:
    """Count the bytes of a class that are in runs of `least_length` or more."""
    ends = members  # the positions that end `length` members in a row
    length = 1
    while 2 * length < least_length:
        ends &= ends << (length * width)
        length *= 2
    ends &= ends << ((least_length - length) * width)
    if not ends:
        return 0
    return ends.bit_count() + (least_length - 1) * _run_starts(ends, width).bit_count()
