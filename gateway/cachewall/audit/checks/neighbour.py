"""Is one key told of a cache hit on a prompt that only the other has sent?"""

from typing import Any

from cachewall.audit.caller import Caller, is_hit
from cachewall.audit.check import Advance, Check
from cachewall.audit.outcome import Outcome
from cachewall.audit.statistics import fisher
from cachewall.probes.prompts import prose

_ALPHA = 0.01
_MOST_SENDS = 6  # until a key hits its own prompt
_BLIND_TRIALS = 3  # after which a key that has never hit is taken not to


class Neighbour(Check):
    name = "neighbour"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._trials: list[tuple[bool, bool]] = []  # whether the other key hit the warmed prompt, and the control
        self._cold = 0  # trials in which the first key never hit
        self._other_can_hit = False

    @property
    def steps(self) -> int:
        return self.plan.trials

    @property
    def tokens(self) -> int:
        return (self.plan.trials * (3 + self.plan.warm_sends) + 2) * self.plan.prompt_tokens

    async def run(self, advance: Advance) -> None:
        if (other := self.other) is None:
            return
        other_cold = 0
        for number in range(self.plan.trials):
            control, prompt = await other.ask(fresh := prose(self.plan.prompt_tokens)), prose(self.plan.prompt_tokens)
            if not self._other_can_hit and other_cold < _BLIND_TRIALS:
                warm = await _warm(other, fresh)
                self._other_can_hit, other_cold = bool(warm), other_cold + (warm is False)
            if warm := await _warm(self.own, prompt):
                answer = await other.ask(prompt)
                if not (answer.error or control.error):
                    self._trials.append((is_hit(answer), is_hit(control)))
            self._cold += warm is False
            advance()
            if self._cold == number + 1 == _BLIND_TRIALS:
                return

    def outcome(self) -> Outcome:
        trials, (hits, controls) = len(self._trials), (sum(one[side] for one in self._trials) for side in (0, 1))
        p_value = fisher(hits, controls, trials)
        figures = {"trials": trials, "hits": hits, "control_hits": controls, "p_value": p_value}
        figures["trials_without_own_hit"] = self._cold
        counted = (
            f"The other key hit {hits} of {trials} prompts that only the first had sent, "
            f"and {controls} of {trials} fresh ones"
        )
        if p_value < _ALPHA:
            return Outcome(self.name, "leak", f"{counted} (p = {p_value:.2g}).", figures)
        if hits > controls:
            summary = f"{counted}, which is too few to be sure (p = {p_value:.2g})."
            return Outcome(self.name, "inconclusive", summary, figures | {"suspicious": True})
        if trials <= self._cold or not self._other_can_hit or controls:
            summary = "No control: the cache counts do not tell a key's own repeated prompt from a fresh one."
            return Outcome(
                self.name, "inconclusive", f"{summary} They may be hidden, or the prompt too short.", figures
            )
        if fisher(trials, 0, trials) >= _ALPHA:
            return Outcome(self.name, "inconclusive", f"{counted}, but so few trials could not show a leak.", figures)
        return Outcome(self.name, "no evidence", f"{counted}.", figures)


async def _warm(caller: Caller, prompt: str) -> bool | None:
    """Whether the caller came to hit. None if a call failed."""
    for _ in range(_MOST_SENDS):
        if (answer := await caller.ask(prompt)).error:
            return None
        if is_hit(answer):
            return True
    return False
