"""One process's hold on the store, and the background work that keeps the two in step."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import TYPE_CHECKING

from cachewall.config.settings import Settings
from cachewall.config.values import RedisUrl
from cachewall.state.embedded import EmbeddedStore
from cachewall.state.facts import Facts
from cachewall.state.ledger import Ledger
from cachewall.state.limiter import Limiter
from cachewall.state.quota import SLOT_SECONDS, Claim
from cachewall.state.records import RequestRecord, Retention, day_of
from cachewall.state.shelves import Shelves
from cachewall.state.store import StoreDownError, StoreError
from cachewall.telemetry.logs import fields, log

if TYPE_CHECKING:
    from cachewall.state.shared import SharedStore

_SYNC_S = 0.5
_GATHER_S = 0.05  # between writes of the ledger under load
_CHORES_S = SLOT_SECONDS / 4
_LEASE_S = 15


class State:
    def __init__(self, settings: Settings) -> None:
        self.store = open_store(settings)
        shared = None if isinstance(self.store, EmbeddedStore) else self.store
        self.is_shared = shared is not None
        self.ready = False  # the store has been read at least once
        self.failure: str | None = None
        self.writer = secrets.token_hex(8)
        self.ledger = Ledger(self.store, self.writer, settings.ledger.spool, retention(settings))
        self.limiter = Limiter(shared, self.writer)
        self.shelves = Shelves(self.store)
        self.facts = Facts(self.shelves, self.writer)
        self._lease_until = 0.0
        self._synced_at = self._chores_at = self._flushed_at = -float("inf")
        self._can_spool = True

    @property
    def holds_lease(self) -> bool:
        """Whether background work falls to this process."""
        return time.monotonic() < self._lease_until

    async def settle(self, claim: Claim, record: RequestRecord) -> None:
        total = self.ledger.add(claim.day, record)
        await self.limiter.settle(claim, record.counts.quota_tokens, record.model, total.quota_tokens)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Raises if an embedded store cannot be opened, or if either has another format. Redis may come later."""
        async with aclosing(self.store):
            try:
                await self._step()
            except StoreDownError as error:
                if not self.is_shared:
                    raise
                self._failed(error)
            stopping = asyncio.Event()
            task = asyncio.gather(self._keep_up(stopping), self._keep_spooling(stopping))
            try:
                yield
            finally:
                stopping.set()
                self.ledger.written.set()
                await task
                await self._finish()

    @asynccontextmanager
    async def visiting(self) -> AsyncIterator[None]:
        """For a command: the shared documents alone, with no lease. Raises if the store cannot be used."""

        async def keep_syncing() -> None:
            while True:
                await asyncio.sleep(_SYNC_S)
                with suppress(StoreDownError):
                    await sync()

        async def sync() -> None:
            await self.store.connect()
            await self.shelves.sync()

        async with aclosing(self.store):
            await sync()
            syncing = asyncio.create_task(keep_syncing())
            try:
                yield
            finally:
                syncing.cancel()
                await asyncio.wait([syncing])
                await sync()

    async def read_once(self) -> None:
        """For a command that changes nothing: read the shared documents. Raises if the store cannot be used."""
        await self.store.connect()
        await self.shelves.sync()

    async def _keep_up(self, stopping: asyncio.Event) -> None:
        while not stopping.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self.ledger.written.wait(), _SYNC_S)
            self.ledger.written.clear()
            try:
                await self._step()
            except StoreError as error:
                self._failed(error)
            except Exception:
                log.exception("keeping the state failed unexpectedly")
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), _SYNC_S if self.failure else _GATHER_S)

    async def _step(self) -> None:
        await self.store.connect()
        now = time.monotonic()
        chores = self.failure or now - self._chores_at >= _CHORES_S
        if chores or self.ledger.waiting:
            await self.ledger.flush()
        self._flushed_at = time.monotonic()
        if chores or now - self._synced_at >= _SYNC_S:
            await self.shelves.sync()
            self._synced_at = now
        if chores:
            await self.limiter.renew_slots()
            await self.limiter.refresh_budgets(day_of(time.time()))
            await self.ledger.adopt_spools()
            self.ledger.forget_old_days()
            if await self.store.hold_lease(self.writer, _LEASE_S):
                self._lease_until = now + _LEASE_S
            else:
                self._lease_until = 0
            self._chores_at = now
        if not self.ready:
            if isinstance(self.store, EmbeddedStore):
                today = day_of(time.time())
                self.limiter.recall(await self.store.usage(today[:8] + "01", today))
                if not self.store.claim():
                    log.warning(
                        "another gateway uses this state folder; each enforces limits alone unless they share Redis"
                    )
            self.ready = True
        if self.failure:
            self.failure = None
            log.warning("the state store is back")

    def _failed(self, error: StoreError) -> None:
        if self.failure is None:
            effect = "limits are local, and usage is kept for later" if self.ready else "the gateway is not ready"
            log.error(f"the state store cannot be used: {effect}", extra=fields(reason=error.reason))
        self.failure = error.reason

    async def _finish(self) -> None:
        try:
            await self.store.connect()
            await self.ledger.flush()
            await self.shelves.sync()
            if self.ledger.waiting:
                await self.ledger.flush()
            await self.limiter.renew_slots()
            await self.store.hold_lease(self.writer, 0)
        except StoreError:
            await self._spool()

    async def _keep_spooling(self, stopping: asyncio.Event) -> None:
        """Apart from `_keep_up`, which may be waiting for a store that has frozen."""
        while not stopping.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), _SYNC_S)
            if time.monotonic() - self._flushed_at > _SYNC_S + 2 * _GATHER_S and not stopping.is_set():
                await self._spool()

    async def _spool(self) -> None:
        try:
            await self.ledger.spool()
        except OSError as error:
            if self._can_spool:
                log.error(
                    "usage waits in memory only: set `ledger.spool` to a writable folder",
                    extra=fields(reason=str(error)),
                )
            self._can_spool = False


def open_store(settings: Settings) -> "EmbeddedStore | SharedStore":
    if not isinstance(settings.state, RedisUrl):
        return EmbeddedStore(settings.state)
    from cachewall.state import shared  # redis-py takes a while to import

    return shared.SharedStore(settings.state.value)


def retention(settings: Settings) -> Retention:
    return Retention(settings.ledger.keep_requests_days * 86400, settings.ledger.keep_requests)
