"""`cachewall serve`."""

import signal
import socket
from pathlib import Path

import uvloop

from cachewall.cli.output import UsageError
from cachewall.config.load import Config, load_config
from cachewall.config.values import Address
from cachewall.proxy.service import gateway_server
from cachewall.telemetry.logs import configure_logging
from cachewall_wire.server import ListenError, listen


def run_serve(path: Path, log_level: str) -> None:
    config = load_config(path)
    listener = open_listener(config.settings.listen, f"change `listen` in {path}")
    configure_logging(log_level)
    uvloop.run(_serve(config, listener))


def open_listener(address: Address, remedy: str) -> socket.socket:
    try:
        return listen(*address)
    except ListenError as error:
        raise UsageError(f"{error}; {remedy}") from None


async def _serve(config: Config, listener: socket.socket) -> None:
    async with gateway_server(config, listener) as server:
        server.stop_on(signal.SIGINT, signal.SIGTERM)
        await server.serve([listener])
