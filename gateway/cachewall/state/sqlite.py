"""The embedded store: one SQLite file, used from a thread of its own."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from functools import wraps
from itertools import chain
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec

from cachewall.state.records import (
    KEEP_TALLIES_DAYS,
    Batch,
    Counts,
    RequestRecord,
    Retention,
    Tally,
    TallyKey,
    UsageKey,
    day_of,
    sum_tallies,
)
from cachewall.state.sqlite_file import COUNT_MAXIMA, KEEP_LARGER_TALLY, DatabaseFile
from cachewall.state.store import TENANTS, Revisions, StoreDownError, TenantWrite
from cachewall_wire.job_thread import JobThread
from cachewall_wire.own_troubles import descriptor_trouble, own_trouble

_ROWS_PER_STATEMENT = (256, 64, 16, 4, 1)  # only these sizes, so that only a few statements are ever compiled
_RECORD_DECODER = msgspec.json.Decoder(RequestRecord)
_USAGE_ROWS_DECODER = msgspec.json.Decoder(list[tuple[UsageKey, Counts]])
_TALLY_ROWS_DECODER = msgspec.json.Decoder(list[tuple[TallyKey, Tally]])
_DAY_S = 86400
_ADDED_ONCE_S = 35 * _DAY_S

_COUNT_SUMS = ", ".join(f"sum({column})" for column in Counts._fields)
_RAISE_TOTALS = "INSERT INTO usage VALUES {rows} ON CONFLICT DO UPDATE SET " + COUNT_MAXIMA
_LIST_DAYS = """
    WITH RECURSIVE days (day) AS (
        SELECT min(day) FROM usage
        UNION ALL SELECT (SELECT min(day) FROM usage WHERE day > days.day) FROM days WHERE day IS NOT NULL
    )
    SELECT day FROM days WHERE day IS NOT NULL
"""
_SUM_TOTALS = f"""
    SELECT json_group_array(json(row)) FROM (
        SELECT json_array(json_array(day, tenant, model), json_array({_COUNT_SUMS})) AS row
        FROM usage WHERE {{condition}} GROUP BY day, tenant, model
    )
"""
_READ_DOCUMENTS = "SELECT group_concat(hex(key) || ':' || hex(value), ' ') FROM documents WHERE collection = ?"
_READ_SOME_DOCUMENTS = _READ_DOCUMENTS + " AND key IN (SELECT value FROM json_each(?))"
_PUT_DOCUMENT = "REPLACE INTO documents VALUES (?, ?, ?)"
_DELETE_DOCUMENT = "DELETE FROM documents WHERE collection = ? AND key = ?"
_COUNT_WRITE = "INSERT INTO revisions VALUES (?, 1) ON CONFLICT DO UPDATE SET changes = changes + 1"
_READ_TALLIES = """
    SELECT json_group_array(
        json_array(json_array(day, tenant, model, kind, label, protection, route), json(CAST(tally AS TEXT)))
    )
    FROM tallies WHERE day IN (SELECT value FROM json_each(?))
"""
_SUM_COSTS = "SELECT day, tenant, sum(budget_nanos) FROM tallies WHERE day >= ? AND kind = 'key' GROUP BY day, tenant"
_READ_CHANGES = """
    SELECT group_concat(hex(position) || ':' || hex(entry), ' ') FROM changes WHERE position > ? AND position <= ?
"""
_WRITE_PREFIXES = """
    INSERT INTO prefixes (entry, first) VALUES {rows} ON CONFLICT DO UPDATE
    SET first = min(first, excluded.first), second = min(coalesce(second, 9e99), max(first, excluded.first))
    WHERE excluded.first != first
"""
_READ_PREFIXES = "SELECT entry, first, second FROM prefixes WHERE entry IN (SELECT value FROM json_each(?))"
_TAKE_LEASE = """
    INSERT INTO lease VALUES (1, :holder, :now + :seconds)
    ON CONFLICT DO UPDATE SET holder = :holder, until = excluded.until WHERE holder = :holder OR until <= :now
"""

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _transaction(
    method: Callable[Concatenate["SqliteStore", Arguments], Result],
) -> Callable[Concatenate["SqliteStore", Arguments], Coroutine[Any, Any, Result]]:
    """Turn a blocking method into a coroutine that runs it on the store's thread, in one transaction."""

    @wraps(method)
    async def call(store: "SqliteStore", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        def run_in_transaction() -> Result:
            with store._db:
                return method(store, *args, **kwargs)

        return await store._run_on_thread(run_in_transaction)

    return call


class SqliteStore:
    """Implements `Store` on a file in the state folder. It does not enforce limits; the process does that itself."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._thread = JobThread("state")
        self._file: DatabaseFile | None = None
        self._folder_descriptor: int | None = None
        self._trimmed_on = ""

    async def connect(self) -> None:
        """Open the file and check its format. A missing folder or file is created."""
        if self._file is None:
            self._file = await self._run_on_thread(lambda: DatabaseFile(self._folder))

    async def restore_if_lost(self) -> bool:
        """If the file has been removed or replaced, write the state into the folder again. Returns whether it did."""
        return await self._run_on_thread(self._open_file.restore_if_lost)

    async def lock_folder(self) -> bool:
        """Lock the folder until the store is closed. Returns False if another gateway already serves from it."""
        return await self._run_on_thread(self._lock_folder)

    async def aclose(self) -> None:
        """Unlock the folder, and close the file."""
        self._unlock_folder()
        if self._file:
            await self._run_on_thread(self._db.close)

    @_transaction
    def write_ledger(self, batch: Batch, keep: Retention) -> int:
        """Store a batch and trim old records. Returns the highest sequence that its writer had stored before, or 0."""
        db = self._db
        stored_sequence = self._stored_sequence(batch.writer)
        db.execute("REPLACE INTO writers VALUES (?, ?)", [batch.writer, max(stored_sequence, batch.sequence)])

        total_rows = [(key.day, key.tenant, key.model, batch.writer, *counts) for key, counts in batch.totals]
        _insert_rows(db, _RAISE_TOTALS, total_rows)
        tally_rows = [
            (*key, batch.writer, tally.counts.requests, tally.budget_nanos, msgspec.json.encode(tally))
            for key, tally in batch.tallies
        ]
        _insert_rows(db, "INSERT INTO tallies VALUES {rows}" + KEEP_LARGER_TALLY, tally_rows)
        record_rows = [(record.ended, record.id, msgspec.json.encode(record)) for record in batch.records]
        _insert_rows(db, "INSERT OR IGNORE INTO requests VALUES {rows}", record_rows)

        db.execute("DELETE FROM requests WHERE ended < ?", [time.time() - keep.seconds])
        db.execute("DELETE FROM requests WHERE rowid <= (SELECT max(rowid) FROM requests) - ?", [keep.records])
        today = day_of(time.time())
        if self._trimmed_on != today:
            db.execute("DELETE FROM tallies WHERE day < ?", [day_of(time.time() - KEEP_TALLIES_DAYS * _DAY_S)])
            db.execute("DELETE FROM added_once WHERE until < ?", [time.time()])
            self._trimmed_on = today
        return stored_sequence

    @_transaction
    def usage_days(self) -> list[str]:
        """List the days that have any usage, in order."""
        return [day for (day,) in self._db.execute(_LIST_DAYS)]

    @_transaction
    def usage(self, first_day: str, last_day: str, tenant: str | None = None) -> dict[UsageKey, Counts]:
        """Return the usage of all writers together, for a range of days that includes both ends."""
        if tenant is None:
            cursor = self._db.execute(_SUM_TOTALS.format(condition="day BETWEEN ? AND ?"), [first_day, last_day])
        else:  # Naming the days lets SQLite go straight to the tenant's rows.
            days = [day for (day,) in self._db.execute(_LIST_DAYS) if first_day <= day <= last_day]
            condition = "day IN (SELECT value FROM json_each(?)) AND tenant = ?"
            cursor = self._db.execute(_SUM_TOTALS.format(condition=condition), [_as_json(days), tenant])
        return dict(_USAGE_ROWS_DECODER.decode(cursor.fetchone()[0]))

    @_transaction
    def tallies(self, days: Sequence[str], tenant: str | None) -> dict[TallyKey, Tally]:
        """Return the tallies of all writers together on these days, of one tenant or of all."""
        if tenant is None:
            cursor = self._db.execute(_READ_TALLIES, [_as_json(days)])
        else:
            cursor = self._db.execute(_READ_TALLIES + " AND tenant = ?", [_as_json(days), tenant])
        return sum_tallies(_TALLY_ROWS_DECODER.decode(cursor.fetchone()[0]))

    @_transaction
    def costs(self, first_day: str) -> dict[tuple[str, str], int]:
        """Return what the budgets in money have been charged since a day began, by day and tenant."""
        return {(day, tenant): nanos for day, tenant, nanos in self._db.execute(_SUM_COSTS, [first_day])}

    @_transaction
    def requests(self, since: float, until: float) -> list[RequestRecord]:
        """Return the requests that were open at some time in the window, in the order that they ended."""
        rows = self._db.execute("SELECT record FROM requests WHERE ended >= ? ORDER BY ended", [since])
        records = (_RECORD_DECODER.decode(data) for (data,) in rows)
        return [record for record in records if record.started <= until]

    @_transaction
    def revisions(self) -> Revisions:
        """Return the store's epoch and each collection's revision."""
        (epoch,) = self._db.execute("SELECT value FROM meta WHERE key = 'epoch'").fetchone()
        by_collection = dict(self._db.execute("SELECT collection, changes FROM revisions"))
        return Revisions(epoch, by_collection)

    @_transaction
    def read_documents(self, collection: str) -> dict[str, bytes]:
        """Return all of a collection's encoded documents, by key."""
        return _split_pairs(self._db.execute(_READ_DOCUMENTS, [collection]))

    @_transaction
    def read_some_documents(self, collection: str, keys: Collection[str]) -> dict[str, bytes]:
        """Return those of the documents with these keys that a collection has."""
        return _read_some_documents(self._db, collection, keys)

    @_transaction
    def write_documents(self, collection: str, values: Mapping[str, bytes], delete: Collection[str] = ()) -> None:
        """Put and delete documents atomically, and raise the collection's revision by one."""
        db = self._db
        new_rows = [(collection, key, value) for key, value in values.items()]
        db.executemany(_PUT_DOCUMENT, new_rows)
        deleted_rows = [(collection, key) for key in delete]
        db.executemany(_DELETE_DOCUMENT, deleted_rows)
        db.execute(_COUNT_WRITE, [collection])

    @_transaction
    def swap_document(self, collection: str, key: str, expected: bytes, value: bytes) -> bool:
        """Replace a document if it is as expected, and return whether it was. Empty bytes stand for none."""
        db = self._db
        db.execute("BEGIN IMMEDIATE")
        stored = _read_some_documents(db, collection, [key])
        if stored.get(key, b"") != expected:
            return False
        if value:
            db.execute(_PUT_DOCUMENT, [collection, key, value])
        else:
            db.execute(_DELETE_DOCUMENT, [collection, key])
        return True

    @_transaction
    def add_documents_once(self, collection: str, values: Mapping[str, bytes]) -> None:
        """Add each document unless its key has been added in the last 35 days, even if it was then deleted."""
        until = time.time() + _ADDED_ONCE_S
        for key, value in values.items():
            if self._db.execute("INSERT OR IGNORE INTO added_once VALUES (?, ?)", [key, until]).rowcount:
                self._db.execute(_PUT_DOCUMENT, [collection, key, value])

    async def write_tenants(self, writes: Sequence[TenantWrite]) -> bool:
        """Make all of the writes durably, or none if any record is not as expected. Returns whether they were made."""

        def write_durably() -> bool:
            self._db.execute("PRAGMA synchronous = FULL")
            try:
                with self._db:
                    return _write_tenants(self._db, writes)
            finally:
                self._db.execute("PRAGMA synchronous = NORMAL")

        return await self._run_on_thread(write_durably)

    async def wait_for_replicas(self) -> bool:
        """Return true, since a file has no replicas."""
        return True

    async def keeps_every_write(self) -> bool:
        """Return true, since those writes are on disk before they return."""
        return True

    @_transaction
    def count_changes(self) -> int:
        """Return the length of the log of changes to tenants."""
        (count,) = self._db.execute("SELECT max(position) FROM changes").fetchone()
        return int(count or 0)

    @_transaction
    def read_changes(self, start: int, most: int) -> list[bytes]:
        """Return entries of that log in order, from a position. The first has position 0."""
        entries = _split_pairs(self._db.execute(_READ_CHANGES, [start, start + most]))
        return [entries[position] for position in sorted(entries, key=int)]

    @_transaction
    def write_prefixes(self, entries: Sequence[tuple[int, float]]) -> None:
        """Add entries to the history of prefixes, each with a time. An entry keeps its two earliest distinct times."""
        _insert_rows(self._db, _WRITE_PREFIXES, entries)

    @_transaction
    def read_prefixes(self, entries: Sequence[int]) -> Mapping[int, Sequence[float]]:
        """Return the times of those entries that the history has."""
        rows = self._db.execute(_READ_PREFIXES, [_as_json(entries)])
        return {entry: [first] if second is None else [first, second] for entry, first, second in rows}

    @_transaction
    def trim_prefixes(self, keep: Retention) -> float:
        """Drop old entries, and then the oldest of too many. Returns the latest time among the latter, or 0."""
        db = self._db
        db.execute("DELETE FROM prefixes WHERE first < ?", [time.time() - keep.seconds])
        (count,) = db.execute("SELECT count(*) FROM prefixes").fetchone()
        if count <= keep.records:
            return 0
        (cut_at,) = db.execute(
            "SELECT first FROM prefixes ORDER BY first LIMIT 1 OFFSET ?", [count - keep.records - 1]
        ).fetchone()
        db.execute("DELETE FROM prefixes WHERE first <= ?", [cut_at])
        return float(cut_at)

    @_transaction
    def hold_lease(self, holder: str, seconds: float) -> bool:
        """Take or extend the lease, and return whether that succeeded. Zero seconds gives it up."""
        cursor = self._db.execute(_TAKE_LEASE, {"holder": holder, "now": time.time(), "seconds": seconds})
        return cursor.rowcount == 1

    @property
    def _open_file(self) -> DatabaseFile:
        if self._file is None:
            raise StoreDownError("it is not open")
        return self._file

    @property
    def _db(self) -> sqlite3.Connection:
        return self._open_file.connection

    def _lock_folder(self) -> bool:
        self._unlock_folder()
        self._folder_descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(self._folder_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            pass  # The file system has no locks.
        return True

    def _unlock_folder(self) -> None:
        if self._folder_descriptor is not None:
            os.close(self._folder_descriptor)
            self._folder_descriptor = None

    def _stored_sequence(self, writer: str) -> int:
        row = self._db.execute("SELECT sequence FROM writers WHERE writer = ?", [writer]).fetchone()
        if row is None:
            return 0
        return int(row[0])

    async def _run_on_thread(self, work: Callable[[], Result]) -> Result:
        try:
            return await self._thread.run(work)
        except (sqlite3.Error, OSError, MemoryError) as error:
            trouble = own_trouble(error)
            if getattr(error, "sqlite_errorname", "").startswith("SQLITE_CANTOPEN"):  # SQLite does not say why.
                trouble = descriptor_trouble()
            raise StoreDownError(str(error), own_trouble=trouble) from None


def _write_tenants(db: sqlite3.Connection, writes: Sequence[TenantWrite]) -> bool:
    db.execute("BEGIN IMMEDIATE")  # so that no other process writes between the comparison and the writes
    stored = _read_some_documents(db, TENANTS, [write.tenant for write in writes])
    if any(stored.get(write.tenant, b"") != write.expected for write in writes):
        return False
    _insert_rows(
        db, "REPLACE INTO documents VALUES {rows}", [(TENANTS, write.tenant, write.record) for write in writes]
    )
    _insert_rows(db, "INSERT INTO changes (entry) VALUES {rows}", [(write.change,) for write in writes])
    db.execute(_COUNT_WRITE, [TENANTS])
    return True


def _read_some_documents(db: sqlite3.Connection, collection: str, keys: Collection[str]) -> dict[str, bytes]:
    return _split_pairs(db.execute(_READ_SOME_DOCUMENTS, [collection, _as_json(keys)]))


def _as_json(values: Collection[object]) -> str:
    return msgspec.json.encode(list(values)).decode()


def _split_pairs(cursor: sqlite3.Cursor) -> dict[str, bytes]:
    """Read keys and values that come in hex as one row, since the thread would have to win the GIL back for each."""
    (joined,) = cursor.fetchone()
    pairs = {}
    for pair in (joined or "").split():
        key, _, value = pair.partition(":")
        pairs[bytes.fromhex(key).decode(errors="replace")] = bytes.fromhex(value)
    return pairs


def _insert_rows(db: sqlite3.Connection, statement: str, rows: Sequence[tuple[object, ...]]) -> None:
    """Insert rows, many to a statement. Their placeholders replace `{rows}` in `statement`.

    `executemany` is slower beside a busy event loop: it gives up the GIL for each row, and then waits to get it back.
    """
    if not rows:
        return
    row_placeholder = "(" + ", ".join(["?"] * len(rows[0])) + ")"
    start = 0
    for size in _ROWS_PER_STATEMENT:
        while start + size <= len(rows):
            placeholders = ", ".join([row_placeholder] * size)
            values = list(chain.from_iterable(rows[start : start + size]))
            db.execute(statement.format(rows=placeholders), values)
            start += size
