"""Sums that a process keeps for the ledger, with a note of those that the store lacks."""

from itertools import islice
from typing import Generic, Protocol, Self, TypeVar


class _Dated(Protocol):
    @property
    def day(self) -> str: ...


class _Summable(Protocol):
    def plus(self, other: Self) -> Self: ...


Key = TypeVar("Key", bound=_Dated)
Total = TypeVar("Total", bound=_Summable)


class RunningTotals(Generic[Key, Total]):
    """Totals since the process started, by key."""

    def __init__(self) -> None:
        self._totals: dict[Key, Total] = {}
        self._unsent: dict[Key, None] = {}  # an ordered set
        self._oldest_day = ""

    @property
    def unsent_count(self) -> int:
        """How many totals the store lacks."""
        return len(self._unsent)

    def add(self, key: Key, amount: Total) -> Total:
        """Add to a total, and return it."""
        earlier = self._totals.get(key)
        total = amount if earlier is None else earlier.plus(amount)
        self._totals[key] = total
        self._unsent[key] = None
        return total

    def everything(self) -> list[tuple[Key, Total]]:
        """List all totals."""
        return list(self._totals.items())

    def unsent(self, most: int) -> list[tuple[Key, Total]]:
        """List the totals that have waited longest."""
        return [(key, self._totals[key]) for key in islice(self._unsent, most)]

    def note_sent(self, rows: list[tuple[Key, Total]]) -> None:
        """Record that the store has these. One that grew during the write goes to the back of the queue."""
        for key, sent_total in rows:
            del self._unsent[key]
            if self._totals[key] is not sent_total:
                self._unsent[key] = None

    def resend_all(self) -> None:
        """Count every total as unsent."""
        self._unsent = dict.fromkeys(self._totals)

    def forget_before(self, day: str) -> None:
        """Drop the totals of earlier days, unless the store lacks them. It makes one pass for each day given."""
        if day != self._oldest_day:
            self._oldest_day = day
            self._totals = {key: total for key, total in self._totals.items() if key.day >= day or key in self._unsent}
