"""The backend's process. It serves HTTP on the main thread, and loads and then runs the engine on a second one."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from typing import Any

from cachewall_backend.api.app import BackendApp
from cachewall_backend.api.jobs import HelperState
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.loading import load_engine
from cachewall_backend.errors import StartupError
from cachewall_backend.helpers.fork_server import ForkServer
from cachewall_backend.model.config import load_config
from cachewall_backend.model.files import SETTINGS_FILES, locate
from cachewall_backend.settings import Settings
from cachewall_wire.errors import UnsupportedLibraryError
from cachewall_wire.selfcheck import check_uvicorn
from cachewall_wire.server import Server, url_of

log = logging.getLogger(__name__)

_STEP_WAIT_S = 30  # for the engine's last step, at shutdown


async def serve(settings: Settings, listener: socket.socket, *, watch_stdin: bool) -> int:
    """Serve until a signal or a failure, and return the exit status. A download may still be running."""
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
            loading = loop.run_in_executor(engine_thread, _load, settings)
            await _wait_for_first(serving, loading)
            if loading.done():
                engine, fork_server = loading.result()
                with closing(fork_server):
                    async with _running(engine, engine_thread) as running, app.serving(engine, fork_server):
                        _log_ready(engine, settings, listener)
                        await _wait_for_first(serving, running)
                        engine.stop()
    except (StartupError, UnsupportedLibraryError) as error:
        log.error("error: %s", error)
        return 2
    except Exception:
        log.exception("the engine stopped")
        return 1
    return 0


def _load(settings: Settings) -> tuple[Engine, ForkServer]:
    """Load the engine, while the fork server loads the same model's tokenizer."""
    config = load_config(
        locate(settings.model, SETTINGS_FILES)
    )  # A model that is refused costs no download of weights.
    folder = locate(settings.model)
    fork_server = ForkServer(partial(HelperState, folder, config.vocab_size, config.eos_tokens))
    try:
        return load_engine(replace(settings, model=str(folder))), fork_server
    except BaseException:
        fork_server.close()
        raise


@asynccontextmanager
async def _running(engine: Engine, thread: ThreadPoolExecutor) -> AsyncIterator[asyncio.Future[None]]:
    """Run the engine during the block, which must stop it, and then wipe its memory."""
    running = asyncio.get_running_loop().run_in_executor(thread, engine.run)
    try:
        yield running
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
