"""The embedded store: one SQLite file, used from a thread of its own."""

import asyncio
import fcntl
import os
import secrets
import sqlite3
import time
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from itertools import chain
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec

from cachewall.state.records import Batch, Counts, RequestRecord, Retention, UsageKey
from cachewall.state.store import FORMAT_VERSION, Revisions, StoreDownError, StoreFormatError, check_version

FILE_NAME = "cachewall.sqlite3"

_BUSY_TIMEOUT_S = 5
_ROWS_PER_STATEMENT = (256, 64, 16, 4, 1)  # only these sizes, so that only a few statements are ever compiled
_RECORD_DECODER = msgspec.json.Decoder(RequestRecord)

# The `usage` table has a column for each field of `Counts`.
_COUNT_COLUMNS = ", ".join(f"{column} INTEGER NOT NULL" for column in Counts._fields)
_COUNT_MAXIMA = ", ".join(f"{column} = max({column}, excluded.{column})" for column in Counts._fields)
_COUNT_SUMS = ", ".join(f"sum({column})" for column in Counts._fields)

_SCHEMA = f"""
    CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE writers (writer TEXT PRIMARY KEY, sequence INTEGER NOT NULL);
    CREATE TABLE usage (
        day TEXT, tenant TEXT, model TEXT, writer TEXT, {_COUNT_COLUMNS},
        PRIMARY KEY (day, tenant, model, writer)
    ) WITHOUT ROWID;
    CREATE TABLE requests (ended REAL NOT NULL, id TEXT NOT NULL, record BLOB NOT NULL, UNIQUE (ended, id));
    CREATE TABLE documents (collection TEXT, key TEXT, value BLOB NOT NULL, PRIMARY KEY (collection, key));
    CREATE TABLE revisions (collection TEXT PRIMARY KEY, changes INTEGER NOT NULL);
    CREATE TABLE lease (one INTEGER PRIMARY KEY, holder TEXT NOT NULL, until REAL NOT NULL)
"""
_RAISE_TOTALS = "INSERT INTO usage VALUES {rows} ON CONFLICT DO UPDATE SET " + _COUNT_MAXIMA
_SUM_TOTALS = f"""
    SELECT day, tenant, model, {_COUNT_SUMS}
    FROM usage WHERE day BETWEEN ? AND ? GROUP BY day, tenant, model
"""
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
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="state")
        self._connection: sqlite3.Connection | None = None
        self._folder_descriptor: int | None = None

    async def connect(self) -> None:
        """Open the file and check its format. A missing folder or file is created."""
        if self._connection is None:
            self._connection = await self._run_on_thread(lambda: _open_database(self._folder))

    def lock_folder(self) -> bool:
        """Lock the folder until the store is closed. Returns False if another gateway already serves from it."""
        self._folder_descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(self._folder_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            pass  # The file system has no locks.
        return True

    async def aclose(self) -> None:
        """Unlock the folder, close the file and stop the thread."""
        if self._folder_descriptor is not None:
            os.close(self._folder_descriptor)
        if self._connection:
            await self._run_on_thread(self._connection.close)
        self._thread.shutdown()

    @_transaction
    def write_ledger(self, batch: Batch, keep: Retention) -> int:
        """Store a batch and trim old records. Returns the highest sequence that its writer had stored before, or 0."""
        db = self._db
        stored_sequence = self._stored_sequence(batch.writer)
        db.execute("REPLACE INTO writers VALUES (?, ?)", [batch.writer, max(stored_sequence, batch.sequence)])

        total_rows = [(key.day, key.tenant, key.model, batch.writer, *counts) for key, counts in batch.totals]
        _insert_rows(db, _RAISE_TOTALS, total_rows)
        record_rows = [(record.ended, record.id, msgspec.json.encode(record)) for record in batch.records]
        _insert_rows(db, "INSERT OR IGNORE INTO requests VALUES {rows}", record_rows)

        db.execute("DELETE FROM requests WHERE ended < ?", [time.time() - keep.seconds])
        db.execute("DELETE FROM requests WHERE rowid <= (SELECT max(rowid) FROM requests) - ?", [keep.records])
        return stored_sequence

    @_transaction
    def usage(self, first_day: str, last_day: str) -> dict[UsageKey, Counts]:
        """Return the usage of all writers together, for a range of days that includes both ends."""
        rows = self._db.execute(_SUM_TOTALS, [first_day, last_day])
        return {UsageKey(day, tenant, model): Counts(*sums) for day, tenant, model, *sums in rows}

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
        return dict(self._db.execute("SELECT key, value FROM documents WHERE collection = ?", [collection]))

    @_transaction
    def write_documents(self, collection: str, values: Mapping[str, bytes], delete: Collection[str] = ()) -> None:
        """Put and delete documents atomically, and raise the collection's revision by one."""
        db = self._db
        new_rows = [(collection, key, value) for key, value in values.items()]
        db.executemany("REPLACE INTO documents VALUES (?, ?, ?)", new_rows)
        deleted_rows = [(collection, key) for key in delete]
        db.executemany("DELETE FROM documents WHERE collection = ? AND key = ?", deleted_rows)
        db.execute("INSERT INTO revisions VALUES (?, 1) ON CONFLICT DO UPDATE SET changes = changes + 1", [collection])

    @_transaction
    def hold_lease(self, holder: str, seconds: float) -> bool:
        """Take or extend the lease, and return whether that succeeded. Zero seconds gives it up."""
        cursor = self._db.execute(_TAKE_LEASE, {"holder": holder, "now": time.time(), "seconds": seconds})
        return cursor.rowcount == 1

    @property
    def _db(self) -> sqlite3.Connection:
        if self._connection is None:
            raise StoreDownError("it is not open")
        return self._connection

    def _stored_sequence(self, writer: str) -> int:
        row = self._db.execute("SELECT sequence FROM writers WHERE writer = ?", [writer]).fetchone()
        if row is None:
            return 0
        return int(row[0])

    async def _run_on_thread(self, work: Callable[[], Result]) -> Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except (sqlite3.Error, OSError) as error:
            raise StoreDownError(str(error)) from None


def _open_database(folder: Path) -> sqlite3.Connection:
    if not folder.is_dir():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
    db = sqlite3.connect(folder / FILE_NAME, timeout=_BUSY_TIMEOUT_S)
    try:
        db.execute("BEGIN IMMEDIATE")
        _check_or_create_schema(db)
        db.commit()
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")
    except BaseException:
        db.close()
        raise
    return db


def _check_or_create_schema(db: sqlite3.Connection) -> None:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version:
        check_version(version)
        return
    (object_count,) = db.execute("SELECT count(*) FROM sqlite_master").fetchone()
    if object_count:
        raise StoreFormatError(f"{FILE_NAME} is another program's database")
    for statement in _SCHEMA.split(";"):
        db.execute(statement)
    db.execute("INSERT INTO meta VALUES ('epoch', ?)", [secrets.token_hex(8)])
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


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
