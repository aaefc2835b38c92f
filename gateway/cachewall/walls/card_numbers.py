"""Finding card numbers, with Luhn's check done for many numbers at once.

A long integer serves as a vector here, with one byte for each element. Adding two of them adds all their elements, and
a shift by eight bits moves each element to its neighbour's place. No element ever passes 255, so none carries.
"""

import re
import string
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate, compress, repeat
from operator import add

from cachewall.walls.candidates import Search, Span, compile_re2, window_search
from cachewall.walls.escapes import ESCAPE, escape_for_re
from cachewall_wire.long_job import checkpoint

MIN_DIGITS = 13
_MAX_DIGITS = 19
_FIRST_DIGITS = b"23456"  # which spares timestamps
_LONG_GROUPING = (4, 4, 4, 4, 3)
# At most one of these fits at any place.
_SHORT_GROUPINGS = ((4, 4, 4, 4), (4, 6, 5), (4, 6, 4), (4, 4, 4, 3), (4, 4, 4, 2), (4, 4, 4, 1))
_LONGEST_CARD_BYTES = 27
_LONGEST_FIVE_GROUPS_BYTES = 36
_FEW_NUMBERS = 8  # So many are checked one by one, and more as a vector.
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()

# Runs of groups are looked at one by one until they come close together, and then a window at a time.
_SEARCHES_PER_ROUND = 8
_DENSE_BYTES_PER_RUN = 256
_MIN_WINDOW_BYTES = 2048
_MAX_WINDOW_BYTES = 32768

_SEPARATOR = r"(?:[ -]|\x{a0})"
_SEPARATOR_FOR_RE = r"[ \-\xc2]\xa0?+"  # which in valid UTF-8 is the same, and is quicker than alternatives


def _table(values: dict[int, int]) -> bytes:
    """Return a table for `bytes.translate` that turns every other byte into zero."""
    return bytes(values.get(byte, 0) for byte in range(256))


def _flags(members: bytes) -> bytes:
    return _table(dict.fromkeys(members, 1))


_DIGITS = string.digits.encode()
_ALPHANUMERIC = _DIGITS + string.ascii_letters.encode()
NOT_DIGITS = bytes(range(256)).translate(None, _DIGITS)
_VALUE = _table(dict(zip(_DIGITS, range(10), strict=True)))
_DOUBLED_VALUE = _table(dict(zip(_DIGITS, (0, 2, 4, 6, 8, 1, 3, 5, 7, 9), strict=True)))  # the sum of its digits
_IS_PASSING_SUM = _flags(bytes(range(10, 256, 10)))  # A first digit is never 0, so neither is the sum.

# One bit for each thing that a byte may be, in this order.
_CLASSES = (
    _DIGITS,
    _FIRST_DIGITS,
    b" -",
    bytes(range(256)).translate(None, _ALPHANUMERIC),
    bytes(range(256)).translate(None, _ALPHANUMERIC + b"_"),
)
_CLASS_BITS = bytes(sum((byte in members) << bit for bit, members in enumerate(_CLASSES)) for byte in range(256))


def _vector(elements: bytes) -> int:
    return int.from_bytes(elements, "little")


def _ahead(vector: int, distance: int) -> int:
    """Return a vector that has, at each place, the element that lies `distance` places further on."""
    return vector >> 8 * distance if distance else vector


# Numbers that are written whole, or that follow an escape.


def _line_pattern(card: str) -> re.Pattern[bytes]:
    """Return a pattern that matches each line once, with a group that is empty unless the line starts with a card.

    In `card`, a space stands for any separator.
    """
    return re.compile(rf"(?:({card.replace(' ', _SEPARATOR_FOR_RE)})(?![\d.])|).*+\n".encode())


_WHOLE = rf"\d{{{MIN_DIGITS},{_MAX_DIGITS}}}"
_FRACTION = rf"\d+\.\d{{{MIN_DIGITS},}}"
_FRACTION_FOR_RE = rf"\d++\.\d{{{MIN_DIGITS},}}+"
_LEADING_CARDS = (
    _line_pattern(r"\d{4} \d{4} \d{4} \d{4} \d{3}"),  # the long grouping
    _line_pattern(rf"\d{{4}} (?:\d{{4}} \d{{4}} \d{{1,4}}|\d{{6}} \d{{4,5}})|{_WHOLE}"),  # the others, or none
)

# A fraction and a run of groups are matched too, since their digits start no number of their own.
_NUMBERS = Search(
    rf"(?:\b|_)(?:{_FRACTION}|{_WHOLE}|\d{{4}}(?:{_SEPARATOR}\d{{1,6}}){{2,}})\b",
    window_search(
        rf"(\d(?<![A-Za-z0-9]\d)(?:\d*+\.\d{{{MIN_DIGITS},}}+|\d{{{MIN_DIGITS - 1},{_MAX_DIGITS - 1}}}+"
        rf"|\d{{3}}(?:{_SEPARATOR_FOR_RE}\d{{1,6}}+){{2,}}))\b"
    ),
)
# This search is apart from the other, since an escape can take the first digits of a number.
_ESCAPED_NUMBERS = Search(
    rf"(?:{ESCAPE})({_FRACTION}|{_WHOLE}|\d{{4}}(?:{_SEPARATOR}\d{{1,6}}){{2,4}})\b",
    window_search(
        rf"(?:{escape_for_re(_MAX_DIGITS)})"
        rf"({_FRACTION_FOR_RE}|{_WHOLE}+|\d{{4}}(?:{_SEPARATOR_FOR_RE}\d{{1,6}}+){{2,4}})\b"
    ),
)
_WHOLE_HINT = rf"\d{{{MIN_DIGITS}}}"
_GROUPED_HINT = rf"\d{{4}}{_SEPARATOR}\d{{4,6}}{_SEPARATOR}\d{{4}}"
_RUN = rf"\d{{4}}(?:{_SEPARATOR}\d{{4,6}}){{2}}(?:{_SEPARATOR}\d{{1,6}}){{0,2}}\b"
CARD_HINT = f"{_WHOLE_HINT}|{_GROUPED_HINT}"  # Every card number has this in it.


def whole_cards(data: bytes) -> Iterator[list[Span]]:
    """Yield the card numbers that are written without separators."""
    if not compile_re2(_WHOLE_HINT).search(data):
        return
    for numbers in _NUMBERS.candidates(data):
        spans = []
        for start, end in numbers:
            if end - start <= _MAX_DIGITS + 1:
                if data[start] == ord("_"):
                    start += 1
                if MIN_DIGITS <= end - start <= _MAX_DIGITS and data[start] in _FIRST_DIGITS:
                    spans.append((start, end))
        texts = [data[start:end] for start, end in spans]
        are_whole = list(map(bytes.isdigit, texts))
        yield list(compress(compress(spans, are_whole), _pass_luhn(list(compress(texts, are_whole)))))


def escaped_cards(data: bytes) -> Iterator[list[Span]]:
    """Yield the card numbers, whole or in groups, that directly follow an escape."""
    for numbers in _ESCAPED_NUMBERS.candidates(data):
        yield _leading_cards(data, numbers)


def _leading_cards(data: bytes, numbers: list[Span]) -> list[Span]:
    """Return the card numbers with which these numbers, or runs of at most five groups, start."""
    starts = []
    lines = []
    for start, end in numbers:
        if MIN_DIGITS <= end - start <= _LONGEST_FIVE_GROUPS_BYTES and data[start] in _FIRST_DIGITS:
            starts.append(start)
            lines.append(data[start:end])
    if not lines:
        return []
    joined_lines = b"\n".join([*lines, b""])
    spans = []
    for pattern in _LEADING_CARDS:
        cards = pattern.findall(joined_lines)
        card_starts = compress(starts, cards)
        cards = list(filter(None, cards))
        passed = _pass_luhn([card.translate(None, NOT_DIGITS) for card in cards])
        for start, card in compress(zip(card_starts, cards, strict=True), passed):
            spans.append((start, start + len(card)))
    return sorted(spans)


def _pass_luhn(numbers: list[bytes]) -> bytes:
    """Return a byte for each number: 1 if it passes Luhn's check, or else 0."""
    if len(numbers) <= _FEW_NUMBERS:
        return bytes(
            sum(number[-1::-2].translate(_VALUE) + number[-2::-2].translate(_DOUBLED_VALUE)) % 10 == 0
            for number in numbers
        )
    rows = b"".join(map(bytes.zfill, numbers, repeat(_MAX_DIGITS)))
    values = (rows.translate(_VALUE), rows.translate(_DOUBLED_VALUE))
    sums = 0
    for column in range(_MAX_DIGITS):
        from_right = _MAX_DIGITS - 1 - column
        sums += _vector(values[from_right % 2][column::_MAX_DIGITS])
    return sums.to_bytes(len(numbers), "little").translate(_IS_PASSING_SUM)


# Numbers that are written in groups. In a long run of groups, one may start at each group.


def grouped_cards(data: bytes) -> Iterator[list[Span]]:
    """Yield the card numbers that are written in groups, which may have a date or a code beside them."""
    position = 0
    window_bytes = _MIN_WINDOW_BYTES
    while True:
        checkpoint()
        runs = _next_runs(data, position)
        yield _leading_cards(data, [(start, end) for start, end in runs if not data[start - 1 : start].isalnum()])
        if len(runs) < _SEARCHES_PER_ROUND:
            return
        round_start = position
        position = runs[-1][0] + 1
        if position - round_start > _SEARCHES_PER_ROUND * _DENSE_BYTES_PER_RUN:
            window_bytes = _MIN_WINDOW_BYTES
            continue
        end = position + window_bytes
        spans = _grouped_cards_in(data[position - 1 : end + _LONGEST_CARD_BYTES + 1], position - 1)
        yield spans[bisect_left(spans, (position, 0)) : bisect_left(spans, (end, 0))]
        position = end
        window_bytes = min(2 * window_bytes, _MAX_WINDOW_BYTES)


def _next_runs(data: bytes, position: int) -> list[Span]:
    """Return the next few runs of groups that start as a card number does. They may overlap."""
    runs: list[Span] = []
    while len(runs) < _SEARCHES_PER_ROUND and (run := compile_re2(_RUN).search(data, position)):
        runs.append(run.span())
        position = runs[-1][0] + 1
    return runs


def _grouped_cards_in(window: bytes, offset: int) -> list[Span]:
    """Return the spans of the grouped card numbers in a window that starts at `offset`."""
    if _NO_BREAK_SPACE not in window:
        return _GroupedDigits(window).cards(offset)
    pieces = window.split(_NO_BREAK_SPACE)
    spaces = list(accumulate([len(piece) + 1 for piece in pieces], initial=-1))[1:]
    spans = _GroupedDigits(b" ".join(pieces)).cards(0)
    # Each of those spaces stands for two bytes.
    return [
        (offset + start + bisect_left(spaces, start), offset + end + bisect_left(spaces, end)) for start, end in spans
    ]


class _GroupedDigits:
    """Tests every place in a text at once for the start of a grouped card number."""

    def __init__(self, text: bytes) -> None:
        self._text = b"\n" + text + b"\n"
        ones = _ones() & ((1 << 8 * len(self._text)) - 1)
        bits = _vector(self._text.translate(_CLASS_BITS))
        is_digit, is_first_digit, is_separator, is_not_alphanumeric, is_not_word = (
            (bits >> bit) & ones for bit in range(len(_CLASSES))
        )
        # By a group's length: where a separator is followed by just so many digits.
        self._has_group = {}
        digits_follow = is_separator
        for length in range(1, 7):
            digits_follow &= _ahead(is_digit, length)
            self._has_group[length] = digits_follow & _ahead(is_not_word, length + 1)
        # Every grouping starts with four digits. Places are counted from the byte before them.
        self._has_first_group = is_not_alphanumeric & _ahead(is_first_digit, 1)
        for distance in (2, 3, 4):
            self._has_first_group &= _ahead(is_digit, distance)
        self._group_sums: dict[tuple[int, bool], int] = {}

    def cards(self, offset: int) -> list[Span]:
        """Return the span of each card number, in order, with `offset` added."""
        if not self._has_first_group:
            return []
        return sorted(self._cards_of([_LONG_GROUPING], offset) + self._cards_of(_SHORT_GROUPINGS, offset))

    def _cards_of(self, groupings: Iterable[tuple[int, ...]], offset: int) -> list[Span]:
        """Return the spans of the card numbers in any of these groupings, no two of which fit at one place."""
        sums = 0
        lengths = 0
        for grouping in groupings:
            if fits := self._where_fits(grouping):
                sums |= self._luhn_sums(grouping) & (fits * 255)
                lengths |= fits * (sum(grouping) + len(grouping) - 1)
        if not sums:
            return []
        passed = sums.to_bytes(len(self._text), "little").translate(_IS_PASSING_SUM)
        if b"\x01" not in passed:
            return []
        gaps = passed.split(b"\x01")[:-1]
        starts = list(accumulate([len(gap) + 1 for gap in gaps], initial=offset - 1))[1:]
        card_lengths = (lengths & (_vector(passed) * 255)).to_bytes(len(self._text), "little").translate(None, b"\0")
        return list(zip(starts, map(add, starts, card_lengths), strict=True))

    def _where_fits(self, grouping: tuple[int, ...]) -> int:
        """Return a vector with a 1 before each run of digits that is grouped in this way."""
        fits = self._has_first_group
        distance = grouping[0] + 1
        for length in grouping[1:]:
            if not fits or not self._has_group[length]:
                return 0
            fits &= _ahead(self._has_group[length], distance)
            distance += length + 1
        return fits

    def _luhn_sums(self, grouping: tuple[int, ...]) -> int:
        """Return, for each place, Luhn's sum of the digits that would follow it in this grouping."""
        sums = 0
        distance = 1
        remaining_digits = sum(grouping)
        for length in grouping:
            sums += _ahead(self._group_sum(length, doubles_first=remaining_digits % 2 == 0), distance)
            distance += length + 1
            remaining_digits -= length
        return sums

    def _group_sum(self, length: int, *, doubles_first: bool) -> int:
        """Return, for each place, the sum of the `length` digits from there on, with every second one doubled."""
        key = (length, doubles_first)
        if key not in self._group_sums:
            if length == 1:
                self._group_sums[key] = _vector(self._text.translate(_DOUBLED_VALUE if doubles_first else _VALUE))
            else:
                head_length = length // 2
                head = self._group_sum(head_length, doubles_first=doubles_first)
                rest = self._group_sum(length - head_length, doubles_first=doubles_first == (head_length % 2 == 0))
                self._group_sums[key] = head + _ahead(rest, head_length)
        return self._group_sums[key]


@cache
def _ones() -> int:
    """Return a vector of ones that is longer than any window."""
    return _vector(b"\x01" * 2 * _MAX_WINDOW_BYTES)
