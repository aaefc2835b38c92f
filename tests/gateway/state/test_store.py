"""The contract that both stores keep."""

import asyncio
import re
import sqlite3
import time
from contextlib import aclosing
from itertools import permutations

import pytest
import trustme
from msgspec import Struct

from cachewall.config.load import load_settings
from cachewall.config.problems import ConfigError
from cachewall.state.ledger import Ledger
from cachewall.state.mirror import Mirror
from cachewall.state.probe_results import Restart
from cachewall.state.records import Batch, Counts, RequestRecord, Retention, UsageKey
from cachewall.state.redis import RedisStore
from cachewall.state.sqlite_file import FILE_NAME
from cachewall.state.state import open_store
from cachewall.state.store import StoreFormatError
from tests.support.redis import RedisServer
from tests.support.servers import eventually

KEEP = Retention(seconds=3600, records=10_000)
ACME = UsageKey("2026-12-25", "acme", "my model")


class Note(Struct):
    text: str


@pytest.fixture
def run(cleanup):
    """Run a coroutine on an event loop that lasts for the whole test."""
    return cleanup.enter_context(asyncio.Runner()).run


@pytest.fixture
def connect(write, state, run, cleanup):
    """Open another connection to the same store, as another process would."""
    settings = load_settings(write("http://127.0.0.1:1", settings=state).path)

    def open_connection():
        store = open_store(settings)
        run(store.connect())
        cleanup.callback(lambda: run(store.aclose()))
        return store

    return open_connection


def record(request_id, ended, duration_seconds=1):
    return RequestRecord(
        id=request_id,
        tenant=ACME.tenant,
        model=ACME.model,
        replicas=["pool/r"],
        started=ended - duration_seconds,
        first_byte=None,
        ended=ended,
        status=200,
        outcome="ok",
        counts=Counts(requests=1),
    )


def ids_of(records):
    return [record.id for record in records]


def test_writers_add_up_and_a_repeat_or_a_late_write_adds_nothing(connect, run):
    store = connect()
    first = Batch("w1", 1, [(ACME, Counts(1, cost_nanos=10**15))], [record("r1", time.time())])
    second = Batch("w1", 2, [(ACME, Counts(2, cost_nanos=10**15 + 1))], [])
    other = Batch("w2", 1, [(ACME, Counts(5, output_tokens=7))], [])

    stored_sequences = [run(store.write_ledger(batch, KEEP)) for batch in (first, second, second, first, other)]

    assert stored_sequences == [0, 1, 2, 2, 0]
    assert run(connect().usage("2026-12-01", "2026-12-25")) == {ACME: Counts(7, output_tokens=7, cost_nanos=10**15 + 1)}
    assert run(store.usage("2026-12-26", "2026-12-31")) == {}
    assert run(store.requests(0, time.time())) == first.records


def test_records_are_found_by_overlap_and_kept_within_bounds(connect, run):
    store = connect()
    now = time.time()
    records = [
        record("stale", now - 7200),
        record("early", now - 100),
        record("long", now - 10, duration_seconds=80),
        record("late", now),
    ]
    run(store.write_ledger(Batch("w", 1, [], records), KEEP))
    assert ids_of(run(store.requests(0, now))) == ["early", "long", "late"]
    assert ids_of(run(store.requests(now - 60, now - 50))) == ["long"]
    run(store.write_ledger(Batch("w", 2, [], []), Retention(seconds=3600, records=2)))
    assert ids_of(run(store.requests(0, now))) == ["long", "late"]


def test_a_long_backlog_is_spooled_and_adopted_once(connect, run, tmp_path):
    store = connect()
    now = time.time()
    dying = Ledger(store, "dying", tmp_path, KEEP)
    heir = Ledger(store, "heir", tmp_path, KEEP)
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
    here = Mirror(connect())
    there = Mirror(connect())
    mine = here.open("notes", Note)
    theirs = there.open("notes", Note)
    mine.put("a", Note("one"))
    theirs.put("b", Note("two"))
    for mirror in (here, there, here):
        run(mirror.sync())
    assert dict(mine) == dict(theirs) == {"a": Note("one"), "b": Note("two")}
    theirs.delete("a")
    for mirror in (there, here):
        run(mirror.sync())
    assert list(mine) == ["b"]


def test_a_writer_has_a_document_exactly_as_the_others_read_it(connect, run):
    here, there = Mirror(connect()), Mirror(connect())
    mine, theirs = (mirror.open("restarts", Restart) for mirror in (here, there))
    run(here.sync())
    mine.put("replica", Restart(at=1_798_588_526))
    for mirror in (here, there):
        run(mirror.sync())
    assert repr(mine["replica"].at) == repr(theirs["replica"].at) == "1798588526.0"  # A fingerprint digests this.


def test_one_process_holds_the_lease_until_it_lapses_or_is_given_up(connect, run):
    first = connect()
    second = connect()
    assert run(first.hold_lease("first", 60)) is True
    assert run(second.hold_lease("second", 60)) is False
    assert run(second.hold_lease("second", 0)) is False  # Only the holder can give it up.

    run(first.hold_lease("first", 0))
    assert run(second.hold_lease("second", 60)) is True
    assert run(first.hold_lease("first", 60)) is False

    assert run(second.hold_lease("second", 0.05))
    eventually(lambda: run(first.hold_lease("first", 60)))


def test_documents_return_to_a_redis_that_lost_them(write, redis, run):
    deployment = write("http://127.0.0.1:1", settings={"state": redis.url})
    store = open_store(load_settings(deployment.path))
    run(store.connect())
    mirror = Mirror(store)
    mirror.open("notes", Note).put("a", Note("kept"))
    run(mirror.sync())
    redis.call("FLUSHALL")
    run(mirror.sync())
    assert run(store.read_documents("notes")) == {"a": b'{"text":"kept"}'}
    run(store.aclose())


@pytest.fixture
def marking_mirrors(redis, run, cleanup):
    """Three processes' mirrors, which have all read the note `a` as `first`."""
    mirrors = []
    for writer in "xyz":
        store = RedisStore(redis.url)
        cleanup.callback(lambda store=store: run(store.aclose()))
        run(store.connect())
        mirrors.append(Mirror(store))
        mirrors[-1].keep_marks(store, writer)
        mirrors[-1].open("notes", Note)
    mirrors[0].open("notes", Note).put("a", Note("first"))
    for mirror in mirrors:
        run(mirror.sync())
    return mirrors


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_lost_changes_return_in_their_latest_version_whoever_syncs_first(marking_mirrors, redis, run, order):
    latest, behind, unaware = (mirror.open("notes", Note) for mirror in marking_mirrors)
    snapshot = {key: redis.call("DUMP", key) for key in redis.call("KEYS", "*")}
    latest.put("a", Note("second"))
    latest.put("b", Note("lost"))
    for mirror in marking_mirrors[:2]:
        run(mirror.sync())
    latest.put("a", Note("third"))
    run(marking_mirrors[0].sync())
    for key, dump in snapshot.items():
        redis.call("RESTORE", key, 0, dump, "REPLACE")

    unaware.put("c", Note("new"))  # This makes up for a lost revision.
    for position in order * 2:
        run(marking_mirrors[position].sync())
    expected = {"a": Note("third"), "b": Note("lost"), "c": Note("new")}
    assert dict(latest) == dict(behind) == dict(unaware) == expected


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis+sentinel://127.0.0.1:26379", "/PRIMARY_NAME"),
        ("redis+sentinel://:hidden/x@127.0.0.1/main", "percent-encoded"),
        ("redis+cluster://127.0.0.1,127.0.0.2:port", "redis+cluster://"),
        ("redis+cluster://127.0.0.1?db=1", "no `db`"),
        ("redis://:hidden@127.0.0.1,127.0.0.2", "several hosts need"),
        ("redis://127.0.0.1?sentinel_password=hidden", "need the scheme redis+sentinel"),
        ("redis://127.0.0.1?replicas=all", "`replicas`"),
        ("sentinel://127.0.0.1/main", "redis[s]+sentinel"),
        ("redis+cluster://127.0.0.1?timeout_s=1", "timeout_s"),
    ],
)
def test_a_wrong_url_is_refused_with_its_cause(write, url, cause):
    with pytest.raises((ConfigError, StoreFormatError), match=re.escape(cause)) as refusal:
        open_store(load_settings(write("http://127.0.0.1:1", settings={"state": url}).path))
    assert "hidden" not in str(refusal.value)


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
    default_user = ["--user", "default", "off"]
    gateway_user = ["--user", "gateway", "on", ">p@ss-word", "~cachewall:*", "+@all", "-@dangerous"]
    with RedisServer(tmp_path, *tls, *default_user, *gateway_user, port_option="--tls-port") as server:
        deployment = write(upstream.url, settings={"state": {"file": "redis.url"}})
        url = f"rediss://gateway:p%40ss-word@127.0.0.1:{server.port}/2"
        (deployment.folder / "redis.url").write_text(url)
        refused = deployment.command("usage", status=2)
        assert "certificate" in refused
        assert "ss-word" not in refused

        (deployment.folder / "redis.url").write_text(f"{url}?ssl_ca_certs={tmp_path / 'ca.pem'}")
        with deployment.running() as gateway:
            assert gateway.chat().status_code == 200
        assert deployment.counts(1).output_tokens == 2


@pytest.mark.parametrize("query", ["", "?socket_timeout=5"])
def test_a_task_that_is_cancelled_during_a_call_to_redis_ends(redis, query):
    async def keep_reading(store):
        for _ in range(50):
            await store.revisions()

    async def count_lost_cancellations():
        lost = 0
        async with aclosing(RedisStore(redis.url + query)) as store:
            await store.connect()
            for turns in range(1, 40):
                task = asyncio.create_task(keep_reading(store))
                for _ in range(turns):
                    await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task])
                lost += not task.cancelled()
        return lost

    assert asyncio.run(count_lost_cancellations()) == 0
