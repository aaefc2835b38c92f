"""The schedule, on a virtual clock."""

import asyncio
import random
import statistics

import pytest

from cachewall.config.settings import HoldSettings
from cachewall.walls.timing import Escalation, Schedule, rounded_wait
from cachewall_wire.errors import ApiError
from tests.support.stopwatch import Bench, judge

COLD = [0.38, 0.39, 0.4, 0.4, 0.4, 0.41, 0.42, 0.44]
GAPS = [0.02, 0.03, 0.02]
FAILURE = ApiError("upstream_error", "It broke.")


def trials(count, *, held, slowdown=1):
    """Every observable of shuffled hits and misses, with heavy-tailed noise."""
    chance = random.Random(7)

    def first(hit):
        return 0.1 * chance.lognormvariate(0, 0.35) + (0.015 if hit else 0.3) * chance.lognormvariate(0, 0.1)

    observed = {hit: {name: [] for name in ("first", "span", "end", "whole", "error")} for hit in (True, False)}
    with Bench([first(False) for _ in range(64)], held=held) as bench:
        for hit in chance.sample([True, False] * count, 2 * count):
            gaps = [chance.uniform(0.01, 0.03) for _ in range(3)]
            streamed = bench.run(first(hit) * slowdown, gaps)
            whole, failed = (
                bench.run(first(hit) * slowdown, gaps, stream=False),
                bench.run(first(hit) * slowdown, error=FAILURE),
            )
            times = streamed.pieces[0], streamed.pieces[-1] - streamed.pieces[0], streamed.end, whole.end, failed.end
            for sample, seconds in zip(observed[hit].values(), times, strict=True):
                sample.append(seconds)
    return observed[True], observed[False]


def test_with_the_hold_off_a_stopwatch_tells_a_hit():
    hits, misses = trials(250, held=False)
    for name in ("first", "end", "whole", "error"):
        auc, p_value = judge(hits[name], misses[name])
        assert auc >= 0.9 and p_value < 1e-8


def test_5000_hits_and_5000_misses_look_alike_on_every_observable_at_under_twice_the_cost():
    hits, misses = trials(5000, held=True)
    assert all(abs(judge(hits[name], misses[name]).auc - 0.5) <= 0.03 for name in hits)
    assert statistics.median(hits["first"]) <= 2 * statistics.median(trials(250, held=False)[1]["first"])


@pytest.mark.parametrize("escalating", [True, False])
def test_an_upstream_that_slows_by_half_leaks_only_without_escalation(monkeypatch, escalating):
    if not escalating:
        monkeypatch.setattr(Escalation, "observe", lambda self, overran: None)
    hits, misses = trials(250, held=True, slowdown=1.5)
    assert (abs(judge(hits["first"], misses["first"]).auc - 0.5) <= 0.17) == escalating


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.parametrize(
    "options", [{"gaps": GAPS}, {"gaps": GAPS, "stream": False}, {"error": FAILURE}, {"gaps": GAPS, "error": FAILURE}]
)
def test_with_no_overrun_and_the_same_dither_a_hit_and_a_miss_have_one_schedule(held, options):
    with Bench(COLD, held=held, dither=lambda: 0.5) as bench:
        hit, miss = ([*seen.pieces, seen.end] for seen in (bench.run(first, **options) for first in (0.05, 0.43)))
    assert (hit == pytest.approx(miss)) == held


def test_an_overrun_climbs_the_ladder_and_only_its_own_tenant_escalates():
    with Bench(COLD, dither=lambda: 0) as bench:
        deadline = bench.curve.deadline(1000)
        assert bench.run(2.5 * deadline, GAPS).pieces == pytest.approx(
            [4 * deadline + shift for shift in (0, 0.02, 0.05)]
        )
        assert bench.run(0.01).end == pytest.approx(deadline)  # A lone overrun changes nothing.
        bench.run(2.5 * deadline), bench.run(2.5 * deadline)
        assert bench.run(0.01, tenant="b").end == pytest.approx(deadline)
        factors = [bench.run(0.01).end / deadline for _ in range(38)]
        assert factors == pytest.approx([2 ** (2 / 8)] * 18 + [2 ** (1 / 8)] * 19 + [1])
        for _ in range(40):
            bench.run(100)
        assert bench.run(0.01).end == pytest.approx(4 * deadline)


def test_a_request_past_its_bound_fails_at_its_time_and_a_tenant_cannot_take_anothers_share():
    with Bench(COLD, dither=lambda: 0, bounds=HoldSettings(25, 100, 40)) as bench:
        deadline, full = bench.curve.deadline(1000), bench.run(0.05, GAPS)
        assert [*full.pieces, full.end] == pytest.approx([deadline, deadline + 0.02, deadline + 0.05])
        assert full.error.status == 502

        async def together():
            return await asyncio.gather(*(bench.request(0.05, [0.01], size=20, tenant=tenant) for tenant in "aaab"))

        seen = bench.loop.run_until_complete(together())
        [failed] = [one for one in seen[:3] if one.error]
        assert failed.end == pytest.approx(deadline) and not seen[3].error
        assert bench.holds.total_bytes == 0


def test_the_ladder_and_the_rounded_wait():
    assert [Schedule(10, 1, 0.004).release(at) for at in (10.2, 11, 11.1, 15)] == [11.004, 11.004, 12.004, 18.004]
    assert [rounded_wait(seconds) for seconds in (1, 7, 21, 61)] == [5, 20, 60, 120]
