"""Acting on someone else's canary in the reply to a probe."""

import time

from cachewall.proxy.gateway import Gateway
from cachewall.state.incidents import GATEWAY
from cachewall.state.probe_results import Quarantine
from cachewall.upstreams.replicas import Replica
from cachewall.upstreams.routes import Route
from cachewall.walls.canary import CanaryMatch
from cachewall.walls.partition import Partition


def report_foreign_canaries(gateway: Gateway, route: Route, replica: Replica, matches: list[CanaryMatch]) -> None:
    """Record an incident, and quarantine the replica if one of the canaries was another probe's.

    Only a probe's own canary quarantines, because no tenant can know one.
    """
    partitions = [Partition.widest(policy) for policy in gateway.snapshot.config.policies.values()]
    owners: list[str] = []
    for match in matches:
        if not match.from_probe:
            owners += match.owners(partitions)

    incidents = gateway.probe_results.incidents
    was_in_service = replica.name not in gateway.probe_results.quarantines
    if any(match.from_probe for match in matches):
        incidents.close_ended_quarantines(replica.name)
        gateway.probe_results.quarantines.put(replica.name, Quarantine("a probe's canary crossed", time.time()))
        kind = "canary_crossed"
        detail = "a probe's reply held another probe's canary"
        fix = "find out whom it served, mend it and release it"
    else:
        kind = "foreign_canary"
        detail = "a probe's reply held a tenant's canary"
        fix = "no tenant can cause this, so take the replica out of service"
    incidents.record(kind, replica.name, route.model, detail, fix, owners=owners)
    if was_in_service and kind == "canary_crossed":
        for incident in incidents.unresolved(replica.name):
            incidents.add_step(
                incident, GATEWAY, "The replica was quarantined, since a probe found it mixing up replies."
            )
