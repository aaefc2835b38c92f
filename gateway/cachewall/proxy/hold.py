"""The hold: delaying a reply so that a cache hit starts no sooner than a miss would have."""

import asyncio
import random
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from cachewall.calls.errors import RATE_LIMITED, ForwardedUpstreamError
from cachewall.calls.relay import Ending
from cachewall.config.settings import HoldSettings
from cachewall.dialects.replies import ReplyBuilder, ReplyEncoder
from cachewall.proxy.downstream import Downstream
from cachewall.proxy.hold_terms import Gather, HoldTerms
from cachewall.proxy.reply_writer import Attempts, ReplyWriter
from cachewall.sharing.resources import Resources, Use
from cachewall.walls.timing import Escalation, Schedule, most_dither, rounded_wait
from cachewall_wire.errors import ApiError

_RANDOM = random.SystemRandom()
_TIMER_S = 0.001  # uvloop's resolution; its timers can also fire early
_ROUNDING_S = 1e-6  # A wait that is no longer than this is over.


class HoldFullError(ApiError):
    """A reply does not fit in the memory that held replies may take."""


@dataclass(slots=True)
class _History:
    """What one tenant's held replies on one curve have shown. No other tenant's replies depend on it."""

    escalation: Escalation = field(default_factory=Escalation)
    had_late_whole_reply: bool = False


class Holds:
    """What all held replies share: their memory, and each tenant's correction to its deadlines."""

    def __init__(
        self, clock: Callable[[], float] = time.monotonic, dither: Callable[[], float] = _RANDOM.random
    ) -> None:
        self.clock = clock
        self.total_bytes = 0
        self._dither = dither
        self._tenant_bytes: Counter[str] = Counter()
        self._histories: dict[tuple[str, Hashable], _History] = defaultdict(_History)

    def new_writer(
        self, client: Downstream, tenant: str, curve_key: Hashable, terms: HoldTerms, report: Callable[[bool], None]
    ) -> "HeldWriter":
        """Start holding one reply, with a deadline that counts from now.

        A tenant's deadlines escalate apart for each `curve_key`. `report` is told whether the reply overran.
        """
        history = self._histories[tenant, curve_key]
        escalation = history.escalation

        def on_release(overran: bool) -> None:
            escalation.observe(overran=overran)
            report(overran)

        deadline = terms.deadline * escalation.factor
        dither = self._dither() * most_dither(deadline)
        schedule = Schedule(self.clock(), deadline + terms.stop_string_seconds, dither)
        return HeldWriter(client, tenant, self, schedule, terms, history, on_release)

    def take(self, tenant: str, size_bytes: int, request_bytes: int, limits: HoldSettings) -> None:
        """Count more memory for a request that has `request_bytes` already. Raises `HoldFullError` if there is none."""
        tenant_bytes = self._tenant_bytes[tenant] + size_bytes
        if (
            request_bytes + size_bytes > limits.request_bytes
            or tenant_bytes > limits.total_bytes * limits.tenant_percent / 100
            or self.total_bytes + size_bytes > limits.total_bytes
        ):
            error = HoldFullError("upstream_error", "The reply is larger than the gateway can hold.")
            raise error.because("its reply is past the `hold` bounds")
        self._tenant_bytes[tenant] = tenant_bytes
        self.total_bytes += size_bytes

    def give_back(self, tenant: str, size_bytes: int) -> None:
        """Count so much memory as a tenant's no longer."""
        self._tenant_bytes[tenant] -= size_bytes
        self.total_bytes -= size_bytes


class _Piece(NamedTuple):
    arrived: float
    events: bytes
    output_tokens: int  # of the reply up to here


class _Readiness(NamedTuple):
    """When a reply could first have been sent, and how the time until then was spent."""

    ready_at: float
    prefilled_at: float  # This is what the deadline applies to.
    generation_s: float  # that is allowed on top of the deadline


class HeldWriter(ReplyWriter):
    """Reads the upstream eagerly on a task of its own, and passes each piece on when its time has come.

    The reply's start waits for its deadline. All that follows is delayed by as much, so a stream keeps its pace.
    """

    delays_opening = False  # It must know when the opening events came, and keeps them back itself.

    def __init__(
        self,
        client: Downstream,
        tenant: str,
        holds: Holds,
        schedule: Schedule,
        terms: HoldTerms,
        history: _History,
        on_release: Callable[[bool], None],
    ) -> None:
        super().__init__(client)
        self.gathers = terms.gather is Gather.ALWAYS
        self.resources = client.resources.for_held_reply()
        self._tenant = tenant
        self._holds = holds
        self._schedule = schedule
        self._terms = terms
        self._history = history
        self._on_release = on_release
        self._queue: deque[_Piece] = deque()
        self._held_bytes = 0
        self._came_whole = False
        self._first_token_at: float | None = None
        self._unseen_token_at: float | None = None  # the first chunk that seemed to stand for a token with no text
        self._ended_at: float | None = None
        self._changed = asyncio.Event()
        self._end_is_due = asyncio.Event()

    async def deliver(self, attempts: Attempts) -> Ending:
        """Run `attempts` on a task, and pass on what they write, and their ending or error, when each is due."""
        reading = asyncio.create_task(self._read(attempts))
        try:
            delay = await self._wait_for_release(reading)
            self._first_token_out.set()
            if self._terms.releases_whole_stream:
                ended_at = await self._wait_for_end()
                await self._sleep_until(ended_at + delay)
            await self._pass_on(delay)
            self._end_is_due.set()
            return await reading
        except ForwardedUpstreamError as error:
            raise _without_load_details(error) from None
        finally:
            if not self._first_token_out.is_set():  # The client left first.
                self._client.log.held_seconds = self._seconds_held_so_far()
            reading.cancel()
            self._give_back(self._held_bytes)
            self.resources.close()
            await asyncio.gather(reading, return_exceptions=True)
            del reading  # Its error leads back here, and a cycle would wait for the collector.

    def start_attempt(self, builder: ReplyBuilder, encoder: ReplyEncoder) -> None:
        """Drop the opening events of the attempt before, which failed."""
        super().start_attempt(builder, encoder)
        while self._queue:
            piece = self._queue.pop()
            self.resources.add_memory(Use.HELD, -len(piece.events))
        self._give_back(self._held_bytes)

    async def write(self, events: bytes, builder: ReplyBuilder) -> None:
        """Queue a stream's next events, and note when its first token came. Raises `HoldFullError`."""
        now = self._holds.clock()
        if self._first_token_at is None:
            if builder.has_textless_token and self._unseen_token_at is None:
                self._unseen_token_at = now
            if builder.has_first_token or self._terms.first_event_after_prefill:
                self._first_token_at = now
        self._reserve(len(events))
        if events and not builder.context.assemble:
            self.resources.add_memory(Use.HELD, len(events))
            self._queue.append(_Piece(now, events, builder.output_tokens))
        if self._first_token_at is not None or builder.has_textless_token:
            self.begun = True
        self._changed.set()

    async def wait_until_end_is_due(self) -> Resources:
        """Take the reply as ended now, and wait until its end is due.

        The tenant can make long work wait behind its own. If that wait began sooner for a hit, so would its end.
        """
        self.begun = True
        self._note_end()
        await self._end_is_due.wait()
        return self._client.resources

    def note_whole_reply(self, size_bytes: int) -> None:
        """Count the memory of a reply that came all at once. Raises `HoldFullError`."""
        self._came_whole = True
        self._reserve(size_bytes)

    async def linger(self, *, for_first_token: bool) -> None:
        """With `for_first_token`, wait for the reply's release before the upstream request is cancelled.

        It waits for nothing that is off the schedule, since the time at which the tenant's slot comes free must not
        show a hit.
        """
        if for_first_token:
            await self._first_token_out.wait()

    async def _read(self, attempts: Attempts) -> Ending:
        try:
            return await attempts()
        finally:
            self._note_end()

    def _note_end(self) -> None:
        if self._ended_at is None:
            self._ended_at = self._holds.clock()
            self._changed.set()

    async def _wait_for_release(self, reading: asyncio.Task[Ending]) -> float:
        """Wait until the reply's first bytes may leave, and return the delay of all that follows."""
        ready_at, prefilled_at, generation_s = await self._wait_until_ready()
        release_at = self._schedule.release(prefilled_at) + generation_s
        await self._sleep_until(release_at)

        if self._first_token_at is None and reading.done() and reading.exception():
            self._queue.clear()  # The tenant gets a plain error, with its status.
        overran = self._schedule.overruns(prefilled_at)
        self._client.log.held_seconds = release_at - ready_at
        self._client.log.overran = overran
        self._on_release(overran)
        # What came before the first token leaves with it.
        self._queue = deque(piece._replace(arrived=max(ready_at, piece.arrived)) for piece in self._queue)
        return release_at - ready_at

    async def _wait_until_ready(self) -> _Readiness:
        """Wait until enough of the reply has come to tell when its prefill ended."""
        while (began_at := self._began_at()) is None:
            await self._next_change()

        if self._must_gather() or self._ignored_stream(began_at):
            ended_at = await self._wait_for_end()
            generation_s = self._most_generation_seconds()
            return _Readiness(ended_at, prefilled_at=ended_at - generation_s, generation_s=generation_s)
        if self._unseen_token_at is not None and not self._terms.first_event_after_prefill:
            # That chunk may have come before the prefill after all. A whole deadline after it covers both cases.
            prefill_deadline_s = self._schedule.deadline - self._terms.stop_string_seconds
            generation_s = max(began_at - self._unseen_token_at, prefill_deadline_s)
            return _Readiness(began_at, prefilled_at=self._unseen_token_at, generation_s=generation_s)
        return _Readiness(began_at, prefilled_at=began_at, generation_s=0)

    def _must_gather(self) -> bool:
        """Whether the first token cannot show when the prefill ended, so that the hold must go by the reply's end."""
        if self._terms.gather is Gather.UNLESS_REASONING_SHOWS:
            reasoning_shows = self._builder is not None and self._builder.began_with_reasoning
            return self._unseen_token_at is None and not reasoning_shows
        return self._terms.gather is Gather.ALWAYS

    def _ignored_stream(self, ended_at: float) -> bool:
        """Whether the upstream answered a request for a stream all at once, and its generation takes enough to matter.

        One such reply that comes after its deadline shows that. From then on all of them are gathered, so a tenant
        cannot use generation to put a hit just before the deadline and a miss just after it.
        """
        if self._came_whole and self._schedule.overruns(ended_at):
            self._history.had_late_whole_reply = True
        return self._came_whole and self._history.had_late_whole_reply

    def _most_generation_seconds(self) -> float:
        """Return an upper bound on the time that generation took, from the number of tokens alone."""
        builder = self._builder
        if builder is None:
            return 0
        if not self._terms.sequential_choices:
            tokens = builder.longest_choice_tokens
        elif builder.usage:
            tokens = builder.usage.output
        else:
            tokens = builder.output_tokens
        return self._terms.token_seconds * tokens

    async def _pass_on(self, delay: float) -> None:
        """Write each piece `delay` after it arrived, and return when the reply's end is due."""
        while self._queue or self._ended_at is None:
            if not self._queue:
                await self._next_change()
                continue
            await self._sleep_until(self._queue[0].arrived + delay)
            due = [self._queue.popleft()]
            now = self._holds.clock()
            while self._queue and self._queue[0].arrived + delay <= now:
                due.append(self._queue.popleft())
            events = b"".join(piece.events for piece in due)
            await self._client.write_events(events, due[-1].output_tokens)
            self._give_back(len(events))
            self.resources.add_memory(Use.HELD, -len(events))
        await self._sleep_until(self._ended_at + delay)

    def _began_at(self) -> float | None:
        """Return when the first token came. An error, or a reply that is not a stream, counts as one."""
        if self._first_token_at is None:
            return self._ended_at
        return self._first_token_at

    def _seconds_held_so_far(self) -> float:
        began_at = self._began_at()
        if began_at is None:
            return 0
        return self._holds.clock() - began_at

    async def _wait_for_end(self) -> float:
        """Wait for the upstream's reply to end, and return when it did."""
        while self._ended_at is None:
            await self._next_change()
        return self._ended_at

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _sleep_until(self, moment: float) -> None:
        while (left_s := moment - self._holds.clock()) > _ROUNDING_S:  # noqa: ASYNC110
            await asyncio.sleep(max(left_s, _TIMER_S))

    def _reserve(self, size_bytes: int) -> None:
        self._holds.take(self._tenant, size_bytes, self._held_bytes, self._client.snapshot.settings.hold)
        self._held_bytes += size_bytes

    def _give_back(self, size_bytes: int) -> None:
        self._holds.give_back(self._tenant, size_bytes)
        self._held_bytes -= size_bytes


def _without_load_details(error: ForwardedUpstreamError) -> ApiError:
    """Reword a 429 or a 5xx, whose own words may tell how much quota or memory the request would have used."""
    if error.status != 429 and error.status < 500:
        return error
    headers = {}
    if "retry-after" in error.headers:
        wait_s = int(error.headers["retry-after"])
        headers["retry-after"] = str(rounded_wait(wait_s))
    message = RATE_LIMITED if error.status == 429 else "The upstream failed."
    return ApiError(error.code, message, status=error.status, headers=headers).because(error.cause)
