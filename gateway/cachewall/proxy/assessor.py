"""What the stored facts mean for a route just now."""

import time
from dataclasses import dataclass
from hashlib import sha256
from typing import Literal

from cachewall.config.policy import Policy
from cachewall.dialects.base import Dialect
from cachewall.state.facts import Facts, Proof, Reading, key_of
from cachewall.upstreams.capacity import least
from cachewall.upstreams.fleet import Fleet, Replica
from cachewall.upstreams.routes import Route
from cachewall.walls.door import Door
from cachewall.walls.timing import UNCALIBRATED, Curve, Point, fit

Mechanism = Literal["salt", "marker", "none"]

SHAPES = ("plain", "tools", "schema")

_FRESH_S = 0.5
_NOTE_USE_EVERY_S = 3600


@dataclass(frozen=True, slots=True)
class Assessment:
    replicas: list[Replica]  # those that it holds for
    mechanism: Mechanism
    salt_broken: bool
    proven: frozenset[str]  # shapes
    door: Door
    disaggregated: bool
    unread: bool  # Some healthy replica's capacity has never been read.

    def mechanism_for(self, policy: Policy) -> Mechanism:
        return "none" if policy.cache.partition == "none" else self.mechanism

    def is_proven(self, policy: Policy, route: Route, shapes: frozenset[str]) -> bool:
        if route.dedicated and policy.cache.scope == "tenant":
            return True  # on the operator's word
        return policy.cache.partition != "none" and shapes <= self.proven


def is_held(policy: Policy, *, proven: bool) -> bool:
    return policy.timing == "always" or (policy.timing == "auto" and not proven)


class Assessor:
    def __init__(self, facts: Facts, fleet: Fleet) -> None:
        self._facts = facts
        self._fleet = fleet
        self._assessed: dict[tuple[str, str | None, str], tuple[Route, Assessment]] = {}
        self._curves: dict[tuple[str, str | None, bool], tuple[Route, Curve | None]] = {}
        self._noted: set[tuple[str, str, str]] = set()
        self._generation = -1
        self._until = 0.0

    def assess(self, route: Route, dialect: Dialect) -> Assessment:
        self._expire()
        key = route.model, route.owner, dialect.name
        if (known := self._assessed.get(key)) is None or known[0] is not route:
            known = self._assessed[key] = route, self._assess(route, dialect)
        return known[1]

    def curve(self, route: Route, *, exact: bool) -> Curve:
        if route.deadlines:
            return Curve(tuple(sorted(Point(each.tokens, each.seconds) for each in route.deadlines)))
        return self.calibrated(route, exact=exact) or UNCALIBRATED

    def calibrated(self, route: Route, *, exact: bool) -> Curve | None:
        self._expire()
        key = route.model, route.owner, exact
        if (known := self._curves.get(key)) is None or known[0] is not route:
            stored = self._facts.calibrations.get(route.key)
            samples = stored.samples if stored and stored.fingerprint == route_fingerprint(route) else []
            points = ((s.step, Point(s.exact_tokens if exact else s.estimated_tokens, s.seconds)) for s in samples)
            known = self._curves[key] = route, fit(points)
        return known[1]

    def in_service(self, route: Route) -> list[Replica]:
        return [replica for replica in self._fleet.replicas(route) if replica.name not in self._facts.quarantines]

    def readings(self, route: Route, replica: Replica) -> list[Reading]:
        capacity = self._facts.capacities.get(key_of(replica.name, route.upstream_model))
        return list(capacity.readings.values()) if capacity else []

    def door(self, route: Route, replicas: list[Replica], *, capped: bool = True) -> Door:
        readings = [reading for replica in replicas for reading in self.readings(route, replica)]
        boundaries = [self._facts.boundaries.get(key_of(replica.name, route.upstream_model)) for replica in replicas]
        totals = [route.context_tokens, *(boundary.cap_tokens for boundary in boundaries if boundary and capped)]
        totals += [tokens for reading in readings for tokens in (reading.advertised_tokens, reading.pool_tokens)]
        return Door(least(totals), least(reading.prompt_tokens for reading in readings))

    def fingerprint(self, route: Route, replica: Replica) -> str:
        versions = sorted(reading.version for reading in self.readings(route, replica) if reading.version)
        return _digest(route_fingerprint(route), replica.endpoint.url, versions)

    def proof(self, route: Route, replica: Replica, dialect: str, mechanism: str, shape: str) -> Proof | None:
        return self._facts.proofs.get(key_of(route.key, replica.name, dialect, mechanism, shape))

    def is_current(self, proof: Proof | None, route: Route, replica: Replica) -> bool:
        return (
            proof is not None and time.time() < proof.expires and proof.fingerprint == self.fingerprint(route, replica)
        )

    def note_use(self, route: Route, dialect: Dialect, shapes: frozenset[str]) -> None:
        """A hosted route is probed only while it is in use."""
        for shape in shapes:
            if (route.key, dialect.name, shape) in self._noted:
                continue
            self._noted.add((route.key, dialect.name, shape))
            key, now = key_of(route.key, dialect.name, shape), time.time()
            if now - self._facts.in_use.get(key, 0) > _NOTE_USE_EVERY_S:
                self._facts.in_use.put(key, now)

    def _expire(self) -> None:
        generation, now = self._facts.generation + self._fleet.generation, time.monotonic()
        if generation != self._generation or now > self._until:
            self._assessed.clear()
            self._curves.clear()
            self._noted.clear()
            self._generation, self._until = generation, now + _FRESH_S

    def _assess(self, route: Route, dialect: Dialect) -> Assessment:
        """A salt that was once found broken stays so, however old the finding, until it is proved."""
        replicas, name = self.in_service(route), dialect.name
        salts = [self.proof(route, replica, name, "salt", shape) for replica in replicas for shape in SHAPES]
        salt_broken = any(proof and proof.verdict == "broken" for proof in salts)
        salted = route.kind.dialects.get(name) and not salt_broken
        mechanism: Mechanism = "salt" if salted else "marker" if dialect.markable else "none"

        def proven_on(replica: Replica) -> frozenset[str]:
            proofs = {shape: self.proof(route, replica, name, mechanism, shape) for shape in SHAPES}
            return frozenset(
                shape
                for shape, proof in proofs.items()
                if proof and proof.verdict == "proven" and self.is_current(proof, route, replica)
            )

        proven = {replica: proven_on(replica) for replica in replicas}
        # One that is down and unproven is left out, so that it does not keep the rest held.
        if any(replica.healthy and proven[replica] for replica in replicas):
            replicas = [replica for replica in replicas if replica.healthy or proven[replica]]
        shapes = frozenset(SHAPES).intersection(*(proven[replica] for replica in replicas)) if replicas else frozenset()
        disaggregated = route.upstream.kind == "sglang" and any(
            replica.workers or any(reading.disaggregated for reading in self.readings(route, replica))
            for replica in replicas
        )
        unread = bool(route.kind.capacity) and any(one.healthy and not self.readings(route, one) for one in replicas)
        return Assessment(replicas, mechanism, salt_broken, shapes, self.door(route, replicas), disaggregated, unread)


def route_fingerprint(route: Route) -> str:
    upstream = route.upstream
    key = route.api_key and sha256(route.api_key.value.encode()).hexdigest()[:4]  # too little to test a guess by
    return _digest(upstream.kind, key, upstream.entra, upstream.api_version, upstream.allow_fields)


def _digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:16]
