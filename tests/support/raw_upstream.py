"""An upstream that writes exact bytes, for faults that an HTTP library would not let a server commit."""

import asyncio
import json
import re
import ssl
from contextlib import asynccontextmanager, suppress

from cachewall_wire.server import listen
from tests.support.standin import USAGE, chunk, completion, frame

_CONTENT_LENGTH = re.compile(rb"content-length: (\d+)")


def http_reply(body, status=200, content_type="application/json", headers=""):
    head = f"HTTP/1.1 {status} X\r\ncontent-type: {content_type}\r\ncontent-length: {len(body)}\r\n{headers}\r\n"
    return head.encode() + body


def chat_reply(request_body, text, usage=USAGE):
    """A whole reply to a chat request, as a stream if it asks for one."""
    if b'"stream":true' not in request_body:
        return http_reply(json.dumps(completion(text, usage=usage)).encode())
    events = (chunk(text), chunk(finish="stop"), {"choices": [], "usage": usage}, "[DONE]")
    return http_reply(b"".join(map(frame, events)), content_type="text/event-stream")


class RawUpstream:
    """Calls `async handler(writer, head, body)` for each request. `connections` has the writer of each connection."""

    def __init__(self, handler, certificate=None):
        self.handler = handler
        self.connections = []
        self._listener = listen("127.0.0.1", 0)
        self.port = self._listener.getsockname()[1]
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.port}/v1"
        self._tls = None
        if certificate:
            self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            certificate.configure_cert(self._tls)

    @asynccontextmanager
    async def serving(self):
        async with await asyncio.start_server(self._serve, sock=self._listener, ssl=self._tls, backlog=2048):
            yield self
            for writer in self.connections:
                writer.transport.abort()

    async def _serve(self, reader, writer):
        self.connections.append(writer)
        with suppress(OSError, RuntimeError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                length = _CONTENT_LENGTH.search(head)
                body = b""
                if length and b"x-do-not-read" not in head:
                    body = await reader.readexactly(int(length[1]))
                await self.handler(writer, head, body)
        writer.close()
