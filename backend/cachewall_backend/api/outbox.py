"""A request's reply, between the engine that makes it and the client that reads it."""

import asyncio
from collections import deque

from cachewall_backend.api.formats import ReplyFormatter
from cachewall_backend.api.memory_budget import Holding
from cachewall_backend.engine.request import Output
from cachewall_wire.errors import ApiError, invalid
from cachewall_wire.reply import DONE, PIECE_BYTES, Reply, event

MAX_UNSENT_BYTES = 64 * 2**20


class Outbox:
    """Encodes each output as it comes, and keeps the bytes until they are sent. The engine never waits for a client."""

    def __init__(self, formatter: ReplyFormatter, holding: Holding, *, stream: bool, include_usage: bool) -> None:
        self._formatter = formatter
        self._holding = holding
        self._stream = stream
        self._include_usage = include_usage
        self._events: deque[bytes] = deque()
        self._unsent_bytes = 0
        self._error: Exception | None = None
        self._is_closed = False
        self._changed = asyncio.Event()

    def put(self, item: Output | Exception) -> None:
        """Take the engine's next output, or the error that ends the request."""
        if self._is_closed or self._error is not None:
            return
        if isinstance(item, Exception):
            self._error = item
        else:
            try:
                self._encode(item)
            except Exception as error:  # noqa: BLE001 (`send` raises it. Lost here, it would leave the client waiting.)
                self._error = error
        if self._stream or self._error is not None or self._formatter.is_complete:
            self._changed.set()

    async def send(self, reply: Reply) -> None:
        """Send the reply as it becomes ready, or raise the request's error."""
        while self._events or not self._formatter.is_complete:
            if self._events:
                await self._send_events(reply)
            elif self._error is not None:
                raise self._error
            else:
                self._changed.clear()
                await self._changed.wait()
        if not self._stream:
            await reply.whole(self._formatter.take_whole(), "application/json")
        elif self._include_usage:
            await reply.events(event(self._formatter.usage_chunk()) + DONE, last=True)
        else:
            await reply.events(DONE, last=True)

    def close(self) -> None:
        """Drop what has not been sent, and all that still comes."""
        self._is_closed = True
        self._error = None
        self._events.clear()
        del self._formatter  # Its request refers to this, and a cycle would wait for the collector.

    def _encode(self, output: Output) -> None:
        if self._stream:
            chunk = event(self._formatter.chunk(output))
            self._events.append(chunk)
            size_bytes = len(chunk)
        else:
            size_bytes = self._formatter.add_to_whole(output)
        self._unsent_bytes += size_bytes
        self._holding.add(size_bytes)
        if self._unsent_bytes > MAX_UNSENT_BYTES:
            self._error = self._too_large()
            self._holding.end(self._error)

    async def _send_events(self, reply: Reply) -> None:
        """Send as many whole events as go in one write, so that an error can follow wherever this is interrupted."""
        events = bytearray(self._events.popleft())
        while self._events and len(events) + len(self._events[0]) <= PIECE_BYTES:
            events += self._events.popleft()
        await reply.events(bytes(events))
        self._unsent_bytes -= len(events)
        self._holding.add(-len(events))
        if self._events:
            await asyncio.sleep(0)  # A client that reads at once would never make this wait.

    def _too_large(self) -> ApiError:
        limit = f"{MAX_UNSENT_BYTES / 2**20:g} MiB"
        if self._stream:
            return invalid(f"The client has left more than {limit} of the stream unread.")
        return invalid(f"The reply is larger than {limit}. Ask for less, or for a stream.")
