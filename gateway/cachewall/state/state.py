"""One process's view of the store, and the background tasks that keep the two in step."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import TYPE_CHECKING

from cachewall.config.settings import Settings
from cachewall.config.values import RedisUrl
from cachewall.state.evidence_log import ProofLog
from cachewall.state.exposure import ExposureLog
from cachewall.state.file_index import FileIndex
from cachewall.state.ledger import Ledger
from cachewall.state.limiter import Limiter
from cachewall.state.mirror import Mirror
from cachewall.state.prefix_history import PrefixHistory
from cachewall.state.probe_results import ProbeResults
from cachewall.state.quota import SLOT_SECONDS, Charge, Reservation
from cachewall.state.quota_messages import SharedLimits
from cachewall.state.records import Attribution, RequestRecord, Retention, day_of, month_of
from cachewall.state.sqlite import SqliteStore
from cachewall.state.store import Store, StoreDownError, StoreError
from cachewall.state.tenant_copy import TenantCopy
from cachewall.telemetry.logs import fields, log
from cachewall.telemetry.watchdog import Job
from cachewall_wire.own_troubles import log_own_trouble, own_trouble

if TYPE_CHECKING:
    from cachewall.state.redis import RedisStore

_SYNC_INTERVAL_S = 0.5
_FLUSH_INTERVAL_S = 0.05  # between writes of the ledger under load
_FLUSH_OVERDUE_S = _SYNC_INTERVAL_S + 2 * _FLUSH_INTERVAL_S  # after which waiting usage is spooled
_MAINTENANCE_INTERVAL_S = SLOT_SECONDS / 4
_LEASE_S = 15
_SYNC_OVERDUE_S = 12.0  # more than two calls that time out: a store that is down does not make the sync overdue
_SPOOL_OVERDUE_S = 30.0


class State:
    """Ties the ledger, the limiter, the managed tenants and the probe results to a store.

    A gateway keeps it in step inside `running`. A command uses `visiting` or `read_once` instead.
    """

    def __init__(self, settings: Settings) -> None:
        self.store = open_store(settings)
        shared_limits: SharedLimits | None = None
        if not isinstance(self.store, SqliteStore):
            shared_limits = self.store
        self.is_shared = shared_limits is not None
        self.ready = False  # whether the store has been read at least once
        self.failure: str | None = None  # why the store cannot be used just now
        self.writer = secrets.token_hex(8)  # this process's id in the store
        self.ledger = Ledger(self.store, self.writer, settings.ledger.spool, retention(settings))
        self.limiter = Limiter(shared_limits, self.writer)
        self.mirror = Mirror(self.store)
        self.probe_results = ProbeResults(self.mirror, self.writer)
        self.prefix_history = PrefixHistory(self.store, self.mirror.open("history-cuts", float))
        self.ended_sessions = self.mirror.open("ended-sessions", float)  # of the console: when each would expire
        self.exposure = ExposureLog(self.store, self.writer)
        self.proof_log = ProofLog(self.store, self.writer)
        self.tenants = TenantCopy(self.store)
        self.file_index = FileIndex(self.store)
        self.after_tenant_sync: Callable[[], Awaitable[None]] | None = None  # puts the copy's changes in force
        self._spool_error_logged = False
        self._outage_logged = False
        self._sync_job = Job("state sync", _SYNC_OVERDUE_S, essential=True)
        self._spool_job = Job("spool", _SPOOL_OVERDUE_S)
        self.jobs = (self._sync_job, self._spool_job)  # for the watchdog

        # These times are on the monotonic clock.
        self._lease_until = 0.0
        self._flushed_at = -math.inf
        self._mirror_synced_at = -math.inf
        self._maintained_at = -math.inf
        self._file_checked_at = -math.inf

    @property
    def holds_lease(self) -> bool:
        """Whether this is the one process that does the background work for all, such as probing."""
        return time.monotonic() < self._lease_until

    async def settle(self, reservation: Reservation, record: RequestRecord, attribution: Attribution) -> None:
        """Enter a finished request in the ledger, and free its reservation."""
        total = self.ledger.add(reservation.day, record)
        cost = self.ledger.tally(reservation.day, record, attribution)
        charge = Charge(record.counts.quota_tokens, record.model, total.quota_tokens, cost)
        await self.limiter.settle(reservation, charge)

    async def sync_tenants(self) -> None:
        """Put the managed tenants in force as the store has them now. Raises `StoreError`."""
        await self.tenants.sync()
        if self.after_tenant_sync:
            await self.after_tenant_sync()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep a gateway in step with the store for the length of the block, and write what is left at its end.

        Raises if an SQLite store cannot be opened, or if either store has another format. Redis may come up later.
        """
        if not isinstance(self.store, SqliteStore):
            self.mirror.keep_marks(self.store, self.writer)
        async with aclosing(self.store):
            try:
                await self._sync()
            except StoreDownError as error:
                if not self.is_shared:
                    raise
                self._note_failure(error)
            stopping = asyncio.Event()
            loops = asyncio.gather(self._sync_loop(stopping), self._spool_loop(stopping))
            adoption = asyncio.create_task(self._adoption_loop())
            try:
                yield
            finally:
                stopping.set()
                self.ledger.record_added.set()  # to wake the sync loop
                adoption.cancel()
                await asyncio.wait([adoption])
                await loops
                await self._final_sync()

    @asynccontextmanager
    async def visiting(self) -> AsyncIterator[None]:
        """Keep a command's probe results in step with the store for the length of the block.

        It takes no lease and leaves the ledger alone. Raises if the store cannot be used at the start or the end.
        """
        async with aclosing(self.store):
            await self._connect_and_sync_mirror()
            loop = asyncio.create_task(self._mirror_loop())
            try:
                yield
            finally:
                loop.cancel()
                await asyncio.wait([loop])
                await self._connect_and_sync_mirror()
                if self.mirror.has_written and not await self.store.wait_for_replicas():
                    raise StoreDownError("the change has not reached Redis's replicas in time")

    async def read_once(self) -> None:
        """Read the probe results, for a command that changes nothing. Raises if the store cannot be used."""
        await self._connect_and_sync_mirror()

    async def _connect_and_sync_mirror(self) -> None:
        await self.store.connect()
        await self.mirror.sync()
        await self.proof_log.flush()

    async def _mirror_loop(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_INTERVAL_S)
            with suppress(StoreDownError):
                await self._connect_and_sync_mirror()

    async def _sync_loop(self, stopping: asyncio.Event) -> None:
        """Sync soon after each request ends, and at a fixed interval when none does."""
        while not stopping.is_set():
            await _wait_at_most(_SYNC_INTERVAL_S, self.ledger.record_added)
            self.ledger.record_added.clear()
            try:
                await self._sync()
                self._sync_job.note_progress()
            except StoreError as error:
                self._note_failure(error)
                if error.own_trouble is None:  # An outage is the same for every process, and is ridden out.
                    self._sync_job.note_progress()
            except Exception:
                log.exception("keeping the state failed unexpectedly")
                await _wait_at_most(_SYNC_INTERVAL_S, stopping)
            pause_seconds = _SYNC_INTERVAL_S if self.failure else _FLUSH_INTERVAL_S
            await _wait_at_most(pause_seconds, stopping)

    async def _sync(self) -> None:
        """Do whichever work with the store is due. After a failure, all of it is."""
        await self.store.connect()
        if self.limiter.shared:
            self.limiter.shared.restore_after_outage()
        if time.monotonic() - self._file_checked_at >= _SYNC_INTERVAL_S or self.failure:
            await self._restore_lost_file()
        now = time.monotonic()
        maintenance_due = bool(self.failure) or now - self._maintained_at >= _MAINTENANCE_INTERVAL_S

        await self._sync_mirror_if_due()
        if maintenance_due or self.ledger.waiting:
            await self.ledger.flush(after_each_batch=self._after_ledger_batch)  # A backlog delays no quarantine.
        self._flushed_at = time.monotonic()

        if maintenance_due:
            await self._maintain(now)
            self._maintained_at = now

        if not self.ready:
            await self.ledger.adopt_spools()
            if isinstance(self.store, SqliteStore):
                await self._start_local_limits(self.store)
            else:
                await self.limiter.refresh_budgets(day_of(time.time()))
            self.ready = True

        self.failure = None
        if self._outage_logged:
            self._outage_logged = False
            log.warning("the state store is back")

    async def _after_ledger_batch(self) -> None:
        self._sync_job.note_progress()
        await self._sync_mirror_if_due()

    async def _sync_mirror_if_due(self) -> None:
        now = time.monotonic()
        if now - self._mirror_synced_at >= _SYNC_INTERVAL_S:
            await self.mirror.sync(on_progress=self._sync_job.note_progress)
            await self.sync_tenants()
            self._sync_job.note_progress()
            await self._write_side_records()
            self._mirror_synced_at = now

    async def _write_side_records(self) -> None:
        await self.proof_log.flush()
        await self.limiter.budget_events.flush(self.store)

    async def _restore_lost_file(self) -> None:
        """If the SQLite file has been removed or replaced, have everything written again."""
        self._file_checked_at = time.monotonic()
        if not isinstance(self.store, SqliteStore) or not await self.store.restore_if_lost():
            return
        log.error("the state file was removed or replaced, and has been written again")
        self.ledger.resend_all()
        self.tenants.read_all_again()
        self._mirror_synced_at = -math.inf
        self._maintained_at = -math.inf
        await self._lock_folder(self.store)

    async def _maintain(self, now: float) -> None:
        if self.limiter.shared:
            self.limiter.shared.renew_slots()
        await self.limiter.refresh_budgets(day_of(time.time()))
        self._sync_job.note_progress()
        self.ledger.forget_old_days()
        if await self.store.hold_lease(self.writer, _LEASE_S):
            self._lease_until = now + _LEASE_S
        else:
            self._lease_until = 0

    async def _start_local_limits(self, store: SqliteStore) -> None:
        """Give the limiter this month's usage, since without Redis it counts alone."""
        today = day_of(time.time())
        first_of_month = f"{month_of(today)}-01"
        usage = await store.usage(first_of_month, today)
        self.limiter.load_costs(await store.costs(first_of_month))
        self.limiter.load_usage(usage)
        await self._lock_folder(store)

    async def _lock_folder(self, store: SqliteStore) -> None:
        if not await store.lock_folder():
            log.warning("another gateway uses this state folder; each enforces limits alone unless they share Redis")

    def _note_failure(self, error: StoreError) -> None:
        """Remember that the store cannot be used. Only the start of an outage is logged."""
        if error.own_trouble is not None:
            log_own_trouble(error.own_trouble, "the state cannot be kept in step just now")
        elif not self._outage_logged:
            if self.ready:
                message = "the state store cannot be used: limits are local, and usage is kept for later"
            else:
                message = "the state store cannot be used: the gateway is not ready"
            log.error(message, extra=fields(reason=error.reason))
            self._outage_logged = True
        self.failure = error.reason

    async def _final_sync(self) -> None:
        """Write what is left and give up the lease. Usage that the store may not keep is left in a spool file."""
        try:
            await self._write_what_is_left()
            is_kept = await self.store.wait_for_replicas()
        except StoreError:
            is_kept = False
        if not is_kept:
            self.ledger.resend_all()
            await self._spool()

    async def _write_what_is_left(self) -> None:
        try:
            await self.store.connect()
        finally:
            if self.limiter.shared:
                await self.limiter.shared.finish()
        await self._restore_lost_file()
        await self.ledger.flush()
        await self.mirror.sync()
        await self._write_side_records()
        if self.ledger.waiting:  # The flush may have found that the store had lost writes.
            await self.ledger.flush()
        await self.store.hold_lease(self.writer, 0)

    async def _spool_loop(self, stopping: asyncio.Event) -> None:
        """Spool usage whenever a flush is overdue. The sync loop cannot, as it may be waiting for a frozen store."""
        while not stopping.is_set():
            await _wait_at_most(_SYNC_INTERVAL_S, stopping)
            flush_overdue = time.monotonic() - self._flushed_at > _FLUSH_OVERDUE_S
            if flush_overdue and not stopping.is_set():
                await self._spool()

    async def _adoption_loop(self) -> None:
        """Take over the spool files that other processes leave. The sync loop must not wait for their folder."""
        while True:
            await asyncio.sleep(_MAINTENANCE_INTERVAL_S)
            try:
                if self.ready and not self.failure:
                    await self.ledger.adopt_spools()
            except StoreError:
                pass  # The sync loop reports it.
            except Exception:
                log.exception("reading the spool failed unexpectedly")
            self._spool_job.note_progress()

    async def _spool(self) -> None:
        try:
            await self.ledger.spool()
        except OSError as error:
            trouble = own_trouble(error)
            if trouble is not None:
                log_own_trouble(trouble, "usage waits in memory only")
            elif not self._spool_error_logged:
                message = "usage waits in memory only: set `ledger.spool` to a writable folder"
                log.error(message, extra=fields(reason=str(error)))
                self._spool_error_logged = True


def open_store(settings: Settings) -> "SqliteStore | RedisStore":
    """Create the store that the settings name. It is not connected yet."""
    if not isinstance(settings.state, RedisUrl):
        return SqliteStore(settings.state)
    from cachewall.state import redis  # redis-py takes a while to import

    return redis.RedisStore(settings.state.value)


@asynccontextmanager
async def connected_store(settings: Settings) -> AsyncIterator[Store]:
    """Open the store that the settings name for the length of the block. Raises `StoreError`."""
    async with aclosing(open_store(settings)) as store:
        await store.connect()
        yield store


async def durability_warnings(store: Store) -> list[str]:
    """Warn if the store could lose changes to managed tenants that it has acknowledged."""
    if await store.keeps_every_write() is not False:
        return []
    return ["Redis has `appendonly no`, so a crash can lose new tenants and keys, and bring revoked keys back"]


def retention(settings: Settings) -> Retention:
    """Return how long request records are to be kept, and how many."""
    return Retention(seconds=settings.ledger.keep_requests_days * 86400, records=settings.ledger.keep_requests)


async def _wait_at_most(seconds: float, event: asyncio.Event) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
