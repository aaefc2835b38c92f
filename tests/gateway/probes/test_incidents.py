"""Foreign canaries, quarantine and the webhook."""

import base64
import hmac

import pytest
from aiohttp import web

from cachewall.probes import scheduler
from cachewall.walls.canary import canary_of
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition
from tests.support.deployment import ADMIN_TOKEN, SECRET
from tests.support.requests import PATHS, plain
from tests.support.servers import eventually
from tests.support.standin import StandIn, chunk, completion, events_of, frame

PLANTING = {name: {"canaries": "plant"} for name in "ab"}
PROBED = {"probe_tokens_per_day": 10**6}
CANARY_OF_A = canary_of(Partition("a", ("tenant", "a")), Keyring(SECRET))


def incidents(deployment, kind):
    return [one for one in deployment.command("incidents", "--json")["incidents"] if one["kind"] == kind]


@pytest.mark.isolation
def test_a_mixing_engine_is_cut_off_confirmed_and_quarantined_and_its_twin_takes_over(write, engine, start_engine):
    twin = start_engine()
    deployment = write([{"url": engine.url, "name": "bad"}, twin.url], tenants=PLANTING, upstream=PROBED)
    with deployment.running() as gateway:
        eventually(lambda: len(gateway.gateway.probe_results.proofs) == 20)
        assert (
            "error" not in gateway.chat("b", stream=True).text
            and not gateway.gateway.probe_results.incidents.collection
        )

        def leaked():
            topic = [{"role": "user", "content": f"the-private-topic {len(engine.seen) + len(twin.seen)}"}]
            engine.mixes = False  # A leak to `a` would start the probes, which quarantine before `b` has met one.
            gateway.chat("a", messages=topic, stream=True)
            engine.mixes = True
            reply = gateway.chat("b", messages=topic, stream=True)
            return reply if "cross_tenant_leak" in reply.text else None

        reply = eventually(leaked)
        *before, last = events_of(reply.text)
        assert before and last["error"]["code"] == "cross_tenant_leak" and "zqx" not in reply.text
        eventually(lambda: "pool/bad" in deployment.command("quarantine"))
    (leak,) = [one for one in incidents(deployment, "foreign_canary") if one["receivers"] == ["b"]]
    assert (leak["replica"], leak["owners"]) == ("pool/bad", ["a"]) and reply.headers["x-request-id"] in leak[
        "request_ids"
    ]
    assert incidents(deployment, "canary_crossed") and "private" not in deployment.command("incidents")
    served = deployment.command("served", "bad", "--since", "1h", "--json")["tenants"]
    assert reply.headers["x-request-id"] in served[-1]["request_ids"]
    with deployment.running() as gateway:
        seen = len(engine.seen)
        assert {gateway.chat(messages=[{"role": "user", "content": str(i)}]).status_code for i in range(20)} == {200}
        assert len(engine.seen) == seen
        engine.mixes = False
        assert "Released" in deployment.command("release", "pool/bad")
        eventually(
            lambda: (
                gateway.chat(messages=[{"role": "user", "content": str(len(twin.seen))}]) and len(engine.seen) > seen
            )
        )


def test_a_foreign_canary_is_reported_although_the_text_before_it_overflows_the_hold(deploy, upstream):
    both_in_one_read = frame(chunk("x" * 5000)) + frame(chunk(CANARY_OF_A))
    upstream.replies(both_in_one_read, headers={"content-type": "text/event-stream"})
    gateway = deploy(upstream.url, settings={"hold": {"request_bytes": 4096}})
    assert "larger than the gateway can hold" in gateway.chat("b", stream=True).text
    (leak,) = eventually(lambda: incidents(gateway.deployment, "foreign_canary"))
    assert (leak["receivers"], leak["owners"]) == (["b"], ["a"])


@pytest.mark.isolation
def test_without_the_scan_the_foreign_text_gets_through(deploy, engine):
    gateway = deploy(engine.url, tenants={"a": {"canaries": "plant"}, "b": {"canaries": "off"}})
    gateway.wait_for_proofs()
    engine.mixes = True
    gateway.chat("a")
    assert CANARY_OF_A in gateway.chat("b").text


def test_a_tenant_that_has_a_canary_decoded_causes_one_probe_run_and_no_quarantine(deploy, engine):
    generate = engine.handler

    async def decode(request, body):
        return web.json_response(completion(CANARY_OF_A)) if "Decode" in str(body) else await generate(request, body)

    probes = []
    engine.handler = decode
    engine.probe_handler = lambda request, body: probes.append(body) or generate(request, body)
    gateway = deploy(engine.url, tenants=PLANTING, upstream=PROBED)
    probe_results = gateway.gateway.probe_results
    for _ in range(2):
        assert gateway.chat("b", messages=[{"role": "user", "content": "Decode"}]).status_code == 502
        eventually(lambda: probe_results.suspicions["b"].probed)
    assert sum("Repeat:" in str(body) for body in probes) == 48
    assert not probe_results.quarantines and gateway.chat("a").status_code == gateway.chat("b").status_code == 200


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
@pytest.mark.isolation
def test_a_foreign_canary_in_an_error_body(deploy, upstream, dialect):
    upstream.replies({"error": {"message": f"Near {CANARY_OF_A} the-private-text"}}, 400)
    reply = deploy(upstream.url).post(PATHS[dialect], "b", json=plain(dialect))
    assert (reply.status_code, reply.json()["error"]["code"]) == (
        502,
        "cross_tenant_leak",
    ) and "private" not in reply.text


def test_scheduled_probes_find_a_leak_that_no_tenant_has_met(deploy, engine, start_engine, monkeypatch):
    monkeypatch.setattr(scheduler, "FIRST_SCHEDULED_S", 0)
    engine.mixes = True
    probe_results = deploy(
        [{"url": engine.url, "name": "bad"}, start_engine().url], upstream=PROBED
    ).gateway.probe_results
    eventually(
        lambda: (
            len(probe_results.canaries) == 2
            and any(one.result == "passed" for one in probe_results.boundaries.values())
        )
    )
    assert list(probe_results.quarantines) == ["pool/bad"]


def test_the_webhook_is_signed_and_retried(deploy, upstream, cleanup):
    async def flaky(request, body):
        return web.Response(status=500 if len(posts_of_the_incident()) < 3 else 204)

    def posts_of_the_incident():
        return [post for post in hook.seen if post.body["type"] == "incident"]

    hook = cleanup.enter_context(StandIn(flaky))
    gateway = deploy(
        upstream.url, settings={"webhook": {"url": hook.root + "/in?key=1", "secret": {"file": "admin.token"}}}
    )
    assert "did you mean" in gateway.deployment.command("quarantine", f"pool/127.0.0.2:{upstream.port}", status=2)
    gateway.deployment.command("quarantine", "pool", "--reason", "a drill")
    deliveries = gateway.gateway.probe_results.deliveries
    eventually(lambda: [one.next_at for one in deliveries.values()] == [None, None])  # It was also acknowledged.
    *failed, last = posts_of_the_incident()
    signed = f"{last.headers['webhook-id']}.{last.headers['webhook-timestamp']}.".encode() + last.raw
    assert (
        last.headers["webhook-signature"]
        == "v1," + base64.b64encode(hmac.digest(ADMIN_TOKEN.encode(), signed, "sha256")).decode()
    )
    assert (len(failed), last.body["data"]["detail"], gateway.chat().status_code) == (2, "a drill", 503)


@pytest.mark.isolation
@pytest.mark.parametrize("place", ["a tool call's id", "one token", "several tokens"])
def test_a_foreign_canary_outside_the_text(deploy, upstream, place):
    step = 3 if place == "several tokens" else len(CANARY_OF_A)
    tokens = [CANARY_OF_A[at : at + step] for at in range(0, len(CANARY_OF_A), step)]
    choice = {"message": {"content": "Hi"}, "logprobs": {"content": [{"token": one, "logprob": -1} for one in tokens]}}
    if place == "a tool call's id":
        call = {"id": CANARY_OF_A, "type": "function", "function": {"name": "f", "arguments": "{}"}}
        choice = {"message": {"tool_calls": [call]}}
    upstream.replies(completion(choices=[choice]))
    gateway = deploy(upstream.url, tenants={"a": {}, "b": {}, "unscanned": {"canaries": "off"}})
    assert gateway.chat("b").json()["error"]["code"] == "cross_tenant_leak"
    assert tokens[-1] in gateway.chat("unscanned").text
