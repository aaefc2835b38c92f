"""Deciding which proofs a route needs, and which of them are due."""

import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from cachewall.dialects.forms import SHAPES
from cachewall.dialects.table import PATHS
from cachewall.isolation.route_statuses import proof_key
from cachewall.proxy.gateway import Gateway
from cachewall.state.probe_results import Proof
from cachewall.upstreams.replicas import Replica
from cachewall.upstreams.routes import Route

_RENEW_AT = 0.8  # of a proof's lifetime
_COMMON_SHAPES = ("plain", "tools", "schema")


class ProofTarget(NamedTuple):
    """What one proof is about: a mechanism, for one shape of request, on one path of one replica."""

    route: Route
    replica: Replica
    path: str
    mechanism: str
    shape: str

    @property
    def key(self) -> str:
        """The key under which the proof is stored."""
        return proof_key(self.route, self.replica, self.path, self.mechanism, self.shape)


class ProofPlanner:
    """Lists the proofs to run, from what tenants use and from the stored proofs. It sends nothing."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._isolation = gateway.isolation
        self._postponed_until: dict[str, float] = {}  # by target key

    def needs_proofs(self, route: Route) -> bool:
        """Return whether a route has partitions to prove.

        A dedicated account has none, unless its tenant keeps its own users apart.
        """
        if not route.dedicated:
            return True
        return any(policy.cache.scope != "tenant" for policy in self._gateway.snapshot.users(route))

    def targets(self, route: Route, replica: Replica, *, include_common: bool) -> Iterator[ProofTarget]:
        """Yield a target for each shape in use, and with `include_common` for the usual shapes of every dialect.

        They come lazily, so that a salt which has just been found broken is followed by the marker.
        """
        for path, dialect in PATHS.items():
            if dialect.name not in route.kind.dialects:
                continue
            if dialect.work != "generation":  # They report no cache counts.
                continue
            shapes = self._wanted_shapes(route, path, include_common=include_common)
            if route.kind.dialects[dialect.name]:  # The upstream takes a salt there.
                for shape in shapes:
                    yield ProofTarget(route, replica, path, "salt", shape)
            if shapes and self._isolation.statuses.of(route, dialect).mechanism == "marker":
                for shape in shapes:
                    yield ProofTarget(route, replica, path, "marker", shape)
            if route.public_prefixes and dialect.markable:
                for shape in self._public_shapes(route, path, include_common=include_common):
                    yield ProofTarget(route, replica, path, "public", shape)

    def due(self, route: Route) -> list[ProofTarget]:
        """Return the proofs that the background should run now, most urgent first."""
        if not self.needs_proofs(route) or self._gateway.snapshot.is_only_observed(route):
            return []
        due_targets: list[ProofTarget] = []
        for replica in self._isolation.statuses.in_service(route):
            if replica.healthy:
                targets = self.targets(route, replica, include_common=route.kind.self_hosted)
                due_targets += filter(self._is_due, targets)
        return sorted(due_targets, key=self._rank)

    def is_current(self, target: ProofTarget, proof: Proof) -> bool:
        """Return whether a stored result has not expired, and is about the engine that is there now."""
        fingerprint = self._isolation.engines.fingerprint(target.route, target.replica)
        return time.time() < proof.expires and proof.fingerprint == fingerprint

    def postpone(self, target: ProofTarget, until: float) -> None:
        """Keep a target from being due for a while. A run whose result was not stored would otherwise repeat."""
        self._postponed_until[target.key] = until

    def cancel_postponement(self, target: ProofTarget) -> None:
        """Let the stored proof alone say when a target is due."""
        self._postponed_until.pop(target.key, None)

    def _wanted_shapes(self, route: Route, path: str, *, include_common: bool) -> list[str]:
        dialect = PATHS[path]
        possible_shapes = SHAPES if dialect.markable else ("plain",)
        is_main_path = path == dialect.name
        shapes = []
        for shape in possible_shapes:
            is_common = is_main_path and shape in _COMMON_SHAPES
            if (include_common and is_common) or self._isolation.forms_in_use.is_used(route, path, shape):
                shapes.append(shape)
        return shapes

    def _public_shapes(self, route: Route, path: str, *, include_common: bool) -> list[str]:
        """Return the shapes in use with a public prefix, and with `include_common` those that the prefixes have."""
        common_shapes = []
        if include_common and path == PATHS[path].name:
            common_shapes = ["plain", "tools"] if any(prefix.tools for prefix in route.public_prefixes) else ["plain"]
        is_used = partial(self._isolation.forms_in_use.is_used, route, path, public=True)
        return [shape for shape in SHAPES if shape in common_shapes or is_used(shape)]

    def _is_due(self, target: ProofTarget) -> bool:
        if time.time() < self._postponed_until.get(target.key, 0):
            return False
        if self._isolation.engines.fingerprint(target.route, target.replica) is None:
            return False
        proof = self._gateway.probe_results.proofs.get(target.key)
        if proof is None or not self.is_current(target, proof):
            return True
        renew_at = proof.at + _RENEW_AT * (proof.expires - proof.at)
        return proof.verdict == "proven" and time.time() > renew_at

    def _rank(self, target: ProofTarget) -> tuple[bool, bool, bool]:
        """Sort first what is in use, then the mechanism that requests rely on, and then the plain shape."""
        is_public = target.mechanism == "public"
        is_used = self._isolation.forms_in_use.is_used(target.route, target.path, target.shape, public=is_public)
        mechanism_in_force = self._isolation.statuses.of(target.route, PATHS[target.path]).mechanism
        return not is_used, target.mechanism != mechanism_in_force, target.shape != "plain"
