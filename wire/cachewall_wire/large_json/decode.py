"""Decoding JSON, in pieces where it is large.

A pattern finds a run of whole items in an array or an object, and msgspec decodes the run. An item that is too large
for one run is opened and treated in the same way, and a long string is cut between two of its characters.
"""

import re
from functools import cache
from sys import getsizeof
from typing import Any, NamedTuple, TypeVar

import msgspec

from cachewall_wire.large_json.types import field_types, item_type, struct_in
from cachewall_wire.long_job import checkpoint, in_long_job, note_piece

Decoded = TypeVar("Decoded")

WHOLE_BYTES = 256 * 1024  # A document up to this size is decoded in one call.
ANY = msgspec.json.Decoder()

_RUN_BYTES = 48 * 1024
_STRING_PIECE_BYTES = 64 * 1024
_RUN_DEPTH = 12  # An item that nests deeper is opened, as a large one is.

# What decoded values take, beside the text in them.
_VALUE_BYTES = 40
_CONTAINER_BYTES = 96
_MEMBER_BYTES = 64  # more, for a key and its place in a dictionary


def _any_number_of(pattern: bytes) -> bytes:
    """Repeat a pattern, and never give a repetition back."""
    return rb"(?>(?:%b)*)" % pattern


def _run_pattern() -> bytes:
    """Return the pattern of whole items, each with its comma or before a closing bracket. It checks no syntax."""
    inside = rb'[^"\[\]{}]+|%b' % _STRING
    container = rb"[\[{]%b[\]}]" % _any_number_of(inside)
    for _ in range(_RUN_DEPTH):
        container = rb"[\[{]%b[\]}]" % _any_number_of(inside + b"|" + container)
    item = _any_number_of(rb'[^"\[\]{},]+|%b|%b' % (_STRING, container))
    return _any_number_of(item + b",") + rb"(?:%b(?=[\]}]))?" % item


_STRING = rb'"%b"' % _any_number_of(rb'[^"\\]+|\\.')
_RUN = re.compile(_run_pattern(), re.DOTALL)
_STRINGS = re.compile(_STRING, re.DOTALL)
# Whole characters of a string. It never stops inside an escape, or between the two escapes of a surrogate pair.
_CHARACTERS = re.compile(_any_number_of(rb'[^"\\]+|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....'))
_BLANKS = re.compile(rb"[ \t\r\n]*")
_SCALAR = re.compile(rb"[^ \t\r\n,\]}]*")
_BYTE_NUMBER = re.compile(r"(?<=\(byte )\d+")


class PieceError(msgspec.DecodeError):
    """A large document is malformed, and this is the piece that showed it."""

    def __init__(self, message: str, piece: bytes) -> None:
        super().__init__(message)
        self.piece = piece


class TooManyValuesError(msgspec.DecodeError):
    """A document has more values than its limits allow."""


class ValueLimits(NamedTuple):
    """The most that a document may hold."""

    values: int
    containers: int  # objects and arrays


def decode_json(
    data: bytes, decoder: msgspec.json.Decoder[Decoded] = ANY, limits: ValueLimits | None = None
) -> Decoded:
    """Decode a document as `decoder` would, with the same kinds of error. A long job is charged for its memory."""
    if len(data) <= WHOLE_BYTES:
        if in_long_job():  # It may keep any number of small documents.
            note_piece(None, _VALUE_BYTES * data.count(b",") + _CONTAINER_BYTES * _count_containers(data))
        return decoder.decode(data)
    value: Decoded = _Reader(data, limits).read_document(decoder.type)
    return value


class _Reader:
    """Reads one large document from its start to its end."""

    def __init__(self, data: bytes, limits: ValueLimits | None) -> None:
        self._data = data
        self._limits = limits
        self._position = 0
        self._values = 0
        self._containers = 0

    def read_document(self, expected: Any) -> Any:
        value = self._read_value(expected)
        if self._peek():
            raise self._malformed("trailing characters")
        return msgspec.convert(value, expected)

    def _read_value(self, expected: Any) -> Any:
        """Read a value. The items of its arrays get their types, and the caller checks the rest."""
        first = self._peek()
        if first == b"[":
            return self._read_array(item_type(expected))
        if first == b"{":
            return self._read_object(expected)
        if first == b'"':
            return self._read_string()
        return self._decode_up_to(self._end_of(_SCALAR, _RUN_BYTES), b"", b"", ANY)

    def _read_array(self, expected_item: Any) -> list[Any]:
        items: list[Any] = []
        has_more = self._open(b"]")
        while has_more:
            run = self._read_run(b"[", b"]", _list_decoder(expected_item))
            if run is None:
                items.append(self._read_value(expected_item))
            else:
                items += run
            has_more = self._pass_separator(b"]")
        return items

    def _read_object(self, expected: Any) -> Any:
        struct = struct_in(expected)
        types = field_types(struct) if struct else {}
        members: dict[str, Any] = {}
        has_more = self._open(b"}")
        while has_more:
            run = self._read_run(b"{", b"}", ANY)
            if run is None:
                key = self._read_key()
                run = {key: self._read_value(types.get(key, Any))}
            if struct:
                run = {key: run[key] for key in types if key in run}
            members |= run
            has_more = self._pass_separator(b"}")
        return msgspec.convert(members, struct) if struct else members

    def _read_key(self) -> str:
        if self._peek() != b'"':
            raise self._malformed("object keys must be strings")
        key = self._read_string()
        if self._peek() != b":":
            raise self._malformed("expected ':'")
        self._position += 1
        return key

    def _read_run(self, opening: bytes, closing: bytes, decoder: msgspec.json.Decoder[Any]) -> Any:
        """Decode the whole items that come next, up to the comma or bracket after them. Returns None if none fits."""
        if self._peek() in (b"", b",", b"]", b"}"):
            raise self._malformed("expected a value")
        end = self._end_of(_RUN, _RUN_BYTES)
        if end == self._position:
            return None
        if self._data[end - 1 : end] == b",":
            end -= 1
        memory_bytes = self._measure_run(self._data[self._position : end], untyped=decoder is ANY)
        run = self._decode_up_to(end, opening, closing, decoder)
        note_piece(run, memory_bytes)
        return run

    def _read_string(self) -> str:
        data = self._data
        self._position += 1
        parts = []
        while data[self._position : self._position + 1] != b'"':
            end = self._end_of_string_piece()
            if end <= self._position:
                raise self._malformed("invalid escape or character in a string")
            part = self._decode_up_to(end, b'"', b'"', ANY)
            parts.append(part)
            note_piece(None, getsizeof(part))
        self._position += 1
        text = "".join(parts)
        copied_bytes = getsizeof(text) if len(parts) > 1 else 0
        note_piece(None, copied_bytes)
        return text

    def _end_of_string_piece(self) -> int:
        """Return where the string ends, or else a place some way ahead that is between two characters."""
        data = self._data
        end = min(self._position + _STRING_PIECE_BYTES, len(data))
        if data.find(b'"', self._position, end) >= 0 or data.find(b"\\", self._position, end) >= 0:
            end = self._end_of(_CHARACTERS, _STRING_PIECE_BYTES)
        for _ in range(3):
            if end < len(data) and data[end] & 0xC0 == 0x80:  # inside a character of UTF-8
                end -= 1
        return end

    def _open(self, closing: bytes) -> bool:
        """Move into an array or an object, and return whether anything is in it."""
        self._position += 1
        self._count(values=0, containers=1)
        note_piece(None, _CONTAINER_BYTES + _VALUE_BYTES)
        if self._peek() != closing:
            return True
        self._position += 1
        return False

    def _pass_separator(self, closing: bytes) -> bool:
        """Move past what follows an item, and return whether another comes."""
        separator = self._peek()
        if separator not in (b",", closing):
            raise self._malformed(f"expected ',' or '{closing.decode()}'")
        self._position += 1
        if separator == closing:
            return False
        self._count(values=1, containers=0)
        return True

    def _peek(self) -> bytes:
        """Move past blanks, and return the next byte, or none at the end."""
        while (end := self._end_of(_BLANKS, _RUN_BYTES)) > self._position:
            self._position = end
            checkpoint()
        return self._data[self._position : self._position + 1]

    def _end_of(self, pattern: re.Pattern[bytes], most_bytes: int) -> int:
        """Return where a match from the position ends, looking no more than `most_bytes` ahead."""
        match = pattern.match(self._data, self._position, self._position + most_bytes)
        return match.end() if match else self._position

    def _decode_up_to(self, end: int, opening: bytes, closing: bytes, decoder: msgspec.json.Decoder[Any]) -> Any:
        """Decode the bytes up to `end` between `opening` and `closing`, and move past them."""
        piece = b"".join((opening, self._data[self._position : end], closing))
        try:
            value = decoder.decode(piece)
        except msgspec.DecodeError as error:
            offset = self._position - len(opening)
            message = _BYTE_NUMBER.sub(lambda number: str(int(number[0]) + offset), str(error))
            raise PieceError(message, piece) from None
        self._position = end
        return value

    def _measure_run(self, run: bytes, *, untyped: bool) -> int:
        """Count a run's values towards the limits, and estimate the memory that they will take."""
        outside_strings = _STRINGS.sub(b"", run)
        commas = outside_strings.count(b",")
        containers = _count_containers(outside_strings)
        self._count(commas, containers)

        text_bytes = len(run) - len(outside_strings)
        if not run.isascii() or b"\\u" in run:
            text_bytes *= 4  # One emoji makes Python store every character of its string in four bytes.
        memory_bytes = text_bytes + (commas + 1) * _VALUE_BYTES + containers * _CONTAINER_BYTES
        if untyped:
            memory_bytes += outside_strings.count(b":") * _MEMBER_BYTES
        return memory_bytes

    def _count(self, values: int, containers: int) -> None:
        """Add to the document's totals, and raise `TooManyValuesError` if they pass its limits."""
        self._values += values
        self._containers += containers
        limits = self._limits
        if limits and (self._values > limits.values or self._containers > limits.containers):
            raise TooManyValuesError

    def _malformed(self, reason: str) -> PieceError:
        piece = self._data[self._position : self._position + 12]  # as long as a pair of surrogate escapes
        if not piece:
            return PieceError("Input data was truncated", piece)
        return PieceError(f"JSON is malformed: {reason} (byte {self._position})", piece)


def _count_containers(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")


@cache
def _list_decoder(expected_item: Any) -> msgspec.json.Decoder[Any]:
    if expected_item is Any:
        return ANY
    return msgspec.json.Decoder(list[expected_item])
