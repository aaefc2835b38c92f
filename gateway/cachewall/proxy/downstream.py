"""The client's side of one request: its HTTP head, and the reply that is written to it."""

import time
from collections.abc import Awaitable, Callable

from starlette.types import Receive, Scope, Send

from cachewall.calls.relay import Ending
from cachewall.dialects.base import Dialect
from cachewall.dialects.replies import ReplyEncoder
from cachewall.telemetry.request_log import RequestLog
from cachewall.tenants.snapshot import ConfigSnapshot
from cachewall_wire.errors import ApiError
from cachewall_wire.reply import Reply


class Downstream:
    """One HTTP request as it arrived, and what its client has been given so far."""

    def __init__(
        self,
        snapshot: ConfigSnapshot,
        dialect: Dialect,
        http_route: str | None,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        self.snapshot = snapshot  # A request keeps the configuration that it arrived under.
        self.dialect = dialect
        self.http_route = http_route
        self.scope = scope
        self.receive = receive
        self.method: str = scope["method"]
        self.headers: list[tuple[bytes, bytes]] = scope["headers"]
        self.path_params: dict[str, str] = scope["path_params"]

        self.log = RequestLog(self.method, http_route, dialect.operation)
        for name, value in self.headers:
            if name == b"traceparent":
                self.log.traceparent = value.decode("latin-1")

        self.reply = Reply(send)
        self.reply.headers["x-request-id"] = self.log.id
        if dialect.name == "messages":
            self.reply.headers["request-id"] = self.log.id
        self.encoder: ReplyEncoder | None = None  # of the latest attempt, which knows how to end its stream
        self.output_tokens = 0  # an estimate of those that the client has been given
        self.own_prompt_tokens: int | None = None  # shown to it in place of the upstream's count
        self.before_cancel: Callable[[], Awaitable[None]] | None = None  # awaited if the client leaves

    @property
    def has_output(self) -> bool:
        """Whether the client has been given any of a model's reply, so that no other can take its place."""
        return self.log.first_byte is not None

    def header(self, name: str) -> str:
        """Return a request header's values, joined by commas. It is empty if there is no such header."""
        wanted = name.encode()
        return b",".join(value for key, value in self.headers if key == wanted).decode("latin-1")

    def note_output(self, tokens_so_far: int) -> None:
        """Record that the client is about to be given a model's output."""
        if self.log.first_byte is None:
            self.log.first_byte = time.time()
        self.output_tokens = tokens_so_far

    async def write_events(self, events: bytes, tokens_so_far: int) -> None:
        """Send the next events of a stream."""
        self.note_output(tokens_so_far)
        await self.reply.events(events)

    async def write_ending(self, ending: Ending) -> None:
        """Send a stream's last events, or a whole reply."""
        if ending.is_stream:
            await self.reply.events(ending.body, last=True)
        else:
            await self.reply.whole(ending.body, "application/json")

    async def write_error(self, error: ApiError) -> None:
        """End the reply with an error: under its own status, or as an event if a stream has begun."""
        self.log.outcome = error.code
        if not self.reply.started:
            self.reply.headers.update(error.headers)
            await self.reply.json(self.dialect.error_body(error), error.status)
        elif self.encoder and self.has_output:
            await self.reply.events(self.encoder.encode_error(error), last=True)
        else:  # Only heartbeats have been sent.
            await self.reply.events(self.dialect.error_event(error), last=True)

    async def linger(self) -> None:
        """Wait, once the client has left, until its upstream request may be cancelled."""
        if self.before_cancel:
            await self.before_cancel()
