"""Where a rebuilt reply goes."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from cachewall.dialects.base import ReplyBuilder
from cachewall.proxy.exchange import Exchange
from cachewall_wire.disconnect import ClientGoneError

# Sends a reply's last bytes. It runs once all is given back, since the client may call again at once.
Ending = Callable[[], Awaitable[None]]
Work = Callable[[], Awaitable[Ending]]

_USAGE_WAIT_S = 0.5


class Outlet:
    """Passes each piece on as it comes."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.begun = False  # Something has been written, so the request cannot be tried again.
        self.generated = asyncio.Event()  # The tenant has, or could have had, the first token.

    async def deliver(self, work: Work) -> Ending:
        """Run `work`, which writes here."""
        return await work()

    async def write(self, events: bytes, builder: ReplyBuilder) -> None:
        if builder.generated:
            self.generated.set()
        if not builder.envelope.assemble:
            self.begun = True
            self.exchange.release(builder.output_tokens)
            await self.exchange.reply.events(events)

    def keep(self, size: int) -> None:
        """A whole reply of that many bytes is about to be returned."""

    async def linger(self, *, for_first_token: bool) -> None:
        """Runs when the client has left, before the upstream request is cancelled."""
        if for_first_token:
            await self.generated.wait()
        if self.exchange.builder and self.exchange.builder.only_usage_left:
            await asyncio.sleep(_USAGE_WAIT_S)


@contextmanager
def heartbeats(exchange: Exchange) -> Iterator[None]:
    """Keep a silent stream open through load balancers. The ticks count from now, whatever the upstream does."""
    loop, reply, every_s = asyncio.get_running_loop(), exchange.reply, exchange.rules.settings.heartbeat_seconds
    writes = reply.writes
    timer: asyncio.TimerHandle | None = None
    beating: asyncio.Task[None] | None = None

    async def beat() -> None:
        nonlocal writes
        with suppress(ClientGoneError):
            await reply.events(exchange.dialect.heartbeat)
        writes = reply.writes

    def tick() -> None:
        nonlocal timer, writes, beating
        if reply.writes == writes and (beating is None or beating.done()):
            beating = asyncio.create_task(beat())
        writes, timer = reply.writes, loop.call_later(every_s, tick)

    if exchange.streamed:
        timer = loop.call_later(every_s, tick)
    try:
        yield
    finally:
        for pending in (timer, beating):
            if pending:
                pending.cancel()
