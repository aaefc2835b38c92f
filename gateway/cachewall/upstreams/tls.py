"""TLS for model calls, between the event loop's plain transport and a `Connection`.

The event loop's own TLS does each handshake on the loop, encrypts a whole body in one step, and keeps buffers as large
as the largest message for as long as a connection lives. Connections here are many and often new, so handshakes run on
threads, and data passes through OpenSSL in small pieces.
"""

import asyncio
import errno
import socket
import ssl
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, cast

from cachewall.config.network import ClientTls
from cachewall.upstreams.transport import wants_certificate

MAX_CONTEXTS = 256  # Each renewal of a certificate leaves an old one behind.

_PIECE_BYTES = 16 * 1024  # one TLS record
_PIECES_AT_ONCE = 16  # that are encrypted in one turn of the event loop
_MAX_HANDSHAKE_BYTES = 256 * 1024

RunOnThread = Callable[[Callable[[], bool]], Awaitable[bool]]


class TrustStore:
    """The contexts for connections. The system's authorities are slow to load, so that waits until a URL needs them."""

    def __init__(self) -> None:
        self._contexts: dict[ClientTls | None, ssl.SSLContext] = {}
        self._loading = asyncio.Lock()

    async def context(self, settings: ClientTls | None = None) -> ssl.SSLContext:
        """Return the context that has these settings. Raises `OSError` if it cannot be made just now."""
        if settings not in self._contexts:
            async with self._loading:
                if settings not in self._contexts:
                    self._contexts[settings] = await asyncio.to_thread(_load_context, settings)
                if len(self._contexts) > MAX_CONTEXTS:
                    del self._contexts[next(iter(self._contexts))]
        return self._contexts[settings]


def _load_context(settings: ClientTls | None) -> ssl.SSLContext:
    socket.socket().close()  # Without a free descriptor, OpenSSL would load no authority and not say so.
    if settings is None or settings.ca is None:
        context = ssl.create_default_context()
    else:  # Only its own authorities are trusted.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.options |= ssl.OP_NO_RENEGOTIATION
    if settings:
        try:
            settings.load_into(context)
        except ValueError as error:  # Its files are being replaced.
            raise OSError(errno.EAGAIN, str(error)) from None
    return context


class TlsLayer(asyncio.Protocol, asyncio.Transport):
    """The protocol of a plain transport, and the transport of another protocol once `handshake` has returned."""

    def __init__(self, context: ssl.SSLContext, server_name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=server_name)
        self._transport = asyncio.Transport()  # until there is one
        self._protocol: asyncio.Protocol | None = None
        self._is_closed = False

        self._handshake_data = bytearray()  # that OpenSSL has not been given, since a thread may be using it
        self._handshake_bytes = 0
        self._handshake_waiter: asyncio.Future[None] | None = None

        self._unsent: deque[memoryview] = deque()
        self._is_writing_paused = False

    async def handshake(self, protocol: asyncio.Protocol, run_on_thread: RunOnThread, timeout_s: float) -> None:
        """Shake hands, and then connect `protocol`. If this raises, the connection is closed.

        Only the waits for the server count against `timeout_s`, since the others are no fault of its.
        """
        try:
            while not await run_on_thread(self._handshake_step):
                self._flush()
                started = self._loop.time()
                async with asyncio.timeout(timeout_s):
                    await self._read_handshake_data()
                timeout_s -= self._loop.time() - started
            self._flush()
            if self._is_closed:
                raise ConnectionResetError
        except BaseException:
            self.abort()
            raise
        self._protocol = protocol
        protocol.connection_made(self)
        self._decrypt(b"")  # what came with the handshake's last message
        self.data_received(bytes(self._handshake_data))
        self._handshake_data.clear()

    # Called by the protocol above.

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = cast(asyncio.Protocol, protocol)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self.writelines([data])

    def writelines(self, list_of_data: Iterable[bytes | bytearray | memoryview]) -> None:
        self._unsent.extend(memoryview(data) for data in list_of_data if data)
        self._encrypt_some()

    def get_write_buffer_size(self) -> int:
        return sum(map(len, self._unsent)) + self._transport.get_write_buffer_size()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._transport.get_extra_info(name, default)

    def is_closing(self) -> bool:
        return self._is_closed or self._transport.is_closing()

    def pause_reading(self) -> None:
        self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._transport.resume_reading()

    def abort(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._unsent.clear()
            self._transport.abort()

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_closed = True
        self._unsent.clear()
        self._wake_handshake()
        protocol = self._protocol
        # Each of these refers back to this, and would wait for the garbage collector.
        self._protocol = None
        self._transport = asyncio.Transport()
        if protocol:
            protocol.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._protocol is None:
            self._keep_for_handshake(data)
            return
        view = memoryview(data)
        for start in range(0, len(data), _PIECE_BYTES):
            self._decrypt(view[start : start + _PIECE_BYTES])

    def pause_writing(self) -> None:
        self._is_writing_paused = True

    def resume_writing(self) -> None:
        self._is_writing_paused = False
        self._loop.call_soon(self._encrypt_some)

    # Called only from within.

    def _handshake_step(self) -> bool:
        """Go on with the handshake as far as the data allows, and return whether it is complete."""
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    async def _read_handshake_data(self) -> None:
        while not self._handshake_data:
            if self._is_closed:
                raise ConnectionResetError
            self._handshake_waiter = self._loop.create_future()
            await self._handshake_waiter
        self._incoming.write(self._handshake_data)
        self._handshake_data.clear()

    def _keep_for_handshake(self, data: bytes) -> None:
        self._handshake_bytes += len(data)
        if self._handshake_bytes > _MAX_HANDSHAKE_BYTES:
            self.abort()
            return
        self._handshake_data += data
        self._wake_handshake()

    def _wake_handshake(self) -> None:
        if self._handshake_waiter and not self._handshake_waiter.done():
            self._handshake_waiter.set_result(None)

    def _decrypt(self, data: bytes | memoryview) -> None:
        """Pass on the records that `data` completes. The server's notice that it closes ends the connection."""
        if self._is_closed or self._protocol is None:
            return
        self._incoming.write(data)
        try:
            with suppress(ssl.SSLWantReadError):
                while not self._is_closed and self._incoming.pending:
                    plain = self._tls.read(_PIECE_BYTES)
                    if not plain:
                        self.abort()
                        return
                    self._protocol.data_received(plain)
        except ssl.SSLError as error:
            self._fail(error)
        self._flush()

    def _encrypt_some(self) -> None:
        """Encrypt and write the next pieces, and leave the rest for when the socket and the event loop have room."""
        for _ in range(_PIECES_AT_ONCE):
            if not self._unsent or self._is_writing_paused:
                return
            try:
                self._tls.write(self._next_piece())
            except ssl.SSLError as error:
                self._fail(error)
            self._flush()
        self._loop.call_soon(self._encrypt_some)

    def _next_piece(self) -> bytes:
        piece = b""
        while self._unsent and len(piece) < _PIECE_BYTES:
            data = self._unsent.popleft()
            room = _PIECE_BYTES - len(piece)
            piece += data[:room]
            if len(data) > room:
                self._unsent.appendleft(data[room:])
        return piece

    def _flush(self) -> None:
        if self._outgoing.pending and not self._is_closed:
            self._transport.write(self._outgoing.read())

    def _fail(self, error: ssl.SSLError) -> None:
        """End the connection as broken, so that a body which ends at the close does not count as whole."""
        self.abort()
        self.connection_lost(error if wants_certificate(error) else ConnectionResetError())
