"""The idle connections to upstreams. Each belongs to one partition, and only that partition is given it again."""

import resource
from collections import OrderedDict, defaultdict

from msgspec import Struct

from cachewall.upstreams.connection import Connection
from cachewall.upstreams.transport import Origin
from cachewall.walls.partition import Partition

MAX_IDLE_CONNECTIONS = 2048

_SHARE_OF_DESCRIPTORS = 4  # one in this many
_SHARE_OF_TENANT = 8
_SHARE_OF_PARTITION = 16

_OldestFirst = OrderedDict[Connection, None]


class PoolKey(Struct, frozen=True):
    """Whose a connection is, and where it goes. A partition names its tenant, so a group's members share none."""

    partition: Partition
    origin: Origin


class IdlePool:
    """Keeps a bounded number of idle connections, and closes the oldest to make room.

    A tenant has only a share of the pool. So it cannot push out the others' connections, nor fill the pool to learn
    from the loss of its own that another tenant has sent a request.
    """

    def __init__(self, max_connections: int | None = None) -> None:
        self._max_connections = max_connections or _default_size()
        self._max_per_tenant = max(1, self._max_connections // _SHARE_OF_TENANT)
        self._max_per_key = max(1, self._max_connections // _SHARE_OF_PARTITION)
        self._keys: OrderedDict[Connection, PoolKey] = OrderedDict()  # oldest first
        self._by_tenant: dict[str, _OldestFirst] = defaultdict(OrderedDict)
        self._by_key: dict[PoolKey, _OldestFirst] = defaultdict(OrderedDict)

    def __len__(self) -> int:
        return len(self._keys)

    def take(self, key: PoolKey) -> Connection | None:
        """Take the connection that `key` used last, if it has one on which nothing has arrived since."""
        while connections := self._by_key.get(key):
            connection = next(reversed(connections))
            self.forget(connection)
            if connection.is_quiet():
                return connection
            connection.close()
        return None

    def put(self, key: PoolKey, connection: Connection) -> None:
        """Keep a connection whose request has ended well."""
        of_key = self._by_key[key]
        of_tenant = self._by_tenant[key.partition.tenant]
        of_key[connection] = None
        of_tenant[connection] = None
        self._keys[connection] = key
        if len(of_key) > self._max_per_key:
            self._close(next(iter(of_key)))
        elif len(of_tenant) > self._max_per_tenant:
            self._close(next(iter(of_tenant)))
        elif len(self._keys) > self._max_connections:
            self._close(next(iter(self._keys)))

    def forget(self, connection: Connection) -> None:
        """Take a connection out of the pool, if it is there."""
        key = self._keys.pop(connection, None)
        if key is None:
            return
        of_key = self._by_key[key]
        del of_key[connection]
        if not of_key:
            del self._by_key[key]
        of_tenant = self._by_tenant[key.partition.tenant]
        del of_tenant[connection]
        if not of_tenant:
            del self._by_tenant[key.partition.tenant]

    def close(self) -> None:
        """Close all idle connections."""
        for connection in list(self._keys):
            self._close(connection)

    def _close(self, connection: Connection) -> None:
        self.forget(connection)
        connection.close()


def _default_size() -> int:
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY:
        return MAX_IDLE_CONNECTIONS
    return min(MAX_IDLE_CONNECTIONS, soft_limit // _SHARE_OF_DESCRIPTORS)
