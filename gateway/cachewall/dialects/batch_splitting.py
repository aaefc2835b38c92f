"""Splitting a batch into its requests or results as it is read, so that only one is in memory at a time."""

import codecs
import json
import re
from typing import NamedTuple

from cachewall_wire.errors import ApiError, invalid
from cachewall_wire.long_job import checkpoint

_REQUESTS_OPENING = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"requests"\s*:\s*\[')
_REQUESTS_CLOSING = re.compile(rb"\s*\]\s*\}\s*")
_NEXT_REQUEST = re.compile(rb"\s*+(,?)\s*+\{")
_UNTIL_BRACE_OR_STRING = re.compile(rb'[^"{}]*+')
_INSIDE_STRING = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)
_MAX_GAP_BYTES = 4096  # around the requests
_KEPT_START_BYTES = 4096
_NOT_REQUESTS = 'The request body must be {"requests": [...]}, with an object for each request and nothing else.'


class Item(NamedTuple):
    """One line or one element, still encoded. The first has the number 1."""

    number: int
    data: bytes
    is_cut: bool = False  # It was too large, and this is only its start.


class LineSplitter:
    """Splits JSON Lines. A blank line keeps its number, and is left out."""

    def __init__(self) -> None:
        self.pending = bytearray()  # the line that has not ended
        self.count = 0  # of the lines that have ended
        self._is_after_cr = False

    def feed(self, data: bytes) -> list[Item]:
        """Return the lines that `data` completes."""
        if self._is_after_cr:
            data = data.removeprefix(b"\n")
        self._is_after_cr = data.endswith(b"\r")
        items = []
        for piece in data.splitlines(keepends=True):
            checkpoint()
            self.pending += piece
            if piece.endswith((b"\n", b"\r")):
                items += self.finish()
        return items

    def finish(self) -> list[Item]:
        """Return the last line, which needs no line break."""
        self.count += 1
        line = bytes(self.pending).strip()
        self.pending.clear()
        return [Item(self.count, line)] if line else []


class CuttingLineSplitter(LineSplitter):
    """Splits JSON Lines, and keeps only the start of one that is over a limit."""

    def __init__(self, limit_bytes: int) -> None:
        super().__init__()
        self._limit_bytes = limit_bytes
        self._is_cut = False

    def feed(self, data: bytes) -> list[Item]:
        items = super().feed(data)
        if self._is_cut or len(self.pending) > self._limit_bytes:
            self._is_cut = True
            del self.pending[_KEPT_START_BYTES:]
        return items

    def finish(self) -> list[Item]:
        is_cut, self._is_cut = self._is_cut, False
        return [item._replace(is_cut=is_cut) for item in super().finish()]


class SavedLineSplitter(LineSplitter):
    """Splits JSON Lines as an editor or a shell may have saved them: in UTF-8 or UTF-16, with a mark or without."""

    _decoder: codecs.IncrementalDecoder | None = None

    def feed(self, data: bytes) -> list[Item]:
        if self._decoder is None:
            self._decoder = codecs.getincrementaldecoder(json.detect_encoding(data))("surrogateescape")
        try:
            return super().feed(self._decoder.decode(data).encode(errors="surrogateescape"))
        except UnicodeError:
            raise invalid(f"Line {self.count + 1} or a later one is not text. Save the file as UTF-8.") from None


class RequestSplitter:
    """Splits `{"requests": [...]}`. It only finds where each object ends, and leaves the rest to a JSON parser."""

    def __init__(self) -> None:
        self.pending = bytearray()
        self.count = 0  # of the requests that have ended
        self._has_opened = False
        self._position = 0  # in `pending`, up to which the present request has been looked at
        self._depth = 0  # of braces
        self._is_in_string = False

    def feed(self, data: bytes) -> list[Item]:
        """Return the requests that `data` completes. Raises `ApiError`."""
        self.pending += data
        items = []
        while (self._depth or self._start_request()) and self._find_end():
            self.count += 1
            items.append(Item(self.count, bytes(self.pending[: self._position])))
            del self.pending[: self._position]
        return items

    def finish(self) -> list[Item]:
        """Check that the body has ended as it should."""
        if self._depth:
            raise invalid(f"The request body ends inside request {self.count + 1}.")
        if not self._has_opened or not _REQUESTS_CLOSING.fullmatch(self.pending):
            raise self._not_requests()
        return []

    def _start_request(self) -> bool:
        """Drop all ahead of the next request, and return whether its start has come."""
        if not self._has_opened and (opening := _REQUESTS_OPENING.match(self.pending)):
            del self.pending[: opening.end()]
            self._has_opened = True
        start = _NEXT_REQUEST.match(self.pending) if self._has_opened else None
        if start is None:
            if len(self.pending) > _MAX_GAP_BYTES:
                raise self._not_requests()
            return False
        if bool(start[1]) != bool(self.count):  # A comma goes only between two.
            raise self._not_requests()
        del self.pending[: start.end() - 1]
        self._position = self._depth = 1
        return True

    def _find_end(self) -> bool:
        """Go on through the present request, and return whether it has ended."""
        while self._depth:
            checkpoint()
            pattern = _INSIDE_STRING if self._is_in_string else _UNTIL_BRACE_OR_STRING
            skipped = pattern.match(self.pending, self._position)
            self._position = skipped.end() if skipped else self._position
            sign = bytes(self.pending[self._position : self._position + 1])
            if sign == b'"':
                self._is_in_string = not self._is_in_string
            elif sign in (b"{", b"}"):
                self._depth += 1 if sign == b"{" else -1
            else:  # The data has run out, perhaps after a backslash.
                return False
            self._position += 1
        return True

    def _not_requests(self) -> ApiError:
        place = f" That is not so after request {self.count}." if self.count else ""
        return invalid(_NOT_REQUESTS + place, "requests")
