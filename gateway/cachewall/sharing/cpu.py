"""Tenants take turns at the CPU. Whoever has had the least of it lately goes next."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any, TypeVar

from msgspec import Struct

from cachewall_wire.fair_queue import FairQueue
from cachewall_wire.long_job import SLICE_S, LongJob

Result = TypeVar("Result")

_THREADS = 128  # All but one are stopped at any time, so this bounds memory and not the use of cores.
_THREADS_PER_TENANT = 2
_ROUND_S = 0.002  # of tenants' work, before the event loop sees to its sockets and the gateway's own tasks again
_UNDER_WAY_S = 0.03  # for so long after its last work, a tenant is expected to have more
_LONGEST_PAUSE_S = 0.005
_AFTERMATH_S = 0.00005  # what a request goes on to do with a result, which is not measured


class _Turn(Struct, frozen=True):
    work: Callable[[], Any]
    unmeasured_s: float
    result: asyncio.Future[Any]


class CpuScheduler:
    """Runs tenants' work. Short work runs on the event loop, and long work on a thread, a slice at a time.

    Work starts at once until its tenant has had a slice. Then it waits for a round, of which each pass of the event
    loop has one. A light request needs a dozen passes, and would wait for a round in each. So while a tenant that is
    not waiting has a request under way, each round is followed by a pause as long. One that is alone gets all the time.

    The queues are bounded by the memory budget, since a request waits for only one turn at a time.
    """

    def __init__(self) -> None:
        self._used_s: dict[str, float] = {}  # by tenant, beyond what the others have had
        self._waiting: dict[str, deque[_Turn]] = {}
        self._unqueued_at: dict[str, float] = {}  # when each tenant last began work without waiting
        self._round_is_due = False
        self._thread_slots = FairQueue(_THREADS, slots_per_owner=_THREADS_PER_TENANT)
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="tenant")

    async def run(
        self, tenant: str, work: Callable[[], Result], unmeasured_s: float = _AFTERMATH_S, *, goes_first: bool = False
    ) -> Result:
        """Run work that takes a few milliseconds at most, in its tenant's turn.

        With `goes_first`, it goes ahead of the same tenant's other work. The tenant gets no more time for that.
        """
        if tenant not in self._waiting and self._used_s.get(tenant, 0) < SLICE_S:
            self._unqueued_at[tenant] = perf_counter()
            return self._run_now(tenant, work, unmeasured_s)
        result: Result = await self._enqueue(tenant, work, unmeasured_s, goes_first)
        return result

    async def run_long(self, tenant: str, work: Callable[[], Result], charge: Callable[[int], object]) -> Result:
        """Run work that may take long, in its tenant's turns. If this is cancelled, it ends at its next checkpoint.

        `charge` is told the memory of the JSON that the work has decoded so far, and may raise.
        """
        await self._thread_slots.acquire(tenant)
        job = LongJob(charge)
        outcome = self._start(tenant, job, work)
        try:
            while not job.finished:
                await self.run(tenant, job.run_slice)
                overrun_from = perf_counter()
                await job.until_stopped()
                self._add_use(tenant, perf_counter() - overrun_from)
            return await asyncio.wrap_future(outcome)
        finally:
            job.abandon()
            del outcome  # Its exception leads back here, and a cycle would wait for the collector.

    def _start(self, tenant: str, job: LongJob, work: Callable[[], Result]) -> Future[Result]:
        """Give a job its thread. The tenant's slot comes free only when the thread does."""
        loop = asyncio.get_running_loop()

        def release(_: object) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._thread_slots.release, tenant)

        outcome = self._threads.submit(job.main, work)
        outcome.add_done_callback(release)
        return outcome

    def _enqueue(
        self, tenant: str, work: Callable[[], Any], unmeasured_s: float, goes_first: bool
    ) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        if not self._round_is_due:
            self._round_is_due = True
            loop.call_soon(self._run_round)
        self._unqueued_at.pop(tenant, None)
        turn = _Turn(work, unmeasured_s, loop.create_future())
        turns = self._waiting.setdefault(tenant, deque())
        if goes_first:
            turns.appendleft(turn)
        else:
            turns.append(turn)
        return turn.result

    def _run_round(self) -> None:
        spent_s = 0.0
        level_s = 0.0  # Every tenant that is still waiting has had at least this.
        while self._waiting and spent_s < _ROUND_S:
            tenant = min(self._waiting, key=self._used_by)
            level_s = self._used_by(tenant)
            self._take_turn(tenant)
            spent_s += self._used_by(tenant) - level_s
        self._used_s = {tenant: used_s - level_s for tenant, used_s in self._used_s.items() if used_s > level_s}

        lately = perf_counter() - _UNDER_WAY_S
        self._unqueued_at = {tenant: at for tenant, at in self._unqueued_at.items() if at > lately}
        loop = asyncio.get_running_loop()
        if spent_s and self._unqueued_at:
            loop.call_later(min(spent_s, _LONGEST_PAUSE_S), self._run_round)
        elif self._waiting:
            loop.call_soon(self._run_round)
        else:
            self._round_is_due = False

    def _take_turn(self, tenant: str) -> None:
        turns = self._waiting[tenant]
        turn = turns.popleft()
        if not turns:
            del self._waiting[tenant]
        if turn.result.cancelled():
            return
        try:
            turn.result.set_result(self._run_now(tenant, turn.work, turn.unmeasured_s))
        except Exception as error:  # noqa: BLE001 (it goes to the caller)
            turn.result.set_exception(error)
        del turn  # The exception leads back here, and a cycle would wait for the collector.

    def _run_now(self, tenant: str, work: Callable[[], Result], unmeasured_s: float) -> Result:
        started = perf_counter()
        try:
            return work()
        finally:
            self._add_use(tenant, perf_counter() - started + unmeasured_s)

    def _add_use(self, tenant: str, seconds: float) -> None:
        self._used_s[tenant] = self._used_s.get(tenant, 0) + seconds

    def _used_by(self, tenant: str) -> float:
        return self._used_s.get(tenant, 0)
