"""The choice of replica, retries and fallbacks."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from cachewall.config.settings import Timeouts
from tests.support.deployment import UPSTREAM_KEY
from tests.support.servers import eventually, free_port
from tests.support.standin import StandIn, answer, chunk, events_of

pytestmark = pytest.mark.held_and_unheld


def ask(text, *later):
    return [{"role": "user", "content": content} for content in (text, *later)]


@pytest.fixture
def replicas(cleanup):
    return [cleanup.enter_context(StandIn()) for _ in range(3)]


@pytest.fixture
def pool(deploy, replicas):
    return deploy([replica.url for replica in replicas])


def loads(replicas):
    return [len(replica.seen) for replica in replicas]


def test_a_conversation_stays_on_one_replica_from_any_gateway_and_conversations_spread(pool, deploy, replicas):
    twin = deploy([replica.url for replica in reversed(replicas)])
    for turn in range(6):
        (pool if turn % 2 else twin).chat(messages=ask("One topic", *"x" * turn))
    assert sorted(loads(replicas)) == [0, 0, 6]
    for topic in range(60):
        pool.chat(messages=ask(f"Topic {topic}"))
    assert min(loads(replicas)) > 3


def test_one_hot_prefix_overflows_to_other_replicas(pool, replicas):
    for replica in replicas:
        replica.hangs(chunk("a"))
    with ExitStack() as streams:
        for _ in range(30):
            streams.enter_context(pool.stream())
    assert max(loads(replicas)) <= 15


def test_a_replica_that_dies_costs_no_request_that_had_not_begun(pool, replicas):
    replicas[0].hangs()
    with ThreadPoolExecutor(40) as threads:
        replies = [threads.submit(pool.chat, messages=ask(f"Topic {i}"), stream=bool(i % 2)) for i in range(40)]
        eventually(lambda: sum(loads(replicas)) == 40)
        replicas[0].stop()
        assert replicas[0].seen
        assert {reply.result().status_code for reply in replies} == {200}
    assert {pool.chat(messages=ask(f"Later {i}")).status_code for i in range(20)} == {200}


def test_a_replica_that_freezes_loses_its_requests_to_a_healthy_one(deploy, upstream, monkeypatch):
    monkeypatch.setattr("cachewall.upstreams.replicas.CONTROL_TIMEOUTS", Timeouts(first_byte_seconds=1))
    with socket.create_server(("127.0.0.1", 0)) as frozen, ThreadPoolExecutor(16) as threads:
        gateway = deploy([upstream.url, f"http://127.0.0.1:{frozen.getsockname()[1]}/v1"])
        assert set(threads.map(lambda i: gateway.chat(messages=ask(f"Topic {i}")).status_code, range(16))) == {200}


def test_an_unhealthy_replica_is_avoided_until_it_recovers(pool, replicas):
    def healthy():
        return sum(replica.healthy for replica in pool.gateway.replica_pool)

    replicas[0].pages["/health"] = 503
    eventually(lambda: healthy() == 2)
    for topic in range(40):
        pool.chat(messages=ask(f"Topic {topic}"))
    assert not replicas[0].seen
    replicas[0].pages["/health"] = 200
    eventually(lambda: healthy() == 3)
    eventually(lambda: pool.chat(messages=ask(f"New {loads(replicas)}")) and replicas[0].seen)


@pytest.mark.parametrize(("status", "sends"), [(500, 3), (429, 3), (400, 1), (404, 1)])
def test_only_the_upstreams_own_faults_are_retried(pool, replicas, status, sends):
    for replica in replicas:
        replica.replies({"error": {"message": "No."}}, status)
    pool.chat()
    assert sum(loads(replicas)) == sends and max(loads(replicas)) == 1


@pytest.mark.without("hold")
def test_a_lone_replica_is_tried_again_unless_it_asks_for_a_pause(gateway, upstream):
    upstream.replies({}, 500)
    assert (gateway.chat().status_code, len(upstream.seen)) == (502, 3)
    upstream.replies({}, 429, {"retry-after": "7"})
    assert (gateway.chat().headers["retry-after"], len(upstream.seen)) == ("7", 4)


def test_nothing_is_retried_after_the_first_byte(pool, replicas):
    for replica in replicas:
        replica.streams(chunk("half"))
    assert "error" in events_of(pool.chat(stream=True).text)[-1]
    assert sum(loads(replicas)) == 1


def test_dns_discovery_follows_the_addresses_and_keeps_the_host_name(deploy, cleanup, monkeypatch):
    first = cleanup.enter_context(StandIn(host="127.0.0.1"))
    second = cleanup.enter_context(StandIn(host="::1", port=first.port))
    found = ["127.0.0.1"]

    async def addresses_of(resolver, host, owner):
        if not found:
            raise OSError("no answer")
        return found

    monkeypatch.setattr("cachewall.upstreams.replicas.addresses_of", addresses_of)
    gateway = deploy(f"http://localhost:{first.port}/v1", upstream={"discover": "dns"})
    gateway.chat()
    assert first.seen[0].headers["host"] == f"localhost:{first.port}"
    found[:] = ["::1"]
    eventually(lambda: gateway.chat() and second.seen)
    found.clear()
    gateway.run(gateway.gateway.replica_pool.discover(gateway.gateway.snapshot.all_routes))
    assert [replica.name for replica in gateway.gateway.replica_pool] == [f"pool/[::1]:{first.port}"]


def test_dns_discovery_with_the_real_resolver(deploy, upstream):
    gateway = deploy(f"http://localhost:{upstream.port}/v1", upstream={"discover": "dns"})
    assert gateway.chat().status_code == 200
    assert [replica.name for replica in gateway.gateway.replica_pool] == [f"pool/127.0.0.1:{upstream.port}"]


@pytest.fixture
def with_fallback(deploy, upstream, replicas):
    own = {"api_key": {"file": "../admin.token"}}
    tenants = {
        "a": {},
        "narrow": {"models": ["chat"]},
        "own": {"credentials": {"pool": own}},
        "both": {"credentials": {"pool": own, "spare": own}},
    }
    upstreams = {
        "pool": {"kind": "vllm", "urls": upstream.url, "retries": 0},
        "dead": {"kind": "vllm", "urls": f"http://127.0.0.1:{free_port()}/v1"},
        "spare": {"kind": "cachewall", "urls": replicas[0].url, "api_key": {"file": "upstream.key"}},
    }
    models = {
        "chat": {"upstream": "pool", "fallbacks": ["gone", "other"]},
        "gone": {"upstream": "dead"},
        "other": {"upstream": "spare", "name": "small", "fallbacks": ["chat"]},
    }
    upstream.replies({"error": {"message": "The first is down."}}, 500)
    return deploy(upstream.url, tenants=tenants, settings={"upstreams": upstreams, "models": models})


@pytest.mark.without("hold")
def test_a_fallback_gets_a_request_built_anew(with_fallback, upstream, replicas):
    assert with_fallback.chat(cache_salt="mine").json()["model"] == "other"
    first, second = upstream.seen[0].body, replicas[0].seen[0].body
    assert second["model"] == "small" and "cache_owner" in second and "cache_owner" not in first
    assert len({first["cache_salt"], second["cache_salt"], "mine"}) == 3
    assert with_fallback.deployment.counts(1, model="other").output_tokens == 2
    replicas[0].replies({}, 500)
    assert "The first is down." in with_fallback.chat().text


def test_no_fallback_onto_a_model_or_an_account_that_the_policy_does_not_allow(with_fallback, replicas):
    replicas[0].handler = answer
    assert [with_fallback.chat(tenant).status_code for tenant in ("narrow", "own")] == [502, 502]
    assert not replicas[0].seen
    assert with_fallback.chat("both").status_code == 200
    assert UPSTREAM_KEY not in replicas[0].seen[0].headers["authorization"]
