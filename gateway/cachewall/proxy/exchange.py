"""The context that travels along the request path."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from starlette.types import Receive, Scope, Send

from cachewall.auth.authenticator import Caller
from cachewall.dialects.base import Dialect, ReplyBuilder
from cachewall.dialects.shapes import Json
from cachewall.proxy.rules import Rules
from cachewall.telemetry.report import Report
from cachewall.walls.partition import Partition
from cachewall_wire.disconnect import ClientGoneError
from cachewall_wire.errors import ApiError
from cachewall_wire.reply import Reply


class Exchange(Report):
    # Each is set by its phase; reading one sooner raises.
    caller: Caller
    body: bytes
    request: Json  # as the tenant sent it
    partition: Partition

    def __init__(
        self, rules: Rules, dialect: Dialect, path: str | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        super().__init__(scope["method"], path, dialect.operation)
        self.rules = rules
        self.dialect = dialect
        self.scope = scope
        self.headers: list[tuple[bytes, bytes]] = scope["headers"]
        for name, value in self.headers:
            if name == b"traceparent":
                self.traceparent = value.decode("latin-1")
        self.receive = receive
        self.reply = Reply(scope, send)
        self.reply.headers["x-request-id"] = self.id
        if dialect.name == "messages":
            self.reply.headers["request-id"] = self.id
        self.builder: ReplyBuilder | None = None
        self.on_leaving: Callable[[], Awaitable[None]] | None = None  # before the upstream request is cancelled
        self.own_count: int | None = None  # of the prompt, where the upstream's could tell of a hit
        self.released_tokens = 0  # an estimate of the output that the tenant has been given

    def header(self, name: str) -> str:
        wanted = name.encode()
        return b",".join(value for key, value in self.headers if key == wanted).decode("latin-1")

    def release(self, tokens_so_far: int) -> None:
        """From here on, the request cannot be tried elsewhere."""
        self.first_byte = self.first_byte or time.time()
        self.released_tokens = tokens_so_far

    async def linger(self) -> None:
        if self.on_leaving:
            await self.on_leaving()

    def note(self, error: BaseException) -> None:
        if isinstance(error, ApiError):
            self.outcome = error.code
        elif isinstance(error, asyncio.CancelledError):
            self.outcome = "upstream_unavailable"
        else:
            self.outcome = "client_gone" if isinstance(error, ClientGoneError) else "internal_error"

    async def fail(self, error: ApiError) -> None:
        self.note(error)
        if self.reply.started:
            events = self.builder.error_events(error) if self.builder and self.first_byte else None
            await self.reply.events(events or self.dialect.error_event(error), last=True)
        else:
            self.reply.headers.update(error.headers)
            await self.reply.json(self.dialect.error_body(error), error.status)
