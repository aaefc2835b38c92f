"""Calibration against a hosted API's latency, with the default budget and a made-up clock."""

import random

import pytest

from cachewall.probes import calibration
from cachewall.providers.kinds import KINDS
from cachewall.state.probe_results import Sample
from cachewall.walls.curve_fitting import fit
from cachewall.walls.curves import UNCALIBRATED
from cachewall.walls.door import Door

DAILY_TOKENS = 540_000  # calibration's share
SIZES = (10, 500, 2000, 20_000, 100_000, 200_000)


def curves(cold_seconds, chance, monkeypatch):
    """The clock and the curve after each probe, until the first pause."""
    now, samples, left = 0, [], DAILY_TOKENS
    monkeypatch.setattr(calibration.time, "time", lambda: now)
    sizes = calibration.sizes_for(KINDS["openai"], Door(), "generation")
    while size := calibration.next_size(
        samples, calibration.CalibrationLimits(sizes, DAILY_TOKENS, left, self_hosted=False)
    ):
        seconds = cold_seconds(size) * chance.lognormvariate(0, 0.05)
        now, left = now + seconds, left - size
        samples = calibration.newest_samples([*samples, Sample(size, size, size, seconds, now)])
        yield now, fit((one.step, one.exact_tokens, one.seconds) for one in samples) or UNCALIBRATED


@pytest.mark.parametrize("fixed", [0.2, 0.3, 1])
@pytest.mark.parametrize(("slope", "bend"), [(5e-6, 0), (2e-5, 0), (5e-5, 0), (2e-5, 1e-10)])
def test_every_size_soon_has_a_deadline_between_the_cold_time_and_twice_that(monkeypatch, fixed, slope, bend):
    def cold(tokens):
        return fixed + slope * tokens + bend * tokens**2

    history = list(curves(cold, random.Random(1), monkeypatch))
    after_a_minute = [curve for now, curve in history if now > 60] or [history[-1][1]]
    for tokens in SIZES:
        assert all(cold(tokens) < curve.deadline(tokens) <= 2 * cold(tokens) + 2 for curve in after_a_minute)
        most = max(UNCALIBRATED.deadline(tokens), 2 * cold(tokens))
        assert all(curve.deadline(tokens) <= most for _, curve in history)


def test_a_deadline_beyond_the_given_points_does_not_scale_the_fixed_part():
    curve = fit((size, size, 0.3 + 2e-5 * size) for size in (256, 1024, 4096) for _ in range(3))
    assert 0.7 < curve.deadline(20_000) < 3.4 and curve.is_far_beyond(20_000)


def test_one_more_token_never_moves_a_calibrated_deadline_by_a_step():
    curve = fit((size, size, 0.5 + 2e-5 * size) for size in (256, 1024, 4096) for _ in range(3))
    assert all(0 <= curve.deadline(tokens + 1) - curve.deadline(tokens) < 1e-4 for tokens in range(100, 4096))
