"""The long-lived parts of one gateway process."""

from collections.abc import Callable

from cachewall.isolation.isolation import Isolation
from cachewall.isolation.openings import Openings
from cachewall.proxy.alarms import Alarms
from cachewall.proxy.hit_monitor import HitMonitor
from cachewall.proxy.hold import Holds
from cachewall.state.state import State
from cachewall.state.traffic import TrafficLog
from cachewall.telemetry.telemetry import Telemetry
from cachewall.telemetry.watchdog import Watchdog
from cachewall.tenants.jwks import KeySets
from cachewall.tenants.snapshot import ConfigSnapshot
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.replicas import ReplicaPool


class Gateway:
    """What the request path, the probes and the admin port share. It holds them, and does nothing itself."""

    def __init__(self, snapshot: ConfigSnapshot, state: State, client: UpstreamClient, telemetry: Telemetry) -> None:
        self.state = state
        self.telemetry = telemetry
        self.draining: Callable[[], bool] = lambda: False
        self.watchdog = Watchdog()
        self.replica_pool = ReplicaPool(client.transport)
        self.key_sets = KeySets(client.transport.fetch)
        self.upstream_client = client
        self.sharing = client.sharing
        self.snapshot = snapshot
        self.probe_results = state.probe_results
        self.isolation = Isolation(self.probe_results, self.replica_pool, client)
        self.hits = HitMonitor(state)
        self.openings = Openings(state.exposure)
        self.traffic_log = TrafficLog(state.store, state.writer, telemetry.traffic)
        self.holds = Holds()
        self.alarms = Alarms(self.probe_results)

    @property
    def snapshot(self) -> ConfigSnapshot:
        """The configuration in force. A reload replaces it whole."""
        return self._snapshot

    @snapshot.setter
    def snapshot(self, snapshot: ConfigSnapshot) -> None:
        self._snapshot = snapshot
        self.upstream_client.queues.configure(snapshot.settings.upstreams)
        self.sharing.configure(snapshot.settings)
        self.state.limiter.budget_events.has_webhook = snapshot.settings.webhook is not None
