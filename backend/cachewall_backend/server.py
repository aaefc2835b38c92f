"""The process: HTTP on the main thread's event loop; loading, then the engine, on a second thread."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cachewall_backend.api.app import BackendApp
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.loading import load_engine
from cachewall_backend.errors import StartupError
from cachewall_backend.model.grammar import STACK_BYTES
from cachewall_backend.settings import Settings
from cachewall_wire.errors import UnsupportedLibraryError
from cachewall_wire.selfcheck import check_uvicorn
from cachewall_wire.server import Server, url_of

log = logging.getLogger(__name__)

_STEP_WAIT_S = 30


async def serve(settings: Settings, listener: socket.socket, *, watch_stdin: bool) -> int:
    """Serve until a signal or a failure, and return the exit status. A download may still be running."""
    threading.stack_size(STACK_BYTES)
    try:
        await check_uvicorn()
        server = Server(app := BackendApp(settings), settings.drain_seconds)
        server.stop_on_signals(signal.SIGHUP, first=app.before_closing)  # A closed terminal must not skip the wipe.
        if watch_stdin:
            asyncio.get_running_loop().add_reader(sys.stdin.fileno(), _stop_at_eof, server)
        async with server.serving([listener]) as serving:
            loading = asyncio.get_running_loop().run_in_executor(
                thread := ThreadPoolExecutor(1, "engine"), load_engine, settings
            )
            await _either(serving, loading)
            if loading.done():
                _greet(engine := loading.result(), settings, listener)
                await _run(engine, thread, app, serving)
    except (StartupError, UnsupportedLibraryError) as error:
        log.error("error: %s", error)
        return 2
    except Exception:
        log.exception("the engine stopped")
        return 1
    return 0


async def _run(engine: Engine, thread: ThreadPoolExecutor, app: BackendApp, serving: asyncio.Task[None]) -> None:
    running = asyncio.get_running_loop().run_in_executor(thread, engine.run)
    try:
        async with app.serving(engine):
            await _either(serving, running)
            engine.stop()
        await asyncio.wait_for(running, _STEP_WAIT_S)
    finally:
        engine.stop()
        engine.wipe()
        log.info("wiped the pool, the buffers and the weights")


async def _either(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


def _greet(engine: Engine, settings: Settings, listener: socket.socket) -> None:
    model, capacity = engine.model, engine.capacity
    log.info(
        "%s %s on %s (%s, max_model_len %d, a pool of %d tokens)",
        "prefilling for" if settings.role == "prefill" else "serving",
        settings.name,
        url_of(listener),
        f"{model.device} with {model.kernels}",
        capacity.max_model_len,
        capacity.kv_tokens,
    )


def _stop_at_eof(server: Server) -> None:
    if not os.read(sys.stdin.fileno(), 4096):
        asyncio.get_running_loop().remove_reader(sys.stdin.fileno())
        server.should_exit = server.force_exit = True
