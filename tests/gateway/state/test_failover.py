"""Sentinel and Redis Cluster on real servers, through failovers that lose the latest writes."""

import asyncio
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from functools import partial

import pytest

from cachewall.config.load import load_settings
from cachewall.state import redis as redis_store
from cachewall.state import redis_client, redis_discovery
from cachewall.state.probe_results import Quarantine
from cachewall.state.records import Batch, Counts, Retention, UsageKey
from cachewall.state.redis import RedisStore
from cachewall.state.state import State
from cachewall.state.store import StoreDownError, TenantWrite
from tests.support.managed import WITH_API, api, call, command, sign_up
from tests.support.redis_failover import FAILOVER_TIMEOUT_S, GATEWAY_USER, SLOT, ClusterRedis, SentinelRedis
from tests.support.servers import eventually
from tests.support.standin import StandIn, answer

pytestmark = pytest.mark.slow

USAGE = {"prompt_tokens": 100, "completion_tokens": 19_900, "total_tokens": 20_000}  # twenty minutes of `rate`
TENANTS = {
    "a": {"limits": {"requests_per_minute": 10**6, "tokens_per_day": 10**9}},
    "rate": {"limits": {"tokens_per_minute": 1000}},
    "budget": {"limits": {"tokens_per_month": 1000}},
}


@pytest.fixture(autouse=True)
def patient_timeouts(monkeypatch):
    """A busy machine must not pass for an outage."""
    monkeypatch.setattr(redis_discovery, "_TIMEOUT_S", 60)
    monkeypatch.setattr(redis_discovery, "_SEARCH_S", 120)
    monkeypatch.setattr(redis_client, "_DEFAULT_TIMEOUT_S", 60)
    monkeypatch.setattr(redis_store, "_REQUEST_PATH_TIMEOUT_S", 60)
    monkeypatch.setattr(redis_store, "_DURABLE_WRITE_TIMEOUT_S", 60)


@contextmanager
def traffic(gateways, revoked_key):
    """Keep calling each gateway as three tenants, and count the statuses by tenant."""
    statuses = Counter()
    stopping = threading.Event()

    def keep_calling():
        while not stopping.wait(0.2):
            for gateway in gateways:
                statuses["a", gateway.chat().status_code] += 1
                statuses["revoked", call(gateway, revoked_key).status_code] += 1
            statuses["budget", gateways[0].chat("budget").status_code] += 1

    with ThreadPoolExecutor(1) as thread:
        calling = thread.submit(keep_calling)
        try:
            yield statuses
        finally:
            stopping.set()
    calling.result()


def stored(url, read):
    """What `read` returns from the store, or None while that is down."""

    async def run():
        async with aclosing(RedisStore(url)) as store:
            await store.connect()
            return await read(store)

    try:
        return asyncio.run(run())
    except StoreDownError:
        return None


def is_connected(gateway):
    return gateway.gateway.state.ready and not gateway.gateway.state.store.is_down


@pytest.mark.without("probes")
@pytest.mark.parametrize(
    ("servers", "fail_over"),
    [
        (SentinelRedis, SentinelRedis.kill_primary),
        (SentinelRedis, SentinelRedis.replace_primary),
        (ClusterRedis, ClusterRedis.kill_primary),
    ],
    ids=["sentinel, killed", "sentinel, replaced", "cluster, killed"],
)
def test_a_failover_in_mid_traffic_opens_no_wall_and_loses_no_usage(
    write, upstream, cleanup, tmp_path, servers, fail_over
):
    redis = cleanup.enter_context(servers(tmp_path))
    upstream.handler = partial(answer, usage=USAGE)
    suspect = cleanup.enter_context(StandIn())
    urls = [{"url": upstream.url, "name": "sound"}, {"url": suspect.url, "name": "suspect"}]
    url = f"{redis.url}&replicas=0"  # so that even a revocation is acknowledged and then lost
    deployment = write(urls, tenants=TENANTS, settings=WITH_API | {"state": url})
    first, second = gateways = [cleanup.enter_context(deployment.running()) for _ in range(2)]
    eventually(lambda: all(map(is_connected, gateways)))
    key = sign_up(first, "acme")

    redis.stop_replication()
    assert api(first, "DELETE", "/tenants/acme/keys/first").status_code == 204
    assert api(first, "POST", "/replicas/pool%2Fsuspect/quarantine", {}).status_code == 200
    assert [first.chat(tenant).status_code for tenant in ("rate", "budget", "rate", "budget")] == [200, 200, 429, 429]
    eventually(lambda: second.gateway.probe_results.quarantines)
    for gateway in gateways:  # A body with no model never reaches the upstream.
        eventually(lambda gateway=gateway: call(gateway, key, model="").status_code == 401)

    with traffic(gateways, key) as statuses:
        eventually(lambda: statuses["a", 200] >= 4 and not first.gateway.state.ledger.waiting)
        assert "documents:quarantines" not in redis.replica_keys()
        fail_over(redis)
        eventually(lambda: "rate:a" in redis.replica_keys(), FAILOVER_TIMEOUT_S)
        served = statuses["a", 200]
        eventually(lambda: statuses["a", 200] >= served + 4)
    assert set(statuses) == {("a", 200), ("revoked", 401), ("budget", 429)}

    def has_everything():
        records = stored(redis.url_after_failover, lambda store: store.requests(0, time.time())) or []
        return len(records) == len(upstream.seen) and "rate:rate" in redis.replica_keys()

    eventually(has_everything, FAILOVER_TIMEOUT_S)
    deployment = write(urls, tenants=TENANTS, settings=WITH_API | {"state": redis.url_after_failover})
    assert deployment.counts(statuses["a", 200]).quota_tokens == 20_000 * statuses["a", 200]
    eventually(
        lambda: (
            b"closed again" in b"".join(stored(redis.url_after_failover, lambda store: store.read_changes(0, 9)) or [])
        )
    )
    eventually(lambda: stored(redis.url_after_failover, lambda store: store.read_documents("quarantines")))
    with deployment.running() as newcomer:
        eventually(lambda: is_connected(newcomer))
        assert [newcomer.chat(tenant).status_code for tenant in ("rate", "budget")] == [429, 429]
        assert call(newcomer, key).status_code == 401
        assert list(newcomer.gateway.probe_results.quarantines) == ["pool/suspect"]
    assert not suspect.seen


def test_what_no_running_gateway_would_remember_waits_for_a_replica(write, upstream, redis, monkeypatch):
    monkeypatch.setattr(redis_store, "_REPLICA_WAIT_MS", 10)
    deployment = write(upstream.url, settings={"state": f"{redis.url}?replicas=1"})
    with deployment.running() as gateway:
        assert gateway.chat().status_code == 200
    assert list(deployment.folder.glob("state/spool/*.json"))
    assert "has not reached Redis's replicas" in command(deployment, "tenant", "add", "acme", status=2)

    async def quarantine():
        state = State(load_settings(deployment.path))
        async with state.visiting():
            state.probe_results.quarantines.put("pool/r", Quarantine("by the operator", at=0))

    with pytest.raises(StoreDownError, match="has not reached Redis's replicas"):
        asyncio.run(quarantine())


def failure_of(url):
    """Why the store cannot be used at that URL."""

    async def connect():
        async with aclosing(RedisStore(url)) as store:
            await store.connect()

    with pytest.raises(StoreDownError) as failure:
        asyncio.run(connect())
    assert "ss-word" not in failure.value.reason
    assert "of-the-servers" not in failure.value.reason
    return failure.value.reason


def test_a_change_to_tenants_waits_for_the_replica_that_a_sentinel_knows(cleanup, tmp_path, monkeypatch):
    redis = cleanup.enter_context(SentinelRedis(tmp_path))

    def add(tenant):
        return stored(redis.url, lambda store: store.write_tenants([TenantWrite(tenant, b"", b"{}", b"{}")]))

    monkeypatch.setattr(redis_store, "_REPLICA_WAIT_MS", 50_000)
    assert add("acme")
    assert "documents:tenants" in redis.replica_keys()
    monkeypatch.setattr(redis_store, "_REPLICA_WAIT_MS", 10)
    redis.replica.process.send_signal(signal.SIGSTOP)
    assert add("late") is None


def test_check_names_the_wrong_part_of_a_sentinels_url(write, upstream, cleanup, tmp_path):
    redis = cleanup.enter_context(SentinelRedis(tmp_path))
    wrong_urls = {
        "no primary named 'mine', only ['main']": redis.url.replace("/main", "/mine"),
        "wants another `sentinel_password`": redis.url.replace("sentinel_password=", "sentinel_password=x"),
        "the user or the password in the URL is wrong": redis.url.replace(GATEWAY_USER, "gateway:x"),
        "it is not a sentinel": redis.url.replace(f":{redis.sentinel.port}/", f":{redis.primary.port}/"),
        "certificate": redis.url.replace(redis.tls_query, ""),
        "begin the URL with rediss": redis.url.replace(redis.tls_query, "").replace("rediss", "redis"),
        "needs the scheme redis+sentinel://": redis.sentinel.url,
        "it is not a node of a cluster": redis.primary.url.replace("rediss", "rediss+cluster"),
        "it is a replica": redis.replica.url,
    }
    for cause, url in wrong_urls.items():
        assert cause in failure_of(url)
    deployment = write(upstream.url, settings={"state": redis.url.replace("/main", "/mine")})
    assert "no primary named 'mine'" in command(deployment, "check", "--json")["state_failure"]


def test_deployments_share_a_cluster_and_write_nothing_while_their_slot_is_split(cleanup, tmp_path):
    redis = cleanup.enter_context(ClusterRedis(tmp_path))
    assert "needs the scheme redis+cluster://" in failure_of(redis.second.url)
    assert "the password in the URL is wrong" in failure_of(redis.url.replace(GATEWAY_USER, "gateway:x"))

    async def write_usage(store):
        batch = Batch("w", 1, [(UsageKey("2026-12-25", "acme", "chat"), Counts(1))], [])
        await store.write_ledger(batch, Retention(60, 10))
        return True

    assert stored(redis.url, lambda store: store._client.count_replicas()) == 1
    assert stored(redis.url, write_usage)
    assert stored(redis.url.replace("?", "/7?"), RedisStore.usage_days) == []

    source, target = (node.call("CLUSTER", "MYID") for node in (redis.primary, redis.second))
    redis.second.call("CLUSTER", "SETSLOT", SLOT, "IMPORTING", source)
    redis.primary.call("CLUSTER", "SETSLOT", SLOT, "MIGRATING", target)
    assert stored(redis.url, write_usage) is None
    assert redis.second.call("DBSIZE") == 0

    keys = redis.primary.call("CLUSTER", "GETKEYSINSLOT", SLOT, 100)
    redis.primary.call("MIGRATE", "127.0.0.1", redis.second.port, "", 0, 30000, "AUTH", "of-the-servers", "KEYS", *keys)
    for node in (redis.second, redis.primary):
        node.call("CLUSTER", "SETSLOT", SLOT, "NODE", target)
    assert stored(redis.url, RedisStore.usage_days) == ["2026-12-25"]
