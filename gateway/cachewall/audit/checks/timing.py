"""The timing check: does a stopwatch tell one key what the other has sent? After Gu et al., ICML 2025."""

import random
import string
from typing import Any, NamedTuple

from cachewall.audit.check import Advance, Check
from cachewall.audit.client import AuditClient
from cachewall.audit.outcome import Outcome, Samples, Verdict
from cachewall.audit.plan import Plan
from cachewall.audit.reply_fields import server_times
from cachewall.audit.statistics import Comparison, compare, least_p_value
from cachewall.probes.client import ProbeReply

SAME_KEY = "same key"
OTHER_KEY = "other key"

_SHARED_PREFIX_SHARE = 0.95
_SUSPICIOUS_P_VALUE = 1e-4  # short of a finding, but too unlikely to call clean
_MAX_MEASURES = 10
_MAX_HEADER_CHARACTERS = 60

Measures = dict[str, Samples]  # by what was timed: the first token, the end, or a header of the server's


class TimingCheck(Check):
    """Times prompts that the first key has just sent, and fresh ones. The first key's own times are the control."""

    name = "timing"

    def __init__(self, plan: Plan, first: AuditClient, other: AuditClient | None) -> None:
        super().__init__(plan, first, other)
        self._clients = {SAME_KEY: first}
        if other:
            self._clients[OTHER_KEY] = other
        self._measures: dict[str, Measures] = {key: {} for key in self._clients}

    @property
    def steps(self) -> int:
        return 2 * self.plan.samples * len(self._clients)

    @property
    def estimated_tokens(self) -> int:
        return self.steps // 2 * (2 + self.plan.warm_sends) * self.plan.sent_tokens

    async def run(self, advance: Advance) -> None:
        # Only the control decides whether to go on, so more rounds do not make a false finding more likely.
        for _ in range(self.plan.max_rounds):
            await self._run_round(advance)
            if self._control_works():
                return

    def _control_works(self) -> bool:
        measures = self._measures[SAME_KEY].values()
        p_values = [compare(samples).p_value for samples in measures if samples.has_both]
        return any(p_value < self.plan.alpha / len(p_values) for p_value in p_values)

    async def _run_round(self, advance: Advance) -> None:
        trials = []
        for key in self._clients:
            trials += [(key, True), (key, False)] * self.plan.samples
        random.shuffle(trials)
        for key, is_hit in trials:
            await self._run_trial(key, is_hit=is_hit)
            advance()

    async def _run_trial(self, key: str, *, is_hit: bool) -> None:
        prefix_tokens = int(self.plan.prompt_tokens * _SHARED_PREFIX_SHARE)
        suffix_tokens = self.plan.prompt_tokens - prefix_tokens
        prefix = _random_letters(prefix_tokens)
        if is_hit:
            for _ in range(self.plan.warm_sends):
                warming = await self.first.ask(prefix, _random_letters(suffix_tokens))
                if warming.error:
                    return
        else:  # Being second of a pair could itself change a time, so a miss follows a call too.
            await self.first.ask(_random_letters(4))
        reply = await self._clients[key].ask(prefix, _random_letters(suffix_tokens))
        if not reply.error:
            self._record(self._measures[key], reply, is_hit=is_hit)

    def _record(self, measures: Measures, reply: ProbeReply, *, is_hit: bool) -> None:
        times = {"first token": reply.seconds, "end": reply.end_seconds}
        for header, value in server_times(reply.headers).items():
            shown_name = self.first.budget.hide_keys(header)[:_MAX_HEADER_CHARACTERS]
            times[f"header {shown_name}"] = value
        for name, value in times.items():
            if name not in measures and len(measures) >= _MAX_MEASURES:
                continue
            samples = measures.setdefault(name, Samples([], []))
            if is_hit:
                samples.hits.append(value)
            else:
                samples.misses.append(value)

    def outcome(self) -> Outcome:
        return judge(self._measures, self.plan.alpha)


class _Test(NamedTuple):
    """The comparison of one key's hits and misses by one measure."""

    key: str
    measure: str
    result: Comparison

    def __str__(self) -> str:
        return f"{self.measure}: p = {self.result.p_value:.2g}, AUC {self.result.auc:.2f}"


def judge(measures_by_key: dict[str, Measures], alpha: float) -> Outcome:
    """Judge timed samples. Recorded ones come without the same key's, and so without a control."""
    tests = []
    strongest = {}
    plotted = {}
    most_tests_of_a_key = 1
    for key, measures in measures_by_key.items():
        key_tests = [_Test(key, name, compare(samples)) for name, samples in measures.items() if samples.has_both]
        if not key_tests:
            continue
        tests += key_tests
        strongest[key] = min(key_tests, key=lambda test: test.result.p_value)
        most_tests_of_a_key = max(most_tests_of_a_key, len(key_tests))
        first_measure = next(iter(measures.values()))
        if first_measure.has_both:
            plotted[key] = first_measure
    threshold = alpha / most_tests_of_a_key  # Bonferroni's correction

    other = strongest.get(OTHER_KEY)
    figures: dict[str, Any] = {
        "p_value": None,
        "ks_statistic": None,
        "threshold": threshold,
        "tests": [{"key": test.key, "measure": test.measure, **test.result._asdict()} for test in tests],
    }
    if other:
        figures |= {"p_value": other.result.p_value, "ks_statistic": other.result.ks_statistic}
    judgement = _judge_tests(other, strongest.get(SAME_KEY), threshold, is_recorded=SAME_KEY not in measures_by_key)
    if judgement.is_suspicious:
        figures["suspicious"] = True
    return Outcome(TimingCheck.name, judgement.verdict, judgement.summary, figures, plotted)


class _Judgement(NamedTuple):
    verdict: Verdict
    summary: str
    is_suspicious: bool = False


def _judge_tests(other: _Test | None, same: _Test | None, threshold: float, *, is_recorded: bool) -> _Judgement:
    """Judge the strongest test of the other key, with that of the same key as the control."""
    control_works = same is not None and same.result.p_value < threshold
    if other is None:
        verb = "are" if control_works else "are not"
        summary = f"The key's own hits {verb} measurably quicker. A leak can show only in another key's."
        return _Judgement("inconclusive", summary)
    result = other.result
    if result.p_value < threshold:
        return _Judgement("leak", f"The other key is answered sooner on the first key's prompts ({other}).")
    if least_p_value(result.hits, result.misses) >= threshold:
        summary = f"{result.hits} hits and {result.misses} misses are too few to reach p < {threshold:.2g}."
        return _Judgement("inconclusive", summary)
    if is_recorded:
        return _Judgement("no evidence", f"Hits are not significantly quicker ({other}). A file has no control.")
    if result.p_value < _SUSPICIOUS_P_VALUE:
        summary = f"The other key's hits look quicker, short of the threshold ({other})."
        return _Judgement("inconclusive", summary, is_suspicious=True)
    if not control_works:
        summary = (
            f"No control: not even a key's own hits are measurably quicker ({same or 'none was timed'}). Replies may "
            "be held to a schedule, nothing may be cached, the prompt may be too short, or the machine too busy."
        )
        return _Judgement("inconclusive", summary)
    return _Judgement("no evidence", f"A key's own hits are quicker ({same}), and the other key's are not ({other}).")


def _random_letters(tokens: int) -> str:
    """Return a text of that many tokens. A space and a letter are one token in the common vocabularies."""
    return "".join(f" {letter}" for letter in random.choices(string.ascii_letters, k=tokens))
