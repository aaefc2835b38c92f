"""The backend's process. It serves HTTP on the main thread, and loads and runs each model on another one."""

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
from cachewall_backend.embeddings.config import MODULES_FILE, is_embedding_model
from cachewall_backend.embeddings.loading import load_alone, load_embedding_model, running_embeddings
from cachewall_backend.embeddings.model import EmbeddingModel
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
            await _serve_models(settings, app, serving, url_of(listener))
    except (StartupError, UnsupportedLibraryError) as error:
        log.error("error: %s", error)
        return 2
    except Exception:
        log.exception("the engine stopped")
        return 1
    return 0


async def _serve_models(settings: Settings, app: BackendApp, serving: asyncio.Future[Any], url: str) -> None:
    """Load the models, and serve them until `serving` or the engine ends."""
    thread = ThreadPoolExecutor(1, "loading")  # The loop would wait for a thread of its own, and so for a download.
    loading = asyncio.get_running_loop().run_in_executor(thread, _load_embedding_model, settings)
    await _wait_for_first(serving, loading)
    if not loading.done():
        return
    model = loading.result()
    if model is None:
        await _serve_engine(settings, app, serving, url)
        return

    name = settings.embedding_name or settings.name
    async with running_embeddings(model, name, settings.max_running + settings.max_queue) as embeddings:
        app.add_embeddings(embeddings, is_alone=settings.embedding_model is None)
        log.info(
            "serving embeddings from %s on %s (%s, max_model_len %d, %d dimensions)",
            name,
            url,
            model.device,
            model.config.max_tokens,
            model.config.dimensions,
        )
        if settings.embedding_model is None:
            await _wait_for_first(serving)
        else:
            await _serve_engine(settings, app, serving, url)


async def _serve_engine(settings: Settings, app: BackendApp, serving: asyncio.Future[Any], url: str) -> None:
    """Load the model that generates, and serve it until `serving` or the engine ends."""
    engine_thread = ThreadPoolExecutor(1, "engine")
    loading = asyncio.get_running_loop().run_in_executor(engine_thread, _load, settings)
    await _wait_for_first(serving, loading)
    if not loading.done():
        return
    engine, fork_server = loading.result()
    with closing(fork_server):
        async with _running(engine, engine_thread) as running, app.serving(engine, fork_server):
            _log_ready(engine, settings, url)
            await _wait_for_first(serving, running)
            engine.stop()


def _load_embedding_model(settings: Settings) -> EmbeddingModel | None:
    """Load `--model` if its files say that it is an embedding model, or else `--embedding-model` if that is given."""
    folder = locate(settings.model, [*SETTINGS_FILES, MODULES_FILE])
    if is_embedding_model(folder):
        return load_alone(settings)
    if settings.embedding_model is None:
        return None
    load_config(folder)  # If `--model` is refused, no weights are downloaded.
    return load_embedding_model(settings.embedding_model)


def _load(settings: Settings) -> tuple[Engine, ForkServer]:
    """Load the engine, while the fork server loads the same model's tokenizer."""
    # A model that is refused costs no download of weights.
    config = load_config(locate(settings.model, SETTINGS_FILES))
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
        leftovers = engine.wipe()
        if leftovers:
            log.error("the wipe left data in %s", ", ".join(leftovers))
        else:
            log.info("wiped the pool, the buffers and the weights, and read back only zeros")


async def _wait_for_first(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


def _log_ready(engine: Engine, settings: Settings, url: str) -> None:
    log.info(
        "%s %s on %s (%s, max_model_len %d, a pool of %d tokens)",
        "prefilling for" if settings.role == "prefill" else "serving",
        settings.name,
        url,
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
