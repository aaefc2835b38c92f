"""Starting and stopping one gateway process."""

import asyncio
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import NamedTuple

from cachewall.config.load import Config
from cachewall.console.app import AdminApp
from cachewall.console.tenants import LevelGauge
from cachewall.probes.prober import Prober
from cachewall.probes.routine import Routine
from cachewall.probes.webhook import deliver_incidents
from cachewall.proxy.app import create_app
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.rules import Rules
from cachewall.service.reload import Adjust, Reloader
from cachewall.state.state import State
from cachewall.telemetry.logs import fields, log
from cachewall.telemetry.telemetry import Telemetry
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.fleet import CHECK_EVERY_S
from cachewall.upstreams.transport import Transport
from cachewall_wire.selfcheck import check_uvicorn
from cachewall_wire.server import Server, url_of

_TICK_S = 1.0
_FIRST_READING_S = 1.0
_LEVELS_S = 15.0


class Listeners(NamedTuple):
    tenants: socket.socket
    admin: socket.socket | None = None
    private: tuple[socket.socket, ...] = ()  # one for each worker, by which they gather each other's metrics


class Service(NamedTuple):
    gateway: Gateway
    server: Server
    reloader: Reloader


@asynccontextmanager
async def gateway_service(
    config: Config, listeners: Listeners, *, worker: int | None = None, adjust: Adjust = lambda config: config
) -> AsyncIterator[Service]:
    """The caller runs the tenants' server. All else outlasts it, so that a drain is recorded and can be watched."""
    await check_uvicorn()
    state = State(config.settings)
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(aclosing(UpstreamClient(Transport())))
        telemetry = Telemetry(scraped=listeners.admin is not None, instance=state.writer, worker=worker)
        stack.push_async_callback(telemetry.aclose)
        gateway = Gateway(Rules(adjust(config)), state, client, telemetry)
        await stack.enter_async_context(state.running())
        server = Server(create_app(gateway), gateway.rules.settings.drain_seconds)
        gateway.draining = lambda: server.should_exit
        reloader = Reloader(config, gateway, server, adjust)
        await _start_background(stack, gateway, reloader)
        _add_gauges(gateway, reloader)
        levels = LevelGauge(gateway)
        telemetry.gauge("isolation", "Each tenant's level on each model, as the console shows it", levels.readings)
        if telemetry.exports_metrics:  # A scrape refreshes them itself.
            await stack.enter_async_context(_repeating(levels.refresh, _LEVELS_S))
        where = {"url": url_of(listeners.tenants)}
        if listeners.admin:
            where["admin_url"] = url_of(listeners.admin)
            own = [listener for i, listener in enumerate(listeners.private) if i == worker]
            siblings = [url_of(listener) for listener in listeners.private if listener not in own]
            admin = Server(AdminApp(gateway, client.transport, siblings, levels).router(), drain_s=1)
            await stack.enter_async_context(admin.serving([listeners.admin, *own]))
        log.info("listening", extra=fields(**where, tenants=len(config.policies)))
        yield Service(gateway, server, reloader)


async def _start_background(stack: AsyncExitStack, gateway: Gateway, reloader: Reloader) -> None:
    async def tell_webhook() -> None:
        if gateway.state.holds_lease:
            await deliver_incidents(gateway.facts, gateway.client.transport, gateway.rules.settings.webhook)

    async def read_engines() -> None:
        engines.start_due(gateway.rules.all_routes)

    await gateway.fleet.discover(gateway.rules.all_routes)
    await stack.enter_async_context(aclosing(gateway.fleet))
    engines = await stack.enter_async_context(aclosing(gateway.isolation.engines))
    routine = await stack.enter_async_context(aclosing(Routine(Prober(gateway))))
    await engines.read_due(gateway.rules.all_routes, _FIRST_READING_S)
    for pause_s, work in (
        (0, reloader.watch),
        (CHECK_EVERY_S, lambda: gateway.fleet.discover(gateway.rules.all_routes)),
        (CHECK_EVERY_S, lambda: gateway.fleet.check_health(gateway.rules.all_routes)),
        (CHECK_EVERY_S, lambda: gateway.key_sets.refresh_stale(gateway.rules.settings.issuers)),
        (_TICK_S, read_engines),
        (_TICK_S, routine.tick),
        (_TICK_S, tell_webhook),
    ):
        await stack.enter_async_context(_repeating(work, pause_s))


@asynccontextmanager
async def _repeating(work: Callable[[], Awaitable[None]], pause_s: float) -> AsyncIterator[None]:
    async def repeat() -> None:
        while True:
            try:
                await work()
            except Exception:
                log.exception("background work failed unexpectedly")
                await asyncio.sleep(1)
            await asyncio.sleep(pause_s)

    task = asyncio.create_task(repeat())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


def _add_gauges(gateway: Gateway, reloader: Reloader) -> None:
    gauge, state, fleet = gateway.telemetry.gauge, gateway.state, gateway.fleet
    gauge("state.up", "Whether the state store answers", lambda: [(int(state.failure is None), {})])
    gauge(
        "config.valid",
        "Whether the files on disk are the ones in force",
        lambda: [(int(not reloader.watcher.problems), {})],
    )
    gauge("ledger.waiting_records", "Requests that the store has yet to take", lambda: [(state.ledger.waiting, {})])
    gauge("hold.bytes", "Held in memory", lambda: [(gateway.dispatcher.holds.total_bytes, {})])
    gauge("incidents", "Of the last day", lambda: _recent_incidents(gateway))
    gauge(
        "replica.quarantined",
        "Whether a replica is in quarantine",
        lambda: [(int(r.name in state.facts.quarantines), {"replica": r.name}) for r in fleet],
    )
    gauge("tenants", "Policies in force", lambda: [(len(gateway.rules.config.policies), {})])
    gauge(
        "ledger.dropped_records", "Request records lost to a long outage", lambda: [(state.ledger.dropped_records, {})]
    )
    gauge("replica.up", "Whether a replica is healthy", lambda: [(int(r.healthy), {"replica": r.name}) for r in fleet])
    gauge(
        "replica.open_requests",
        "Requests at a replica",
        lambda: [(r.open_requests, {"replica": r.name}) for r in fleet],
    )


def _recent_incidents(gateway: Gateway) -> list[tuple[float, dict[str, str]]]:
    kinds = Counter(one.kind for one in gateway.facts.incidents.newest_first() if time.time() - one.last_time < 86400)
    return [(count, {"kind": kind}) for kind, count in kinds.items()]
