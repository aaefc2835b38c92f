"""Forgetting the probe results that concern past days, and replicas that are long gone."""

from collections.abc import Callable, Collection
from typing import TypeVar

from cachewall.isolation.forms_in_use import TENANT_USE_S
from cachewall.state.mirror import MirroredCollection
from cachewall.state.probe_results import ProbeResults
from cachewall.state.records import day_of

_KEEP_S = 8 * 86400

Record = TypeVar("Record")


def forget_old_results(results: ProbeResults, replica_names: Collection[str], now: float) -> None:
    """Delete the records that no longer matter. Quarantines, caps and broken proofs stay, however old they are."""
    cutoff = now - _KEEP_S
    today = day_of(now)
    _delete_where(results.probe_tokens, lambda key, _: key.partition("\t")[0] < today)
    _delete_where(results.in_use, lambda _, used_at: used_at < cutoff)
    _delete_where(results.forms_in_use, lambda _, used_at: used_at < now - TENANT_USE_S)
    _delete_where(results.restarts, lambda name, restart: restart.at < cutoff and name not in replica_names)
    _delete_where(results.suspicions, lambda _, suspicion: suspicion.at < cutoff)
    _delete_where(results.unexplained_hits, lambda _, hit: hit.at < cutoff)
    _delete_where(results.proofs, lambda _, proof: proof.expires < cutoff and proof.verdict != "broken")
    _delete_where(results.capacities, lambda _, capacity: capacity.at < cutoff)
    _delete_where(results.canaries, lambda _, outcome: outcome.at < cutoff)
    _delete_where(results.boundaries, lambda _, outcome: outcome.at < cutoff and not outcome.cap_tokens)
    _delete_where(results.asked_probes, lambda _, probe: probe.at < cutoff)
    incidents = results.incidents
    _delete_where(incidents.steps, lambda _, step: step.time < cutoff and step.incident not in incidents.collection)
    _delete_where(results.deliveries, lambda key, _: key not in incidents.collection and key not in incidents.steps)


def _delete_where(records: MirroredCollection[Record], is_obsolete: Callable[[str, Record], bool]) -> None:
    for key, record in list(records.items()):
        if is_obsolete(key, record):
            records.delete(key)
