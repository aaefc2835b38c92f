"""Finding the Redis server that takes the gateway's writes, by asking the sentinels or the cluster."""

import asyncio
import time
from typing import Any, NamedTuple

from redis.asyncio.cluster import RedisCluster
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, RedisClusterException, RedisError, ResponseError

from cachewall.config.redis_url import RedisLocation
from cachewall.config.values import Address
from cachewall.state.redis_errors import describe_error
from cachewall.state.store import StoreDownError
from cachewall_wire.own_troubles import own_trouble

_TIMEOUT_S = 2.0  # for each server that is asked
_SEARCH_S = 3.0  # after which no further server is asked, until the next search
_MAX_LEARNED_NODES = 8


class Primary(NamedTuple):
    """The server that takes the writes."""

    address: Address
    has_replica: bool  # a healthy one


class Discovery:
    """Asks one server after another, starting with the last that answered."""

    def __init__(self, location: RedisLocation, key: str) -> None:
        self._location = location
        self._key = key  # any one of the gateway's, since a cluster has them all in one slot
        self._addresses = list(location.addresses)
        self._sentinels: dict[Address, Any] = {}

    async def find_primary(self) -> Primary:
        """Return the primary as it is now. Raises `StoreDownError`, which says what each server answered."""
        if self._location.topology == "single":
            return Primary(self._addresses[0], has_replica=False)
        ask = self._ask_sentinel if self._location.topology == "sentinel" else self._ask_cluster
        problems = []
        deadline = time.monotonic() + _SEARCH_S
        for address in list(self._addresses):
            if time.monotonic() > deadline:
                break
            try:
                async with asyncio.timeout(_TIMEOUT_S):
                    primary = await ask(address)
            except (RedisError, RedisClusterException, OSError) as error:
                if trouble := own_trouble(error):
                    raise StoreDownError(str(error), own_trouble=trouble) from None
                problems.append(f"{address.host}:{address.port}: {describe_error(error, self._location)}")
                others = [other for other in self._addresses if other != address]
                self._addresses = [*others, address]
            else:
                self._addresses = list(dict.fromkeys([address, *self._addresses]))
                return primary
        raise StoreDownError(f"its primary was not found ({'; '.join(problems)})")

    async def aclose(self) -> None:
        """Close the connections to the sentinels."""
        for sentinel in self._sentinels.values():
            await sentinel.sentinels[0].aclose()

    async def _ask_sentinel(self, address: Address) -> Primary:
        """Return the primary that one sentinel names."""
        if address not in self._sentinels:
            self._sentinels[address] = Sentinel([address], sentinel_kwargs=self._sentinel_options(address))
        sentinel = self._sentinels[address]
        [connection] = sentinel.sentinels
        name = self._location.primary_name
        try:  # `discover_master` would hide the reason for a failure.
            primaries = await connection.sentinel_masters()
        except AuthenticationError:
            raise RedisError("the sentinel wants another `sentinel_password` or `sentinel_username`") from None
        except ResponseError as error:
            if "unknown command" in str(error):
                raise RedisError("it is not a sentinel") from None
            raise
        if name not in primaries:
            raise RedisError(f"the sentinel watches no primary named {name!r}, only {sorted(primaries)}")
        primary = primaries[name]
        if not sentinel.check_master_state(primary, name):
            raise RedisError(f"the sentinel says that {name!r} is down")
        replicas = await connection.sentinel_slaves(name)
        has_replica = any(_is_healthy(replica) for replica in replicas)
        return Primary(Address(primary["ip"], primary["port"]), has_replica)

    def _sentinel_options(self, address: Address) -> dict[str, object]:
        """Return the settings of a connection to a sentinel. It has the primary's TLS, and a password of its own."""
        location = self._location
        of_primary = parse_url(location.server_url(address))
        tls_options = {name: value for name, value in of_primary.items() if name.startswith("ssl_")}
        return {
            **tls_options,
            "ssl": location.uses_tls,
            "username": location.sentinel_username,
            "password": location.sentinel_password,
            "socket_timeout": None,
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
        }

    async def _ask_cluster(self, address: Address) -> Primary:
        """Return the primary of the gateway's hash slot, and remember the slot's nodes for the next search."""
        try:
            cluster = RedisCluster.from_url(
                self._location.server_url(address), require_full_coverage=False, socket_timeout=None, protocol=2
            )
        except TypeError as error:
            raise RedisError(f"an option in the URL does not suit a cluster: {error}") from None
        try:
            await cluster.initialize()
            nodes = cluster.nodes_manager.slots_cache.get(cluster.keyslot(self._key))
        finally:
            await cluster.aclose()
        if not nodes:
            raise RedisError("no node of the cluster serves the gateway's hash slot")
        primary, *replicas = (Address(node.host, int(node.port)) for node in nodes)
        # The nodes in the URL may be gone by the next failover.
        self._addresses = list(dict.fromkeys([*self._location.addresses, *replicas[:_MAX_LEARNED_NODES], primary]))
        return Primary(primary, has_replica=bool(replicas))


def _is_healthy(replica: dict[str, Any]) -> bool:
    """Judge what a sentinel says of a replica. It lists a dead primary as one, and finds it down only much later."""
    return replica.get("master-link-status") == "ok" and not replica["is_sdown"] and not replica["is_disconnected"]
