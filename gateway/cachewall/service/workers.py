"""Running several worker processes on one port, and restarting those that die."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from types import FrameType

from cachewall.config.load import Config
from cachewall.config.problems import OwnTroubleError
from cachewall.config.watch import Watcher
from cachewall.telemetry.logs import fields, flush_log, log
from cachewall_wire.own_troubles import log_own_trouble

WorkerMain = Callable[[int, Config, bool], None]  # takes the worker's index, the configuration, and whether it restarts

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RESTART_PAUSE_S = 1.0
_STARTUP_S = 5.0
_ORPHAN_CHECK_EVERY_S = 0.5
_BAD_SETUP_STATUS = 2


class Supervisor:
    """Runs `worker_main` in forked workers, and passes signals on to them.

    It watches the files too, so that a restarted worker has the same last good configuration as the others.
    """

    def __init__(self, config: Config, worker_main: WorkerMain, on_stop: Callable[[], None]) -> None:
        self._watcher = Watcher(config, in_child=False)
        self._worker_main = worker_main
        self._on_stop = on_stop
        self._workers: dict[int, BaseProcess] = {}
        self._is_stopping = False
        self._exit_status = 0
        self._started_at = time.monotonic()

    def run(self, worker_count: int) -> int:
        """Start the workers, and return the exit status once all have stopped."""
        for signal_number in _SIGNALS:
            signal.signal(signal_number, self._forward_signal)
        for index in range(worker_count):
            self._start_worker(index, restarted=False)
        while self._workers:
            sentinels = [process.sentinel for process in self._workers.values()]
            ended = wait(sentinels, self._watcher.pause_seconds)
            self._poll_files()
            for index, process in list(self._workers.items()):
                if process.sentinel in ended:
                    self._on_worker_exit(index)
        return self._exit_status

    def _poll_files(self) -> None:
        try:
            self._watcher.poll()
        except OwnTroubleError as error:
            log_own_trouble(error.trouble, "the configuration cannot be read just now, and is tried again")

    def _forward_signal(self, signal_number: int, _: FrameType | None = None) -> None:
        if signal_number != signal.SIGHUP:
            self._is_stopping = True
        if self._is_stopping:
            self._on_stop()
        for process in list(self._workers.values()):
            if process.pid and process.is_alive():
                os.kill(process.pid, signal_number)

    def _start_worker(self, index: int, *, restarted: bool) -> None:
        """Fork a worker. Signals wait meanwhile, so that none misses it or runs our handler in it."""
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        if not self._is_stopping:
            main = partial(self._worker_main, index, self._watcher.config, restarted)
            process = multiprocessing.get_context("fork").Process(target=_run_worker, args=(main, os.getpid()))
            self._workers[index] = process
            process.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

    def _on_worker_exit(self, index: int) -> None:
        """Restart a worker that has died. One that could not even start stops them all."""
        process = self._workers.pop(index)
        process.join()
        if self._is_stopping:
            return
        if process.exitcode == _BAD_SETUP_STATUS and time.monotonic() - self._started_at < _STARTUP_S:
            self._exit_status = _BAD_SETUP_STATUS
            self._forward_signal(signal.SIGTERM)
            return
        log.error("a worker died, and is restarted", extra=fields(worker=index, status=process.exitcode))
        time.sleep(_RESTART_PAUSE_S)
        self._poll_files()
        self._start_worker(index, restarted=True)


def _run_worker(main: Callable[[], None], supervisor_pid: int) -> None:
    """Undo the supervisor's handling of signals in a new worker, and run it."""
    os.setpgid(0, 0)  # Ctrl-C reaches the supervisor alone: a second one would end the drain.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    threading.Thread(target=_stop_when_orphaned, args=(supervisor_pid,), daemon=True).start()
    try:
        main()
    finally:
        flush_log()  # A forked process does not run Python's exit handlers.


def _stop_when_orphaned(supervisor_pid: int) -> None:
    while os.getppid() == supervisor_pid:
        time.sleep(_ORPHAN_CHECK_EVERY_S)
    os.kill(os.getpid(), signal.SIGTERM)
