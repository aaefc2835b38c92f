"""The transport for model calls: connections that llhttp parses, each of which belongs to one partition.

A general-purpose client costs too much for each request. HTTP/1.1 does not say which request a reply answers, so a
server that sends one too many would give the next caller another's text. A connection therefore never passes between
partitions, and is used again only if nothing about its last request was in doubt. Any other is closed, which also
cancels the request upstream.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from cachewall.config.settings import Timeouts
from cachewall.upstreams.compression import decompressed
from cachewall.upstreams.connection import Connection
from cachewall.upstreams.connector import Connector
from cachewall.upstreams.idle_pool import IdlePool, PoolKey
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
)
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError

_LONG_PATH_CHARACTERS = 256


class LlhttpTransport(Transport):
    """Sends model calls. Tenants' concurrency limits bound the connections in use, and the pool bounds the idle."""

    def __init__(self, max_idle_connections: int | None = None) -> None:
        self.pool = IdlePool(max_idle_connections)
        self.connector = Connector()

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
        self.pool.close()
        await self.connector.aclose()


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
    _in_use: tuple[PoolKey, Connection] | None = None

    async def __aenter__(self) -> Response:
        request_start = _remembered_start if len(self.path) < _LONG_PATH_CHARACTERS else _request_start
        origin, first_lines = request_start(self.endpoint, self.method, self.path)
        head = self._encode_head(first_lines)
        timeouts = self.timeouts
        head_timeout_s = min(timeouts.first_byte_seconds, timeouts.total_seconds)
        sent_at = asyncio.get_running_loop().time()
        # A probe always has a new connection, so that its times compare, and a calibrated deadline allows for one.
        is_last = self.partition.is_single_use or self.partition.is_probe or self.headers.get("connection") == "close"
        key = PoolKey(self.partition, origin)
        pool = self.transport.pool
        connection = pool.take(key)
        while True:
            is_reused = connection is not None
            if connection is None:
                timeout_s = min(timeouts.connect_seconds, head_timeout_s)
                connection = await self.transport.connector.connect(
                    origin, self.partition.tenant, pool.forget, timeout_s
                )
            self._in_use = key, connection
            connection.deadline = sent_at + head_timeout_s
            try:
                connection.send(head, self.body or b"", is_last=is_last)
                while not connection.status:
                    await connection.wait_for_data()
                return decompressed(_LlhttpResponse(connection, timeouts, sent_at))
            except BaseException as error:
                await self.__aexit__(type(error))
                # The server may have closed an idle connection just then. Only a GET is safe to send twice.
                was_stale = is_reused and type(error) is ApiError and not connection.reply_started
                if not (was_stale and self.method == "GET"):
                    raise
                connection = None

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._in_use is None:
            return
        key, connection = self._in_use
        self._in_use = None
        if error_type is not None:
            connection.close()
        elif connection.finish_request():
            self.transport.pool.put(key, connection)

    def _encode_head(self, first_lines: str) -> bytes:
        check_headers(self.headers)
        lines = [first_lines, *map(": ".join, {**DEFAULT_HEADERS, **self.headers}.items())]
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

    def report_backlog(self, on_backlog: Callable[[int], object]) -> None:
        self._connection.on_backlog = on_backlog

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
    first_lines: str  # the request line, and the headers that say where it goes


def _request_start(endpoint: Endpoint, method: str, path: str) -> _RequestStart:
    """Work out where to connect, and the part of the head that every such request has."""
    destination = destination_of(endpoint, path)
    origin = destination.origin
    target = destination.target
    headers = {"host": destination.host_header}
    if origin.proxy and not origin.tls_name:
        target = f"http://{destination.host_header}{target}"
        headers |= origin.proxy.headers
    lines = [f"{method} {target} HTTP/1.1", *map(": ".join, headers.items())]
    return _RequestStart(origin, "\r\n".join(lines))


_remembered_start = lru_cache(maxsize=4096)(_request_start)  # not for a long path, whose query a tenant may have chosen
