"""The figures of `/api/status`, which are those of the console."""

import pytest

from cachewall.telemetry import traffic
from tests.support.deployment import ADMIN
from tests.support.servers import eventually
from tests.support.standin import completion

pytestmark = pytest.mark.without("probes")

PRICED = {"chat": {"upstream": "pool", "prices": {"input": 1000, "output": 0, "cache_read": 100}}}


def status_of(gateway, query=""):
    return gateway.admin(f"/api/status?{query}").json()


def test_traffic_is_that_of_all_processes_even_those_that_have_stopped(write, upstream, redis):
    settings = {"admin": ADMIN, "state": redis.url, "models": PRICED}
    deployment = write(upstream.url, upstream={"retries": 0}, settings=settings)
    with deployment.running() as stopped:
        stopped.chat("a")
    with deployment.running() as one, deployment.running() as other:
        other.chat("a")
        other.chat("b", model="absent")
        upstream.replies({}, 500)
        other.chat("b")
        status = eventually(lambda: (each := status_of(one))["traffic"]["requests"] == 4 and each)
    rows = {row["tenant"]: row["traffic"] for row in status["tenants"]}
    counts = {
        name: [row[key] for key in ("requests", "failed", "refused", "held", "cost")] for name, row in rows.items()
    }
    assert counts == {"a": [2, 0, 0, 2, 0.0848], "b": [2, 1, 1, 1, 0]}
    assert (rows["a"]["hit_rate"], rows["b"]["median_seconds"]) == (0.64, None)
    assert rows["a"]["median_seconds"] >= 0.009
    assert rows["b"]["last_error"].startswith("upstream_error: it answered 500")
    assert (status["traffic_by_model"]["chat"]["requests"], status["savings"]["saved"]) == (3, 0.1152)
    assert sum(minute["requests"] for minute in status["history"]["chat"]) == 3


def test_what_no_upstream_reports_is_unknown_and_failures_show(deploy, upstream):
    gateway = deploy(upstream.url, kind="openai", upstream={"retries": 0}, settings={"admin": ADMIN})
    assert status_of(gateway)["replicas"][0]["state"] == "unknown"
    upstream.replies(completion(usage={"prompt_tokens": 9, "completion_tokens": 1}))
    gateway.chat()
    status = status_of(gateway)
    assert (status["traffic"]["hit_rate"], status["traffic"]["cost"], status["savings"]["saved"]) == (None, None, None)
    assert (status["history"]["chat"][0]["hit_rate"], status["replicas"][0]["state"]) == (None, "healthy")

    upstream.replies({"error": {"message": "Wrong."}}, 400)
    gateway.chat()
    assert status_of(gateway)["replicas"][0]["state"] == "healthy"  # That was the tenant's fault.
    upstream.replies({}, 429)
    gateway.chat()
    gateway.chat("nobody")
    status = status_of(gateway)
    assert [status["traffic"][key] for key in ("requests", "sent", "failed", "refused")] == [4, 3, 1, 2]
    assert status["replicas"][0]["state"] == "failing"
    assert status["findings"][0] == {"tone": "bad", "text": "Many requests for chat have failed in the last 5 minutes"}


def test_while_the_store_is_down_every_page_works_and_no_figure_is_known(deploy, upstream, redis):
    gateway = deploy(upstream.url, settings={"admin": ADMIN, "state": redis.url})
    gateway.chat()
    redis.kill()
    status = eventually(lambda: (each := status_of(gateway))["state_failure"] and each)
    assert (status["traffic"], status["tenants"][0]["traffic"], status["findings"][0]["tone"]) == (None, None, "bad")
    replica = status["replicas"][0]["replica"]
    for view in ("", "tenants", "tenant?name=a", "models", "model?name=chat", "replicas", f"replica?name={replica}"):
        page = gateway.admin(f"/{view}").text
        assert "The state store is down" in page
        assert "unknown" in page.lower()
        assert "No request" not in page


def test_tenants_beyond_the_bound_are_unknown_and_still_in_the_totals(deploy, upstream, monkeypatch):
    monkeypatch.setattr(traffic, "_MAX_ROWS", 1)
    gateway = deploy(upstream.url, settings={"admin": ADMIN})
    assert [gateway.chat(tenant).status_code for tenant in "ab"] == [200, 200]
    status = eventually(lambda: (each := status_of(gateway))["traffic"]["requests"] == 2 and each)
    assert [row["traffic"] and row["traffic"]["requests"] for row in status["tenants"]] == [1, None]


def test_a_level_finds_only_the_tenants_at_it(deploy, upstream):
    gateway = deploy(upstream.url, tenants={"a": {}, "shareheld": {"timing": "off"}}, settings={"admin": ADMIN})
    found = {
        text: [row["tenant"] for row in status_of(gateway, f"q={text}")["tenants"]] for text in ("Held", '"held"', "a")
    }
    assert found == {"Held": ["a"], '"held"': ["shareheld"], "a": ["shareheld", "a"]}
    assert gateway.admin("/api/status?offset=x").status_code == 400
