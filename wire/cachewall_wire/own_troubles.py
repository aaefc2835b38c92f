"""Tells this process's own lack of descriptors, memory or ports from a fault of what it was talking to."""

import errno
import logging
import os
import resource
import time

_MAX_DEPTH = 8  # of the links between errors, which can form a circle
_LOG_EVERY_S = 10.0

_log = logging.getLogger("cachewall")
_logged_at: dict[tuple[str, str], float] = {}  # by trouble and effect, on the monotonic clock


def own_trouble(error: BaseException) -> str | None:
    """Say what this process has run out of, such as `out of memory`, if that is why `error` was raised.

    Libraries wrap the system's error in their own, so those that led to `error` count too.
    """
    return _find_trouble(error, _MAX_DEPTH)


def descriptor_trouble() -> str | None:
    """Say so if this process cannot open a file just now. This explains errors that keep their cause to themselves."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return own_trouble(error)
    return None


def check_descriptors() -> None:
    """Log it if no descriptor is left. The event loop then closes each new connection, and does not tell."""
    trouble = descriptor_trouble()
    if trouble is not None:
        log_own_trouble(trouble, "new connections are closed")


def log_own_trouble(trouble: str, effect: str) -> None:
    """Log what this process has run out of, and what follows from it. Each pair is logged at most every 10 s."""
    now = time.monotonic()
    logged_at = _logged_at.get((trouble, effect))
    if logged_at is None or now - logged_at >= _LOG_EVERY_S:
        _logged_at[trouble, effect] = now
        _log.error("this process is %s: %s", trouble, effect)


def _find_trouble(error: BaseException | None, depth: int) -> str | None:
    if error is None or depth == 0:
        return None
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, BaseExceptionGroup):
        # If one of a host's addresses was reached and refused, it does not matter that another could not be tried.
        troubles = [_find_trouble(member, depth - 1) for member in error.exceptions]
        if None in troubles:
            return None
        return troubles[0]
    if isinstance(error, OSError):
        trouble = _describe(error.errno)
        if trouble is not None:
            return trouble
    return _find_trouble(error.__cause__ or error.__context__, depth - 1)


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
