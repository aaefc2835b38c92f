"""Running the probes in the background, in the one process that holds the lease."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from cachewall.dialects.table import DIALECTS
from cachewall.isolation.engines import replica_key
from cachewall.probes.budget import OutOfBudgetError, daily_tokens
from cachewall.probes.calibrator import WORKS
from cachewall.probes.prober import Prober
from cachewall.probes.rechecks import follow_up_hits
from cachewall.probes.retention import forget_old_results
from cachewall.state.probe_results import ProbeOutcome
from cachewall.upstreams.routes import Route
from cachewall.upstreams.tasks import BackgroundTasks

FIRST_SCHEDULED_S = 300.0  # until the first canary and boundary probes, since a start has enough to do

_CANARY_EVERY_S = 3600
_BOUNDARY_EVERY_S = 86400
_HOSTED_INTERVAL_FACTOR = 7  # Hosted tokens cost money.
_RETRY_UNFINISHED_S = 3600  # on an engine
_FORGET_EVERY_S = 3600


class ProbeScheduler:
    """Starts the probes that are due, each time that `tick` is called.

    Each route of each account has tasks of its own, so that no upstream can keep another's probes waiting.
    """

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._gateway = prober.gateway
        self._probe_results = prober.gateway.probe_results
        self._started_at = time.monotonic()
        self._tasks = BackgroundTasks()
        self._forget_at = 0.0

    async def tick(self) -> None:
        """Start whichever tasks are not running, or stop them all if this process is not the one to probe."""
        self._abandon_quarantined_replicas()
        if not self._gateway.state.holds_lease or self._gateway.draining():
            await self.aclose()
            return
        used_route_keys = self._gateway.isolation.forms_in_use.used_route_keys()
        suspicions = self._probe_results.suspicions.values()
        suspected_route_keys = {suspicion.route for suspicion in suspicions if not suspicion.probed}
        hit_route_keys = {hit.route for hit in self._probe_results.unexplained_hits.values() if not hit.probed}
        for route in self._prober.routes():
            if route.key in hit_route_keys:
                self._tasks.start((route.key, "unexplained hits"), partial(follow_up_hits, self._prober, route))
            if route.key in suspected_route_keys:
                self._tasks.start((route.key, "suspicions"), partial(self._follow_up_suspicions, route))
            if self._gateway.snapshot.is_only_observed(route):
                continue
            is_worth_probing = route.kind.self_hosted or route.key in used_route_keys
            if is_worth_probing and daily_tokens(self._gateway.snapshot.settings, route.upstream_name) > 0:
                self._start_probes(route)
        self._forget_old_results()

    async def aclose(self) -> None:
        """Cancel the probes that are running."""
        await self._tasks.aclose()

    def _abandon_quarantined_replicas(self) -> None:
        """Interrupt the requests on a quarantined replica that can go elsewhere. Every process does this."""
        for replica in self._gateway.replica_pool:
            if replica.name in self._probe_results.quarantines:
                replica.abandon()

    def _start_probes(self, route: Route) -> None:
        self._tasks.start((route.key, "proofs"), partial(self._run_due_proofs, route))
        for work in WORKS:
            self._tasks.start((route.key, work), partial(self._calibrate, route, work))
        if time.monotonic() - self._started_at >= FIRST_SCHEDULED_S:
            self._tasks.start((route.key, "faults"), partial(self._run_due_fault_probes, route))

    async def _run_due_proofs(self, route: Route) -> None:
        """Run proofs until none is due, or a reload has replaced the route."""
        snapshot = self._gateway.snapshot
        while self._gateway.snapshot is snapshot:
            due_targets = self._prober.due(route)
            if not due_targets:
                return
            await self._prober.proofs.prove(due_targets[0])
            await asyncio.sleep(0)  # A proof that finds no budget never waits, and would starve the event loop.

    async def _calibrate(self, route: Route, work: str) -> None:
        """Take samples until none is needed or due, or a reload has replaced the route."""
        snapshot = self._gateway.snapshot
        calibrator = self._prober.calibrator
        with suppress(OutOfBudgetError):
            while self._gateway.snapshot is snapshot and calibrator.is_needed(route, work):
                was_stored = await calibrator.store_next_sample(route, work)
                if not was_stored:
                    return

    async def _run_due_fault_probes(self, route: Route) -> None:
        results = self._probe_results
        for replica in self._gateway.isolation.statuses.in_service(route):
            key = replica_key(route, replica)
            if replica.healthy and _is_due(route, results.canaries.get(key), _CANARY_EVERY_S):
                await self._prober.faults.probe_canaries(route, replica, "routine")
            is_still_serving = replica.healthy and replica.name not in results.quarantines
            if is_still_serving and _is_due(route, results.boundaries.get(key), _BOUNDARY_EVERY_S):
                await self._prober.faults.probe_boundary(route, replica, "routine")

    async def _follow_up_suspicions(self, route: Route) -> None:
        """Run the canary probe wherever a tenant's reply held a foreign canary, if possible in the same dialect."""
        for tenant, suspicion in list(self._probe_results.suspicions.items()):
            if suspicion.route != route.key or suspicion.probed:
                continue
            dialect_name = None
            if suspicion.dialect in DIALECTS and DIALECTS[suspicion.dialect].streams:
                dialect_name = DIALECTS[suspicion.dialect].name
            for replica in self._gateway.isolation.statuses.in_service(route):
                if replica.name == suspicion.replica:
                    await self._prober.faults.probe_canaries(route, replica, "suspicion", dialect_name)
            self._probe_results.suspicions.put(tenant, replace(suspicion, probed=True))

    def _forget_old_results(self) -> None:
        now = time.time()
        if now < self._forget_at:
            return
        self._forget_at = now + _FORGET_EVERY_S
        replica_names = {replica.name for replica in self._gateway.replica_pool}
        forget_old_results(self._probe_results, replica_names, now)


def _is_due(route: Route, last_outcome: ProbeOutcome | None, interval_s: float) -> bool:
    """Return whether a canary or boundary probe should run again. `interval_s` is the usual one for an engine."""
    if last_outcome is None:
        return True
    if not route.kind.self_hosted:
        interval_s *= _HOSTED_INTERVAL_FACTOR
    elif last_outcome.result in ("not run", "incomplete"):
        interval_s = _RETRY_UNFINISHED_S
    return time.time() - last_outcome.at > interval_s
