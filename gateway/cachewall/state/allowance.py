"""An allowance: a small part of a tenant's limits, which the store sets aside for one process to use without asking.

Nothing here does I/O, and the caller passes in the time.
"""

import math
from operator import add, le, sub
from typing import NamedTuple, Self

from cachewall.config.policy import Limits
from cachewall.state.quota import cost_budgets

VALID_S = 1.0  # from the moment that it was asked for
OVERDUE_S = 2.0  # after which no request waits for an allowance to be given back, since its holder may be dead

_LARGEST_SHARE = 1 / 8  # of each limit
_GROWTH = 4  # An allowance is renewed when it is half used, so this doubles it.
_DECAY = 7 / 8


class Amounts(NamedTuple):
    """So much of each thing that limits count."""

    requests: float = 0
    slots: float = 0
    tokens: float = 0
    nanos: float = 0

    def plus(self, other: Self) -> "Amounts":
        """Add two amounts field by field."""
        return Amounts._make(map(add, self, other))


_NOTHING = Amounts()
_SMALLEST = Amounts(requests=4, slots=4, tokens=16_384, nanos=10**7)


class Renewal(NamedTuple):
    """What a process asks the store for. An amount is infinite where the tenant has no limit."""

    kept: Amounts | None  # what it goes on using until the answer comes
    wanted: Amounts | None  # what it would like in place of that


class Allowance:
    """Counts what a process uses of its allowance under one set of limits, and sizes the next one by that."""

    def __init__(self, limits: Limits) -> None:
        self._limits = _tightest_limits(limits)
        self._is_possible = all(
            least <= limit * _LARGEST_SHARE for least, limit in zip(_SMALLEST, self._limits, strict=True)
        )
        self._size = _SMALLEST
        self._granted = _NOTHING
        self._renew_above = _NOTHING
        self._valid_until = -math.inf
        self._used = _NOTHING  # since the last renewal
        self._missed = _NOTHING  # what was asked for since then, and did not fit

    @property
    def is_running_low(self) -> bool:
        """Whether more than half of any amount is used."""
        return not all(map(le, self._used, self._renew_above))

    def take(self, amounts: Amounts, now: float) -> bool:
        """Use these amounts if the allowance covers them, and return whether it does. A negative one is put back."""
        used = self._used.plus(amounts)
        if now < self._valid_until and all(map(le, used, self._granted)):
            self._used = used
            return True
        self._missed = self._missed.plus(amounts)
        return False

    def start_renewal(self, now: float, *, is_needed: bool) -> Renewal:
        """Begin a new count, since the store is about to be told of all that was used.

        An allowance that is not needed ends here.
        """
        left = map(sub, self._granted, self._used)
        demand = self._used.plus(self._missed)
        self._used = _NOTHING
        self._missed = _NOTHING
        if not is_needed or not self._is_possible:
            self.end()
            return Renewal(kept=None, wanted=None)
        self._size = Amounts._make(map(_next_size, self._size, demand, _SMALLEST, self._limits))
        if now >= self._valid_until:
            return Renewal(kept=None, wanted=self._size)
        self._granted = Amounts._make(map(min, left, self._size))
        return Renewal(kept=self._granted, wanted=self._size)

    def finish_renewal(self, asked_at: float, *, is_granted: bool) -> None:
        """Take the store's answer. A refusal ends the allowance, and the next one starts small."""
        if not is_granted:
            self._size = _SMALLEST
            self.end()
            return
        self._granted = self._size
        self._renew_above = Amounts._make(amount / 2 for amount in self._size)
        self._valid_until = asked_at + VALID_S

    def end(self) -> None:
        """Cover nothing more."""
        self._valid_until = -math.inf


def _tightest_limits(limits: Limits) -> Amounts:
    return Amounts(
        requests=_least(limits.requests_per_minute),
        slots=_least(limits.concurrency),
        tokens=_least(limits.tokens_per_minute, limits.tokens_per_day, limits.tokens_per_month),
        nanos=_least(*cost_budgets(limits)),
    )


def _least(*limits: int | None) -> float:
    return min(filter(None, limits), default=math.inf)


def _next_size(size: float, demand: float, smallest: float, limit: float) -> float:
    if limit == math.inf:
        return math.inf
    wanted = max(smallest, size * _DECAY, demand * _GROWTH)
    return math.floor(min(wanted, limit * _LARGEST_SHARE))
