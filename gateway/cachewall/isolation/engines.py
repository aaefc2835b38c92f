"""Keeping track of each replica's engine: what it is, how many tokens it holds, and whether it has restarted."""

import asyncio
import time
from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from cachewall.isolation.engine_findings import Finding, findings_of
from cachewall.isolation.engine_reader import read_replica
from cachewall.isolation.fingerprints import account_fingerprint, digest
from cachewall.state.probe_results import Capacity, ProbeResults, Reading, Restart, key_of
from cachewall.upstreams.capacity import min_positive
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.replicas import Replica, ReplicaPool
from cachewall.upstreams.routes import Route
from cachewall.upstreams.tasks import BackgroundTasks
from cachewall.upstreams.transport import REFUSED, Endpoint
from cachewall.walls.door import Door
from cachewall_wire.errors import ApiError

READ_EVERY_S = 10.0
RECENT_S = 30.0  # An older reading no longer says which engine is there.

_RETRY_S = 2.0
_REPORT_AGAIN_S = 600.0  # between incident records of the same finding
_MAX_COUNTING_REPLICAS = 2
_MAX_COUNTING_WORKERS = 2  # of each replica
_NEVER_READ = Capacity({}, 0)
_NEVER_RESTARTED = Restart(0)


def replica_key(route: Route, replica: Replica) -> str:
    """Return the key under which readings and probe outcomes are stored for one model on one replica."""
    return key_of(replica.name, route.upstream_model)


class EngineMonitor:
    """Reads each replica's engine at intervals, and answers questions from the stored readings.

    Any process reads a replica whose stored reading is due, so none depends on another or on the store.
    """

    def __init__(self, probe_results: ProbeResults, replica_pool: ReplicaPool, client: UpstreamClient) -> None:
        self._probe_results = probe_results
        self._replica_pool = replica_pool
        self._client = client
        self._tasks = BackgroundTasks()
        self._tried_at: dict[str, float] = {}  # by `replica_key`
        self._incomplete_keys: set[str] = set()  # whose last reading failed, in whole or in part
        self._reported_at: dict[tuple[str, Finding], float] = {}  # by replica name and finding
        self._recorded_absences: set[Replica] = set()

    def capacity(self, route: Route, replica: Replica) -> Capacity:
        """Return what was last read of a replica, which is empty if it never was."""
        return self._probe_results.capacities.get(replica_key(route, replica), _NEVER_READ)

    def readings(self, route: Route, replica: Replica) -> list[Reading]:
        """Return the last readings of a replica and of each worker behind it."""
        return list(self.capacity(route, replica).readings.values())

    def door(self, route: Route, replicas: list[Replica], *, capped: bool = True) -> Door:
        """Return the longest request that all of these replicas can hold.

        With `capped`, a cap that the boundary probe has set counts too.
        """
        total_limits = [route.context_tokens]
        prompt_limits = []
        caps = []
        own_limits = []  # that the upstream checks by itself
        if not route.kind.capacity:
            own_limits.append(route.context_tokens)
        for replica in replicas:
            boundary = self._probe_results.boundaries.get(replica_key(route, replica))
            if capped and boundary is not None:
                caps.append(boundary.cap_tokens)
            for reading in self.readings(route, replica):
                total_limits += [reading.advertised_tokens, reading.pool_tokens]
                prompt_limits.append(reading.prompt_tokens)
                if not reading.truncates:
                    own_limits.append(reading.advertised_tokens)
        return Door(
            total_tokens=min_positive(total_limits + caps),
            prompt_tokens=min_positive(prompt_limits),
            refused_beyond=min_positive(own_limits) if route.kind.refuses_long_output else None,
            is_capped=any(caps),
        )

    def fingerprint(self, route: Route, replica: Replica) -> str | None:
        """Return a digest of the account and the engine, or None if the engine is not known just now.

        A proof counts only while this equals the fingerprint that it was made under.
        """
        if replica.engine_was_gone:
            return None
        capacity = self.capacity(route, replica)
        if route.kind.capacity and (not capacity.engine or _age_s(capacity) > RECENT_S):
            return None
        restart = self._last_restart(replica)
        return digest(account_fingerprint(route), replica.endpoint.url, capacity.engine, restart.at)

    def counting_endpoints(self, route: Route, replicas: list[Replica]) -> list[Endpoint]:
        """Return the servers to ask for a prompt's token count, best first.

        A router cannot count a chat, so its workers come before it.
        """
        least_busy = sorted(replicas, key=lambda replica: (not replica.healthy, replica.open_requests))
        endpoints = []
        for replica in least_busy[:_MAX_COUNTING_REPLICAS]:
            capacity = self.capacity(route, replica)
            workers = [Endpoint(url) for url in capacity.workers if url in capacity.readings]
            endpoints += workers[:_MAX_COUNTING_WORKERS]
            endpoints.append(replica.endpoint)
        return endpoints

    def start_due(self, routes: Iterable[Route]) -> list[asyncio.Task[None]]:
        """Start each reading that is due. Nothing waits for them, so a silent replica delays no other's."""
        tasks = []
        for route in routes:
            for replica in self._replica_pool.replicas(route):
                self._record_absence(replica)
                if not route.kind.capacity:  # Nothing can be read of it, so only a new proof shows what has come back.
                    self._end_absence(replica)
                elif self._is_due(route, replica):
                    task = self._tasks.start(replica_key(route, replica), partial(self._read, route, replica))
                    if task is not None:
                        tasks.append(task)
        return tasks

    async def read_due(self, routes: Iterable[Route], timeout_s: float | None = None) -> None:
        """Start each reading that is due, and wait for them. Those that outlast the timeout go on."""
        tasks = self.start_due(routes)
        if tasks:
            await asyncio.wait(tasks, timeout=timeout_s)

    async def aclose(self) -> None:
        """Cancel the readings that are under way."""
        await self._tasks.aclose()

    def _is_due(self, route: Route, replica: Replica) -> bool:
        key = replica_key(route, replica)
        if key not in self._tried_at:  # The engine may have changed while no process was running.
            return True
        if time.monotonic() - self._tried_at[key] < min(_RETRY_S, READ_EVERY_S):
            return False
        is_old = _age_s(self.capacity(route, replica)) >= READ_EVERY_S
        return is_old or replica.engine_was_gone or key in self._incomplete_keys

    async def _read(self, route: Route, replica: Replica) -> None:
        """Read a replica, and store what it says or that it has gone away."""
        key = replica_key(route, replica)
        try:
            reading = await read_replica(self._client, route, replica, previous=self.capacity(route, replica))
        except ApiError as error:
            self._incomplete_keys.add(key)
            if error.cause == REFUSED:
                replica.engine_was_gone = True
            self._record_absence(replica)
            return
        finally:
            self._tried_at[key] = time.monotonic()

        if reading.is_complete:
            self._incomplete_keys.discard(key)
        else:
            self._incomplete_keys.add(key)
        self._probe_results.capacities.put(key, reading.capacity)
        self._record_start(replica, reading.capacity)
        self._record_absence(replica)
        if replica.healthy or not route.kind.health_path:
            self._end_absence(replica)
        self._report_findings(route, replica, reading.capacity)

    def _last_restart(self, replica: Replica) -> Restart:
        return self._probe_results.restarts.get(replica.name, _NEVER_RESTARTED)

    def _record_absence(self, replica: Replica) -> None:
        """Count a replica that has been away as restarted, once for each absence. That ends its proofs."""
        if replica.engine_was_gone and replica not in self._recorded_absences:
            self._recorded_absences.add(replica)
            self._probe_results.restarts.put(replica.name, replace(self._last_restart(replica), at=time.time()))

    def _end_absence(self, replica: Replica) -> None:
        replica.engine_was_gone = False
        self._recorded_absences.discard(replica)

    def _record_start(self, replica: Replica, capacity: Capacity) -> None:
        """Count a replica as restarted if one of its servers reports a later start than any before.

        An earlier start does not count, so that several servers behind one address do not look like restarts.
        """
        # An engine may give an integer. Fingerprints have its `repr`, which must be that of the stored float.
        started = float(max(reading.started for reading in capacity.readings.values()))
        if started > self._last_restart(replica).started + 1:
            self._probe_results.restarts.put(replica.name, Restart(at=started, started=started))

    def _report_findings(self, route: Route, replica: Replica, capacity: Capacity) -> None:
        """Record an incident for each fault that the reading shows, unless one was recorded lately."""
        now = time.monotonic()
        self._reported_at = {key: at for key, at in self._reported_at.items() if now - at < _REPORT_AGAIN_S}
        incidents = self._probe_results.incidents
        for finding in findings_of(route, capacity):
            if (replica.name, finding) not in self._reported_at:
                self._reported_at[replica.name, finding] = now
                incidents.record(finding.kind, replica.name, route.model, finding.detail, finding.fix)


def _age_s(capacity: Capacity) -> float:
    """Return how far a reading's time is from now. One from the future is no more use than one from the past."""
    return abs(time.time() - capacity.at)
