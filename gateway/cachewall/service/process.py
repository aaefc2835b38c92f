"""Starting and stopping one gateway process."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import NamedTuple

from cachewall.admin.app import AdminApp
from cachewall.admin.tenants import LevelGauge
from cachewall.config.load import Config
from cachewall.probes.prober import Prober
from cachewall.probes.scheduler import ProbeScheduler
from cachewall.probes.webhook import deliver_incidents
from cachewall.proxy.app import create_app
from cachewall.proxy.gateway import Gateway
from cachewall.service.gauges import add_gauges
from cachewall.service.reload import AdjustConfig, Reloader
from cachewall.state.state import State
from cachewall.telemetry.logs import fields, log
from cachewall.telemetry.telemetry import Telemetry
from cachewall.tenants.snapshot import ConfigSnapshot
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.llhttp_transport import LlhttpTransport
from cachewall.upstreams.queues import WorkerShare
from cachewall.upstreams.replicas import CHECK_EVERY_S
from cachewall_wire.selfcheck import check_uvicorn
from cachewall_wire.server import Server, url_of

_TICK_S = 1.0
_FIRST_READING_WAIT_S = 1.0
_LEVELS_EVERY_S = 15.0
_PAUSE_AFTER_FAILURE_S = 1.0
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
        await stack.enter_async_context(state.running())

        server = Server(create_app(gateway), gateway.snapshot.settings.drain_seconds)
        gateway.draining = lambda: server.should_exit
        reloader = Reloader(config, gateway, server, adjust)
        await _start_background_work(stack, gateway, reloader)

        levels = LevelGauge(gateway)
        add_gauges(gateway, reloader, levels)
        if telemetry.exports_metrics:  # A scrape refreshes the levels itself.
            await stack.enter_async_context(_repeating(levels.refresh, _LEVELS_EVERY_S))

        urls = {"url": url_of(listeners.tenants)}
        if listeners.admin:
            urls["admin_url"] = url_of(listeners.admin)
            own_private = [listener for index, listener in enumerate(listeners.private) if index == worker]
            sibling_urls = [url_of(listener) for listener in listeners.private if listener not in own_private]
            admin_app = AdminApp(gateway, client.transport, sibling_urls, levels)
            admin_server = Server(admin_app.router(), drain_s=_ADMIN_DRAIN_S)
            await stack.enter_async_context(admin_server.serving([listeners.admin, *own_private]))
        log.info("listening", extra=fields(**urls, tenants=len(config.policies)))
        yield Service(gateway, server, reloader)


async def _start_background_work(stack: AsyncExitStack, gateway: Gateway, reloader: Reloader) -> None:
    """Find and read the replicas once, and then start the loops that run until `stack` closes."""
    replica_pool = gateway.replica_pool
    engines = gateway.isolation.engines

    # Each of these reads the snapshot anew, since a reload replaces it.
    async def discover_replicas() -> None:
        await replica_pool.discover(gateway.snapshot.all_routes)

    async def check_health() -> None:
        await replica_pool.check_health(gateway.snapshot.all_routes)

    async def refresh_signing_keys() -> None:
        await gateway.key_sets.refresh_stale(gateway.snapshot.settings.issuers)

    async def read_engines() -> None:
        engines.start_due(gateway.snapshot.all_routes)

    async def post_incidents() -> None:
        if gateway.state.holds_lease:
            await deliver_incidents(
                gateway.probe_results, gateway.upstream_client.transport, gateway.snapshot.settings.webhook
            )

    await discover_replicas()
    await stack.enter_async_context(aclosing(replica_pool))
    await stack.enter_async_context(aclosing(engines))
    scheduler = await stack.enter_async_context(aclosing(ProbeScheduler(Prober(gateway))))
    await engines.read_due(gateway.snapshot.all_routes, _FIRST_READING_WAIT_S)

    await stack.enter_async_context(_repeating(reloader.watch, pause_s=0))  # It does its own waiting.
    for work in (discover_replicas, check_health, refresh_signing_keys):
        await stack.enter_async_context(_repeating(work, CHECK_EVERY_S))
    for work in (read_engines, scheduler.tick, post_incidents):
        await stack.enter_async_context(_repeating(work, _TICK_S))


@asynccontextmanager
async def _repeating(work: Callable[[], Awaitable[None]], pause_s: float) -> AsyncIterator[None]:
    """Run `work` again and again while the block runs. A failure is logged, and does not end the loop."""

    async def repeat() -> None:
        while True:
            try:
                await work()
            except Exception:
                log.exception("background work failed unexpectedly")
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)
            await asyncio.sleep(pause_s)

    task = asyncio.create_task(repeat())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
