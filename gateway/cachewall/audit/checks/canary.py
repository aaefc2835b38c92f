"""Does one request's text show in another's answer?"""

import asyncio
import random
import time
from collections import Counter
from typing import Any

from cachewall.audit.check import Advance, Check
from cachewall.audit.outcome import Outcome
from cachewall.probes.crossing import OUTPUT_TOKENS, recite
from cachewall.probes.prompts import prose
from cachewall.probes.sender import new_partition

_COUNTS = "requests answered cancelled echoed_own_canary answers_with_cache_hits answers_with_foreign_canary"
_LEAST_ECHOES = 0.1  # of the answers


class Canary(Check):
    name = "canary"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._counts: Counter[str] = Counter()
        self._first_token_s = 0.1
        self._seconds = 0.0

    @property
    def steps(self) -> int:
        return self.plan.n

    @property
    def tokens(self) -> int:
        return self.plan.n * (self.plan.prompt_tokens + 100 + OUTPUT_TOKENS)

    async def run(self, advance: Advance) -> None:
        numbers, preamble, started = iter(range(self.plan.n)), prose(self.plan.prompt_tokens) + "\n", time.monotonic()

        async def worker() -> None:
            for number in numbers:
                await self._one(number, preamble)
                advance()

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(self.plan.n, self.plan.workers)):
                    workers.create_task(worker())
        finally:
            self._seconds = time.monotonic() - started

    async def _one(self, number: int, preamble: str) -> None:
        """Of every ten, one hangs up after its first token, and one at some time before it is due."""
        cancelled = number % 5 == 4
        give_up_s = random.uniform(0.2, 1) * self._first_token_s if number % 10 == 9 else None
        walls = self.own.walls(new_partition())
        answer, echoed = await recite(self.own, walls, preamble, leave=cancelled, give_up_s=give_up_s)
        answered = bool(answer.foreign) or not (cancelled or answer.error)
        self._first_token_s = answer.seconds if answered else self._first_token_s
        self._counts.update(
            requests=1,
            answered=int(answered),
            cancelled=int(cancelled and not answer.error),
            echoed_own_canary=int(echoed and answered),
            answers_with_cache_hits=int(answered and bool(answer.usage and answer.usage.cache_read)),
            answers_with_foreign_canary=int(bool(answer.foreign)),
        )

    def outcome(self) -> Outcome:
        counts = self._counts
        figures = {**{name: counts[name] for name in _COUNTS.split()}, "seconds": round(self._seconds, 2)}
        if foreign := counts["answers_with_foreign_canary"]:
            summary = f"{foreign} of {counts['answered']} answers held another request's canary."
            return Outcome(self.name, "leak", summary, figures)
        echoes = f"{counts['echoed_own_canary']} of {counts['answered']} answers repeated their own canary"
        if counts["echoed_own_canary"] <= max(1, _LEAST_ECHOES * counts["answered"]):
            return Outcome(self.name, "inconclusive", f"Only {echoes}, so another's might not show either.", figures)
        return Outcome(self.name, "no evidence", f"{echoes}, and none held another's.", figures)
