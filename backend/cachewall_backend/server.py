"""The backend's process. It serves HTTP on the main thread, and loads and then runs the engine on a second one."""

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

_STEP_WAIT_S = 30  # for the engine's last step, at shutdown


async def serve(settings: Settings, listener: socket.socket, *, watch_stdin: bool) -> int:
    """Serve until a signal or a failure, and return the exit status. A download may still be running."""
    threading.stack_size(STACK_BYTES)
    loop = asyncio.get_running_loop()
    try:
        await check_uvicorn()
        app = BackendApp(settings)
        server = Server(app, settings.drain_seconds)
        server.stop_on_signals(signal.SIGHUP, first=app.before_closing)  # A closed terminal must not skip the wipe.
        if watch_stdin:
            loop.add_reader(sys.stdin.fileno(), _stop_at_eof, server)
        async with server.serving([listener]) as serving:
            engine_thread = ThreadPoolExecutor(1, "engine")
            loading = loop.run_in_executor(engine_thread, load_engine, settings)
            await _wait_for_first(serving, loading)
            if loading.done():
                engine = loading.result()
                _log_ready(engine, settings, listener)
                await _run_engine(engine, engine_thread, app, serving)
    except (StartupError, UnsupportedLibraryError) as error:
        log.error("error: %s", error)
        return 2
    except Exception:
        log.exception("the engine stopped")
        return 1
    return 0


async def _run_engine(engine: Engine, thread: ThreadPoolExecutor, app: BackendApp, serving: asyncio.Task[None]) -> None:
    """Run the engine until it or the HTTP server stops, and then wipe its memory."""
    running = asyncio.get_running_loop().run_in_executor(thread, engine.run)
    try:
        async with app.serving(engine):
            await _wait_for_first(serving, running)
            engine.stop()
        await asyncio.wait_for(running, _STEP_WAIT_S)
    finally:
        engine.stop()
        engine.wipe()
        log.info("wiped the pool, the buffers and the weights")


async def _wait_for_first(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


def _log_ready(engine: Engine, settings: Settings, listener: socket.socket) -> None:
    log.info(
        "%s %s on %s (%s, max_model_len %d, a pool of %d tokens)",
        "prefilling for" if settings.role == "prefill" else "serving",
        settings.name,
        url_of(listener),
        f"{engine.model.device} with {engine.model.kernels}",
        engine.capacity.max_model_len,
        engine.capacity.kv_tokens,
    )


def _stop_at_eof(server: Server) -> None:
    """Stop the server at once if standard input has closed, which means that the parent process is gone."""
    if not os.read(sys.stdin.fileno(), 4096):
        asyncio.get_running_loop().remove_reader(sys.stdin.fileno())
        server.should_exit = True
        server.force_exit = True
