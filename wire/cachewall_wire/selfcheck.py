"""Checking, before a server starts, that uvicorn still calls the hooks by which `Connection` bounds its clients."""

import asyncio
import socket
from contextlib import closing
from functools import partial

import uvicorn
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from cachewall_wire.connection import Connection, connection_of
from cachewall_wire.errors import UnsupportedLibraryError
from cachewall_wire.reply import Reply

_HOOKS = ("data_received", "on_headers_complete", "on_body", "pause_writing", "resume_writing")
_REQUEST = b"POST / HTTP/1.1\r\nhost: self\r\ncontent-length: 4\r\n\r\nping"
_TIMEOUT_S = 10


async def check_uvicorn() -> None:
    """Send one request over a pair of sockets and hang up. Raises `UnsupportedLibraryError` if a step is missed."""
    for hook in _HOOKS:
        if hook not in vars(HttpToolsProtocol):
            raise UnsupportedLibraryError("uvicorn", f"its HTTP protocol has no `{hook}`")
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            await _one_request()
    except (TimeoutError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UnsupportedLibraryError("uvicorn", f"its HTTP protocol has changed ({error!r})") from None


async def _one_request() -> None:
    loop = asyncio.get_running_loop()
    answered: asyncio.Future[None] = loop.create_future()
    left = asyncio.Event()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            connection = connection_of(scope)
            if connection.take_body(scope) != b"ping" or connection.pipeline or connection.cycle.response_complete:
                raise ValueError("the request was not where it is expected")
            connection.watch(left.set)
            await Reply(scope, send).whole(b"pong", "text/plain")
            answered.set_result(None)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            answered.set_exception(error)

    config = uvicorn.Config(app, http=Connection, ws="none", lifespan="off", log_config=None, access_log=False)
    server_side, client_side = socket.socketpair()
    protocol = partial(Connection, config, ServerState(), {})
    transport, _ = await loop.connect_accepted_socket(protocol, server_side)
    with closing(transport), client_side:
        client_side.setblocking(False)
        await loop.sock_sendall(client_side, _REQUEST)
        await answered
        reply = await loop.sock_recv(client_side, 4096)
        if b"cache-control: no-store" not in reply or not reply.endswith(b"\r\n\r\npong"):
            raise ValueError("the reply lost a header")
        client_side.shutdown(socket.SHUT_RDWR)
        await left.wait()
