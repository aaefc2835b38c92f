"""Bounding the memory and the descriptors that connections take while no request answers for them."""

import asyncio
import resource
from collections import OrderedDict

MAX_TOTAL_BYTES = 64 * 1024 * 1024
CONNECTION_BYTES = 8 * 1024  # of one that holds nothing

_TURN_EVERY_S = 0.002


class _Group:
    """Connections with the bytes of each, the one that has been quiet longest first."""

    def __init__(self) -> None:
        self.connections: OrderedDict[asyncio.Transport, int] = OrderedDict()
        self.total_bytes = 0

    def remove(self, transport: asyncio.Transport) -> None:
        self.total_bytes -= self.connections.pop(transport, 0)


class SpareConnections:
    """One server's connections that are idle, are still sending a head, or have sent requests ahead of their turn.

    Anyone can open these, with no credential. Those that are only idle between two requests are one group, and the rest
    another. When they take too much together, the larger group loses its oldest. So a flood of unfinished requests
    leaves clients' pools alone, and full pools do not keep a new client out.
    """

    def __init__(self) -> None:
        self._idle = _Group()
        self._unfinished = _Group()
        self._last_turn_at = 0.0
        most_descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most_connections = MAX_TOTAL_BYTES // CONNECTION_BYTES
        if most_descriptors != resource.RLIM_INFINITY:
            self._most_connections = min(self._most_connections, most_descriptors // 2)

    def put(self, transport: asyncio.Transport, held_bytes: int, *, is_idle: bool) -> None:
        """Record what a connection holds now, and drop older ones if there is no room for it."""
        self.remove(transport)
        group = self._idle if is_idle else self._unfinished
        group.connections[transport] = CONNECTION_BYTES + held_bytes
        group.total_bytes += CONNECTION_BYTES + held_bytes
        while self._is_full():
            larger = max(self._idle, self._unfinished, key=lambda group: group.total_bytes)
            oldest = next(iter(larger.connections))
            larger.remove(oldest)
            oldest.abort()

    def remove(self, transport: asyncio.Transport) -> None:
        """Forget a connection that has closed, or that a request now answers for."""
        self._idle.remove(transport)
        self._unfinished.remove(transport)

    def book_turn(self, now: float) -> float:
        """Return how long a connection that has had its turn at parsing must wait for the next. They go one by one."""
        self._last_turn_at = max(now, self._last_turn_at + _TURN_EVERY_S)
        return self._last_turn_at - now

    def _is_full(self) -> bool:
        if self._idle.total_bytes + self._unfinished.total_bytes > MAX_TOTAL_BYTES:
            return True
        return len(self._idle.connections) + len(self._unfinished.connections) > self._most_connections
