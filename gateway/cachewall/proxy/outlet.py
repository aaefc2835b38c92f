"""Where a rebuilt reply goes."""

import asyncio
from collections.abc import Awaitable, Callable

from cachewall.dialects.base import ReplyBuilder
from cachewall.proxy.exchange import Exchange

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

    def deliver(self, work: Work) -> Awaitable[Ending]:
        """Run `work`, which writes here."""
        return work()

    async def write(self, events: bytes, builder: ReplyBuilder) -> None:
        if builder.generated:
            self.generated.set()
        if events and not builder.envelope.assemble:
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


class Heartbeats:
    """Keeps a silent stream open through load balancers. The ticks count from entry, whatever the upstream does."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._writes = 0
        self._timer: asyncio.TimerHandle | None = None
        self._beating: asyncio.Task[None] | None = None

    def __enter__(self) -> None:
        if self._exchange.streamed:
            self._wait()

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        if self._beating:
            self._beating.cancel()
        self._timer = self._beating = None

    def _wait(self) -> None:
        self._writes = self._exchange.reply.writes
        self._timer = asyncio.get_running_loop().call_later(self._exchange.rules.settings.heartbeat_seconds, self._tick)

    def _tick(self) -> None:
        if self._exchange.reply.writes == self._writes and (self._beating is None or self._beating.done()):
            self._beating = asyncio.create_task(self._beat())
        self._wait()

    async def _beat(self) -> None:
        await self._exchange.reply.events(self._exchange.dialect.heartbeat)
        self._writes = self._exchange.reply.writes
