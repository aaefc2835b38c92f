"""Background tasks, of which each key has at most one at a time."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Hashable
from functools import partial
from typing import Any

from cachewall.telemetry.logs import log

_PAUSE_AFTER_FAILURE_S = 10


class Tasks:
    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Task[None]] = {}
        self._paused_until: dict[Hashable, float] = {}

    def start(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None] | None:
        """Start `work` unless the key's task is running, or has just failed. Returns the one that runs."""
        if key not in self._running and time.monotonic() >= self._paused_until.get(key, 0):
            self._paused_until.pop(key, None)
            self._running[key] = asyncio.create_task(work())
            self._running[key].add_done_callback(partial(self._ended, key))
        return self._running.get(key)

    async def aclose(self) -> None:
        tasks = list(self._running.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _ended(self, key: Hashable, task: asyncio.Task[None]) -> None:
        del self._running[key]
        if not task.cancelled() and task.exception():
            log.error("background work failed unexpectedly", exc_info=task.exception())
            self._paused_until[key] = time.monotonic() + _PAUSE_AFTER_FAILURE_S
