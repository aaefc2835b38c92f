"""The prefill worker's side of KV transfer: it computes prompts, and keeps each until its KV has been pulled."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.request import Output, Prompt, Request, SamplingParams
from cachewall_backend.engine.transfer import Manifest, transfer_failed
from cachewall_backend.kv_transfer.channel import Channel
from cachewall_backend.kv_transfer.checksum import checksum_of
from cachewall_backend.kv_transfer.messages import (
    JoinReply,
    JoinRequest,
    Ping,
    PrefillRequest,
    PullReply,
    PullRequest,
    kv_layout,
    ownership_violation,
    piece_tokens,
)
from cachewall_backend.kv_transfer.piece_budget import PieceBudget, worker_budget
from cachewall_backend.memory.copying import copy_out
from cachewall_backend.memory.layout import PAGE_TOKENS
from cachewall_backend.memory.prefix import Partition
from cachewall_backend.memory.store import OwnershipError
from cachewall_wire.errors import ApiError, invalid
from cachewall_wire.server import listen

_MAX_PAIRS = 256
_MAX_PIECES_IN_FLIGHT = 2  # of one pair
_PLACE_WAIT_S = 5  # With the wait for the worker's budget, this is less than a decode worker waits for a reply.
_MAX_SILENCE_S = 30  # after which a decode worker counts as dead


def _pair_budget() -> PieceBudget:
    """Return the budget for one pair's pieces in flight.

    A pull waits for it, since a pull can be read before the event loop has heard that an earlier piece has been sent.
    """
    return PieceBudget(_MAX_PIECES_IN_FLIGHT, _PLACE_WAIT_S, lambda: invalid("Too many pieces were asked for at once."))


@dataclass
class _Pair:
    """A session with one decode worker."""

    channel: Channel
    last_ping_at: float = field(default_factory=time.monotonic)
    requests: dict[str, Request] = field(default_factory=dict)  # by transfer id
    timeouts: set[asyncio.Timeout] = field(default_factory=set)  # one for each request, which can end it
    budget: PieceBudget = field(default_factory=_pair_budget)


class KVSender:
    """Answers the control messages of decode workers, and sends them KV."""

    def __init__(self, engine: Engine, address: str) -> None:
        self._engine = engine
        self._address = address
        self._pairs: dict[str, _Pair] = {}
        self._budget = worker_budget()
        self._draining = False

    async def run(self) -> None:
        """Drop the pairs that have broken or gone silent, with their requests, until cancelled."""
        try:
            while True:
                await asyncio.sleep(1)
                self._drop_dead_pairs()
        finally:
            for pair in self._pairs.values():
                pair.channel.close()

    async def drain(self) -> None:
        """Take no more prompts, and return once the open ones have been pulled, which needs the HTTP listener."""
        self._draining = True
        while any(pair.requests for pair in self._pairs.values()):  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def join(self, message: JoinRequest) -> JoinReply:
        """Form a pair with a decode worker whose KV layout matches, and listen for its channel."""
        for name, ours in kv_layout(self._engine).items():
            theirs = message.layout.get(name)
            if theirs != ours:
                raise invalid(f"The workers differ in their {name}: {ours} here, {theirs!s:.100} there.")
        if len(self._pairs) >= _MAX_PAIRS:
            raise ApiError("overloaded", f"This worker already serves {_MAX_PAIRS} others.")
        pair_id = secrets.token_hex(16)
        listener = listen(self._address, 0)
        port = listener.getsockname()[1]
        channel = Channel(self._engine.model.device, self._address)
        self._pairs[pair_id] = _Pair(channel)
        accepting = channel.accept(pair_id, listener)
        accepting.add_done_callback(asyncio.Future.exception)  # A failure closes the channel, and needs no more.
        return JoinReply(pair=pair_id, host=self._address, port=port, max_model_len=self._engine.capacity.max_model_len)

    async def ping(self, message: Ping) -> Ping:
        """Note that a decode worker is alive."""
        self._get_pair(message.pair).last_ping_at = time.monotonic()
        return message

    @asynccontextmanager
    async def prefill(self, message: PrefillRequest) -> AsyncIterator[int]:
        """Compute a prompt, and yield how many of its tokens were cached.

        Its pages are held until the block ends, which the end of the pair forces.
        """
        pair = self._get_pair(message.pair)
        if self._draining:
            raise ApiError("overloaded", "The prefill worker is shutting down.")
        if message.transfer in pair.requests or max(message.tokens) >= self._engine.model.config.vocab_size:
            raise invalid("This transfer was already requested, or has a token that the model does not.")
        loop = asyncio.get_running_loop()
        outputs: asyncio.Queue[Output | ApiError] = asyncio.Queue()  # one token, and at most one error

        def deliver(output: Output | ApiError) -> None:
            loop.call_soon_threadsafe(outputs.put_nowait, output)

        request = Request(
            prompts=[Prompt(message.tokens, max_tokens=1)],
            n=1,
            sampling=SamplingParams(temperature=0),
            partition=Partition(message.partition, cacheable=message.lasting, public=message.public),
            owner=message.owner,
            deliver=deliver,
            keep_pages=True,
        )
        self._engine.submit(request)
        pair.requests[message.transfer] = request
        try:
            async with asyncio.timeout(None) as timeout:
                pair.timeouts.add(timeout)
                output = await outputs.get()
                if isinstance(output, ApiError):
                    raise output
                yield request.cached_tokens
        except TimeoutError:
            raise transfer_failed("the decode worker went silent") from None
        finally:
            pair.timeouts.discard(timeout)
            del pair.requests[message.transfer]
            self._engine.cancel(request)

    async def pull(self, message: PullRequest) -> PullReply:
        """Start sending a piece, and return its manifest. If this raises, nothing was put into the channel."""
        pair = self._get_pair(message.pair)
        if message.end - message.start > piece_tokens(self._engine):
            raise invalid("Too much was asked for at once.")
        if message.start % PAGE_TOKENS:
            raise invalid("A piece must begin where a page does.")
        request = pair.requests.get(message.transfer)
        if request is None:
            raise transfer_failed("the prefill worker does not hold it")

        checksum_key = secrets.token_bytes(16)
        with ExitStack() as held:
            await pair.budget.acquire()
            held.callback(pair.budget.release)
            await self._budget.acquire()
            held.callback(self._budget.release)
            copying = self._engine.call_between_steps(partial(self._copy_piece, request, message.start, message.end))
            values = await asyncio.wrap_future(copying)
            try:
                checksum = await asyncio.to_thread(checksum_of, values, checksum_key)
                sending = pair.channel.send(values)
            except BaseException:
                values.zero_()
                raise
            sending.add_done_callback(partial(_release_after_sending, held.pop_all()))
        manifest = Manifest(
            transfer=message.transfer,
            partition=request.partition.root,
            owner=request.owner,
            start=message.start,
            end=message.end,
            checksum=checksum,
            public=request.partition.public,
        )
        return PullReply(manifest, checksum_key)

    def _copy_piece(self, request: Request, start: int, end: int) -> Tensor:
        """Copy a piece out of the pages, under the ownership check. This runs on the engine's thread."""
        span = self._engine.scheduler.span_to_send(request, start, end)
        with suppress(OwnershipError):
            return copy_out(self._engine.store, span)
        self._engine.counts["ownership_violations"] += 1
        raise ownership_violation()

    def _drop_dead_pairs(self) -> None:
        for pair_id, pair in list(self._pairs.items()):
            if pair.channel.closed or time.monotonic() - pair.last_ping_at > _MAX_SILENCE_S:
                del self._pairs[pair_id]
                pair.channel.close()
                for timeout in pair.timeouts:
                    timeout.reschedule(0)

    def _get_pair(self, pair_id: str) -> _Pair:
        pair = self._pairs.get(pair_id)
        if pair is None or pair.channel.closed:
            raise ApiError("not_found", "There is no such pair. Join again.")
        return pair


def _release_after_sending(held: ExitStack, sending: "asyncio.Future[None]") -> None:
    held.close()
    sending.exception()  # This marks a failure as seen. It has already closed the channel.
