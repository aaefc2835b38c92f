"""Noticing that a client has left. The server does not cancel a handler by itself."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from starlette.types import Receive


class ClientGoneError(Exception):
    """The client closed its connection before the reply was complete."""


@asynccontextmanager
async def cancel_on_disconnect(
    receive: Receive, linger: Callable[[], Awaitable[None]] | None = None
) -> AsyncIterator[None]:
    """Interrupt the block with `ClientGoneError` when the client leaves, and `linger` has returned.

    Enter it after the body has been read. ASGI also reports a disconnect once the reply is complete, so
    await nothing inside the block after the last byte.
    """

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if linger:
            await linger()
        scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if scope.expired():
            raise ClientGoneError from None
        raise
