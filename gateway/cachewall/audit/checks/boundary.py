"""Is a prompt really read at every size that the endpoint advertises, and refused beyond?"""

from cachewall.audit.check import Advance, Check
from cachewall.audit.outcome import Outcome, Verdict
from cachewall.probes.boundary import Result, sweep
from cachewall.walls.door import Door


class Boundary(Check):
    name = "boundary"
    steps = None

    _result = Result("not run", "the endpoint advertises no limit; give --context-tokens")

    @property
    def tokens(self) -> int:
        return 4 * (self.plan.context_tokens or 0)

    async def run(self, advance: Advance) -> None:
        if limit := self.plan.context_tokens:
            self._result = Result("incomplete", "it did not finish")
            self._result = await sweep(self.own, Door(limit), pool_known=False, intrusive=True)

    def outcome(self) -> Outcome:
        result, evidence, last_good, complete = self._result
        figures = {"advertised_tokens": self.plan.context_tokens, "last_good_tokens": last_good}
        summary = f"{evidence[0].upper()}{evidence[1:]}.".replace("today's probe budget", "the budget")
        verdict: Verdict = (
            "leak" if result == "failed" else "no evidence" if result == "passed" and complete else "inconclusive"
        )
        return Outcome(self.name, verdict, summary, figures)
