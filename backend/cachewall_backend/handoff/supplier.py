"""A prefill worker's side: it computes the prompts that are ordered, and keeps each until it has been fetched."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from torch import Tensor

from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.request import Output, Prompt, Request, Sampling
from cachewall_backend.engine.transfer import Manifest, broken
from cachewall_backend.handoff.channel import Channel, checksum_of
from cachewall_backend.handoff.messages import Join, Order, Ping, Pull, Sending, Welcome, layout_of, piece_tokens
from cachewall_backend.memory.prefix import Partition
from cachewall_backend.memory.store import OwnershipError
from cachewall_backend.memory.transit import copy_out
from cachewall_wire.errors import ApiError, invalid
from cachewall_wire.server import listen

_MAX_PAIRS = 256
_MAX_SENDING = 2  # pieces of one pair
_SILENT_S = 30  # after which a decode worker counts as dead


@dataclass
class _Pair:
    channel: Channel
    heard_at: float = field(default_factory=time.monotonic)
    orders: dict[str, Request] = field(default_factory=dict)
    deadlines: set[asyncio.Timeout] = field(default_factory=set)
    sending: int = 0


class Supplier:
    def __init__(self, engine: Engine, address: str) -> None:
        self._engine = engine
        self._address = address
        self._pairs: dict[str, _Pair] = {}
        self._draining = False

    async def watch(self) -> None:
        """Drop the pairs that have broken or gone silent, with all that they ordered."""
        try:
            while True:
                await asyncio.sleep(1)
                for name, pair in list(self._pairs.items()):
                    if pair.channel.closed or time.monotonic() - pair.heard_at > _SILENT_S:
                        self._pairs.pop(name).channel.close()
                        for deadline in pair.deadlines:
                            deadline.reschedule(0)
        finally:
            for pair in self._pairs.values():
                pair.channel.close()

    async def drain(self) -> None:
        """Take no more orders, and return once the open ones have been fetched, which needs the listener."""
        self._draining = True
        while any(pair.orders for pair in self._pairs.values()):  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def join(self, join: Join) -> Welcome:
        for name, own in layout_of(self._engine).items():
            if join.layout.get(name) != own:
                raise invalid(f"The workers differ in their {name}: {own} here, {join.layout.get(name)!s:.100} there.")
        if len(self._pairs) >= _MAX_PAIRS:
            raise ApiError("overloaded", f"This worker already serves {_MAX_PAIRS} others.")
        name, listener = secrets.token_hex(16), listen(self._address, 0)
        welcome = Welcome(name, self._address, listener.getsockname()[1], self._engine.capacity.max_model_len)
        pair = self._pairs[name] = _Pair(Channel(self._engine.model.device, self._address))
        pair.channel.accept(name, listener).add_done_callback(asyncio.Future.exception)  # A failure closes it.
        return welcome

    async def ping(self, ping: Ping) -> Ping:
        self._pair(ping.pair).heard_at = time.monotonic()
        return ping

    @asynccontextmanager
    async def prefilled(self, order: Order) -> AsyncIterator[int]:
        """Gives the size of the cache hit. The pages are held until the block ends, which the pair's end forces."""
        pair, loop = self._pair(order.pair), asyncio.get_running_loop()
        if self._draining:
            raise ApiError("overloaded", "The prefill worker is shutting down.")
        if order.transfer in pair.orders or max(order.tokens) >= self._engine.model.config.vocab_size:
            raise invalid("This transfer was already ordered, or has a token that the model does not.")
        outputs: asyncio.Queue[Output | ApiError] = asyncio.Queue()  # one token, and at most one error

        def deliver(item: Output | ApiError) -> None:
            loop.call_soon_threadsafe(outputs.put_nowait, item)

        partition, prompts = Partition(order.partition, order.lasting), [Prompt(order.tokens, 1)]
        request = Request(prompts, 1, Sampling(temperature=0), partition, order.owner, deliver, parks=True)
        self._engine.submit(request)
        pair.orders[order.transfer] = request
        try:
            async with asyncio.timeout(None) as deadline:
                pair.deadlines.add(deadline)
                if isinstance(output := await outputs.get(), ApiError):
                    raise output
                yield request.cached_tokens
        except TimeoutError:
            raise broken("the decode worker went silent") from None
        finally:
            pair.deadlines.discard(deadline)
            del pair.orders[order.transfer]
            self._engine.cancel(request)

    async def pull(self, pull: Pull) -> Sending:
        """If this raises, nothing was put into the channel."""
        pair, engine = self._pair(pull.pair), self._engine
        if pull.end - pull.start > piece_tokens(engine) or pair.sending >= _MAX_SENDING:
            raise invalid("Too much was asked for at once.")
        if (request := pair.orders.get(pull.transfer)) is None:
            raise broken("the prefill worker does not hold it")

        def copy() -> Tensor:
            with suppress(OwnershipError):
                return copy_out(engine.store, engine.scheduler.parked(request, pull.start, pull.end))
            engine.counts["ownership_violations"] += 1
            raise ApiError("kv_ownership_violation", "A page's stamp disagrees with the block table.")

        def sent(sending: "asyncio.Future[None]") -> None:
            pair.sending -= 1
            sending.exception()  # A failure has closed the channel.

        values, key = await asyncio.wrap_future(engine.call(copy)), secrets.token_bytes(16)
        try:
            checksum = await asyncio.to_thread(checksum_of, values, key)
            pair.channel.send(values).add_done_callback(sent)
        except BaseException:
            values.zero_()
            raise
        pair.sending += 1
        piece = pull.transfer, request.partition.root, request.owner, pull.start, pull.start + values.shape[1]
        return Sending(Manifest(*piece, checksum), key)

    def _pair(self, name: str) -> _Pair:
        if (pair := self._pairs.get(name)) is None or pair.channel.closed:
            raise ApiError("not_found", "There is no such pair. Join again.")
        return pair
