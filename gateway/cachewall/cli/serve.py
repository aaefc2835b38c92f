"""`cachewall serve`: opening the ports, and running the gateway in one process or several."""

import asyncio
import resource
import signal
import socket
from contextlib import suppress
from pathlib import Path

import uvloop

from cachewall.calls.size import load_tokenizers
from cachewall.cli.output import usage_errors
from cachewall.config.load import Config, load_config
from cachewall.config.problems import UsageError
from cachewall.config.settings import Settings
from cachewall.config.values import Address, RedisUrl
from cachewall.service.process import Listeners, Service, gateway_service
from cachewall.service.tuning import tune_process
from cachewall.service.workers import Supervisor
from cachewall.telemetry.logs import configure_logging
from cachewall_wire.server import ListenError, listen

_MAX_OPEN_FILES = 65536  # where the system sets no limit
_READY_POLL_EVERY_S = 0.1


def run_serve(path: Path, log_level: str, workers: int) -> int:
    """Serve until a signal stops it, and return the exit status."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    raise_open_file_limit()
    config = load_config(path)
    load_tokenizers(config)
    if workers > 1 and not isinstance(config.settings.state, RedisUrl):
        raise UsageError(
            f"--workers {workers} needs Redis, so that they share limits: set `state: redis://...` in {path}"
        )
    listeners = _open_listeners(config.settings, path, workers)
    configure_logging(log_level)
    if workers == 1:
        uvloop.run(_serve(config, listeners, worker=None))
        return 0

    def worker_main(index: int, config: Config, restarted: bool) -> None:
        with usage_errors():
            uvloop.run(_serve(config, listeners, worker=index, workers=workers, restarted=restarted))

    return Supervisor(config, worker_main, on_stop=listeners.tenants.close).run(workers)


def open_listener(address: Address, remedy: str) -> socket.socket:
    """Listen on an address. If that fails, the error ends with `remedy`."""
    try:
        return listen(*address)
    except ListenError as error:
        raise UsageError(f"{error}; {remedy}") from None


def raise_open_file_limit() -> None:
    """Allow as many open files as the system does. Each stream takes two, and the usual soft limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit = hard_limit
    if hard_limit == resource.RLIM_INFINITY:
        soft_limit = _MAX_OPEN_FILES
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


def _open_listeners(settings: Settings, path: Path, workers: int) -> Listeners:
    tenants = open_listener(settings.listen, f"change `listen` in {path}")
    if not settings.admin:
        return Listeners(tenants)
    admin = open_listener(settings.admin.listen, f"change `admin.listen` in {path}")
    if workers == 1:
        return Listeners(tenants, admin)
    return Listeners(tenants, admin, private=tuple(listen("127.0.0.1", 0) for _ in range(workers)))


async def _serve(
    config: Config, listeners: Listeners, *, worker: int | None, workers: int = 1, restarted: bool = False
) -> None:
    async with gateway_service(config, listeners, worker=worker, workers=workers) as service:
        tune_process()
        service.server.stop_on_signals()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, service.reloader.ask)
        if restarted:
            await _wait_for_state(service)
        await service.server.serve([listeners.tenants])


async def _wait_for_state(service: Service) -> None:
    """Keep a restarted worker from taking requests that it would refuse, while its siblings serve through an outage."""
    while not service.gateway.state.ready and not service.server.should_exit:  # noqa: ASYNC110
        await asyncio.sleep(_READY_POLL_EVERY_S)
