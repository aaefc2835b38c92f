"""Runs the file scanner in a small process of its own.

A thread gives up the interpreter at every system call, and beside busy threads it waits milliseconds to get it back.
So a look at 5,000 files would take it many seconds. A process also has descriptors of its own, with which it can read a
revocation while clients have taken all of the gateway's.
"""

import errno
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from cachewall.config import scanner
from cachewall.config.scanner import Changes, Contents, Key

_SILENCE_S = 3 * scanner.READ_TIMEOUT_S  # after which a child counts as stuck
_EXIT_WAIT_S = 1


class ScannerProcess:
    """A `FileScanner` in a child process, which is replaced if it dies or falls silent.

    Calls block, and may raise `OSError`. The caller keeps `known` up to date with what they return, since a new child
    starts from it.
    """

    def __init__(self, known: Contents, on_progress: Callable[[], None]) -> None:
        self._known = known
        self._on_progress = on_progress
        self._child: _Child | None = None
        self._is_closed = False
        self._child_lock = threading.Lock()

    def read(self, key: Key) -> Contents:
        """Call `FileScanner.read`."""
        contents: Contents = self._call("read", key)
        return contents

    def scan(self, keys: Collection[Key], force: bool) -> Changes:
        """Call `FileScanner.scan`."""
        changes: Changes = self._call("scan", keys, force)
        return changes

    def close(self) -> None:
        """Stop the child for good. Another thread may call this, to end a call that is stuck."""
        self._is_closed = True
        self._stop_child()

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            return self._call_child(method, arguments)
        except OSError:
            return self._call_child(method, arguments)  # in a new child

    def _call_child(self, method: str, arguments: tuple[object, ...]) -> Any:
        try:
            child = self._child or self._start_child()
            child.send((method, arguments))
            while (reply := child.receive()) is None:
                self._on_progress()
            return reply
        except BaseException:
            self._stop_child()  # What it has reported may now differ from what has arrived.
            raise

    def _start_child(self) -> "_Child":
        with self._child_lock:
            if self._is_closed:
                raise _child_ended()
            child = self._child = _Child()
        child.send(self._known)
        return child

    def _stop_child(self) -> None:
        with self._child_lock:
            child = self._child
            self._child = None
        if child is not None:
            child.stop()


class _Child:
    """The process, and the socket that leads to it. It ends by itself when the socket is closed."""

    def __init__(self) -> None:
        # Without `-P`, the modules beside the scanner would hide those of the standard library.
        command = [sys.executable, "-P", "-S", "-X", f"utf8={sys.flags.utf8_mode}", scanner.__file__]
        self._socket, childs_end = socket.socketpair()
        try:
            with childs_end:
                self._process = subprocess.Popen(
                    command, stdout=childs_end.fileno(), stderr=subprocess.DEVNULL, start_new_session=True
                )
        except BaseException:
            self._socket.close()
            raise
        self._socket.settimeout(_SILENCE_S)
        self._replies = self._socket.makefile("rb")

    def send(self, message: object) -> None:
        self._socket.sendall(pickle.dumps(message))

    def receive(self) -> Any:
        try:
            return pickle.load(self._replies)
        except (EOFError, ValueError, pickle.UnpicklingError):
            raise _child_ended() from None

    def stop(self) -> None:
        self._process.kill()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # This wakes a thread that waits for a reply.
        self._replies.close()
        self._socket.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WAIT_S)


def _child_ended() -> OSError:
    return OSError(errno.EPIPE, "the process that reads the files has ended")
