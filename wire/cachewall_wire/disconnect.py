"""Noticing that a client has left. The server does not cancel a handler by itself."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.types import Receive

from cachewall_wire.interruption import Interruptible


class ClientGoneError(Exception):
    """The client closed its connection before the reply was complete."""


class UntilClientLeaves:
    """Interrupts its block with `ClientGoneError` when the client leaves. Enter it after reading the body.

    If `linger` is given, the block goes on until that has returned.
    """

    def __init__(self, receive: Receive, linger: Callable[[], Awaitable[None]] | None = None) -> None:
        self._receive = receive
        self._linger = linger
        self._block = Interruptible()

    def __enter__(self) -> None:
        self._block.__enter__()
        self._watching = asyncio.create_task(self._watch())

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._watching.cancel()
        del self._watching  # Its coroutine refers to this, and a cycle would wait for the collector.
        self._block.__exit__(kind)

    async def _watch(self) -> None:
        message = await self._receive()
        while message["type"] != "http.disconnect":
            message = await self._receive()
        if self._linger:
            await self._linger()
        self._block.interrupt(ClientGoneError())
