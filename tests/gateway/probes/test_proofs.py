import json
import time

import pytest
import trustme
from aiohttp import web
from msgspec.structs import replace

from cachewall.dialects.table import DIALECTS
from cachewall.isolation import engines
from cachewall.probes.budget import spent_today
from tests.support.engine import words
from tests.support.requests import PATHS, plain
from tests.support.servers import cachewall, eventually, free_port, on_thread
from tests.support.silent_closer import silent_closer
from tests.support.standin import StandIn

pytestmark = pytest.mark.slow

SHOWING = {name: {"cache": {"signals": "show"}, "canaries": "scan", "timing": "off"} for name in "ab"}


def verdicts(results):
    return {(proof["dialect"], proof["mechanism"], proof["verdict"]) for proof in results["proofs"]}


def is_proven(gateway, dialect="chat", shape="plain"):
    inner = gateway.gateway

    async def read():
        return inner.isolation.statuses.of(inner.snapshot.all_routes[0], DIALECTS[dialect]).coverage[shape].verdict

    return gateway.run(read()) == "proven"


def test_a_healthy_engine_is_proven_and_raises_nothing(write, engine):
    deployment = write(engine.url, quick_hold=False)
    results = deployment.command("probe", "--json")
    assert verdicts(results) == {(name, "salt", "proven") for name in ("chat", "completions", "responses", "messages")}
    assert [results[name][0]["result"] for name in ("canary", "boundary")] == ["clean", "passed"]
    assert results["ok"] and max(engine.lengths) <= 4096
    assert deployment.command("incidents", "--json") == {"incidents": []}
    shown = deployment.command("check", "--json")
    assert shown["upstreams"]["pool"]["probe_tokens_per_day"] == 20_000_000
    walls = shown["tenants"]["a"]["models"]["chat"]["partition"]
    assert [(walls[name]["verdict"], walls[name]["held"]) for name in ("chat", "embeddings")] == [
        ("proven", False),
        ("unproven", True),
    ]


def test_a_salt_that_is_ignored_on_one_route_is_found_and_tenants_stop_sharing_there(write, engine):
    def stranger_hits(gateway, first):
        for tenant in "aab":
            gateway.post(PATHS["messages"], tenant, json=plain("messages", words(200, first)))
        assert engine.hits[-2] > 100
        return engine.hits[-1] > 100

    engine.ignores_salt_on = ("/messages",)
    deployment = write(engine.url, tenants=SHOWING)
    with deployment.running() as gateway:
        assert not stranger_hits(gateway, "before")  # The marker goes beside a salt that is not proven.
    deployment.settings["upstreams"]["pool"].pop("probe_tokens_per_day")
    deployment.write_settings()
    found = verdicts(deployment.command("probe", "--json", status=1))
    assert {each[1:] for each in found if each[0] == "messages"} == {("salt", "broken"), ("marker", "proven")}
    assert {each[1:] for each in found if each[0] != "messages"} == {("salt", "proven")}
    (incident,) = deployment.command("incidents", "--json")["incidents"]
    assert incident["kind"] == "broken_salt" and "messages" in incident["detail"]
    bare = {name: own | {"cache": {"partition": "none"}} for name, own in SHOWING.items()}
    with write(engine.url, tenants=bare).running() as gateway:
        assert stranger_hits(gateway, "control")
    with deployment.running() as gateway:
        assert not stranger_hits(gateway, "after")
        gateway.chat()
        assert "zqx" not in str(engine.seen[-1].body)


def test_counts_are_shown_only_under_a_current_proof_which_outlasts_a_restart(write, engine, monkeypatch):
    def shown(gateway):
        return "prompt_tokens_details" in gateway.chat().json()["usage"]

    monkeypatch.setattr(engines, "READ_EVERY_S", 0)
    deployment = write(engine.url, tenants=SHOWING, quick_hold=False)
    with deployment.running() as gateway:
        eventually(lambda: shown(gateway))
    deployment.settings["upstreams"]["pool"]["probe_tokens_per_day"] = 0
    deployment.write_settings()
    with deployment.running() as gateway:
        assert shown(gateway)
        engine.pages["/version"] = {"version": "0.36.0"}
        eventually(lambda: not shown(gateway))
        engine.pages["/version"] = {"version": "0.35.0"}
        eventually(lambda: shown(gateway))

        async def age():
            for key, proof in (proofs := gateway.gateway.probe_results.proofs).items():
                assert proof.expires - proof.at == pytest.approx(86400)
                proofs.put(key, replace(proof, expires=time.time()))

        gateway.run(age())
        assert not shown(gateway)


def test_an_engine_that_reports_no_counts_is_inconclusive_with_the_fix(write, engine):
    engine.reports_cache = False
    output = write(engine.url, quick_hold=False).command("probe", status=3)
    assert "inconclusive" in output and "--enable-prompt-tokens-details" in output and " proven" not in output


@pytest.mark.parametrize(("fault", "status"), [("drops the salt on streams", 1), ("breaks a connection", 0)])
def test_subtler_engines(write, engine, fault, status):
    generate = engine.handler

    async def faulty(request, body):
        if fault == "breaks a connection" and len(engine.seen) in (3, 8, 12):
            await generate(request, body | {"stream": False})
            request.transport.abort()
        return await generate(request, body | {"cache_salt": None} if status and body.get("stream") else body)

    engine.handler = faulty
    assert write(engine.url, quick_hold=False).command("probe", "--json", status=status)["ok"] == (not status)


def test_a_server_that_closes_without_saying_so_is_proven(write, engine, cleanup):
    url = cleanup.enter_context(on_thread(silent_closer(engine.port)))
    output = write(url, quick_hold=False).command("probe")
    assert "inconclusive" not in output and "proven" in output


@pytest.mark.parametrize("fault", ["refused", "reset", "TLS", "401", "404"])
def test_a_probe_that_fails_says_why(write, upstream, cleanup, fault):
    async def reset(request, body):
        request.transport.abort()
        return web.Response()

    url = upstream.url
    if fault == "refused":
        url = f"http://127.0.0.1:{free_port()}/v1"
    elif fault == "TLS":
        url = f"https://127.0.0.1:{cleanup.enter_context(StandIn(certificate=trustme.CA().issue_cert('x'))).port}/v1"
    elif fault == "reset":
        upstream.handler = reset
    else:
        upstream.replies({"error": {"message": "the-upstreams-words"}}, int(fault))
    done = cachewall("probe", "--json", "-c", write(url, kind="generic", quick_hold=False).path)
    assert done.returncode == 3 and "the-upstreams-words" not in done.stdout + done.stderr
    assert fault in json.loads(done.stdout)["proofs"][0]["evidence"]


def test_probe_shows_its_progress(write, engine):
    done = cachewall("probe", "-c", write(engine.url, quick_hold=False).path)
    assert done.returncode == 0 and all(dialect in done.stderr for dialect in ("chat", "messages"))


@pytest.mark.parametrize("budget", [0, 9000])
def test_probes_stay_within_the_budget_across_runs(write, engine, budget):
    deployment = write(engine.url, quick_hold=False, upstream={"probe_tokens_per_day": budget})
    for _ in range(2):
        results = deployment.command("probe", "--json", status=3)
    assert "budget" in results["proofs"][-1]["evidence"] and budget / 2 <= sum(engine.lengths) <= budget


def test_a_hosted_route_is_probed_only_where_it_is_used(deploy, provider):
    gateway = deploy(provider.url, kind="openai", tenants=SHOWING, upstream={"probe_tokens_per_day": 10**6})
    eventually(lambda: gateway.gateway.state.holds_lease)
    gateway.chat()
    eventually(lambda: is_proven(gateway))
    assert {seen.path for seen in provider.seen} == {"/v1/chat/completions"} and not is_proven(gateway, shape="tools")
    assert spent_today(gateway.gateway.probe_results, "pool") >= sum(map(len, provider.prompts[1:]))


@pytest.mark.parametrize("kind", ["azure", "anthropic"])
def test_the_marker_is_proven_on_strict_providers_in_every_shape(write, provider, kind):
    deployment = write(provider.root, kind=kind, tenants=SHOWING, upstream={"probe_tokens_per_day": 10**7})
    assert {each[1:] for each in verdicts(deployment.command("probe", "--json"))} == {("marker", "proven")}


def test_with_redis_one_process_probes_and_all_share_the_proofs_and_quarantines(write, engine, redis):
    deployment = write(engine.url, tenants=SHOWING, quick_hold=False, settings={"state": redis.url})
    with deployment.running() as first, deployment.running() as second:
        eventually(lambda: is_proven(first, "messages", "schema") and is_proven(second, "messages", "schema"))
        assert {key.rpartition("\t")[2] for key in second.gateway.probe_results.probe_tokens} == {
            first.gateway.state.writer
        }
        deployment.command("quarantine", engine.url)
        eventually(lambda: first.chat().status_code == second.chat().status_code == 503)
        redis.kill()
        redis.start()
        eventually(lambda: "pool/" in deployment.command("quarantine"))
        assert second.chat().status_code == 503
