"""The hold's deadline for each size of prompt. `curve_fitting.py` makes a curve from cold probes."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal, NamedTuple

DEFAULT_TOKEN_S = 0.05

_ASSUMED_EXPONENT = 1.5  # of how time grows with size, where too few points are known to tell
_FAR_FACTOR = 4  # times the largest size probed
_SURE_ERRORS = 3  # the standard errors by which a lower bound stays below its estimate


class Point(NamedTuple):
    """The time to the first token of a cold prompt of one size."""

    tokens: float
    seconds: float
    margin: float = 1  # the deadline divided by `seconds`
    error: float = 0  # the standard error of `seconds`

    @property
    def deadline_s(self) -> float:
        """The deadline for a prompt of this size."""
        return self.seconds * self.margin


class Curve(NamedTuple):
    """Gives a deadline for any size of prompt, from points that were measured or configured."""

    points: tuple[Point, ...]  # by rising size
    source: Literal["calibration", "configuration", "the fixed curve"]
    token_seconds: float = DEFAULT_TOKEN_S  # no less than the upstream takes to generate a token
    opens_late_on: str = ""  # a dialect whose streams were seen to send nothing until the prefill had ended

    def deadline(self, tokens: float) -> float:
        """Return the seconds by which a cold prompt of this size should have begun its reply.

        It has no steps, which would turn a few tokens' difference between two prompts into a visible delay.
        """
        if tokens <= self.points[-1].tokens:
            return _interpolate(self.points, [point.deadline_s for point in self.points], tokens)
        if self.source == "calibration":
            return self._deadline_beyond_probes(tokens)
        return self._deadline_beyond_given_points(tokens)

    def cold_seconds(self, tokens: float) -> float:
        """Return the median time of a cold prompt, up to the largest size."""
        return _interpolate(self.points, [point.seconds for point in self.points], tokens)

    def is_far_beyond(self, tokens: float) -> bool:
        """Return whether a prompt is so much longer than any probe that its deadline is a guess."""
        return self.source == "calibration" and tokens > _FAR_FACTOR * self.points[-1].tokens

    def _deadline_beyond_given_points(self, tokens: float) -> float:
        """Extend a curve that was not measured. Only the part of the time that depends on the size grows."""
        first = self.points[0]
        last = self.points[-1]
        fixed_s = 0.0
        if first.seconds < last.seconds:
            fixed_s = first.seconds
        return fixed_s + (last.seconds - fixed_s) * math.pow(tokens / last.tokens, _ASSUMED_EXPONENT)

    def _deadline_beyond_probes(self, tokens: float) -> float:
        last = self.points[-1]
        uncalibrated_s = UNCALIBRATED.deadline(tokens)
        if len(self.points) == 1:
            return max(uncalibrated_s, last.deadline_s)
        cold = _extrapolate(self.points, tokens)
        deadline_s = cold.high_s * last.margin
        # So far out, the upper bound is mostly the probes' noise. It counts only if the upstream is surely slow.
        is_surely_slow = cold.low_s * last.margin > uncalibrated_s
        if self.is_far_beyond(tokens) and not is_surely_slow:
            return min(uncalibrated_s, deadline_s)
        return deadline_s


# Generous deadlines, for an upstream of which nothing is known.
UNCALIBRATED = Curve((Point(256, 1), Point(4096, 2), Point(32768, 8), Point(1048576, 128)), "the fixed curve")


class _Bounds(NamedTuple):
    low_s: float
    high_s: float


class _Estimate(NamedTuple):
    seconds: float
    error: float  # the standard error of `seconds`


def _interpolate(points: Sequence[Point], values: Sequence[float], tokens: float) -> float:
    """Interpolate linearly between the values, of which each point has one. Beyond either end the value is flat."""
    above = bisect_left(points, tokens, key=lambda point: point.tokens)
    if above == 0:
        return values[0]
    if above == len(points):
        return values[-1]
    below = above - 1
    share = (tokens - points[below].tokens) / (points[above].tokens - points[below].tokens)
    return values[below] + share * (values[above] - values[below])


def _extrapolate(points: Sequence[Point], tokens: float) -> _Bounds:
    """Return the least and the most that a cold prompt beyond the largest size may be expected to take."""
    first = points[0]
    last = points[-1]
    ratio = (tokens - first.tokens) / (last.tokens - first.tokens)
    growth_s = last.seconds - first.seconds
    growth_error = math.hypot(first.error, last.error)
    low_s = first.seconds + max(0, growth_s - _SURE_ERRORS * growth_error) * ratio
    if len(points) < 3:
        high_s = first.seconds + (growth_s + growth_error) * math.pow(ratio, _ASSUMED_EXPONENT)
        return _Bounds(low_s, high_s)

    # A parabola has a fixed part, a slope, and attention's share. It is kept between linear and quadratic growth.
    parabola = _parabola_at(tokens, through=(first, points[-2], last))
    linear_s = first.seconds + growth_s * ratio
    quadratic_s = first.seconds + (growth_s + growth_error) * ratio**2
    high_s = max(linear_s, min(parabola.seconds + parabola.error, quadratic_s))
    low_s = max(low_s, parabola.seconds - _SURE_ERRORS * parabola.error)
    return _Bounds(min(low_s, high_s), high_s)


def _parabola_at(tokens: float, through: tuple[Point, Point, Point]) -> _Estimate:
    """Evaluate the parabola through three points, by Lagrange's formula."""
    terms = []
    errors = []
    for point in through:
        others = [other for other in through if other is not point]
        weight = math.prod((tokens - other.tokens) / (point.tokens - other.tokens) for other in others)
        terms.append(weight * point.seconds)
        errors.append(weight * point.error)
    return _Estimate(sum(terms), math.hypot(*errors))
