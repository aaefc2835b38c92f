"""The one judgement of whether a request's partition is proven, and of which walls it gets.

The request path, the probes, `check`, the console and the metrics all ask `decide`.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cachewall.config.policy import Policy
from cachewall.dialects.base import Dialect
from cachewall.dialects.forms import SHAPES, Form
from cachewall.isolation.engines import Engines, hides_workers
from cachewall.state.facts import Facts, Proof, key_of
from cachewall.upstreams.fleet import Fleet, Replica
from cachewall.upstreams.routes import Route
from cachewall.walls.door import Door

Mechanism = Literal["salt", "marker", "none"]
Verdict = Literal["proven", "operator's word", "unproven", "not served", "broken", "none"]

_FRESH_S = 0.5


class Coverage(NamedTuple):
    """What the proofs of one shape say, over all the replicas that a request could go to."""

    layouts: frozenset[str]  # proven on every one
    verdict: Verdict
    reason: str  # if it is not proven
    proof: Proof | None  # the one that tells the most


@dataclass(frozen=True, slots=True)
class RouteStatus:
    """What is known of one path of a route just now."""

    replicas: list[Replica]  # those that it holds for
    mechanism: Mechanism  # the one that a proof is needed of
    salt_broken: bool
    coverage: Mapping[str, Coverage]  # by shape
    steady_counts: bool | None  # whether a hit leaves the reported count as it is; None if no probe has shown it
    door: Door
    router: bool
    disaggregated: bool
    unread: bool  # Some healthy replica has never been read.


class Decision(NamedTuple):
    verdict: Verdict
    reason: str  # in words for the operator; it holds nothing that a tenant chose
    salt: bool
    marker: bool
    held: bool
    proof: Proof | None = None

    @property
    def proven(self) -> bool:
        return self.verdict in ("proven", "operator's word")


def decide(policy: Policy, route: Route, dialect: Dialect, status: RouteStatus, form: Form) -> Decision:
    """The walls for a tenant's request of this form. Whatever is not known to be proven is not."""
    partitioned = policy.cache.partition != "none"
    verdict: Verdict
    if route.dedicated and policy.cache.scope == "tenant":
        verdict, reason, proof = "operator's word", "the account is dedicated", None
    elif not partitioned:
        verdict, reason, proof = "none", "the policy turns the partition off", None
    else:
        verdict, reason, proof = _judge(dialect, status, form)
    proven = verdict in ("proven", "operator's word")
    # A router decodes a request and encodes it again, and can lose the salt in ways that no probe has met.
    salt_suffices = status.mechanism == "salt" and proven and not status.router
    if proven and policy.timing == "always":
        reason = "the policy has `timing: always`"
    elif not proven and policy.timing == "off":
        reason += ", and the policy has `timing: off`"
    return Decision(
        verdict,
        reason,
        salt=partitioned,
        marker=partitioned and dialect.markable and not salt_suffices,
        held=policy.timing == "always" or (policy.timing == "auto" and not proven),
        proof=proof,
    )


def _judge(dialect: Dialect, status: RouteStatus, form: Form) -> tuple[Verdict, str, Proof | None]:
    if status.mechanism == "none":
        return "none", "this path has no working salt, and cannot be marked", None
    if dialect.work == "embeddings":
        return "unproven", "embeddings report no cache counts, so no probe can prove the salt", None
    for shape in form.shapes:
        coverage = status.coverage[shape]
        if coverage.verdict != "proven":
            return coverage.verdict, coverage.reason, coverage.proof
    if form.uncovered and status.mechanism == "marker":
        return "unproven", f"{form.uncovered} may come ahead of the marker", None
    for shape in form.shapes:
        coverage = status.coverage[shape]
        if form.layout not in coverage.layouts:
            return "unproven", f"the proof for {shape} does not cover the layout `{form.layout}`", coverage.proof
    return "proven", f"the {status.mechanism} is proven", status.coverage["plain"].proof


class Statuses:
    """Works a route's status out from the stored proofs and readings, and keeps it for a moment."""

    def __init__(self, facts: Facts, fleet: Fleet, engines: Engines) -> None:
        self._facts = facts
        self._fleet = fleet
        self._engines = engines
        self._known: dict[tuple[str, str | None, str], tuple[Route, RouteStatus]] = {}
        self._generation = -1
        self._until = 0.0

    def of(self, route: Route, dialect: Dialect) -> RouteStatus:
        generation, now = self._facts.generation + self._fleet.generation, time.monotonic()
        if generation != self._generation or now > self._until:
            self._known.clear()
            self._generation, self._until = generation, now + _FRESH_S
        key = route.model, route.owner, dialect.proof_path
        known = self._known.get(key)
        if known is None or known[0] is not route:
            known = self._known[key] = route, self._work_out(route, dialect)
        return known[1]

    def in_service(self, route: Route) -> list[Replica]:
        return [replica for replica in self._fleet.replicas(route) if replica.name not in self._facts.quarantines]

    def proof(self, route: Route, replica: Replica, path: str, mechanism: str, shape: str) -> Proof | None:
        return self._facts.proofs.get(key_of(route.key, replica.name, path, mechanism, shape))

    def _work_out(self, route: Route, dialect: Dialect) -> RouteStatus:
        replicas, path = self.in_service(route), dialect.proof_path
        capacities = [self._engines.capacity(route, replica) for replica in replicas]
        router = any(replica.workers for replica in replicas) or any(capacity.router for capacity in capacities)
        # A salt that was once found broken stays so, however old the finding, until it is proved.
        salts = [self.proof(route, replica, path, "salt", shape) for replica in replicas for shape in SHAPES]
        salt_broken = any(proof and proof.verdict == "broken" for proof in salts)
        salt_lost = salt_broken or (router and dialect.work == "embeddings")  # Every known router drops it there.
        mechanism: Mechanism = "marker" if dialect.markable else "none"
        if route.kind.dialects.get(dialect.name) and not salt_lost:
            mechanism = "salt"

        found = {replica: self._on_replica(route, replica, path, mechanism) for replica in replicas}
        proven = [replica for replica in replicas if found[replica]["plain"].verdict == "proven"]
        if any(replica.healthy for replica in proven):  # One that is down and unproven must not keep the rest held.
            replicas = [replica for replica in replicas if replica.healthy or replica in proven]
        is_split = any(replica.workers for replica in replicas) or any(
            hides_workers(capacity) or any(reading.disaggregated for reading in capacity.readings.values())
            for capacity in capacities
        )
        return RouteStatus(
            replicas=replicas,
            mechanism=mechanism,
            salt_broken=salt_broken,
            coverage={shape: _worst([found[replica][shape] for replica in replicas]) for shape in SHAPES},
            steady_counts=_steady_counts([found[replica]["plain"] for replica in replicas]),
            door=self._engines.door(route, replicas),
            router=router,
            disaggregated=route.upstream.kind == "sglang" and is_split,
            unread=bool(route.kind.capacity)
            and any(replica.healthy and not self._engines.readings(route, replica) for replica in replicas),
        )

    def _on_replica(self, route: Route, replica: Replica, path: str, mechanism: str) -> dict[str, Coverage]:
        fingerprint = self._engines.fingerprint(route, replica)
        return {
            shape: _coverage(self.proof(route, replica, path, mechanism, shape), fingerprint, mechanism, shape)
            for shape in SHAPES
        }


def _coverage(proof: Proof | None, fingerprint: str | None, mechanism: str, shape: str) -> Coverage:
    verdict: Verdict = "unproven"
    if proof is None:
        reason = f"no probe has tried the {mechanism} for {shape} yet"
    elif proof.verdict == "broken":
        verdict, reason = "broken", f"the {mechanism} is broken for {shape}: {proof.evidence}"
    elif proof.verdict == "not served":
        verdict, reason = "not served", f"the probes for {shape} are refused: {proof.evidence}"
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


def _worst(coverages: list[Coverage]) -> Coverage:
    if not coverages:
        return Coverage(frozenset(), "unproven", "no replica is in service", None)
    order = ("broken", "unproven", "not served", "proven")
    worst = min(coverages, key=lambda one: (order.index(one.verdict), one.proof.at if one.proof else 0))
    return worst._replace(layouts=frozenset.intersection(*(coverage.layouts for coverage in coverages)))


def _steady_counts(coverages: list[Coverage]) -> bool | None:
    found = [coverage.proof.steady_counts if coverage.proof else None for coverage in coverages]
    if False in found:
        return False
    return True if found and None not in found else None
