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

from cachewall.state.records import Account, Batch, Counts, RequestRecord, Retention
from cachewall.state.store import FORMAT_VERSION, Revisions, StoreDownError, StoreFormatError, check_version

FILE_NAME = "cachewall.sqlite3"

_COUNTS = ", ".join(Counts._fields)
_SCHEMA = f"""
    CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE writers (writer TEXT PRIMARY KEY, sequence INTEGER NOT NULL);
    CREATE TABLE usage (
        day TEXT, tenant TEXT, model TEXT, writer TEXT, {" INTEGER NOT NULL, ".join(Counts._fields)} INTEGER NOT NULL,
        PRIMARY KEY (day, tenant, model, writer)
    ) WITHOUT ROWID;
    CREATE TABLE requests (ended REAL NOT NULL, id TEXT NOT NULL, record BLOB NOT NULL, UNIQUE (ended, id));
    CREATE TABLE documents (collection TEXT, key TEXT, value BLOB NOT NULL, PRIMARY KEY (collection, key));
    CREATE TABLE revisions (collection TEXT PRIMARY KEY, changes INTEGER NOT NULL);
    CREATE TABLE lease (one INTEGER PRIMARY KEY, holder TEXT NOT NULL, until REAL NOT NULL)
"""
_PUT_TOTALS = f"""
    INSERT INTO usage VALUES {{rows}}
    ON CONFLICT DO UPDATE SET {", ".join(f"{name} = max({name}, excluded.{name})" for name in Counts._fields)}
"""
_SUM_TOTALS = f"""
    SELECT day, tenant, model, {", ".join(f"sum({name})" for name in Counts._fields)}
    FROM usage WHERE day BETWEEN ? AND ? GROUP BY day, tenant, model
"""
_TAKE_LEASE = """
    INSERT INTO lease VALUES (1, :holder, :now + :seconds)
    ON CONFLICT DO UPDATE SET holder = :holder, until = excluded.until WHERE holder = :holder OR until <= :now
"""
_RECORD = msgspec.json.Decoder(RequestRecord)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _transaction(
    method: Callable[Concatenate["EmbeddedStore", Arguments], Result],
) -> Callable[Concatenate["EmbeddedStore", Arguments], Coroutine[Any, Any, Result]]:
    @wraps(method)
    async def call(store: "EmbeddedStore", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        def run() -> Result:
            with store._db:
                return method(store, *args, **kwargs)

        return await store._on_thread(run)

    return call


def _insert(db: sqlite3.Connection, statement: str, rows: Sequence[tuple[object, ...]]) -> None:
    """Many rows to a statement. `executemany` gives the interpreter up for each, and then waits to get it back."""
    start = 0
    for size in (256, 64, 16, 4, 1):  # so that only a few statements are ever compiled
        while len(part := rows[start : start + size]) == size:
            places = ", ".join([f"({', '.join('?' * len(part[0]))})"] * size)
            db.execute(statement.format(rows=places), list(chain.from_iterable(part)))
            start += size


class EmbeddedStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="state")
        self._connection: sqlite3.Connection | None = None
        self._claim: int | None = None

    async def connect(self) -> None:
        if self._connection is None:
            self._connection = await self._on_thread(self._open)

    def claim(self) -> bool:
        """Whether this is the only gateway that serves from the folder."""
        self._claim = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            pass  # a file system without locks
        return True

    async def aclose(self) -> None:
        if self._claim is not None:
            os.close(self._claim)
        if self._connection:
            await self._on_thread(self._connection.close)
        self._thread.shutdown()

    @_transaction
    def write_ledger(self, batch: Batch, keep: Retention) -> int:
        db = self._db
        before = db.execute("SELECT sequence FROM writers WHERE writer = ?", [batch.writer]).fetchone() or [0]
        db.execute("REPLACE INTO writers VALUES (?, ?)", [batch.writer, max(before[0], batch.sequence)])
        totals = [(*account, batch.writer, *counts) for account, counts in batch.totals]
        records = [(record.ended, record.id, msgspec.json.encode(record)) for record in batch.records]
        _insert(db, _PUT_TOTALS, totals)
        _insert(db, "INSERT OR IGNORE INTO requests VALUES {rows}", records)
        db.execute("DELETE FROM requests WHERE ended < ?", [time.time() - keep.seconds])
        db.execute("DELETE FROM requests WHERE rowid <= (SELECT max(rowid) FROM requests) - ?", [keep.records])
        return int(before[0])

    @_transaction
    def usage(self, first_day: str, last_day: str) -> dict[Account, Counts]:
        return {Account(*row[:3]): Counts(*row[3:]) for row in self._db.execute(_SUM_TOTALS, [first_day, last_day])}

    @_transaction
    def requests(self, since: float, until: float) -> list[RequestRecord]:
        rows = self._db.execute("SELECT record FROM requests WHERE ended >= ? ORDER BY ended", [since])
        return [record for (data,) in rows if (record := _RECORD.decode(data)).started <= until]

    @_transaction
    def revisions(self) -> Revisions:
        (epoch,) = self._db.execute("SELECT value FROM meta WHERE key = 'epoch'").fetchone()
        return Revisions(epoch, dict(self._db.execute("SELECT collection, changes FROM revisions")))

    @_transaction
    def read(self, collection: str) -> dict[str, bytes]:
        return dict(self._db.execute("SELECT key, value FROM documents WHERE collection = ?", [collection]))

    @_transaction
    def write(self, collection: str, values: Mapping[str, bytes], delete: Collection[str] = ()) -> None:
        db = self._db
        db.executemany("REPLACE INTO documents VALUES (?, ?, ?)", [(collection, *item) for item in values.items()])
        db.executemany("DELETE FROM documents WHERE collection = ? AND key = ?", [(collection, key) for key in delete])
        db.execute("INSERT INTO revisions VALUES (?, 1) ON CONFLICT DO UPDATE SET changes = changes + 1", [collection])

    @_transaction
    def hold_lease(self, holder: str, seconds: float) -> bool:
        return self._db.execute(_TAKE_LEASE, {"holder": holder, "now": time.time(), "seconds": seconds}).rowcount == 1

    @property
    def _db(self) -> sqlite3.Connection:
        if self._connection is None:
            raise StoreDownError("it is not open")
        return self._connection

    async def _on_thread(self, work: Callable[[], Result]) -> Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except (sqlite3.Error, OSError) as error:
            raise StoreDownError(str(error)) from None

    def _open(self) -> sqlite3.Connection:
        if not self._folder.is_dir():
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self._folder / ".gitignore").write_text("*\n")
        db = sqlite3.connect(self._folder / FILE_NAME, timeout=5)
        try:
            db.execute("BEGIN IMMEDIATE")
            version = db.execute("PRAGMA user_version").fetchone()[0]
            if version:
                check_version(version)
            elif db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                raise StoreFormatError(f"{FILE_NAME} is another program's database")
            else:
                for statement in _SCHEMA.split(";"):
                    db.execute(statement)
                db.execute("INSERT INTO meta VALUES ('epoch', ?)", [secrets.token_hex(8)])
                db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            db.commit()
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = NORMAL")
        except BaseException:
            db.close()
            raise
        return db
