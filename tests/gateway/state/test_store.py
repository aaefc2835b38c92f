"""The contract that both stores keep."""

import asyncio
import sqlite3
import time

import pytest
import trustme
from msgspec import Struct

from cachewall.config.load import load_settings
from cachewall.state.embedded import FILE_NAME
from cachewall.state.ledger import Ledger
from cachewall.state.records import Account, Batch, Counts, RequestRecord, Retention
from cachewall.state.shelves import Shelves
from cachewall.state.state import open_store
from tests.support.redis import RedisServer
from tests.support.servers import eventually

KEEP = Retention(3600, 10_000)
ACME = Account("2026-12-25", "acme", "my model")


class Note(Struct):
    text: str


@pytest.fixture
def run(cleanup):
    return cleanup.enter_context(asyncio.Runner()).run


@pytest.fixture
def connect(write, state, run, cleanup):
    settings = load_settings(write("http://127.0.0.1:1", settings=state).path)

    def opened():
        store = open_store(settings)
        run(store.connect())
        cleanup.callback(lambda: run(store.aclose()))
        return store

    return opened


def record(name, ended, lasted=1):
    return RequestRecord(name, "acme", "my model", ["pool/r"], ended - lasted, None, ended, 200, "ok", Counts(1))


def test_writers_add_up_and_a_repeat_or_a_late_write_adds_nothing(connect, run):
    store = connect()
    first = Batch("w1", 1, [(ACME, Counts(1, cost_nanos=10**15))], [record("r1", time.time())])
    second = Batch("w1", 2, [(ACME, Counts(2, cost_nanos=10**15 + 1))], [])
    other = Batch("w2", 1, [(ACME, Counts(5, output_tokens=7))], [])
    assert [run(store.write_ledger(batch, KEEP)) for batch in (first, second, second, first, other)] == [0, 1, 2, 2, 0]
    assert run(connect().usage("2026-12-01", "2026-12-25")) == {ACME: Counts(7, output_tokens=7, cost_nanos=10**15 + 1)}
    assert run(store.usage("2026-12-26", "2026-12-31")) == {}
    assert run(store.requests(0, time.time())) == first.records


def test_records_are_found_by_overlap_and_kept_within_bounds(connect, run):
    store, now = connect(), time.time()
    records = [
        record("stale", now - 7200),
        record("early", now - 100),
        record("long", now - 10, 80),
        record("late", now),
    ]
    run(store.write_ledger(Batch("w", 1, [], records), KEEP))
    assert [found.id for found in run(store.requests(0, now))] == ["early", "long", "late"]
    assert [found.id for found in run(store.requests(now - 60, now - 50))] == ["long"]
    run(store.write_ledger(Batch("w", 2, [], []), Retention(3600, 2)))
    assert [found.id for found in run(store.requests(0, now))] == ["long", "late"]


def test_a_long_backlog_is_spooled_and_adopted_once(connect, run, tmp_path):
    store, now = connect(), time.time()
    dying, heir = (Ledger(store, name, tmp_path, KEEP) for name in ("dying", "heir"))
    for i in range(4500):
        dying.add(ACME.day, record(str(i), now + i / 1000))
    run(dying.spool())
    run(heir.adopt_spools())
    assert not list(tmp_path.glob("*.json"))
    assert run(store.usage(ACME.day, ACME.day)) == {ACME: Counts(4500)}
    run(dying.flush())
    assert run(store.usage(ACME.day, ACME.day)) == {ACME: Counts(4500)}
    assert len(run(store.requests(0, now + 10))) == 4500


def test_documents_reach_other_processes(connect, run):
    here, there = Shelves(connect()), Shelves(connect())
    mine, theirs = here.open("notes", Note), there.open("notes", Note)
    mine.put("a", Note("one"))
    theirs.put("b", Note("two"))
    for shelves in (here, there, here):
        run(shelves.sync())
    assert dict(mine) == dict(theirs) == {"a": Note("one"), "b": Note("two")}
    theirs.delete("a")
    for shelves in (there, here):
        run(shelves.sync())
    assert list(mine) == ["b"]


def test_one_process_holds_the_lease_until_it_lapses_or_is_given_up(connect, run):
    one, two = connect(), connect()
    assert [run(one.hold_lease("one", 60)), run(two.hold_lease("two", 60))] == [True, False]
    assert not run(two.hold_lease("two", 0))
    run(one.hold_lease("one", 0))
    assert [run(two.hold_lease("two", 60)), run(one.hold_lease("one", 60))] == [True, False]
    assert run(two.hold_lease("two", 0.05))
    eventually(lambda: run(one.hold_lease("one", 60)))


def test_documents_return_to_a_redis_that_lost_them(write, redis, run):
    store = open_store(load_settings(write("http://127.0.0.1:1", settings={"state": redis.url}).path))
    run(store.connect())
    shelves = Shelves(store)
    shelves.open("notes", Note).put("a", Note("kept"))
    run(shelves.sync())
    redis.call("FLUSHALL")
    run(shelves.sync())
    assert run(store.read("notes")) == {"a": b'{"text":"kept"}'}
    run(store.aclose())


def test_a_newer_format_is_left_alone(write, state, request):
    deployment = write("http://127.0.0.1:1", settings=state)
    deployment.command("usage")
    if state["state"] == "state":
        with sqlite3.connect(deployment.folder / "state" / FILE_NAME) as db:
            db.execute("PRAGMA user_version = 2")
    else:
        request.getfixturevalue("redis").call("HSET", "cachewall:meta", "version", 2)
    assert "upgrade cachewall" in deployment.command("serve", status=2)


def test_redis_over_tls_as_an_acl_user(tmp_path, write, upstream):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    tls = ["--tls-cert-file", "server.pem", "--tls-key-file", "server.pem", "--tls-auth-clients", "no"]
    users = [
        "--user",
        "default",
        "off",
        "--user",
        "gateway",
        "on",
        ">p@ss-word",
        "~cachewall:*",
        "+@all",
        "-@dangerous",
    ]
    with RedisServer(tmp_path, *tls, *users, port_option="--tls-port") as server:
        deployment = write(upstream.url, settings={"state": {"file": "redis.url"}})
        url = f"rediss://gateway:p%40ss-word@127.0.0.1:{server.port}/2"
        (deployment.folder / "redis.url").write_text(url)
        refused = deployment.command("usage", status=2)
        assert "certificate" in refused and "ss-word" not in refused
        (deployment.folder / "redis.url").write_text(f"{url}?ssl_ca_certs={tmp_path / 'ca.pem'}")
        with deployment.running() as gateway:
            assert gateway.chat().status_code == 200
        assert deployment.counts(1).output_tokens == 2
