"""An incident's life, through the commands, the API and the webhook."""

import json
import time
from types import SimpleNamespace

import pytest

from cachewall.cli.moved_backend import announcing_move
from cachewall.config.load import load_config
from cachewall.state import incidents as incidents_module
from cachewall.state.mirror import Mirror
from cachewall.state.probe_results import ProbeOutcome, ProbeResults
from tests.support.deployment import ADMIN
from tests.support.managed import api
from tests.support.servers import eventually
from tests.support.standin import StandIn


def states(deployment):
    return {each["kind"]: each["state"] for each in deployment.command("incidents", "--json")["incidents"]}


def test_a_replica_is_released_only_after_a_clean_probe_or_by_force(write, engine):
    deployment = write([{"url": engine.url, "name": "bad"}])
    engine.mixes = True
    deployment.command("quarantine", "bad")
    assert "gave `crossed`" in deployment.command("release", "bad", status=1)
    assert states(deployment) == {"quarantine": "acknowledged", "canary_crossed": "open"}
    crossed = deployment.command("incidents", "--json", "--state", "open")["incidents"][0]
    assert crossed["command"].endswith(f" release pool/bad -c {deployment.path}")
    assert "when pool/bad is released" in deployment.command("resolve", crossed["id"], status=2)

    engine.mixes = False
    assert "Released pool/bad." in deployment.command("release", "bad")
    for incident in deployment.command("incidents", "--json")["incidents"]:
        assert (incident["state"], incident["command"]) == ("resolved", "")
        assert incident["steps"][-1]["what"] == "The replica was released after a clean probe."

    deployment.command("quarantine", "bad")
    engine.stop()
    assert "gave `not run`" in deployment.command("release", "bad", status=1)
    assert "Released pool/bad." in deployment.command("release", "bad", "--force")
    assert "released by force" in deployment.command("incidents")


def test_a_finding_opens_again_while_it_lasts_and_a_clean_probe_ends_it(write, engine):
    deployment = write(
        engine.url, settings={"models": {"chat": {"upstream": "pool", "name": "served", "dialects": "chat"}}}
    )
    engine.ignores_salt_on = ("/chat/completions",)
    deployment.command("probe", status=1)
    (incident,) = deployment.command("incidents", "--json")["incidents"]
    assert "no incident 'x'" in deployment.command("acknowledge", incident["id"], "x", status=2)
    assert "is acknowledged" in deployment.command("acknowledge", incident["id"], "--note", "=upgrading")
    assert "is resolved" in deployment.command("resolve", incident["id"])
    deployment.command("probe", status=1)
    assert states(deployment) == {"broken_salt": "open"}
    engine.ignores_salt_on = ()
    deployment.command("probe")
    assert states(deployment) == {"broken_salt": "resolved"}
    assert "Acknowledged: =upgrading" in deployment.command("incidents", "--csv")


def test_a_fault_that_lasts_for_days_has_one_incident_that_is_not_resolved(monkeypatch):
    incidents, clock = ProbeResults(Mirror(None), "writer").incidents, [time.time()]
    monkeypatch.setattr(incidents_module, "time", SimpleNamespace(time=lambda: clock[0]))
    first = incidents.record("short_pool", "pool/one", "chat", "detail", "fix")
    incidents.add_step(first, "somebody", "Acknowledged.", "acknowledged")
    for _ in range(60):
        incidents.add_step(first, "somebody", "Probed.")
    clock[0] += 7 * 86400
    later = incidents.record("short_pool", "pool/one", "chat", "detail", "fix")
    assert (incidents.unresolved(), incidents.state_of(later)) == ([later], "acknowledged")


@pytest.mark.without("probes")
def test_the_webhook_and_the_metrics_follow_what_the_api_does(deploy, upstream, cleanup, state):
    hook = cleanup.enter_context(StandIn())
    settings = {"admin": ADMIN, "webhook": {"url": hook.root, "secret": {"file": "admin.token"}}, **state}
    gateway = deploy([{"url": upstream.url, "name": "one"}], settings=settings)
    assert api(gateway, "POST", "/replicas/pool/two/quarantine").status_code == 404
    assert api(gateway, "POST", "/replicas/pool/one/quarantine", {"note": "odd replies"}).status_code == 200
    assert "odd replies" in gateway.deployment.command("quarantine")  # The store has it already.
    assert 'cachewall_incidents_unresolved{kind="quarantine"} 1' in gateway.admin("/metrics").text
    eventually(lambda: len(hook.seen) == 2)
    assert api(gateway, "POST", "/replicas/pool/one/release").status_code == 409
    assert api(gateway, "POST", "/replicas/pool%2Fone/release", {"force": True}).status_code == 200
    eventually(lambda: len(hook.seen) == 3)
    assert [(seen.body["type"], seen.body["data"]["state"]) for seen in hook.seen] == [
        ("incident", "acknowledged"),
        ("incident_update", "acknowledged"),
        ("incident_update", "resolved"),
    ]
    assert hook.seen[-1].body["data"]["update"]["who"] == "api at 127.0.0.1"
    assert len({seen.headers["webhook-id"] for seen in hook.seen}) == 3
    assert 'cachewall_incidents_unresolved{kind="quarantine"} 0' in gateway.admin("/metrics").text
    assert gateway.chat().status_code == 200


def test_commands_act_on_the_backend_that_up_has_moved_and_not_on_what_has_its_port(write, start_engine):
    stranger, moved = start_engine(), start_engine()
    deployment = write(stranger.url)
    name = f"pool/127.0.0.1:{moved.port}"
    with announcing_move(load_config(deployment.path), "pool", moved.url):
        assert name in deployment.command("quarantine", "pool")
        assert f"Released {name}." in deployment.command("release", name)
    assert (bool(moved.seen), stranger.seen) == (True, [])
    (deployment.folder / ".cachewall.yaml.backend").write_text(json.dumps({"pool": moved.url}))  # as after `kill -9`
    assert f"pool/127.0.0.1:{stranger.port}" in deployment.command("quarantine", "pool")


@pytest.mark.without("probes")
def test_what_has_ended_stays_ended_and_what_has_not_stays_red(deploy, engine):
    gateway = deploy(
        [{"url": engine.url, "name": "one"}],
        settings={"admin": ADMIN},
        tenants={"a": {"timing": "off", "enabled": False}},
    )
    results = gateway.gateway.probe_results

    async def as_an_earlier_release_left_them():
        for kind in ("canary_crossed", "boundary"):
            results.incidents.record(kind, "pool/one", "chat", "detail", "fix")
        results.incidents.record("foreign_canary", "pool/gone", "chat", "detail", "fix")
        results.canaries.put("pool/one\tserved", ProbeOutcome("crossed", "7 of 12", time.time()))

    gateway.run(as_an_earlier_release_left_them())
    api(gateway, "POST", "/replicas/pool/one/quarantine")
    incidents = {each["kind"]: each for each in gateway.admin("/api/incidents").json()["incidents"]}
    assert [incidents[kind]["state"] for kind in ("canary_crossed", "boundary")] == ["resolved", "resolved"]
    assert "no longer has the replica" in incidents["foreign_canary"]["next_step"]
    api(gateway, "POST", f"/incidents/{incidents['foreign_canary']['id']}/resolve")
    api(gateway, "POST", "/replicas/pool/one/release", {"force": True})
    assert [finding["text"] for finding in gateway.admin("/api/status").json()["findings"]] == [
        "The last probe found replies mixed up on pool/one, which is in service"
    ]
