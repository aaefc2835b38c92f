"""What runs in the fork server: it loads a model's tokenizer once, and forks helper processes that inherit it.

The backend itself cannot fork, since it has threads and perhaps a GPU. The fork server never sees a request, so a new
helper holds nothing of any owner's. Its standard input is a socket to the backend. When that closes, however the
backend ended, it kills its process group, which is itself and every helper.
"""

import gc
import os
import resource
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil

from cachewall_backend.errors import StartupError
from cachewall_backend.helpers import messages
from cachewall_backend.helpers.helper_main import answer_calls, set_soft_limit
from cachewall_backend.helpers.messages import COMMAND, Command, Exit

_STACK_BYTES = 120 * 2**20  # The grammar compiler recurses along references. Only what is used takes memory.
_DEMOTED_NICENESS = 10


class _Child(NamedTuple):
    pid: int
    connection: socket.socket  # a copy of its end, on which its exit is reported


class _Children:
    """The helpers that have not been reaped. Only they are signalled, so a process id is never mistaken."""

    def __init__(self, state: object, own_sockets: list[socket.socket]) -> None:
        self._state = state
        self._own_sockets = own_sockets
        self._by_number: dict[int, _Child] = {}

    def fork(self, number: int, connection: socket.socket) -> None:
        """Start a helper. If the system refuses, the backend sees its socket close."""
        try:
            pid = os.fork()
        except OSError:
            connection.close()
            return
        if pid == 0:
            self._become_helper(connection)
        self._by_number[number] = _Child(pid, connection)

    def demote(self, number: int, after_cpu_seconds: float) -> None:
        """Lower a helper's priority for the rest of its life, if it has used that much CPU time."""
        if child := self._by_number.get(number):
            with suppress(psutil.Error):
                process = psutil.Process(child.pid)
                times = process.cpu_times()
                if times.user + times.system >= after_cpu_seconds:
                    process.nice(os.nice(0) + _DEMOTED_NICENESS)

    def kill(self, number: int) -> None:
        """Kill a helper, unless it is gone already."""
        if child := self._by_number.get(number):
            with suppress(ProcessLookupError):
                os.kill(child.pid, signal.SIGKILL)

    def reap(self) -> None:
        """Tell the backend of each helper that has ended."""
        for number, child in list(self._by_number.items()):
            pid, status = os.waitpid(child.pid, os.WNOHANG)
            if pid:
                del self._by_number[number]
                with child.connection, suppress(OSError):
                    child.connection.send(messages.encode(Exit(os.waitstatus_to_exitcode(status))), socket.MSG_DONTWAIT)

    def _become_helper(self, connection: socket.socket) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            for other in self._own_sockets:
                other.close()
            for child in self._by_number.values():
                child.connection.close()
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), sys.stderr.fileno())  # A native library's last words may quote the request.
            answer_calls(connection, self._state)
        finally:
            os._exit(0)


def main() -> None:
    """Load the state that the first message describes, and obey commands until the backend is gone."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # A service manager signals every process, and the backend still drains.
    set_soft_limit(resource.RLIMIT_CORE, 0)
    with suppress(ValueError, OSError):  # macOS fixes the stack's size at start.
        set_soft_limit(resource.RLIMIT_STACK, _STACK_BYTES)
    control = socket.socket(fileno=sys.stdin.fileno())
    # The backend reads the same files, and reports their faults.
    with suppress(EOFError, ConnectionError, StartupError):
        load = messages.read(control)
        state = load()
        gc.freeze()  # A collection in a helper would copy every page that it visits.
        try:
            _obey_commands(control, state)
        finally:
            os.killpg(os.getpid(), signal.SIGKILL)


def _obey_commands(control: socket.socket, state: object) -> None:
    child_ended, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    children = _Children(state, [control, child_ended, wakeup])
    while True:
        readable, _, _ = select.select([control, child_ended], [], [])
        if child_ended in readable:
            child_ended.recv(4096)
            children.reap()
        if control in readable:
            data, descriptors, _, _ = socket.recv_fds(control, COMMAND.size, 1)
            if not data:
                return
            command, number, cpu_seconds = COMMAND.unpack(data)
            if command == Command.FORK and descriptors:  # None arrives if this process has too many.
                children.fork(number, socket.socket(fileno=descriptors[0]))
            elif command == Command.DEMOTE:
                children.demote(number, cpu_seconds)
            elif command == Command.KILL:
                children.kill(number)


if __name__ == "__main__":
    main()
