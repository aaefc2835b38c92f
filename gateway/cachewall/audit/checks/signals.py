"""Which fields and headers tell a hit from a miss, or carry the server's time?"""

from typing import Any, NamedTuple

from cachewall.audit.caller import Caller
from cachewall.audit.check import Advance, Check
from cachewall.audit.fields import Fields, fields_of, is_server_time, number_in
from cachewall.audit.outcome import Outcome
from cachewall.probes.prompts import prose

_ROUNDS = 6  # streamed, and as many not. Chance separates a noisy field's values once in 9,000 runs.
_NAMED = 6


class _Round(NamedTuple):
    """The replies to one prompt."""

    miss: Fields
    hit: Fields
    again: Fields  # which shows what changes anyway, as ids do
    other: Fields | None


class Signals(Check):
    name = "signals"
    steps = 2 * _ROUNDS

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._rounds: dict[bool, list[_Round]] = {False: [], True: []}

    @property
    def tokens(self) -> int:
        return self.steps * (2 + self.plan.warm_sends + bool(self.other)) * self.plan.prompt_tokens

    async def run(self, advance: Advance) -> None:
        for stream in [False, True] * _ROUNDS:
            prompt = prose(self.plan.prompt_tokens)
            callers = [self.own] * (2 + self.plan.warm_sends) + ([self.other] if self.other else [])
            replies = [await _reply(caller, prompt, stream=stream) for caller in callers]
            if all(replies):
                other = replies.pop() if self.other else None
                self._rounds[stream].append(_Round(replies[0], replies[-2], replies[-1], other))
            advance()

    def outcome(self) -> Outcome:
        found: dict[str, dict[str, Any]] = {}
        for rounds in self._rounds.values():
            for name in sorted({name for one in rounds for name in one.miss | one.hit}):
                if name not in found and (signal := _signal(name, rounds)):
                    found[name] = signal
        figures, names = {"signals": list(found.values())}, _listed(list(found))
        if crossing := [name for name, signal in found.items() if signal["other_key_sees_the_hit"]]:
            summary = f"The other key can read the first key's hits in {_listed(crossing)}."
            return Outcome(self.name, "leak", summary, figures)
        if found and not self.other:
            summary = f"Whoever shares this key's cache can read its state in {names}."
            return Outcome(self.name, "leak", summary, figures)
        if max(map(len, self._rounds.values())) < _ROUNDS / 2:
            return Outcome(self.name, "inconclusive", "Too few calls were answered to compare.", figures)
        summary = "No field or header tells a hit from a miss, or carries the server's time."
        if found:
            summary = f"A key can read its own cache's state in {names}. None gave the other key's away."
        return Outcome(self.name, "no evidence", summary, figures)


async def _reply(caller: Caller, prompt: str, *, stream: bool) -> Fields:
    answer = await caller.ask(prompt, stream=stream)
    return {} if answer.error else fields_of(answer, caller.budget.without_keys)


def _signal(name: str, rounds: list[_Round]) -> dict[str, Any] | None:
    telling = [one for one in rounds if one.miss.get(name) != one.hit.get(name) == one.again.get(name)]
    timed = all(is_server_time(name, one.miss.get(name)) for one in rounds)
    steady = len(telling) >= max(2, len(rounds) / 2)
    if not (steady or timed or _separates(name, rounds)):
        return None
    seen = sum(one.other is not None and one.other.get(name) == one.hit.get(name) for one in telling)
    example = (telling or rounds)[0]
    return {
        "name": name,
        "reason": "carries the server's time" if timed else "differs between a hit and a miss",
        "miss": example.miss.get(name),
        "hit": example.hit.get(name),
        "other_key_sees_the_hit": steady and not timed and name != "header content-length" and seen > len(telling) / 2,
    }


def _separates(name: str, rounds: list[_Round]) -> bool:
    """A number that is never the same twice, but always lower for a hit, or always higher."""
    misses = [value for one in rounds if (value := number_in(one.miss.get(name))) is not None]
    hits = [value for one in rounds for hit in (one.hit, one.again) if (value := number_in(hit.get(name))) is not None]
    return len(hits) == 2 * len(misses) == 2 * _ROUNDS and (max(hits) < min(misses) or min(hits) > max(misses))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
