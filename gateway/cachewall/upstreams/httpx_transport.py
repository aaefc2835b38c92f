"""The transport for every call that is not a tenant's or a probe's model call, on httpx.

It uses httpx's connection pools without its client. The client is what keeps cookies, follows redirects, reads proxies
from the environment and logs each URL, and none of that is wanted.
"""

import asyncio
import re
import socket
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from typing import NamedTuple

import httpx

from cachewall.config.network import ClientTls, NetworkSettings
from cachewall.config.settings import Timeouts
from cachewall.upstreams.compression import decompressed
from cachewall.upstreams.proxies import Proxy
from cachewall.upstreams.resolver import Resolver
from cachewall.upstreams.tls import MAX_CONTEXTS, TrustStore
from cachewall.upstreams.transport import (
    CLOSED_EARLY,
    CONTROL_TIMEOUTS,
    DEFAULT_HEADERS,
    INVALID_URL,
    KEEP_ALIVE_S,
    MAX_COPY_BYTES,
    MAX_TRAILER_BYTES,
    NOT_HTTP,
    RESET,
    TRAILER_WAIT_S,
    Destination,
    Endpoint,
    Origin,
    ProxyError,
    Response,
    StreamedBody,
    Transport,
    UnreachableError,
    check_headers,
    connection_broke,
    destination_of,
    failure_to_connect,
    join_host,
    timed_out,
    unreachable,
)
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError

_MAX_DOCUMENT_BYTES = 1024 * 1024
_MAX_IDLE_CONNECTIONS = 100  # The pool's work for each request grows with the square of this.
_MAX_ADDRESSES = 3  # that are tried, of a tenant's own host
_DEFAULT_NETWORK = NetworkSettings()
_FAILURES = (httpx.TransportError, OSError, UnicodeError)


class _PoolKey(NamedTuple):
    """httpx pools by address alone. With a pool for each of these, a connection serves only what was checked."""

    tls_name: str | None
    tls: ClientTls | None
    proxy: Proxy | None


class HttpxTransport(Transport):
    """Sends requests with httpx.

    Without `keep_alive`, each request has a connection of its own. So a health check or a reading never fails merely
    because the server had just closed an idle one.
    """

    def __init__(self, *, keep_alive: bool = False) -> None:
        self.resolver = Resolver()
        self._trust_store = TrustStore()
        self._limits = httpx.Limits(
            max_connections=None,
            max_keepalive_connections=_MAX_IDLE_CONNECTIONS if keep_alive else 0,
            keepalive_expiry=KEEP_ALIVE_S,
        )
        self._pools: dict[_PoolKey, httpx.AsyncHTTPTransport] = {}

    async def fetch(self, url: str, network: NetworkSettings = _DEFAULT_NETWORK) -> bytes:
        """Get a small document. Raises unless the status is 200."""
        endpoint = Endpoint(url, tls=network.tls, proxy=network.proxy)
        async with self.send(endpoint, "GET", "", network.fixed_headers(), None, CONTROL_TIMEOUTS) as response:
            if response.status != 200:
                raise ApiError("upstream_error", f"The answer had status {response.status}.")
            return await response.body(_MAX_DOCUMENT_BYTES)

    def send_for(
        self,
        partition: Partition,
        endpoint: Endpoint,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | None,
        timeouts: Timeouts,
    ) -> AbstractAsyncContextManager[Response]:
        """Send one of an audit's requests. They are all its own, and share connections to keep its timings steady."""
        if not partition.is_probe:
            raise RuntimeError("a tenant's request must not go over a shared connection")
        return self.send(endpoint, method, path, headers, body, timeouts)

    @asynccontextmanager
    async def send(
        self,
        endpoint: Endpoint,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | StreamedBody | None,
        timeouts: Timeouts,
    ) -> AsyncIterator[Response]:
        """Send a request, for `async with`. The time that a streamed body takes counts only towards the total."""
        destination = destination_of(endpoint, path)
        check_headers(headers)
        sent_at = asyncio.get_running_loop().time()
        head_timeout_s = min(timeouts.first_byte_seconds, timeouts.total_seconds)
        if isinstance(body, StreamedBody):
            head_timeout_s = timeouts.total_seconds
        head_deadline = sent_at + head_timeout_s
        connect_timeout_s = min(timeouts.connect_seconds, head_timeout_s)
        try:
            pool = await self._pool_for(destination.origin)
            async with asyncio.timeout(connect_timeout_s):
                addresses = await self._addresses_of(destination.origin)
        except (OSError, UnicodeError) as error:
            raise failure_to_connect(error) from None

        requests = [_build_request(destination, address, method, headers, body) for address in addresses]
        for request in requests:
            request.extensions["timeout"] = {"connect": connect_timeout_s / len(requests)}
        has_proxy = destination.origin.proxy is not None
        response = await _read_first_head(pool, requests, head_deadline, has_proxy=has_proxy)
        async with aclosing(response):
            yield decompressed(_HttpxResponse(response, timeouts, sent_at, head_deadline))

    async def aclose(self) -> None:
        for pool in list(self._pools.values()):
            await pool.aclose()
        await self.resolver.aclose()

    async def _addresses_of(self, origin: Origin) -> list[str]:
        """Return what to connect to. A tenant's own host is resolved here, since httpx would use shared threads."""
        if origin.owner is None or origin.proxy:
            return [origin.address]
        addresses = await self.resolver.resolve(origin.address, origin.owner)
        ipv4_first = sorted(addresses, key=lambda address: address.family != socket.AF_INET)
        return [address.ip for address in ipv4_first[:_MAX_ADDRESSES]]

    async def _pool_for(self, origin: Origin) -> httpx.AsyncHTTPTransport:
        key = _PoolKey(origin.tls_name, origin.tls, origin.proxy)
        pool = self._pools.get(key)
        if pool is None:
            pool = httpx.AsyncHTTPTransport(
                verify=await self._context_for(origin),
                proxy=await self._httpx_proxy(origin),
                trust_env=False,
                limits=self._limits,
            )
            pool = self._pools.setdefault(key, pool)
            if len(self._pools) > MAX_CONTEXTS:  # Only an audit keeps connections alive, and it has few pools.
                del self._pools[next(iter(self._pools))]
        return pool

    async def _context_for(self, origin: Origin) -> ssl.SSLContext:
        if origin.tls_name is None:
            return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # It trusts nobody, and costs nothing to make.
        return await self._trust_store.context(origin.tls)

    async def _httpx_proxy(self, origin: Origin) -> httpx.Proxy | None:
        proxy = origin.proxy
        if proxy is None:
            return None
        address = join_host(proxy.host, proxy.port)
        if not proxy.is_tls:
            return httpx.Proxy(f"http://{address}", headers=proxy.headers)
        context = await self._context_for(origin.of_proxy)
        return httpx.Proxy(f"https://{address}", headers=proxy.headers, ssl_context=context)


class _HttpxResponse(Response):
    """A reply that is read through httpx, as it came. httpx would expand a compressed body with no bound."""

    def __init__(self, response: httpx.Response, timeouts: Timeouts, sent_at: float, deadline: float) -> None:
        self.status = response.status_code
        self._raw_headers = response.headers.raw
        self._chunks = response.aiter_raw()
        self._has_ended = False
        self._loop = asyncio.get_running_loop()
        self._idle_s = timeouts.idle_seconds
        self._deadline = deadline
        self._last_deadline = sent_at + timeouts.total_seconds

    async def chunk(self) -> bytes:
        if self._loop.time() > self._deadline:
            raise timed_out()
        try:
            async with asyncio.timeout_at(self._deadline):
                data = await anext(self._chunks, b"")
        except _FAILURES as error:
            raise _error_after_connecting(error) from None
        self._has_ended = not data
        if self.copy is not None and len(self.copy) < MAX_COPY_BYTES:
            self.copy += data
        return data

    def made_progress(self) -> None:
        self._deadline = min(self._last_deadline, self._loop.time() + self._idle_s)

    async def read_trailer(self) -> None:
        self._deadline = self._loop.time() + TRAILER_WAIT_S
        with suppress(ApiError):
            await self.body(MAX_TRAILER_BYTES)

    def _is_drained(self) -> bool:
        return self._has_ended


def _build_request(
    destination: Destination, address: str, method: str, headers: Mapping[str, str], body: bytes | StreamedBody | None
) -> httpx.Request:
    all_headers = {"host": destination.host_header, **DEFAULT_HEADERS, **headers}
    if body is not None:  # httpx would add it too, but not in lower case like the rest.
        size_bytes = body.size_bytes if isinstance(body, StreamedBody) else len(body)
        all_headers["content-length"] = str(size_bytes)
    origin = destination.origin
    scheme = "https" if origin.tls_name else "http"
    try:
        return httpx.Request(
            method,
            f"{scheme}://{join_host(address, origin.port)}{destination.target}",
            headers=[(name.encode(), value.strip().encode()) for name, value in all_headers.items()],
            content=body.pieces() if isinstance(body, StreamedBody) else body,
            extensions={"sni_hostname": None if origin.proxy else origin.tls_name},
        )
    except (httpx.InvalidURL, UnicodeError):
        raise unreachable(INVALID_URL) from None


async def _read_first_head(
    pool: httpx.AsyncHTTPTransport, requests: list[httpx.Request], deadline: float, *, has_proxy: bool
) -> httpx.Response:
    """Send the first of `requests` whose address can be reached, and wait for the head of its reply."""
    for request in requests[:-1]:
        with suppress(UnreachableError):
            return await _read_head(pool, request, deadline, has_proxy=has_proxy)
    return await _read_head(pool, requests[-1], deadline, has_proxy=has_proxy)


async def _read_head(
    pool: httpx.AsyncHTTPTransport, request: httpx.Request, deadline: float, *, has_proxy: bool
) -> httpx.Response:
    """Send a request, and wait for the head of its reply.

    httpx's own timeouts start again with each byte, so they bound only the connecting. From the moment when the
    request begins to go out, `deadline` applies, and a failure no longer means that the upstream has seen nothing.
    """
    timeout = asyncio.timeout(None)

    async def on_event(name: str, _: object) -> None:
        if name == "http11.send_request_headers.started":
            timeout.reschedule(deadline)

    request.extensions["trace"] = on_event
    try:
        async with timeout:
            return await pool.handle_async_request(request)
    except _FAILURES as error:
        if isinstance(error, httpx.ProxyError) and (status := re.match(r"\d{3}", str(error))):
            raise failure_to_connect(ProxyError.of_status(int(status[0]))) from None
        has_sent = timeout.when() is not None
        # A request for a tunnel goes out before the connection to the upstream is made.
        if has_sent and not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
            raise _error_after_connecting(error) from None
        cause = _system_error_behind(error)
        if has_proxy and not has_sent:
            cause = ProxyError.of_failure(cause)
        raise failure_to_connect(cause) from None


def _error_after_connecting(error: Exception) -> ApiError:
    """Turn a failure into our own error, without httpx's message, which may quote the reply."""
    if isinstance(error, TimeoutError | httpx.TimeoutException):
        return timed_out()
    if isinstance(error, httpx.NetworkError):
        return connection_broke(RESET)
    if isinstance(error, httpx.RemoteProtocolError) and str(error).startswith(("illegal", "malformed")):
        return connection_broke(NOT_HTTP)
    return connection_broke(CLOSED_EARLY)


def _system_error_behind(failure: Exception) -> OSError | UnicodeError:
    """Find why a connection could not be made, below the errors that httpx, httpcore and anyio wrap it in."""
    if isinstance(failure, httpx.ConnectTimeout):
        return TimeoutError()
    error: BaseException | None = failure
    while error is not None and not isinstance(error, ssl.SSLEOFError | ssl.SSLWantReadError):
        if isinstance(error, ExceptionGroup):  # One for each address. A host has refused only if all of them have.
            numbers = {getattr(attempt, "errno", None) for attempt in error.exceptions}
            if len(numbers) > 1:
                return OSError()
            error = error.exceptions[0]
        if isinstance(error, UnicodeError) or (isinstance(error, OSError) and error.errno):
            return error
        error = error.__cause__ or error.__context__
    return ConnectionResetError()  # The server hung up during the TLS handshake.
