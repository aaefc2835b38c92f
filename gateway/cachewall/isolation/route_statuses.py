"""Working out a route's status from the stored proofs and engine readings."""

import time
from typing import NamedTuple

from cachewall.dialects.base import Dialect
from cachewall.dialects.forms import SHAPES
from cachewall.isolation.engine_findings import hides_workers
from cachewall.isolation.engines import EngineMonitor
from cachewall.isolation.status import Coverage, Mechanism, RouteStatus, Verdict
from cachewall.state.probe_results import Capacity, ProbeResults, Proof, key_of
from cachewall.upstreams.replicas import Replica, ReplicaPool
from cachewall.upstreams.routes import Route

_CACHE_S = 0.5  # Proofs and readings expire without any change to the store.
_NOUNS = {"public": "public prefix"}  # for a mechanism whose name is none
_WORST_FIRST: tuple[Verdict, ...] = ("broken", "unproven", "not served", "proven")


class _CachedStatus(NamedTuple):
    route: Route  # A reload makes new routes, for which the old statuses do not hold.
    status: RouteStatus


def proof_key(route: Route, replica: Replica, path: str, mechanism: str, shape: str) -> str:
    """Return the key under which a proof is stored."""
    return key_of(route.key, replica.name, path, mechanism, shape)


class ProofKeyParts(NamedTuple):
    """What a stored proof is about."""

    route_key: str
    replica: str
    path: str
    mechanism: str
    shape: str


def split_proof_key(key: str) -> ProofKeyParts:
    """Take apart what `proof_key` made."""
    parts = key.split("\t")
    return ProofKeyParts(key_of(*parts[:3]), parts[3], *parts[-3:])  # A route's key has three parts.


class RouteStatuses:
    """Gives each route's status, and caches it for a moment or until what it rests on changes."""

    def __init__(self, probe_results: ProbeResults, replica_pool: ReplicaPool, engines: EngineMonitor) -> None:
        self._probe_results = probe_results
        self._replica_pool = replica_pool
        self._engines = engines
        self._cache: dict[tuple[str, str | None, str], _CachedStatus] = {}  # by model, account owner and path
        self._cache_generation = -1
        self._cache_expires = 0.0

    def of(self, route: Route, dialect: Dialect) -> RouteStatus:
        """Return the status of the path that this dialect takes on a route."""
        generation = self._probe_results.generation + self._replica_pool.generation
        now = time.monotonic()
        if generation != self._cache_generation or now > self._cache_expires:
            self._cache.clear()
            self._cache_generation = generation
            self._cache_expires = now + _CACHE_S
        key = (route.model, route.owner, dialect.proof_path)
        cached = self._cache.get(key)
        if cached is None or cached.route is not route:
            cached = _CachedStatus(route, self._compute(route, dialect))
            self._cache[key] = cached
        return cached.status

    def in_service(self, route: Route) -> list[Replica]:
        """Return the replicas of a route that are not in quarantine, healthy or not."""
        quarantines = self._probe_results.quarantines
        return [replica for replica in self._replica_pool.replicas(route) if replica.name not in quarantines]

    def proof(self, route: Route, replica: Replica, path: str, mechanism: str, shape: str) -> Proof | None:
        """Return a stored proof, whatever its verdict and however old it is."""
        return self._probe_results.proofs.get(proof_key(route, replica, path, mechanism, shape))

    def _compute(self, route: Route, dialect: Dialect) -> RouteStatus:
        path = dialect.proof_path
        in_service = self.in_service(route)
        capacities = [self._engines.capacity(route, replica) for replica in in_service]
        has_router = any(replica.workers for replica in in_service) or any(capacity.router for capacity in capacities)
        salt_broken = self._is_salt_broken(route, in_service, path)
        mechanism = _choose_mechanism(route, dialect, salt_broken=salt_broken, has_router=has_router)

        by_replica = {replica: self._coverage_on(route, replica, path, mechanism) for replica in in_service}
        replicas = _usable_replicas(in_service, by_replica)
        public_coverage = {}
        if route.public_prefixes:
            public_coverage = _worst_by_shape([self._coverage_on(route, each, path, "public") for each in replicas])
        return RouteStatus(
            replicas=replicas,
            mechanism=mechanism,
            salt_broken=salt_broken,
            coverage=_worst_by_shape([by_replica[replica] for replica in replicas]),
            public_coverage=public_coverage,
            steady_counts=_steady_counts([by_replica[replica]["plain"] for replica in replicas]),
            door=self._engines.door(route, replicas),
            router=has_router,
            disaggregated=route.upstream.kind == "sglang" and _may_be_disaggregated(replicas, capacities),
            capacity_unknown=self._lacks_a_reading(route, replicas),
            uncached=dialect.name == "embeddings" and not has_router and _all_say_uncached(capacities),
        )

    def _is_salt_broken(self, route: Route, replicas: list[Replica], path: str) -> bool:
        """Return whether the salt was found broken anywhere. However old, that finding stands until it is proved."""
        for replica in replicas:
            for shape in SHAPES:
                proof = self.proof(route, replica, path, "salt", shape)
                if proof is not None and proof.verdict == "broken":
                    return True
        return False

    def _lacks_a_reading(self, route: Route, replicas: list[Replica]) -> bool:
        if not route.kind.capacity:
            return False
        return any(replica.healthy and not self._engines.readings(route, replica) for replica in replicas)

    def _coverage_on(self, route: Route, replica: Replica, path: str, mechanism: str) -> dict[str, Coverage]:
        """Return what the proofs on one replica cover, by shape."""
        fingerprint = self._engines.fingerprint(route, replica)
        by_shape = {}
        for shape in SHAPES:
            proof = self.proof(route, replica, path, mechanism, shape)
            by_shape[shape] = _coverage_of(proof, fingerprint, _NOUNS.get(mechanism, mechanism), shape)
        return by_shape


def _choose_mechanism(route: Route, dialect: Dialect, *, salt_broken: bool, has_router: bool) -> Mechanism:
    """Choose the salt where the upstream takes one that may work, and otherwise the marker if there can be one."""
    takes_salt = route.kind.dialects.get(dialect.name)
    router_drops_salt = has_router and dialect.work != "generation"  # Every known router drops it there.
    if takes_salt and not salt_broken and not router_drops_salt:
        return "salt"
    if dialect.markable:
        return "marker"
    return "none"


def _usable_replicas(replicas: list[Replica], by_replica: dict[Replica, dict[str, Coverage]]) -> list[Replica]:
    """Leave out the replicas that are down and unproven, if a healthy one is proven. They must not keep it held."""
    proven = [replica for replica in replicas if by_replica[replica]["plain"].verdict == "proven"]
    if not any(replica.healthy for replica in proven):
        return replicas
    return [replica for replica in replicas if replica.healthy or replica in proven]


def _may_be_disaggregated(replicas: list[Replica], capacities: list[Capacity]) -> bool:
    """Return whether prefill and decode run on different workers, or may do so for all that is known."""
    if any(replica.workers for replica in replicas):
        return True
    for capacity in capacities:
        if hides_workers(capacity) or any(reading.disaggregated for reading in capacity.readings.values()):
            return True
    return False


def _coverage_of(proof: Proof | None, fingerprint: str | None, mechanism: str, shape: str) -> Coverage:
    """Return what one stored proof covers now, given the replica's present fingerprint."""
    verdict: Verdict = "unproven"
    if proof is None:
        reason = f"no probe has tried the {mechanism} for {shape} yet"
    elif proof.verdict == "broken":
        verdict = "broken"
        reason = f"the {mechanism} is broken for {shape}: {proof.evidence}"
    elif proof.verdict == "not served":
        verdict = "not served"
        reason = f"the probes for {shape} are refused: {proof.evidence}"
    elif proof.verdict == "inconclusive":
        reason = f"the proof for {shape} is inconclusive: {proof.evidence}"
    elif fingerprint is None:
        reason = "no recent reading shows that the engine is the one that was proved"
    elif proof.fingerprint != fingerprint:
        reason = f"the engine or the account has changed or restarted since the proof for {shape}"
    elif time.time() >= proof.expires:
        reason = f"the proof for {shape} has lapsed"
    else:
        return Coverage(frozenset(proof.layouts), "proven", "", proof)
    return Coverage(frozenset(), verdict, reason, proof)


def _worst_by_shape(replicas_coverages: list[dict[str, Coverage]]) -> dict[str, Coverage]:
    return {shape: _worst_coverage([by_shape[shape] for by_shape in replicas_coverages]) for shape in SHAPES}


def _worst_coverage(coverages: list[Coverage]) -> Coverage:
    """Combine the replicas' coverages into the worst verdict, and the layouts that all of them cover."""
    if not coverages:
        return Coverage(frozenset(), "unproven", "no replica is in service", None)

    def worst_then_oldest(coverage: Coverage) -> tuple[int, float]:
        proved_at = coverage.proof.at if coverage.proof else 0
        return _WORST_FIRST.index(coverage.verdict), proved_at

    worst = min(coverages, key=worst_then_oldest)
    common_layouts = frozenset.intersection(*(coverage.layouts for coverage in coverages))
    return worst._replace(layouts=common_layouts)


def _steady_counts(coverages: list[Coverage]) -> bool | None:
    """Return False if any replica's counts were unsteady, True if all were seen to be steady, and otherwise None."""
    observed = [coverage.proof.steady_counts for coverage in coverages if coverage.proof is not None]
    if False in observed:
        return False
    if coverages and observed.count(True) == len(coverages):
        return True
    return None


def _all_say_uncached(capacities: list[Capacity]) -> bool:
    if not capacities or not all(capacity.readings for capacity in capacities):
        return False
    return all(reading.uncached_embeddings for capacity in capacities for reading in capacity.readings.values())
