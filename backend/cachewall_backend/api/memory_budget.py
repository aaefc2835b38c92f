"""The bound on the host memory that open requests hold, and who gives way when it is reached."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from cachewall_wire.errors import ApiError
from cachewall_wire.interruption import Interruptible

# A body's owner is written in the body. Until that has been read, it shares this owner with all other such bodies.
UNKNOWN_OWNER = "\0"


class MemoryBudget:
    """Counts the bytes that each open request holds, by owner.

    When they exceed the total, the largest request of the owner with the most is ended with a 503.
    """

    def __init__(self, total_bytes: int, counts: Counter[str]) -> None:
        self.total_bytes = total_bytes
        self.held_bytes = 0
        self._counts = counts
        self._bytes_by_owner: Counter[str] = Counter()
        self._holdings: set[Holding] = set()

    @contextmanager
    def hold(self) -> Iterator["Holding"]:
        """Count one request's memory during the block, which is interrupted if the request must give way."""
        with Interruptible() as block:
            holding = Holding(self, block)
            self._holdings.add(holding)
            try:
                yield holding
            finally:
                self.remove(holding)

    def resize(self, holding: "Holding", owner: str, size_bytes: int) -> None:
        """Set a holding's owner and size, and end requests until the total is kept."""
        if holding not in self._holdings:
            return
        self._count(holding.owner, -holding.size_bytes)
        holding.owner = owner
        holding.size_bytes = size_bytes
        self._count(owner, size_bytes)
        while self.held_bytes > self.total_bytes:
            self._end_largest()

    def remove(self, holding: "Holding") -> None:
        """Stop counting a holding."""
        if holding in self._holdings:
            self._holdings.remove(holding)
            self._count(holding.owner, -holding.size_bytes)

    def _end_largest(self) -> None:
        victim = max(self._holdings, key=lambda holding: (self._bytes_by_owner[holding.owner], holding.size_bytes))
        self.remove(victim)
        self._counts["refused_memory_full"] += 1
        message = "The server's memory for open requests is full, and this one's owner holds the most of it."
        victim.end(ApiError("overloaded", message, headers={"retry-after": "1"}))

    def _count(self, owner: str, more_bytes: int) -> None:
        self.held_bytes += more_bytes
        self._bytes_by_owner[owner] += more_bytes
        if not self._bytes_by_owner[owner]:
            del self._bytes_by_owner[owner]


class Holding:
    """The memory that one request holds."""

    def __init__(self, budget: MemoryBudget, block: Interruptible) -> None:
        self.owner = UNKNOWN_OWNER
        self.size_bytes = 0
        self._budget = budget
        self._block = block
        self._task = asyncio.current_task()

    def add(self, more_bytes: int) -> None:
        """Count more bytes, or fewer. In the request's own task, this raises if the request must give way."""
        self._budget.resize(self, self.owner, self.size_bytes + more_bytes)

    def assign_to(self, owner: str) -> None:
        """Count all of it as this owner's."""
        self._budget.resize(self, owner, self.size_bytes)

    def end(self, error: Exception) -> None:
        """End the request with an error, wherever it is waiting."""
        if asyncio.current_task() is self._task:
            raise error
        self._block.interrupt(error)
