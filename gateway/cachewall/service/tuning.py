"""Settings of the interpreter and the allocator, for a process that does nothing but serve."""

import ctypes
import gc
import platform
import sys

_SWITCH_INTERVAL_S = 0.001

# glibc's names for two options of `mallopt`, and their values here.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_KEPT_FREE_BYTES = 8 * 1024 * 1024
_OWN_MAPPING_BYTES = 1024 * 1024


def tune_process() -> None:
    """Keep pauses short, and have memory go back to the system when a request is done with it."""
    _tune_garbage_collector()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)  # so that the event loop soon has the interpreter back from a thread
    if platform.libc_ver()[0] == "glibc":
        _tune_allocator()


def _tune_garbage_collector() -> None:
    """Keep young collections small and full ones rare. Each stalls every stream, and requests leave few cycles.

    The first threshold is above what a few dozen open requests hold, so that these alone start no collection.
    """
    gc.freeze()
    gc.set_threshold(5000, 3, 20)


def _tune_allocator() -> None:
    """Give each large buffer a mapping of its own.

    Left to itself, glibc moves buffers of up to 32 MiB into its heaps once it has seen one. There they are copied when
    they grow, and stay resident after they are freed, which no budget could count.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_FREE_BYTES)
