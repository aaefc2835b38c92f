"""`cachewall serve`."""

import asyncio
import gc
import resource
import signal
import socket
from contextlib import suppress
from pathlib import Path

import uvloop

from cachewall.cli.output import UsageError, usage_errors
from cachewall.config.load import Config, load_config
from cachewall.config.values import Address, RedisUrl
from cachewall.proxy.measure import load_tokenizers
from cachewall.service.process import Listeners, gateway_service
from cachewall.service.workers import supervise
from cachewall.telemetry.logs import configure_logging
from cachewall_wire.server import ListenError, listen


def run_serve(path: Path, log_level: str, workers: int) -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    _allow_many_connections()
    config = load_config(path)
    settings = config.settings
    load_tokenizers(config)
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

    def work(index: int, config: Config, restarted: bool) -> None:
        with usage_errors():
            uvloop.run(_serve(config, listeners, index, restarted=restarted))

    return supervise(workers, config, work, listeners.tenants.close)


def _allow_many_connections() -> None:
    """Each stream takes two descriptors, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (65536 if hard == resource.RLIM_INFINITY else hard, hard))


def _quieten_collector() -> None:
    """A collection stalls every stream, so young ones stay small and full ones rare. Requests leave few cycles."""
    gc.freeze()
    gc.set_threshold(700, 3, 150)


def open_listener(address: Address, remedy: str) -> socket.socket:
    try:
        return listen(*address)
    except ListenError as error:
        raise UsageError(f"{error}; {remedy}") from None


async def _serve(config: Config, listeners: Listeners, worker: int | None, *, restarted: bool = False) -> None:
    async with gateway_service(config, listeners, worker=worker) as service:
        _quieten_collector()
        service.server.stop_on_signals()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, service.reloader.ask)
        while restarted and not (service.gateway.state.ready or service.server.should_exit):  # noqa: ASYNC110
            await asyncio.sleep(0.1)  # Its siblings may be serving through an outage.
        await service.server.serve([listeners.tenants])
