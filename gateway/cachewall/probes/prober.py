"""Running one probe, storing what it found, and acting on it."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import NamedTuple

from cachewall.dialects.forms import SHAPES
from cachewall.dialects.table import PATHS
from cachewall.probes import boundary, crossing, wall
from cachewall.probes.budget import Budget, Purpose, account_name, daily_tokens, share_of
from cachewall.probes.sender import Sender
from cachewall.proxy.gateway import Gateway
from cachewall.state.facts import Outcome, Proof, Quarantine, key_of
from cachewall.telemetry.logs import fields, log
from cachewall.upstreams.fleet import Replica
from cachewall.upstreams.routes import Route
from cachewall.walls.canary import Found
from cachewall.walls.partition import Partition

_HOUR_S, _DAY_S = 3600, 86400
_TRANSIENT_RETRY_S = 30
_RENEW_AT = 0.8  # of a proof's lifetime
_COMMON_SHAPES = ("plain", "tools", "schema")


class Subject(NamedTuple):
    """Of one proof."""

    route: Route
    replica: Replica
    path: str
    mechanism: str
    shape: str

    @property
    def key(self) -> str:
        return key_of(self.route.key, self.replica.name, self.path, self.mechanism, self.shape)


class Prober:
    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self.facts = gateway.facts
        self._isolation = gateway.isolation
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._not_before: dict[str, float] = {}  # by subject, where the last run left an older proof standing
        self._failures: dict[str, int] = {}  # by subject: how many runs in a row have settled nothing

    def routes(self) -> list[Route]:
        """Each account and upstream model once, if some tenant may use it."""
        rules = self.gateway.rules
        found: dict[str, Route] = {}
        for route in rules.all_routes:
            if route.key not in found and rules.users(route):
                found[route.key] = route
        return list(found.values())

    def subjects(self, route: Route, replica: Replica, *, common_too: bool) -> Iterator[Subject]:
        """What is in use, and with `common_too` the usual shapes of every dialect.

        They come lazily, so that a salt which has just been found broken is followed by the marker.
        """
        for path, dialect in PATHS.items():
            if dialect.name not in route.kind.dialects or dialect.work == "embeddings":  # which report no cache counts
                continue
            common = _COMMON_SHAPES if common_too and path == dialect.name else ()
            shapes = SHAPES if dialect.markable else SHAPES[:1]
            wanted = [shape for shape in shapes if shape in common or self._isolation.use.since(route, path, shape)]
            if route.kind.dialects[dialect.name]:
                yield from (Subject(route, replica, path, "salt", shape) for shape in wanted)
            if wanted and self._isolation.statuses.of(route, dialect).mechanism == "marker":
                yield from (Subject(route, replica, path, "marker", shape) for shape in wanted)

    def due(self, route: Route) -> list[Subject]:
        """The proofs to run unasked. Those in use come first."""
        if not self.needs_proofs(route):
            return []
        subjects = [
            subject
            for replica in self._isolation.statuses.in_service(route)
            if replica.healthy
            for subject in self.subjects(route, replica, common_too=route.kind.self_hosted)
            if self._is_due(subject)
        ]

        def rank(subject: Subject) -> tuple[bool, bool, bool]:
            in_use = self._isolation.use.since(route, subject.path, subject.shape) is not None
            mechanism = self._isolation.statuses.of(route, PATHS[subject.path]).mechanism
            return not in_use, subject.mechanism != mechanism, subject.shape != "plain"

        return sorted(subjects, key=rank)

    def budget(self, route: Route, purpose: Purpose) -> Budget:
        """Proofs spend first: every other unasked probe leaves what the account's due proofs will take."""
        daily = daily_tokens(self.gateway.rules.settings, route.upstream_name)
        kept = 0
        if purpose not in ("proof", "asked"):
            kept = sum(len(self.due(one)) * wall.proof_tokens(one.kind) for one in self._on_same_account(route))
        writer = self.gateway.state.writer
        return Budget(self.facts, writer, account_name(route), daily, purpose, share_of(route, purpose), kept)

    def _on_same_account(self, route: Route) -> list[Route]:
        rules = self.gateway.rules
        policy = rules.config.policies.get(route.owner or "")
        routes = [rules.route(policy, name) for name in rules.models_of(policy)] if policy else rules.shared_routes
        same = [one for one in routes if account_name(one) == account_name(route) and rules.users(one)]
        return list({one.key: one for one in same}.values())

    def turn(self, route: Route, replica: Replica) -> AbstractAsyncContextManager[object]:
        """Probes take turns on an engine, where one would slow another down or evict its prompt."""
        return self._locks[replica.endpoint.url] if route.kind.self_hosted else nullcontext()

    def dialects(self, route: Route, replica: Replica) -> list[str]:
        """Those to try for the other probes, best first. No tenant's request changes the order."""

        def is_refused(name: str) -> bool:
            proofs = [self._isolation.statuses.proof(route, replica, name, one, "plain") for one in ("salt", "marker")]
            return any(proof and proof.verdict == "not served" for proof in proofs)

        names = ("chat", "messages", "responses", "completions", "embeddings")
        return sorted((name for name in names if name in route.kind.dialects), key=is_refused)

    async def prove(self, subject: Subject) -> Proof:
        """Returns this run's result. One that settles nothing replaces neither a current proof nor a broken one."""
        route, replica = subject.route, subject.replica
        fingerprint = self._isolation.engines.fingerprint(route, replica)
        sender = self.sender(route, replica, subject.path, "proof", watchful=True)
        result = await wall.prove(sender, subject.mechanism, subject.shape, partial(self.turn, route, replica))
        if result.verdict == "proven" and fingerprint is None:
            result = wall.Result("inconclusive", "the engine could not be read", "check the replica's URL", True)
        now = time.time()
        failures = self._failures.pop(subject.key, 0)
        if result.transient:
            self._failures[subject.key] = failures + 1
        expires = now + self._lifetime(subject, result, failures)
        proof = Proof(
            result.verdict,
            result.evidence,
            result.fix,
            now,
            expires,
            fingerprint or "",
            result.layouts,
            result.steady_counts,
        )
        old = self.facts.proofs.get(subject.key)
        old_stands = old is not None and (
            old.verdict == "broken" or (result.transient and old.verdict == "proven" and self._is_current(subject, old))
        )
        if result.verdict in ("proven", "broken") or not old_stands:
            self.facts.proofs.put(subject.key, proof)
            self._not_before.pop(subject.key, None)
        else:
            self._not_before[subject.key] = expires
        self._tell(subject, proof, old)
        return proof

    def needs_proofs(self, route: Route) -> bool:
        """A dedicated account needs none, unless its tenant keeps its own users apart."""
        return not route.dedicated or any(one.cache.scope != "tenant" for one in self.gateway.rules.users(route))

    def _is_due(self, subject: Subject) -> bool:
        proof = self.facts.proofs.get(subject.key)
        if time.time() < self._not_before.get(subject.key, 0):
            return False
        if self._isolation.engines.fingerprint(subject.route, subject.replica) is None:
            return False
        if proof is None or not self._is_current(subject, proof):
            return True
        return proof.verdict == "proven" and time.time() > proof.at + _RENEW_AT * (proof.expires - proof.at)

    def _is_current(self, subject: Subject, proof: Proof) -> bool:
        fingerprint = self._isolation.engines.fingerprint(subject.route, subject.replica)
        return time.time() < proof.expires and proof.fingerprint == fingerprint

    def _lifetime(self, subject: Subject, result: wall.Result, failures: int) -> float:
        """How long a proof stands; or, for any other result, until the next try."""
        route = subject.route
        if result.transient:  # A path that always fails must not use up the account's budget.
            return min(_HOUR_S, _TRANSIENT_RETRY_S * math.pow(2, min(failures, 10)))
        if not route.kind.self_hosted:
            return 7 * _DAY_S if result.verdict in ("proven", "broken") else _DAY_S
        # An engine that gives no version could be replaced with no sign of it.
        is_known = any(reading.version for reading in self._isolation.engines.readings(route, subject.replica))
        return _DAY_S if is_known and result.verdict in ("proven", "broken") else _HOUR_S

    def _tell(self, subject: Subject, proof: Proof, old: Proof | None) -> None:
        replica, model = subject.replica.name, subject.route.model
        if proof.verdict == "broken":
            detail = f"on {subject.path} ({subject.shape}), {proof.evidence}"
            kind = f"broken_{subject.mechanism}"
            self.facts.incidents.record(kind, replica, model, detail, proof.fix, subject=subject.path)
        elif proof.verdict == "inconclusive" and (old is None or old.evidence != proof.evidence):
            where = {"replica": replica, "model": model, "path": subject.path, "shape": subject.shape}
            log.warning("a proof is inconclusive", extra=fields(**where, reason=proof.evidence, fix=proof.fix))

    async def cross(
        self, route: Route, replica: Replica, purpose: Purpose, dialect: str | None = None, *, intrusive: bool = False
    ) -> Outcome:
        """Only a probe's own canary quarantines: no tenant can know one."""
        sender = self.sender(route, replica, dialect or self.dialects(route, replica)[0], purpose)
        async with self.turn(route, replica):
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
        engines, key = self._isolation.engines, key_of(replica.name, route.upstream_model)
        pool_known = any(reading.pool_tokens for reading in engines.readings(route, replica))
        sender = self.sender(route, replica, self.dialects(route, replica)[0], purpose)
        door = engines.door(route, [replica], capped=not intrusive)
        result = await boundary.sweep(sender, door, pool_known=pool_known, intrusive=intrusive)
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

    def sender(self, route: Route, replica: Replica, path: str, purpose: Purpose, *, watchful: bool = False) -> Sender:
        """A watchful one reports a foreign canary itself. The canary and boundary probes judge their own."""
        engines = self._isolation.engines
        return Sender(
            self.gateway.client,
            self.gateway.rules.keyring,
            route,
            replica,
            PATHS[path],
            self.budget(route, purpose),
            partial(self._report_foreign, route, replica) if watchful else None,
            counting=engines.counting_endpoints(route, [replica]),
            router=engines.capacity(route, replica).router,
        )
