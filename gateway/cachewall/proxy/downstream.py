"""The client's side of one request: its HTTP head, and the reply that is written to it."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from itertools import chain

from starlette.types import Receive, Scope, Send

from cachewall.calls.relay import Ending
from cachewall.dialects.base import Dialect
from cachewall.dialects.replies import ReplyEncoder
from cachewall.dialects.usage import NO_UNITS
from cachewall.isolation.status import PROTECTIONS, Protection
from cachewall.sharing.resources import Resources, Sharing, Use
from cachewall.telemetry.request_log import RequestLog
from cachewall.tenants.snapshot import ConfigSnapshot
from cachewall_wire.body import discard_body
from cachewall_wire.errors import ApiError
from cachewall_wire.large_json.encode import encode_json
from cachewall_wire.reply import PIECE_BYTES, Reply

_REQUEST_BYTES = 52 * 1024  # its own objects, two connections, and what a socket takes before a write must wait
_HEADER_BYTES = 128
_MOST_EARLY_BODY_BYTES = 320 * 1024  # that the server reads before it is asked for any

# The headers by which a client names its request, each with its field in the log.
_CLIENT_ID_FIELDS = {
    b"x-request-id": "x_request_id",
    b"x-client-request-id": "x_client_request_id",
    b"traceparent": "traceparent",
}
_MAX_CLIENT_ID_BYTES = 128
_TO_PRINTABLE = bytes(code if 0x20 <= code < 0x7F else ord("?") for code in range(256))


class Downstream:
    """One HTTP request as it arrived, and what its client has been given so far."""

    resources: Resources  # from `open_account` on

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
        self._header_values = _joined_by_name(self.headers)

        self.log = RequestLog(self.method, http_route, dialect.operation)
        for name, log_field in _CLIENT_ID_FIELDS.items():
            if name in self._header_values:
                self.log.client_ids[log_field] = _as_plain_text(self._header_values[name])
        self.declared_bytes: int | None = None  # of the body; None if it comes in chunks
        if b"transfer-encoding" not in self._header_values:
            digits = self._header_values.get(b"content-length", b"")  # The server has checked them.
            self.declared_bytes = int(digits.strip().lstrip(b"0") or 0)
        self.has_account = False
        self.has_read_body = self.declared_bytes == 0

        self.reply = Reply(send)
        self.reply.headers["x-request-id"] = self.log.id
        if dialect.name == "messages":
            self.reply.headers["request-id"] = self.log.id
        self.encoder: ReplyEncoder | None = None  # of the latest attempt, which knows how to end its stream
        self._has_begun_ending = False
        self.output_tokens = 0  # an estimate of those that the client has been given
        self.units = NO_UNITS  # what its call is expected to use beside tokens
        self.own_prompt_tokens: int | None = None  # shown to it in place of the upstream's count
        self.protection: Protection | None = None  # the worst that any of its calls has had
        self.route_key = ""  # of its latest call
        self.pays_true_cost = False  # Its budgets are charged less for a hit, since it may know of one.
        self.before_cancel: Callable[[], Awaitable[None]] | None = None  # awaited if the client leaves

    @property
    def has_output(self) -> bool:
        """Whether the client has been given any of a model's reply, so that no other can take its place."""
        return self.log.first_byte is not None

    async def open_account(self, sharing: Sharing, tenant: str) -> None:
        """Count the request's memory and time as the tenant's, and wait for its turn. Raises `MemoryFullError`."""
        self.resources = Resources(sharing, tenant)
        self.has_account = True
        early_body_bytes = _MOST_EARLY_BODY_BYTES
        if self.declared_bytes is not None:
            early_body_bytes = min(self.declared_bytes, early_body_bytes)
        self.resources.set_memory(Use.CONNECTION, _REQUEST_BYTES + self._head_bytes())
        self.resources.set_memory(Use.BODY, early_body_bytes)
        await self.resources.wait_for_turn()

    def header(self, name: str) -> str:
        """Return a request header's values, joined by commas. It is empty if there is no such header."""
        return self._header_values.get(name.encode(), b"").decode("latin-1")

    def note_isolation(self, route_key: str, protection: Protection | None, *, pays_true_cost: bool) -> None:
        """Record how the call that is about to be sent is isolated."""
        self.route_key = route_key
        self.pays_true_cost = pays_true_cost
        if self.protection and protection:
            protection = min(self.protection, protection, key=PROTECTIONS.index)
        self.protection = protection or self.protection

    def note_output(self, tokens_so_far: int) -> None:
        """Record that the client is about to be given a model's output."""
        if self.log.first_byte is None:
            self.log.first_byte = time.time()
        self.output_tokens = tokens_so_far

    async def write_events(self, events: bytes, tokens_so_far: int) -> None:
        """Send the next events of a stream."""
        self.note_output(tokens_so_far)
        await self.reply.events(events)

    async def write_most_of(self, ending: Ending) -> None:
        """Send all but the last piece of a large ending, as fast as the client reads it."""
        if len(ending.body) <= PIECE_BYTES:
            return
        self.resources.set_memory(Use.UNSENT, len(ending.body))
        await self._start(ending)
        await self.reply.write(ending.body, end=len(ending.body) - PIECE_BYTES)

    async def write_rest_of(self, ending: Ending) -> None:
        """Send what `write_most_of` has left of a stream's last events, or of a whole reply."""
        await self._start(ending)
        await self.reply.write(ending.body, start=max(0, len(ending.body) - PIECE_BYTES), last=True)

    async def write_file(self, pieces: AsyncIterator[bytes], size_bytes: int | None) -> None:
        """Send a file as fast as the client reads it. Unless `end_file` follows, the connection is dropped."""
        await self.reply.start_whole(size_bytes, "application/octet-stream")
        self._has_begun_ending = True
        async for piece in pieces:
            await self.reply.write(piece)

    async def end_file(self) -> None:
        """Tell the client that the file is whole."""
        await self.reply.write(b"", last=True)

    async def write_error(self, error: ApiError) -> None:
        """End the reply with an error: under its own status, or as an event if a stream has begun."""
        self.log.outcome = error.code
        self.log.cause = error.cause
        if not self.reply.started and not self._needs_failed_response(error):
            self.reply.headers.update(error.headers)
            if self.has_read_body or error.status == 408 or not self._closes_after_reply():
                await self.reply.json(self.dialect.error_body(error), error.status)
            else:
                await self._refuse_unread_body(error)
        elif self._has_begun_ending:  # Nothing can follow a part of it, so the server will drop the connection.
            return
        elif self.encoder and self.has_output:
            events = await self.resources.run(partial(self.encoder.encode_error, error), is_long=self.encoder.is_slow)
            await self.reply.events(events, last=True)
        else:  # Nothing has been sent, or only heartbeats.
            events = self.dialect.failed_stream(error, self.log.id, int(self.log.arrived), self.log.model or "")
            await self.reply.events(events, last=True)

    async def linger(self) -> None:
        """Wait, once the client has left, until its upstream request may be cancelled."""
        if self.before_cancel:
            await self.before_cancel()

    def _head_bytes(self) -> int:
        """Return the memory that the request's head takes."""
        target_bytes = len(self.scope["raw_path"]) + len(self.scope["query_string"])
        text_bytes = sum(map(len, chain.from_iterable(self.headers)))
        header_count = len(self.headers)
        if len(self._header_values) < header_count:  # Joining a repeated header has copied its values.
            text_bytes *= 2
        return target_bytes + text_bytes + _HEADER_BYTES * header_count

    async def _start(self, ending: Ending) -> None:
        """Send the reply's head, unless it has been sent."""
        if not self.reply.started:
            if ending.is_stream:
                await self.reply.start_events()
            else:
                await self.reply.start_whole(len(ending.body), ending.media_type)
        self._has_begun_ending = True

    def _needs_failed_response(self, error: ApiError) -> bool:
        """Whether a prompt that is too long must be reported in a stream of Responses, and not under status 400.

        Codex learns only from `response.failed` that its context is full. Any other client gets that event if it would
        have got it from the upstream, after the response's opening.
        """
        if error.code != "context_length_exceeded" or self.dialect.name != "responses" or not self.log.streamed:
            return False
        if self.log.attempts and self.log.attempts[-1].first_chunk is not None:
            return True
        return (self.header("originator") or self.header("user-agent")).lower().startswith("codex")

    def _closes_after_reply(self) -> bool:
        return self.scope["http_version"] == "1.0" or "close" in self.header("connection").lower()

    async def _refuse_unread_body(self, error: ApiError) -> None:
        """Send an error, and let the client finish sending. If the connection closed first, it would see only that."""
        body = encode_json(self.dialect.error_body(error))
        await self.reply.start_whole(len(body), "application/json", error.status)
        await self.reply.write(body)
        await discard_body(self.receive)
        await self.reply.write(b"", last=True)


def _joined_by_name(headers: list[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """Return each header's value by its name. The values of a repeated one are joined by commas."""
    by_name = dict(headers)
    if len(by_name) == len(headers):
        return by_name
    values_by_name = defaultdict(list)
    for name, value in headers:
        values_by_name[name].append(value)
    return {name: b",".join(values) for name, values in values_by_name.items()}


def _as_plain_text(header_value: bytes) -> str:
    """Return the start of a value that a client chose, with `?` for each byte that is not printable ASCII."""
    return header_value[:_MAX_CLIENT_ID_BYTES].translate(_TO_PRINTABLE).decode()
