"""Holding a reply to its schedule."""

import asyncio
import random
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import NamedTuple

from cachewall.config.settings import HoldSettings
from cachewall.dialects.base import ReplyBuilder
from cachewall.proxy.exchange import Exchange
from cachewall.proxy.hold_terms import HoldTerms
from cachewall.proxy.outlet import Ending, Outlet, Work
from cachewall.proxy.relay import RATE_LIMITED, UpstreamWordsError
from cachewall.walls.timing import Escalation, Schedule, most_dither, rounded_wait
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
        self._escalations: dict[tuple[str, Hashable], Escalation] = defaultdict(Escalation)

    def outlet(
        self, exchange: Exchange, curve_key: Hashable, terms: HoldTerms, report: Callable[[bool], None]
    ) -> "HeldOutlet":
        """A tenant's deadlines escalate apart for each `curve_key`. `report` is told whether the reply overran."""
        escalation = self._escalations[exchange.tenant or "", curve_key]

        def on_release(overran: bool) -> None:
            escalation.observe(overran=overran)
            report(overran)

        deadline = terms.deadline * escalation.factor
        schedule = Schedule(self.clock(), deadline + terms.stop_seconds, self._dither() * most_dither(deadline))
        return HeldOutlet(exchange, self, schedule, terms, on_release)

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
        self, exchange: Exchange, holds: Holds, schedule: Schedule, terms: HoldTerms, on_release: Callable[[bool], None]
    ) -> None:
        super().__init__(exchange)
        self._holds = holds
        self._schedule = schedule
        self._terms = terms
        self._on_release = on_release
        self._queue: deque[_Piece] = deque()
        self._bytes = 0
        self._first_token: float | None = None
        self._unseen_token: float | None = None  # the first chunk that seemed to stand for a token with no text
        self._ended: float | None = None
        self._changed = asyncio.Event()

    async def deliver(self, work: Work) -> Ending:
        reading = asyncio.create_task(self._read(work))
        try:
            shift = await self._wait_for_release(reading)
            self.generated.set()
            if self._terms.at_once:
                await self._sleep_until(await self._end() + shift)
            await self._pass_on(shift)
            return reading.result()
        except UpstreamWordsError as error:
            raise _in_our_words(error) from None
        finally:
            if not self.generated.is_set():  # The client left first.
                began = self._began()
                self.exchange.held_seconds = 0 if began is None else self._holds.clock() - began
            reading.cancel()
            self._free(self._bytes)
            await asyncio.gather(reading, return_exceptions=True)

    async def write(self, events: bytes, builder: ReplyBuilder) -> None:
        now = self._holds.clock()
        if self._first_token is None:
            if builder.generated_unseen and self._unseen_token is None:
                self._unseen_token = now
            if builder.generated or self._terms.opens_late:
                self._first_token = now
        self._take(len(events))
        if events and not builder.envelope.assemble:
            self._queue.append(_Piece(now, events, builder.output_tokens))
        self.begun = self.begun or bool(self._queue) or self._first_token is not None or builder.generated_unseen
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
        """Wait until the reply's first bytes may leave, and return the delay of all that follows.

        An error, or a reply that is not a stream, counts as the first token.
        """
        while (began := self._began()) is None:
            await self._next_change()
        if self._is_gathered():
            began = await self._end()
            generating = self._generation_seconds()
            prefilled = began - generating
        elif self._unseen_token is not None and not self._terms.opens_late:
            # That chunk may have come before the prefill after all. A whole deadline after it covers both cases.
            prefilled = self._unseen_token
            generating = max(began - prefilled, self._schedule.deadline - self._terms.stop_seconds)
        else:
            prefilled, generating = began, 0
        release = self._schedule.release(prefilled) + generating
        await self._sleep_until(release)
        if self._first_token is None and reading.exception():
            self._queue.clear()  # The tenant gets a plain error, with its status.
        self.exchange.held_seconds, self.exchange.overran = release - began, self._schedule.overruns(prefilled)
        self._on_release(self.exchange.overran)
        self._queue = deque(piece._replace(arrived=max(began, piece.arrived)) for piece in self._queue)
        return release - began

    def _is_gathered(self) -> bool:
        if self._terms.gathered != "unless its reasoning shows":
            return self._terms.gathered == "yes"
        builder = self.exchange.builder
        return self._unseen_token is None and not (builder is not None and builder.reasoned)

    def _generation_seconds(self) -> float:
        """No less than the generation took, from the number of tokens alone."""
        builder = self.exchange.builder
        if builder is None:
            return 0
        all_tokens = builder.usage.output if builder.usage else builder.output_tokens
        return self._terms.token_seconds * (all_tokens if self._terms.in_turn else builder.longest_choice_tokens)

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

    async def _end(self) -> float:
        """Wait for the upstream's reply to end, and return when it did."""
        while self._ended is None:
            await self._next_change()
        return self._ended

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
    message = RATE_LIMITED if error.status == 429 else "The upstream failed."
    return ApiError(error.code, message, status=error.status, headers=headers)
