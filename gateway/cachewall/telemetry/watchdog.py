"""Notices when one of the gateway's background jobs has stalled, and says so in the log."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from cachewall.telemetry.logs import fields, log
from cachewall_wire.own_troubles import check_descriptors

_CHECK_EVERY_S = 0.25


@dataclass(eq=False)
class Job:
    """Work that has to make progress again and again."""

    name: str
    limit_s: float  # It is overdue after this long without progress.
    essential: bool = False  # whether a revocation or a quarantine depends on it
    progressed_at: float = field(default_factory=time.monotonic)

    def note_progress(self) -> None:
        """Record that the job is not stuck. Any thread may call this."""
        self.progressed_at = time.monotonic()


class Watchdog:
    """Logs each job once when it becomes overdue, and once when it has recovered."""

    def __init__(self) -> None:
        self._jobs: list[tuple[Job, Callable[[], bool]]] = []
        self._stalled_since: dict[Job, float] = {}  # replaced whole, since other threads read it

    @property
    def overdue(self) -> list[Job]:
        """The jobs that were overdue at the last check."""
        return list(self._stalled_since)

    def watch(self, job: Job, *, is_idle: Callable[[], bool] = lambda: False) -> Job:
        """Watch a job from now on, and return it. While `is_idle()`, it need not make progress."""
        job.note_progress()
        self._jobs.append((job, is_idle))
        return job

    def check(self, now: float) -> None:
        """Find the jobs that are overdue at a time on the monotonic clock, and log the changes."""
        stalled_since = {}
        for job, is_idle in self._jobs:
            if is_idle():
                job.note_progress()
            progressed_at = job.progressed_at
            if now - progressed_at > job.limit_s:
                stalled_since[job] = self._stalled_since.get(job, progressed_at)
                if job not in self._stalled_since:
                    seconds = round(now - progressed_at, 1)
                    log.error("a background job is overdue", extra=fields(job=job.name, seconds=seconds))
            elif job in self._stalled_since:
                seconds = round(progressed_at - self._stalled_since[job], 1)
                log.warning("a background job has recovered", extra=fields(job=job.name, seconds=seconds))
        self._stalled_since = stalled_since

    @contextmanager
    def running(self) -> Iterator[None]:
        """Check the jobs and the free descriptors while the block runs, on a thread that sees a stalled loop too."""
        stopping = threading.Event()

        def keep_checking() -> None:
            while not stopping.wait(_CHECK_EVERY_S):
                try:
                    self.check(time.monotonic())
                    check_descriptors()
                except Exception:
                    log.exception("the watchdog failed unexpectedly")

        threading.Thread(target=keep_checking, name="watchdog", daemon=True).start()
        try:
            yield
        finally:
            stopping.set()
