"""The replicas behind each route: found, watched, and put in order for a request."""

import asyncio
import math
import socket
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from typing import NamedTuple
from urllib.parse import urlsplit

from cachewall.config.policy import ReplicaConfig
from cachewall.telemetry.logs import fields, log
from cachewall.upstreams.connection import TimedOutError, timed_out
from cachewall.upstreams.routes import Route
from cachewall.upstreams.tasks import Tasks
from cachewall.upstreams.transport import QUICK, REFUSED, Endpoint, Transport
from cachewall_wire.errors import ApiError
from cachewall_wire.interruption import Interruptible

CHECK_EVERY_S = 2.0

_DOWN_FOR_S = 10.0  # unless a check or a reply says otherwise
_SILENT_CHECKS = 2  # after which a replica's requests that have not begun go elsewhere
_LOAD_FACTOR = 1.25
_LOAD_SLACK = 2  # so that light traffic never moves
_MAX_CONVERSATIONS = 50_000


@dataclass(eq=False)
class Replica:
    name: str
    endpoint: Endpoint
    workers: tuple[str, ...]
    down_until: float = 0
    silent_checks: int = 0
    was_away: bool = False  # Its engine was gone, and has not been read since.
    serving: set["Serving"] = field(default_factory=set)

    @property
    def open_requests(self) -> int:
        return len(self.serving)

    @property
    def healthy(self) -> bool:
        return time.monotonic() >= self.down_until

    def mark(self, *, healthy: bool) -> None:
        if healthy != self.healthy:
            log.warning("a replica is up" if healthy else "a replica is down", extra=fields(replica=self.name))
        self.down_until = 0 if healthy else time.monotonic() + _DOWN_FOR_S

    def mark_unreachable(self, error: ApiError) -> None:
        """A timeout may be only load, which a tenant can cause. A refusal means that the engine has stopped."""
        self.was_away = self.was_away or error.cause == REFUSED
        self.mark(healthy=False)

    def abandon(self) -> None:
        for request in self.serving:
            if request.movable():
                request.interrupt(timed_out())


class Serving(Interruptible):
    """Counts a request as open at a replica. While `movable()`, `abandon` ends it as if it had timed out."""

    def __init__(self, replica: Replica, movable: Callable[[], bool]) -> None:
        self.movable = movable
        self._open = replica.serving

    def __enter__(self) -> Interruptible:
        self._open.add(self)
        return super().__enter__()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._open.remove(self)
        super().__exit__(kind)


class Affinity(NamedTuple):
    """Digests of a request's partition with, in turn, the start of its prompt and the start of its conversation."""

    prefix: bytes
    conversation: bytes


class Fleet:
    """It outlives reloads, so that a replica keeps its load and its health."""

    def __init__(self, transport: Transport) -> None:
        self.generation = 0  # rises when a replica comes or goes
        self._transport = transport
        self._found: dict[tuple[str, ReplicaConfig, str], list[Replica]] = {}
        self._checks = Tasks()
        self._last_served: OrderedDict[bytes, str] = OrderedDict()

    def __iter__(self) -> Iterator[Replica]:
        return (replica for replicas in list(self._found.values()) for replica in replicas)

    def replicas(self, route: Route) -> list[Replica]:
        return [replica for listed in route.replicas for replica in self._behind(route, listed)]

    def order(self, replicas: list[Replica], affinity: Affinity) -> list[Replica]:
        """Healthy before unhealthy, within the load bound before beyond it, and then the warmest first.

        Rendezvous hashing gives every process the same order, and moves few prefixes when a replica comes or
        goes. A conversation that had to move stays where it went, since its history is cached there.
        """
        healthy = [replica for replica in replicas if replica.healthy] or replicas
        mean = (sum(replica.open_requests for replica in healthy) + 1) / len(healthy)
        bound, last = math.ceil(mean * _LOAD_FACTOR) + _LOAD_SLACK, self._last_served.get(affinity.conversation)

        def rank(replica: Replica) -> tuple[bool, bool, bool, bytes]:
            weight = blake2b(affinity.prefix + replica.name.encode(), digest_size=8).digest()
            return not replica.healthy, replica.open_requests >= bound, replica.name != last, weight

        return sorted(replicas, key=rank)

    def remember(self, affinity: Affinity, replica: Replica) -> None:
        self._last_served[affinity.conversation] = replica.name
        self._last_served.move_to_end(affinity.conversation)
        if len(self._last_served) > _MAX_CONVERSATIONS:
            self._last_served.popitem(last=False)

    async def discover(self, routes: Iterable[Route]) -> None:
        """Look up the hosts of `discover: dns`, and forget the replicas of routes that are gone."""
        listed = {_key(route, entry): route for route in routes for entry in route.replicas}
        self._found = {key: replicas for key, replicas in self._found.items() if key in listed}
        await asyncio.gather(*(self._resolve(route, key[1]) for key, route in listed.items() if key[2] == "dns"))

    async def check_health(self, routes: Iterable[Route]) -> None:
        """Start a check of each replica that has none running, so that a silent one delays no other's."""
        for route in routes:
            for replica in self.replicas(route) if route.kind.health_path else ():
                self._checks.start(replica, partial(self._check, replica, route))

    async def aclose(self) -> None:
        await self._checks.aclose()

    def _behind(self, route: Route, listed: ReplicaConfig) -> list[Replica]:
        """Until its host is first resolved, a URL stands for itself."""
        if (key := _key(route, listed)) not in self._found:
            name = name_of(route.upstream_name, listed)
            self._found[key] = [Replica(name, Endpoint(listed.url.rstrip("/")), listed.workers)]
        return self._found[key]

    async def _resolve(self, route: Route, listed: ReplicaConfig) -> None:
        """A failed or empty answer keeps the last one."""
        with suppress(OSError, UnicodeError):
            async with asyncio.timeout(QUICK.total_seconds):
                addresses = await addresses_of(urlsplit(listed.url).hostname or "")
            known = {replica.endpoint: replica for replica in self._behind(route, listed)}
            endpoints = [Endpoint.at(listed.url.rstrip("/"), address) for address in addresses]
            self._found[_key(route, listed)] = [
                known.get(endpoint)
                or Replica(f"{route.upstream_name}/{short_url(endpoint.url)}", endpoint, listed.workers)
                for endpoint in endpoints
            ] or list(known.values())
            self.generation += bool(endpoints) and set(endpoints) != known.keys()

    async def _check(self, replica: Replica, route: Route) -> None:
        try:
            endpoint, path = replica.endpoint.root, route.kind.health_path or ""
            async with self._transport.send(endpoint, "GET", path, {}, None, QUICK) as response:
                await response.body(65536)
                replica.mark(healthy=response.status < 500 or response.status == 501)
                replica.was_away = replica.was_away or response.status in (502, 503)  # from a proxy, or while it loads
                replica.silent_checks = 0
        except ApiError as error:
            replica.mark_unreachable(error)
            # One that refuses connections may be draining, and will still answer what it has.
            replica.silent_checks = replica.silent_checks + 1 if isinstance(error, TimedOutError) else 0
            if replica.silent_checks >= _SILENT_CHECKS and any(other.healthy for other in self.replicas(route)):
                replica.abandon()


async def addresses_of(host: str) -> list[str]:
    """IPv4 where there is any, so that a dual-stack pod is one replica."""
    answers = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    chosen = [answer for answer in answers if answer[0] == socket.AF_INET] or answers
    return sorted({str(answer[4][0]) for answer in chosen})


def _key(route: Route, listed: ReplicaConfig) -> tuple[str, ReplicaConfig, str]:
    return route.upstream_name, listed, route.upstream.discover


def name_of(upstream: str, listed: ReplicaConfig) -> str:
    return f"{upstream}/{listed.name or short_url(listed.url)}"


def short_url(url: str) -> str:
    return url.partition("://")[2].rstrip("/").removesuffix("/v1")
