"""A proxy that obeys `connection: close` without saying so in the reply, as some servers do."""

import asyncio
import re
from contextlib import asynccontextmanager, suppress

_CLOSE = b"connection: close\r\n"


@asynccontextmanager
async def silent_closer(port):
    """Yields its URL. It passes one request after the header, and breaks the connection at the next."""

    async def copy_replies(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)

    async def serve(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        copying = asyncio.create_task(copy_replies(far_reader, writer))
        is_spent = False
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while (head := await reader.readuntil(b"\r\n\r\n")) and not is_spent:
                is_spent = _CLOSE in head
                length = re.search(rb"content-length: (\d+)", head, re.IGNORECASE)
                body = await reader.readexactly(int(length[1])) if length else b""
                far_writer.write(head.replace(_CLOSE, b"") + body)
        copying.cancel()
        writer.close()
        far_writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
    server.close()
