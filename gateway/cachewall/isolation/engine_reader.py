"""Reading one replica's engine once, together with the workers behind it if it is a router."""

import asyncio
import time
from typing import NamedTuple

from msgspec.structs import replace

from cachewall.isolation.fingerprints import digest
from cachewall.state.probe_results import Capacity, Reading
from cachewall.upstreams.capacity import READERS, EngineServer
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.replicas import Replica
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import Endpoint, OwnTroubleError
from cachewall_wire.errors import ApiError


class ReplicaReading(NamedTuple):
    """The result of reading a replica."""

    capacity: Capacity
    is_complete: bool  # Every server answered, and none of their pages failed.


class _Topology(NamedTuple):
    """What stands behind a replica's address."""

    is_router: bool
    worker_urls: tuple[str, ...] = ()


async def read_replica(client: UpstreamClient, route: Route, replica: Replica, previous: Capacity) -> ReplicaReading:
    """Read a replica and its workers. What cannot be read now keeps its value from `previous`.

    Raises `ApiError` if the replica itself does not answer.
    """
    front = EngineServer(client, route, replica.endpoint, [])
    readings: dict[str, Reading | None] = {replica.endpoint.url: await _read_server(front)}
    topology = await _find_workers(front, replica, previous)
    workers = [EngineServer(client, route, Endpoint(url), []) for url in topology.worker_urls]
    worker_readings = await asyncio.gather(*map(_read_worker, workers))
    readings.update(zip(topology.worker_urls, worker_readings, strict=True))

    capacity = Capacity(
        readings=_merge_all(previous.readings, readings),
        at=time.time(),
        engine=_engine_digest(readings),
        router=topology.is_router,
        workers=topology.worker_urls,
    )
    all_answered = None not in readings.values()
    some_page_failed = any(server.failed for server in (front, *workers))
    return ReplicaReading(capacity, is_complete=all_answered and not some_page_failed)


async def _read_server(server: EngineServer) -> Reading:
    read = READERS[server.route.kind.capacity or ""]
    return await read(server)


async def _read_worker(server: EngineServer) -> Reading | None:
    """Return a worker's reading, or None if it does not answer or gives no size."""
    try:
        reading = await _read_server(server)
    except OwnTroubleError:  # It says nothing of the worker, whose absence would end the replica's proofs.
        raise
    except ApiError:
        return None
    if reading.advertised_tokens or reading.pool_tokens:
        return reading
    return None


async def _find_workers(front: EngineServer, replica: Replica, previous: Capacity) -> _Topology:
    """Find out whether the replica is a router, from the configuration or else by asking it for its workers."""
    if replica.workers:
        return _Topology(is_router=True, worker_urls=tuple(url.rstrip("/") for url in replica.workers))
    listed_urls = None
    if front.route.kind.has_routers:
        listed_urls = await front.workers()
    if listed_urls is None:
        if "/workers" in front.failed:
            return _Topology(previous.router, previous.workers)
        return _Topology(is_router=False)
    is_tenants_own_server = front.route.replicas != front.route.upstream.urls
    if is_tenants_own_server:  # It must not be able to send the gateway to other addresses.
        return _Topology(is_router=True)
    return _Topology(is_router=True, worker_urls=tuple(listed_urls))


def _engine_digest(readings: dict[str, Reading | None]) -> str:
    """Return a digest of what the servers say that they are, or "" if none gives a version or a model."""
    identities = []
    is_identified = False
    for url, reading in readings.items():
        identity = None
        if reading is not None:
            identity = (reading.version, reading.model, reading.advertised_tokens)
            if reading.version or reading.model:
                is_identified = True
        identities.append((url, identity))
    if not is_identified:
        return ""
    return digest(identities)


def _merge_all(old: dict[str, Reading], new: dict[str, Reading | None]) -> dict[str, Reading]:
    merged = {}
    for url, new_reading in new.items():
        reading = _merge(old.get(url), new_reading)
        if reading is not None:
            merged[url] = reading
    return merged


def _merge(old: Reading | None, new: Reading | None) -> Reading | None:
    """Fill the gaps in a server's new reading from its old one, so that a failed page does not remove the door."""
    if new is None:
        return old
    if old is None:
        return new
    version = new.version or old.version
    model = new.model or old.model
    if old.pool_tokens and not new.pool_tokens:
        return replace(old, version=version, model=model, started=new.started)
    advertised_tokens = new.advertised_tokens or old.advertised_tokens
    return replace(new, version=version, model=model, advertised_tokens=advertised_tokens)
