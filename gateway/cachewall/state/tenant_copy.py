"""One process's copy of the managed tenants, which follows the store's log of changes.

The store is the only truth, and the copy is never written back: it might lack another process's new key, or still have
a revoked one. There is one exception, which can only close. If the store goes back to an earlier state, what this
process knows to have been revoked, disabled or removed since then is so again.
"""

import asyncio
import time
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import NamedTuple

from msgspec.structs import replace

from cachewall.state.documents import read_document
from cachewall.state.store import TENANTS, Store
from cachewall.state.tenant_records import TenantRecord, closed_again, decode_change, decode_record, tenant_write
from cachewall.telemetry.logs import fields, log

_MAX_CHANGES_TO_FOLLOW = 2000  # With more, all the records are read again.
_MAX_LOST_VERSIONS = 8  # of one tenant


class ManagedTenants(NamedTuple):
    """The managed tenants at one moment."""

    records: Mapping[str, TenantRecord]  # by name, with those that were removed
    unreadable: frozenset[str] = frozenset()  # the names whose records are damaged
    lost: frozenset[str] = frozenset()  # the names that the store once had, and no longer has


class TenantCopy:
    """Keeps `current` in step with the store. A change replaces it whole."""

    def __init__(self, store: Store) -> None:
        self.current = ManagedTenants({})
        self._store = store
        self._lock = asyncio.Lock()
        self._position: int | None = None  # the length of the log that the copy has followed
        self._last_entry = b""
        # Each tenant's records as they were before each time that the store went back.
        self._lost_versions: dict[str, list[TenantRecord]] = {}
        self._to_close: set[str] = set()  # the names whose stored records are more open than those

    @property
    def records(self) -> Mapping[str, TenantRecord]:
        """The records by name, with those that were removed."""
        return self.current.records

    def read_all_again(self) -> None:
        """Have the next sync read every record, since the store may have changed in ways that its log does not show."""
        self._position = None

    async def sync(self) -> None:
        """Bring the copy up to date. Raises `StoreError`."""
        async with self._lock:
            if self._position is None:
                await self._read_all(went_back=True)
            else:
                await self._follow(self._position)
            for name in list(self._to_close):
                await self._close_again(name)

    async def _follow(self, position: int) -> None:
        """Read the log from the last entry that was seen, which shows whether it is still the same log."""
        entries = await self._store.read_changes(max(0, position - 1), _MAX_CHANGES_TO_FOLLOW)
        is_long = len(entries) == _MAX_CHANGES_TO_FOLLOW
        if position and (not entries or entries.pop(0) != self._last_entry):
            log.error("the state store has lost changes to managed tenants; `cachewall tenant log` shows what it has")
            await self._read_all(went_back=True)
            return
        changes = [decode_change(entry) for entry in entries]
        if is_long or None in changes:
            await self._read_all(went_back=False)
        elif entries:
            names = {change.tenant for change in changes if change}
            stored = await self._store.read_some_documents(TENANTS, names)
            self._update_current(stored, dict(self.records), self.current.unreadable - names)
            self._position = position + len(entries)
            self._last_entry = entries[-1]

    async def _read_all(self, *, went_back: bool) -> None:
        """Read every record. The end of the log is read first, so that a change made meanwhile is followed later."""
        position = await self._store.count_changes()
        last_entries = await self._store.read_changes(position - 1, 1) if position else []
        stored = await self._store.read_documents(TENANTS)
        if went_back:
            for name, record in self.records.items():
                versions = self._lost_versions.setdefault(name, [])
                if record not in versions:
                    versions.append(record)
                    del versions[:-_MAX_LOST_VERSIONS]
        self._update_current(stored, records={}, damaged=())
        self._position = position
        self._last_entry = b"".join(last_entries)

    def _update_current(
        self, stored: Mapping[str, bytes], records: dict[str, TenantRecord], damaged: Iterable[str]
    ) -> None:
        """Add what has been read to the records and the damaged names that still stand, and make that `current`."""
        unreadable = set(damaged)
        for name, data in stored.items():
            record = decode_record(data)
            if record is None or record.tenant != name:
                unreadable.add(name)
                records.pop(name, None)
                continue
            records[name] = self._closed(record)
            if records[name] is not record and records[name] != record:
                self._to_close.add(name)
        lost = self._lost_versions.keys() - records.keys()
        self.current = ManagedTenants(records, frozenset(unreadable), frozenset(lost))

    def _closed(self, record: TenantRecord) -> TenantRecord:
        return reduce(closed_again, self._lost_versions.get(record.tenant, ()), record)

    async def _close_again(self, name: str) -> None:
        """Write what has been closed again to the store, so that a process which starts later refuses it too."""
        stored = await read_document(self._store, TENANTS, name)
        record = decode_record(stored)
        if record is not None:
            closed = self._closed(record)
            if closed != record:
                detail = "the store had gone back to before a revocation, a disabling or a removal"
                write = tenant_write(stored, replace(closed, changed=time.time()), "gateway", "closed again", detail)
                if not await self._store.write_tenants([write]):
                    return
                log.warning("a managed tenant's access was closed again", extra=fields(tenant=name))
        self._to_close.discard(name)
