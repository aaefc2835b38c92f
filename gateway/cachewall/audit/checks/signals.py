"""The signals check: which fields and headers tell a hit from a miss, or carry the server's time?"""

from collections.abc import Iterable
from statistics import median
from typing import Literal, NamedTuple

from cachewall.audit.check import Advance, Check
from cachewall.audit.client import AuditClient
from cachewall.audit.outcome import Outcome, Verdict
from cachewall.audit.plan import Plan
from cachewall.audit.reply_fields import Fields, fields_of, is_server_time, number_in
from cachewall.probes.prompts import prose

_ROUNDS = 6  # streamed, and as many not. Chance separates a noisy field's values once in 9,000 runs.
_MAX_NAMES_LISTED = 6
_DIFFERS = "differs between a hit and a miss"
_CARRIES_TIME = "carries the server's time"


class _Round(NamedTuple):
    """The replies to one prompt."""

    miss: Fields
    hit: Fields
    second_hit: Fields  # It shows what changes anyway, as ids do.
    other: Fields = {}  # the other key's reply
    other_miss: Fields = {}  # the other key's reply to a fresh prompt

    def shows_hit_in(self, name: str) -> bool:
        """Return whether a field has one value in both hits, and another in the miss."""
        value = self.hit.get(name)
        return value == self.second_hit.get(name) and value != self.miss.get(name)

    def shows_other_key_the_hit_in(self, name: str) -> bool:
        """Return whether the other key gets a field's value for a hit on this prompt, and not on a fresh one."""
        value = self.hit.get(name)
        return value == self.other.get(name) and value != self.other_miss.get(name)


class _Signal(NamedTuple):
    """A field that gives the cache's state away. It goes into the JSON under these names."""

    name: str
    reason: str
    miss: str | None  # an example of its value
    hit: str | None
    other_key_sees_the_hit: bool


class SignalsCheck(Check):
    """Sends each prompt several times, and compares the replies field by field."""

    name = "signals"
    steps = 2 * _ROUNDS

    def __init__(self, plan: Plan, first: AuditClient, other: AuditClient | None) -> None:
        super().__init__(plan, first, other)
        self._rounds: dict[bool, list[_Round]] = {False: [], True: []}  # by whether they were streamed

    @property
    def estimated_tokens(self) -> int:
        calls_per_round = 4 + self.plan.warm_sends
        if self.other:
            calls_per_round += 2
        return self.steps * calls_per_round * self.plan.sent_tokens

    async def run(self, advance: Advance) -> None:
        for _ in range(_ROUNDS):
            for stream in (False, True):
                await self._run_round(stream=stream)
                advance()

    async def _run_round(self, *, stream: bool) -> None:
        """Gather the replies to one new prompt. A round in which a call failed is left out."""
        prompt = prose(self.plan.prompt_tokens)
        miss = await self.first.ask(prompt, stream=stream)
        for _ in range(self.plan.warm_sends + 2):  # Behind a load balancer, a prompt may miss more than once.
            hit = await self.first.ask(prompt, stream=stream)
            if self.first.is_hit(hit) or hit.error:
                break
        second_hit = await self.first.ask(prompt, stream=stream)
        replies = [miss, hit, second_hit]
        if self.other:
            replies.append(await self.other.ask(prompt, stream=stream))
            replies.append(await self.other.ask(prose(self.plan.prompt_tokens), stream=stream))
        if any(reply.error for reply in replies):
            return
        tables = [fields_of(reply, self.first.budget.hide_keys) for reply in replies]
        if all(tables):
            self._rounds[stream].append(_Round(*tables))

    def outcome(self) -> Outcome:
        signals = self._find_signals()
        verdict, summary = self._judge(signals)
        return Outcome(self.name, verdict, summary, {"signals": [signal._asdict() for signal in signals]})

    def _find_signals(self) -> list[_Signal]:
        """Return one signal for each field that has any. One that the other key sees takes precedence."""
        signals: dict[str, _Signal] = {}
        for rounds in self._rounds.values():
            names: set[str] = set()
            for replies in rounds:
                names.update(replies.miss, replies.hit)
            for name in sorted(names):
                signal = _signal_in(name, rounds)
                if signal and (name not in signals or signal.other_key_sees_the_hit):
                    signals[name] = signal
        return list(signals.values())

    def _judge(self, signals: list[_Signal]) -> tuple[Verdict, str]:
        seen_by_other = [signal for signal in signals if signal.other_key_sees_the_hit]
        if seen_by_other:
            return "leak", f"The other key can read the first key's hits in {_list_names(seen_by_other)}."
        names = _list_names(signals)
        if signals and not self.other:
            if all(signal.reason == _CARRIES_TIME for signal in signals):
                summary = f"The server's time is in {names}, which may help a stopwatch, though no hit showed in it."
                return "inconclusive", summary
            return "leak", f"Whoever shares this key's cache can read its state in {names}."
        if all(len(rounds) < _ROUNDS / 2 for rounds in self._rounds.values()):
            return "inconclusive", "Too few calls were answered to compare."
        if signals:
            summary = f"A key sees its own hits or the server's time in {names}. None showed it the other key's hits."
            return "no evidence", summary
        return "no evidence", "No field or header tells a hit from a miss, or carries the server's time."


def _signal_in(name: str, rounds: list[_Round]) -> _Signal | None:
    """Return what one field gives away, if anything.

    It can do so in three ways: with one value on hits and another on misses; as a noisy number whose hits all lie on
    one side of its misses; or by being the server's time.
    """
    differing = [replies for replies in rounds if replies.shows_hit_in(name)]
    differs_steadily = len(differing) >= max(2, len(rounds) / 2)
    carries_time = all(is_server_time(name, replies.miss.get(name)) for replies in rounds)
    misses = _numbers(name, (replies.miss for replies in rounds))
    hits = _numbers(name, (replies.hit for replies in rounds))
    second_hits = _numbers(name, (replies.second_hit for replies in rounds))
    side = _side_of_hits(hits + second_hits, misses)

    if side:
        # The other key's values must leave its own misses in the same way, and by much of the same gap.
        others = _numbers(name, (replies.other for replies in rounds))
        other_misses = _numbers(name, (replies.other_miss for replies in rounds))
        reason = _DIFFERS
        gap = _gap(hits, misses)
        other_sees_it = _side_of_hits(others, other_misses) == side and _gap(others, other_misses) > gap / 2
    elif carries_time:
        reason = _CARRIES_TIME
        other_sees_it = False
    elif differs_steadily:
        reason = _DIFFERS
        times_seen = sum(replies.shows_other_key_the_hit_in(name) for replies in differing)
        other_sees_it = times_seen > len(differing) / 2
    else:
        return None

    example = next(iter(differing), rounds[0])
    return _Signal(
        name=name,
        reason=reason,
        miss=example.miss.get(name),
        hit=example.hit.get(name),
        other_key_sees_the_hit=other_sees_it and name != "header content-length",
    )


def _numbers(name: str, replies: Iterable[Fields]) -> list[float]:
    numbers = [number_in(reply.get(name)) for reply in replies]
    return [number for number in numbers if number is not None]


def _side_of_hits(hits: list[float], misses: list[float]) -> Literal["above", "below"] | None:
    """Return on which side of all misses all hits lie, if they do and there are enough of both."""
    if min(len(hits), len(misses)) < _ROUNDS:
        return None
    if min(hits) > max(misses):
        return "above"
    if max(hits) < min(misses):
        return "below"
    return None


def _gap(hits: list[float], misses: list[float]) -> float:
    return abs(median(hits) - median(misses))


def _list_names(signals: list[_Signal]) -> str:
    text = ", ".join(signal.name for signal in signals[:_MAX_NAMES_LISTED])
    if len(signals) > _MAX_NAMES_LISTED:
        text += f" and {len(signals) - _MAX_NAMES_LISTED} more"
    return text
