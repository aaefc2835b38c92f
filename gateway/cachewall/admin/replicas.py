"""Each replica's state, sizes and probes, as plain data."""

import msgspec

from cachewall.admin.asked_probes import latest_asked_probe
from cachewall.admin.figures import Figures
from cachewall.dialects.json_values import Json
from cachewall.isolation.engines import replica_key
from cachewall.proxy.gateway import Gateway
from cachewall.telemetry.traffic import Sums
from cachewall.upstreams.capacity import min_positive
from cachewall.upstreams.replicas import Replica
from cachewall.upstreams.routes import Route

STATES = ("quarantined", "down", "failing", "unknown", "healthy")  # worst first

_FAILING_SHARE = 0.2


def replica_rows(gateway: Gateway, figures: Figures) -> list[Json]:
    """Return a row for each upstream model on each replica, worst first."""
    rows = {}
    for route in gateway.snapshot.all_routes:
        for replica in gateway.replica_pool.replicas(route):
            key = replica_key(route, replica)
            if key not in rows:
                rows[key] = _row(gateway, route, replica, key) | _state(gateway, route, replica, figures)
    return sorted(rows.values(), key=lambda row: (STATES.index(row["state"]), row["replica"]))


def is_failing(recent: Sums) -> bool:
    """Return whether so many of some requests or attempts have failed that an operator should look."""
    return recent.failed > 0 and recent.failed >= _FAILING_SHARE * recent.requests


def _state(gateway: Gateway, route: Route, replica: Replica, figures: Figures) -> Json:
    """Return a replica's state and its recent attempts. It is healthy only by a health check or a recent answer."""
    recent = figures.recent_by_replica.get(replica.name, Sums())
    if replica.name in gateway.probe_results.quarantines:
        state = "quarantined"
    elif not replica.healthy:
        state = "down"
    elif is_failing(recent):
        state = "failing"
    elif route.kind.health_path or recent.requests > recent.failed:
        state = "healthy"
    else:
        state = "unknown"
    counts = {"attempts": recent.requests, "failed": recent.failed, "last_error": recent.last_error or None}
    return {"state": state, "recent": counts if figures.is_known else None}


def _row(gateway: Gateway, route: Route, replica: Replica, key: str) -> Json:
    probe_results = gateway.probe_results
    engines = gateway.isolation.engines
    readings = engines.readings(route, replica)
    advertised = [reading.advertised_tokens for reading in readings if reading.advertised_tokens]
    return {
        "replica": replica.name,
        "model": route.model,
        "kind": route.upstream.kind,
        "healthy": replica.healthy,
        "open_requests": replica.open_requests,
        "advertised_tokens": max(advertised, default=None),
        "pool_tokens": min_positive(reading.pool_tokens for reading in readings),
        "door_tokens": engines.door(route, [replica]).total_tokens,
        "quarantine": msgspec.to_builtins(probe_results.quarantines.get(replica.name)),
        "canary": msgspec.to_builtins(probe_results.canaries.get(key)),
        "boundary": msgspec.to_builtins(probe_results.boundaries.get(key)),
        "asked_probe": msgspec.to_builtins(latest_asked_probe(probe_results, replica.name)),
    }
