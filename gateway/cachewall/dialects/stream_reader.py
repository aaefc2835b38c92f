"""Feeding an upstream's stream to a builder, and finding the errors in it however they are framed."""

from contextlib import suppress

from cachewall.dialects.error_bodies import names_an_error, raise_if_error
from cachewall.dialects.events import ReplyEvent
from cachewall.dialects.replies import ReplyBuilder
from cachewall.dialects.sse import BARE_JSON, Event, EventParser
from cachewall.dialects.upstream_errors import RawUpstreamError, UnusableReplyError


class StreamReader:
    """Parses one stream, in any dialect, and has its builder rebuild each event. Raises `RawUpstreamError`."""

    def __init__(self, builder: ReplyBuilder) -> None:
        self.parser = EventParser()
        self.bare_json = b""  # the latest that was no error
        self._builder = builder
        self._has_events = False

    def rebuild(self, event: Event) -> list[ReplyEvent]:
        """Return what to send for one of the parser's events. Those that follow the reply's end are ignored."""
        builder = self._builder
        if builder.done:
            return []
        data = event.data
        if event.name:
            if event.name == b"error":
                raise RawUpstreamError(data)
            if event.name == BARE_JSON:
                raise_if_error(data)
                self.bare_json = data
                return []
        self._has_events = True

        try:
            events = builder.feed(event)
        except UnusableReplyError:
            raise_if_error(data)
            raise
        if not builder.done and (not events or names_an_error(data)):
            raise_if_error(data)
        return events

    def rebuild_last(self) -> list[ReplyEvent]:
        """Return what to send for a last event that no blank line followed, unless it was cut short."""
        events = []
        for event in self.parser.finish():
            with suppress(UnusableReplyError):
                events += self.rebuild(event)
        return events

    def whole_body(self) -> bytes:
        """Return the JSON that was all the stream held, which may be a whole reply. After an event there is none."""
        return b"" if self._has_events else self.bare_json
