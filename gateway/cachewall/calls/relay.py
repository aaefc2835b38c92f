"""Reading an upstream's reply, and passing it on rebuilt.

upstream's bytes -> ReplyBuilder (scans, scrubs, seals) -> typed events -> ReplyEncoder -> client's bytes
"""

import math
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from msgspec import Struct

from cachewall.calls.outbound import WalledCall
from cachewall.dialects.events import ReplyEvent, WholeReply
from cachewall.dialects.json_values import Json
from cachewall.dialects.replies import ReplyBuilder, ReplyContext, ReplyEncoder
from cachewall.dialects.sse import EventParser
from cachewall.dialects.upstream_errors import MAX_ERROR_BYTES, RawUpstreamError, malformed_reply
from cachewall.sharing.resources import Resources, Use
from cachewall.telemetry.request_log import Attempt
from cachewall.upstreams.transport import MAX_REPLY_BYTES, Response
from cachewall.walls.ownership import Sealer, origin_of
from cachewall.walls.scrub import Secrets
from cachewall_wire.errors import ApiError, detached
from cachewall_wire.long_job import checkpoint

Write = Callable[[bytes, ReplyBuilder], Awaitable[None]]

SHORT_REPLY_BYTES = 32 * 1024  # Work on more of a reply than this is long work.

_PIECE_BYTES = 8 * 1024  # of a stream, for one turn
_LARGE_EVENT_PIECE_BYTES = 256 * 1024
_COPIES_OF_EVENT = 4  # while it is parsed, rebuilt and encoded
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
        total_terms=call.total_terms(trusts_prompt_count=own_prompt_tokens is None),
        stops_after_calls=route.kind.stops_after_calls,
        allowed_types=route.upstream.allow_types,
        secrets=Secrets(route.api_key.value if route.api_key else "", call.injected),
    )
    return call.dialect.builder(request, context)


class Relay:
    """Carries one reply from the upstream through a builder and an encoder, and notes its times in `attempt`."""

    def __init__(
        self,
        call: WalledCall,
        builder: ReplyBuilder,
        encoder: ReplyEncoder,
        attempt: Attempt,
        resources: Resources,
        wait_until_end_is_due: Callable[[], Awaitable[Resources]] | None = None,
    ) -> None:
        """`wait_until_end_is_due` takes a large reply as ended, and later returns the resources to finish it with."""
        self._call = call
        self._builder = builder
        self._encoder = encoder
        self._attempt = attempt
        self._resources = resources
        self._wait_until_end_is_due = wait_until_end_is_due
        # A response can hold compressed text, of which a tenant's own server could send a bomb.
        may_have_bomb = call.route.has_own_servers and call.dialect.name == "responses"
        self._is_all_long = encoder.is_slow or may_have_bomb

    async def run(self, response: Response, write: Write) -> Ending:
        """Read the reply to its end. A stream's events go to `write` as they come, all but the closing ones.

        Raises `RawUpstreamError` if the upstream reports an error, and `ApiError` if its reply cannot be used.
        """
        resources = self._resources
        response.report_backlog(partial(resources.set_memory, Use.UNREAD))
        try:
            if not 200 <= response.status < 300:
                body = await response.body(MAX_ERROR_BYTES, resources.make_room_for_reply)
                raise RawUpstreamError(body, response.status, _retry_after(response))
            if self._call.request.get("stream") and _is_event_stream(response):
                return await self._relay_stream(response, write)
            body = await response.body(make_room=resources.make_room_for_reply)
            # A hold allows time for generation by the reply's count of tokens, so it must have that first.
            may_wait = self._call.dialect.work != "generation"
            return await self._end(partial(self._rebuild_whole, body), len(body), may_wait=may_wait)
        finally:
            resources.end_reply()

    def _rebuild_whole(self, body: bytes) -> Sequence[ReplyEvent]:
        whole = self._builder.whole(body)
        # The upstream may answer a request for a stream all at once. That will do if the client wants no stream.
        if self._call.request.get("stream") and self._builder.request.get("stream"):
            raise malformed_reply()
        return [whole]

    async def _relay_stream(self, response: Response, write: Write) -> Ending:
        builder = self._builder
        resources = self._resources
        parser = EventParser()
        assembled_bytes = 0
        largest_event_bytes = 0
        while not builder.done:
            chunk = await response.chunk()
            if not chunk:
                break
            start = 0
            while start < len(chunk):
                # Many small events take longer than as many bytes of a large one.
                end = start + (_LARGE_EVENT_PIECE_BYTES if parser.pending_bytes > SHORT_REPLY_BYTES else _PIECE_BYTES)
                piece, start = chunk[start:end], end
                largest_event_bytes = max(largest_event_bytes, parser.pending_bytes)
                event_bytes = _COPIES_OF_EVENT * parser.pending_bytes
                resources.set_memory(Use.REPLY, 2 * len(chunk) + event_bytes + builder.kept_bytes)
                size_bytes = await self._relay_piece(parser, piece, response, write)
                if builder.context.assemble:
                    assembled_bytes += size_bytes
            if assembled_bytes > MAX_REPLY_BYTES:
                raise ApiError("upstream_error", "The upstream sent a reply that is too large.")

        closing = builder.finish()
        await response.read_trailer()
        if builder.context.assemble:
            return await self._end(builder.assembled, max(assembled_bytes, largest_event_bytes))
        return await self._end(lambda: closing, largest_event_bytes)

    async def _relay_piece(self, parser: EventParser, piece: bytes, response: Response, write: Write) -> int:
        """Rebuild the events that a piece of the stream completes, and write them together. Returns their size."""
        builder = self._builder
        is_long = parser.pending_bytes > SHORT_REPLY_BYTES or self._is_all_long
        rebuilding = partial(self._rebuild_events, parser, piece)
        encoded, errors = await self._resources.run(rebuilding, is_long=is_long, keeps_decoded=True)
        if encoded:
            self._note_times()
            if len(encoded) > 2 * SHORT_REPLY_BYTES:
                self._resources.add_memory(Use.REPLY, len(encoded))
            await write(encoded, builder)
            response.made_progress()
        elif builder.has_textless_token and not builder.has_first_token:
            await write(b"", builder)  # The hold needs to know when a token with no text came.
        if errors:
            raise errors.pop()  # It is taken out of the list, so that raising it makes no cycle.
        return len(encoded)

    def _rebuild_events(self, parser: EventParser, piece: bytes) -> tuple[bytes, list[Exception]]:
        """Return the encoded events, and the error that ended them if one did. What came before it is the client's."""
        builder = self._builder
        encoded = []
        try:
            for upstream_event in parser.feed(piece):
                checkpoint()
                if not builder.done:
                    encoded.append(self._encode(builder.feed(upstream_event)))
        except (ApiError, RawUpstreamError) as error:
            return b"".join(encoded), [detached(error)]
        return b"".join(encoded), []

    async def _end(
        self, last_events: Callable[[], Sequence[ReplyEvent]], size_bytes: int, *, may_wait: bool = True
    ) -> Ending:
        """Make the reply's ending from its last events, which come of about `size_bytes` from the upstream."""
        is_long = size_bytes > SHORT_REPLY_BYTES or self._is_all_long
        resources = self._resources
        if is_long:
            resources.add_memory(Use.REPLY, size_bytes)  # for their encoding
            if may_wait and self._wait_until_end_is_due:
                resources = await self._wait_until_end_is_due()
        return await resources.run(lambda: self._ending(last_events()), is_long=is_long)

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


def _is_event_stream(response: Response) -> bool:
    return response.headers.get("content-type", "").lower().startswith("text/event-stream")


def _retry_after(response: Response) -> str | None:
    """Return the wait that the upstream asks for, in whole seconds."""
    for header, units_per_second in (("retry-after", 1), ("retry-after-ms", 1000)):
        value = response.headers.get(header, "")
        if _DECIMAL.fullmatch(value):
            return str(math.ceil(float(value) / units_per_second))
    return None
