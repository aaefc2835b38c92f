"""Starting and stopping one gateway process."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

from cachewall.admin.tenants import LevelGauge
from cachewall.config.load import Config
from cachewall.probes.prober import Prober
from cachewall.probes.scheduler import ProbeScheduler
from cachewall.probes.webhook import deliver_budget_events, deliver_incidents
from cachewall.proxy.app import create_app
from cachewall.proxy.files.following import BatchFollower
from cachewall.proxy.gateway import Gateway
from cachewall.service.certificate import Certificate
from cachewall.service.gauges import add_gauges
from cachewall.service.reload import AdjustConfig, Reloader
from cachewall.service.snapshots import SnapshotBuilder
from cachewall.state.state import State, durability_warnings
from cachewall.state.store import StoreError
from cachewall.telemetry.logs import fields, log, log_writer
from cachewall.telemetry.telemetry import Telemetry
from cachewall.telemetry.watchdog import Job
from cachewall.tenants.snapshot import ConfigSnapshot
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.llhttp_transport import LlhttpTransport
from cachewall.upstreams.queues import WorkerShare
from cachewall.upstreams.replicas import CHECK_EVERY_S
from cachewall_wire.own_troubles import log_own_trouble, own_trouble
from cachewall_wire.selfcheck import check_uvicorn
from cachewall_wire.server import Server, url_of

_TICK_S = 1.0
_FIRST_READING_WAIT_S = 1.0
_LEVELS_EVERY_S = 15.0
_BATCHES_EVERY_S = 3.0
_TRAFFIC_EVERY_S = 3.0
_TRIM_EVERY_S = 60.0
_PAUSE_AFTER_FAILURE_S = 1.0
_ADMIN_DRAIN_S = 1
_LOOP_CHECK_EVERY_S = 0.25

# A job is overdue when it has made no progress for this long.
_LOOP_OVERDUE_S = 2.0
_LOG_OVERDUE_S = 5.0
_LOCAL_JOB_OVERDUE_S = 10.0
_NETWORK_JOB_OVERDUE_S = 120.0  # more than the timeouts of all its calls together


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
        await _start_background_work(stack, prober, reloader, follower)
        if state.tenants.records:
            with suppress(StoreError):
                for warning in await durability_warnings(state.store):
                    log.warning(warning)

        levels = LevelGauge(gateway)
        add_gauges(gateway, levels)
        if telemetry.exports_metrics:  # A scrape refreshes the levels itself.
            job = gateway.watchdog.watch(Job("isolation levels", _LEVELS_EVERY_S + _NETWORK_JOB_OVERDUE_S))
            await stack.enter_async_context(_repeating(levels.refresh, _LEVELS_EVERY_S, job.note_progress))

        is_tls = certificate.context is not None
        urls = {"url": url_of(listeners.tenants, is_tls=is_tls)}
        if listeners.admin:
            from cachewall.admin.app import AdminApp  # only now, since its templates take memory

            urls["admin_url"] = url_of(listeners.admin, is_tls=is_tls)
            own_private = [listener for index, listener in enumerate(listeners.private) if index == worker]
            sibling_urls = [url_of(listener) for listener in listeners.private if listener not in own_private]
            admin_app = await stack.enter_async_context(aclosing(AdminApp(prober, sibling_urls, levels)))
            admin_server = Server(admin_app.router(), _ADMIN_DRAIN_S, certificate.context)
            await stack.enter_async_context(admin_server.serving([listeners.admin]))
            if own_private:  # It is on loopback, and has no TLS.
                await stack.enter_async_context(Server(admin_app.router(), _ADMIN_DRAIN_S).serving(own_private))
        await _start_watchdog(stack, gateway)
        log.info("listening", extra=fields(**urls, tenants=len(gateway.snapshot.config.policies)))
        yield Service(gateway, server, reloader)


async def _start_background_work(
    stack: AsyncExitStack, prober: Prober, reloader: Reloader, follower: BatchFollower
) -> None:
    """Find and read the replicas once, and then start the loops that run until `stack` closes."""
    gateway = prober.gateway
    replica_pool = gateway.replica_pool
    engines = gateway.isolation.engines

    # Each of these reads the snapshot anew, since a reload replaces it.
    async def discover_replicas() -> None:
        await replica_pool.discover(gateway.snapshot.all_routes)

    async def check_health() -> None:
        await replica_pool.check_health(gateway.snapshot.all_routes)

    async def refresh_signing_keys() -> None:
        await gateway.key_sets.refresh_stale(gateway.snapshot.settings.issuers)

    async def renew_credentials() -> None:
        await gateway.upstream_client.cloud_credentials.keep_fresh(gateway.snapshot.settings.upstreams.values())

    async def read_engines() -> None:
        engines.start_due(gateway.snapshot.all_routes)

    async def post_incidents() -> None:
        if gateway.state.holds_lease:
            await deliver_incidents(
                gateway.probe_results, gateway.upstream_client.transport, gateway.snapshot.settings.webhook
            )

    async def post_budget_events() -> None:
        if gateway.state.holds_lease:
            with suppress(StoreError):
                await deliver_budget_events(
                    gateway.state.store, gateway.upstream_client.transport, gateway.snapshot.settings.webhook
                )

    async def follow_batches() -> None:
        if gateway.state.holds_lease:
            with suppress(StoreError):
                await follower.follow_due()

    async def judge_hits(*, is_last: bool = False) -> None:
        with suppress(StoreError):  # The state's own sync reports an outage.
            await gateway.hits.work(is_last=is_last)

    async def share_traffic() -> None:
        with suppress(StoreError):
            await gateway.traffic_log.flush()

    async def trim_history() -> None:
        if gateway.state.holds_lease:
            with suppress(StoreError):
                await gateway.state.prefix_history.trim()
                await gateway.state.exposure.forget_old(gateway.snapshot.config.policies)
                await gateway.state.proof_log.forget_old()
                await gateway.traffic_log.forget_old()

    stack.push_async_callback(judge_hits, is_last=True)
    stack.push_async_callback(share_traffic)
    await discover_replicas()
    await stack.enter_async_context(aclosing(replica_pool))
    await stack.enter_async_context(aclosing(engines))
    scheduler = await stack.enter_async_context(aclosing(ProbeScheduler(prober)))
    await engines.read_due(gateway.snapshot.all_routes, _FIRST_READING_WAIT_S)

    gateway.watchdog.watch(reloader.job)
    await stack.enter_async_context(_repeating(reloader.watch, pause_s=0))  # It does its own waiting and reporting.
    for name, work, pause_s, overdue_s in (
        ("replica discovery", discover_replicas, CHECK_EVERY_S, _NETWORK_JOB_OVERDUE_S),
        ("health checks", check_health, CHECK_EVERY_S, _LOCAL_JOB_OVERDUE_S),
        ("signing keys", refresh_signing_keys, CHECK_EVERY_S, _NETWORK_JOB_OVERDUE_S),
        ("cloud credentials", renew_credentials, CHECK_EVERY_S, _NETWORK_JOB_OVERDUE_S),
        ("engine readings", read_engines, _TICK_S, _LOCAL_JOB_OVERDUE_S),
        ("probes", scheduler.tick, _TICK_S, _LOCAL_JOB_OVERDUE_S),
        ("unexplained hits", judge_hits, _TICK_S, _NETWORK_JOB_OVERDUE_S),
        ("history of prefixes", trim_history, _TRIM_EVERY_S, _TRIM_EVERY_S + _NETWORK_JOB_OVERDUE_S),
        ("traffic figures", share_traffic, _TRAFFIC_EVERY_S, _NETWORK_JOB_OVERDUE_S),
        ("batches", follow_batches, _BATCHES_EVERY_S, _NETWORK_JOB_OVERDUE_S),
        ("webhook", post_incidents, _TICK_S, _NETWORK_JOB_OVERDUE_S),
        ("budget events", post_budget_events, _TICK_S, _NETWORK_JOB_OVERDUE_S),
    ):
        job = gateway.watchdog.watch(Job(name, overdue_s))
        await stack.enter_async_context(_repeating(work, pause_s, job.note_progress))


async def _start_watchdog(stack: AsyncExitStack, gateway: Gateway) -> None:
    """Add the state's jobs, the log and the event loop itself to the watchdog, and run it until `stack` closes."""
    watchdog = gateway.watchdog
    for job in gateway.state.jobs:
        watchdog.watch(job)

    log_job = watchdog.watch(Job("log", _LOG_OVERDUE_S), is_idle=lambda: log_writer.is_idle)
    log_writer.on_progress = log_job.note_progress

    loop_job = watchdog.watch(Job("event loop", _LOOP_OVERDUE_S))
    await stack.enter_async_context(_repeating(partial(asyncio.sleep, 0), _LOOP_CHECK_EVERY_S, loop_job.note_progress))
    stack.enter_context(watchdog.running())


@asynccontextmanager
async def _repeating(
    work: Callable[[], Awaitable[None]], pause_s: float, on_success: Callable[[], None] = lambda: None
) -> AsyncIterator[None]:
    """Run `work` again and again while the block runs. A failure is logged, and does not end the loop."""

    async def repeat() -> None:
        while True:
            try:
                await work()
            except Exception as error:
                trouble = own_trouble(error)
                if trouble is None:
                    log.exception("background work failed unexpectedly")
                else:
                    log_own_trouble(trouble, "background work is put off")
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)
            else:
                on_success()
            await asyncio.sleep(pause_s)

    task = asyncio.create_task(repeat())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
