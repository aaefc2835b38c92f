"""The bound on the pieces of KV that a worker holds outside its pool, for which a GPU's pool leaves room."""

import asyncio

from cachewall_backend.engine.transfer import MAX_PIECES_HELD, transfer_failed

WAIT_S = 20.0  # less than a decode worker waits for a reply, so that it gets a refusal and keeps its pair


class PieceBudget:
    """Gives out the places for pieces, in the order that they are asked for."""

    def __init__(self) -> None:
        self._places = asyncio.BoundedSemaphore(MAX_PIECES_HELD)

    async def acquire(self) -> None:
        """Take a place, or raise if none comes free in time."""
        try:
            async with asyncio.timeout(WAIT_S):
                await self._places.acquire()
        except TimeoutError:
            raise transfer_failed("a worker has no memory free for it") from None

    def release(self) -> None:
        """Give a place back, once its piece has been zeroed."""
        self._places.release()
