"""The embedded store's file is removed or replaced under a running gateway."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from cachewall.state.probe_results import Quarantine
from cachewall.state.sqlite_file import FILE_NAME, DatabaseFile
from cachewall.state.store import StoreFormatError
from tests.support.servers import eventually

NOTICE = "the state file was removed or replaced, and has been written again"
TOKENS_PER_REQUEST = 102


def rename_over(source, target):
    shutil.copy(source, target.with_name("new"))
    target.with_name("new").replace(target)


def write_junk(path):
    path.write_bytes(b"not a database\n" * 1000)


def rename_junk_over(path, _):
    write_junk(path.with_name("new"))
    path.with_name("new").replace(path)


def swap_folder(path, backup):
    shutil.copytree(backup.parent, path.parent.with_name("next"))
    path.parent.rename(path.parent.with_name("last"))
    path.parent.with_name("next").rename(path.parent)


# Each takes the path of the file, and that of an older copy. After these the open connection can still read it all.
REMOVALS = {
    "the folder is removed": lambda path, _: shutil.rmtree(path.parent),
    "the file is removed": lambda path, _: path.unlink(),
    "its log is removed": lambda path, _: path.with_name(f"{FILE_NAME}-wal").unlink(),
    "a backup is renamed over it": lambda path, backup: rename_over(backup, path),
    "junk is renamed over it": rename_junk_over,
    "the folder is swapped for a backup": swap_folder,
}
OVERWRITES = {
    "a backup is copied into it": lambda path, backup: shutil.copyfile(backup, path),
    "junk is written into it": lambda path, _: write_junk(path),
    "it is emptied": lambda path, _: path.write_bytes(b""),
}
LOSSES = REMOVALS | OVERWRITES


def add_usage(folder, writer, day="2999-01-01"):
    """Write one request as a gateway would, and close the file."""
    with closing(DatabaseFile(folder).connection) as db:
        add_row(db, writer, day)


def add_row(db, writer, day="2999-01-01"):
    with db:
        db.execute("INSERT INTO writers VALUES (?, 1)", [writer])
        db.execute(f"INSERT INTO usage VALUES (?, 'a', 'chat', ?, 1{', 0' * 11})", [day, writer])
        db.execute("INSERT INTO requests VALUES (1, ?, x'')", [writer])
        db.execute("INSERT INTO documents VALUES ('notes', ?, x'')", [writer])


def column(path, query):
    with closing(sqlite3.connect(path)) as db:
        return sorted(value for (value,) in db.execute(query))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / FILE_NAME


@pytest.fixture
def backup(tmp_path, path):
    """A copy of the store from before its second writer."""
    add_usage(path.parent, "first", day="2000-01-01")
    shutil.copytree(path.parent, tmp_path / "backup")
    add_usage(path.parent, "second")
    return tmp_path / "backup" / FILE_NAME


@pytest.fixture
def file(path, backup, cleanup):
    opened = DatabaseFile(path.parent)
    cleanup.callback(lambda: opened.connection.close())
    assert opened.restore_if_lost() is False
    return opened


@pytest.mark.parametrize("loss", REMOVALS)
def test_all_of_a_removed_file_is_written_again(file, path, backup, loss):
    add_row(file.connection, "third")
    REMOVALS[loss](path, backup)
    assert file.restore_if_lost() is True
    assert file.restore_if_lost() is False
    add_row(file.connection, "fourth")

    for query in ("SELECT writer FROM usage", "SELECT id FROM requests", "SELECT key FROM documents"):
        assert column(path, query) == ["first", "fourth", "second", "third"]
    assert column(path, "PRAGMA integrity_check") == ["ok"]


@pytest.mark.parametrize("loss", OVERWRITES)
def test_the_recent_usage_of_an_overwritten_file_is_written_again(file, path, backup, loss):
    OVERWRITES[loss](path, backup)
    assert file.restore_if_lost() is True
    assert file.restore_if_lost() is False
    expected = ["first", "second"] if "backup" in loss else ["second"]
    assert column(path, "SELECT writer FROM usage") == expected
    assert len(list(path.parent.glob("*.rejected"))) == 1


def test_checkpoints_and_other_processes_writes_are_no_loss(file, path):
    with closing(sqlite3.connect(path)) as other:
        for number in range(20):
            add_row(other, f"other {number}")
            other.execute("BEGIN")
            other.execute("SELECT * FROM usage").fetchall()  # This reader lets the checkpoint do only a part.
            add_row(file.connection, f"own {number}" + "x" * 3000)
            file.connection.execute("PRAGMA main.wal_checkpoint")
            assert file.restore_if_lost() is False
            other.rollback()
            other.execute("PRAGMA wal_checkpoint")
            path.touch()
            assert file.restore_if_lost() is False


def test_a_newer_format_in_its_place_is_left_alone_until_it_is_gone(file, path, backup):
    with closing(sqlite3.connect(backup)) as db:
        db.execute("PRAGMA user_version = 2")
    rename_over(backup, path)
    with pytest.raises(StoreFormatError):
        file.restore_if_lost()
    assert path.read_bytes() == backup.read_bytes()
    path.unlink()
    assert file.restore_if_lost() is True
    assert column(path, "SELECT writer FROM usage") == ["first", "second"]


@pytest.mark.parametrize("loss", ["the folder is removed", "a backup is copied into it"])
def test_the_budget_the_ledger_and_a_quarantine_outlast_a_restart(write, upstream, tmp_path, caplog, loss):
    deployment = write(upstream.url, tenants={"a": {"limits": {"tokens_per_day": 3 * TOKENS_PER_REQUEST}}})
    path = deployment.folder / "state" / FILE_NAME
    add_usage(path.parent, "long ago", day="1999-01-01")
    backup = shutil.copy(path, tmp_path)
    with deployment.running() as gateway:
        assert [gateway.chat().status_code for _ in range(2)] == [200, 200]
    with deployment.running() as gateway:
        assert gateway.chat().status_code == 200
        gateway.gateway.probe_results.quarantines.put("pool/other", Quarantine("a test", at=0))
        eventually(lambda: "pool/other" in column(path, "SELECT key FROM documents"))
        deployment.counts(3)
        LOSSES[loss](path, backup)
        eventually(lambda: NOTICE in caplog.messages)
    with deployment.running() as gateway:
        assert gateway.chat().status_code == 429
        assert "pool/other" in gateway.gateway.probe_results.quarantines
    assert deployment.counts(3).quota_tokens == 3 * TOKENS_PER_REQUEST
    assert caplog.messages.count(NOTICE) == 1


def test_a_spool_file_that_is_removed_during_an_outage_is_written_again(deploy, upstream, redis):
    gateway = deploy(upstream.url, settings={"state": redis.url})
    folder = gateway.deployment.folder / "state"
    redis.kill()
    assert gateway.chat().status_code == 200
    eventually(lambda: list(folder.glob("spool/*.json")))
    shutil.rmtree(folder)
    eventually(lambda: list(folder.glob("spool/*.json")))
