"""The backend's handle on its fork server, the process that forks the helpers."""

import itertools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from cachewall_backend.helpers import messages
from cachewall_backend.helpers.messages import COMMAND, Command

# Threads do not survive a fork, and a helper's budget is for one core.
_SINGLE_THREADED = {"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1"}


class ForkServer:
    """Starts the fork server at once, without waiting for it to load. Commands wait in its socket until it has."""

    def __init__(self, load: Callable[[], object]) -> None:
        """`load` is pickled, and called in the fork server. Each helper gets a copy of what it returns."""
        self._load = load
        self._numbers = itertools.count()
        self._start()

    @property
    def pid(self) -> int:
        """The present process's id."""
        return self._process.pid

    @property
    def is_running(self) -> bool:
        """Whether the process is still there."""
        return self._process.poll() is None

    def fork(self, connection: socket.socket) -> int:
        """Ask for a helper that answers on a copy of this socket, and return its number. Raises `OSError`."""
        number = next(self._numbers)
        socket.send_fds(self._control, [COMMAND.pack(Command.FORK, number, 0)], [connection.fileno()])
        return number

    def demote(self, number: int, after_cpu_seconds: float) -> None:
        """Lower a helper's priority, if it has used that much CPU time since it was forked."""
        with suppress(OSError):
            self._control.send(COMMAND.pack(Command.DEMOTE, number, after_cpu_seconds))

    def kill(self, number: int) -> None:
        """Kill a helper. If the command is lost, its budget and the closing of its socket still end it."""
        with suppress(OSError):
            self._control.send(COMMAND.pack(Command.KILL, number, 0))

    def restart(self) -> None:
        """Replace the process, and kill all of its helpers. Raises `OSError`."""
        self.close()
        self._start()

    def close(self) -> None:
        """Kill the process and all of its helpers."""
        if self._control.fileno() < 0:
            return
        self._control.close()
        with suppress(ProcessLookupError, PermissionError):  # macOS raises the second if only zombies are left.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _start(self) -> None:
        control, far_end = socket.socketpair()
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "cachewall_backend.helpers.fork_server_main"],
                stdin=far_end.fileno(),
                stdout=subprocess.DEVNULL,
                env={**os.environ, **_SINGLE_THREADED, "PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,
            )
            control.sendall(messages.encode(self._load))
        control.setblocking(False)
        self._control = control
