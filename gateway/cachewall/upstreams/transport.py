"""What the two HTTP transports have in common: their interface, addresses and errors.

`llhttp_transport` carries model calls, where the cost of each request counts, and `httpx_transport` carries
everything else. Neither keeps cookies or follows redirects, and both bound every wait.
"""

import errno
import math
import os
import socket
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from io import BytesIO
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from cachewall.config.network import ClientTls, ProxyUrl
from cachewall.config.settings import Timeouts
from cachewall.dialects.upstream_errors import too_large
from cachewall.telemetry.logs import fields, log
from cachewall.upstreams.proxies import Proxy, proxy_for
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
WANTS_CERTIFICATE = "TLS failed: it wants a client certificate that it trusts; check `tls.cert`"
INVALID_URL = "its URL is not valid"
INVALID_PROXY = "HTTPS_PROXY is not an http:// or https:// URL"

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


class ProxyError(OSError):
    """A proxy cannot be reached, or will not connect to the upstream. The message is for the operator."""

    @classmethod
    def of_status(cls, status: int) -> "ProxyError":
        """Make the error for a proxy's answer to `CONNECT`."""
        advice = "; check its user and password" if status == 407 else ""
        return cls(f"its proxy answered {status}{advice}")

    @classmethod
    def of_failure(cls, error: OSError | UnicodeError) -> OSError | UnicodeError:
        """Make the error for a failure to connect to a proxy, unless that is the gateway's own trouble."""
        if own_trouble(error):
            return error
        return cls(f"its proxy cannot be reached: {_why_no_connection(error)}")


class StreamedBody(NamedTuple):
    """A request's body that is too large to keep in memory."""

    size_bytes: int
    pieces: Callable[[], AsyncIterator[bytes]]


class Endpoint(Struct, frozen=True):
    """A base URL to send requests to."""

    url: str
    host: str | None = None  # for the Host header and TLS, where the URL has one of its addresses
    owner: str | None = None  # the tenant whose own URL it is, if it is not the operator's
    tls: ClientTls | None = None
    proxy: ProxyUrl | None = None  # None goes by the environment

    @classmethod
    def at(cls, url: str, address: str) -> "Endpoint":
        """Return the endpoint that reaches `url` at one of the IP addresses of its host."""
        parts = urlsplit(url)
        return cls(parts._replace(netloc=join_host(address, parts.port)).geturl(), parts.netloc)

    @property
    def root(self) -> "Endpoint":
        """The endpoint without `/v1`, where an engine has its own routes."""
        return replace(self, url=self.url.removesuffix("/v1"))


class Origin(NamedTuple):
    """Where a connection goes. Only requests with the same origin may share one."""

    address: str
    port: int
    tls_name: str | None  # the name that the certificate must have, or None for plain HTTP
    owner: str | None  # the tenant whose own URL names it, or None for the operator
    tls: ClientTls | None = None
    proxy: Proxy | None = None

    @property
    def of_proxy(self) -> "Origin":
        """Where its proxy is. A proxy is trusted by the same authorities, but is shown no certificate."""
        if self.proxy is None:
            return self
        tls = ClientTls(ca=self.tls.ca) if self.tls and self.tls.ca and self.proxy.is_tls else None
        return Origin(self.proxy.host, self.proxy.port, self.proxy.host if self.proxy.is_tls else None, None, tls)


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

    @property
    def is_compressed(self) -> bool:
        """Whether the body has a content encoding. It is quicker than a look at `headers`."""
        for name, value in self._raw_headers:
            if name.lower() == b"content-encoding" and value.strip().lower() not in (b"", b"identity"):
                return True
        return False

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


class DecodedResponse(Response):
    """A reply whose body is decoded as it is read. A subclass says how."""

    def __init__(self, encoded: Response) -> None:
        self.status = encoded.status
        self._raw_headers = encoded._raw_headers
        self._encoded = encoded
        self._has_ended = False

    async def chunk(self) -> bytes:
        data = await self._decode_more()
        self._has_ended = not data
        if self.copy is not None and len(self.copy) < MAX_COPY_BYTES:
            self.copy += data
        return data

    def report_backlog(self, on_backlog: Callable[[int], object]) -> None:
        self._encoded.report_backlog(on_backlog)

    def made_progress(self) -> None:
        self._encoded.made_progress()

    async def read_trailer(self) -> None:
        await self._encoded.read_trailer()

    def _is_drained(self) -> bool:
        return self._has_ended

    @abstractmethod
    async def _decode_more(self) -> bytes:
        """Return the next decoded bytes, or none at the end. It loses nothing if it is cancelled."""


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
    origin = Origin(url.hostname, port or _DEFAULT_PORTS[url.scheme], tls_name, endpoint.owner, endpoint.tls)
    try:
        proxy = proxy_for(endpoint.proxy, ascii_name, origin.port, is_tls=tls_name is not None)
    except ValueError:
        raise unreachable(INVALID_PROXY) from None
    if proxy:  # It looks the name up itself.
        origin = origin._replace(address=ascii_name, proxy=proxy)
    return Destination(
        origin=origin, host_header=join_host(ascii_name, port), target=quote(target, safe="%/?&=:@+,;!$'()*")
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


def wants_certificate(error: BaseException | None) -> bool:
    """Return whether a server has refused the gateway's certificate, or its lack of one."""
    reason = getattr(error, "reason", None) or ""
    return "ALERT" in reason and ("CERTIFICATE" in reason or "UNKNOWN_CA" in reason)


def _why_no_connection(error: OSError | UnicodeError) -> str:
    """Explain a failure to connect, for the operator."""
    if isinstance(error, ProxyError):
        return str(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"TLS failed: its certificate is not trusted ({error.verify_message})"
    if isinstance(error, ssl.SSLError) and wants_certificate(error):
        return WANTS_CERTIFICATE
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
