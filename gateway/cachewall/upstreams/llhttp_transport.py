"""The transport for model calls: a pool of connections that llhttp parses.

A general-purpose client costs too much for each request. A connection goes back to the pool only once its reply has
been read to the end. Any other is closed, which cancels the request upstream and leaves no reply behind for the next
caller.
"""

import asyncio
import socket
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

import aiohappyeyeballs
from msgspec import Struct

from cachewall.config.settings import Timeouts
from cachewall.upstreams.connection import Connection
from cachewall.upstreams.transport import (
    DEFAULT_HEADERS,
    MAX_COPY_BYTES,
    MAX_TRAILER_BYTES,
    TRAILER_WAIT_S,
    Endpoint,
    Origin,
    Response,
    Transport,
    check_headers,
    destination_of,
    timed_out,
    unreachable,
    why_no_connection,
)
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError

_NEXT_ADDRESS_AFTER_S = 0.25

_Key = tuple[Partition, Origin]


class LlhttpTransport(Transport):
    """Sends model calls over pooled connections. Tenants' concurrency limits bound how many there are."""

    def __init__(self) -> None:
        self._idle: dict[_Key, dict[Connection, None]] = {}  # Each inner dict is an ordered set.

    def send_for(
        self,
        partition: Partition,
        endpoint: Endpoint,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | None,
        timeouts: Timeouts,
    ) -> "_Request":
        return _Request(self, partition, endpoint, method, path, headers, body, timeouts)

    async def aclose(self) -> None:
        for connections in list(self._idle.values()):
            for connection in list(connections):
                connection.close()

    def take_idle(self, key: _Key) -> Connection | None:
        """Take the idle connection for `key` that was used last, if there is one."""
        connections = self._idle.get(key)
        while connections:
            connection, _ = connections.popitem()
            if connection.is_open:
                return connection
        return None

    def release(self, key: _Key, connection: Connection) -> None:
        """Put a connection back in the pool if it is clean, and close it otherwise."""
        if connection.finish_request():
            self._idle.setdefault(key, {})[connection] = None

    async def connect(self, key: _Key, timeout_s: float) -> Connection:
        """Open a new connection. Raises `UnreachableError` if that fails."""
        loop = asyncio.get_running_loop()
        _, origin = key
        tls_context = self._tls_context if origin.tls_name else None
        new_connection = partial(Connection, on_closed=partial(self._forget, key))
        try:
            async with asyncio.timeout(timeout_s):
                addresses = await loop.getaddrinfo(origin.address, origin.port, type=socket.SOCK_STREAM)
                sock = await aiohappyeyeballs.start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER_S)
                _, connection = await loop.create_connection(
                    new_connection, sock=sock, ssl=tls_context, server_hostname=origin.tls_name
                )
                return connection
        except (OSError, UnicodeError) as error:
            raise unreachable(why_no_connection(error)) from None

    def _forget(self, key: _Key, connection: Connection) -> None:
        connections = self._idle.get(key, {})
        connections.pop(connection, None)
        if not connections:
            self._idle.pop(key, None)


class _Request(Struct):
    """One request, as a context manager that has a connection for as long as its block runs."""

    transport: LlhttpTransport
    partition: Partition
    endpoint: Endpoint
    method: str
    path: str
    headers: Mapping[str, str]
    body: bytes | None
    timeouts: Timeouts
    _in_use: tuple[_Key, Connection] | None = None

    async def __aenter__(self) -> Response:
        origin, first_lines = _request_start(self.endpoint, self.method, self.path)
        head = self._encode_head(first_lines)
        timeouts = self.timeouts
        head_timeout_s = min(timeouts.first_byte_seconds, timeouts.total_seconds)
        sent_at = asyncio.get_running_loop().time()
        key = (self.partition, origin)
        connection = self.transport.take_idle(key)
        while True:
            is_reused = connection is not None
            if connection is None:
                connection = await self.transport.connect(key, min(timeouts.connect_seconds, head_timeout_s))
            self._in_use = key, connection
            connection.deadline = sent_at + head_timeout_s
            try:
                connection.send(head, self.body or b"", close=self.headers.get("connection") == "close")
                while not connection.status:
                    await connection.wait_for_data()
                return _LlhttpResponse(connection, timeouts, sent_at)
            except BaseException as error:
                await self.__aexit__()
                # The server may have closed an idle connection just then. Only a GET is safe to send twice.
                was_stale = is_reused and type(error) is ApiError and not connection.reply_started
                if not (was_stale and self.method == "GET"):
                    raise
                connection = None

    async def __aexit__(self, *_: object) -> None:
        if self._in_use:
            self.transport.release(*self._in_use)
            self._in_use = None

    def _encode_head(self, first_lines: str) -> bytes:
        check_headers(self.headers)
        lines = [first_lines, *map(": ".join, self.headers.items())]
        if self.body is not None:
            lines.append(f"content-length: {len(self.body)}")
        elif self.method == "POST":
            lines.append("content-length: 0")
        lines.append("\r\n")
        return "\r\n".join(lines).encode()


class _LlhttpResponse(Response):
    """A reply that is read from a pooled connection."""

    def __init__(self, connection: Connection, timeouts: Timeouts, sent_at: float) -> None:
        self.status = connection.status
        self._raw_headers = connection.headers
        self._connection = connection
        self._idle_s = timeouts.idle_seconds
        self._last_deadline = sent_at + timeouts.total_seconds

    async def chunk(self) -> bytes:
        connection = self._connection
        if connection.loop.time() > connection.deadline:
            raise timed_out()
        data = connection.take_body()
        while not data and not connection.complete:
            await connection.wait_for_data()
            data = connection.take_body()
        if self.copy is not None and len(self.copy) < MAX_COPY_BYTES:
            self.copy += data
        return data

    def made_progress(self) -> None:
        self._connection.deadline = min(self._last_deadline, self._connection.loop.time() + self._idle_s)

    async def read_trailer(self) -> None:
        if not self._connection.is_drained:
            self._connection.deadline = self._connection.loop.time() + TRAILER_WAIT_S
            with suppress(ApiError):
                await self.body(MAX_TRAILER_BYTES)

    def _is_drained(self) -> bool:
        return self._connection.is_drained


class _RequestStart(NamedTuple):
    origin: Origin
    first_lines: str  # the request line and the fixed headers


@lru_cache(maxsize=4096)
def _request_start(endpoint: Endpoint, method: str, path: str) -> _RequestStart:
    """Work out where to connect, and the part of the head that every such request has."""
    destination = destination_of(endpoint, path)
    lines = [f"{method} {destination.target} HTTP/1.1", f"host: {destination.host_header}"]
    lines += [f"{name}: {value}" for name, value in DEFAULT_HEADERS.items()]
    return _RequestStart(destination.origin, "\r\n".join(lines))
