"""The gateway's own jobs wait for no other work, and one that stalls is named in the log and in `/readyz`."""

import asyncio
import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest

from cachewall.state import ledger, redis_client
from cachewall.state.redis_client import RedisClient
from cachewall.telemetry import log_writer
from cachewall.telemetry.log_writer import LogWriter
from cachewall.telemetry.watchdog import Job, Watchdog
from tests.support.deployment import ADMIN
from tests.support.servers import eventually

OVERDUE = "a background job is overdue"
RECOVERED = "a background job has recovered"


def reports(caplog, job):
    """What the watchdog has logged of a job."""
    return [record.message for record in caplog.records if getattr(record, "fields", {}).get("job") == job]


def readiness(gateway):
    reply = gateway.http.get("/readyz")
    return reply.status_code, reply.json()


def is_revoked(gateway, tenant):
    return gateway.http.get("/v1/models", headers=gateway.auth(tenant)).status_code == 401


@pytest.fixture
def gate():
    """An event that stuck threads wait for. It is set when the test ends, at the latest."""
    event = threading.Event()
    yield event
    event.set()


def test_a_stall_and_its_end_are_each_logged_once(caplog):
    watchdog = Watchdog()
    job = watchdog.watch(Job("reload", limit_s=5))
    start = job.progressed_at
    watchdog.check(start + 4)
    assert watchdog.overdue == []
    for seconds in (6, 7):
        watchdog.check(start + seconds)
        assert watchdog.overdue == [job]
    job.progressed_at = start + 8
    for seconds in (8, 9):
        watchdog.check(start + seconds)
    assert watchdog.overdue == []
    assert reports(caplog, "reload") == [OVERDUE, RECOVERED]
    assert [record.fields["seconds"] for record in caplog.records] == [6, 8]


def test_upkeep_goes_on_while_every_other_thread_is_stuck(deploy, upstream, monkeypatch, cleanup, gate):
    gateway = deploy(upstream.url, settings={"admin": ADMIN})
    deployment = gateway.deployment
    assert gateway.chat().status_code == 200
    spool_is_stuck = threading.Event()
    monkeypatch.setattr(ledger, "list_spools", lambda _: (spool_is_stuck.set(), gate.wait(), [])[-1])
    monkeypatch.setattr("cachewall.admin.app.render", lambda *_: (gate.wait(), "")[-1])
    cleanup.enter_context(ThreadPoolExecutor(1)).submit(gateway.admin, "/")

    async def fill_the_default_pool():
        loop = asyncio.get_running_loop()
        adoption = loop.create_task(gateway.gateway.state.ledger.adopt_spools())
        return adoption, [loop.run_in_executor(None, gate.wait) for _ in range(64)]

    _stuck = gateway.run(fill_the_default_pool())
    assert spool_is_stuck.wait(30)

    assert gateway.chat().status_code == 200
    assert deployment.counts(2).requests == 2
    (deployment.folder / "policies/b.yaml").unlink()
    eventually(lambda: is_revoked(gateway, "b"))
    [replica] = gateway.gateway.replica_pool
    deployment.command("quarantine", replica.name)
    eventually(lambda: gateway.chat().status_code == 503)
    assert "cachewall_tenants" in gateway.admin("/metrics").text


def test_a_reload_that_is_stuck_on_a_file_makes_the_gateway_unready(deploy, upstream, monkeypatch, caplog):
    monkeypatch.setattr("cachewall.service.reload._OVERDUE_S", 1)
    gateway = deploy(upstream.url)
    pipe = gateway.deployment.folder / "policies/c.yaml"
    os.mkfifo(pipe)
    eventually(lambda: readiness(gateway) == (503, {"status": "stalled", "overdue": ["reload"]}))
    assert gateway.chat().status_code == 200
    with pipe.open("w"):  # This ends the read.
        pipe.unlink()
    eventually(lambda: readiness(gateway) == (200, {"status": "ready"}))
    assert reports(caplog, "reload")[:2] == [OVERDUE, RECOVERED]


def test_a_stuck_sync_makes_the_gateway_unready(deploy, upstream, monkeypatch, caplog, gate):
    monkeypatch.setattr("cachewall.state.state._SYNC_OVERDUE_S", 1)
    gateway = deploy(upstream.url)
    gateway.gateway.state.store._thread.submit(gate.wait)
    eventually(lambda: readiness(gateway) == (503, {"status": "stalled", "overdue": ["state sync"]}))
    gate.set()
    eventually(lambda: readiness(gateway) == (200, {"status": "ready"}))
    assert reports(caplog, "state sync")[:2] == [OVERDUE, RECOVERED]


def test_a_frozen_redis_is_not_a_stall(deploy, upstream, redis, monkeypatch):
    monkeypatch.setattr(redis_client, "_DEFAULT_TIMEOUT_S", 0.2)
    gateway = deploy(upstream.url, settings={"state": redis.url})
    state = gateway.gateway.state
    eventually(lambda: state.ready)
    redis.process.send_signal(signal.SIGSTOP)
    eventually(lambda: state.failure)
    sync = state.jobs[0]
    failed_at = time.monotonic()
    eventually(lambda: sync.progressed_at > failed_at)
    assert (sync.name, readiness(gateway)) == ("state sync", (200, {"status": "ready"}))
    redis.process.send_signal(signal.SIGCONT)


def test_a_stalled_event_loop_is_logged_while_it_lasts(deploy, upstream, monkeypatch, caplog):
    monkeypatch.setattr("cachewall.service.background._LOOP_OVERDUE_S", 0.5)
    gateway = deploy(upstream.url)

    async def block_the_loop():
        eventually(lambda: reports(caplog, "event loop")[-1:] == [OVERDUE])

    gateway.run(block_the_loop())
    eventually(lambda: reports(caplog, "event loop")[-1] == RECOVERED)


def test_a_job_that_no_wall_depends_on_is_named_but_leaves_the_gateway_ready(gateway):
    gateway.gateway.watchdog.watch(Job("a webhook", limit_s=0))
    eventually(lambda: readiness(gateway) == (200, {"status": "ready", "overdue": ["a webhook"]}))


def test_a_log_that_nobody_reads_blocks_nothing_and_its_loss_is_counted(monkeypatch):
    monkeypatch.setattr(log_writer, "_MAX_WAITING_BYTES", 100_000)
    read_end, write_end = os.pipe()
    writer = LogWriter(write_end, describe_loss=lambda count: b'{"lost": %d}\n' % count)
    for number in range(5000):
        writer.write(json.dumps({"number": number, "text": "x" * 100}).encode() + b"\n", important=False)
    writer.write(b'{"warning": 1}\n', important=True)
    assert not writer.is_idle

    with os.fdopen(read_end, "rb") as pipe, ThreadPoolExecutor(1) as thread:
        data = thread.submit(pipe.read)
        writer.flush(timeout_s=30)
        os.close(write_end)
        lines = [json.loads(line) for line in data.result().splitlines()]
    numbers = [line["number"] for line in lines if "number" in line]
    lost = sum(line.get("lost", 0) for line in lines)
    assert numbers == sorted(numbers)
    assert 0 < lost == 5000 - len(numbers)
    assert {"warning": 1} in lines


def test_the_sync_has_connections_to_redis_that_requests_cannot_take(redis):
    async def main():
        async with aclosing(RedisClient(redis.url)) as client:
            client.failure = None
            waiting = asyncio.gather(*(client.call("BLPOP", "list", 0, timeout_seconds=60) for _ in range(40)))
            await asyncio.sleep(0)
            assert await client.call("RPUSH", "list", *range(40)) == 40
            assert len(await waiting) == 40

    asyncio.run(main())
