"""The queue through which other threads give work to the engine's thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from cachewall_backend.engine.capacity import queue_full
from cachewall_wire.errors import ApiError

Result = TypeVar("Result")

_MAX_CALLS = 1024


class Inbox:
    """Holds functions for the engine's thread to run between two steps.

    A *message* has no result, and a *call* has a future. Messages need no bound of their own: there are only a few for
    each live request and transfer.
    """

    def __init__(self) -> None:
        self.lock = threading.Condition()  # reentrant, so that a caller can post as part of a larger change
        self.closed = False
        self._messages: list[Callable[[], object]] = []
        self._calls: list[tuple[Callable[[], Any], Future[Any]]] = []

    def post(self, message: Callable[[], object]) -> None:
        """Queue a message."""
        with self.lock:
            self._messages.append(message)
            self.lock.notify()

    def call(self, function: Callable[[], Result]) -> "Future[Result]":
        """Queue a call, and return its future. Raises if the inbox is closed or full."""
        future: Future[Result] = Future()
        with self.lock:
            if self.closed:
                raise shutting_down()
            if len(self._calls) >= _MAX_CALLS:
                raise queue_full()
            self._calls.append((function, future))
            self.lock.notify()
        return future

    def close(self) -> None:
        """Refuse further calls, and wake the engine's thread."""
        with self.lock:
            self.closed = True
            self.lock.notify()

    def wait(self, timeout_s: float) -> None:
        """Block until there is something to run, the inbox is closed, or the time is up."""
        with self.lock:
            self.lock.wait_for(lambda: self._messages or self._calls or self.closed, timeout_s)

    def run_pending(self) -> None:
        """Run the queued messages, and then the calls. Only an `ApiError` goes to a call's future."""
        with self.lock:
            messages = self._messages
            calls = self._calls
            self._messages = []
            self._calls = []
        for message in messages:
            message()
        for function, future in calls:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except ApiError as error:
                    future.set_exception(error)

    def fail_pending_calls(self) -> None:
        """Fail the calls that are left in a closed inbox."""
        for _, future in self._calls:
            if future.set_running_or_notify_cancel():
                future.set_exception(shutting_down())


def shutting_down() -> ApiError:
    """Return the error for work that a stopping engine will not do."""
    return ApiError("overloaded", "The server is shutting down.")
