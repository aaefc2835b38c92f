"""Holding a reply to its schedule."""

import asyncio
import random
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from cachewall.config.settings import HoldSettings
from cachewall.dialects.base import ReplyBuilder
from cachewall.proxy.exchange import Exchange
from cachewall.proxy.outlet import Ending, Outlet, Work
from cachewall.proxy.relay import UpstreamWordsError
from cachewall.upstreams.routes import Route
from cachewall.walls.timing import DITHER_S, Curve, Escalation, Schedule, rounded_wait
from cachewall_wire.errors import ApiError

_RANDOM = random.SystemRandom()
_TIMER_S = 0.001  # uvloop's resolution; its timers can also fire early


class HoldFullError(ApiError):
    pass


class Holds:
    """What all held replies share: the memory, and each tenant's escalation."""

    def __init__(
        self, clock: Callable[[], float] = time.monotonic, dither: Callable[[], float] = _RANDOM.random
    ) -> None:
        self.clock = clock
        self.total_bytes = 0
        self._dither = dither
        self._tenant_bytes: Counter[str] = Counter()
        self._escalations: dict[tuple[str, str], Escalation] = defaultdict(Escalation)

    def outlet(
        self, exchange: Exchange, route: Route, curve: Curve, tokens: int, report: Callable[[bool], None]
    ) -> "HeldOutlet":
        escalation = self._escalations[exchange.tenant or "", route.model]

        def at_deadline(overran: bool) -> None:
            escalation.observe(overran=overran)
            report(overran)

        schedule = Schedule(self.clock(), curve.deadline(tokens, escalation.steps), self._dither() * DITHER_S)
        return HeldOutlet(exchange, self, schedule, at_deadline)

    def take(self, tenant: str, size: int, request_bytes: int, bounds: HoldSettings) -> None:
        tenant_bytes = self._tenant_bytes[tenant] + size
        if (
            request_bytes + size > bounds.request_bytes
            or tenant_bytes > bounds.total_bytes * bounds.tenant_percent / 100
            or self.total_bytes + size > bounds.total_bytes
        ):
            raise HoldFullError("upstream_error", "The reply is larger than the gateway can hold.")
        self._tenant_bytes[tenant] = tenant_bytes
        self.total_bytes += size

    def give_back(self, tenant: str, size: int) -> None:
        self._tenant_bytes[tenant] -= size
        self.total_bytes -= size


class _Piece(NamedTuple):
    arrived: float
    events: bytes
    output_tokens: int


class HeldOutlet(Outlet):
    """Reads the upstream eagerly on a task of its own, and passes each piece on when its time has come."""

    def __init__(
        self, exchange: Exchange, holds: Holds, schedule: Schedule, at_deadline: Callable[[bool], None]
    ) -> None:
        super().__init__(exchange)
        self._holds = holds
        self._schedule = schedule
        self._at_deadline = at_deadline
        self._queue: deque[_Piece] = deque()
        self._bytes = 0
        self._first_token: float | None = None
        self._ended: float | None = None
        self._changed = asyncio.Event()

    async def deliver(self, work: Work) -> Ending:
        reading = asyncio.create_task(self._read(work))
        try:
            shift = await self._wait_for_release(reading)
            self.generated.set()
            await self._pass_on(shift)
            return reading.result()
        except UpstreamWordsError as error:
            raise _in_our_words(error) from None
        finally:
            reading.cancel()
            self._free(self._bytes)
            await asyncio.gather(reading, return_exceptions=True)

    async def write(self, events: bytes, builder: ReplyBuilder) -> None:
        now, streamed = self._holds.clock(), not builder.envelope.assemble
        if builder.generated and self._first_token is None:
            self._first_token = now
        self._take(len(events))
        self.begun = self.begun or streamed or builder.generated
        if streamed:
            self._queue.append(_Piece(now, events, builder.output_tokens))
        self._changed.set()

    def keep(self, size: int) -> None:
        self._take(size)

    async def linger(self, *, for_first_token: bool) -> None:
        """How far the upstream has got must not show in when the slot comes free."""
        if for_first_token:
            await self.generated.wait()

    async def _read(self, work: Work) -> Ending:
        try:
            return await work()
        finally:
            self._ended = self._holds.clock()
            self._changed.set()

    async def _wait_for_release(self, reading: asyncio.Task[Ending]) -> float:
        """An error, or a reply that is not a stream, counts as the first token."""
        schedule = self._schedule
        await self._sleep_until(schedule.dispatched + schedule.deadline)
        began = self._began()
        self.exchange.overran = began is None or schedule.overruns(began)
        self._at_deadline(self.exchange.overran)
        while (began := self._began()) is None:
            await self._next_change()
        if self._first_token is None and reading.exception():
            self._queue.clear()  # The tenant gets a plain error, with its status.
        await self._sleep_until(schedule.release(began))
        self.exchange.held_seconds = schedule.shift(began)
        self._queue = deque(piece._replace(arrived=max(began, piece.arrived)) for piece in self._queue)
        return schedule.shift(began)

    async def _pass_on(self, shift: float) -> None:
        while self._queue or self._ended is None:
            if not self._queue:
                await self._next_change()
                continue
            await self._sleep_until(self._queue[0].arrived + shift)
            due, now = [self._queue.popleft()], self._holds.clock()
            while self._queue and self._queue[0].arrived + shift <= now:
                due.append(self._queue.popleft())
            events = b"".join(piece.events for piece in due)
            self.exchange.release(due[-1].output_tokens)
            await self.exchange.reply.events(events)
            self._free(len(events))
        await self._sleep_until(self._ended + shift)

    def _began(self) -> float | None:
        return self._ended if self._first_token is None else self._first_token

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _sleep_until(self, moment: float) -> None:
        while (left := moment - self._holds.clock()) > 1e-6:  # noqa: ASYNC110
            await asyncio.sleep(max(left, _TIMER_S))

    def _take(self, size: int) -> None:
        self._holds.take(self.exchange.tenant or "", size, self._bytes, self.exchange.rules.settings.hold)
        self._bytes += size

    def _free(self, size: int) -> None:
        self._holds.give_back(self.exchange.tenant or "", size)
        self._bytes -= size


def _in_our_words(error: UpstreamWordsError) -> ApiError:
    """An upstream's own may tell how much of its quota or memory the request would have used."""
    if error.status != 429 and error.status < 500:
        return error
    headers = {}
    with suppress(KeyError):
        headers["retry-after"] = str(rounded_wait(int(error.headers["retry-after"])))
    message = "The upstream's rate limit is reached." if error.status == 429 else "The upstream failed."
    return ApiError(error.code, message, status=error.status, headers=headers)
