"""Tenants take turns at a shared upstream: past its `concurrency`, and after its 429."""

import asyncio
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from cachewall.upstreams import queues, throttle
from cachewall.upstreams.queues import WorkerShare
from cachewall.upstreams.throttle import Throttle
from tests.support.deployment import ADMIN
from tests.support.servers import eventually
from tests.support.standin import StandIn, answer


@pytest.fixture
def background(cleanup):
    """Calls a function on a thread, and returns its future."""
    executor = ThreadPoolExecutor(32)
    yield executor.submit
    executor.shutdown(wait=False)


def say(gateway, tenant, text, **body):
    return gateway.chat(tenant, messages=[{"role": "user", "content": f"say {text}"}], **body)


def said(upstream):
    return [re.search(r"say (\w+)", request.raw.decode())[1] for request in upstream.seen]


def wait_for_queue(gateway, requests):
    eventually(lambda: gateway.gateway.upstream_client.queues.waiting()["pool"] == requests)


def occupy(gateway, upstream, background):
    """Have the tenant `a` take a slot. Returns its reply's future, and the event that lets the upstream answer."""
    gate = upstream.waits()
    first = background(say, gateway, "a", "first")
    eventually(lambda: upstream.seen)
    return first, gate


@pytest.mark.held_and_unheld
def test_past_the_limit_requests_wait_and_tenants_take_turns(deploy, upstream, background, log_line):
    gateway = deploy(upstream.url, upstream={"concurrency": 1}, settings={"admin": ADMIN})
    first, gate = occupy(gateway, upstream, background)
    replies = []
    for number, tenant in enumerate("aaab"):
        replies.append(background(say, gateway, tenant, f"{tenant}{number}"))
        wait_for_queue(gateway, number + 1)
    assert said(upstream) == ["first"]
    assert 'cachewall_queue_requests{upstream="pool"} 4' in gateway.admin("/metrics").text

    gate.set()
    assert {reply.result().status_code for reply in replies} == {200}
    assert said(upstream) == ["first", "a0", "b3", "a1", "a2"]
    assert log_line(replies[0].result())["queued_seconds"] > 0
    assert log_line(first.result())
    assert 'cachewall_queue_wait_seconds_count{model="chat"}' in gateway.admin("/metrics").text


@pytest.mark.without("probes")
def test_one_tenant_may_use_every_free_slot(deploy, upstream, background, log_line):
    gateway = deploy(upstream.url, upstream={"concurrency": 4})
    gate = upstream.waits()
    replies = [background(say, gateway, "a", "x") for _ in range(4)]
    eventually(lambda: len(upstream.seen) == 4)
    gate.set()
    assert not any("queued_seconds" in log_line(reply.result()) for reply in replies)


def test_a_tenant_with_a_full_queue_gets_a_429_and_another_may_still_wait(deploy, upstream, background, monkeypatch):
    monkeypatch.setattr(queues, "MAX_WAITING_PER_TENANT", 2)
    monkeypatch.setattr(queues, "MAX_WAITING", 2)
    gateway = deploy(upstream.url, upstream={"concurrency": 1})
    _, gate = occupy(gateway, upstream, background)
    replies = [background(say, gateway, tenant, "x") for tenant in "aa"]
    wait_for_queue(gateway, 2)
    refused = [say(gateway, "a", "x")]
    replies.append(background(say, gateway, "b", "x"))
    wait_for_queue(gateway, 3)
    refused.append(say(gateway, "b", "x"))
    gate.set()
    assert [(reply.status_code, reply.headers["retry-after"]) for reply in refused] == [(429, "1")] * 2
    assert {reply.result().status_code for reply in replies} == {200}


def test_a_request_that_waits_too_long_gets_a_503_or_its_fallback(deploy, upstream, background, cleanup):
    spare = cleanup.enter_context(StandIn())
    busy = {"kind": "vllm", "urls": upstream.url, "concurrency": 1, "timeouts": {"queue_seconds": 0.3}}
    settings = {
        "upstreams": {"pool": busy, "spare": {"kind": "vllm", "urls": spare.url}},
        "models": {
            "chat": {"upstream": "pool"},
            "either": {"upstream": "pool", "fallbacks": ["other"]},
            "other": {"upstream": "spare"},
        },
    }
    gateway = deploy(upstream.url, settings=settings)
    _, gate = occupy(gateway, upstream, background)
    reply = say(gateway, "b", "x")
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    assert "waited too long" in reply.text
    assert say(gateway, "b", "x", model="either").json()["model"] == "other"
    assert said(upstream) == ["first"]
    gate.set()


def test_a_client_that_leaves_gives_up_its_place_and_its_slot(deploy, upstream, background):
    gateway = deploy(upstream.url, upstream={"concurrency": 1})
    upstream.hangs()
    with gateway.abandoned("a"):
        eventually(lambda: upstream.seen)
        with gateway.abandoned("b"):
            wait_for_queue(gateway, 1)
        wait_for_queue(gateway, 0)
        upstream.handler = answer
    assert gateway.chat("b").status_code == 200
    assert len(upstream.seen) == 2


def test_a_reload_changes_the_limit_for_those_who_wait(deploy, upstream, background):
    gateway = deploy(upstream.url, upstream={"concurrency": 1})
    _, gate = occupy(gateway, upstream, background)
    second = background(say, gateway, "b", "second")
    wait_for_queue(gateway, 1)
    gateway.deployment.settings["upstreams"]["pool"]["concurrency"] = 2
    gateway.deployment.write_settings()
    eventually(lambda: said(upstream) == ["first", "second"])
    gate.set()
    assert second.result().status_code == 200


def test_a_tenant_on_its_own_account_does_not_wait(deploy, upstream, background):
    own = {"credentials": {"pool": {"api_key": {"file": "../admin.token"}}}}
    gateway = deploy(upstream.url, upstream={"concurrency": 1}, tenants={"a": {}, "b": own})
    _, gate = occupy(gateway, upstream, background)
    upstream.handler = answer
    assert say(gateway, "b", "own").status_code == 200
    gate.set()


@pytest.mark.parametrize(
    ("concurrency", "slots"), [(8, [3, 3, 2]), (3, [1, 1, 1]), (2, [1, 1, 1]), (None, [None, None, None])]
)
def test_the_limit_is_shared_out_among_the_workers(concurrency, slots):
    assert [WorkerShare(worker, 3).of(concurrency) for worker in range(3)] == slots


def test_probes_keep_to_the_limit_and_get_their_turn_beside_a_flood(deploy, engine, background):
    open_now, most_open, done = set(), [], threading.Event()
    generate = engine.handler

    async def counting(request, body):
        open_now.add(id(request))
        most_open.append(len(open_now))
        try:
            await asyncio.sleep(0.002)
        finally:
            open_now.remove(id(request))
        return await generate(request, body)

    def flood():
        while not done.is_set():
            assert gateway.chat().status_code == 200

    engine.handler = counting
    gateway = deploy(engine.url, upstream={"concurrency": 1})
    floods = [background(flood) for _ in range(4)]
    try:
        eventually(lambda: any(proof.verdict == "proven" for proof in gateway.gateway.probe_results.proofs.values()))
    finally:
        done.set()
    assert [one.result() for one in floods] == [None] * 4
    assert engine.seen
    assert max(most_open) == 1


def test_a_replica_that_is_quarantined_meanwhile_does_not_get_a_waiting_request(deploy, upstream, background):
    gateway = deploy(upstream.url, upstream={"concurrency": 1})
    _, gate = occupy(gateway, upstream, background)
    second = background(say, gateway, "b", "second")
    wait_for_queue(gateway, 1)
    gateway.deployment.command("quarantine", upstream.url)
    eventually(lambda: gateway.gateway.probe_results.quarantines)
    gate.set()
    assert second.result().status_code == 503
    assert said(upstream) == ["first"]


def with_deadline(seconds):
    return {"models": {"chat": {"upstream": "pool", "deadlines": {"tokens": 10**6, "seconds": seconds}}}}


@pytest.mark.without("probes")
def test_the_wait_does_not_count_against_a_deadline(deploy, upstream, background, log_line):
    gateway = deploy(upstream.url, upstream={"concurrency": 1}, settings=with_deadline(0.5))
    _, gate = occupy(gateway, upstream, background)
    second = background(say, gateway, "b", "second")
    wait_for_queue(gateway, 1)
    time.sleep(0.6)
    upstream.handler = answer
    gate.set()
    line = log_line(second.result())
    assert line["queued_seconds"] > line["deadline_seconds"]
    assert line["overran"] is False
    assert line["seconds"] >= line["queued_seconds"] + line["deadline_seconds"]


@pytest.mark.without("probes")
@pytest.mark.parametrize("timing", [{}, {"timing": "off"}], ids=["held", "control"])
def test_a_slot_does_not_come_free_when_a_held_hit_is_answered(deploy, upstream, background, timing):
    gateway = deploy(
        upstream.url, upstream={"concurrency": 1}, settings=with_deadline(3600), tenants={"a": timing, "b": {}}
    )
    gate = upstream.waits()
    with gateway.abandoned("a"):
        eventually(lambda: upstream.seen)
        with gateway.abandoned("b"):
            wait_for_queue(gateway, 1)
            gate.set()
            if timing:
                eventually(lambda: len(upstream.seen) == 2)
            else:
                eventually(lambda: not any(replica.open_requests for replica in gateway.gateway.replica_pool))
                time.sleep(0.1)
                assert len(upstream.seen) == 1


def too_many():
    return web.json_response({"error": {"message": "slow down"}}, status=429)


class RateLimit:
    """Answers 20 requests a second, after a burst of ten."""

    def __init__(self):
        self._tokens = 10
        self._filled_at = time.monotonic()

    async def __call__(self, request, body):
        now = time.monotonic()
        self._tokens = min(10, self._tokens + 20 * (now - self._filled_at))
        self._filled_at = now
        if self._tokens < 1:
            return too_many()
        self._tokens -= 1
        return await answer(request, body)


class ConcurrencyLimit:
    """Works on two requests at a time."""

    def __init__(self):
        self._open = 0

    async def __call__(self, request, body):
        if self._open >= 2:
            return too_many()
        self._open += 1
        try:
            await asyncio.sleep(0.1)
        finally:
            self._open -= 1
        return await answer(request, body)


@pytest.mark.held_and_unheld
@pytest.mark.without("probes")
@pytest.mark.parametrize("limit", [RateLimit, ConcurrencyLimit])
@pytest.mark.parametrize("slowing", [True, False], ids=["slowed", "control"])
def test_a_quiet_tenant_loses_no_request_beside_a_flood(deploy, upstream, background, monkeypatch, limit, slowing):
    monkeypatch.setattr(throttle, "_DEFAULT_PAUSE_S", 0.15)
    if not slowing:
        monkeypatch.setattr(Throttle, "note_refusal", lambda *_, **__: None)
    gateway = deploy(upstream.url)
    upstream.handler = limit()
    flood_statuses, done = [], threading.Event()

    def flood():
        while not done.is_set():
            flood_statuses.append(gateway.chat("a").status_code)

    floods = [background(flood) for _ in range(12)]
    try:
        eventually(lambda: 429 in flood_statuses and len(upstream.seen) >= 12)
        if slowing:
            assert [gateway.chat("b").status_code for _ in range(6)] == [200] * 6
            served = flood_statuses.count(200)
            eventually(lambda: flood_statuses.count(200) > served)
        else:
            eventually(lambda: gateway.chat("b").status_code == 429)
    finally:
        done.set()
        upstream.handler = answer
        monkeypatch.setattr(throttle, "_RECOVERY_S", 0)
    assert [one.result() for one in floods] == [None] * 12


@pytest.mark.without("hold", "probes")
def test_a_heavy_tenant_is_refused_at_once_for_a_long_pause_and_only_on_that_model(deploy, upstream):
    models = {"chat": {"upstream": "pool"}, "other": {"upstream": "pool"}}
    gateway = deploy(upstream.url, settings={"models": models})
    assert gateway.chat("a", max_tokens=20_000).status_code == 200
    upstream.replies({}, status=429, headers={"retry-after": "50"})
    assert gateway.chat("b").status_code == 429
    upstream.handler = answer

    reply = gateway.chat("a")
    assert (reply.status_code, len(upstream.seen)) == (429, 2)
    assert "your requests are slowed" in reply.text
    assert 40 < int(reply.headers["retry-after"]) <= 51
    assert gateway.chat("a", model="other").status_code == gateway.chat("b").status_code == 200


@pytest.mark.without("hold", "probes")
def test_a_tenant_that_is_slowed_on_one_replica_goes_to_another(deploy, upstream, cleanup):
    other = cleanup.enter_context(StandIn())
    gateway = deploy([upstream.url, other.url])
    gateway.chat(max_tokens=20_000)
    limited = upstream if upstream.seen else other
    limited.replies({}, status=429, headers={"retry-after": "50"})
    assert [gateway.chat().status_code for _ in range(4)] == [200] * 4
    assert len(limited.seen) == 2


@pytest.mark.without("probes")
def test_a_light_tenants_retry_has_a_deadline_of_its_own(deploy, upstream, monkeypatch, log_line):
    monkeypatch.setattr(throttle, "_DEFAULT_PAUSE_S", 0.7)
    gateway = deploy(upstream.url, settings=with_deadline(0.3))
    gateway.chat("a", max_tokens=20_000)

    async def refuse_once(request, body):
        upstream.handler = answer
        return too_many()

    upstream.handler = refuse_once
    line = log_line(gateway.chat("b"))
    assert (line["status"], line["overran"], len(line["failed_attempts"])) == (200, False, 1)


@pytest.mark.without("hold", "probes")
@pytest.mark.parametrize(("retries", "attempts"), [(0, {1}), (2, {2, 3, 4})])
def test_a_light_tenants_retries_end(deploy, upstream, monkeypatch, retries, attempts):
    monkeypatch.setattr(throttle, "_DEFAULT_PAUSE_S", 0.2)
    gateway = deploy(upstream.url, upstream={"retries": retries, "timeouts": {"queue_seconds": 0.7}})
    gateway.chat("a", max_tokens=100_000)
    upstream.replies({}, status=429)
    assert gateway.chat("b").status_code == 429
    assert len(upstream.seen) - 1 in attempts
