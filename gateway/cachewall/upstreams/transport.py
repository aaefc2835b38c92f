"""HTTP to upstreams: one connection pool, with no cookies, no redirects and a bound on every wait.

A connection goes back to the pool only once its reply has been read to the end. Any other is closed, which
cancels the request upstream and leaves no reply behind for the next caller.
"""

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import aiohappyeyeballs
from msgspec import Struct

from cachewall.config.settings import Timeouts
from cachewall.upstreams.connection import Connection, timed_out
from cachewall_wire.errors import ApiError

MAX_REPLY_BYTES = 64 * 1024 * 1024
QUICK = Timeouts(connect_seconds=10, first_byte_seconds=5, total_seconds=5)  # for all that runs no model
REFUSED = "it refused the connection"
_TRAILER_WAIT_S = 0.02
_MAX_COPY_BYTES = 1024 * 1024
_HEADERS = "accept: */*\r\naccept-encoding: identity\r\ncontent-type: application/json\r\nuser-agent: cachewall\r\n"


class UnreachableError(ApiError):
    """No connection was made, so the upstream has seen nothing of the request."""


class Endpoint(NamedTuple):
    url: str
    host: str | None = None  # for the Host header and TLS, where the URL has one of its addresses

    @classmethod
    def at(cls, url: str, address: str) -> "Endpoint":
        parts = urlsplit(url)
        netloc = (f"[{address}]" if ":" in address else address) + (f":{parts.port}" if parts.port else "")
        return cls(parts._replace(netloc=netloc).geturl(), parts.netloc)

    @property
    def root(self) -> "Endpoint":
        """Where an engine has its own routes."""
        return self._replace(url=self.url.removesuffix("/v1"))


class _Origin(NamedTuple):
    address: str
    port: int
    tls_name: str | None


class Response:
    def __init__(self, connection: Connection, timeouts: Timeouts, sent_at: float) -> None:
        self.status = connection.status
        self.copy: bytearray | None = None  # if set, it keeps the start of what is read
        self._connection, self._fields = connection, connection.fields
        self._idle_s = timeouts.idle_seconds
        self._end = sent_at + timeouts.total_seconds

    @cached_property
    def headers(self) -> Mapping[str, str]:
        """By their names in lower case."""
        headers: dict[str, str] = {}
        for name, value in self._fields:
            key, text = name.decode("latin-1").lower(), value.decode("latin-1").strip()
            headers[key] = f"{headers[key]}, {text}" if key in headers else text
        return headers

    def made_progress(self) -> None:
        """Restart the idle clock. The reader decides what counts, since keep-alives can go on for ever."""
        self._connection.deadline = min(self._end, self._connection.loop.time() + self._idle_s)

    async def chunk(self) -> bytes:
        """The next bytes, or none at the end."""
        connection = self._connection
        if connection.loop.time() > connection.deadline:
            raise timed_out()
        while not (data := connection.take()) and not connection.complete:
            await connection.change()
        if self.copy is not None and len(self.copy) < _MAX_COPY_BYTES:
            self.copy += data
        return data

    async def body(self, limit_bytes: int = MAX_REPLY_BYTES) -> bytes:
        pieces = [await self.chunk()]
        size = len(pieces[0])
        while size <= limit_bytes and not self._connection.is_drained:
            pieces.append(await self.chunk())
            size += len(pieces[-1])
        if size > limit_bytes:
            raise ApiError("upstream_error", "The upstream sent a reply that is too large.")
        return b"".join(pieces)

    async def read_trailer(self) -> None:
        """Give the end of the HTTP message a moment to follow the end of the stream, to keep the connection."""
        if not self._connection.is_drained:
            self._connection.deadline = self._connection.loop.time() + _TRAILER_WAIT_S
            with suppress(ApiError):
                await self.body(1024)


class Transport:
    """Tenants' concurrency limits bound the connections; a limit here would queue one behind another."""

    def __init__(self) -> None:
        self._idle: dict[_Origin, dict[Connection, None]] = {}

    async def aclose(self) -> None:
        for connection in [connection for idle in self._idle.values() for connection in idle]:
            connection.close()

    async def fetch(self, url: str) -> bytes:
        """A small public document."""
        async with self.send(Endpoint(url), "GET", "", {}, None, QUICK) as response:
            if response.status != 200:
                raise ApiError("upstream_error", f"The answer had status {response.status}.")
            return await response.body(1024 * 1024)

    def send(
        self,
        endpoint: Endpoint,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | None,
        timeouts: Timeouts,
    ) -> "Sending":
        """For `async with`. The response is void once the block has ended."""
        return Sending(self, endpoint, method, path, headers, body, timeouts)

    def idle(self, origin: _Origin) -> Connection | None:
        while idle := self._idle.get(origin):
            if (connection := idle.popitem()[0]).is_open:
                return connection
        return None

    def give_back(self, origin: _Origin, connection: Connection) -> None:
        if connection.rest():
            self._idle.setdefault(origin, {})[connection] = None

    async def connect(self, origin: _Origin, limit_s: float) -> Connection:
        loop, tls = asyncio.get_running_loop(), self._tls if origin.tls_name else None
        try:
            async with asyncio.timeout(limit_s):
                found = await loop.getaddrinfo(origin.address, origin.port, type=socket.SOCK_STREAM)
                sock = await aiohappyeyeballs.start_connection(found, happy_eyeballs_delay=0.25)
                protocol = partial(Connection, partial(self._forget, origin))
                return (await loop.create_connection(protocol, sock=sock, ssl=tls, server_hostname=origin.tls_name))[1]
        except (OSError, UnicodeError) as error:
            raise _unreachable(_why_no_connection(error)) from None

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def _forget(self, origin: _Origin, connection: Connection) -> None:
        (idle := self._idle.get(origin, {})).pop(connection, None)
        if not idle:
            self._idle.pop(origin, None)


class Sending(Struct):
    transport: Transport
    endpoint: Endpoint
    method: str
    path: str
    headers: Mapping[str, str]
    body: bytes | None
    timeouts: Timeouts
    late_headers: Callable[[], Awaitable[Mapping[str, str]]] | None = None  # that may have to be fetched first
    _held: tuple[_Origin, Connection] | None = None

    async def __aenter__(self) -> Response:
        if self.late_headers:
            self.headers = {**self.headers, **await self.late_headers()}
        origin, start = _start_of(self.endpoint, self.method, self.path)
        head, timeouts, sent_at = self._head(start), self.timeouts, asyncio.get_running_loop().time()
        wait_s, reused = min(timeouts.first_byte_seconds, timeouts.total_seconds), self.transport.idle(origin)
        while True:
            connection = reused or await self.transport.connect(origin, min(timeouts.connect_seconds, wait_s))
            self._held, connection.deadline = (origin, connection), sent_at + wait_s
            try:
                connection.send(head, self.body or b"", close=self.headers.get("connection") == "close")
                while not connection.status:
                    await connection.change()
                return Response(connection, timeouts, sent_at)
            except BaseException as error:
                await self.__aexit__()
                # The server may have closed an idle connection just then. Only a GET is safe to send twice.
                if not (reused and self.method == "GET" and type(error) is ApiError and not connection.heard):
                    raise
                reused = None

    async def __aexit__(self, *_: object) -> None:
        if self._held:
            self.transport.give_back(*self._held)
            self._held = None

    def _head(self, start: str) -> bytes:
        lines = list(map(": ".join, self.headers.items()))
        if not "".join(lines).isprintable():
            raise ApiError("upstream_error", "A header for the upstream has a control character.")
        if self.body is not None or self.method == "POST":
            lines.append(f"content-length: {len(self.body or b'')}")
        return (start + "\r\n".join([*lines, "\r\n"])).encode()


@lru_cache(maxsize=4096)
def _start_of(endpoint: Endpoint, method: str, path: str) -> tuple[_Origin, str]:
    """Where to connect, and the part of the head that every such request has."""
    try:
        parts = urlsplit(endpoint.url + path)
        named, secure = urlsplit(f"//{endpoint.host}") if endpoint.host else parts, parts.scheme == "https"
        name, port = (named.hostname or "").encode("idna").decode(), parts.port or (443 if secure else 80)
    except ValueError:
        raise _unreachable("its URL is not valid") from None
    if not (parts.hostname and name.isprintable() and parts.scheme in ("http", "https")):
        raise _unreachable("its URL is not valid")
    host = (f"[{name}]" if ":" in name else name) + (f":{parts.port}" if parts.port else "")
    target = quote((parts.path or "/") + (parts.query and f"?{parts.query}"), safe="%/?&=:@+,;!$'()*")
    return _Origin(
        parts.hostname, port, name if secure else None
    ), f"{method} {target} HTTP/1.1\r\nhost: {host}\r\n{_HEADERS}"


def _unreachable(cause: str) -> ApiError:
    return UnreachableError("upstream_unavailable", "The upstream cannot be reached.").because(cause)


def _why_no_connection(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"TLS failed: its certificate is not trusted ({error.verify_message})"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason}); check that the port speaks https"
    if isinstance(error, socket.gaierror | UnicodeError):
        return "its host name does not resolve"
    if isinstance(error, TimeoutError):
        return "the connection timed out"
    number = error.errno if isinstance(error, OSError) else None
    if number == errno.ECONNREFUSED:
        return REFUSED
    if isinstance(error, ConnectionError):
        return "it reset the connection; if the URL is https, check that the port speaks TLS"
    return f"no connection could be made ({os.strerror(number) if number else 'every address failed'})"
