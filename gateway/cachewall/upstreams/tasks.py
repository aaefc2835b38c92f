"""Background tasks, of which each key has at most one at a time."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Hashable
from functools import partial
from typing import Any

from cachewall.telemetry.logs import log

_PAUSE_AFTER_FAILURE_S = 10


class BackgroundTasks:
    """Runs at most one task for each key, and logs those that fail."""

    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Task[None]] = {}
        self._paused_until: dict[Hashable, float] = {}

    def start(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None] | None:
        """Start `work`, unless the key's task is running or has just failed. Returns the task that runs, if any."""
        if key in self._running:
            return self._running[key]
        if time.monotonic() < self._paused_until.get(key, 0):
            return None
        self._paused_until.pop(key, None)
        task = asyncio.create_task(work())
        task.add_done_callback(partial(self._on_done, key))
        self._running[key] = task
        return task

    async def aclose(self) -> None:
        """Cancel all tasks, and wait for them to end."""
        tasks = list(self._running.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _on_done(self, key: Hashable, task: asyncio.Task[None]) -> None:
        del self._running[key]
        if not task.cancelled() and task.exception():
            log.error("background work failed unexpectedly", exc_info=task.exception())
            self._paused_until[key] = time.monotonic() + _PAUSE_AFTER_FAILURE_S
