"""Opening a connection for a model call."""

import asyncio
import socket
import time
from collections.abc import Callable
from functools import partial

import aiohappyeyeballs

from cachewall.upstreams.connection import Connection
from cachewall.upstreams.resolver import Address, Resolver
from cachewall.upstreams.threads import FairThreads
from cachewall.upstreams.tls import TlsLayer, TrustStore
from cachewall.upstreams.transport import Origin, ProxyError, failure_to_connect, gateway_is_short, join_host
from cachewall.upstreams.tunnel import Tunnel
from cachewall_wire.fair_queue import FairQueue

_NEXT_ADDRESS_AFTER_S = 0.25
_OPENED_AT_ONCE = 32  # in one turn of the event loop
_HANDSHAKE_THREADS = 2
_MAX_THREAD_WAIT_S = 30


class Connector:
    """Opens connections. In a burst, tenants take turns at opening sockets and at the work of TLS handshakes."""

    def __init__(self) -> None:
        self._resolver = Resolver()
        self._trust_store = TrustStore()
        self._openings = FairQueue(_OPENED_AT_ONCE)
        self._handshake_threads = FairThreads("handshake", _HANDSHAKE_THREADS)

    async def connect(
        self, origin: Origin, tenant: str, on_closed: Callable[[Connection], object], timeout_s: float
    ) -> Connection:
        """Open a connection for one of a tenant's calls. Raises `UnreachableError` or `OwnTroubleError`."""
        await self._openings.acquire(tenant)
        asyncio.get_running_loop().call_soon(self._openings.release, tenant)

        connection = Connection(origin, on_closed)
        try:
            await self._open(origin, tenant, connection, timeout_s)
        except BaseException as error:
            connection.connection_lost(None)
            if isinstance(error, OSError | UnicodeError):
                raise failure_to_connect(error) from None
            raise
        return connection

    async def aclose(self) -> None:
        """Stop the lookups and the threads."""
        await self._resolver.aclose()
        self._handshake_threads.close()

    async def _open(self, origin: Origin, tenant: str, protocol: asyncio.Protocol, timeout_s: float) -> None:
        """Connect `protocol` to an origin. A proxy is asked for a tunnel for TLS, and is itself sent plain HTTP."""
        if origin.tls_name is None:
            if origin.proxy:
                await self._open_to_proxy(origin, tenant, protocol, timeout_s)
            else:
                await self._open_socket(origin, protocol, timeout_s)
            return

        tls = TlsLayer(await self._trust_store.context(origin.tls), origin.tls_name)
        started = time.monotonic()
        if origin.proxy:
            tunnel = Tunnel()
            await self._open_to_proxy(origin, tenant, tunnel, timeout_s)
            async with asyncio.timeout(timeout_s - (time.monotonic() - started)):
                await tunnel.open(origin.proxy, join_host(origin.address, origin.port), tls)
        else:
            await self._open_socket(origin, tls, timeout_s)
        left_s = timeout_s - (time.monotonic() - started)
        await tls.handshake(protocol, partial(self._run_handshake_step, tenant), left_s)

    async def _open_to_proxy(self, origin: Origin, tenant: str, protocol: asyncio.Protocol, timeout_s: float) -> None:
        try:
            await self._open(origin.of_proxy, tenant, protocol, timeout_s)
        except (OSError, UnicodeError) as error:
            raise ProxyError.of_failure(error) from None

    async def _open_socket(self, origin: Origin, protocol: asyncio.Protocol, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                addresses = await self._resolver.resolve(origin.address, origin.owner)
                await _connect_to_any(addresses, origin.port, protocol)
        except BaseException as error:
            protocol.connection_lost(None)  # The event loop closes the socket, but does not say so.
            if isinstance(error, ConnectionError):
                self._resolver.forget(origin.address, origin.owner)
            raise

    async def _run_handshake_step(self, tenant: str, step: Callable[[], bool]) -> bool:
        try:
            async with asyncio.timeout(_MAX_THREAD_WAIT_S):
                return await self._handshake_threads.run(tenant, step)
        except TimeoutError:
            raise gateway_is_short("out of processor time for TLS handshakes") from None


async def _connect_to_any(addresses: list[Address], port: int, protocol: asyncio.Protocol) -> None:
    loop = asyncio.get_running_loop()
    if len(addresses) == 1:
        await loop.create_connection(lambda: protocol, addresses[0].ip, port)
        return
    candidates = [(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (ip, port)) for family, ip in addresses]
    sock = await aiohappyeyeballs.start_connection(candidates, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER_S)
    await loop.create_connection(lambda: protocol, sock=sock)
