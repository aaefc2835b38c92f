"""The timing wall: when each byte of a held reply may leave. Every time is an argument.

A reply's start is held to a deadline by which a cold prompt of its size would have begun, and all that follows is
shifted by the same delay. The deadline comes from the gateway's own cold probes, since one learnt from tenants'
traffic could be read and poisoned.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

_MOST_DITHER_S, _LEAST_DITHER_S, _DITHER_SHARE = 0.010, 0.002, 0.02
_STEPS_PER_DOUBLING = 8
_FREE_STEPS = 1  # A lone overrun is to be expected, and says nothing of a slowdown.
_MAX_STEPS = 16 + _FREE_STEPS  # fourfold
_STEP_DOWN = 1 / 19  # which balances at one overrun in twenty


def most_dither(deadline: float) -> float:
    """The random delay that hides the gateway's own small differences in handling a hit and a miss."""
    return min(_MOST_DITHER_S, max(_LEAST_DITHER_S, _DITHER_SHARE * deadline))


@dataclass(slots=True)
class Escalation:
    """One tenant's own correction. It moves only on what that tenant can see anyway."""

    steps: float = 0

    @property
    def factor(self) -> float:
        return math.pow(2, max(0, math.ceil(self.steps - 1e-9) - _FREE_STEPS) / _STEPS_PER_DOUBLING)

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


def rounded_wait(seconds: int) -> int:
    """An upstream's `retry-after` can follow from how much of the account's quota the cache has spared."""
    return next((step for step in (5, 20) if seconds <= step), math.ceil(seconds / 60) * 60)
