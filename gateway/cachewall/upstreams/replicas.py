"""The replicas behind each route: finding them, checking their health, and ranking them for a request."""

import asyncio
import math
import socket
import time
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from typing import NamedTuple
from urllib.parse import urlsplit

from cachewall.config.policy import ReplicaConfig
from cachewall.telemetry.logs import fields, log
from cachewall.upstreams.httpx_transport import HttpxTransport
from cachewall.upstreams.resolver import Resolver
from cachewall.upstreams.routes import Route
from cachewall.upstreams.tasks import BackgroundTasks
from cachewall.upstreams.transport import CONTROL_TIMEOUTS, REFUSED, Endpoint, OwnTroubleError, TimedOutError, timed_out
from cachewall_wire.errors import ApiError
from cachewall_wire.interruption import Interruptible

CHECK_EVERY_S = 2.0

_TENANT_LOOKUP_WAIT_S = 1.0
_DOWN_FOR_S = 10.0  # unless a check or a reply says otherwise
_MAX_SILENT_CHECKS = 2  # after which a replica's requests that have not begun go elsewhere
_MAX_HEALTH_PAGE_BYTES = 65536
_LOAD_FACTOR = 1.25
_LOAD_SLACK_REQUESTS = 2  # so that light traffic never moves
_CONVERSATION_SLOTS = 2**19  # of four bytes


@dataclass(eq=False)
class Replica:
    """One server of an upstream, with its health and its load as this process sees them."""

    name: str
    endpoint: Endpoint
    workers: tuple[str, ...]  # the URLs behind it, if the operator has listed it as a router
    weight: float = 1
    down_until: float = 0
    silent_checks: int = 0  # health checks in a row that timed out
    engine_was_gone: bool = False  # Its engine was gone, and has not been read since.
    requests: set["OpenRequest"] = field(default_factory=set)

    @property
    def open_requests(self) -> int:
        """How many requests this process has at the replica."""
        return len(self.requests)

    @property
    def healthy(self) -> bool:
        """Whether nothing has marked the replica down lately."""
        return time.monotonic() >= self.down_until

    def mark(self, *, healthy: bool, cause: str = "it failed its health check") -> None:
        """Record what a check or a reply showed, and log a change."""
        if healthy:
            if not self.healthy:
                log.warning("a replica is up", extra=fields(replica=self.name))
            self.down_until = 0
        else:
            if self.healthy:
                log.warning("a replica is down", extra=fields(replica=self.name, cause=cause))
            self.down_until = time.monotonic() + _DOWN_FOR_S

    def mark_unreachable(self, error: ApiError) -> None:
        """Mark the replica down after a failed call.

        A timeout may be only load, which a tenant can cause. A refusal means that the engine has stopped.
        """
        if error.cause == REFUSED:
            self.engine_was_gone = True
        self.mark(healthy=False, cause=error.cause)

    def abandon(self) -> None:
        """End the open requests that can still go to another replica, as if they had timed out."""
        for request in self.requests:
            if request.movable():
                request.interrupt(timed_out())


class OpenRequest(Interruptible):
    """Counts a request as open at a replica while its block runs. While `movable()`, `Replica.abandon` ends it."""

    def __init__(self, replica: Replica, movable: Callable[[], bool]) -> None:
        self.movable = movable
        self._open_requests = replica.requests

    def __enter__(self) -> Interruptible:
        self._open_requests.add(self)
        return super().__enter__()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._open_requests.remove(self)
        super().__exit__(kind)


class Affinity(NamedTuple):
    """The digests that steer a request to the replica that has its prompt cached."""

    prefix: bytes  # of its partition and the start of its prompt
    conversation: bytes  # of its partition and the start of its conversation
    is_public: bool = False  # Its `prefix` is that of a public prefix, and so the same for every partition.

    @property
    def slot(self) -> int:
        """The conversation's place in the table of last replicas. Each process has other places."""
        return hash(self.conversation) % _CONVERSATION_SLOTS

    def checksum_with(self, replica: Replica) -> int:
        """Return 32 bits that stand for this conversation on a replica."""
        return hash((self.conversation, replica.name)) & 0xFFFFFFFF


class _Entry(NamedTuple):
    """One URL in the configuration. With `discover: dns`, it stands for a replica at each address of its host."""

    upstream_name: str
    config: ReplicaConfig
    discover: str

    @classmethod
    def of(cls, route: Route, config: ReplicaConfig) -> "_Entry":
        return cls(route.upstream_name, config, route.upstream.discover)


class ReplicaPool:
    """Keeps the replicas of all routes. It outlives reloads, so that a replica keeps its load and its health."""

    def __init__(self, transport: HttpxTransport) -> None:
        self.generation = 0  # rises when a replica comes or goes
        self._transport = transport
        self._replicas: dict[_Entry, list[Replica]] = {}
        self._health_checks = BackgroundTasks()
        self._lookups = BackgroundTasks()
        # A table of fixed size: a conversation's slot has a checksum of it and of the replica that served it last.
        # A newer conversation may take the slot, and then the older one goes by its prefix alone.
        self._last_replicas = array("I", [0]) * _CONVERSATION_SLOTS

    def __iter__(self) -> Iterator[Replica]:
        for replicas in list(self._replicas.values()):
            yield from replicas

    def replicas(self, route: Route) -> list[Replica]:
        """Return all of a route's replicas, healthy or not."""
        replicas = []
        for config in route.replicas:
            replicas += self._replicas_of(_Entry.of(route, config))
        return replicas

    def rank(self, replicas: list[Replica], affinity: Affinity) -> list[Replica]:
        """Rank replicas for a request: healthy first, then those within the load bound, and then the warmest.

        Rendezvous hashing gives every process the same order, and moves few prefixes when a replica comes or
        goes. Both its choice and the load bound follow the weights. A conversation that had to move stays where it
        went, since its history is cached there.

        All new conversations of a public prefix prefer one replica. They have a lower bound on its load, or they would
        drive off the conversations that it has cached.
        """
        candidates = [replica for replica in replicas if replica.healthy] or replicas
        total_load = sum(replica.open_requests for replica in candidates) + 1
        total_weight = sum(replica.weight for replica in candidates) or 1
        last_checksum = self._last_replicas[affinity.slot]

        def sort_key(replica: Replica) -> tuple[bool, bool, bool, bool, float]:
            fair_load = total_load * replica.weight / total_weight
            is_new_to_it = affinity.checksum_with(replica) != last_checksum
            load_bound = math.ceil(fair_load * _LOAD_FACTOR) + _LOAD_SLACK_REQUESTS
            if is_new_to_it and affinity.is_public:
                load_bound = math.ceil(fair_load) + 1
            is_full = replica.open_requests >= load_bound
            is_down = not replica.healthy
            has_no_weight = replica.weight == 0
            return is_down, has_no_weight, is_full, is_new_to_it, _distance(affinity, replica)

        return sorted(replicas, key=sort_key)

    def remember(self, affinity: Affinity, replica: Replica) -> None:
        """Note which replica served a conversation, so that its next turn goes there too."""
        self._last_replicas[affinity.slot] = affinity.checksum_with(replica)

    async def discover(self, routes: Iterable[Route]) -> None:
        """Look up the hosts of `discover: dns`, and forget the replicas of routes that are gone."""
        owners: dict[_Entry, str | None] = {}  # of each entry's URL
        for route in routes:
            for config in route.replicas:
                owners.setdefault(_Entry.of(route, config), route.urls_owner)
        self._replicas = {entry: replicas for entry, replicas in self._replicas.items() if entry in owners}

        operators_lookups = []
        tenants_lookups = []
        for entry, owner in owners.items():
            if entry.discover != "dns":
                continue
            lookup = self._lookups.start(entry, partial(self._resolve, entry, owner))
            if lookup and owner:
                tenants_lookups.append(lookup)
            elif lookup:
                operators_lookups.append(lookup)
        if tenants_lookups:  # One that takes longer goes on, and does not delay the next round.
            await asyncio.wait(tenants_lookups, timeout=_TENANT_LOOKUP_WAIT_S)
        if operators_lookups:
            await asyncio.wait(operators_lookups)

    async def check_health(self, routes: Iterable[Route]) -> None:
        """Start a check of each replica that has none running, so that a silent one delays no other's."""
        for route in routes:
            if route.kind.health_path:
                for replica in self.replicas(route):
                    self._health_checks.start(replica, partial(self._check, replica, route, route.kind.health_path))

    async def aclose(self) -> None:
        """Stop the health checks and the lookups that are running."""
        await self._lookups.aclose()
        await self._health_checks.aclose()

    def _replicas_of(self, entry: _Entry) -> list[Replica]:
        """Return the replicas behind a URL. Until its host is first resolved, it stands for itself."""
        if entry not in self._replicas:
            config = entry.config
            name = replica_name(entry.upstream_name, config)
            self._replicas[entry] = [Replica(name, Endpoint(config.url.rstrip("/")), config.workers, config.weight)]
        return self._replicas[entry]

    async def _resolve(self, entry: _Entry, owner: str | None) -> None:
        """Make a replica of each address of a URL's host. A failed or empty answer keeps the last one."""
        url = entry.config.url.rstrip("/")
        try:
            async with asyncio.timeout(CONTROL_TIMEOUTS.total_seconds):
                addresses = await addresses_of(self._transport.resolver, urlsplit(url).hostname or "", owner)
        except (OSError, UnicodeError):
            return
        known = {replica.endpoint: replica for replica in self._replicas_of(entry)}
        endpoints = [Endpoint.at(url, address) for address in addresses]
        if not endpoints:
            return
        replicas = []
        for endpoint in endpoints:
            name = f"{entry.upstream_name}/{short_url(endpoint.url)}"
            replicas.append(known.get(endpoint) or Replica(name, endpoint, entry.config.workers, entry.config.weight))
        self._replicas[entry] = replicas
        if set(endpoints) != known.keys():
            self.generation += 1

    async def _check(self, replica: Replica, route: Route, path: str) -> None:
        """Get a replica's health page, and mark the replica by the outcome."""
        endpoint = route.reaching(replica.endpoint.root)
        sending = self._transport.send(endpoint, "GET", path, route.fixed_headers, None, CONTROL_TIMEOUTS)
        try:
            async with sending as response:
                await response.body(_MAX_HEALTH_PAGE_BYTES)
        except OwnTroubleError:
            return  # The check was not made, so the replica stays as it was.
        except ApiError as error:
            self._on_failed_check(replica, route, error)
            return
        replica.mark(healthy=response.status < 500 or response.status == 501)
        if response.status in (502, 503):  # from a proxy in front of it, or while it loads
            replica.engine_was_gone = True
        replica.silent_checks = 0

    def _on_failed_check(self, replica: Replica, route: Route, error: ApiError) -> None:
        """Mark a replica down. If it stays silent while another is healthy, send its waiting requests elsewhere."""
        replica.mark_unreachable(error)
        if not isinstance(error, TimedOutError):
            # One that refuses connections may be draining, and will still answer what it has.
            replica.silent_checks = 0
            return
        replica.silent_checks += 1
        if replica.silent_checks >= _MAX_SILENT_CHECKS and any(other.healthy for other in self.replicas(route)):
            replica.abandon()


def _distance(affinity: Affinity, replica: Replica) -> float:
    """Return a prefix's score on a replica. A replica's weight is the share of prefixes on which it is lowest."""
    digest = blake2b(affinity.prefix + replica.name.encode(), digest_size=8).digest()
    uniform = int.from_bytes(digest[:6]) / 2**48
    return -math.log1p(-uniform) / (replica.weight or 1)


async def addresses_of(resolver: Resolver, host: str, owner: str | None) -> list[str]:
    """Resolve a host. Only IPv4 counts where there is any, so that a dual-stack pod is one replica."""
    addresses = await resolver.look_up(host, owner)
    ipv4_addresses = [address for address in addresses if address.family == socket.AF_INET]
    return sorted(address.ip for address in ipv4_addresses or addresses)


def replica_name(upstream_name: str, config: ReplicaConfig) -> str:
    """Return the name of a configured replica, such as `pool/vllm-0:8000`."""
    return f"{upstream_name}/{config.name or short_url(config.url)}"


def short_url(url: str) -> str:
    """Return a URL without its scheme and its `/v1`."""
    return url.partition("://")[2].rstrip("/").removesuffix("/v1")
