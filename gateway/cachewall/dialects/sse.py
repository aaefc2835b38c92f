"""An incremental parser of server-sent events: bytes in, events out, however the bytes are split."""

import codecs

from msgspec import Struct

from cachewall_wire.errors import ApiError

MAX_EVENT_BYTES = 32 * 1024 * 1024


class Event(Struct, frozen=True, gc=False):
    name: bytes
    data: bytes


class EventParser:
    def __init__(self, max_event_bytes: int = MAX_EVENT_BYTES) -> None:
        self._max_event_bytes = max_event_bytes
        self._partial = bytearray()  # the line that has not ended yet
        self._after_cr = False
        self._first_line = True
        self._name = b""
        self._data: list[bytes] = []
        self._size = 0

    def feed(self, chunk: bytes) -> list[Event]:
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        rest = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else b""
        if lines and (self._partial or self._first_line):
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
            if self._first_line:
                lines[0], self._first_line = lines[0].removeprefix(codecs.BOM_UTF8), False
        self._partial += rest
        events = []
        for line in lines:
            if not line:
                if self._data:
                    events.append(Event(self._name, b"\n".join(self._data)))
                self._name, self._data, self._size = b"", [], 0
                continue
            key, _, value = line.partition(b":")
            if key == b"data":
                self._data.append(value.removeprefix(b" "))
                self._size += len(line) + 64  # the list's own cost, so that empty lines count too
            elif key == b"event":
                self._name = value.strip()
        if self._size + len(self._partial) > self._max_event_bytes:
            raise ApiError("upstream_error", "The upstream sent an event that is too large.")
        return events
