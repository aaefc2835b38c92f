"""Long work that runs on a thread of its own, one slice of time after another, while the event loop waits.

A busy thread that merely runs beside the loop slows it badly: the loop gives the interpreter up at every read and
write, and must win it back each time. So a long job stops at a `checkpoint` when its slice is over, and stays stopped
until it is given the next. Between checkpoints Python still switches threads, so a missing one costs speed only.
"""

import asyncio
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

Result = TypeVar("Result")

SLICE_S = 0.0015
_LONGEST_WAIT_S = 0.004  # of the loop, for the job to reach a checkpoint


class AbandonedError(Exception):
    """Nobody waits for the job's result any more."""


class LongJob:
    """One piece of long work. `main` belongs to its thread, and the other public methods to the event loop."""

    def __init__(self, charge: Callable[[int], object]) -> None:
        """`charge` is told all the memory that the job has taken so far, and may raise to refuse it."""
        self.finished = False
        self._charge = charge
        self._charged_bytes = 0
        self._pieces: list[Any] = []
        self._abandoned = False
        self._slice_ends = 0.0
        self._loop = asyncio.get_running_loop()
        self._may_run = threading.Semaphore(0)
        self._has_stopped = threading.Event()
        self._stop_seen = asyncio.Event()

    def main(self, work: Callable[[], Result]) -> Result:
        """Do the work, once it has been given its first slice."""
        _thread.job = self
        try:
            self._wait_for_slice()
            return work()
        except Exception as error:
            error.__context__ = None  # Its frames and these hold what was half built.
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            self._free_pieces()
            _thread.job = None
            self.finished = True
            self._report_stop()

    def run_slice(self) -> None:
        """Let the job run, and block until it stops. If it does not stop soon, it goes on beside the loop."""
        self._has_stopped.clear()
        self._may_run.release()
        self._has_stopped.wait(_LONGEST_WAIT_S)

    async def until_stopped(self) -> None:
        """Wait until the job has reached a checkpoint, or its end."""
        while not self._has_stopped.is_set():
            self._stop_seen.clear()
            await self._stop_seen.wait()

    def abandon(self) -> None:
        """End the job at its next checkpoint."""
        self._abandoned = True
        self._may_run.release()

    def _free_pieces(self) -> None:
        while self._pieces:
            self._pieces.pop()
            with suppress(AbandonedError):
                checkpoint()

    def _end_slice(self) -> None:
        self._report_stop()
        self._wait_for_slice()

    def _report_stop(self) -> None:
        self._has_stopped.set()
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._stop_seen.set)

    def _wait_for_slice(self) -> None:
        if not self._abandoned:
            self._may_run.acquire()
        if self._abandoned:
            raise AbandonedError
        self._slice_ends = time.perf_counter() + SLICE_S


class _Thread(threading.local):
    job: LongJob | None = None


_thread = _Thread()


def in_long_job() -> bool:
    """Return whether the caller runs as part of a long job."""
    return _thread.job is not None


def checkpoint() -> None:
    """Let others have their turn, if this is a long job whose slice is over. Call it in any loop that may be long."""
    job = _thread.job
    if job is not None and time.perf_counter() > job._slice_ends:
        job._end_slice()


def note_piece(piece: object, size_bytes: int = 0) -> None:
    """Record a part of a large structure that a long job has come upon, and the memory that it newly takes.

    The job keeps the piece alive, and at its end lets go of one piece after another. Freeing a million objects in one
    step would hold the interpreter.
    """
    job = _thread.job
    if job is None:
        return
    if piece is not None:
        job._pieces.append(piece)
    if size_bytes and not job._abandoned:
        job._charged_bytes += size_bytes
        job._charge(job._charged_bytes)
    checkpoint()
