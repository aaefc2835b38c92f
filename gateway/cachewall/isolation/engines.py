"""Reading each replica's engine again and again: what it is, what it holds, and whether it has restarted."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from functools import partial
from hashlib import sha256
from typing import NamedTuple

from msgspec.structs import replace

from cachewall.state.facts import Capacity, Facts, Reading, Restart, key_of
from cachewall.upstreams.capacity import READERS, Server, has_handoff_faults, least
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.fleet import Fleet, Replica
from cachewall.upstreams.routes import Route
from cachewall.upstreams.tasks import Tasks
from cachewall.upstreams.transport import REFUSED, Endpoint
from cachewall.walls.door import Door
from cachewall_wire.errors import ApiError

READ_EVERY_S = 10.0
RECENT_S = 30.0  # An older reading no longer says which engine is there.

_RETRY_S = 2.0
_RESTATE_S = 600.0  # between records of one finding
_NEVER_READ = Capacity({}, 0)


class Finding(NamedTuple):
    kind: str
    detail: str
    fix: str


class Engines:
    """Any process reads a replica whose stored reading is due, so none depends on another or on the store."""

    def __init__(self, facts: Facts, fleet: Fleet, client: UpstreamClient) -> None:
        self._facts = facts
        self._fleet = fleet
        self._client = client
        self._tasks = Tasks()
        self._tried_at: dict[str, float] = {}
        self._incomplete: set[str] = set()
        self._reported: dict[tuple[str, Finding], float] = {}
        self._noted_away: set[Replica] = set()

    def capacity(self, route: Route, replica: Replica) -> Capacity:
        return self._facts.capacities.get(key_of(replica.name, route.upstream_model), _NEVER_READ)

    def readings(self, route: Route, replica: Replica) -> list[Reading]:
        return list(self.capacity(route, replica).readings.values())

    def door(self, route: Route, replicas: list[Replica], *, capped: bool = True) -> Door:
        readings = [reading for replica in replicas for reading in self.readings(route, replica)]
        boundaries = [self._facts.boundaries.get(key_of(replica.name, route.upstream_model)) for replica in replicas]
        totals = [route.context_tokens, *(boundary.cap_tokens for boundary in boundaries if boundary and capped)]
        totals += [tokens for reading in readings for tokens in (reading.advertised_tokens, reading.pool_tokens)]
        return Door(least(totals), least(reading.prompt_tokens for reading in readings))

    def fingerprint(self, route: Route, replica: Replica) -> str | None:
        """A digest of the account and the engine, which a proof must share. None if the engine is not known now."""
        capacity = self.capacity(route, replica)
        is_read = capacity.engine and abs(time.time() - capacity.at) <= RECENT_S
        if replica.was_away or (route.kind.capacity and not is_read):
            return None
        restart = self._facts.restarts.get(replica.name, Restart(0))
        return digest(account_fingerprint(route), replica.endpoint.url, capacity.engine, restart.at)

    def counting_endpoints(self, route: Route, replicas: list[Replica]) -> list[Endpoint]:
        """Where to count a prompt, best first. A router cannot count a chat, so its workers come before it."""
        endpoints = []
        for replica in sorted(replicas, key=lambda one: (not one.healthy, one.open_requests))[:2]:
            capacity = self.capacity(route, replica)
            endpoints += [Endpoint(url) for url in capacity.workers if url in capacity.readings][:2]
            endpoints.append(replica.endpoint)
        return endpoints

    def start_due(self, routes: Iterable[Route]) -> list[asyncio.Task[None]]:
        """Start each reading that is due. Nothing waits for them, so a silent replica delays no other's."""
        tasks = []
        for route in routes:
            for replica in self._fleet.replicas(route):
                self._note_absence(replica)
                key = key_of(replica.name, route.upstream_model)
                if not route.kind.capacity:  # Nothing can be read of it, so only a new proof shows what has come back.
                    self._note_return(replica)
                elif self._is_due(route, replica, key):
                    tasks.append(self._tasks.start(key, partial(self._read, route, replica, key)))
        return [task for task in tasks if task]

    async def read_due(self, routes: Iterable[Route], timeout_s: float | None = None) -> None:
        if tasks := self.start_due(routes):
            await asyncio.wait(tasks, timeout=timeout_s)

    async def aclose(self) -> None:
        await self._tasks.aclose()

    def _is_due(self, route: Route, replica: Replica, key: str) -> bool:
        """A process reads each replica once itself, since the engine may have changed while none was running."""
        if key not in self._tried_at:
            return True
        if time.monotonic() - self._tried_at[key] < min(_RETRY_S, READ_EVERY_S):
            return False
        is_old = abs(time.time() - self.capacity(route, replica).at) >= READ_EVERY_S
        return is_old or replica.was_away or key in self._incomplete

    def _note_absence(self, replica: Replica) -> None:
        if replica.was_away and replica not in self._noted_away:
            self._noted_away.add(replica)
            earlier = self._facts.restarts.get(replica.name, Restart(0))
            self._facts.restarts.put(replica.name, replace(earlier, at=time.time()))

    def _note_return(self, replica: Replica) -> None:
        replica.was_away = False
        self._noted_away.discard(replica)

    async def _read(self, route: Route, replica: Replica, key: str) -> None:
        try:
            await self._read_servers(route, replica, key)
        except ApiError as error:
            self._incomplete.add(key)
            replica.was_away = replica.was_away or error.cause == REFUSED
            self._note_absence(replica)
        finally:
            self._tried_at[key] = time.monotonic()

    async def _read_servers(self, route: Route, replica: Replica, key: str) -> None:
        """Raises if the replica itself does not answer."""
        before, read = self.capacity(route, replica), READERS[route.kind.capacity or ""]
        front = Server(self._client, route, replica.endpoint, [])
        fresh: dict[str, Reading | None] = {replica.endpoint.url: await read(front)}
        is_router, workers = await _behind(front, replica, before)
        servers = [Server(self._client, route, Endpoint(url), []) for url in workers]
        fresh |= zip(workers, await asyncio.gather(*map(_read_worker, servers)), strict=True)

        self._incomplete.discard(key)
        if None in fresh.values() or any(server.failed for server in (front, *servers)):
            self._incomplete.add(key)
        merged = {url: _merged(before.readings.get(url), new) for url, new in fresh.items()}
        readings = {url: reading for url, reading in merged.items() if reading}
        engine = digest([(url, one and (one.version, one.model, one.advertised_tokens)) for url, one in fresh.items()])
        is_known = any(one and (one.version or one.model) for one in fresh.values())
        capacity = Capacity(readings, time.time(), engine if is_known else "", is_router, workers)
        self._facts.capacities.put(key, capacity)
        self._note_start(replica, max(reading.started for reading in readings.values()))
        self._note_absence(replica)
        if replica.healthy or not route.kind.health_path:
            self._note_return(replica)
        self._report(route, replica, capacity)

    def _note_start(self, replica: Replica, started: float) -> None:
        """Only a later start counts, so that several servers behind one address do not look like restarts."""
        earlier = self._facts.restarts.get(replica.name, Restart(0))
        if started > earlier.started + 1:
            self._facts.restarts.put(replica.name, Restart(started, started))

    def _report(self, route: Route, replica: Replica, capacity: Capacity) -> None:
        now = time.monotonic()
        self._reported = {key: at for key, at in self._reported.items() if now - at < _RESTATE_S}
        for finding in findings(route, capacity):
            if (replica.name, finding) not in self._reported:
                self._reported[replica.name, finding] = now
                self._facts.incidents.record(finding.kind, replica.name, route.model, finding.detail, finding.fix)


def account_fingerprint(route: Route) -> str:
    upstream = route.upstream
    key = route.api_key and sha256(route.api_key.value.encode()).hexdigest()[:4]  # too little to test a guess by
    return digest(upstream.kind, key, upstream.entra, upstream.api_version, upstream.allow_fields)


def digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:16]


def hides_workers(capacity: Capacity) -> bool:
    """Whether this is a router of which no worker has been read."""
    return capacity.router and not any(url in capacity.readings for url in capacity.workers)


def findings(route: Route, capacity: Capacity) -> Iterator[Finding]:
    readings = list(capacity.readings.values())
    advertised = max((reading.advertised_tokens or 0 for reading in readings), default=0)
    if (pool := least(reading.pool_tokens for reading in readings)) and pool < advertised:
        detail = f"it advertises {advertised} tokens and holds {pool}; the door admits only what it holds"
        yield Finding("short_pool", detail, "lower the engine's context length, or give it more memory")
    if any(reading.truncates for reading in readings):
        yield Finding("silent_truncation", "it shortens a long prompt and answers 200", "drop --allow-auto-truncate")
    if route.upstream.kind == "sglang" and (faulty := [one.version for one in readings if has_handoff_faults(one)]):
        detail = f"SGLang {faulty[0]} can give one request's KV pages to another when prefill and decode are split"
        yield Finding("known_fault", detail, "upgrade every worker to 0.5.23 or later")
    if hides_workers(capacity) and not route.context_tokens:
        detail = "it is a router, and none of its workers can be read, so the door does not know what they hold"
        fix = "list their HTTP addresses in the replica's `workers`, or set the model's `context_tokens`"
        yield Finding("unread_workers", detail, fix)


async def _behind(front: Server, replica: Replica, before: Capacity) -> tuple[bool, tuple[str, ...]]:
    """Whether the replica is a router, and the URLs of its workers."""
    if replica.workers:
        return True, tuple(url.rstrip("/") for url in replica.workers)
    listed = await front.workers() if front.route.kind.has_routers else None
    if listed is None:
        return (before.router, before.workers) if "/workers" in front.failed else (False, ())
    # A tenant's own server must not be able to send the gateway to other addresses.
    is_tenants_own = front.route.replicas != front.route.upstream.urls
    return True, () if is_tenants_own else tuple(listed)


async def _read_worker(server: Server) -> Reading | None:
    try:
        reading = await READERS[server.route.kind.capacity or ""](server)
    except ApiError:
        return None
    return reading if reading.advertised_tokens or reading.pool_tokens else None


def _merged(old: Reading | None, new: Reading | None) -> Reading | None:
    """What cannot be read this time keeps its last value, so that the door stays."""
    if old is None or new is None:
        return new or old
    new = replace(new, version=new.version or old.version, model=new.model or old.model)
    if old.pool_tokens and not new.pool_tokens:
        return replace(old, version=new.version, model=new.model, started=new.started)
    return replace(new, advertised_tokens=new.advertised_tokens or old.advertised_tokens)
