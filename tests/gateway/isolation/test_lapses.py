"""A proof stands only while recent readings show the engine that it was made on."""

import itertools
import sqlite3
from contextlib import closing

import pytest

from cachewall.isolation import engines
from cachewall.state.sqlite_file import FILE_NAME
from tests.support.engine import Engine, words
from tests.support.requests import PATHS, plain
from tests.support.servers import eventually
from tests.support.standin import json_route

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def frequent_readings(monkeypatch):
    monkeypatch.setattr(engines, "READ_EVERY_S", 0)


def stranger_hits(gateway, engine, first_word, path=PATHS["completions"], dialect="completions"):
    for tenant in "ab":
        reply = gateway.post(path, tenant, json=plain(dialect, words(200, first_word)))
    return reply, engine.hits[-1] > 100


def proved_and_left_alone(write, engine, **options):
    """A deployment whose proofs are stored, and that makes no more."""
    deployment = write(engine.url, quick_hold=False, **options)
    assert deployment.command("probe", "--json")["ok"]
    deployment.settings["upstreams"]["pool"]["probe_tokens_per_day"] = 0
    deployment.write_settings()
    return deployment


CHANGES = {
    "a new version": {"/version": {"version": "0.36.0"}},
    "no version": {"/version": 404},
    "another model": {"/v1/models": {"data": [{"id": "served", "root": "other", "max_model_len": 4096}]}},
    "another length": {"/v1/models": {"data": [{"id": "served", "max_model_len": 2048}]}},
    "a restart": {"/metrics": "process_start_time_seconds 1.79e+09\n"},
}


def test_each_sign_of_another_engine_ends_the_proof(write, engine, log_line):
    original = dict(engine.pages)
    with proved_and_left_alone(write, engine).running() as gateway:
        for change, pages in CHANGES.items():
            engine.pages = dict(original)
            eventually(lambda: gateway.status()["level"] == "apart")
            engine.pages |= pages
            eventually(lambda: gateway.status()["level"] == "held")
            assert "changed or restarted" in gateway.status()["reason"], change
        assert log_line(gateway.chat())["held"]


def test_the_proof_ends_while_redis_is_down(write, engine, redis, log_line):
    with proved_and_left_alone(write, engine, settings={"state": redis.url}).running() as gateway:
        reply, hit = stranger_hits(gateway, engine, "before")
        assert not log_line(reply)["held"] and not hit
        redis.kill()
        eventually(lambda: not gateway.gateway.state.holds_lease)
        engine.pages["/version"], engine.ignores_salt_on = {"version": "0.36.0"}, ("completions",)
        eventually(lambda: gateway.status()["level"] == "held")
        reply, hit = stranger_hits(gateway, engine, "after")
        assert log_line(reply)["held"] and hit  # which the hold now hides


def test_an_engine_that_was_away_is_proved_again_although_it_looks_the_same(write, cleanup):
    first = cleanup.enter_context(Engine())
    with proved_and_left_alone(write, first).running() as gateway:
        assert gateway.status()["level"] == "apart"
        first.stop()
        eventually(lambda: gateway.status()["level"] == "held")
        cleanup.enter_context(Engine(port=first.port))
        eventually(lambda: "changed or restarted" in gateway.status()["reason"])


def test_a_proof_is_not_believed_without_a_recent_reading(write, engine, monkeypatch):
    with proved_and_left_alone(write, engine).running() as gateway:
        assert gateway.status()["level"] == "apart"
        monkeypatch.setattr(engines, "RECENT_S", -1)
        eventually(lambda: "no recent reading" in gateway.status()["reason"])
        assert gateway.status()["level"] == "held"


@pytest.mark.isolation
@pytest.mark.parametrize(("partition", "hits"), [("auto", False), ("none", True)])
def test_the_marker_parts_tools_where_a_salt_is_dropped_and_not_yet_tried(deploy, engine, partition, hits):
    engine.ignores_salt_on = ("completions",)
    gateway = deploy(
        engine.url, kind="sglang", tenants={one: {"cache": {"partition": partition}, "canaries": "off"} for one in "ab"}
    )
    tools = [{"type": "function", "function": {"name": "f", "description": words(300)}}]
    for tenant in "ab":
        gateway.chat(tenant, tools=tools)
    assert (engine.hits[-1] > 100) == hits


def test_a_proof_covers_only_the_path_that_it_took(write, engine, log_line):
    engine.ignores_salt_on = ("/compact",)
    with proved_and_left_alone(write, engine).running() as gateway:
        assert not log_line(gateway.post(PATHS["responses"], "b", json=plain("responses")))["held"]
        reply, hit = stranger_hits(gateway, engine, "private", "/v1/responses/compact", "responses")
        assert log_line(reply)["held"] and not hit
        assert gateway.status("b")["level"] == "held"


@pytest.mark.parametrize("collection", ["quarantines", "proofs", "boundaries"])
def test_a_stored_record_that_cannot_be_read_closes_its_wall(write, engine, caplog, collection):
    deployment = proved_and_left_alone(write, engine)
    if collection == "quarantines":
        deployment.command("quarantine", engine.url)
    with closing(sqlite3.connect(deployment.folder / "state" / FILE_NAME)) as store, store:
        assert store.execute("UPDATE documents SET value = ? WHERE collection = ?", (b"{}", collection)).rowcount
    with deployment.running() as gateway:
        status = gateway.chat().status_code
        assert (status, gateway.status()["level"]) == {
            "quarantines": (503, "held"),
            "proofs": (200, "held"),
            "boundaries": (400, "apart"),
        }[collection]
    assert "cannot be read, and closes its wall" in caplog.text


def test_a_server_that_cannot_be_read_loses_its_proof_when_it_refuses_a_connection(write, cleanup):
    first = cleanup.enter_context(Engine(2**16))
    with proved_and_left_alone(write, first, kind="generic").running() as gateway:
        assert gateway.status()["level"] == "apart"
        first.stop()
        assert gateway.chat().status_code == 503
        cleanup.enter_context(Engine(port=first.port))
        eventually(lambda: "changed or restarted" in gateway.status()["reason"])


def test_an_engine_that_says_nothing_of_itself_is_never_proven(write, engine):
    engine.pages = {"/health": 200}
    proofs = write(engine.url, quick_hold=False).command("probe", "--json", status=3)["proofs"]
    assert {proof["verdict"] for proof in proofs} == {"inconclusive"}


def test_the_order_of_ollamas_parameters_is_no_sign_of_another_model(deploy, upstream):
    lines = itertools.cycle(["PARAMETER a 1\nPARAMETER b 2", "PARAMETER b 2\nPARAMETER a 1"])
    upstream.side_routes["/api/show"] = lambda body: json_route({"modelfile": next(lines)})(body)
    capacities, seen = deploy(upstream.root, kind="ollama").gateway.probe_results.capacities, {}
    eventually(lambda: seen.update((one.at, one.engine) for one in capacities.values()) or len(seen) > 2)
    assert len(set(seen.values())) == 1 and all(seen.values())
