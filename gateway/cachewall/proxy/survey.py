"""Keeping each replica's capacity up to date, and raising what is wrong with it."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from cachewall.state.facts import Capacity, Facts, Reading, key_of
from cachewall.upstreams.capacity import READERS, Server, has_handoff_faults, least
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.fleet import Fleet, Replica
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import Endpoint
from cachewall_wire.errors import ApiError

READ_EVERY_S = 30.0

_RETRY_S = 2.0
_RESTATE_S = 600.0  # an unchanged reading is stored again only this often


class Finding(NamedTuple):
    kind: str
    detail: str
    fix: str


class Survey:
    def __init__(self, facts: Facts, fleet: Fleet, client: UpstreamClient) -> None:
        self._facts = facts
        self._fleet = fleet
        self._client = client
        self._due: dict[str, float] = {}
        self._reading: dict[str, asyncio.Task[None]] = {}

    async def refresh(self, routes: Iterable[Route], *, known_too: bool) -> None:
        """Read each replica that is due. Without `known_too`, only those that nobody has read yet."""
        tasks = [
            task
            for route in routes
            if route.kind.capacity
            for replica in self._fleet.replicas(route)
            if (known_too or key_of(replica.name, route.upstream_model) not in self._facts.capacities)
            and (task := self._start(route, replica))
        ]
        if tasks:
            await asyncio.wait(tasks)

    async def aclose(self) -> None:
        for task in (tasks := list(self._reading.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _start(self, route: Route, replica: Replica) -> asyncio.Task[None] | None:
        key = key_of(replica.name, route.upstream_model)
        if key not in self._reading and time.monotonic() >= self._due.get(key, 0):
            self._reading[key] = asyncio.create_task(self._read(route, replica, key))
            self._reading[key].add_done_callback(lambda _: self._reading.pop(key))
        return self._reading.get(key)

    async def _read(self, route: Route, replica: Replica, key: str) -> None:
        endpoints = [replica.endpoint, *(Endpoint(url.rstrip("/")) for url in replica.workers)]
        servers = [Server(self._client, route, endpoint, []) for endpoint in endpoints]
        fresh = await asyncio.gather(*map(_read_one, servers))
        whole = all(fresh) and not any(server.failed for server in servers)
        self._due[key] = time.monotonic() + (READ_EVERY_S if whole else _RETRY_S)
        before = self._facts.capacities.get(key, Capacity({}, 0))
        merged = {
            one.url: _merged(before.readings.get(one.url), new) for one, new in zip(endpoints, fresh, strict=True)
        }
        readings = {url: reading for url, reading in merged.items() if reading}
        if any(fresh) and (readings != before.readings or time.time() - before.at > _RESTATE_S):
            self._facts.capacities.put(key, Capacity(readings, time.time()))
            for finding in findings(route, list(readings.values())):
                self._facts.incidents.record(finding.kind, replica.name, route.model, finding.detail, finding.fix)


async def _read_one(server: Server) -> Reading | None:
    with suppress(ApiError):
        reading = await READERS[server.route.kind.capacity or ""](server)
        if reading.advertised_tokens or reading.pool_tokens or not server.failed:
            return reading
    return None


def findings(route: Route, readings: list[Reading]) -> Iterator[Finding]:
    advertised = max((reading.advertised_tokens or 0 for reading in readings), default=0)
    if (pool := least(reading.pool_tokens for reading in readings)) and pool < advertised:
        detail = f"it advertises {advertised} tokens and holds {pool}; the door admits only what it holds"
        yield Finding("short_pool", detail, "lower the engine's context length, or give it more memory")
    if any(reading.truncates for reading in readings):
        yield Finding("silent_truncation", "it shortens a long prompt and answers 200", "drop --allow-auto-truncate")
    if route.upstream.kind == "sglang" and (faulty := [one.version for one in readings if has_handoff_faults(one)]):
        detail = f"SGLang {faulty[0]} can give one request's KV pages to another when prefill and decode are split"
        yield Finding("known_fault", detail, "upgrade every worker to 0.5.23 or later")


def _merged(old: Reading | None, new: Reading | None) -> Reading | None:
    """What cannot be read this time keeps its last value."""
    if old is None or new is None:
        return new or old
    if old.pool_tokens and not new.pool_tokens:
        return replace(old, version=new.version or old.version)
    return replace(
        new, advertised_tokens=new.advertised_tokens or old.advertised_tokens, version=new.version or old.version
    )
