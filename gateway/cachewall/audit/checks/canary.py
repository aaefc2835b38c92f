"""The canary check: does one request's text show in another's answer?"""

import asyncio
import random
import time
from dataclasses import asdict, dataclass

from cachewall.audit.check import Advance, Check
from cachewall.audit.client import AuditClient
from cachewall.audit.outcome import Outcome
from cachewall.audit.plan import Plan
from cachewall.probes.canary_probe import OUTPUT_TOKENS, recite
from cachewall.probes.client import new_partition
from cachewall.probes.prompts import prose

_INSTRUCTION_TOKENS = 100
_MIN_ECHO_SHARE = 0.1  # of the answers


@dataclass
class _Counts:
    """What became of the requests. The fields go into the JSON under these names."""

    requests: int = 0
    answered: int = 0
    cancelled: int = 0
    echoed_own_canary: int = 0
    answers_with_cache_hits: int = 0
    answers_with_foreign_canary: int = 0


class CanaryCheck(Check):
    """Sends many requests at once, each of which asks the model to repeat a canary of its own."""

    name = "canary"

    def __init__(self, plan: Plan, first: AuditClient, other: AuditClient | None) -> None:
        super().__init__(plan, first, other)
        self._counts = _Counts()
        self._first_token_s = 0.1  # of the latest answer
        self._elapsed_s = 0.0

    @property
    def steps(self) -> int:
        return self.plan.n

    @property
    def estimated_tokens(self) -> int:
        return self.plan.n * (self.plan.prompt_tokens + _INSTRUCTION_TOKENS + OUTPUT_TOKENS)

    async def run(self, advance: Advance) -> None:
        request_numbers = iter(range(self.plan.n))  # All workers draw from this.
        preamble = prose(self.plan.prompt_tokens) + "\n"

        async def worker() -> None:
            for number in request_numbers:
                await self._send_request(number, preamble)
                advance()

        started = time.monotonic()
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(self.plan.n, self.plan.workers)):
                    workers.create_task(worker())
        finally:
            self._elapsed_s = time.monotonic() - started

    async def _send_request(self, number: int, preamble: str) -> None:
        """Send and count one request. Of every ten, one hangs up after its first token, and one before it is due."""
        hangs_up = number % 5 == 4
        give_up_s = None
        if number % 10 == 9:
            give_up_s = random.uniform(0.2, 1) * self._first_token_s
        walls = self.first.walls(new_partition())
        reply, echoed = await recite(self.first, walls, preamble, leave=hangs_up, give_up_s=give_up_s)

        counts = self._counts
        counts.requests += 1
        if hangs_up and not reply.error:
            counts.cancelled += 1
        if reply.foreign:
            counts.answers_with_foreign_canary += 1
        elif hangs_up or reply.error:
            return
        counts.answered += 1
        self._first_token_s = reply.seconds
        if echoed:
            counts.echoed_own_canary += 1
        if reply.usage and reply.usage.cache_read:
            counts.answers_with_cache_hits += 1

    def outcome(self) -> Outcome:
        counts = self._counts
        figures = {**asdict(counts), "seconds": round(self._elapsed_s, 2)}
        if counts.answers_with_foreign_canary:
            summary = (
                f"{counts.answers_with_foreign_canary} of {counts.answered} answers held another request's canary."
            )
            return Outcome(self.name, "leak", summary, figures)
        echoes = f"{counts.echoed_own_canary} of {counts.answered} answers repeated their own canary"
        if counts.echoed_own_canary <= max(1, _MIN_ECHO_SHARE * counts.answered):
            return Outcome(self.name, "inconclusive", f"Only {echoes}, so another's might not show either.", figures)
        return Outcome(self.name, "no evidence", f"{echoes}, and none held another's.", figures)
