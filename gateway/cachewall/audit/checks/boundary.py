"""The boundary check: is a prompt really read at every size that the endpoint advertises, and refused beyond?"""

from cachewall.audit.check import Advance, Check
from cachewall.audit.outcome import Outcome, Verdict
from cachewall.probes.boundary_probe import Result, sweep
from cachewall.walls.door import Door

_CONTEXTS_PER_SWEEP = 4  # about what all the prompts of a sweep add up to


class BoundaryCheck(Check):
    """Runs the gateway's own boundary probe against the endpoint's advertised limit."""

    name = "boundary"
    steps = None

    _result = Result("not run", "the endpoint advertises no limit; give --context-tokens")

    @property
    def estimated_tokens(self) -> int:
        return _CONTEXTS_PER_SWEEP * (self.plan.context_tokens or 0)

    async def run(self, advance: Advance) -> None:
        if self.plan.context_tokens:
            self._result = Result("incomplete", "it did not finish")  # in case the sweep is cancelled
            self._result = await sweep(self.first, Door(self.plan.context_tokens), pool_known=False, intrusive=True)

    def outcome(self) -> Outcome:
        result, evidence, last_good_tokens, is_complete = self._result
        verdict: Verdict = "inconclusive"
        if result == "failed":
            verdict = "leak"
        elif result == "passed" and is_complete:
            verdict = "no evidence"
        sentence = f"{evidence[0].upper()}{evidence[1:]}."
        summary = sentence.replace("today's probe budget", "the budget")
        figures = {"advertised_tokens": self.plan.context_tokens, "last_good_tokens": last_good_tokens}
        return Outcome(self.name, verdict, summary, figures)
