"""Running one probe, storing what it found, and acting on it."""

import itertools
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from cachewall.dialects.table import DIALECTS
from cachewall.probes import boundary, calibration, crossing, wall
from cachewall.probes.budget import Budget, Purpose, daily_tokens
from cachewall.probes.sender import Sender
from cachewall.proxy.assessor import SHAPES, is_held, route_fingerprint
from cachewall.proxy.gateway import Gateway
from cachewall.state.facts import Calibration, Outcome, Proof, Quarantine, Sample, key_of
from cachewall.upstreams.fleet import Replica
from cachewall.upstreams.routes import Route
from cachewall.walls.canary import Found
from cachewall.walls.partition import Partition
from cachewall.walls.timing import LEAST_SAMPLES

_DAY_S = 86400
_RETRY_S, _TRANSIENT_RETRY_S = 3600, 60


class Subject(NamedTuple):
    """Of one proof."""

    route: Route
    replica: Replica
    dialect: str
    mechanism: str
    shape: str

    @property
    def key(self) -> str:
        return key_of(self.route.key, self.replica.name, self.dialect, self.mechanism, self.shape)


class Prober:
    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self.facts = gateway.facts
        self._turn = itertools.count()

    def routes(self) -> list[Route]:
        """Each account and upstream model once, if some tenant may use it."""
        rules = self.gateway.rules
        return list({route.key: route for route in reversed(rules.all_routes) if rules.users(route)}.values())[::-1]

    def subjects(self, route: Route, replica: Replica) -> Iterator[Subject]:
        """Lazily, so that a salt which has just been found broken is followed by the marker."""
        for name, salt_field in route.kind.dialects.items():
            dialect = DIALECTS[name]
            for mechanism in ("salt", "marker") if name != "embeddings" else ():  # which report no cache counts
                if (
                    salt_field
                    if mechanism == "salt"
                    else self.gateway.assessor.assess(route, dialect).mechanism == "marker"
                ):
                    for shape in SHAPES if dialect.markable else SHAPES[:1]:
                        yield Subject(route, replica, name, mechanism, shape)

    def budget(self, route: Route, purpose: Purpose) -> Budget:
        return Budget(self.facts, self.gateway.state.writer, route.upstream_name, daily_tokens(route.upstream), purpose)

    def dialects(self, route: Route, replica: Replica) -> list[str]:
        """Those to try for the other probes, best first."""
        names = [
            name
            for name in ("chat", "messages", "responses", "completions", "embeddings")
            if name in route.kind.dialects
        ]

        def rank(name: str) -> tuple[bool, bool]:
            proofs = [
                self.gateway.assessor.proof(route, replica, name, mechanism, "plain")
                for mechanism in ("salt", "marker")
            ]
            unused = key_of(route.key, name, "plain") not in self.facts.in_use
            return any(proof and proof.verdict == "not served" for proof in proofs), unused

        return sorted(names, key=rank)

    async def prove(self, subject: Subject) -> Proof:
        """Returns this run's result. One that settles nothing replaces neither a current proof nor a broken one."""
        route, replica, assessor = subject.route, subject.replica, self.gateway.assessor
        fingerprint = assessor.fingerprint(route, replica)
        result = await wall.prove(
            self._sender(route, replica, subject.dialect, "proof", watchful=True), subject.mechanism, subject.shape
        )
        lifetime = _DAY_S if route.kind.self_hosted else 7 * _DAY_S
        if result.verdict in ("inconclusive", "not served"):
            lifetime = _TRANSIENT_RETRY_S if result.transient else _RETRY_S if route.kind.self_hosted else _DAY_S
        proof = Proof(result.verdict, result.evidence, result.fix, time.time(), time.time() + lifetime, fingerprint)
        old = self.facts.proofs.get(subject.key)
        stands = old and (
            old.verdict == "broken"
            or (result.transient and old.verdict == "proven" and assessor.is_current(old, route, replica))
        )
        if result.verdict in ("proven", "broken") or not stands:
            self.facts.proofs.put(subject.key, proof)
        if result.verdict == "broken":
            detail = f"on {subject.dialect}, {result.evidence}"
            self.facts.incidents.record(
                f"broken_{subject.mechanism}", replica.name, route.model, detail, result.fix, subject=subject.dialect
            )
        return proof

    async def cross(
        self, route: Route, replica: Replica, purpose: Purpose, dialect: str | None = None, *, intrusive: bool = False
    ) -> Outcome:
        """Only a probe's own canary quarantines: no tenant can know one."""
        sender = self._sender(route, replica, dialect or self.dialects(route, replica)[0], purpose)
        result = await crossing.cross(sender, 4 if purpose == "suspicion" else 1, intrusive=intrusive)
        outcome = Outcome(result.result, result.evidence, time.time())
        self.facts.canaries.put(key_of(replica.name, route.upstream_model), outcome)
        if result.foreign:
            self._report_foreign(route, replica, result.foreign)
        return outcome

    def _report_foreign(self, route: Route, replica: Replica, foreign: list[Found]) -> None:
        partitions = list(map(Partition.widest, self.gateway.rules.config.policies.values()))
        owners = [owner for found in foreign if not found.from_probe for owner in found.owners(partitions)]
        kind, detail = "foreign_canary", "a probe's reply held a tenant's canary"
        fix = "no tenant can cause this, so take the replica out of service"
        if any(found.from_probe for found in foreign):
            self.facts.quarantines.put(replica.name, Quarantine("a probe's canary crossed", time.time()))
            kind, detail = "canary_crossed", "a probe's reply held another probe's canary; the replica is quarantined"
            fix = "find out whom it served, mend it and release it"
        self.facts.incidents.record(kind, replica.name, route.model, detail, fix, owners=owners)

    async def sweep(self, route: Route, replica: Replica, purpose: Purpose, *, intrusive: bool = False) -> Outcome:
        """A cap stays until the operator lifts it, or an intrusive sweep, which goes past it, finds nothing."""
        assessor, key = self.gateway.assessor, key_of(replica.name, route.upstream_model)
        pool_known = any(reading.pool_tokens for reading in assessor.readings(route, replica))
        sender = self._sender(route, replica, self.dialects(route, replica)[0], purpose)
        result = await boundary.sweep(
            sender, assessor.door(route, [replica], capped=not intrusive), pool_known=pool_known, intrusive=intrusive
        )
        outcome, old = (
            Outcome(result.result, result.evidence, time.time(), result.cap_tokens),
            self.facts.boundaries.get(key),
        )
        if result.cap_tokens:
            detail = f"{result.evidence}; the door is capped at {result.cap_tokens}"
            self.facts.incidents.record("boundary", replica.name, route.model, detail, "mend the engine")
        elif old and old.cap_tokens and not (intrusive and result.complete):
            outcome = Outcome(
                "capped", f"{result.evidence}; an earlier sweep failed beyond that", time.time(), old.cap_tokens
            )
        self.facts.boundaries.put(key, outcome)
        return outcome

    def samples(self, route: Route) -> list[Sample]:
        stored = self.facts.calibrations.get(route.key)
        return stored.samples if stored and stored.fingerprint == route_fingerprint(route) else []

    async def calibrate(self, route: Route, size: int, purpose: Purpose) -> Sample | None:
        """One cold probe, on each replica in turn. Raises `OutOfBudgetError`."""
        replicas = [replica for replica in self.gateway.assessor.in_service(route) if replica.healthy]
        if not replicas:
            return None
        replica = replicas[next(self._turn) % len(replicas)]
        for dialect in self.dialects(route, replica):
            if sample := await calibration.sample(self._sender(route, replica, dialect, purpose, watchful=True), size):
                samples = calibration.kept([*self.samples(route), sample])
                self.facts.calibrations.put(route.key, Calibration(samples, route_fingerprint(route)))
                return sample
        return None

    def forget_samples(self, route: Route, size: int, *, before: float) -> None:
        """Those of one size, if there are enough newer ones."""
        rest = [sample for sample in self.samples(route) if sample.step != size or sample.at >= before]
        if sum(sample.step == size for sample in rest) >= LEAST_SAMPLES:
            self.facts.calibrations.put(route.key, Calibration(rest, route_fingerprint(route)))

    def needs_calibration(self, route: Route) -> bool:
        """Whether some tenant's replies there are held by a curve that probes decide."""
        if route.deadlines:
            return False
        replicas = self.gateway.assessor.in_service(route)
        name = self.dialects(route, replicas[0])[0] if replicas else next(iter(route.kind.dialects))
        used = [
            (dialect, shape)
            for dialect in route.kind.dialects
            for shape in SHAPES
            if key_of(route.key, dialect, shape) in self.facts.in_use
        ]
        kinds = {(policy.timing, policy.cache): policy for policy in self.gateway.rules.users(route)}.values()
        return any(
            is_held(
                policy,
                proven=self.gateway.assessor.assess(route, DIALECTS[dialect]).is_proven(
                    policy, route, frozenset([shape])
                ),
            )
            for dialect, shape in [(name, "plain"), *used]
            for policy in kinds
        )

    def _sender(
        self, route: Route, replica: Replica, dialect: str, purpose: Purpose, *, watchful: bool = False
    ) -> Sender:
        """A watchful one reports a foreign canary itself. The canary and boundary probes judge their own."""
        gateway, report = self.gateway, partial(self._report_foreign, route, replica) if watchful else None
        return Sender(
            gateway.client,
            gateway.rules.keyring,
            route,
            replica,
            DIALECTS[dialect],
            self.budget(route, purpose),
            report,
        )
