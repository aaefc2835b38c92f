"""Writes the log's lines from a thread, so that a pipe which nobody reads stops nothing else."""

import os
import select
import stat
import threading
import time
from collections.abc import Callable, Iterator

_MAX_WAITING_BYTES = 4 * 2**20
_RESERVE_BYTES = 2**20  # more, for the lines that are not about one request
_PAUSE_S = 0.05  # between batches. Each one takes the interpreter from the event loop several times.
_RETRY_S = 0.005


class LogWriter:
    """Queues lines for a file descriptor. While the queue is full, it drops new lines and counts them.

    `describe_loss` makes the line that reports that count, once the descriptor takes lines again.
    """

    def __init__(self, descriptor: int, describe_loss: Callable[[int], bytes]) -> None:
        self.on_progress: Callable[[], None] = lambda: None
        self._descriptor = descriptor
        self._describe_loss = describe_loss
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # A child has no thread, and its parent writes what waits.

    @property
    def is_idle(self) -> bool:
        """Whether every line has been written."""
        return self._unwritten_bytes == 0

    def write(self, line: bytes, *, important: bool) -> None:
        """Queue a line, which ends in a newline. This never waits for the descriptor."""
        limit = _MAX_WAITING_BYTES
        if important:
            limit += _RESERVE_BYTES
        with self._changed:
            if self._unwritten_bytes > limit:
                self._dropped_lines += 1
                return
            self._lines.append(line)
            self._unwritten_bytes += len(line)
            if self._thread.ident is None:
                self._thread.start()
            if len(self._lines) == 1:
                self._changed.notify_all()

    def flush(self, timeout_s: float) -> None:
        """Wait until every line has been written, but not longer than `timeout_s`."""
        with self._changed:
            self._changed.wait_for(lambda: self.is_idle, timeout_s)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._lines: list[bytes] = []
        self._unwritten_bytes = 0  # in `_lines`, and in the batch that is being written
        self._dropped_lines = 0
        self._thread = threading.Thread(target=self._write_batches, name="log", daemon=True)

    def _write_batches(self) -> None:
        piece_bytes = _piece_bytes_for(self._descriptor)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                lines = self._lines
                self._lines = []
            for piece in _pieces(lines, piece_bytes):
                self._write_piece(piece)
                self.on_progress()
            self._finish_batch(sum(map(len, lines)))
            time.sleep(_PAUSE_S)

    def _finish_batch(self, written_bytes: int) -> None:
        with self._changed:
            self._unwritten_bytes -= written_bytes
            if self._dropped_lines:
                report = self._describe_loss(self._dropped_lines)
                self._dropped_lines = 0
                self._lines.append(report)
                self._unwritten_bytes += len(report)
            self._changed.notify_all()

    def _write_piece(self, piece: bytes) -> None:
        while piece:
            try:
                piece = piece[os.write(self._descriptor, piece) :]
            except BlockingIOError:
                time.sleep(_RETRY_S)
            except OSError:  # A closed pipe or a full disk must not stop the gateway.
                return


def _piece_bytes_for(descriptor: int) -> int:
    """Return how much to write at once. Workers share the descriptor, and a pipe keeps only short writes whole."""
    try:
        is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
    except OSError:
        is_file = False
    if is_file:
        return _MAX_WAITING_BYTES
    return select.PIPE_BUF


def _pieces(lines: list[bytes], max_bytes: int) -> Iterator[bytes]:
    """Join whole lines into pieces of at most `max_bytes`. A longer line is a piece of its own."""
    piece = bytearray()
    for line in lines:
        if piece and len(piece) + len(line) > max_bytes:
            yield bytes(piece)
            piece.clear()
        piece += line
    yield bytes(piece)
