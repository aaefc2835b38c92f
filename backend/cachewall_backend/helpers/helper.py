"""The backend's handle on one helper process."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar, cast

from cachewall_backend.helpers import messages
from cachewall_backend.helpers.fork_server import ForkServer
from cachewall_backend.helpers.messages import Answer, Bug, Call, Exit, Refusal, Usage
from cachewall_wire.errors import ApiError

Value = TypeVar("Value")

log = logging.getLogger(__name__)

_DEMOTE_AFTER_CPU_S = 0.05
_MAX_DEMOTION_DELAY_S = 1.0
_ANSWER_TIMEOUT_S = 120  # for a helper that is stuck without using the CPU, or that gets none
_EXIT_TIMEOUT_S = 5
_OUT_OF_MEMORY_SIGNALS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS)  # The last two are a stack that overflowed.


class Budget(NamedTuple):
    """What one call may use, and how to tell its sender that it needed more."""

    cpu_seconds: float
    memory_bytes: int
    activity: str  # such as "Compiling the schema"
    param: str | None = None


class Job(NamedTuple, Generic[Value]):
    """A function for a helper to call, with the helper's state and then these arguments."""

    function: Callable[..., Value]
    arguments: tuple[Any, ...]
    budget: Budget


class OverBudgetError(ApiError):
    """A request needs more CPU time or memory than one request may have."""

    def __init__(self, budget: Budget, limit: str) -> None:
        message = f"{budget.activity} takes more than this server allows: {limit}."
        super().__init__("invalid_request", message, param=budget.param)


class Helper(asyncio.Protocol):
    """One helper process, which takes one call at a time. `close` ends it."""

    def __init__(self, fork_server: ForkServer) -> None:
        self.usage = Usage()  # as of its last answer
        self._fork_server = fork_server
        self._number = -1
        self._received = bytearray()
        self._outcome: asyncio.Future[Answer | Refusal | Bug | Exit | None] | None = None
        self._gone: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._transport: asyncio.Transport
        self._demotion: asyncio.TimerHandle

    @classmethod
    async def start(cls, fork_server: ForkServer) -> "Helper":
        """Fork a helper, or raise a 503."""
        helper = cls(fork_server)
        try:
            near_end, far_end = socket.socketpair()
        except OSError:
            raise helpers_unavailable() from None
        with far_end:
            helper._transport, _ = await asyncio.get_running_loop().create_unix_connection(
                lambda: helper, sock=near_end
            )
            try:
                helper._number = fork_server.fork(far_end)
            except OSError:
                helper.close()
                raise helpers_unavailable() from None
        return helper

    @property
    def is_alive(self) -> bool:
        """Whether it can take another call, as far as is known."""
        return not self._transport.is_closing()

    async def call(self, job: Job[Value]) -> Value:
        """Run a job, or raise an `ApiError`. If this is cancelled, the helper is dead by the time that it returns.

        A job that is not quick goes on at a lower priority, so that the engine and quick jobs get the CPU first.
        """
        if not self.is_alive:
            raise helpers_unavailable()
        loop = asyncio.get_running_loop()
        budget = job.budget
        self._outcome = loop.create_future()
        self._transport.write(
            messages.encode(Call(job.function, job.arguments, budget.cpu_seconds, budget.memory_bytes))
        )
        self._demote_later(_DEMOTE_AFTER_CPU_S)
        try:
            async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                outcome = await self._outcome
        except TimeoutError:
            await self._kill()
            raise helpers_unavailable() from None
        except asyncio.CancelledError:
            await self._kill()
            raise
        finally:
            self._demotion.cancel()
            self._outcome = None
        if isinstance(outcome, Answer | Refusal):
            self.usage = outcome.usage
        else:
            self.close()
        if isinstance(outcome, Answer):
            return cast(Value, outcome.value)
        raise _error_for(outcome, budget)

    def close(self) -> None:
        """Close the helper's socket, at which it exits."""
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._received += data
        while (message := messages.take(self._received)) is not None:
            self._set_outcome(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._set_outcome(None)
        self._gone.set_result(None)

    def _set_outcome(self, outcome: Answer | Refusal | Bug | Exit | None) -> None:
        if self._outcome is not None and not self._outcome.done():
            self._outcome.set_result(outcome)

    def _demote_later(self, delay_s: float) -> None:
        """Have the present call demoted once it has used its CPU time. On a busy machine that takes several tries."""

        def try_now() -> None:
            self._fork_server.demote(self._number, self.usage.cpu_seconds + _DEMOTE_AFTER_CPU_S)
            self._demote_later(min(delay_s * 1.5, _MAX_DEMOTION_DELAY_S))

        self._demotion = asyncio.get_running_loop().call_later(delay_s, try_now)

    async def _kill(self) -> None:
        """Kill the helper and wait until it is gone, so that its owner's turn lasts as long as its work."""
        self._fork_server.kill(self._number)
        try:
            await asyncio.wait([self._gone], timeout=_EXIT_TIMEOUT_S)
        finally:
            self.close()


def helpers_unavailable() -> ApiError:
    """Return the error for work that no helper could do, through no fault of the request."""
    message = "The processes that tokenize prompts and follow grammars are not available."
    return ApiError("overloaded", message, headers={"retry-after": "1"})


def over_memory(budget: Budget) -> OverBudgetError:
    """Return the error for a job that needs more memory than its budget has."""
    return OverBudgetError(budget, f"{budget.memory_bytes // 2**20} MiB of memory")


def _error_for(outcome: Refusal | Bug | Exit | None, budget: Budget) -> ApiError:
    if isinstance(outcome, Refusal):
        return ApiError(outcome.code, outcome.message, status=outcome.status, param=outcome.param)
    if isinstance(outcome, Bug):
        log.error("a helper process raised %s:\n%s", outcome.exception, outcome.traceback)
        return ApiError("internal_error", f"{budget.activity} failed.")
    if outcome is None:
        return helpers_unavailable()
    if -outcome.status == signal.SIGPROF:
        return OverBudgetError(budget, f"{budget.cpu_seconds:.2g} s of CPU time")
    if -outcome.status in _OUT_OF_MEMORY_SIGNALS:
        return over_memory(budget)
    log.warning("a helper process ended with status %d", outcome.status)
    return helpers_unavailable()
