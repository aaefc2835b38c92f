"""The probes that run unasked, in the one process that holds the lease."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from cachewall.dialects.table import DIALECTS
from cachewall.probes import calibration
from cachewall.probes.budget import OutOfBudgetError
from cachewall.probes.prober import Prober, Subject
from cachewall.state.facts import Outcome, key_of
from cachewall.state.records import day_of
from cachewall.telemetry.logs import log
from cachewall.upstreams.routes import Route

FIRST_SCHEDULED_S = 300.0  # after a start, which has enough to do

_HOUR_S, _DAY_S = 3600, 86400
_RENEW_AT = 0.8  # of a proof's lifetime
_QUICK_S = 1.0  # A slower calibration probe waits for the trickle.
_TRICKLE_S, _DUTY = 60, 50


class Routine:
    """Upstreams are probed side by side, and each one probe at a time."""

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._facts = prober.facts
        self._started = time.monotonic()
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._not_before: dict[str, float] = {}

    async def tick(self) -> None:
        gateway = self._prober.gateway
        for replica in gateway.fleet:
            if replica.name in self._facts.quarantines:
                replica.abandon()
        if not gateway.state.holds_lease or gateway.draining():
            await self.aclose()
            return
        by_upstream = defaultdict(list)
        for route in self._prober.routes():
            by_upstream[route.upstream_name].append(route)
        for name, routes in by_upstream.items():
            self._ensure(key_of("upstream", name), partial(self._probe_upstream, routes))
        self._ensure("suspicions", self._follow_up)
        self._tidy()

    async def aclose(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        self._tasks.clear()

    def _ensure(self, name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if (task := self._tasks.get(name)) is None or task.done():
            if task and not task.cancelled() and task.exception():
                log.error("a probe failed unexpectedly", exc_info=task.exception())
                self._not_before[name] = time.time() + _TRICKLE_S
                del self._tasks[name]
            if time.time() >= self._not_before.get(name, 0):
                self._tasks[name] = asyncio.create_task(work())

    async def _probe_upstream(self, routes: list[Route]) -> None:
        gateway = self._prober.gateway
        await gateway.survey.refresh(routes, known_too=False)
        rules = gateway.rules
        for route in routes:
            for replica in gateway.assessor.in_service(route) if not route.dedicated else ():
                for subject in self._prober.subjects(route, replica):
                    if gateway.rules is not rules:
                        return
                    if replica.healthy and self._is_due(subject):
                        proof = await self._prober.prove(subject)
                        stored = self._facts.proofs[subject.key] == proof  # If not, an older verdict stands.
                        self._not_before[subject.key] = 0 if stored else proof.expires
        for route in routes:
            if self._is_used(route):
                with suppress(OutOfBudgetError):
                    await self._calibrate(route)
                if time.monotonic() - self._started >= FIRST_SCHEDULED_S:
                    await self._run_scheduled(route)

    def _is_due(self, subject: Subject) -> bool:
        route, proof = subject.route, self._facts.proofs.get(subject.key)
        if not route.kind.self_hosted and key_of(route.key, subject.dialect, subject.shape) not in self._facts.in_use:
            return False
        if time.time() < self._not_before.get(subject.key, 0) or not self._prober.budget(route, "proof").left:
            return False
        if proof is None or not self._prober.gateway.assessor.is_current(proof, route, subject.replica):
            return True
        return proof.verdict == "proven" and time.time() > proof.at + _RENEW_AT * (proof.expires - proof.at)

    def _is_used(self, route: Route) -> bool:
        used = route.kind.self_hosted or any(key.startswith(key_of(route.key, "")) for key in self._facts.in_use)
        return used and self._prober.budget(route, "routine").left > 0

    async def _calibrate(self, route: Route) -> None:
        """Quick sizes are filled in at once. After that comes a trickle, which spreads the budget over the day."""
        prober = self._prober
        while time.time() >= self._not_before.get(route.key, 0) and prober.needs_calibration(route):
            samples, budget = prober.samples(route), prober.budget(route, "routine")
            door = prober.gateway.assessor.door(route, prober.gateway.assessor.in_service(route))
            size = calibration.next_size(calibration.sizes_for(door), samples, budget.left // 2)
            expected = calibration.expected_seconds(size, samples)
            pause = max(_TRICKLE_S, _DUTY * expected, _DAY_S * size / (budget.daily_tokens / 8))
            urgent = not calibration.is_complete(size, samples) and (
                expected < _QUICK_S or size == min(s.step for s in samples)
            )
            if not urgent and time.time() < max(sample.at for sample in samples) + pause:
                return
            self._not_before[route.key] = time.time() + _TRICKLE_S
            if await prober.calibrate(route, size, "routine"):
                self._not_before[route.key] = 0

    async def _run_scheduled(self, route: Route) -> None:
        def is_older(outcome: Outcome | None, seconds: float) -> bool:
            if outcome and outcome.result in ("not run", "incomplete"):
                seconds = _HOUR_S
            return outcome is None or time.time() - outcome.at > seconds * (1 if route.kind.self_hosted else 7)

        for replica in self._prober.gateway.assessor.in_service(route):
            key = key_of(replica.name, route.upstream_model)
            if replica.healthy and is_older(self._facts.canaries.get(key), _HOUR_S):
                await self._prober.cross(route, replica, "routine")
            in_service = replica.healthy and replica.name not in self._facts.quarantines
            if in_service and is_older(self._facts.boundaries.get(key), _DAY_S):
                await self._prober.sweep(route, replica, "routine")

    async def _follow_up(self) -> None:
        routes = {route.key: route for route in self._prober.routes()}
        for tenant, suspicion in list(self._facts.suspicions.items()):
            if not suspicion.probed:
                route, dialect = routes.get(suspicion.route), DIALECTS.get(suspicion.dialect)
                for replica in self._prober.gateway.assessor.in_service(route) if route else ():
                    if route and replica.name == suspicion.replica:
                        await self._prober.cross(
                            route, replica, "suspicion", dialect.name if dialect and dialect.streams else None
                        )
                self._facts.suspicions.put(tenant, replace(suspicion, probed=True))

    def _tidy(self) -> None:
        """Forget what concerns past days and replicas that are long gone. Quarantines and caps stay."""
        facts, now = self._facts, time.time()
        if now < self._not_before.get("tidy", 0):
            return
        self._not_before = {key: moment for key, moment in self._not_before.items() if moment > now} | {
            "tidy": now + _HOUR_S
        }
        old = now - 8 * _DAY_S
        for shelf, keys in (
            (facts.probe_tokens, [key for key in facts.probe_tokens if key[:10] < day_of(now)]),
            (facts.in_use, [key for key, at in facts.in_use.items() if at < old]),
            (facts.suspicions, [key for key, one in facts.suspicions.items() if one.at < old]),
            (facts.proofs, [key for key, one in facts.proofs.items() if one.expires < old and one.verdict != "broken"]),
            (facts.capacities, [key for key, one in facts.capacities.items() if one.at < old]),
            (facts.canaries, [key for key, one in facts.canaries.items() if one.at < old]),
            (facts.boundaries, [key for key, one in facts.boundaries.items() if one.at < old and not one.cap_tokens]),
            (facts.deliveries, [key for key in facts.deliveries if key not in facts.incidents.shelf]),
        ):
            for key in keys:
                shelf.delete(key)
