"""Starting and stopping one gateway process."""

import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from typing import NamedTuple

from cachewall.admin.tenants import LevelGauge
from cachewall.config.load import Config
from cachewall.probes.prober import Prober
from cachewall.proxy.app import create_app
from cachewall.proxy.files.following import BatchFollower
from cachewall.proxy.gateway import Gateway
from cachewall.service.background import start_background_work, start_refreshing_levels, start_watchdog
from cachewall.service.certificate import Certificate
from cachewall.service.gauges import add_gauges
from cachewall.service.reload import AdjustConfig, Reloader
from cachewall.service.snapshots import SnapshotBuilder
from cachewall.state.state import State, durability_warnings
from cachewall.state.store import StoreError
from cachewall.telemetry.logs import fields, log
from cachewall.telemetry.telemetry import Telemetry
from cachewall.tenants.snapshot import ConfigSnapshot
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.llhttp_transport import LlhttpTransport
from cachewall.upstreams.queues import WorkerShare
from cachewall_wire.selfcheck import check_uvicorn
from cachewall_wire.server import Server, url_of

_ADMIN_DRAIN_S = 1


class Listeners(NamedTuple):
    """The sockets that a gateway listens on. They are opened before the workers fork."""

    tenants: socket.socket
    admin: socket.socket | None = None
    private: tuple[socket.socket, ...] = ()  # one for each worker, by which they gather each other's metrics


class Service(NamedTuple):
    """A gateway that is ready to serve."""

    gateway: Gateway
    server: Server  # for the tenants' port
    reloader: Reloader


@asynccontextmanager
async def gateway_service(
    config: Config,
    listeners: Listeners,
    *,
    worker: int | None = None,
    workers: int = 1,
    adjust: AdjustConfig = lambda config: config,
) -> AsyncIterator[Service]:
    """Start a gateway's background work and its admin port, and stop them when the block ends.

    The caller runs the tenants' server inside the block. All else outlasts it, so that a drain is recorded and can be
    watched. `adjust` is applied to this configuration and to each that is reloaded.
    """
    await check_uvicorn()
    state = State(config.settings)
    async with AsyncExitStack() as stack:
        share = WorkerShare(worker or 0, workers)
        client = await stack.enter_async_context(aclosing(UpstreamClient(LlhttpTransport(), share)))
        telemetry = Telemetry(scraped=listeners.admin is not None, instance=state.writer, worker=worker)
        stack.push_async_callback(telemetry.aclose)
        gateway = Gateway(ConfigSnapshot(adjust(config)), state, client, telemetry)
        snapshots = SnapshotBuilder(gateway)
        state.after_tenant_sync = snapshots.refresh
        await stack.enter_async_context(state.running())

        certificate = Certificate(config.settings.tls)
        follower = await stack.enter_async_context(aclosing(BatchFollower(gateway)))
        server = Server(create_app(gateway, follower), gateway.snapshot.settings.drain_seconds, certificate.context)
        gateway.draining = lambda: server.should_exit
        reloader = Reloader(config, gateway, server, certificate, snapshots, adjust)
        stack.callback(reloader.watcher.close)
        prober = Prober(gateway)
        await start_background_work(stack, prober, reloader, follower)
        if state.tenants.records:
            with suppress(StoreError):
                for warning in await durability_warnings(state.store):
                    log.warning(warning)

        levels = LevelGauge(gateway)
        add_gauges(gateway, levels)
        if telemetry.exports_metrics:  # A scrape refreshes the levels itself.
            await start_refreshing_levels(stack, gateway, levels)

        await _start_admin_port(stack, listeners, worker, prober, levels, certificate)
        await start_watchdog(stack, gateway)
        _log_listening(gateway, listeners, is_tls=certificate.context is not None)
        yield Service(gateway, server, reloader)


async def _start_admin_port(
    stack: AsyncExitStack,
    listeners: Listeners,
    worker: int | None,
    prober: Prober,
    levels: LevelGauge,
    certificate: Certificate,
) -> None:
    """Serve the admin port, if there is one, and this worker's private port, until `stack` closes."""
    if listeners.admin is None:
        return
    from cachewall.admin.app import AdminApp  # only now, since its templates take memory

    own_private = [listener for index, listener in enumerate(listeners.private) if index == worker]
    sibling_urls = [url_of(listener) for listener in listeners.private if listener not in own_private]
    admin_app = await stack.enter_async_context(aclosing(AdminApp(prober, sibling_urls, levels)))
    admin_server = Server(admin_app.router(), _ADMIN_DRAIN_S, certificate.context)
    await stack.enter_async_context(admin_server.serving([listeners.admin]))
    if own_private:  # It is on loopback, and has no TLS.
        await stack.enter_async_context(Server(admin_app.router(), _ADMIN_DRAIN_S).serving(own_private))


def _log_listening(gateway: Gateway, listeners: Listeners, *, is_tls: bool) -> None:
    urls = {"url": url_of(listeners.tenants, is_tls=is_tls)}
    if listeners.admin:
        urls["admin_url"] = url_of(listeners.admin, is_tls=is_tls)
    log.info("listening", extra=fields(**urls, tenants=len(gateway.snapshot.config.policies)))
