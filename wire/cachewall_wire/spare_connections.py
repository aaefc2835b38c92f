"""Bounding the memory and the descriptors that connections take while no request answers for them."""

import asyncio
import resource
from collections import OrderedDict

MAX_TOTAL_BYTES = 64 * 1024 * 1024
CONNECTION_BYTES = 8 * 1024  # of one that holds nothing

_ORDINARY_HEAD_BYTES = 16 * 1024
_TURN_EVERY_S = 0.002


class _Group:
    """Connections with the bytes of each, the one that has been quiet longest first."""

    def __init__(self) -> None:
        self.connections: OrderedDict[asyncio.Transport, int] = OrderedDict()
        self.total_bytes = 0


class SpareConnections:
    """One server's connections that are idle, are still sending a head, or have sent requests ahead of their turn.

    Anyone can open these, with no credential. They are in three groups: those that are only idle between two requests,
    those that hold no more than an ordinary head, and the rest. When they take too much together, the largest group
    loses its oldest. So a flood of large heads leaves both clients' pools and new clients alone, and full pools do not
    keep a new client out.
    """

    def __init__(self) -> None:
        self._idle = _Group()
        self._light = _Group()
        self._heavy = _Group()
        self._groups: dict[asyncio.Transport, _Group] = {}
        self._total_bytes = 0
        self._last_turn_at = 0.0
        most_descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most_connections = MAX_TOTAL_BYTES // CONNECTION_BYTES
        if most_descriptors != resource.RLIM_INFINITY:
            self._most_connections = min(self._most_connections, most_descriptors // 2)

    def put(self, transport: asyncio.Transport, held_bytes: int, *, is_idle: bool) -> None:
        """Record what a connection holds now, and drop older ones if there is no room for it."""
        self.remove(transport)
        if is_idle:
            group = self._idle
        elif held_bytes <= _ORDINARY_HEAD_BYTES:
            group = self._light
        else:
            group = self._heavy
        size_bytes = CONNECTION_BYTES + held_bytes
        self._groups[transport] = group
        self._total_bytes += size_bytes
        group.connections[transport] = size_bytes
        group.total_bytes += size_bytes
        while self._total_bytes > MAX_TOTAL_BYTES or len(self._groups) > self._most_connections:
            largest = max(self._idle, self._light, self._heavy, key=lambda group: group.total_bytes)
            oldest = next(iter(largest.connections))
            self.remove(oldest)
            oldest.abort()

    def remove(self, transport: asyncio.Transport) -> None:
        """Forget a connection that has closed, or that a request now answers for."""
        group = self._groups.pop(transport, None)
        if group is not None:
            size_bytes = group.connections.pop(transport)
            group.total_bytes -= size_bytes
            self._total_bytes -= size_bytes

    def book_turn(self, now: float) -> float:
        """Return how long a connection that has had its turn at parsing must wait for the next. They go one by one."""
        self._last_turn_at = max(now, self._last_turn_at + _TURN_EVERY_S)
        return self._last_turn_at - now
