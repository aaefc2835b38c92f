"""Running a list of operations on several threads, with one hand-over from Python for all of them.

The parts of all operations are numbered in order. A thread waits until the operations before the next part are done,
and only then takes it. So a thread that is waiting holds nothing, and the others go on if the system pauses it.
"""

import threading
from array import array
from typing import Any

from numba import prange

from cachewall_backend.kernels.cpu.layout import OPERATION
from cachewall_backend.kernels.cpu.native import (
    atomic_increment,
    atomic_load,
    atomic_replace,
    call_operation,
    integers_at,
    kernel,
    sleep,
)

_LOCK = threading.Lock()  # Numba's simplest thread pool aborts if two threads enter it.
_COUNTERS = array("q", [0, 0])  # of the parts that are taken, and of those that are done
_SPINS = 50_000  # about 0.1 ms, after which a waiting thread leaves its core to whoever it is waiting for
_SLEEP_US = 20
_OPERATION_BYTES = OPERATION.itemsize


def run_operations(operations: Any, step: "array[int]", threads: int) -> None:
    """Run the operations in order, each split into a part for each thread. `step` has the fields of a `STEP`."""
    with _LOCK:
        _COUNTERS[0] = _COUNTERS[1] = 0
        _run_on_threads(operations.ctypes.data, len(operations), address_of(step), threads, address_of(_COUNTERS))


def address_of(integers: "array[int]") -> int:
    """Return where an array's values are, for as long as it does not grow."""
    return integers.buffer_info()[0]


@kernel
def _run_parts(operations_at: int, count: int, step_at: int, parts: int, counters_at: int) -> None:
    taken, done = integers_at(counters_at), integers_at(counters_at + 8)
    spins = 0
    while True:
        number = atomic_load(taken)
        index, part = divmod(number, parts)
        if index >= count:
            return
        if atomic_load(done) < index * parts:
            spins += 1
            if spins > _SPINS:
                sleep(_SLEEP_US)
        elif atomic_replace(taken, number, number + 1):
            operation_at = operations_at + index * _OPERATION_BYTES
            call_operation(integers_at(operation_at)[0], operation_at, step_at, part, parts)
            atomic_increment(done)
            spins = 0


@kernel(parallel=True)
def _run_on_threads(operations_at: int, count: int, step_at: int, threads: int, counters_at: int) -> None:
    for _ in prange(threads):
        _run_parts(operations_at, count, step_at, threads, counters_at)
