"""Budgets in money, their events, and spend by key, user and tag."""

import csv
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from cachewall.state import labels
from cachewall.state.budget_events import OUTBOX
from tests.support.engine import words
from tests.support.managed import PRICED, WITH_API, add_key, api, call, command, sign_up
from tests.support.redis import RedisServer
from tests.support.servers import eventually
from tests.support.standin import StandIn, answer, passed

COST = 0.0012  # of the stand-in's reply if nothing were cached: 100 tokens at 10 a million, and 2 at 100
TRUE_COST = 0.000624  # 64 of those are read from the cache, at 1 a million


def usage_by(gateway, by, requests):
    """The rows by label, once the ledger has that many requests."""
    eventually(lambda: sum(row["requests"] for row in api(gateway, "GET", "/usage").json()["usage"]) == requests)
    return {row[by]: row for row in api(gateway, "GET", f"/usage?by={by}").json()["usage"]}


@pytest.mark.held_and_unheld
@pytest.mark.parametrize("limit", ["cost_per_day", "cost_per_month"])
def test_a_budget_is_spent_as_if_nothing_was_cached_and_outlasts_a_restart(write, upstream, state, limit):
    policy = {"limits": {limit: 3 * COST}, "cache": {"signals": "show"}}  # It is not proven, so nothing is shown.
    deployment = write(upstream.url, tenants={"a": policy, "b": policy}, settings=WITH_API | state)
    with deployment.running() as gateway:
        assert [gateway.chat().status_code for _ in range(2)] == [200, 200]
    with deployment.running() as gateway:
        third, fourth = gateway.chat(stream=True), gateway.chat()
        assert [third.status_code, fourth.status_code, gateway.chat("b").status_code] == [200, 429, 200]
        assert "cost budget of 0.0036" in fourth.json()["error"]["message"]
    [row] = command(deployment, "usage", "--tenant", "a", "--by", "key", "--json")["usage"]
    assert (row["cost"], row["budget_cost"]) == (pytest.approx(3 * TRUE_COST), pytest.approx(3 * COST))


@pytest.mark.parametrize("signals", ["hide", "show"])
def test_only_a_proven_tenant_that_is_shown_its_hits_pays_less_for_one(deploy, engine, signals):
    gateway = deploy(engine.url, tenants={"a": {"cache": {"signals": signals}}}, settings=WITH_API)
    gateway.chat()
    gateway.wait_for_proofs()
    for tag in ("miss", "hit"):
        gateway.chat(headers={"x-cachewall-tags": tag}, messages=[{"role": "user", "content": words(200)}])
    rows = usage_by(gateway, "tag", 3)
    assert rows["hit"]["cost"] < rows["miss"]["cost"] / 2
    expected = rows["hit"]["cost"] if signals == "show" else rows["miss"]["budget_cost"]
    assert rows["hit"]["budget_cost"] == expected


def test_requests_at_once_on_two_gateways_reserve_from_one_budget(write, upstream, redis, cleanup):
    gate = threading.Event()

    async def slow(request, body):
        await passed(gate)
        return await answer(request, body)

    upstream.handler = slow
    # Each request reserves 1,000 tokens of output, or 0.1, and its prompt. So three leave no room for a prompt.
    tenants = {"a": {"limits": {"cost_per_day": 0.3}}}
    deployment = write(upstream.url, tenants=tenants, settings=WITH_API | {"state": redis.url})
    gateways = [cleanup.enter_context(deployment.running()) for _ in range(2)]
    with ThreadPoolExecutor(12) as pool:
        calls = [pool.submit(gateways[number % 2].chat, max_tokens=1000) for number in range(12)]
        eventually(lambda: len(upstream.seen) + sum(each.done() for each in calls) == 12)
        gate.set()
    assert sorted(each.result().status_code for each in calls) == [200] * 3 + [429] * 9
    assert gateways[1].chat(max_tokens=1000).status_code == 200


def test_spending_in_an_outage_counts_once_and_a_budget_set_later_sees_it(deploy, upstream, cleanup, tmp_path):
    redis = cleanup.enter_context(RedisServer(tmp_path, "--appendonly", "yes", "--appendfsync", "always"))
    gateway = deploy(upstream.url, settings=WITH_API | {"state": redis.url})
    key = sign_up(gateway, "acme")
    call(gateway, key)
    usage_by(gateway, "key", 1)
    redis.kill()
    call(gateway, key)
    redis.start()
    eventually(
        lambda: api(gateway, "PUT", "/tenants/acme", {"limits": {"cost_per_month": 3 * COST}}).status_code == 200
    )
    usage_by(gateway, "key", 2)
    assert [call(gateway, key).status_code for _ in range(2)] == [200, 429]


@pytest.mark.parametrize(("budget", "served"), [(0.006, 5), (0.004801, 4)], ids=["spent", "too little is left"])
def test_the_webhook_gets_each_threshold_once(write, upstream, state, cleanup, budget, served):
    async def fails_once(request, body):
        return web.Response(status=500 if len(hook.seen) == 1 else 204)

    hook = cleanup.enter_context(StandIn(fails_once))
    webhook = {"url": hook.root + "/in", "secret": {"file": "admin.token"}}
    tenants = {"a": {"limits": {"cost_per_day": budget}}, "b": {"limits": {"cost_per_day": COST}}}
    deployment = write(upstream.url, tenants=tenants, settings=WITH_API | state | {"webhook": webhook})

    def delivered():
        return [(each.body["data"]["tenant"], each.body["data"]["percent"]) for each in hook.seen[1:]]

    with deployment.running() as gateway:
        assert gateway.chat(messages=[{"role": "user", "content": words(9000)}]).status_code == 429
        for _ in range(4):
            gateway.chat()
        eventually(lambda: delivered() == [("a", 80)])
        assert [gateway.chat().status_code for _ in range(served - 2)] == [200] * (served - 4) + [429, 429]
        eventually(lambda: delivered() == [("a", 80), ("a", 100)])
        eventually(lambda: not gateway.run(gateway.gateway.state.store.read_documents(OUTBOX)))  # or it is sent again
    with deployment.running() as gateway:
        assert [gateway.chat(tenant).status_code for tenant in "ab"] == [429, 200]
        eventually(lambda: len(delivered()) >= 4)
    assert delivered() == [("a", 80), ("a", 100), ("b", 80), ("b", 100)]
    event = hook.seen[1]
    assert (event.body["type"], event.headers["webhook-id"]) == ("budget", event.body["data"]["id"])
    assert event.body["data"].items() >= {"limit": "cost_per_day", "budget": budget, "spent": 0.0048}.items()


def test_spend_by_key_user_and_tag(deploy, upstream, state):
    gateway = deploy(upstream.url, settings=WITH_API | state)
    web_key, batch_key = sign_up(gateway, "acme", "web"), add_key(gateway, "acme", "batch")
    call(gateway, web_key, {"x-cachewall-tags": "search, été,search,".encode()}, user="ann")
    call(gateway, web_key, {"x-cachewall-tags": "=SUM(A1),search"}, user="=cmd|\n" + "x" * 500)
    call(gateway, batch_key)
    assert all("x-cachewall-tags" not in each.headers for each in upstream.seen)

    def requests_by(by):
        return {label[:12]: row["requests"] for label, row in usage_by(gateway, by, 3).items()}

    assert [len(api(gateway, "GET", f"/usage?tenant={name}").json()["usage"]) for name in ("ac", "ac*")] == [0, 0]
    assert requests_by("key") == {"batch": 1, "web": 2}
    assert requests_by("user") == {"=cmd|xxxxxxx": 1, "ann": 1, "(none)": 1}
    assert requests_by("tag") == {"=SUM(A1)": 1, "search": 2, "été": 1}
    text = command(gateway.deployment, "usage", "--by", "tag", "--csv")
    assert text == api(gateway, "GET", "/usage?by=tag&format=csv").text
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [(row["tag"], row["cost"]) for row in rows[:2]] == [("'=SUM(A1)", "0.000624"), ("search", "0.001248")]
    assert command(gateway.deployment, "usage", "--by", "user").splitlines()[-1].split()[:2] == ["total", "3"]


@pytest.mark.parametrize("tags", [",".join("abcdefghijk"), "x" * 65, b"\xff", "a\tb"])
def test_wrong_tags_are_refused(gateway, tags):
    reply = gateway.chat(headers={"x-cachewall-tags": tags})
    assert (reply.status_code, "x-cachewall-tags" in reply.text) == (400, True)


def test_a_tenants_labels_are_bounded_and_nothing_is_lost(deploy, upstream, monkeypatch):
    monkeypatch.setattr(labels, "_MAX_LABELS", {"user": 3, "tag": 3})
    gateway = deploy(upstream.url, settings=WITH_API)
    for number in range(6):
        gateway.chat(headers={"x-cachewall-tags": f"t{number},u{number}"}, user=f"user-{number}")
    gateway.chat("b", user="of-b")
    users = {label: row["requests"] for label, row in usage_by(gateway, "user", 7).items()}
    assert users == {"user-0": 1, "user-1": 1, "user-2": 1, "(other)": 3, "of-b": 1}
    assert {label: row["requests"] for label, row in usage_by(gateway, "tag", 7).items()} == {
        "t0": 1,
        "u0": 1,
        "t1": 1,
        "(other)": 5,
    }


def test_a_cost_limit_on_a_model_without_prices_is_an_error(write):
    settings = {
        "models": PRICED | {"free": {"upstream": "pool"}},
        "profiles": {"paid": {"limits": {"cost_per_day": 5}}},
    }
    deployment = write("http://127.0.0.1:9/v1", tenants={"a": {"profile": "paid"}}, settings=settings)
    assert "limits.cost_per_day: the model 'free' has no prices" in command(deployment, "check", status=2)
    deployment.write_policy("a", profile="paid", models=["chat"])
    assert command(deployment, "check", "--json")["tenants"]["a"]["policy"]["limits"]["cost_per_day"] == 5
