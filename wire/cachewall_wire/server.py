"""Listening on a socket and serving an ASGI app until told to stop."""

import asyncio
import os
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp

from cachewall_wire.connection import Connection
from cachewall_wire.own_troubles import check_descriptors

# Longer than the idle time of common load balancers and of our own client, so that the peer closes first.
KEEP_ALIVE_S = 75
_CANCEL_WAIT_S = 5


class ListenError(Exception):
    """A server cannot listen on its address. The message says why."""


def listen(host: str, port: int) -> socket.socket:
    """Return a socket that listens on the host's first address, or raise `ListenError`. Port 0 takes a free one."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, backlog=2048)
    except OSError as error:
        reason = error.strerror
        if error.errno and error.errno > 0:  # The resolver's numbers are negative, and not the system's.
            reason = os.strerror(error.errno)
        raise ListenError(f"cannot listen on {host}:{port}: {reason}") from None
    except UnicodeError:  # The name has an empty part, or one that is too long.
        raise ListenError(f"cannot listen on {host}:{port}: that is not a valid host name") from None


def url_of(listener: socket.socket, *, is_tls: bool = False) -> str:
    """Return the URL of a listening socket, with no path."""
    host, port = listener.getsockname()[:2]
    scheme = "https" if is_tls else "http"
    if ":" in host:  # IPv6
        host = f"[{host}]"
    return f"{scheme}://{host}:{port}"


class _AcceptedConnection(Connection):
    """A connection that reports it if it has taken the process's last descriptor."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        check_descriptors()


class Server(uvicorn.Server):
    """uvicorn without its signal handling, so that one process can run several and exit with its own code."""

    def __init__(self, app: ASGIApp, drain_s: int, tls: ssl.SSLContext | None = None) -> None:
        config = uvicorn.Config(
            app,
            http=_AcceptedConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=drain_s,
        )
        if tls:
            config.load()
            config.ssl = tls
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave the signals alone, where uvicorn would take them."""
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Drain the open requests. Those that outlast that are cancelled and awaited, so that each is recorded."""
        await super().shutdown(sockets)
        if tasks := list(self.server_state.tasks):
            for task in tasks:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(tasks, timeout=_CANCEL_WAIT_S)

    @asynccontextmanager
    async def serving(self, listeners: list[socket.socket]) -> AsyncIterator[asyncio.Task[None]]:
        """Serve during the block, and shut down after it. The block gets the server's task."""
        task = asyncio.create_task(self.serve(listeners))
        try:
            yield task
        finally:
            self.should_exit = True
            await task

    def stop_on_signals(self, *more: signal.Signals, first: Callable[[], Awaitable[None]] | None = None) -> None:
        """Stop at SIGINT, SIGTERM or one of `more`, once `first` has run.

        Open requests may finish, unless a second Ctrl-C comes. Service managers can send SIGTERM twice.
        """
        stopping: list[asyncio.Task[None]] = []

        async def stop() -> None:
            if first:
                await first()
            self.should_exit = True

        def on_signal(number: signal.Signals) -> None:
            if not stopping:
                stopping.append(asyncio.create_task(stop()))
            elif number == signal.SIGINT:
                self.should_exit = self.force_exit = True

        not_ignored = [number for number in more if signal.getsignal(number) is not signal.SIG_IGN]  # as by nohup
        for number in (signal.SIGINT, signal.SIGTERM, *not_ignored):
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
