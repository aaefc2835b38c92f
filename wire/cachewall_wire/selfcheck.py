"""Checking, before a server starts, that uvicorn still calls the hooks on which `Connection` depends."""

import asyncio
import socket
from contextlib import closing
from functools import partial

import uvicorn
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from cachewall_wire.body import read_body
from cachewall_wire.connection import Connection
from cachewall_wire.errors import UnsupportedLibraryError
from cachewall_wire.reply import Reply

_HOOKS = ("on_headers_complete", "on_body", "on_message_complete", "on_response_complete", "resume_writing")
_HEAD = b"POST / HTTP/1.1\r\nhost: self\r\nconnection: upgrade\r\nupgrade: h2c\r\ncontent-length: 4\r\n\r\n"
_TIMEOUT_S = 5


async def check_uvicorn() -> None:
    """Raise `UnsupportedLibraryError` unless `Connection` works on the installed uvicorn."""
    for hook in _HOOKS:
        if hook not in vars(HttpToolsProtocol):
            raise UnsupportedLibraryError("uvicorn", f"its HTTP protocol has no `{hook}`")
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            await _try_connection()
    except (OSError, AttributeError, TypeError, ValueError) as error:
        raise UnsupportedLibraryError("uvicorn", f"its HTTP protocol has changed ({error!r})") from None


async def _try_connection() -> None:
    """Pipeline three requests over a pair of sockets, read the first reply, and hang up on the second request."""
    loop = asyncio.get_running_loop()
    told_of_disconnect = asyncio.Event()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if await read_body(scope, receive) == b"ping":
            await Reply(send).whole(b"pong", "text/plain")
        elif (await receive())["type"] == "http.disconnect":
            told_of_disconnect.set()

    config = uvicorn.Config(app, http=Connection, ws="none", lifespan="off", log_config=None, access_log=False)
    server_side, client_side = socket.socketpair()
    transport, _ = await loop.connect_accepted_socket(partial(Connection, config, ServerState(), {}), server_side)
    with closing(transport), client_side:
        client_side.setblocking(False)
        await loop.sock_sendall(client_side, _HEAD + b"ping" + _HEAD + b"wait" + _HEAD + b"last")
        reply = b""
        while not reply.endswith(b"\r\n\r\npong"):
            piece = await loop.sock_recv(client_side, 4096)
            if not piece:
                raise ValueError("the first request got no reply")
            reply += piece
        client_side.shutdown(socket.SHUT_RDWR)
        await told_of_disconnect.wait()
