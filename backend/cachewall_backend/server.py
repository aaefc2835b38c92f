"""The process: HTTP on the main thread's event loop; loading, then the engine, on a second thread."""

import asyncio
import logging
import os
import socket
import sys
import threading

from cachewall_backend.api.app import BackendApp
from cachewall_backend.engine.loading import load_engine
from cachewall_backend.errors import StartupError
from cachewall_backend.settings import Settings
from cachewall_wire.server import Server, url_of

log = logging.getLogger(__name__)

_STEP_WAIT_S = 30


async def serve(settings: Settings, listener: socket.socket, *, watch_stdin: bool) -> int:
    """Serve until a signal or a failure, and return the exit status."""
    app = BackendApp(settings)
    server = Server(app, settings.drain_seconds)
    server.stop_on_signals()
    if watch_stdin:
        asyncio.get_running_loop().add_reader(sys.stdin.fileno(), _stop_at_eof, server)
    status = 0

    def load_and_run() -> None:
        nonlocal status
        try:
            app.engine = engine = load_engine(settings)
            log.info(
                "serving %s on %s (%s, max_model_len %d, a pool of %d tokens)",
                settings.name,
                url_of(listener),
                f"{engine.model.device} with {engine.model.kernels}",
                engine.capacity.max_model_len,
                engine.capacity.kv_tokens,
            )
            engine.run()
        except StartupError as error:
            log.error("error: %s", error)
            status = 2
        except Exception:
            log.exception("the engine stopped")
            status = 1
        server.should_exit = True

    worker = threading.Thread(target=load_and_run, name="engine", daemon=True)
    worker.start()
    await server.serve([listener])
    if app.engine is not None:
        app.engine.stop()
        await asyncio.to_thread(worker.join, _STEP_WAIT_S)
    elif worker.is_alive():
        os._exit(status)  # A download cannot be interrupted, and Python would wait for its threads.
    return status


def _stop_at_eof(server: Server) -> None:
    if not os.read(sys.stdin.fileno(), 4096):
        asyncio.get_running_loop().remove_reader(sys.stdin.fileno())
        server.should_exit = server.force_exit = True
