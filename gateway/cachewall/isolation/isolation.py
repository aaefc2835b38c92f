"""All that one process knows of its routes' isolation, put together."""

from cachewall.isolation.deadlines import DeadlineCurves
from cachewall.isolation.engines import EngineMonitor
from cachewall.isolation.forms_in_use import FormsInUse
from cachewall.isolation.route_statuses import RouteStatuses
from cachewall.state.probe_results import ProbeResults
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.replicas import ReplicaPool


class Isolation:
    """Holds the engines' readings, the routes' statuses, the hold's deadlines and the forms of request in use."""

    def __init__(self, probe_results: ProbeResults, replica_pool: ReplicaPool, client: UpstreamClient) -> None:
        self.engines = EngineMonitor(probe_results, replica_pool, client)
        self.statuses = RouteStatuses(probe_results, replica_pool, self.engines)
        self.deadlines = DeadlineCurves(probe_results, replica_pool, self.engines)
        self.forms_in_use = FormsInUse(probe_results)
