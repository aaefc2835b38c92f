"""The loops that a gateway process runs beside its requests, and the watchdog over them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from functools import partial

from cachewall.admin.tenants import LevelGauge
from cachewall.probes.prober import Prober
from cachewall.probes.scheduler import ProbeScheduler
from cachewall.probes.webhook import deliver_budget_events, deliver_incidents
from cachewall.proxy.files.following import BatchFollower
from cachewall.proxy.gateway import Gateway
from cachewall.service.reload import Reloader
from cachewall.state.store import StoreError
from cachewall.telemetry.logs import log, log_writer
from cachewall.telemetry.watchdog import Job
from cachewall.tenants.authenticator import find_default_policy
from cachewall.upstreams.replicas import CHECK_EVERY_S
from cachewall_wire.own_troubles import log_own_trouble, own_trouble

_TICK_S = 1.0
_FIRST_READING_WAIT_S = 1.0
_LEVELS_EVERY_S = 15.0
_BATCHES_EVERY_S = 3.0
_TRAFFIC_EVERY_S = 3.0
_TRIM_EVERY_S = 60.0
_PAUSE_AFTER_FAILURE_S = 1.0
_LOOP_CHECK_EVERY_S = 0.25

# A job is overdue when it has made no progress for this long.
_LOOP_OVERDUE_S = 2.0
_LOG_OVERDUE_S = 5.0
_LOCAL_JOB_OVERDUE_S = 10.0
_NETWORK_JOB_OVERDUE_S = 120.0  # more than the timeouts of all its calls together


async def start_background_work(
    stack: AsyncExitStack, prober: Prober, reloader: Reloader, follower: BatchFollower
) -> None:
    """Find and read the replicas once, and then start the loops that run until `stack` closes."""
    gateway = prober.gateway
    replica_pool = gateway.replica_pool
    engines = gateway.isolation.engines
    periodic = _PeriodicWork(gateway, follower)

    stack.push_async_callback(periodic.judge_hits, is_last=True)
    stack.push_async_callback(periodic.share_traffic)
    await periodic.discover_replicas()
    await stack.enter_async_context(aclosing(replica_pool))
    await stack.enter_async_context(aclosing(engines))
    scheduler = await stack.enter_async_context(aclosing(ProbeScheduler(prober)))
    await engines.read_due(gateway.snapshot.all_routes, _FIRST_READING_WAIT_S)

    gateway.watchdog.watch(reloader.job)
    await stack.enter_async_context(_repeating(reloader.watch, pause_s=0))  # It does its own waiting and reporting.
    for name, work, pause_s, overdue_s in (
        ("replica discovery", periodic.discover_replicas, CHECK_EVERY_S, _NETWORK_JOB_OVERDUE_S),
        ("health checks", periodic.check_health, CHECK_EVERY_S, _LOCAL_JOB_OVERDUE_S),
        ("signing keys", periodic.refresh_signing_keys, CHECK_EVERY_S, _NETWORK_JOB_OVERDUE_S),
        ("cloud credentials", periodic.renew_credentials, CHECK_EVERY_S, _NETWORK_JOB_OVERDUE_S),
        ("engine readings", periodic.read_engines, _TICK_S, _LOCAL_JOB_OVERDUE_S),
        ("probes", scheduler.tick, _TICK_S, _LOCAL_JOB_OVERDUE_S),
        ("unexplained hits", periodic.judge_hits, _TICK_S, _NETWORK_JOB_OVERDUE_S),
        ("history of prefixes", periodic.trim_history, _TRIM_EVERY_S, _TRIM_EVERY_S + _NETWORK_JOB_OVERDUE_S),
        ("traffic figures", periodic.share_traffic, _TRAFFIC_EVERY_S, _NETWORK_JOB_OVERDUE_S),
        ("batches", periodic.follow_batches, _BATCHES_EVERY_S, _NETWORK_JOB_OVERDUE_S),
        ("webhook", periodic.post_incidents, _TICK_S, _NETWORK_JOB_OVERDUE_S),
        ("budget events", periodic.post_budget_events, _TICK_S, _NETWORK_JOB_OVERDUE_S),
    ):
        job = gateway.watchdog.watch(Job(name, overdue_s))
        await stack.enter_async_context(_repeating(work, pause_s, job.note_progress))


async def start_refreshing_levels(stack: AsyncExitStack, gateway: Gateway, levels: LevelGauge) -> None:
    """Keep the tenants' levels fresh for the metrics that are exported, until `stack` closes."""
    job = gateway.watchdog.watch(Job("isolation levels", _LEVELS_EVERY_S + _NETWORK_JOB_OVERDUE_S))
    await stack.enter_async_context(_repeating(levels.refresh, _LEVELS_EVERY_S, job.note_progress))


async def start_watchdog(stack: AsyncExitStack, gateway: Gateway) -> None:
    """Add the state's jobs, the log and the event loop itself to the watchdog, and run it until `stack` closes."""
    watchdog = gateway.watchdog
    for job in gateway.state.jobs:
        watchdog.watch(job)

    log_job = watchdog.watch(Job("log", _LOG_OVERDUE_S), is_idle=lambda: log_writer.is_idle)
    log_writer.on_progress = log_job.note_progress

    loop_job = watchdog.watch(Job("event loop", _LOOP_OVERDUE_S))
    await stack.enter_async_context(_repeating(partial(asyncio.sleep, 0), _LOOP_CHECK_EVERY_S, loop_job.note_progress))
    stack.enter_context(watchdog.running())


class _PeriodicWork:
    """One pass of each background job. Each reads the snapshot anew, since a reload replaces it.

    What only one process should do is left to the holder of the lease. An outage of the store is passed over, since the
    state's own sync reports it.
    """

    def __init__(self, gateway: Gateway, follower: BatchFollower) -> None:
        self._gateway = gateway
        self._state = gateway.state
        self._transport = gateway.upstream_client.transport
        self._follower = follower

    async def discover_replicas(self) -> None:
        await self._gateway.replica_pool.discover(self._gateway.snapshot.all_routes)

    async def check_health(self) -> None:
        await self._gateway.replica_pool.check_health(self._gateway.snapshot.all_routes)

    async def refresh_signing_keys(self) -> None:
        await self._gateway.key_sets.refresh_stale(self._gateway.snapshot.settings.issuers)

    async def renew_credentials(self) -> None:
        upstreams = self._gateway.snapshot.settings.upstreams
        await self._gateway.upstream_client.cloud_credentials.keep_fresh(upstreams.values())

    async def read_engines(self) -> None:
        self._gateway.isolation.engines.start_due(self._gateway.snapshot.all_routes)

    async def post_incidents(self) -> None:
        if self._state.holds_lease:
            webhook = self._gateway.snapshot.settings.webhook
            await deliver_incidents(self._gateway.probe_results, self._transport, webhook)

    async def post_budget_events(self) -> None:
        if self._state.holds_lease:
            with suppress(StoreError):
                await deliver_budget_events(self._state.store, self._transport, self._gateway.snapshot.settings.webhook)

    async def follow_batches(self) -> None:
        if self._state.holds_lease:
            with suppress(StoreError):
                await self._follower.follow_due()

    async def judge_hits(self, *, is_last: bool = False) -> None:
        with suppress(StoreError):
            await self._gateway.hits.work(is_last=is_last)

    async def share_traffic(self) -> None:
        with suppress(StoreError):
            await self._gateway.traffic_log.flush()

    async def trim_history(self) -> None:
        if self._state.holds_lease:
            with suppress(StoreError):
                await self._state.prefix_history.trim()
                await self._state.exposure.forget_old(self._is_tenant)
                await self._state.proof_log.forget_old()
                await self._gateway.traffic_log.forget_old()

    def _is_tenant(self, name: str) -> bool:
        config = self._gateway.snapshot.config
        return name in config.policies or find_default_policy(config, name) is not None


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
