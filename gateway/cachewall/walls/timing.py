"""The timing wall: when each byte of a held reply may leave. Every time is an argument.

A reply's start is held to a deadline by which a cold prompt of its size would have begun, and all that follows is
shifted by the same delay. The deadline comes from the gateway's own cold probes, since one learnt from tenants'
traffic could be read and poisoned.
"""

import math
import statistics
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

DITHER_S = 0.010
LEAST_SAMPLES = 3  # of one size, before it counts

_MARGIN = 1.1
_STEPS_PER_DOUBLING = 8
_MAX_STEPS = 16  # fourfold
_STEP_DOWN = 1 / 19  # which balances at one overrun in twenty
_GROWTH = 1.5


class Point(NamedTuple):
    tokens: float
    seconds: float


class Curve(NamedTuple):
    points: tuple[Point, ...]  # by rising size
    margin: float = 1

    def cold_seconds(self, tokens: float) -> float:
        first, last = self.points[0], self.points[-1]
        if tokens <= first.tokens:
            return first.seconds
        if tokens >= last.tokens:
            return last.seconds * math.pow(tokens / last.tokens, _GROWTH)
        above = bisect_left(self.points, tokens, key=lambda point: point.tokens)
        low, high = self.points[above - 1], self.points[above]
        return low.seconds + (high.seconds - low.seconds) * (tokens - low.tokens) / (high.tokens - low.tokens)

    def deadline(self, tokens: float, steps: float = 0) -> float:
        grid = math.ceil(math.log2(self.cold_seconds(tokens) * self.margin) * _STEPS_PER_DOUBLING - 1e-9)
        return math.pow(2, (grid + math.ceil(steps - 1e-9)) / _STEPS_PER_DOUBLING)


UNCALIBRATED = Curve((Point(256, 1), Point(4096, 2), Point(32768, 8), Point(1048576, 128)))


def fit(samples: Iterable[tuple[int, Point]]) -> Curve | None:
    """From cold probes, each with the size that it was aimed at."""
    groups = defaultdict(list)
    for size, point in samples:
        groups[size].append(point)
    medians, ratios = [], []
    for points in groups.values():
        if len(points) >= LEAST_SAMPLES:
            median = Point(*(max(1e-4, statistics.median(column)) for column in zip(*points, strict=True)))
            medians.append(median)
            ratios += [point.seconds / median.seconds for point in points]
    if not medians:
        return None
    medians.sort()
    rising = map(Point, (point.tokens for point in medians), accumulate((point.seconds for point in medians), max))
    return Curve(tuple(rising), _MARGIN * statistics.quantiles(ratios, n=10, method="inclusive")[-1])


@dataclass(slots=True)
class Escalation:
    """One tenant's own correction. It moves only on what that tenant can see anyway."""

    steps: float = 0

    def observe(self, *, overran: bool) -> None:
        self.steps = min(_MAX_STEPS, self.steps + 1) if overran else max(0, self.steps - _STEP_DOWN)


class Schedule(NamedTuple):
    dispatched: float
    deadline: float  # seconds after dispatch
    dither: float

    def overruns(self, first_token: float) -> bool:
        return first_token > self.dispatched + self.deadline

    def release(self, first_token: float) -> float:
        """The first of D, 2D, 4D... that is not before the first token, or the error that came in its place."""
        wait = self.deadline
        while self.dispatched + wait < first_token:
            wait *= 2
        return self.dispatched + wait + self.dither

    def shift(self, first_token: float) -> float:
        return self.release(first_token) - first_token


def rounded_wait(seconds: int) -> int:
    """An upstream's `retry-after` can follow from how much of the account's quota the cache has spared."""
    return next((step for step in (5, 20) if seconds <= step), math.ceil(seconds / 60) * 60)
