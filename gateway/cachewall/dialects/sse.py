"""Server-sent events: an incremental parser, and the encoding of a named event."""

import codecs

from msgspec import Struct

from cachewall.dialects.json_values import Json
from cachewall.dialects.upstream_errors import too_large
from cachewall_wire.reply import event

MAX_EVENT_BYTES = 32 * 1024 * 1024
BARE_JSON = b"\n"  # The name of JSON that stands in a stream outside any field. No real event can have it.

_MAX_NAME_BYTES = 256  # No name that means anything is as long.
_LINE_OVERHEAD_BYTES = 64  # what a line costs in a list, so that empty lines count towards the limit too


class Event(Struct, frozen=True, gc=False):
    """One server-sent event. Its name is empty if it had no `event:` line."""

    name: bytes
    data: bytes


class EventParser:
    """Parses one stream. The events are the same however its bytes are split into chunks.

    Beyond the standard, it reads two ways in which engines report an error: an `error:` field, which becomes an event
    named `error`, and JSON outside any field, which becomes one named `BARE_JSON`.
    """

    def __init__(self) -> None:
        self._partial_line = bytearray()
        self._after_cr = False  # The last chunk ended in CR, which may be the first half of a CRLF.
        self._at_first_line = True
        self._event_name = b""
        self._data_lines: list[bytes] = []
        self._bare_lines: list[bytes] = []
        self._event_bytes = 0

    @property
    def pending_bytes(self) -> int:
        """The size of the event that has not ended yet."""
        return self._event_bytes + len(self._partial_line)

    def feed(self, chunk: bytes) -> list[Event]:
        """Return the events that `chunk` completes. Raises if the unfinished one has grown too large."""
        events = []
        for line in self._complete_lines(chunk):
            if not line:
                if self._bare_lines:
                    events.append(self._take_bare_json())
                if self._data_lines:
                    events.append(Event(self._event_name, b"\n".join(self._data_lines)))
                self._event_name = b""
                self._data_lines = []
                self._event_bytes = 0
                continue
            key, _, value = line.partition(b":")
            if key == b"data":
                self._data_lines.append(value.removeprefix(b" "))
                self._event_bytes += len(line) + _LINE_OVERHEAD_BYTES
            elif key == b"event":
                self._event_name = value.strip()[:_MAX_NAME_BYTES]
            elif key == b"error":
                events.append(Event(b"error", value.strip()))
            elif key and (self._bare_lines or line.startswith((b"{", b"["))):
                self._bare_lines.append(line)
                self._event_bytes += len(line) + _LINE_OVERHEAD_BYTES
                if line.endswith((b"}", b"]")) and not line[:1].isspace():  # It is one line, or the last of several.
                    events.append(self._take_bare_json())
        if self.pending_bytes > MAX_EVENT_BYTES:
            raise too_large("an event")
        return events

    def finish(self) -> list[Event]:
        """Return the stream's last event, if no blank line followed it. It may have been cut short."""
        return self.feed(b"\r\r")

    def _take_bare_json(self) -> Event:
        data = b"\n".join(self._bare_lines)
        self._event_bytes -= sum(map(len, self._bare_lines)) + _LINE_OVERHEAD_BYTES * len(self._bare_lines)
        self._bare_lines = []
        return Event(BARE_JSON, data)

    def _complete_lines(self, chunk: bytes) -> list[bytes]:
        """Return the lines that end in `chunk`, and keep the rest for the next one."""
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        unfinished = b""
        if lines and not chunk.endswith((b"\n", b"\r")):
            unfinished = lines.pop()
        if lines and self._partial_line:
            lines[0] = bytes(self._partial_line) + lines[0]
            self._partial_line.clear()
        if lines and self._at_first_line:
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
            self._at_first_line = False
        self._partial_line += unfinished
        return lines


def named_event(value: Json) -> bytes:
    """Encode an object as a server-sent event that is named after its `type`."""
    return b"event: " + str(value["type"]).encode() + b"\n" + event(value)
