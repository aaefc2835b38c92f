"""Opens the embedded store's file, notices when it is removed or replaced, and writes it again. Everything here blocks.

An open connection can still read a file that has lost its name, so all of it can be copied into a new one. Only a file
that is overwritten in place is really gone. For that case, a copy of the recent usage is kept in memory.
"""

import os
import secrets
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from cachewall.state.records import Counts, day_of
from cachewall.state.store import FORMAT_VERSION, TENANTS, StoreFormatError, check_version
from cachewall.state.tenant_records import merged_record

FILE_NAME = "cachewall.sqlite3"

_BUSY_TIMEOUT_S = 5
_SUFFIXES = ("", "-wal", "-shm")  # of the file, its write-ahead log, and that log's index
_RECENT_USAGE_S = 32 * 86400  # enough for a month's budget
_DAMAGE_CODES = (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT)

# The `usage` table has a column for each field of `Counts`.
_COUNT_COLUMNS = ", ".join(f"{column} INTEGER NOT NULL" for column in Counts._fields)
COUNT_MAXIMA = ", ".join(f"{column} = max({column}, excluded.{column})" for column in Counts._fields)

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

# A store of the same format may lack these tables, and a release that does not know them leaves them alone.
_LATER_TABLES = """
    CREATE TABLE IF NOT EXISTS prefixes (entry INTEGER PRIMARY KEY, first REAL NOT NULL, second REAL);
    CREATE TABLE IF NOT EXISTS tallies (
        day TEXT, tenant TEXT, model TEXT, kind TEXT, label TEXT, protection TEXT, route TEXT, writer TEXT,
        requests INTEGER NOT NULL, budget_nanos INTEGER NOT NULL, tally BLOB NOT NULL,
        PRIMARY KEY (day, tenant, model, kind, label, protection, route, writer)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS changes (position INTEGER PRIMARY KEY, entry BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS added_once (key TEXT PRIMARY KEY, until REAL NOT NULL)
"""
KEEP_LARGER_TALLY = """
    ON CONFLICT DO UPDATE SET requests = excluded.requests, budget_nanos = excluded.budget_nanos, tally = excluded.tally
    WHERE excluded.requests > requests
"""

# These, by table, add the tables of the database `saved` to those of the store. Doing that twice changes nothing.
_MERGE_USAGE = {
    "usage": f"INSERT INTO main.usage SELECT * FROM saved.usage WHERE true ON CONFLICT DO UPDATE SET {COUNT_MAXIMA}",
    "tallies": f"INSERT INTO main.tallies SELECT * FROM saved.tallies WHERE true {KEEP_LARGER_TALLY}",
}
_MERGE_ALL = _MERGE_USAGE | {
    "requests": "INSERT OR IGNORE INTO main.requests SELECT * FROM saved.requests ORDER BY ended",
    "documents": f"""
        INSERT INTO main.documents SELECT * FROM saved.documents WHERE true ON CONFLICT DO UPDATE
        SET value = CASE collection WHEN '{TENANTS}' THEN merged_record(value, excluded.value) ELSE excluded.value END
    """,
    "changes": """
        INSERT INTO main.changes (entry) SELECT entry FROM saved.changes
        WHERE entry NOT IN (SELECT entry FROM main.changes) ORDER BY position
    """,
    "added_once": "INSERT OR IGNORE INTO main.added_once SELECT * FROM saved.added_once",
}

# The second column rises with every write of the ledger or of a document.
_READ_PROGRESS = """
    SELECT value, (SELECT total(sequence) FROM writers) + (SELECT total(changes) FROM revisions)
    FROM meta WHERE key = 'epoch'
"""


class _Progress(NamedTuple):
    """Which store a file holds, and how far its writes had come."""

    epoch: str
    writes: float

    def leads_to(self, later: "_Progress | None") -> bool:
        """Say whether writes to this store can have brought the file to `later`."""
        return later is not None and later.epoch == self.epoch and later.writes >= self.writes


class DatabaseFile:
    """A connection to the store's file. A missing folder or file is created."""

    _was_overwritten: bool

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._adopt(_open_database(self._path))

    def restore_if_lost(self) -> bool:
        """If the file at the path is no longer the one that is open, write the state there. Returns whether it did.

        If this raises, the old connection stays, and the next call tries again.
        """
        inodes = self._current_inodes()
        if inodes[0] == self._inodes[0] and not self._was_overwritten:
            self._was_overwritten = self._has_gone_back()
        if inodes == self._inodes and not self._was_overwritten:
            self._keep_recent_usage()
            return False

        self._detach_open_files(inodes)
        db = self._open_whatever_is_there()
        try:
            self._merge_into(db)
        except BaseException:
            db.close()
            raise
        self.connection.close()  # SQLite leaves the path alone when it closes a file that has moved.
        if self._moved_to is not None and not self._was_overwritten:
            self._moved_to.unlink(missing_ok=True)  # The new file has all that it had.
        self._adopt(db)
        return True

    def _adopt(self, db: sqlite3.Connection) -> None:
        self.connection: sqlite3.Connection = db
        self._inodes: list[int | None] = self._current_inodes()
        self._was_overwritten = False
        self._moved_to: Path | None = None  # where the open file has been set aside
        self._modified_ns: int | None = None
        self._progress: _Progress | None = None  # of the file without its write-ahead log
        self._usage_kept_on: str | None = None

    def _current_inodes(self) -> list[int | None]:
        return [_inode_of(f"{self._path}{suffix}") for suffix in _SUFFIXES]

    def _has_gone_back(self) -> bool:
        """Say whether the file has been overwritten in place. SQLite's own writes only ever take it forward."""
        modified_ns = self._path.stat().st_mtime_ns
        if modified_ns == self._modified_ns:
            return False
        progress = _read_progress(self._path)
        if self._progress is not None and not self._progress.leads_to(progress):
            return True
        self._progress = progress
        self._modified_ns = modified_ns
        return False

    def _keep_recent_usage(self) -> None:
        """Copy the recent usage into memory once a day. The ledger itself can write again what has come since."""
        now = time.time()
        if self._usage_kept_on == day_of(now):
            return
        first_day = day_of(now - _RECENT_USAGE_S)
        with self.connection as db:
            for table, condition in (("usage", "day >= ?"), ("tallies", "day >= ? AND kind = 'key'")):
                db.execute(f"CREATE TABLE IF NOT EXISTS kept.{table} AS SELECT * FROM main.{table} WHERE false")
                db.execute(f"DELETE FROM kept.{table}")
                db.execute(f"INSERT INTO kept.{table} SELECT * FROM main.{table} WHERE {condition}", [first_day])
        self._usage_kept_on = day_of(now)

    def _detach_open_files(self, inodes: list[int | None]) -> None:
        """Take the open connection's remaining files off their paths. Its log would corrupt any other file."""
        for suffix, inode, open_inode in zip(_SUFFIXES, inodes, self._inodes, strict=True):
            if inode is None or inode != open_inode:
                continue
            if suffix:
                Path(f"{self._path}{suffix}").unlink(missing_ok=True)
            else:
                self._moved_to = _set_aside(self._path)

    def _open_whatever_is_there(self) -> sqlite3.Connection:
        """Open the file at the path, or a new one. A damaged file is set aside first."""
        try:
            return _open_database(self._path, verify=True)
        except sqlite3.DatabaseError as error:
            if not _is_damage(error):
                raise
        _set_aside(self._path)
        return _open_database(self._path)

    def _merge_into(self, db: sqlite3.Connection) -> None:
        if not self._was_overwritten:
            self._merge_from("main", db, _MERGE_ALL)
        else:
            self._merge_from("kept", db, _MERGE_USAGE)
            if self._moved_to is not None and _read_progress(self._moved_to) is not None:
                with suppress(sqlite3.DatabaseError):  # It may be a backup, with older usage, or it may be damaged.
                    _merge(db, self._moved_to, _MERGE_ALL)
        with db:  # With a new epoch, every process writes its documents again and reads the others'.
            db.execute("UPDATE meta SET value = ? WHERE key = 'epoch'", [secrets.token_hex(8)])

    def _merge_from(self, name: str, db: sqlite3.Connection, statements: dict[str, str]) -> None:
        """Merge one of the old connection's databases into `db`, by way of a file that both can reach."""
        copy_path = self._path.with_name(f"{FILE_NAME}.{os.getpid()}.part")
        try:
            with closing(sqlite3.connect(copy_path)) as copy:
                self.connection.backup(copy, name=name)
            _merge(db, copy_path, statements)
        finally:
            copy_path.unlink(missing_ok=True)


def _open_database(path: Path, *, verify: bool = False) -> sqlite3.Connection:
    folder = path.parent
    if not folder.is_dir():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
    db = sqlite3.connect(path.absolute().as_uri(), timeout=_BUSY_TIMEOUT_S, uri=True)
    try:
        db.execute("BEGIN IMMEDIATE")
        _check_or_create_schema(db)
        for statement in _LATER_TABLES.split(";"):
            db.execute(statement)
        db.commit()
        if verify and db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise _DamagedError("the file is damaged")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("SELECT * FROM meta").fetchall()  # This opens the write-ahead log.
        db.execute("ATTACH ':memory:' AS kept")
    except BaseException:
        db.close()
        raise
    return db


class _DamagedError(sqlite3.DatabaseError):
    """A file opens, but fails SQLite's check of its pages."""

    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


def _is_damage(error: sqlite3.DatabaseError) -> bool:
    return getattr(error, "sqlite_errorcode", None) in _DAMAGE_CODES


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


def _merge(db: sqlite3.Connection, saved_path: Path, statements: dict[str, str]) -> None:
    db.create_function("merged_record", 2, merged_record)
    db.execute("ATTACH ? AS saved", [_without_log(saved_path)])
    try:
        tables = {name for (name,) in db.execute("SELECT name FROM saved.sqlite_master")}
        with db:
            for table, statement in statements.items():
                if table in tables:
                    db.execute(statement)
    finally:
        db.execute("DETACH saved")


def _read_progress(path: Path) -> _Progress | None:
    """Read a file without its write-ahead log. Returns None if it holds no store of this format."""
    try:
        with closing(sqlite3.connect(_without_log(path), uri=True)) as db:
            db.execute("PRAGMA writable_schema = ON")  # Read it even if its last pages are still only in the log.
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version != FORMAT_VERSION:
                return None
            return _Progress(*db.execute(_READ_PROGRESS).fetchone())
    except sqlite3.DatabaseError as error:
        if _is_damage(error) or error.sqlite_errorcode == sqlite3.SQLITE_ERROR:  # The latter is a missing table.
            return None
        raise


def _without_log(path: Path) -> str:
    """Return the URI that opens a file for reading, with no lock and no regard for a write-ahead log."""
    return f"{path.absolute().as_uri()}?immutable=1"


def _set_aside(path: Path) -> Path:
    return path.rename(path.with_name(f"{FILE_NAME}.{time.time_ns()}.rejected"))


def _inode_of(path: str) -> int | None:
    try:
        return Path(path).stat().st_ino
    except (FileNotFoundError, NotADirectoryError):
        return None
