"""What runs in a helper process: it answers calls one at a time, and the kernel ends it if one exceeds its budget."""

import os
import resource
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress

import psutil

from cachewall_backend.helpers import messages
from cachewall_backend.helpers.messages import Answer, Bug, Call, Refusal, Usage
from cachewall_wire.errors import ApiError

_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class _Meter:
    """Measures what this process has used since it was forked."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._start_bytes = _peak_memory_bytes()
        self._start_niceness = os.nice(0)

    def usage(self) -> Usage:
        return Usage(time.process_time(), _peak_memory_bytes() - self._start_bytes, os.nice(0) > self._start_niceness)

    def limit_memory_growth(self, more_bytes: int) -> None:
        if sys.platform == "linux":  # macOS does not enforce the limit.
            set_soft_limit(resource.RLIMIT_DATA, self._process.memory_info().data + more_bytes)


def answer_calls(connection: socket.socket, state: object) -> None:
    """Answer the calls on a socket until the backend closes it."""
    meter = _Meter()
    with suppress(EOFError, ConnectionError):
        while True:
            connection.sendall(_answer(messages.read(connection), state, meter))


def _answer(call: Call, state: object, meter: _Meter) -> bytes:
    """Run a call within its budget, and return the encoded outcome.

    Too much CPU time ends the process with SIGPROF. Too much memory ends it with SIGABRT, as it does in Rust.
    """
    meter.limit_memory_growth(call.memory_bytes)
    signal.setitimer(signal.ITIMER_PROF, call.cpu_seconds)
    try:
        value = call.function(state, *call.arguments)
        return messages.encode(Answer(value, meter.usage()))
    except ApiError as error:
        return messages.encode(Refusal(error.code, error.message, error.status, error.param, meter.usage()))
    except MemoryError:
        os.abort()
    except BaseException as error:  # noqa: BLE001 (A panic in Rust is not an `Exception`.)
        return messages.encode(Bug(type(error).__name__, "".join(traceback.format_tb(error.__traceback__))))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (hard_limit, hard_limit))


def set_soft_limit(kind: int, limit: int) -> None:
    """Set one of this process's resource limits, as far as its hard limit allows."""
    _, hard_limit = resource.getrlimit(kind)
    if hard_limit != resource.RLIM_INFINITY:
        limit = min(limit, hard_limit)
    resource.setrlimit(kind, (limit, hard_limit))


def _peak_memory_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT_BYTES
