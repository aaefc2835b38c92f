"""What an operator does about a replica or an incident, for the commands and the admin API alike.

Each function changes this process's copy of the probe results. Its caller writes that to the store.
"""

import asyncio
import time

from cachewall.probes.on_demand import Results
from cachewall.probes.prober import Prober
from cachewall.state.incidents import QUARANTINE_KINDS, Incident
from cachewall.state.probe_results import ProbeResults, Quarantine
from cachewall.telemetry.logs import fields, log
from cachewall_wire.errors import ApiError

RETESTED_KINDS = ("broken_", "short_pool", "silent_truncation", "known_fault", "unread_workers")  # by how they start

_RELEASE_PROBE_TIMEOUT_S = 300


class RefusedError(ApiError):
    """What was asked cannot be done as things stand."""

    def __init__(self, message: str) -> None:
        super().__init__("conflict", message, status=409)


def quarantine(probe_results: ProbeResults, replica: str, who: str, reason: str) -> None:
    """Take a replica out of service. One that is out already keeps its first reason."""
    incidents = probe_results.incidents
    if replica not in probe_results.quarantines:
        incidents.close_ended_quarantines(replica)
        now = time.time()
        probe_results.quarantines.put(replica, Quarantine(reason, now))
        incidents.record("quarantine", replica, "", reason, "mend the replica", subject=str(now))
    for incident in incidents.unresolved(replica):
        incidents.add_step(incident, who, "The replica was quarantined.", "acknowledged")
    log.warning("a replica was quarantined", extra=fields(replica=replica, who=who, reason=reason))


async def release(prober: Prober, replica: str, who: str, *, force: bool) -> str:
    """Put a replica back into service if a canary probe is clean, and return what happened. Raises `RefusedError`."""
    probe_results = prober.gateway.probe_results
    incidents = probe_results.incidents
    what = "The replica was released by force, with no probe."
    if not force:
        before = probe_results.quarantines.get(replica)
        obstacle = await _obstacle_to_release(prober, replica)
        if obstacle is None and probe_results.quarantines.get(replica) != before:
            obstacle = "its quarantine changed during the probe"
        if obstacle:
            for incident in incidents.unresolved(replica):
                incidents.add_step(incident, who, f"The replica was not released: {obstacle}.")
            log.warning("a replica was not released", extra=fields(replica=replica, who=who, reason=obstacle))
            raise RefusedError(f"{replica} stays in quarantine: {obstacle}. Mend that, or release it by force.")
        what = "The replica was released after a clean probe."

    for incident in incidents.unresolved(replica):
        is_over = incident.kind in QUARANTINE_KINDS or (incident.kind == "foreign_canary" and not force)
        incidents.add_step(incident, who, what, "resolved" if is_over else None)
    probe_results.quarantines.delete(replica)
    log.warning("a replica was released", extra=fields(replica=replica, who=who, forced=force))
    return what


async def _obstacle_to_release(prober: Prober, name: str) -> str | None:
    """Run the canary probe on each of a replica's models, and return why that is not clean, if it is not."""
    gateway = prober.gateway
    targets = [
        (route, replica)
        for route in prober.routes()
        for replica in gateway.replica_pool.replicas(route)
        if replica.name == name
    ]
    if not targets:
        return "it has no model that a probe can try"
    try:
        async with asyncio.timeout(_RELEASE_PROBE_TIMEOUT_S):
            for route, replica in targets:
                outcome = await prober.faults.probe_canaries(route, replica, "asked", is_thorough=True)
                if outcome.result != "clean":
                    return f"the canary probe of {route.model} gave `{outcome.result}` ({outcome.evidence})"
    except TimeoutError:
        return f"the canary probe took over {_RELEASE_PROBE_TIMEOUT_S} s"
    return None


def lift_caps(probe_results: ProbeResults, replica: str, who: str) -> None:
    """Forget the caps on a replica's door, and resolve their incidents."""
    for incident in probe_results.incidents.unresolved(replica):
        if incident.kind == "boundary":
            probe_results.incidents.add_step(incident, who, "The cap on the door was lifted.", "resolved")
    for key in probe_results.caps_on(replica):
        probe_results.boundaries.delete(key)
    log.warning("a replica's caps were lifted", extra=fields(replica=replica, who=who))


def acknowledge(probe_results: ProbeResults, incident: Incident, who: str, note: str) -> None:
    """Record that somebody is dealing with an incident. Raises `RefusedError`."""
    if probe_results.incidents.state_of(incident) == "resolved":
        raise RefusedError(f"The incident {incident.id} is resolved already.")
    probe_results.incidents.add_step(incident, who, _with_note("Acknowledged", note), "acknowledged")


def resolve(probe_results: ProbeResults, incident: Incident, who: str, note: str) -> None:
    """End an incident, unless it has ended. Raises `RefusedError`."""
    if probe_results.incidents.state_of(incident) == "resolved":
        return
    if incident.kind in QUARANTINE_KINDS:
        raise RefusedError(f"The incident {incident.id} ends when {incident.replica} is released from quarantine.")
    probe_results.incidents.add_step(incident, who, _with_note("Resolved", note), "resolved")


def note_probe(probe_results: ProbeResults, results: Results, who: str) -> None:
    """Add the results of a full probe to its replicas' incidents, and resolve those that it shows to be over."""
    for replica in {row["replica"] for row in results.capacity}:
        own = results.of_replica(replica)
        is_clean = own.status == 0
        for incident in probe_results.incidents.unresolved(replica):
            tried = own.proofs if incident.kind.startswith("broken_") else own.capacity
            was_model_tried = any(row["model"] == incident.model for row in tried)
            is_over = is_clean and was_model_tried and incident.kind.startswith(RETESTED_KINDS)
            probe_results.incidents.add_step(incident, who, f"Probed. {own.summary}", "resolved" if is_over else None)


def _with_note(word: str, note: str) -> str:
    return f"{word}: {note}" if note else f"{word}."
