"""Feeding an upstream's stream to a builder, and finding the errors in it however they are framed."""

from collections.abc import Iterator

from cachewall.dialects.error_bodies import names_an_error, raise_if_error
from cachewall.dialects.events import ReplyEvent
from cachewall.dialects.replies import ReplyBuilder
from cachewall.dialects.sse import BARE_JSON, Event, EventParser
from cachewall.dialects.upstream_errors import RawUpstreamError, UnusableReplyError
from cachewall_wire.long_job import checkpoint


class StreamReader:
    """Parses one stream, in any dialect, and has its builder rebuild each event. Raises `RawUpstreamError`."""

    def __init__(self, builder: ReplyBuilder) -> None:
        self.parser = EventParser()
        self.whole_body = b""  # JSON that is all the stream has held so far, and so may be a whole reply
        self._builder = builder
        self._has_events = False

    def feed(self, piece: bytes) -> Iterator[list[ReplyEvent]]:
        """Yield what to send for each event that `piece` completes, up to the one that ends the reply."""
        for event in self.parser.feed(piece):
            checkpoint()
            if not self._builder.done:
                yield self._rebuild(event)

    def finish(self) -> Iterator[list[ReplyEvent]]:
        """Yield what to send for a last event that no blank line followed, unless it was cut short."""
        for event in self.parser.finish():
            try:
                yield self._rebuild(event)
            except UnusableReplyError:
                return

    def _rebuild(self, event: Event) -> list[ReplyEvent]:
        data = event.data
        if event.name == b"error":
            raise RawUpstreamError(data)
        if event.name == BARE_JSON:
            raise_if_error(data)
            if not self._has_events:
                self.whole_body = data
            return []
        self._has_events = True
        self.whole_body = b""

        try:
            events = self._builder.feed(event)
        except UnusableReplyError:
            raise_if_error(data)
            raise
        if not self._builder.done and (not events or names_an_error(data)):
            raise_if_error(data)
        return events
