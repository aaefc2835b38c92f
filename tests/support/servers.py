"""Real sockets on loopback for tests: servers on threads, and the command as a process."""

import asyncio
import concurrent.futures
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import pytest
import uvloop

CACHEWALL = [sys.executable, "-m", "cachewall"]


def cachewall(*args, **options):
    return subprocess.run([*CACHEWALL, *map(str, args)], capture_output=True, text=True, timeout=900, **options)


def program(name, how):
    return shutil.which(name) or pytest.skip(f"needs {name}: {how}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, timeout=30):
    """The first true value of `condition()`. The timeout bounds a failure; it measures nothing."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def status_of(url):
    try:
        return httpx.get(url, verify=False).status_code
    except httpx.TransportError:
        return None


@contextmanager
def on_thread(manager):
    """Hold an async context manager open on an event loop of its own."""
    entered = concurrent.futures.Future()

    async def hold():
        stop = asyncio.Event()
        try:
            async with manager as value:
                entered.set_result((value, asyncio.get_running_loop(), stop))
                await stop.wait()
        except BaseException as error:
            if entered.done():
                raise
            entered.set_exception(error)

    thread = threading.Thread(target=lambda: uvloop.run(hold()), daemon=True)
    thread.start()
    value, loop, stop = entered.result(60)
    try:
        yield value
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join(60)


@contextmanager
def process(args, log, **options):
    """A child that writes to the file `log`, and is gone when the block ends."""
    with log.open("ab") as output:
        child = subprocess.Popen(list(map(str, args)), stdout=output, stderr=output, **options)
    try:
        yield child
    finally:
        child.terminate()
        try:
            child.wait(20)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
