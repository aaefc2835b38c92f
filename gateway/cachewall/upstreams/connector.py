"""Opening a connection for a model call."""

import asyncio
import socket
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import aiohappyeyeballs

from cachewall.upstreams.connection import Connection
from cachewall.upstreams.resolver import Address, Resolver
from cachewall.upstreams.threads import FairThreads
from cachewall.upstreams.tls import TlsLayer, TrustStore
from cachewall.upstreams.transport import Origin, failure_to_connect, gateway_is_short
from cachewall_wire.fair_queue import FairQueue

_NEXT_ADDRESS_AFTER_S = 0.25
_OPENED_AT_ONCE = 32  # in one turn of the event loop
_HANDSHAKE_THREADS = 2
_MAX_THREAD_WAIT_S = 30

_Protocol = TypeVar("_Protocol", bound=asyncio.Protocol)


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

        new_connection = partial(Connection, origin, on_closed)
        own_wait = _OwnWait(tenant, self._handshake_threads, asyncio.timeout(timeout_s))
        try:
            async with own_wait.timeout:
                if origin.tls_name is None:
                    return await self._open_socket(origin, new_connection)
                context = await self._trust_store.context()
                tls = await self._open_socket(origin, partial(TlsLayer, context, origin.tls_name))
                connection = new_connection()
                await tls.handshake(connection, own_wait.run_on_thread)
                return connection
        except (OSError, UnicodeError) as error:
            raise failure_to_connect(error) from None

    async def aclose(self) -> None:
        """Stop the lookups and the threads."""
        await self._resolver.aclose()
        self._handshake_threads.close()

    async def _open_socket(self, origin: Origin, new_protocol: Callable[[], _Protocol]) -> _Protocol:
        addresses = await self._resolver.resolve(origin.address, origin.owner)
        try:
            return await _connect_to_any(addresses, origin.port, new_protocol)
        except ConnectionError:
            self._resolver.forget(origin.address, origin.owner)
            raise


class _OwnWait:
    """Keeps a connection's wait for the gateway's own threads out of its timeout, which would blame the upstream."""

    def __init__(self, tenant: str, threads: FairThreads, timeout: asyncio.Timeout) -> None:
        self.timeout = timeout
        self._tenant = tenant
        self._threads = threads

    async def run_on_thread(self, step: Callable[[], bool]) -> bool:
        loop = asyncio.get_running_loop()
        deadline = self.timeout.when() or 0
        left_s = deadline - loop.time()
        self.timeout.reschedule(None)
        try:
            async with asyncio.timeout(_MAX_THREAD_WAIT_S):
                result = await self._threads.run(self._tenant, step)
        except TimeoutError:
            raise gateway_is_short("out of processor time for TLS handshakes") from None
        self.timeout.reschedule(loop.time() + left_s)
        return result


async def _connect_to_any(addresses: list[Address], port: int, new_protocol: Callable[[], _Protocol]) -> _Protocol:
    loop = asyncio.get_running_loop()
    if len(addresses) == 1:
        _, protocol = await loop.create_connection(new_protocol, addresses[0].ip, port)
        return protocol
    candidates = [(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (ip, port)) for family, ip in addresses]
    sock = await aiohappyeyeballs.start_connection(candidates, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER_S)
    _, protocol = await loop.create_connection(new_protocol, sock=sock)
    return protocol
