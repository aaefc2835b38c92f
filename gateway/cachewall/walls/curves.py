"""The hold's deadline for each size of prompt: fitted to cold probes, or given."""

import math
import statistics
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

LEAST_SAMPLES = 3  # of some one size, before there is a curve
DEFAULT_TOKEN_S = 0.05

_LEAST_MARGIN = 1.17
_LEAST_SLACK_S = 0.003  # for the gateway's own timers
_DEVIATIONS = 2.0  # above the median, which leaves 2% of log-normal times
_OWN_NOISE_SAMPLES = 12  # A size with fewer takes the noise of all sizes together.
_LEAST_NOISE = 0.01
_GRID_STEPS_PER_DOUBLING = 64
_GIVEN_GROWTH = 1.5
_FAR = 4  # times the largest size probed


class Point(NamedTuple):
    tokens: float
    seconds: float
    margin: float = 1  # the deadline over `seconds`
    error: float = 0  # the standard error of `seconds`


class Curve(NamedTuple):
    points: tuple[Point, ...]  # by rising size
    source: Literal["calibration", "configuration", "the fixed curve"]
    token_seconds: float = DEFAULT_TOKEN_S  # no less than the upstream takes to generate a token
    opens_late_on: str = ""  # a dialect whose streams were seen to send nothing until the prefill had ended

    def deadline(self, tokens: float) -> float:
        """It has no steps, which would turn a few tokens' difference between two prompts into a visible delay."""
        return self._within(tokens) if tokens <= self.points[-1].tokens else self._beyond(tokens)

    def cold_seconds(self, tokens: float) -> float:
        """The median time of a cold prompt, up to the largest size."""
        return _interpolate(self.points, [point.seconds for point in self.points], tokens)

    def is_far_beyond(self, tokens: float) -> bool:
        return self.source == "calibration" and tokens > _FAR * self.points[-1].tokens

    def _within(self, tokens: float) -> float:
        return _interpolate(self.points, [point.seconds * point.margin for point in self.points], tokens)

    def _beyond(self, tokens: float) -> float:
        """Only the part of the time that depends on the size grows."""
        first, last = self.points[0], self.points[-1]
        if self.source != "calibration":
            fixed = first.seconds if first is not last and first.seconds < last.seconds else 0
            return fixed + (last.seconds - fixed) * math.pow(tokens / last.tokens, _GIVEN_GROWTH)
        generous = UNCALIBRATED.deadline(tokens)
        if first is last:
            return max(generous, last.seconds * last.margin)
        least, most = _extrapolate(self.points, tokens)
        # So far out, `most` is mostly the probes' noise. It counts only if the upstream is surely slow.
        if self.is_far_beyond(tokens) and least * last.margin <= generous:
            return min(generous, most * last.margin)
        return most * last.margin


UNCALIBRATED = Curve((Point(256, 1), Point(4096, 2), Point(32768, 8), Point(1048576, 128)), "the fixed curve")


def fit(samples: Iterable[tuple[int, float, float]]) -> Curve | None:
    """A curve through cold probes, each given as the size that it was aimed at, its tokens and its seconds."""
    groups: dict[int, list[tuple[float, float]]] = defaultdict(list)
    for size, tokens, seconds in samples:
        groups[size].append((tokens, max(1e-4, seconds)))
    deviations = {size: _deviations([seconds for _, seconds in group]) for size, group in groups.items()}
    pooled = [one for group in deviations.values() if len(group) >= LEAST_SAMPLES for one in group]
    if not pooled:
        return None
    points: list[Point] = []
    for size, group in sorted(groups.items()):
        count = len(group)
        noise = _noise(deviations[size] if count >= _OWN_NOISE_SAMPLES else pooled)
        tokens = statistics.median(tokens for tokens, _ in group)
        seconds = statistics.median(seconds for _, seconds in group)
        if points and tokens <= points[-1].tokens:  # The upstream's count is wrong, so the size aimed at stands in.
            tokens = max(size, points[-1].tokens + 1)
        seconds = max([seconds, *(point.seconds for point in points)])
        spread = math.exp(_DEVIATIONS * noise * math.sqrt(1 + 1 / count))
        margin = max(_LEAST_MARGIN, spread, 1 + _LEAST_SLACK_S / seconds)
        margin = _rounded_up(seconds * margin) / seconds
        points.append(Point(tokens, seconds, margin, seconds * noise / math.sqrt(count)))
    return Curve(tuple(points), "calibration")


def _rounded_up(seconds: float) -> float:
    """On a grid, so that a deadline does not show a probe's exact time."""
    return math.pow(2, math.ceil(math.log2(seconds) * _GRID_STEPS_PER_DOUBLING) / _GRID_STEPS_PER_DOUBLING)


def _deviations(times: list[float]) -> list[float]:
    middle = statistics.median(times)
    return [math.log(seconds / middle) for seconds in times]


def _noise(deviations: list[float]) -> float:
    """Their standard deviation, with outliers clipped: one slow moment must not set a long deadline."""
    sizes = [abs(deviation) for deviation in deviations]
    limit = 4 * statistics.median(sizes)
    squares = sum(min(size, limit) ** 2 for size in sizes)
    return max(_LEAST_NOISE, math.sqrt(squares / (len(sizes) - 1)))


def _interpolate(points: Sequence[Point], values: Sequence[float], tokens: float) -> float:
    above = bisect_left(points, tokens, key=lambda point: point.tokens)
    if above in (0, len(points)):
        return values[min(above, len(points) - 1)]
    share = (tokens - points[above - 1].tokens) / (points[above].tokens - points[above - 1].tokens)
    return values[above - 1] + share * (values[above] - values[above - 1])


def _extrapolate(points: Sequence[Point], tokens: float) -> tuple[float, float]:
    """The least and the most that a cold prompt beyond the largest size may be expected to take."""
    first, last = points[0], points[-1]
    ratio = (tokens - first.tokens) / (last.tokens - first.tokens)
    growth, error = last.seconds - first.seconds, math.hypot(first.error, last.error)
    least = first.seconds + max(0, growth - 3 * error) * ratio
    if len(points) < 3:
        return least, first.seconds + (growth + error) * math.pow(ratio, _GIVEN_GROWTH)

    # A parabola through three points: a fixed part, a slope, and attention's share.
    chosen = (first, points[-2], last)
    weights = [
        math.prod((tokens - other.tokens) / (one.tokens - other.tokens) for other in chosen if other is not one)
        for one in chosen
    ]
    parabola = sum(weight * one.seconds for weight, one in zip(weights, chosen, strict=True))
    parabola_error = math.hypot(*(weight * one.error for weight, one in zip(weights, chosen, strict=True)))
    linear, quadratic = first.seconds + growth * ratio, first.seconds + (growth + error) * ratio**2
    most = max(linear, min(parabola + parabola_error, quadratic))
    return min(most, max(least, parabola - 3 * parabola_error)), most
