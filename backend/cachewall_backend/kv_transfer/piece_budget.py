"""The bounds on the pieces of KV that are held outside a worker's pool."""

import asyncio
from collections.abc import Callable

from cachewall_backend.engine.transfer import MAX_PIECES_HELD, transfer_failed
from cachewall_wire.errors import ApiError

WAIT_S = 20.0  # less than a decode worker waits for a reply, so that it gets a refusal and keeps its pair


class PieceBudget:
    """Gives out the places for pieces, in the order that they are asked for."""

    def __init__(self, places: int, wait_s: float, refusal: Callable[[], ApiError]) -> None:
        self._places = asyncio.BoundedSemaphore(places)
        self._wait_s = wait_s
        self._refusal = refusal

    async def acquire(self) -> None:
        """Take a place, or raise the refusal if none comes free in time."""
        try:
            async with asyncio.timeout(self._wait_s):
                await self._places.acquire()
        except TimeoutError:
            raise self._refusal() from None

    def release(self) -> None:
        """Give a place back, once its piece has been zeroed."""
        self._places.release()


def worker_budget() -> PieceBudget:
    """Return the budget for all of a worker's pieces, for which a GPU's pool leaves room."""
    return PieceBudget(MAX_PIECES_HELD, WAIT_S, lambda: transfer_failed("a worker has no memory free for it"))
