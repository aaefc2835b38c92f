"""The probes that run unasked, in the one process that holds the lease."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from cachewall.dialects.table import DIALECTS
from cachewall.isolation.use import TENANT_USE_S
from cachewall.probes.budget import OutOfBudgetError, daily_tokens
from cachewall.probes.calibrator import WORKS, Calibrator
from cachewall.probes.prober import Prober
from cachewall.state.facts import Outcome, key_of
from cachewall.state.records import day_of
from cachewall.upstreams.routes import Route
from cachewall.upstreams.tasks import Tasks

FIRST_SCHEDULED_S = 300.0  # after a start, which has enough to do

_HOUR_S, _DAY_S = 3600, 86400


class Routine:
    """Each route of each account has tasks of its own, so that no upstream can keep another's probes waiting."""

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._calibrator = Calibrator(prober)
        self._gateway = prober.gateway
        self._facts = prober.facts
        self._started = time.monotonic()
        self._tasks = Tasks()
        self._tidy_at = 0.0

    async def tick(self) -> None:
        gateway = self._gateway
        for replica in gateway.fleet:
            if replica.name in self._facts.quarantines:
                replica.abandon()
        if not gateway.state.holds_lease or gateway.draining():
            await self.aclose()
            return
        in_use = {key.rsplit("\t", 2)[0] for key in self._facts.in_use}
        suspected = {suspicion.route for suspicion in self._facts.suspicions.values() if not suspicion.probed}
        for route in self._prober.routes():
            if route.key in suspected:
                self._tasks.start((route.key, "suspicions"), partial(self._follow_up, route))
            is_used = route.kind.self_hosted or route.key in in_use
            if is_used and daily_tokens(gateway.rules.settings, route.upstream_name):
                self._start_probes(route)
        self._tidy()

    async def aclose(self) -> None:
        await self._tasks.aclose()

    def _start_probes(self, route: Route) -> None:
        self._tasks.start((route.key, "proofs"), partial(self._prove, route))
        for work in WORKS:
            self._tasks.start((route.key, work), partial(self._calibrate, route, work))
        if time.monotonic() - self._started >= FIRST_SCHEDULED_S:
            self._tasks.start((route.key, "scheduled"), partial(self._run_scheduled, route))

    async def _prove(self, route: Route) -> None:
        rules = self._gateway.rules
        while self._gateway.rules is rules and (due := self._prober.due(route)):
            await self._prober.prove(due[0])
            await asyncio.sleep(0)  # A proof that finds no budget never waits.

    async def _calibrate(self, route: Route, work: str) -> None:
        rules = self._gateway.rules
        with suppress(OutOfBudgetError):
            while self._gateway.rules is rules and self._calibrator.is_needed(route, work):
                if not await self._calibrator.step(route, work):
                    return

    async def _run_scheduled(self, route: Route) -> None:
        def is_older(outcome: Outcome | None, seconds: float) -> bool:
            if route.kind.self_hosted and outcome and outcome.result in ("not run", "incomplete"):
                seconds = _HOUR_S
            return outcome is None or time.time() - outcome.at > seconds * (1 if route.kind.self_hosted else 7)

        for replica in self._gateway.isolation.statuses.in_service(route):
            key = key_of(replica.name, route.upstream_model)
            if replica.healthy and is_older(self._facts.canaries.get(key), _HOUR_S):
                await self._prober.cross(route, replica, "routine")
            in_service = replica.healthy and replica.name not in self._facts.quarantines
            if in_service and is_older(self._facts.boundaries.get(key), _DAY_S):
                await self._prober.sweep(route, replica, "routine")

    async def _follow_up(self, route: Route) -> None:
        for tenant, suspicion in list(self._facts.suspicions.items()):
            if suspicion.route != route.key or suspicion.probed:
                continue
            dialect = DIALECTS.get(suspicion.dialect)
            name = dialect.name if dialect and dialect.streams else None
            for replica in self._gateway.isolation.statuses.in_service(route):
                if replica.name == suspicion.replica:
                    await self._prober.cross(route, replica, "suspicion", name)
            self._facts.suspicions.put(tenant, replace(suspicion, probed=True))

    def _tidy(self) -> None:
        """Forget what concerns past days and replicas that are long gone. Quarantines and caps stay."""
        facts, now = self._facts, time.time()
        if now < self._tidy_at:
            return
        self._tidy_at = now + _HOUR_S
        old, names = now - 8 * _DAY_S, {replica.name for replica in self._gateway.fleet}
        for shelf, keys in (
            (facts.probe_tokens, [key for key in facts.probe_tokens if key[:10] < day_of(now)]),
            (facts.in_use, [key for key, at in facts.in_use.items() if at < old]),
            (facts.forms_in_use, [key for key, at in facts.forms_in_use.items() if at < now - TENANT_USE_S]),
            (facts.restarts, [key for key, one in facts.restarts.items() if one.at < old and key not in names]),
            (facts.suspicions, [key for key, one in facts.suspicions.items() if one.at < old]),
            (facts.proofs, [key for key, one in facts.proofs.items() if one.expires < old and one.verdict != "broken"]),
            (facts.capacities, [key for key, one in facts.capacities.items() if one.at < old]),
            (facts.canaries, [key for key, one in facts.canaries.items() if one.at < old]),
            (facts.boundaries, [key for key, one in facts.boundaries.items() if one.at < old and not one.cap_tokens]),
            (facts.deliveries, [key for key in facts.deliveries if key not in facts.incidents.shelf]),
        ):
            for key in keys:
                shelf.delete(key)
