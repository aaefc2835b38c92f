"""Which fields and headers tell a hit from a miss, or carry the server's time?"""

from collections.abc import Iterable
from statistics import median
from typing import Any, NamedTuple

from cachewall.audit.caller import is_hit
from cachewall.audit.check import Advance, Check
from cachewall.audit.fields import Fields, fields_of, is_server_time, number_in
from cachewall.audit.outcome import Outcome
from cachewall.probes.prompts import prose

_ROUNDS = 6  # streamed, and as many not. Chance separates a noisy field's values once in 9,000 runs.
_NAMED = 6
_CROSSES = "other_key_sees_the_hit"
_DIFFERS, _TIMED = "differs between a hit and a miss", "carries the server's time"


class _Round(NamedTuple):
    """The replies to one prompt."""

    miss: Fields
    hit: Fields
    again: Fields  # which shows what changes anyway, as ids do
    other: Fields = {}  # the other key's
    other_miss: Fields = {}  # its reply to a fresh prompt


class Signals(Check):
    name = "signals"
    steps = 2 * _ROUNDS

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._rounds: dict[bool, list[_Round]] = {False: [], True: []}

    @property
    def tokens(self) -> int:
        return self.steps * (4 + self.plan.warm_sends + 2 * bool(self.other)) * self.plan.prompt_tokens

    async def run(self, advance: Advance) -> None:
        for stream in [False, True] * _ROUNDS:
            if all(replies := await self._round(prose(self.plan.prompt_tokens), stream=stream)):
                self._rounds[stream].append(_Round(*replies))
            advance()

    async def _round(self, prompt: str, *, stream: bool) -> list[Fields]:
        answers = [await self.own.ask(prompt, stream=stream)]
        for _ in range(self.plan.warm_sends + 2):  # Behind a load balancer, a prompt may miss more than once.
            if is_hit(hit := await self.own.ask(prompt, stream=stream)) or hit.error:
                break
        answers += [hit, await self.own.ask(prompt, stream=stream)]
        if self.other:
            answers += [await self.other.ask(text, stream=stream) for text in (prompt, prose(self.plan.prompt_tokens))]
        return [{} if answer.error else fields_of(answer, self.own.budget.without_keys) for answer in answers]

    def outcome(self) -> Outcome:
        found: dict[str, dict[str, Any]] = {}
        for rounds in self._rounds.values():
            for name in sorted({name for one in rounds for name in one.miss | one.hit}):
                if (signal := _signal(name, rounds)) and (name not in found or signal[_CROSSES]):
                    found[name] = signal
        figures, names = {"signals": list(found.values())}, _listed(list(found))
        if crossing := [name for name, signal in found.items() if signal[_CROSSES]]:
            summary = f"The other key can read the first key's hits in {_listed(crossing)}."
            return Outcome(self.name, "leak", summary, figures)
        if found and not self.other and all(signal["reason"] == _TIMED for signal in found.values()):
            summary = f"The server's time is in {names}, which may help a stopwatch, though no hit showed in it."
            return Outcome(self.name, "inconclusive", summary, figures)
        if found and not self.other:
            summary = f"Whoever shares this key's cache can read its state in {names}."
            return Outcome(self.name, "leak", summary, figures)
        if max(map(len, self._rounds.values())) < _ROUNDS / 2:
            return Outcome(self.name, "inconclusive", "Too few calls were answered to compare.", figures)
        summary = "No field or header tells a hit from a miss, or carries the server's time."
        if found:
            summary = f"A key sees its own hits or the server's time in {names}. None showed it the other key's hits."
        return Outcome(self.name, "no evidence", summary, figures)


def _signal(name: str, rounds: list[_Round]) -> dict[str, Any] | None:
    telling = [one for one in rounds if one.miss.get(name) != one.hit.get(name) == one.again.get(name)]
    timed = all(is_server_time(name, one.miss.get(name)) for one in rounds)
    misses, hits, again, others, other_misses = (_numbers(name, column) for column in zip(*rounds, strict=True))
    steady, side = len(telling) >= max(2, len(rounds) / 2), _side(hits + again, misses)
    if not (steady or side or timed):
        return None
    if side:  # The other key's values must leave its own misses in the same way, and by much of the same gap.
        gap = abs(median(hits) - median(misses))
        crosses = _side(others, other_misses) == side and abs(median(others) - median(other_misses)) > gap / 2
    else:
        seen = sum(one.other_miss.get(name) != one.other.get(name) == one.hit.get(name) for one in telling)
        crosses = steady and not timed and seen > len(telling) / 2
    example = (telling or rounds)[0]
    return {
        "name": name,
        "reason": _DIFFERS if side or not timed else _TIMED,
        "miss": example.miss.get(name),
        "hit": example.hit.get(name),
        _CROSSES: crosses and name != "header content-length",
    }


def _numbers(name: str, replies: Iterable[Fields]) -> list[float]:
    return [value for reply in replies if (value := number_in(reply.get(name))) is not None]


def _side(hits: list[float], misses: list[float]) -> int:
    """1 if every hit is above every miss, -1 if below, and otherwise 0."""
    if min(len(hits), len(misses)) < _ROUNDS:
        return 0
    return (min(hits) > max(misses)) - (max(hits) < min(misses))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
