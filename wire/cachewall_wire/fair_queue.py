"""A limit on how many things run at once, at which those who wait take turns by owner."""

import asyncio
from collections import Counter, deque


class FairQueue:
    """Hands out slots. A slot that comes free goes to the waiting owner who has the fewest, and then in rotation.

    The caller bounds the queue, by looking at `waiting` before it calls `acquire`, and bounds the wait by a timeout.
    """

    def __init__(self, slots: int | None, *, slots_per_owner: int | None = None) -> None:
        """None is no limit."""
        self._slots = slots
        self._slots_per_owner = slots_per_owner
        self._taken = 0
        self._taken_by_owner: Counter[str] = Counter()
        self._waiters: dict[str, deque[asyncio.Future[None]]] = {}  # The owner served longest ago is first.

    def waiting(self, owner: str | None = None) -> int:
        """Return how many are waiting: of one owner, or of all."""
        if owner is None:
            return sum(map(len, self._waiters.values()))
        return len(self._waiters.get(owner, ()))

    def resize(self, slots: int | None) -> None:
        """Change the number of slots. Those who have one keep it."""
        self._slots = slots
        self._serve_waiters()

    def try_acquire(self, owner: str) -> bool:
        """Take a slot if that needs no wait. If this returns True, the caller must `release` it."""
        if owner in self._waiters or not self._has_room_for(owner):
            return False
        self._take(owner)
        return True

    async def acquire(self, owner: str) -> None:
        """Wait for a slot. Unless this raises, the caller must `release` it."""
        if self.try_acquire(owner):
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(owner, deque()).append(waiter)
        try:
            await waiter
        except asyncio.CancelledError:
            if waiter.cancelled():
                self._forget(owner, waiter)
            else:  # The slot came at the same moment.
                self.release(owner)
            raise

    def release(self, owner: str) -> None:
        """Give a slot back, and pass it on."""
        self._taken -= 1
        self._taken_by_owner[owner] -= 1
        if not self._taken_by_owner[owner]:
            del self._taken_by_owner[owner]
        self._serve_waiters()

    def _serve_waiters(self) -> None:
        while self._waiters and (owner := self._next_owner()) is not None:
            waiters = self._waiters.pop(owner)
            waiter = waiters.popleft()
            if waiters:
                self._waiters[owner] = waiters  # at the back
            if not waiter.cancelled():
                self._take(owner)
                waiter.set_result(None)

    def _next_owner(self) -> str | None:
        """Return whose turn it is. The search ends at the first who has no slot, however many are waiting."""
        if self._is_full():
            return None
        candidates = []
        for owner in self._waiters:
            if self._has_room_for(owner):
                if owner not in self._taken_by_owner:
                    return owner
                candidates.append(owner)
        return min(candidates, key=self._taken_by_owner.__getitem__, default=None)

    def _is_full(self) -> bool:
        return self._slots is not None and self._taken >= self._slots

    def _has_room_for(self, owner: str) -> bool:
        if self._is_full():
            return False
        return self._slots_per_owner is None or self._taken_by_owner[owner] < self._slots_per_owner

    def _take(self, owner: str) -> None:
        self._taken += 1
        self._taken_by_owner[owner] += 1

    def _forget(self, owner: str, waiter: asyncio.Future[None]) -> None:
        waiters = self._waiters.get(owner)
        if waiters and waiter in waiters:
            waiters.remove(waiter)
            if not waiters:
                del self._waiters[owner]
