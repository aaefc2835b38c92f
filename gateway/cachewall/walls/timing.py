"""The timing wall: when each byte of a held reply may leave. Every time is an argument, in seconds.

A reply's start is held to a deadline by which a cold prompt of its size would have begun, and all that follows is
shifted by the same delay. The deadline comes from the gateway's own cold probes, since one learnt from tenants'
traffic could be read and poisoned.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

_DITHER_SHARE = 0.02  # of the deadline
_MIN_DITHER_S = 0.002
_MAX_DITHER_S = 0.010

_STEPS_PER_DOUBLING = 8
_FREE_STEPS = 1  # A lone overrun is to be expected, and says nothing of a slowdown.
_MAX_STEPS = 2 * _STEPS_PER_DOUBLING + _FREE_STEPS  # a fourfold deadline
_STEP_DOWN = 1 / 19  # which balances at one overrun in twenty
_ROUNDING_ERROR = 1e-9  # so that nineteen steps down undo exactly one step up

_SHORT_WAITS_S = (5, 20)


def most_dither(deadline: float) -> float:
    """Return the bound on the random delay that hides the gateway's own small differences between a hit and a miss."""
    return min(_MAX_DITHER_S, max(_MIN_DITHER_S, _DITHER_SHARE * deadline))


@dataclass(slots=True)
class Escalation:
    """Lengthens one tenant's deadlines while its replies keep overrunning them.

    It moves only on what that tenant can see anyway.
    """

    steps: float = 0

    @property
    def factor(self) -> float:
        """What the tenant's deadlines are multiplied by."""
        whole_steps = math.ceil(self.steps - _ROUNDING_ERROR)
        counted_steps = max(0, whole_steps - _FREE_STEPS)
        return math.pow(2, counted_steps / _STEPS_PER_DOUBLING)

    def observe(self, *, overran: bool) -> None:
        """Take in whether one held reply overran its deadline."""
        if overran:
            self.steps = min(_MAX_STEPS, self.steps + 1)
        else:
            self.steps = max(0, self.steps - _STEP_DOWN)


class Schedule(NamedTuple):
    """The times at which one held reply may begin to leave."""

    dispatched: float  # when the request went upstream
    deadline: float  # in seconds after dispatch
    dither: float  # in seconds

    def overruns(self, first_token: float) -> bool:
        """Return whether a first token at that time has missed the deadline."""
        return first_token > self.dispatched + self.deadline

    def release(self, first_token: float) -> float:
        """Return when the reply may begin, given the time of its first token or of the error that came in its place.

        That is the first of one, two, four... deadlines after dispatch that is not before it, and then the dither.
        """
        wait_s = self.deadline
        while self.dispatched + wait_s < first_token:
            wait_s *= 2
        return self.dispatched + wait_s + self.dither


def rounded_wait(seconds: int) -> int:
    """Round an upstream's `retry-after` up to 5 s, 20 s or whole minutes.

    Its exact value can follow from how much of the account's quota the cache has spared.
    """
    for wait_s in _SHORT_WAITS_S:
        if seconds <= wait_s:
            return wait_s
    return math.ceil(seconds / 60) * 60
