"""Asking a proxy for a tunnel to an upstream."""

import asyncio
import re
from typing import cast

from cachewall.upstreams.proxies import Proxy
from cachewall.upstreams.transport import ProxyError

_MAX_HEAD_BYTES = 64 * 1024
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] (\d{3})")


class Tunnel(asyncio.Protocol):
    """The protocol of a connection to a proxy, until `open` gives the connection to another."""

    def __init__(self) -> None:
        self._transport: asyncio.Transport | None = None
        self._head = b""
        self._has_answer = asyncio.Event()

    async def open(self, proxy: Proxy, target: str, protocol: asyncio.Protocol) -> None:
        """Ask for a tunnel to `HOST:PORT`, and connect `protocol` to it. If this raises, the connection is closed."""
        try:
            if self._transport:
                self._transport.write(_connect_request(proxy, target))
            await self._has_answer.wait()
            transport = self._transport_if_open()
        except BaseException:
            if self._transport:
                self._transport.abort()
            raise
        transport.set_protocol(protocol)
        protocol.connection_made(transport)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._head = (self._head + data)[:_MAX_HEAD_BYTES]
        if b"\r\n\r\n" in self._head or len(self._head) == _MAX_HEAD_BYTES:
            self._has_answer.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self._has_answer.set()

    def _transport_if_open(self) -> asyncio.Transport:
        """Return the transport if the proxy has opened the tunnel, and otherwise raise `ProxyError`."""
        status_line = _STATUS_LINE.match(self._head)
        if status_line and not status_line[1].startswith(b"2"):
            raise ProxyError.of_status(int(status_line[1]))
        if not status_line or not self._transport or not self._head.endswith(b"\r\n\r\n"):
            raise ProxyError("its proxy opened no tunnel; check the proxy's scheme and port")
        return self._transport


def _connect_request(proxy: Proxy, target: str) -> bytes:
    head = f"CONNECT {target} HTTP/1.1\r\nhost: {target}\r\n"
    for name, value in proxy.headers.items():
        head += f"{name}: {value}\r\n"
    return f"{head}\r\n".encode()
