"""HTTP to upstreams: one connection pool, with no cookies, no redirects and a bound on every wait.

A connection goes back to the pool only once its reply has been read to the end. Any other is closed, which
cancels the request upstream and leaves no reply behind for the next caller.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp

from cachewall.config.settings import Timeouts
from cachewall_wire.errors import ApiError

MAX_REPLY_BYTES = 64 * 1024 * 1024
QUICK = Timeouts(connect_seconds=10, first_byte_seconds=5, total_seconds=5)  # for all that runs no model
_KEEP_ALIVE_S = 4  # vLLM and SGLang close an idle connection after 5
_TRAILER_WAIT_S = 0.02
_MAX_COPY_BYTES = 1024 * 1024
_HEADERS = {"accept-encoding": "identity", "content-type": "application/json", "user-agent": "cachewall"}


class UnreachableError(ApiError):
    """No connection was made, so the upstream has seen nothing of the request."""


class TimedOutError(ApiError):
    pass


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


class Response:
    def __init__(self, raw: aiohttp.ClientResponse, timeouts: Timeouts, sent_at: float) -> None:
        self.status = raw.status
        self.headers: Mapping[str, str] = raw.headers
        self.copy: bytearray | None = None  # if set, it keeps the start of what is read
        self._content = raw.content
        self._timeouts = timeouts
        self._end = sent_at + timeouts.total_seconds
        self._deadline = min(self._end, sent_at + timeouts.first_byte_seconds)

    def made_progress(self) -> None:
        """Restart the idle clock. The reader decides what counts, since keep-alives can go on for ever."""
        self._deadline = min(self._end, asyncio.get_running_loop().time() + self._timeouts.idle_seconds)

    async def chunk(self) -> bytes:
        """The next bytes, or none at the end."""
        try:
            if asyncio.get_running_loop().time() > self._deadline:
                raise TimeoutError
            async with asyncio.timeout_at(self._deadline):
                data = await self._content.readany()
        except TimeoutError:
            raise timed_out() from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
            raise _broke() from None
        if self.copy is not None and len(self.copy) < _MAX_COPY_BYTES:
            self.copy += data
        return data

    async def body(self, limit_bytes: int = MAX_REPLY_BYTES) -> bytes:
        body = bytearray()
        while chunk := await self.chunk():
            body += chunk
            if len(body) > limit_bytes:
                raise ApiError("upstream_error", "The upstream sent a reply that is too large.")
        return bytes(body)

    async def read_trailer(self) -> None:
        """Give the end of the HTTP message a moment to follow the end of the stream, to keep the connection."""
        if not self._content.at_eof():
            self._deadline = asyncio.get_running_loop().time() + _TRAILER_WAIT_S
            with suppress(ApiError):
                await self.body(1024)


class Transport:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            # Tenants' concurrency limits bound the connections; a limit here would queue one behind another.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def fetch(self, url: str) -> bytes:
        """A small public document."""
        async with self.send(Endpoint(url), "GET", "", {}, None, QUICK) as response:
            if response.status != 200:
                raise ApiError("upstream_error", f"The answer had status {response.status}.")
            return await response.body(1024 * 1024)

    @asynccontextmanager
    async def send(
        self,
        endpoint: Endpoint,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | None,
        timeouts: Timeouts,
    ) -> AsyncIterator[Response]:
        sent_at = asyncio.get_running_loop().time()
        server_name = None
        if endpoint.host:
            headers = {**headers, "host": endpoint.host}
            server_name = urlsplit(f"//{endpoint.host}").hostname if endpoint.url.startswith("https") else None
        try:
            async with asyncio.timeout(min(timeouts.first_byte_seconds, timeouts.total_seconds)):
                raw = await self._session.request(
                    method,
                    endpoint.url + path,
                    server_hostname=server_name,
                    headers={**_HEADERS, **headers},
                    data=body,
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(total=None, connect=timeouts.connect_seconds),
                )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise UnreachableError("upstream_unavailable", "The upstream cannot be reached.") from None
        except TimeoutError:
            raise timed_out() from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
            raise _broke() from None
        try:
            yield Response(raw, timeouts, sent_at)
        finally:
            if raw.content.at_eof():
                raw.release()
            else:
                raw.close()


def timed_out() -> ApiError:
    return TimedOutError("upstream_error", "The upstream did not answer in time.")


def _broke() -> ApiError:
    return ApiError("upstream_error", "The connection to the upstream broke.")
