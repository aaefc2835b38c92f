"""Fitting the hold's curve to the times of cold probes."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable

from cachewall.walls.curves import Curve, Point

LEAST_SAMPLES = 3  # of some one size, before there is a curve

_MIN_SAMPLE_S = 1e-4
_MIN_MARGIN = 1.17
_MIN_SLACK_S = 0.003  # for the gateway's own timers
_MARGIN_DEVIATIONS = 2.0  # above the median, which leaves 2% of log-normal times
_SAMPLES_FOR_OWN_NOISE = 12  # A size with fewer takes the noise of all sizes together.
_MIN_NOISE = 0.01
_OUTLIER_FACTOR = 4  # times the median deviation
_GRID_STEPS_PER_DOUBLING = 64


def fit(samples: Iterable[tuple[int, float, float]]) -> Curve | None:
    """Return a curve through cold probes, or None if there are too few.

    Each sample is the size that a probe was aimed at, the tokens that it had, and its seconds to the first token.
    """
    tokens_by_size: dict[int, list[float]] = defaultdict(list)
    times_by_size: dict[int, list[float]] = defaultdict(list)
    for size, tokens, seconds in samples:
        tokens_by_size[size].append(tokens)
        times_by_size[size].append(max(_MIN_SAMPLE_S, seconds))

    pooled_deviations: list[float] = []
    for times in times_by_size.values():
        if len(times) >= LEAST_SAMPLES:
            pooled_deviations += _log_deviations(times)
    if not pooled_deviations:
        return None

    points: list[Point] = []
    for size, times in sorted(times_by_size.items()):
        tokens = statistics.median(tokens_by_size[size])
        seconds = statistics.median(times)
        if points:
            previous = points[-1]
            seconds = max(seconds, previous.seconds)  # A longer prompt is never faster.
            if tokens <= previous.tokens:  # The upstream's count is wrong, so the size aimed at stands in.
                tokens = max(size, previous.tokens + 1)
        deviations = pooled_deviations
        if len(times) >= _SAMPLES_FOR_OWN_NOISE:
            deviations = _log_deviations(times)
        points.append(_point(tokens, seconds, noise=_noise(deviations), sample_count=len(times)))
    return Curve(tuple(points), "calibration")


def _point(tokens: float, seconds: float, *, noise: float, sample_count: int) -> Point:
    """Return a point whose margin covers the noise of one more cold prompt, and that of the median itself."""
    noise_margin = math.exp(_MARGIN_DEVIATIONS * noise * math.sqrt(1 + 1 / sample_count))
    margin = max(_MIN_MARGIN, noise_margin, 1 + _MIN_SLACK_S / seconds)
    deadline_s = _round_up_to_grid(seconds * margin)
    return Point(tokens, seconds, margin=deadline_s / seconds, error=seconds * noise / math.sqrt(sample_count))


def _round_up_to_grid(seconds: float) -> float:
    """Round a deadline up, so that it does not show a probe's exact time."""
    steps = math.ceil(math.log2(seconds) * _GRID_STEPS_PER_DOUBLING)
    return math.pow(2, steps / _GRID_STEPS_PER_DOUBLING)


def _log_deviations(times: list[float]) -> list[float]:
    """Return how far each time is from their median, as the logarithm of the ratio."""
    median_s = statistics.median(times)
    return [math.log(seconds / median_s) for seconds in times]


def _noise(deviations: list[float]) -> float:
    """Return the standard deviation with outliers clipped, since one slow moment must not set a long deadline."""
    magnitudes = [abs(deviation) for deviation in deviations]
    limit = _OUTLIER_FACTOR * statistics.median(magnitudes)
    squares = sum(min(magnitude, limit) ** 2 for magnitude in magnitudes)
    return max(_MIN_NOISE, math.sqrt(squares / (len(magnitudes) - 1)))
