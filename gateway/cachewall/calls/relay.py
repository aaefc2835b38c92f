"""Reading an upstream's reply, and passing it on rebuilt.

upstream's bytes -> ReplyBuilder (scans, scrubs, seals) -> typed events -> ReplyEncoder -> client's bytes
"""

import math
import re
import time
from collections.abc import Awaitable, Callable, Sequence

from msgspec import Struct

from cachewall.calls.outbound import WalledCall
from cachewall.dialects.events import ReplyEvent, WholeReply
from cachewall.dialects.json_values import Json
from cachewall.dialects.replies import ReplyBuilder, ReplyContext, ReplyEncoder
from cachewall.dialects.sse import Event, EventParser
from cachewall.dialects.upstream_errors import RawUpstreamError, malformed_reply
from cachewall.telemetry.request_log import Attempt
from cachewall.upstreams.transport import MAX_REPLY_BYTES, Response
from cachewall.walls.ownership import Sealer, origin_of
from cachewall_wire.errors import ApiError

Write = Callable[[bytes, ReplyBuilder], Awaitable[None]]

_MAX_ERROR_BYTES = 1024 * 1024
_DECIMAL = re.compile(r"[0-9]{1,8}(\.[0-9]+)?")


class Ending(Struct, frozen=True):
    """The last bytes of a reply: a stream's closing events, or the whole JSON body."""

    body: bytes
    is_stream: bool


def builder_for(
    call: WalledCall,
    request: Json,
    replica: str,
    request_id: str,
    arrived: float,
    *,
    own_prompt_tokens: int | None = None,
    gather: bool = False,
) -> ReplyBuilder:
    """Return a builder for one replica's reply to a call. `request` is what the client sent.

    If the upstream streams and the client did not ask for that, or with `gather`, the builder assembles the reply.
    """
    route = call.route
    sealer = Sealer(call.walls.keyring, call.walls.partition.tenant)

    def seal(upstream_id: str, created: int) -> str:
        return sealer.seal(upstream_id, origin_of(route.account, replica), route.model, created)

    upstream_streams = bool(call.request.get("stream"))
    client_streams = bool(request.get("stream"))
    context = ReplyContext(
        id=request_id,
        created=call.stored_created_at or int(arrived),
        model=route.model,
        scanner=call.new_scanner(),
        seal=seal,
        dedicated=route.dedicated,
        show_cache=call.walls.show_cache,
        assemble=upstream_streams and (gather or not client_streams),
        prompt_tokens=own_prompt_tokens,
        plain_reasoning=route.kind.plain_reasoning,
    )
    return call.dialect.builder(request, context)


class Relay:
    """Carries one reply from the upstream through a builder and an encoder, and notes its times in `attempt`."""

    def __init__(self, call: WalledCall, builder: ReplyBuilder, encoder: ReplyEncoder, attempt: Attempt) -> None:
        self._call = call
        self._builder = builder
        self._encoder = encoder
        self._attempt = attempt

    async def run(self, response: Response, write: Write) -> Ending:
        """Read the reply to its end. A stream's events go to `write` as they come, all but the closing ones.

        Raises `RawUpstreamError` if the upstream reports an error, and `ApiError` if its reply cannot be used.
        """
        builder = self._builder
        if not 200 <= response.status < 300:
            raise RawUpstreamError(await response.body(_MAX_ERROR_BYTES), response.status, _retry_after(response))
        if not self._call.request.get("stream"):
            return self._ending([builder.whole(await response.body())])
        if response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            return await self._relay_stream(response, write)

        # The upstream answered a request for a stream all at once. That will do if the client wants no stream.
        whole = builder.whole(await response.body())
        if builder.request.get("stream"):
            raise malformed_reply()
        return self._ending([whole])

    async def _relay_stream(self, response: Response, write: Write) -> Ending:
        builder = self._builder
        parser = EventParser()
        assembled_bytes = 0
        while not builder.done:
            chunk = await response.chunk()
            if not chunk:
                break
            size_bytes = await self._relay_events(parser.feed(chunk), response, write)
            if builder.context.assemble:
                assembled_bytes += size_bytes
                if assembled_bytes > MAX_REPLY_BYTES:
                    raise ApiError("upstream_error", "The upstream sent a reply that is too large.")
        closing = builder.finish()
        await response.read_trailer()
        if builder.context.assemble:
            return self._ending(builder.assembled())
        return self._ending(closing)

    async def _relay_events(self, upstream_events: list[Event], response: Response, write: Write) -> int:
        """Rebuild the events of one read and write them together. Returns how many bytes they became."""
        builder = self._builder
        pieces = []
        try:
            for upstream_event in upstream_events:
                if not builder.done:
                    pieces.append(self._encode(builder.feed(upstream_event)))
        finally:  # What came before an error in the same read is still the client's.
            encoded = b"".join(pieces)
            if encoded:
                self._note_times()
                await write(encoded, builder)
                response.made_progress()
            elif builder.has_textless_token and not builder.has_first_token:
                await write(b"", builder)  # The hold needs to know when a token with no text came.
        return len(encoded)

    def _encode(self, events: Sequence[ReplyEvent]) -> bytes:
        """Encode events, and scan the very bytes that will leave, for a canary in a field that is not text."""
        encoded = self._encoder.encode(events)
        self._builder.scanner.check(encoded)
        return encoded

    def _ending(self, events: Sequence[ReplyEvent]) -> Ending:
        is_whole = len(events) == 1 and isinstance(events[0], WholeReply)
        return Ending(self._encode(events), is_stream=not is_whole)

    def _note_times(self) -> None:
        if self._attempt.first_chunk is None:
            self._attempt.first_chunk = time.time()
        if self._attempt.first_token is None and self._builder.has_first_token:
            self._attempt.first_token = time.time()


def _retry_after(response: Response) -> str | None:
    """Return the wait that the upstream asks for, in whole seconds."""
    for header, units_per_second in (("retry-after", 1), ("retry-after-ms", 1000)):
        value = response.headers.get(header, "")
        if _DECIMAL.fullmatch(value):
            return str(math.ceil(float(value) / units_per_second))
    return None
