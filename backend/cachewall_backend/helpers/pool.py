"""Sharing the helper processes among owners, and keeping them available."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from typing import TypeVar

from cachewall_backend.engine.capacity import queue_full
from cachewall_backend.helpers.fork_server import ForkServer
from cachewall_backend.helpers.helper import Budget, Helper, Job, OverBudgetError
from cachewall_wire.errors import ApiError
from cachewall_wire.fair_queue import FairQueue

Value = TypeVar("Value")
Result = TypeVar("Result")

log = logging.getLogger(__name__)

TURNS_PER_OWNER = 2
FULL_TURNS = 4
SHORT_TURNS = 4
SHORT_TURN_SECONDS = 0.1  # of CPU time
SHORT_TURN_BYTES = 64 * 2**20
TOKEN_TURNS = 8
CHECK_EVERY_S = 2.0

_TURN_TIMEOUT_S = 60
_CHECK_TIMEOUT_S = 10
_LOAD_TIMEOUT_S = 120
_MAX_IDLE_GROWTH_BYTES = 32 * 2**20


class HelperPool:
    """Runs jobs in helper processes, at which owners take turns.

    The job for a new request needs a *full turn*, which has the job's whole budget. While those are all taken, it first
    tries a *short turn*, so that an ordinary request does not wait for costly ones, however many owners send them.
    The jobs for the tokens of running requests have turns of their own.
    """

    def __init__(self, fork_server: ForkServer) -> None:
        self.is_working = False  # as the last check found
        self._fork_server = fork_server
        self._owner_turns = FairQueue(None, slots_per_owner=TURNS_PER_OWNER)
        self._full_turns = FairQueue(FULL_TURNS)
        self._short_turns = FairQueue(SHORT_TURNS)
        self._token_turns = FairQueue(TOKEN_TURNS, slots_per_owner=TURNS_PER_OWNER)
        self._idle: list[Helper] = []  # at most one for each full or short turn

    def waiting(self, owner: str) -> int:
        """Return how many of an owner's jobs wait behind its own. The caller must bound that."""
        return self._owner_turns.waiting(owner)

    async def run(self, owner: str, job: Job[Value]) -> Value:
        """Run a job that leaves nothing behind in its helper, which then serves any owner."""
        return await self._take_turns(owner, job, self._run_in_any_helper)

    async def start_own_helper(self, owner: str, job: Job[Value]) -> tuple[Helper, Value]:
        """Run a job in a new helper that keeps its state for one request. The caller must close the helper."""
        return await self._take_turns(owner, job, self._run_in_new_helper)

    async def run_in_own_helper(self, owner: str, helper: Helper, job: Job[Value]) -> Value:
        """Run the job for one token in a helper from `start_own_helper`."""
        async with _turn(self._token_turns, owner):
            return await helper.call(job)

    async def wait_until_loaded(self) -> None:
        """Wait for a fork server that has just started, and set `is_working`."""
        with suppress(TimeoutError):
            await self._check(_LOAD_TIMEOUT_S)

    async def supervise(self) -> None:
        """Keep `is_working` true to life, and replace a fork server that has died or hangs. This never returns."""
        while True:
            await asyncio.sleep(CHECK_EVERY_S)
            was_working = self.is_working
            try:
                await self._check(_CHECK_TIMEOUT_S)
            except TimeoutError:
                await self._restart("does not answer")
                continue
            if not self._fork_server.is_running:
                await self._restart("has died")
            elif was_working and not self.is_working:
                log.error("no helper process can be started; check the limits on processes, descriptors and memory")

    def close(self) -> None:
        """End the idle helpers."""
        while self._idle:
            self._idle.pop().close()

    async def _take_turns(self, owner: str, job: Job[Value], run: Callable[[Job[Value]], Awaitable[Result]]) -> Result:
        """Run the job for a new request in a full turn, or in a short one if that comes sooner and is enough."""
        async with _turn(self._owner_turns, owner):
            if not self._full_turns.try_acquire(owner):
                short_budget = job.budget._replace(cpu_seconds=SHORT_TURN_SECONDS, memory_bytes=SHORT_TURN_BYTES)
                with suppress(OverBudgetError):
                    async with _turn(self._short_turns, owner):
                        return await run(job._replace(budget=short_budget))
                await _wait_for_turn(self._full_turns, owner)
            try:
                return await run(job)
            finally:
                self._full_turns.release(owner)

    async def _run_in_any_helper(self, job: Job[Value]) -> Value:
        helper = self._take_idle() or await Helper.start(self._fork_server)
        try:
            return await helper.call(job)
        finally:
            self._keep_or_close(helper)

    async def _run_in_new_helper(self, job: Job[Value]) -> tuple[Helper, Value]:
        helper = await Helper.start(self._fork_server)
        try:
            return helper, await helper.call(job)
        except BaseException:
            helper.close()
            raise

    def _take_idle(self) -> Helper | None:
        while self._idle:
            helper = self._idle.pop()
            if helper.is_alive:
                return helper
        return None

    def _keep_or_close(self, helper: Helper) -> None:
        """Keep a helper for the next job, unless its last one has left it large or at a low priority."""
        if helper.is_alive and not helper.usage.is_demoted and helper.usage.grown_bytes <= _MAX_IDLE_GROWTH_BYTES:
            self._idle.append(helper)
        else:
            helper.close()

    async def _check(self, timeout_s: float) -> None:
        """Set `is_working` by forking a helper and calling it. Raises `TimeoutError` if nothing comes of that."""
        job = Job(id, (), Budget(cpu_seconds=1, memory_bytes=2**24, activity="The check"))
        try:
            async with asyncio.timeout(timeout_s):
                with closing(await Helper.start(self._fork_server)) as helper:
                    await helper.call(job)
        except ApiError:
            self.is_working = False
        else:
            self.is_working = True

    async def _restart(self, reason: str) -> None:
        log.error("the fork server %s, so it is started again", reason)
        self.is_working = False
        try:
            self._fork_server.restart()
        except OSError as error:
            log.error("the fork server cannot be started: %s", error.strerror)
            return
        await self.wait_until_loaded()


async def _wait_for_turn(turns: FairQueue, owner: str) -> None:
    """Take one of the turns, or raise a 503 if the wait for it is too long."""
    if turns.try_acquire(owner):
        return
    try:
        async with asyncio.timeout(_TURN_TIMEOUT_S):
            await turns.acquire(owner)
    except TimeoutError:
        raise queue_full() from None


@asynccontextmanager
async def _turn(turns: FairQueue, owner: str) -> AsyncIterator[None]:
    await _wait_for_turn(turns, owner)
    try:
        yield
    finally:
        turns.release(owner)
