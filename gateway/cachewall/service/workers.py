"""Several worker processes on one port, restarted when they die."""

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
from cachewall.config.watch import Watcher
from cachewall.telemetry.logs import fields, log

Work = Callable[[int, Config, bool], None]

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RESTART_PAUSE_S = 1.0
_START_S = 5.0


def supervise(count: int, config: Config, work: Work, on_stop: Callable[[], None]) -> int:
    """Run `work` in each worker, passing signals on. A worker that cannot even start stops them all.

    The supervisor watches the files too, so that a restarted worker has the same last good set as the others.
    """
    watcher = Watcher(config)
    workers: dict[int, BaseProcess] = {}
    stopping, status, began = False, 0, time.monotonic()

    def forward(number: int, _: FrameType | None = None) -> None:
        nonlocal stopping
        stopping = stopping or number != signal.SIGHUP
        if stopping:
            on_stop()
        for process in list(workers.values()):
            if process.pid and process.is_alive():
                os.kill(process.pid, number)

    def start(index: int, *, restarted: bool = False) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        if not stopping:
            workers[index] = multiprocessing.get_context("fork").Process(
                target=_run, args=(partial(work, index, watcher.config, restarted), os.getpid())
            )
            workers[index].start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

    for number in _SIGNALS:
        signal.signal(number, forward)
    for index in range(count):
        start(index)
    while workers:
        ended = wait([process.sentinel for process in workers.values()], watcher.pause_seconds)
        watcher.poll()
        for index in [index for index, process in workers.items() if process.sentinel in ended]:
            process = workers.pop(index)
            process.join()
            if process.exitcode == 2 and time.monotonic() - began < _START_S and not stopping:
                status = 2
                forward(signal.SIGTERM)
            if not stopping:
                log.error("a worker died, and is restarted", extra=fields(worker=index, status=process.exitcode))
                time.sleep(_RESTART_PAUSE_S)
                watcher.poll()
                start(index, restarted=True)
    return status


def _run(work: Callable[[], None], supervisor: int) -> None:
    def stop_when_orphaned() -> None:
        while os.getppid() == supervisor:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    os.setpgid(0, 0)  # Ctrl-C reaches the supervisor alone: a second one would end the drain.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN if number == signal.SIGHUP else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    threading.Thread(target=stop_when_orphaned, daemon=True).start()
    work()
