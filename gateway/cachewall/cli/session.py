"""What the commands need of a gateway that serves nobody: its store, its managed tenants, and its view of routes."""

import getpass
import os
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from pathlib import Path

from cachewall.cli.moved_backend import with_moved_backend
from cachewall.config.load import Config
from cachewall.config.settings import Settings
from cachewall.isolation.route_statuses import split_proof_key
from cachewall.probes.prober import Prober
from cachewall.proxy.gateway import Gateway
from cachewall.state.sqlite_file import FILE_NAME
from cachewall.state.state import State
from cachewall.telemetry.telemetry import Telemetry
from cachewall.tenants.managed.merging import TenantMerger
from cachewall.tenants.snapshot import ConfigSnapshot
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.llhttp_transport import LlhttpTransport

_READING_WAIT_S = 3


@asynccontextmanager
async def idle_gateway(config: Config, *, with_state: bool = True) -> AsyncIterator[Gateway]:
    """Build a gateway with no listener and no background work.

    With `with_state`, the store is read first and written at the end. Otherwise it is left alone.
    """
    config = with_moved_backend(config)
    state = State(config.settings)
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(aclosing(UpstreamClient(LlhttpTransport())))
        telemetry = Telemetry(scraped=False, instance=state.writer, exports=False)
        gateway = Gateway(ConfigSnapshot(config), state, client, telemetry)
        if with_state:
            await stack.enter_async_context(state.visiting())
            await load_managed_tenants(gateway)
        else:
            stack.push_async_callback(state.store.aclose)
        stack.push_async_callback(gateway.isolation.engines.aclose)
        yield gateway


async def load_managed_tenants(gateway: Gateway) -> None:
    """Add the managed tenants to an idle gateway's snapshot. Raises `StoreError`."""
    tenants = gateway.state.tenants
    await gateway.state.store.connect()
    await tenants.sync()
    gateway.snapshot = ConfigSnapshot(TenantMerger().merge(gateway.snapshot.config, tenants.current))


async def read_proven_engines(gateway: Gateway) -> None:
    """Read the engines that have a stored proof, since that stands only if the engine is still the same."""
    route_keys = {split_proof_key(key).route_key for key in gateway.probe_results.proofs}
    routes = [route for route in Prober(gateway).routes() if route.key in route_keys]
    await gateway.replica_pool.discover(routes)
    await gateway.isolation.engines.read_due(routes, _READING_WAIT_S)


def has_store(settings: Settings) -> bool:
    """Return whether there may be a store. A command that only reads leaves a folder that has none without one."""
    return not isinstance(settings.state, Path) or (settings.state / FILE_NAME).is_file()


def operator_name() -> str:
    """Name whoever runs the command, for the log of changes and for receipts."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = f"user {os.getuid()}"
    return f"{user} (command on {socket.gethostname()})"
