"""Following one request's grammar, and its other rules for tokens, in a helper process of its own beside the engine."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from cachewall_backend.api import budgets, jobs
from cachewall_backend.api.memory_budget import Holding
from cachewall_backend.api.token_rules import TokenRules
from cachewall_backend.engine.request import Constraint
from cachewall_backend.helpers.helper import Helper, Job, over_memory
from cachewall_backend.helpers.pool import HelperPool


class GrammarFollower:
    """Passes each sampled token to the request's helper, and the next mask back to the engine.

    The helper is forked for this request and ends with it, so nothing compiled is kept for another.
    """

    def __init__(self, pool: HelperPool, holding: Holding, rules: TokenRules) -> None:
        self._pool = pool
        self._holding = holding
        self._rules = rules
        self._helper: Helper | None = None
        self._counted_bytes = 0
        self._sampled: asyncio.Queue[tuple[int, int]] = asyncio.Queue()  # at most one token of each choice

    async def compile(self) -> Constraint:
        """Compile the schema, or raise a 400."""
        job = Job(jobs.compile_grammar, (self._rules,), budgets.for_compiling(self._rules.param))
        self._helper, first_mask = await self._pool.start_own_helper(self._holding.owner, job)
        self._count_memory(self._helper.usage.grown_bytes)
        loop = asyncio.get_running_loop()

        def on_sampled(choice: int, token: int) -> None:
            loop.call_soon_threadsafe(self._sampled.put_nowait, (choice, token))

        return Constraint(first_mask, on_sampled)

    @asynccontextmanager
    async def following(self, resume: Callable[[int, bytes | None], None]) -> AsyncIterator[None]:
        """During the block, call `resume` with the choice and the next mask for each token that is sampled.

        If the grammar cannot go on, the request is ended with that error.
        """
        task = asyncio.create_task(self._follow_or_end_request(resume))
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])

    def close(self) -> None:
        """End the helper."""
        if self._helper is not None:
            self._helper.close()

    async def _follow_or_end_request(self, resume: Callable[[int, bytes | None], None]) -> None:
        try:
            await self._follow(resume)
        except Exception as error:  # noqa: BLE001 (The request's own task raises it.)
            self._holding.end(error)

    async def _follow(self, resume: Callable[[int, bytes | None], None]) -> None:
        if self._helper is None:
            raise RuntimeError("the schema has not been compiled")
        saved_seconds = budgets.MAX_SAVED_TOKEN_SECONDS
        while True:
            choice, token = await self._sampled.get()
            saved_seconds = min(max(saved_seconds, 0) + budgets.TOKEN_SECONDS, budgets.MAX_SAVED_TOKEN_SECONDS)
            job = Job(jobs.advance_grammar, (choice, token), budgets.for_following(saved_seconds, self._rules.param))
            cpu_seconds_before = self._helper.usage.cpu_seconds
            mask = await self._pool.run_in_own_helper(self._holding.owner, self._helper, job)
            if self._helper.usage.grown_bytes > job.budget.memory_bytes:
                raise over_memory(job.budget)
            saved_seconds -= self._helper.usage.cpu_seconds - cpu_seconds_before
            self._count_memory(self._helper.usage.grown_bytes)
            resume(choice, mask)

    def _count_memory(self, grown_bytes: int) -> None:
        size_bytes = max(0, grown_bytes - budgets.UNCOUNTED_GRAMMAR_BYTES)
        self._holding.add(size_bytes - self._counted_bytes)
        self._counted_bytes = size_bytes
