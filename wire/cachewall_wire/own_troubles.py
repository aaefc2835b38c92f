"""Tells this process's own lack of descriptors, memory or ports from a fault of what it was talking to."""

import errno
import resource
from collections.abc import Iterator

_MAX_LINKED_ERRORS = 32


def own_trouble(error: BaseException) -> str | None:
    """Say what this process has run out of, such as `out of memory`, if that is why `error` was raised.

    Libraries wrap the system's error in their own, so those that led to `error` count too.
    """
    for linked in _linked_errors(error):
        if isinstance(linked, MemoryError):
            return "out of memory"
        if isinstance(linked, OSError):
            trouble = _describe(linked.errno)
            if trouble is not None:
                return trouble
    return None


def _describe(error_number: int | None) -> str | None:
    match error_number:
        case errno.EMFILE:
            soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            return f"out of file descriptors (the limit is {soft_limit})"
        case errno.ENFILE:
            return "out of file descriptors (the whole system's limit is reached)"
        case errno.ENOMEM:
            return "out of memory"
        case errno.ENOBUFS:
            return "out of memory for sockets"
        case errno.EADDRNOTAVAIL:
            return "out of local ports or addresses"
    return None


def _linked_errors(error: BaseException) -> Iterator[BaseException]:
    """Yield an error, those that it was raised from or while handling, and the members of a group."""
    waiting = [error]
    for _ in range(_MAX_LINKED_ERRORS):  # The links can form a circle.
        if not waiting:
            return
        current = waiting.pop()
        yield current
        earlier = current.__cause__ or current.__context__
        if earlier is not None:
            waiting.append(earlier)
        if isinstance(current, BaseExceptionGroup):
            waiting.extend(current.exceptions)
