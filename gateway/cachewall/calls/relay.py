"""Reading an upstream's reply, and passing it on rebuilt.

upstream's bytes -> ReplyBuilder (scans, scrubs, seals) -> typed events -> ReplyEncoder -> client's bytes
"""

import asyncio
import codecs
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from msgspec import Struct

from cachewall.calls.outbound import WalledCall
from cachewall.calls.reply_heads import is_labelled_as_stream, read_error, read_start, retry_after, starts_as_stream
from cachewall.dialects.error_bodies import names_an_error, raise_if_error
from cachewall.dialects.events import RawReply, ReplyEvent, WholeReply
from cachewall.dialects.json_values import Json
from cachewall.dialects.lost_usage import usage_in
from cachewall.dialects.replies import ReplyBuilder, ReplyContext, ReplyEncoder
from cachewall.dialects.stream_reader import StreamReader
from cachewall.dialects.upstream_errors import RawUpstreamError, UnusableReplyError, too_large
from cachewall.dialects.whole_as_stream import as_stream
from cachewall.sharing.resources import Resources, Use
from cachewall.telemetry.request_log import Attempt
from cachewall.upstreams.transport import MAX_REPLY_BYTES, Response
from cachewall.walls.ownership import Sealer, origin_of
from cachewall_wire.errors import ApiError, detached
from cachewall_wire.long_job import checkpoint

Write = Callable[[bytes, ReplyBuilder], Awaitable[None]]

SHORT_REPLY_BYTES = 32 * 1024  # Work on more of a reply than this is long work.
OPENING_WAIT_S = 0.2  # for the first token, by the events that precede it

_PIECE_BYTES = 8 * 1024  # of a stream, for one turn
_LARGE_EVENT_PIECE_BYTES = 256 * 1024
_LARGE_KEPT_BYTES = 2 * 1024 * 1024
_COPIES_OF_EVENT = 4  # while it is parsed, rebuilt and encoded
_MAX_OPENING_BYTES = 512 * 1024  # Each opening event of a response repeats the request's tools.


class Ending(Struct, frozen=True):
    """The last bytes of a reply: a stream's closing events, or the whole JSON body."""

    body: bytes
    is_stream: bool
    media_type: str = "application/json"  # of a whole reply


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
        if upstream_id in call.given_ids:
            return call.given_ids[upstream_id]
        return sealer.seal(upstream_id, origin_of(route.account, replica), route.model, created)

    upstream_streams = call.dialect.asks_for_stream(call.request)
    client_streams = call.dialect.asks_for_stream(request)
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
        estimated_prompt_tokens=call.estimated_tokens,
        plain_reasoning=route.kind.plain_reasoning,
        total_terms=call.total_terms(trusts_prompt_count=own_prompt_tokens is None),
        stops_after_calls=route.kind.stops_after_calls,
        allowed_types=route.upstream.allow_types,
        secrets=call.secrets(),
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
        *,
        delays_opening: bool = False,
    ) -> None:
        """`wait_until_end_is_due` takes a large reply as ended, and later returns the resources to finish it with.

        With `delays_opening`, the events that precede the first token wait a moment for it. An error that comes in
        its place can then still be retried, or have its own status.
        """
        self.came_whole = False  # The upstream sent no stream, whatever it was asked for.
        self._call = call
        self._builder = builder
        self._encoder = encoder
        self._attempt = attempt
        self._resources = resources
        self._wait_until_end_is_due = wait_until_end_is_due
        self._delays_opening = delays_opening and not builder.context.assemble
        self._opening = b""  # the events that are waiting
        self._opening_due_at = 0.0
        self._has_unwritten_events = False  # The latest piece had events that the encoder made no bytes of.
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
                raise RawUpstreamError(await read_error(response, resources), response.status, retry_after(response))
            self._attempt.accepted = True
            start = b""
            if self._call.dialect.asks_for_stream(self._call.request):
                if is_labelled_as_stream(response):
                    return await self._relay_stream(response, write, start)
                start = await read_start(response)
                if starts_as_stream(start):
                    return await self._relay_stream(response, write, start)
            return await self._end_whole(await response.body(make_room=resources.make_room_for_reply, start=start))
        finally:
            resources.end_reply()

    async def _end_whole(self, body: bytes) -> Ending:
        self.came_whole = True
        # A hold allows time for generation by the reply's count of tokens, so it must have that first.
        may_wait = self._call.dialect.work != "generation"
        return await self._end(partial(self._rebuild_whole, body), len(body), may_wait=may_wait)

    def _rebuild_whole(self, body: bytes) -> Sequence[ReplyEvent]:
        builder = self._builder
        dialect = self._call.dialect
        if not builder.takes_any_bytes:
            body = body.removeprefix(codecs.BOM_UTF8)
        events: Sequence[ReplyEvent]
        try:
            if dialect.asks_for_stream(self._call.request) and dialect.asks_for_stream(builder.request):
                events = self._rebuild_as_stream(body)
            else:
                events = [builder.whole(body)]
        except UnusableReplyError:
            raise_if_error(body)
            builder.usage = usage_in(dialect.name, body, builder.context)
            raise
        if not builder.takes_any_bytes and names_an_error(body):
            raise_if_error(body)
        return events

    def _rebuild_as_stream(self, body: bytes) -> Sequence[ReplyEvent]:
        """Rebuild a whole reply for a client that asked for a stream."""
        builder = self._builder
        events: list[ReplyEvent] = []
        for upstream_event in builder.as_stream(body) or as_stream(self._call.dialect.name, body):
            if not builder.done:
                events += builder.feed(upstream_event)
        events += builder.finish()
        return builder.assembled() if builder.context.assemble else events

    async def _relay_stream(self, response: Response, write: Write, start: bytes) -> Ending:
        """Pass a stream on, a piece in each turn, and return its ending. `start` is what has been read of it."""
        builder = self._builder
        resources = self._resources
        reader = StreamReader(builder)
        assembled_bytes = 0
        largest_event_bytes = 0
        chunk = start or await response.chunk()
        while chunk:
            offset = 0
            while offset < len(chunk):
                pending_bytes = reader.parser.pending_bytes
                piece_bytes = _PIECE_BYTES
                if pending_bytes > SHORT_REPLY_BYTES:  # Many small events take longer than as much of a large one.
                    piece_bytes = _LARGE_EVENT_PIECE_BYTES
                piece = chunk[offset : offset + piece_bytes]
                offset += piece_bytes
                largest_event_bytes = max(largest_event_bytes, pending_bytes)
                kept_bytes = builder.kept_bytes + self._encoder.kept_bytes + len(self._opening) + len(reader.bare_json)
                resources.set_memory(Use.REPLY, 2 * len(chunk) + _COPIES_OF_EVENT * pending_bytes + kept_bytes)
                size_bytes = await self._relay_piece(reader, piece, response, write)
                if builder.context.assemble:
                    assembled_bytes += size_bytes
            if assembled_bytes > MAX_REPLY_BYTES:
                raise too_large("a reply")
            if builder.done:
                break
            if self._opening:
                chunk = await self._next_chunk_of_opening(response, write)
            else:
                chunk = await response.chunk()

        if not builder.done and reader.parser.pending_bytes:
            await self._relay_piece(reader, None, response, write)
        if whole_body := reader.whole_body():
            return await self._end_whole(whole_body)
        closing = builder.finish()
        if self._opening:
            await self._write_opening(write)
        await response.read_trailer()
        if builder.context.assemble:
            return await self._end(builder.assembled, max(assembled_bytes, largest_event_bytes))
        return await self._end(lambda: closing, largest_event_bytes)

    async def _relay_piece(self, reader: StreamReader, piece: bytes | None, response: Response, write: Write) -> int:
        """Rebuild the events that a piece of the stream completes, and write them together. Returns their size.

        None stands for the end of the stream.
        """
        builder = self._builder
        is_long = reader.parser.pending_bytes > SHORT_REPLY_BYTES or self._is_slow_to_encode()
        self._has_unwritten_events = False
        rebuilding = partial(self._rebuild_events, reader, piece)
        encoded, errors = await self._resources.run(rebuilding, is_long=is_long, keeps_decoded=True)
        if encoded:
            self._note_times()
            if len(encoded) > 2 * SHORT_REPLY_BYTES:
                self._resources.add_memory(Use.REPLY, len(encoded))
            if self._delays_opening:
                await self._delay_or_write(encoded, write)
            else:
                await write(encoded, builder)
            response.made_progress()
        elif self._has_unwritten_events:  # A translation may keep events back, and the hold must know that they came.
            self._note_times()
            await write(b"", builder)
            response.made_progress()
        elif builder.has_textless_token and not builder.has_first_token:
            await write(b"", builder)  # The hold needs to know when a token with no text came.
        if errors:
            raise errors.pop()  # It is taken out of the list, so that raising it makes no cycle.
        return len(encoded)

    def _rebuild_events(self, reader: StreamReader, piece: bytes | None) -> tuple[bytes, list[Exception]]:
        """Return the encoded events, and the error that ended them if one did. What came before it is the client's."""
        encoded = []
        try:
            if piece is None:
                encoded.append(self._encode(reader.rebuild_last()))
            else:
                for upstream_event in reader.parser.feed(piece):
                    checkpoint()
                    if events := reader.rebuild(upstream_event):
                        encoded.append(self._encode(events))
        except (ApiError, RawUpstreamError) as error:
            return b"".join(encoded), [detached(error)]
        return b"".join(encoded), []

    async def _delay_or_write(self, encoded: bytes, write: Write) -> None:
        """Add events to those that wait for the first token, and write them all if it has come."""
        if not self._opening:
            self._opening_due_at = asyncio.get_running_loop().time() + OPENING_WAIT_S
        self._opening += encoded
        if self._builder.has_first_token or len(self._opening) > _MAX_OPENING_BYTES:
            await self._write_opening(write)

    async def _next_chunk_of_opening(self, response: Response, write: Write) -> bytes:
        """Return the stream's next bytes. If they are slow to come, write the events that are waiting meanwhile."""
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._opening_due_at):
                return await response.chunk()
        await self._write_opening(write)
        return await response.chunk()

    async def _write_opening(self, write: Write) -> None:
        opening, self._opening = self._opening, b""
        self._delays_opening = False
        await write(opening, self._builder)

    async def _end(
        self, last_events: Callable[[], Sequence[ReplyEvent]], size_bytes: int, *, may_wait: bool = True
    ) -> Ending:
        """Make the reply's ending from its last events, which come of about `size_bytes` from the upstream."""
        is_long = size_bytes > SHORT_REPLY_BYTES or self._is_slow_to_encode()
        resources = self._resources
        if is_long:
            resources.add_memory(Use.REPLY, size_bytes)  # for their encoding
            if may_wait and self._wait_until_end_is_due:
                resources = await self._wait_until_end_is_due()
        return await resources.run(lambda: self._ending(last_events()), is_long=is_long)

    def _encode(self, events: Sequence[ReplyEvent]) -> bytes:
        """Encode events, and scan the very bytes that will leave, for a canary in a field that is not text."""
        encoded = self._encoder.encode(events)
        if encoded:
            self._builder.scanner.check(encoded)
        elif events:
            self._has_unwritten_events = True
        return encoded

    def _is_slow_to_encode(self) -> bool:
        """Whether even a small event may be long work, since the encoder may repeat all that it has kept."""
        return self._is_all_long or self._encoder.kept_bytes > _LARGE_KEPT_BYTES

    def _ending(self, events: Sequence[ReplyEvent]) -> Ending:
        if len(events) == 1 and isinstance(events[0], RawReply):
            return Ending(events[0].data, is_stream=False, media_type=events[0].media_type)
        is_whole = len(events) == 1 and isinstance(events[0], WholeReply)
        return Ending(self._encode(events), is_stream=not is_whole)

    def _note_times(self) -> None:
        if self._attempt.first_chunk is None:
            self._attempt.first_chunk = time.time()
        if self._attempt.first_token is None and self._builder.has_first_token:
            self._attempt.first_token = time.time()
