"""What the two HTTP transports have in common: their interface, addresses and errors.

`llhttp_transport` carries model calls, where the cost of each request counts, and `httpx_transport` carries
everything else. Neither keeps cookies, follows redirects or decompresses, and both bound every wait.
"""

import errno
import math
import os
import socket
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from io import BytesIO
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from cachewall.config.settings import Timeouts
from cachewall.dialects.upstream_errors import too_large
from cachewall.telemetry.logs import fields, log
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError
from cachewall_wire.own_troubles import own_trouble

MAX_REPLY_BYTES = 64 * 1024 * 1024
MAX_COPY_BYTES = 1024 * 1024
KEEP_ALIVE_S = 4  # vLLM and SGLang close an idle connection after 5
TRAILER_WAIT_S = 0.02
MAX_TRAILER_BYTES = 1024
CONTROL_TIMEOUTS = Timeouts(connect_seconds=10, first_byte_seconds=5, total_seconds=5)  # for calls that run no model
DEFAULT_HEADERS = {
    "accept": "*/*",
    "accept-encoding": "identity",
    "content-type": "application/json",
    "user-agent": "cachewall",
}

# Values of `ApiError.cause`.
REFUSED = "it refused the connection"
RESET = "it reset the connection"
CLOSED_EARLY = "it closed or reset the connection before its reply was complete"
NOT_HTTP = "its reply is not HTTP; check the URL's scheme and port"
INVALID_URL = "its URL is not valid"

_OWN_WAIT_S = 0.1
_DEFAULT_PORTS = {"http": 80, "https": 443}
_WARN_EVERY_S = 10


class RareWarning:
    """A warning that is logged at most once in a while, since every call may have cause for it."""

    def __init__(self, message: str) -> None:
        self._message = message
        self._logged_at = -math.inf

    def log(self, **values: object) -> None:
        """Log the warning with these fields, unless it was logged a moment ago."""
        now = time.monotonic()
        if now - self._logged_at >= _WARN_EVERY_S:
            self._logged_at = now
            log.warning(self._message, extra=fields(**values))


_OWN_TROUBLE = RareWarning("the gateway cannot open a connection, for a reason of its own")


class UnreachableError(ApiError):
    """No connection was made, so the upstream has seen nothing of the request."""


class OwnTroubleError(ApiError):
    """The gateway itself ran out of something, such as descriptors. That says nothing of the upstream."""


class TimedOutError(ApiError):
    """A connection was made, but the upstream did not answer in time."""


class Endpoint(NamedTuple):
    """A base URL to send requests to."""

    url: str
    host: str | None = None  # for the Host header and TLS, where the URL has one of its addresses
    owner: str | None = None  # the tenant whose own URL it is, if it is not the operator's

    @classmethod
    def at(cls, url: str, address: str) -> "Endpoint":
        """Return the endpoint that reaches `url` at one of the IP addresses of its host."""
        parts = urlsplit(url)
        return cls(parts._replace(netloc=join_host(address, parts.port)).geturl(), parts.netloc)

    @property
    def root(self) -> "Endpoint":
        """The endpoint without `/v1`, where an engine has its own routes."""
        return self._replace(url=self.url.removesuffix("/v1"))


class Origin(NamedTuple):
    """Where a connection goes. Only requests with the same origin may share one."""

    address: str
    port: int
    tls_name: str | None  # the name that the certificate must have, or None for plain HTTP
    owner: str | None  # the tenant whose own URL names it, or None for the operator


class Destination(NamedTuple):
    """A URL taken apart into what a request needs."""

    origin: Origin
    host_header: str
    target: str  # the path and the query, percent-encoded


class Response(ABC):
    """A reply whose head has arrived. Its body can be read until the `async with` block that gave it ends."""

    status: int
    copy: bytearray | None = None  # If set, it keeps the first `MAX_COPY_BYTES` or so of what is read.
    _raw_headers: list[tuple[bytes, bytes]]

    @cached_property
    def headers(self) -> Mapping[str, str]:
        """The headers by their names in lower case. The values of a repeated one are joined by commas."""
        headers: dict[str, str] = {}
        for raw_name, raw_value in self._raw_headers:
            name = raw_name.decode("latin-1").lower()
            value = raw_value.decode("latin-1").strip()
            if name in headers:
                value = f"{headers[name]}, {value}"
            headers[name] = value
        return headers

    async def body(
        self,
        limit_bytes: int = MAX_REPLY_BYTES,
        make_room: Callable[[int], Awaitable[None]] | None = None,
        start: bytes = b"",
    ) -> bytes:
        """Read the rest of the body. Raises if it is longer than `limit_bytes`.

        `make_room` is awaited with the size so far, before each chunk is kept. `start` is what has been read already.
        """
        with BytesIO() as body:  # It grows in place, and is freed even if an error's traceback is kept.
            body.write(start)
            while True:
                chunk = await self.chunk()
                size_bytes = body.tell() + len(chunk)
                if size_bytes > limit_bytes:
                    raise too_large("a reply")
                if make_room:
                    asked_at = time.monotonic()
                    await make_room(size_bytes)
                    if time.monotonic() - asked_at > _OWN_WAIT_S:  # That wait was not the upstream's.
                        self.made_progress()
                body.write(chunk)
                if self._is_drained():
                    return body.getvalue()

    def report_backlog(self, on_backlog: Callable[[int], object]) -> None:  # noqa: B027
        """Have `on_backlog` told of the bytes that pile up while nobody reads. If it raises, the reply fails so."""

    @abstractmethod
    async def chunk(self) -> bytes:
        """Return the next bytes of the body, or none at its end."""

    @abstractmethod
    def made_progress(self) -> None:
        """Restart the idle clock. The reader decides what counts, since keep-alives can go on for ever."""

    @abstractmethod
    async def read_trailer(self) -> None:
        """Give the end of the HTTP message a moment to follow the end of the stream, to keep the connection."""

    @abstractmethod
    def _is_drained(self) -> bool:
        """Return whether the whole body has been read."""


class Transport(ABC):
    """Sends HTTP requests. It does not limit its connections, since that would queue one request behind another."""

    @abstractmethod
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
        """Send a partition's request, for `async with`. Leaving the block before the reply has ended cancels it."""

    @abstractmethod
    async def aclose(self) -> None:
        """Close the connections that are kept alive."""


def destination_of(endpoint: Endpoint, path: str) -> Destination:
    """Work out where a request for `path` goes. Raises `UnreachableError` if the URL is not valid."""
    try:
        url = urlsplit(endpoint.url + path)
        port = url.port
        hostname = url.hostname
        if endpoint.host:
            hostname = urlsplit(f"//{endpoint.host}").hostname
        ascii_name = (hostname or "").encode("idna").decode()
    except ValueError:
        raise unreachable(INVALID_URL) from None
    if not url.hostname or not ascii_name.isprintable() or url.scheme not in _DEFAULT_PORTS:
        raise unreachable(INVALID_URL)

    target = url.path or "/"
    if url.query:
        target += f"?{url.query}"
    tls_name = ascii_name if url.scheme == "https" else None
    return Destination(
        origin=Origin(url.hostname, port or _DEFAULT_PORTS[url.scheme], tls_name, endpoint.owner),
        host_header=join_host(ascii_name, port),
        target=quote(target, safe="%/?&=:@+,;!$'()*"),
    )


def join_host(host: str, port: int | None) -> str:
    """Write a host and a port as a URL has them."""
    if ":" in host:
        host = f"[{host}]"
    if port:
        return f"{host}:{port}"
    return host


def check_headers(headers: Mapping[str, str]) -> None:
    """Raise if a header has a control character, with which it could start another."""
    if not "".join([*headers, *headers.values()]).isprintable():
        raise ApiError("upstream_error", "A header for the upstream has a control character.")


def timed_out() -> ApiError:
    """Make the error for an upstream that did not answer in time."""
    return TimedOutError("upstream_error", "The upstream did not answer in time.").because("it did not answer in time")


def connection_broke(cause: str) -> ApiError:
    """Make the error for a connection that failed after it was made."""
    return ApiError("upstream_error", "The connection to the upstream broke.").because(cause)


def unreachable(cause: str) -> ApiError:
    """Make the error for a connection that could not be made."""
    return UnreachableError("upstream_unavailable", "The upstream cannot be reached.").because(cause)


def gateway_is_short(trouble: str) -> ApiError:
    """Log that the gateway itself is out of something, and make the error for it."""
    _OWN_TROUBLE.log(reason=trouble)
    message = "The gateway is overloaded, and cannot open a connection to the upstream."
    return OwnTroubleError("overloaded", message, headers={"retry-after": "1"}).because(f"the gateway is {trouble}")


def failure_to_connect(error: OSError | UnicodeError) -> ApiError:
    """Make the error for a connection that could not be made, through the upstream's fault or the gateway's."""
    trouble = own_trouble(error)
    if trouble:
        return gateway_is_short(trouble)
    return unreachable(_why_no_connection(error))


def _why_no_connection(error: OSError | UnicodeError) -> str:
    """Explain a failure to connect, for the operator."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"TLS failed: its certificate is not trusted ({error.verify_message})"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason}); check that the port speaks https"
    if isinstance(error, socket.gaierror | UnicodeError):
        return "its host name does not resolve"
    if isinstance(error, TimeoutError):
        return "the connection timed out"
    if error.errno == errno.ECONNREFUSED:
        return REFUSED
    if isinstance(error, ConnectionError):
        return "it reset the connection; if the URL is https, check that the port speaks TLS"
    if error.errno:
        return f"no connection could be made ({os.strerror(error.errno)})"
    return "no connection could be made (every address failed)"
