"""Noticing that a client has left. The server does not cancel a handler by itself."""

import asyncio
from collections.abc import Awaitable, Callable
from types import TracebackType

from starlette.types import Scope

from cachewall_wire.connection import Connection, connection_of


class ClientGoneError(Exception):
    """The client closed its connection before the reply was complete."""


class UntilClientLeaves:
    """Interrupts its block with `ClientGoneError` when the client leaves, and `linger` has returned."""

    def __init__(self, scope: Scope, linger: Callable[[], Awaitable[None]] | None = None) -> None:
        self._connection: Connection = connection_of(scope)
        self._linger = linger
        self._deadline = asyncio.timeout(None)
        self._leaving: asyncio.Task[None] | None = None

    async def __aenter__(self) -> None:
        await self._deadline.__aenter__()
        self._connection.watch(self._left)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._connection.watch(None)
        if self._leaving:
            self._leaving.cancel()
        try:
            await self._deadline.__aexit__(kind, error, trace)
        except TimeoutError:
            raise ClientGoneError from None

    def _left(self) -> None:
        self._leaving = asyncio.create_task(self._leave())

    async def _leave(self) -> None:
        if self._linger:
            await self._linger()
        self._deadline.reschedule(0)
