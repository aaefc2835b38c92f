"""A thread for one job's blocking calls, so that they wait for no other job's."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")

_Call = tuple[Future[Any], Callable[[], Any]]


class JobThread:
    """Runs calls one after another. The thread starts with the first call, and ends when this object is dropped.

    Unlike an executor's thread, one that is stuck does not keep the process from exiting.
    """

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        self._thread = threading.Thread(target=_run_calls, args=(self._calls,), name=name, daemon=True)
        weakref.finalize(self, self._calls.put, None)

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        """Have `work` called after those before it, without waiting for it."""
        if self._thread.ident is None:
            self._thread.start()
        future: Future[Result] = Future()
        self._calls.put((future, work))
        return future

    async def run(self, work: Callable[[], Result]) -> Result:
        """Call `work` on the thread, and return its result. If this is cancelled before its turn, it is not called."""
        return await asyncio.wrap_future(self.submit(work))


def _run_calls(calls: SimpleQueue[_Call | None]) -> None:
    while (call := calls.get()) is not None:
        _run_call(*call)
        del call  # It may refer to the thread's owner, which could then never be dropped.


def _run_call(future: Future[Result], work: Callable[[], Result]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        result = work()
    except BaseException as error:  # noqa: BLE001 (the caller gets it)
        future.set_exception(error)
    else:
        future.set_result(result)
