"""`cachewall serve` as processes that share Redis, are signalled and are killed."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.support.deployment import ADMIN
from tests.support.servers import eventually, status_of
from tests.support.standin import answer, chunk, events_of

pytestmark = pytest.mark.slow


@pytest.fixture
def pair(write, upstream, redis, cleanup):
    def start(**limits):
        deployment = write(upstream.url, tenants={"a": {"limits": limits}, "b": {}}, settings={"state": redis.url})
        return [cleanup.enter_context(deployment.serving()) for _ in range(2)]

    return start


def send(gateways, count, tenant="a"):
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(lambda i: gateways[i % len(gateways)].chat(tenant).status_code, range(count)))


def test_two_processes_enforce_one_limit_and_one_holds_the_lease(pair, upstream, redis):
    gateways = pair(requests_per_minute=4)
    assert sorted(send(gateways, 32)) == [200] * 4 + [429] * 28
    assert len(upstream.seen) == 4
    holder = redis.call("GET", "cachewall:lease")
    gateways[0].process.terminate()
    eventually(lambda: redis.call("GET", "cachewall:lease") not in (None, holder))


@pytest.mark.parametrize("loses", ["everything", "recent writes"])
def test_a_redis_restart_is_ridden_out_and_the_ledger_equals_the_upstreams_count(pair, upstream, redis, loses):
    gateways = pair(requests_per_minute=2)
    deployment = gateways[0].deployment
    assert set(send(gateways, 20, "b")) == {200}
    deployment.counts(20, "b")
    if loses == "recent writes":
        redis.call("SAVE")
    with ThreadPoolExecutor(1) as thread:
        during = thread.submit(send, gateways, 200, "b")
        eventually(lambda: len(upstream.seen) > 80)
        redis.kill()
        assert set(during.result()) == {200}
    assert sorted(send(gateways[:1], 6)) == [200] * 2 + [429] * 4
    assert gateways[0].chat("nobody").status_code == 401
    assert status_of(gateways[0].url + "/readyz") == 200
    assert len({seen.body["cache_salt"] for seen in upstream.seen}) == 2
    redis.start()
    assert set(send(gateways, 20, "b")) == {200}
    deployment.counts(240, "b")
    for gateway in gateways:
        gateway.process.terminate()
        assert gateway.process.wait(30) == 0
    rows = deployment.usage().values()
    assert sum(row.requests for row in rows) == len(upstream.seen) == 242
    assert sum(row.cache_read_tokens for row in rows) == 64 * 242


def test_a_frozen_redis_stops_no_request_and_counts_none_twice(pair, redis):
    gateways = pair()
    send(gateways, 10)
    redis.process.send_signal(signal.SIGSTOP)
    assert set(send(gateways, 30)) == {200}
    redis.process.send_signal(signal.SIGCONT)
    assert gateways[0].deployment.counts(40).quota_tokens == 40 * 102
    assert [int(spent) for key in redis.call("KEYS", "cachewall:spent:*") for spent in redis.call("HVALS", key)] == [
        4080
    ] * 2


def test_usage_outlives_a_process_that_stops_during_an_outage_and_the_next_waits_for_redis(write, upstream, redis):
    deployment = write(upstream.url, settings={"state": redis.url})
    with deployment.serving() as gateway:
        redis.kill()
        send([gateway], 5)
        eventually(lambda: [path for path in deployment.folder.glob("state/spool/*.json") if "510" in path.read_text()])
        gateway.process.kill()
    with deployment.serving(ready=False) as gateway:
        assert status_of(gateway.url + "/readyz") == gateway.chat().status_code == 503
        redis.start()
        eventually(lambda: status_of(gateway.url + "/readyz") == 200)
        assert deployment.counts(5).requests == len(upstream.seen) == 5


def test_the_slots_of_a_killed_process_expire_and_those_of_a_live_one_do_not(pair, upstream):
    doomed, survivor = pair(concurrency=2)
    upstream.hangs(chunk("a"))
    with survivor.stream(), doomed.stream():
        assert survivor.chat().status_code == 429
        doomed.process.kill()
        upstream.handler = answer
        eventually(lambda: survivor.chat().status_code == 200, timeout=60)
        upstream.hangs(chunk("a"))
        with survivor.stream():
            assert survivor.chat().status_code == 429


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_lets_100_open_streams_finish(write, upstream, redis, workers):
    deployment = write(upstream.url, settings={"state": redis.url if workers > 1 else "state"})
    gate = upstream.waits(chunk("a"))
    with deployment.serving("--workers", workers) as gateway, ExitStack() as stack:
        streams = [stack.enter_context(gateway.stream()) for _ in range(100)]
        gateway.process.terminate()
        eventually(lambda: status_of(gateway.url + "/readyz") is None)
        gate.set()
        assert [events_of(stream.read().decode())[-1] for stream in streams] == ["[DONE]"] * 100
        assert gateway.process.wait(30) == 0
    assert deployment.counts(100).output_tokens == 200


def test_a_stream_that_outlasts_the_drain_is_recorded_as_partial(write, upstream):
    deployment = write(upstream.url, settings={"drain_seconds": 1})
    upstream.hangs(chunk("a"))
    with deployment.serving() as gateway, gateway.stream() as stream:
        gateway.process.terminate()
        assert "shutting down" in events_of(stream.read().decode())[-1]["error"]["message"]
        assert gateway.process.wait(30) == 0
    assert deployment.counts(1).partial_requests == 1


def test_the_embedded_ledger_is_whole_after_a_kill_under_load(write, upstream):
    deployment = write(upstream.url)
    with deployment.serving() as gateway, ThreadPoolExecutor(1) as thread:
        thread.submit(send, [gateway], 2000)
        before = deployment.counts(100).requests
        gateway.process.kill()
    after = deployment.counts(before)
    assert after.output_tokens == 2 * after.requests
    assert len(deployment.command("usage", "--requests", "--json")["requests"]) == after.requests
    with deployment.running() as gateway:
        gateway.chat()
    assert deployment.counts(0).requests == after.requests + 1


def test_workers_need_redis(write, upstream):
    assert "needs Redis" in write(upstream.url).command("serve", "--workers", "2", status=2)


def test_workers_are_reloaded_scraped_restarted_and_stopped_together(write, upstream, redis):
    deployment = write(upstream.url, settings={"state": redis.url, "admin": ADMIN})
    with deployment.serving("--workers", "2") as gateway:
        supervisor = psutil.Process(gateway.process.pid)
        eventually(lambda: gateway.log.read_text().count('"listening"') == 2)
        send([gateway], 40)
        page = gateway.admin("/metrics").text
        assert sum(map(float, re.findall(r"^cachewall_requests_total\{.*\} (\S+)", page, re.MULTILINE))) == 40
        assert set(re.findall(r'^cachewall_tenants\{.*worker="(\d)"', page, re.MULTILINE)) == {"0", "1"}
        assert page.count("# TYPE cachewall_tenants ") == 1
        supervisor.send_signal(signal.SIGHUP)
        eventually(lambda: gateway.log.read_text().count('"reloaded"') == 2)
        deployment.write_policy("b", timing="sometimes")
        for child in supervisor.children():
            child.kill()
        eventually(lambda: gateway.log.read_text().count('"listening"') == 4)
        assert eventually(lambda: status_of(gateway.url + "/readyz"))
        assert set(send([gateway], 4, "b")) == {200}
        supervisor.kill()
        eventually(lambda: status_of(gateway.url + "/healthz") is None)
