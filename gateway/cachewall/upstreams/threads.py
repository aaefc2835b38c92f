"""A few threads for one sort of blocking call, at which owners take turns."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from cachewall_wire.fair_queue import FairQueue

_T = TypeVar("_T")


class FairThreads:
    """Runs blocking calls on threads that nothing else uses. A thread starts only when it is needed."""

    def __init__(self, name: str, threads: int, *, threads_per_owner: int | None = None) -> None:
        self._executor = ThreadPoolExecutor(threads, thread_name_prefix=name)
        self._turns = FairQueue(threads, slots_per_owner=threads_per_owner)

    async def run(self, owner: str, call: Callable[[], _T]) -> _T:
        """Run `call` in its owner's turn. If the caller is cancelled, the owner keeps the thread until `call` ends."""
        await self._turns.acquire(owner)
        try:
            running = asyncio.get_running_loop().run_in_executor(self._executor, call)
        except BaseException:
            self._turns.release(owner)
            raise

        def on_done(done: "asyncio.Future[_T]") -> None:
            self._turns.release(owner)
            if not done.cancelled():
                done.exception()  # or asyncio would log it, if the caller has gone

        running.add_done_callback(on_done)
        return await asyncio.shield(running)

    def close(self) -> None:
        """Let the threads end, without waiting for them."""
        self._executor.shutdown(wait=False, cancel_futures=True)
