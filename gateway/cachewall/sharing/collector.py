"""Keeping Python's cycle collector from stopping everyone while tenants' large documents are in memory."""

import gc
import threading
import time

_BUSY_BYTES = 16 * 1024 * 1024
_LONGEST_POSTPONEMENT_S = 600
_NEVER = 2**30


class FullCollections:
    """Postpones full collections while requests hold much memory.

    A full collection visits every object, and decoding a large document sets off several. They would find nothing,
    since decoded JSON has no cycles. Young objects are collected as usual.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()  # for `note_change`. A collection may close a request, which calls that again.
        self._used_bytes = 0
        self._postponed_at: float | None = None
        self._usual_thresholds = gc.get_threshold()

    def note_change(self, size_bytes: int) -> None:
        """Postpone full collections or allow them again, by the memory that requests hold now."""
        self._used_bytes += size_bytes
        postponed_at = self._postponed_at
        if self._used_bytes <= _BUSY_BYTES:
            if postponed_at is not None:
                self._postponed_at = None
                gc.set_threshold(*self._usual_thresholds)
        elif postponed_at is None:
            self._postponed_at = time.monotonic()
            self._usual_thresholds = gc.get_threshold()
            young, middle, _ = self._usual_thresholds
            gc.set_threshold(young, middle, _NEVER)
        elif time.monotonic() - postponed_at > _LONGEST_POSTPONEMENT_S:
            self._postponed_at = time.monotonic()
            gc.collect()
