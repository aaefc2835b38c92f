"""`cachewall serve`."""

import asyncio
import signal
import socket
import time
from pathlib import Path

import uvloop

from cachewall.cli.output import UsageError, usage_errors
from cachewall.config.load import Config, load_config
from cachewall.config.values import Address, RedisUrl
from cachewall.service.process import Listeners, gateway_service
from cachewall.service.workers import supervise
from cachewall.telemetry.logs import configure_logging
from cachewall_wire.server import ListenError, listen

_FRESH_S = 1.0


def run_serve(path: Path, log_level: str, workers: int) -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    config = load_config(path)
    settings = config.settings
    if workers > 1 and not isinstance(settings.state, RedisUrl):
        raise UsageError(
            f"--workers {workers} needs Redis, so that they share limits: set `state: redis://...` in {path}"
        )
    listeners = Listeners(open_listener(settings.listen, f"change `listen` in {path}"))
    if settings.admin:
        private = tuple(listen("127.0.0.1", 0) for _ in range(workers if workers > 1 else 0))
        admin = open_listener(settings.admin.listen, f"change `admin.listen` in {path}")
        listeners = listeners._replace(admin=admin, private=private)
    configure_logging(log_level)
    if workers == 1:
        uvloop.run(_serve(config, listeners, None))
        return 0
    loaded_at = time.monotonic()

    def work(index: int) -> int:
        """A restarted worker reads the files anew, or it would honour keys that have been revoked since."""
        with usage_errors():
            uvloop.run(
                _serve(config if time.monotonic() - loaded_at < _FRESH_S else load_config(path), listeners, index)
            )
        return 0

    return supervise(workers, work, listeners.tenants.close)


def open_listener(address: Address, remedy: str) -> socket.socket:
    try:
        return listen(*address)
    except ListenError as error:
        raise UsageError(f"{error}; {remedy}") from None


async def _serve(config: Config, listeners: Listeners, worker: int | None) -> None:
    async with gateway_service(config, listeners, worker=worker) as service:
        service.server.stop_on_signals()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, service.reloader.ask)
        await service.server.serve([listeners.tenants])
