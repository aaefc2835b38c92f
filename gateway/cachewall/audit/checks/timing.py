"""Does a stopwatch tell one key what the other has sent? After Gu et al., ICML 2025."""

import random
import string
from collections import defaultdict
from typing import Any

from cachewall.audit.caller import Caller
from cachewall.audit.check import Advance, Check
from cachewall.audit.fields import server_times
from cachewall.audit.outcome import Outcome, Samples
from cachewall.audit.statistics import Comparison, compare, least_p_value

SAME, OTHER = "same key", "other key"

_SHARED = 0.95
_SUSPICIOUS_P = 1e-4  # short of a finding, but too unlikely to call clean
_MOST_MEASURES = 10

Measures = dict[str, Samples]


class Timing(Check):
    name = "timing"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._callers = {SAME: self.own} | ({OTHER: self.other} if self.other else {})
        self._measures: dict[str, Measures] = {key: defaultdict(lambda: Samples([], [])) for key in self._callers}

    @property
    def steps(self) -> int:
        return 2 * self.plan.samples * len(self._callers)

    @property
    def tokens(self) -> int:
        return self.steps // 2 * (2 + self.plan.warm_sends) * self.plan.prompt_tokens

    async def run(self, advance: Advance) -> None:
        trials = [(key, hit) for key in self._callers for hit in (True, False)] * self.plan.samples
        for key, hit in random.sample(trials, len(trials)):
            await self._trial(self._callers[key], self._measures[key], hit=hit)
            advance()

    async def _trial(self, timed: Caller, measures: Measures, *, hit: bool) -> None:
        shared = int(self.plan.prompt_tokens * _SHARED)
        prefix, rest = _letters(shared), self.plan.prompt_tokens - shared
        for _ in range(self.plan.warm_sends * hit):
            if (await self.own.ask(prefix, _letters(rest))).error:
                return
        if not hit:  # Being second of a pair could itself change a time, so a miss follows a call too.
            await self.own.ask(_letters(4))
        if not (answer := await timed.ask(prefix, _letters(rest))).error:
            headers = {
                f"header {timed.budget.without_keys(n)[:60]}": v for n, v in server_times(answer.headers).items()
            }
            for name, value in ({"first token": answer.seconds, "end": answer.end_seconds} | headers).items():
                if name in measures or len(measures) < _MOST_MEASURES:
                    measures[name][not hit].append(value)

    def outcome(self) -> Outcome:
        return judge(self._measures, self.plan.alpha)


def judge(by_key: dict[str, Measures], alpha: float) -> Outcome:
    """Recorded samples come without the same key's, and so without a control."""
    tests = {
        key: {name: compare(samples) for name, samples in measures.items() if all(samples)}
        for key, measures in by_key.items()
    }
    strongest = {key: min(each.items(), key=lambda test: test[1].p_value) for key, each in tests.items() if each}
    threshold = alpha / max([1, *map(len, tests.values())])
    other, same = (strongest[key][1] if key in strongest else None for key in (OTHER, SAME))
    figures = {
        "p_value": other and other.p_value,
        "ks_statistic": other and other.ks_statistic,
        "threshold": threshold,
        "tests": [
            {"key": key, "measure": name, **test._asdict()}
            for key, each in tests.items()
            for name, test in each.items()
        ],
    }
    plotted = {key: next(iter(by_key[key].values())) for key in strongest if all(next(iter(by_key[key].values())))}
    outcome = Outcome(Timing.name, "inconclusive", "", figures, plotted)
    control = same is not None and same.p_value < threshold
    if other is None:
        own = "are" if control else "are not"
        outcome.summary = f"The key's own hits {own} measurably quicker. A leak can show only in another key's."
    elif other.p_value < threshold:
        outcome.verdict = "leak"
        outcome.summary = f"The other key is answered sooner on the first key's prompts ({_brief(*strongest[OTHER])})."
    elif least_p_value(other.hits, other.misses) >= threshold:
        outcome.summary = f"{other.hits} hits and {other.misses} misses are too few to reach p < {threshold:.2g}."
    elif SAME not in by_key:
        outcome.verdict = "no evidence"
        outcome.summary = f"Hits are not significantly quicker ({_brief(*strongest[OTHER])}). A file has no control."
    elif other.p_value < _SUSPICIOUS_P:
        figures["suspicious"] = True
        outcome.summary = f"The other key's hits look quicker, short of the threshold ({_brief(*strongest[OTHER])})."
    elif not control:
        outcome.summary = (
            "No control: not even a key's own hits are measurably quicker. Replies may be held to a schedule, "
            "nothing may be cached, or the prompt may be too short."
        )
    else:
        outcome.verdict = "no evidence"
        outcome.summary = (
            f"A key's own hits are quicker ({_brief(*strongest[SAME])}), "
            f"and the other key's are not ({_brief(*strongest[OTHER])})."
        )
    return outcome


def _brief(measure: str, test: Comparison) -> str:
    return f"{measure}: p = {test.p_value:.2g}, AUC {test.auc:.2f}"


def _letters(tokens: int) -> str:
    """A space and a letter are one token in the common vocabularies."""
    return "".join(f" {letter}" for letter in random.choices(string.ascii_letters, k=tokens))
