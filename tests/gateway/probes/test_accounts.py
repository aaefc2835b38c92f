"""Nothing that one tenant chooses changes another's proofs, budget or deadlines."""

import threading

import pytest

from cachewall.isolation import engines
from cachewall.probes import proof_runner
from cachewall.probes.budget import spent_today
from tests.support.requests import PATHS, plain
from tests.support.servers import eventually
from tests.support.standin import USAGE, answer


@pytest.mark.parametrize("fault", ["reports a huge count", "never answers"])
def test_a_tenants_own_server_neither_spends_nor_stalls_the_others_probes(deploy, engine, upstream, monkeypatch, fault):
    monkeypatch.setattr(engines, "READ_EVERY_S", 0)
    upstream.pages["/version"] = {"version": "1"}
    if fault == "never answers":
        upstream.hangs()
    else:
        upstream.handler = lambda request, body: answer(request, body, usage=USAGE | {"prompt_tokens": 10**8})
    faulty, was_probed = upstream.handler, threading.Event()
    upstream.probe_handler = lambda request, body: was_probed.set() or faulty(request, body)
    tenants = {"a": {"credentials": {"pool": {"urls": upstream.url}}}, "b": {}}
    gateway = deploy(engine.url, tenants=tenants, quick_hold=False)
    eventually(lambda: was_probed.is_set() and gateway.status("b")["level"] == "apart")
    proved_at = gateway.status("b")["checked_at"]
    engine.pages["/version"] = {"version": "0.36.0"}
    eventually(lambda: (status := gateway.status("b"))["level"] == "apart" and status["checked_at"] > proved_at)
    probe_results = gateway.gateway.probe_results
    assert spent_today(probe_results, "pool") < 10**6 and 0 < spent_today(probe_results, "pool of a") <= 20_000_000


def test_embeddings_and_generation_have_a_curve_each(deploy, start_engine, log_line):
    engine = start_engine(2**20)
    gateway = deploy(engine.url, kind="openai", tenants={"a": {"timing": "always"}}, quick_hold=False)
    route, deadlines = gateway.gateway.snapshot.all_routes[0], gateway.gateway.isolation.deadlines
    gateway.post(PATHS["embeddings"], json=plain("embeddings", "hi"))
    eventually(lambda: deadlines.calibrated(route, "embeddings", counted=True))
    assert log_line(gateway.chat())["deadline_source"] == "the fixed curve"
    eventually(lambda: deadlines.calibrated(route, "generation", counted=True))
    for work, dialect in (("embeddings", "embeddings"), ("generation", "chat")):
        assert {sample.dialect for sample in deadlines.samples(route, work)} == {dialect}


def test_a_small_budget_goes_to_the_proofs_first(deploy, provider):
    gateway = deploy(provider.url, kind="openai", quick_hold=False, upstream={"probe_tokens_per_day": 400_000})
    gateway.chat()
    eventually(lambda: gateway.status()["level"] == "apart")
    assert spent_today(gateway.gateway.probe_results, "pool") <= 400_000


def test_a_path_that_is_always_refused_costs_nothing_and_is_tried_less_and_less(deploy, upstream, monkeypatch):
    monkeypatch.setattr(proof_runner, "_TRANSIENT_RETRY_S", 0.25)
    upstream.replies({}, 403)
    gateway = deploy(upstream.url, kind="openai")
    gateway.chat()
    probe_results = gateway.gateway.probe_results
    eventually(lambda: any(proof.expires - proof.at > 0.9 for proof in probe_results.proofs.values()))
    eventually(lambda: spent_today(probe_results, "pool") == 0)


def test_all_probes_count_as_one_owner_of_the_backends_cache(write, upstream):
    deployment = write(upstream.url, kind="cachewall")
    deployment.command("probe", status=3)
    assert len({seen.body["cache_salt"] for seen in upstream.seen}) > 3
    (probes_tag,) = {seen.body["cache_owner"] for seen in upstream.seen}
    with deployment.running() as gateway:
        gateway.chat()
    assert upstream.seen[-1].body["cache_owner"] != probes_tag
