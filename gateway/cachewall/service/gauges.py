"""The gauges that show a running gateway's state. Each is read when the metrics are collected."""

import time
from collections import Counter
from collections.abc import Callable

from cachewall.admin.tenants import GaugeReadings, LevelGauge
from cachewall.proxy.gateway import Gateway
from cachewall.upstreams.replicas import Replica

_DAY_S = 86400


def add_gauges(gateway: Gateway, levels: LevelGauge) -> None:
    """Register all gauges with the gateway's telemetry."""
    telemetry = gateway.telemetry
    state = gateway.state
    probe_results = gateway.probe_results

    def single(name: str, description: str, read: Callable[[], int]) -> None:
        telemetry.gauge(name, description, lambda: [(int(read()), {})])

    def per_replica(name: str, description: str, read: Callable[[Replica], int]) -> None:
        def readings() -> GaugeReadings:
            return [(int(read(replica)), {"replica": replica.name}) for replica in gateway.replica_pool]

        telemetry.gauge(name, description, readings)

    def is_quarantined(replica: Replica) -> bool:
        return replica.name in probe_results.quarantines

    def recent_incidents() -> GaugeReadings:
        since = time.time() - _DAY_S
        incidents = probe_results.incidents.newest_first()
        counts = Counter(incident.kind for incident in incidents if incident.last_time > since)
        return [(count, {"kind": kind}) for kind, count in counts.items()]

    def unresolved_incidents() -> GaugeReadings:
        counts = Counter(dict.fromkeys((incident.kind for incident in probe_results.incidents.newest_first()), 0))
        counts.update(incident.kind for incident in probe_results.incidents.unresolved())
        return [(count, {"kind": kind}) for kind, count in counts.items()]

    def is_config_valid() -> bool:
        return not gateway.snapshot.config.problems

    def broken_policies() -> GaugeReadings:
        tenants = {each.tenant for each in gateway.snapshot.config.problems if each.tenant}
        return [(1, {"tenant": tenant}) for tenant in tenants]

    def queued_requests() -> GaugeReadings:
        return [(count, {"upstream": name}) for name, count in gateway.upstream_client.queues.waiting().items()]

    single("state.up", "Whether the state store answers", lambda: state.failure is None)
    single("config.valid", "Whether all files and managed tenants are in force as written", is_config_valid)
    telemetry.gauge("policy.broken", "Tenants whose policy is not in force as written", broken_policies)
    single("ledger.waiting_records", "Requests that the store has yet to take", lambda: state.ledger.waiting)
    single("ledger.dropped_records", "Request records lost to a long outage", lambda: state.ledger.dropped_records)
    single("hold.bytes", "Held in memory", lambda: gateway.holds.total_bytes)
    single("memory.bytes", "Counted for requests and replies", lambda: gateway.sharing.memory.used_bytes)
    single("memory.held_bytes", "Counted for held replies", lambda: gateway.sharing.held_memory.used_bytes)
    single("memory.limit_bytes", "The budget for requests and replies", lambda: gateway.sharing.memory.total_bytes)
    single("tenants", "Policies in force", lambda: len(gateway.snapshot.config.policies))
    per_replica("replica.up", "Whether a replica is healthy", lambda replica: replica.healthy)
    per_replica("replica.open_requests", "Requests at a replica", lambda replica: replica.open_requests)
    per_replica("replica.quarantined", "Whether a replica is in quarantine", is_quarantined)
    telemetry.gauge("queue.requests", "Requests that wait for a turn at an upstream", queued_requests)
    telemetry.gauge("incidents", "Of the last day", recent_incidents)
    telemetry.gauge("incidents.unresolved", "Those that are open or acknowledged", unresolved_incidents)
    telemetry.gauge("isolation", "Each tenant's level on each model, as the console shows it", levels.readings)
