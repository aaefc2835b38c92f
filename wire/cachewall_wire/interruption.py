"""Ending a block from outside, as `asyncio.timeout` does, but with no timer and with an error of one's choice."""

import asyncio


class Interruptible:
    __slots__ = ("_cancels", "_error", "_task")

    def __enter__(self) -> "Interruptible":
        if (task := asyncio.current_task()) is None:
            raise RuntimeError("only a task can be interrupted")
        self._task: asyncio.Task[object] | None = task
        self._cancels = task.cancelling()
        self._error: Exception | None = None
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task, self._task = self._task, None
        if task and self._error and task.uncancel() <= self._cancels and kind is asyncio.CancelledError:
            try:
                raise self._error from None
            finally:
                self._error = None  # Its traceback leads back here, and a cycle would wait for the collector.

    def interrupt(self, error: Exception) -> None:
        """Only the first call counts, and only while the block runs. It must come from outside the block's task."""
        if self._task and not self._error:
            self._error = error
            self._task.cancel()
