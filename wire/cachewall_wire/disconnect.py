"""Noticing that a client has left. The server does not cancel a handler by itself."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.types import Scope

from cachewall_wire.connection import connection_of
from cachewall_wire.interruption import Interruptible


class ClientGoneError(Exception):
    """The client closed its connection before the reply was complete."""


class UntilClientLeaves:
    """Interrupts its block with `ClientGoneError` when the client leaves, and `linger` has returned."""

    def __init__(self, scope: Scope, linger: Callable[[], Awaitable[None]] | None = None) -> None:
        self._connection = connection_of(scope)
        self._linger = linger
        self._block = Interruptible()
        self._leaving: asyncio.Task[None] | None = None

    def __enter__(self) -> None:
        self._block.__enter__()
        self._connection.watch(self._left)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._connection.on_lost = None
        if self._leaving:
            self._leaving.cancel()
        self._block.__exit__(kind)

    def _left(self) -> None:
        self._leaving = asyncio.create_task(self._leave())

    async def _leave(self) -> None:
        if self._linger:
            await self._linger()
        self._block.interrupt(ClientGoneError())
