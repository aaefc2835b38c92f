"""The neighbour check: is one key told of a cache hit on a prompt that only the other has sent?"""

from typing import Literal, NamedTuple

from cachewall.audit.check import Advance, Check
from cachewall.audit.client import AuditClient
from cachewall.audit.outcome import Outcome
from cachewall.audit.plan import Plan
from cachewall.audit.statistics import fisher
from cachewall.probes.prompts import prose

_ALPHA = 0.01
_MAX_WARM_SENDS = 6  # until a key hits its own prompt
_MAX_COLD_TRIALS = 3  # after which a key that has never hit is taken not to


class _Trial(NamedTuple):
    hit: bool  # The other key hit the prompt that the first had sent.
    control_hit: bool  # It hit a fresh prompt.


class NeighbourCheck(Check):
    """Has the first key cache a prompt, and reads the other key's count of cached tokens for the same prompt."""

    name = "neighbour"

    def __init__(self, plan: Plan, first: AuditClient, other: AuditClient | None) -> None:
        super().__init__(plan, first, other)
        self._trials: list[_Trial] = []
        self._first_cold_trials = 0  # in which the first key never hit its own prompt
        self._other_cold_trials = 0
        self._other_can_hit = False

    @property
    def steps(self) -> int:
        return self.plan.trials

    @property
    def estimated_tokens(self) -> int:
        return (self.plan.trials * (3 + self.plan.warm_sends) + 2) * self.plan.sent_tokens

    async def run(self, advance: Advance) -> None:
        if self.other is None:
            return
        for trials_run in range(1, self.plan.trials + 1):
            await self._run_trial(self.other)
            advance()
            if trials_run == _MAX_COLD_TRIALS and self._first_cold_trials == trials_run:
                return

    async def _run_trial(self, other: AuditClient) -> None:
        fresh_prompt = prose(self.plan.prompt_tokens)
        control = await other.ask(fresh_prompt)

        # The other key's misses mean nothing unless it is told of its own hits.
        if not self._other_can_hit and self._other_cold_trials < _MAX_COLD_TRIALS:
            match await _warm(other, fresh_prompt):
                case "hit":
                    self._other_can_hit = True
                case "cold":
                    self._other_cold_trials += 1

        prompt = prose(self.plan.prompt_tokens)
        match await _warm(self.first, prompt):
            case "hit":
                reply = await other.ask(prompt)
                if not reply.error and not control.error:
                    self._trials.append(_Trial(other.is_hit(reply), other.is_hit(control)))
            case "cold":
                self._first_cold_trials += 1

    def outcome(self) -> Outcome:
        trials = len(self._trials)
        hits = sum(trial.hit for trial in self._trials)
        control_hits = sum(trial.control_hit for trial in self._trials)
        p_value = fisher(hits, control_hits, trials)
        figures = {
            "trials": trials,
            "hits": hits,
            "control_hits": control_hits,
            "p_value": p_value,
            "trials_without_own_hit": self._first_cold_trials,
        }
        counts = (
            f"The other key hit {hits} of {trials} prompts that only the first had sent, "
            f"and {control_hits} of {trials} fresh ones"
        )
        if p_value < _ALPHA:
            return Outcome(self.name, "leak", f"{counts} (p = {p_value:.2g}).", figures)
        if hits > control_hits:
            summary = f"{counts}, which is too few to be sure (p = {p_value:.2g})."
            return Outcome(self.name, "inconclusive", summary, figures | {"suspicious": True})
        if trials <= self._first_cold_trials or not self._other_can_hit or control_hits:
            summary = (
                "No control: the cache counts do not tell a key's own repeated prompt from a fresh one. "
                "They may be hidden, or the prompt too short."
            )
            return Outcome(self.name, "inconclusive", summary, figures)
        least_p_value = fisher(hits=trials, control_hits=0, trials=trials)
        if least_p_value >= _ALPHA:
            return Outcome(self.name, "inconclusive", f"{counts}, but so few trials could not show a leak.", figures)
        return Outcome(self.name, "no evidence", f"{counts}.", figures)


async def _warm(client: AuditClient, prompt: str) -> Literal["hit", "cold", "failed"]:
    """Send a prompt until the client is told of a hit, and return how that ended."""
    for _ in range(_MAX_WARM_SENDS):
        reply = await client.ask(prompt)
        if reply.error:
            return "failed"
        if client.is_hit(reply):
            return "hit"
    return "cold"
