"""Starting and stopping a gateway process."""

import socket
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from cachewall.config.load import Config
from cachewall.proxy.app import create_app
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.posture import unenforced
from cachewall.telemetry.logs import fields, log
from cachewall.upstreams.transport import Transport
from cachewall_wire.server import Server, url_of


@asynccontextmanager
async def gateway_server(config: Config, listener: socket.socket) -> AsyncIterator[Server]:
    for warning in (*config.warnings, *unenforced(config)):
        log.warning(warning)
    transport = Transport()
    async with aclosing(transport):
        log.info("listening", extra=fields(url=url_of(listener), tenants=len(config.policies)))
        yield Server(create_app(Gateway(config, transport)), config.settings.drain_seconds)
