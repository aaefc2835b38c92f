"""Running the probes for an engine's faults, the canary and the boundary probe, and acting on what they find."""

import time

from cachewall.isolation.engines import replica_key
from cachewall.probes import boundary_probe, canary_probe
from cachewall.probes.budget import Purpose
from cachewall.probes.client_factory import ProbeClientFactory
from cachewall.probes.foreign_canaries import report_foreign_canaries
from cachewall.proxy.gateway import Gateway
from cachewall.state.probe_results import ProbeOutcome
from cachewall.upstreams.replicas import Replica
from cachewall.upstreams.routes import Route

_THOROUGH_ROUNDS = 4


class FaultProbeRunner:
    """Runs the canary and boundary probes, stores their outcomes, and quarantines a replica or caps its door."""

    def __init__(self, gateway: Gateway, clients: ProbeClientFactory) -> None:
        self._gateway = gateway
        self._probe_results = gateway.probe_results
        self._clients = clients

    async def probe_canaries(
        self,
        route: Route,
        replica: Replica,
        purpose: Purpose,
        dialect: str | None = None,
        *,
        intrusive: bool = False,
        is_thorough: bool = False,
    ) -> ProbeOutcome:
        """Look for one request's text in the reply to another."""
        if dialect is None:
            dialect = self._clients.dialects(route, replica)[0]
        client = self._clients.create(route, replica, dialect, purpose)
        rounds = _THOROUGH_ROUNDS if is_thorough or purpose == "suspicion" else 1
        async with self._clients.engine_lock(route, replica):
            result = await canary_probe.look_for_crossing(client, rounds, intrusive=intrusive)
        outcome = ProbeOutcome(result.result, result.evidence, time.time())
        self._probe_results.canaries.put(replica_key(route, replica), outcome)
        if result.foreign_canaries:
            report_foreign_canaries(self._gateway, route, replica, result.foreign_canaries)
        return outcome

    async def probe_boundary(
        self, route: Route, replica: Replica, purpose: Purpose, *, intrusive: bool = False
    ) -> ProbeOutcome:
        """Send prompts of rising sizes, and cap the door at the last good size if a larger one is not really read.

        A cap stays until the operator lifts it, or an intrusive sweep, which goes past it, finds nothing.
        """
        engines = self._gateway.isolation.engines
        pool_known = any(reading.pool_tokens for reading in engines.readings(route, replica))
        client = self._clients.create(route, replica, self._clients.dialects(route, replica)[0], purpose)
        door = engines.door(route, [replica], capped=not intrusive)
        result = await boundary_probe.sweep(client, door, pool_known=pool_known, intrusive=intrusive)

        key = replica_key(route, replica)
        previous = self._probe_results.boundaries.get(key)
        outcome = ProbeOutcome(result.result, result.evidence, time.time(), result.cap_tokens)
        lifts_cap = intrusive and result.complete
        if result.cap_tokens:
            detail = describe_cap(outcome)
            self._probe_results.incidents.record("boundary", replica.name, route.model, detail, "mend the engine")
        elif previous is not None and previous.cap_tokens and not lifts_cap:
            evidence = f"{result.evidence}; an earlier sweep failed beyond that"
            outcome = ProbeOutcome("capped", evidence, time.time(), previous.cap_tokens)
        self._probe_results.boundaries.put(key, outcome)
        return outcome


def describe_cap(outcome: ProbeOutcome) -> str:
    """Say why a boundary probe capped the door, and where."""
    return f"{outcome.evidence}; the door is capped at {outcome.cap_tokens}"
