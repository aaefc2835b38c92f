"""One gateway's probes, put together."""

from dataclasses import replace

from cachewall.probes.calibrator import Calibrator
from cachewall.probes.client_factory import PROBED_DIALECTS, ProbeClientFactory
from cachewall.probes.fault_runner import FaultProbeRunner
from cachewall.probes.proof_planner import ProofPlanner, ProofTarget
from cachewall.probes.proof_runner import ProofRunner
from cachewall.providers.kinds import kind_serving
from cachewall.proxy.gateway import Gateway
from cachewall.upstreams.routes import Route


class Prober:
    """Holds the runner of each kind of probe. The scheduler and `cachewall probe` decide when they run."""

    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self.planner = ProofPlanner(gateway)
        clients = ProbeClientFactory(gateway, self.planner)
        self.proofs = ProofRunner(gateway, self.planner, clients)
        self.faults = FaultProbeRunner(gateway, clients)
        self.calibrator = Calibrator(gateway, clients)

    def routes(self) -> list[Route]:
        """Return the routes to probe: one for each account and upstream model that some tenant may use."""
        snapshot = self.gateway.snapshot
        by_key: dict[str, Route] = {}
        for route in snapshot.all_routes:
            if route.kind.dialects.keys().isdisjoint(PROBED_DIALECTS):
                continue
            first = by_key.get(route.key)
            if first is None and snapshot.users(route):
                by_key[route.key] = route
            elif first and (first.kind is not route.kind or route.public_prefixes):  # Two names of one model differ.
                dialect_names = frozenset([*first.kind.dialects, *route.kind.dialects])
                kind = kind_serving(route.upstream.kind, route.upstream_model, dialect_names)
                prefixes = first.public_prefixes + route.public_prefixes
                by_key[route.key] = replace(first, kind=kind, public_prefixes=prefixes)
        return list(by_key.values())

    def due(self, route: Route) -> list[ProofTarget]:
        """Return the proofs that the background should run now on a route, most urgent first."""
        return self.planner.due(route)
