"""A connection upstream belongs to one partition, and is not used again after any doubt."""

import asyncio
import gc
import os
import re
import resource
import threading
from collections import defaultdict
from contextlib import aclosing, asynccontextmanager, suppress

import psutil
import pytest
import trustme
import uvloop

from cachewall.config.settings import Timeouts
from cachewall.probes.client import new_partition
from cachewall.upstreams import llhttp_transport, transport
from cachewall.upstreams.connection import MAX_REQUESTS
from cachewall.upstreams.httpx_transport import HttpxTransport
from cachewall.upstreams.idle_pool import PoolKey
from cachewall.upstreams.llhttp_transport import LlhttpTransport
from cachewall.upstreams.tls import TlsLayer
from cachewall.upstreams.transport import Endpoint
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError
from tests.support.raw_upstream import RawUpstream, chat_reply, http_reply
from tests.support.servers import eventually, on_thread
from tests.support.standin import completion

TIMEOUTS = Timeouts(total_seconds=20)


def tenant(name):
    return Partition(name, ("tenant", name))


A = tenant("a")


async def echo(writer, head, body):
    writer.write(http_reply(body))


@asynccontextmanager
async def connected(handler=echo, certificate=None, max_idle=None):
    """Yields a function that makes a call, the server and the transport."""

    async def call(partition=A, body=b"text", timeouts=TIMEOUTS, **headers):
        async with client.send_for(partition, Endpoint(server.url), "POST", "/", headers, body, timeouts) as response:
            return await response.body()

    async with RawUpstream(handler, certificate).serving() as server, aclosing(LlhttpTransport(max_idle)) as client:
        yield call, server, client


@pytest.fixture
def trusted(tmp_path, monkeypatch):
    """A certificate for loopback that the gateway trusts."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return authority.issue_cert("127.0.0.1")


@pytest.fixture(params=["plain", "tls"])
def certificate(request):
    return request.getfixturevalue("trusted") if request.param == "tls" else None


@pytest.mark.isolation
@pytest.mark.parametrize("shared", [False, True], ids=["apart", "control"])
@pytest.mark.parametrize("cache", [{}, {"partition": "none"}], ids=["tenants", "no partition"])
def test_a_repeated_reply_never_reaches_another_tenant(deploy, cleanup, monkeypatch, cache, shared):
    if shared:
        monkeypatch.setattr(llhttp_transport, "PoolKey", lambda partition, origin: PoolKey(A, origin))
    last_replies = {}

    async def one_behind(writer, head, body):
        secret = re.search(rb"secret of \w", body)
        if not secret or b"/chat/completions" not in head:
            writer.write(http_reply(b"{}", status=404))
            return
        reply = chat_reply(body, secret[0].decode())
        writer.write(last_replies.get(writer, reply))
        last_replies[writer] = reply

    upstream = cleanup.enter_context(on_thread(RawUpstream(one_behind).serving()))
    gateway = deploy(upstream.url, kind="generic", tenants={"a": {"cache": cache}, "b": {"cache": cache}})
    assert "secret of a" in gateway.chat("a", messages=[{"role": "user", "content": "secret of a"}]).text
    reply = gateway.chat("b", messages=[{"role": "user", "content": "secret of b"}])
    assert ("secret of a" in reply.text) == shared
    assert ("secret of b" in reply.text) != shared


def test_no_connection_carries_two_callers_requests_or_counts(deploy, engine):
    policies = {name: {"cache": {"scope": "group", "group": "g"}} for name in "ab"}
    policies |= {"c": {"cache": {"scope": "user"}}, "d": {"cache": {"scope": "request"}}}
    gateway = deploy(engine.url, tenants=policies)
    callers_by_peer = defaultdict(set)
    handle = engine.handler

    async def noting(request, body):
        caller = re.search(r"caller \w+", str(body))
        callers_by_peer[request.transport.get_extra_info("peername")].add(caller[0] if caller else "a probe")
        return await handle(request, body)

    engine.handler = engine.probe_handler = noting
    for turn in range(2):
        for name, user in (("a", "u"), ("b", "u"), ("c", "u"), ("c", "v"), ("d", f"u{turn}")):
            messages = [{"role": "user", "content": f"caller {name}_{user}"}]
            assert gateway.chat(name, messages=messages, user=user).status_code == 200
    assert {len(callers) for callers in callers_by_peer.values()} == {1}
    assert sum(callers != {"a probe"} for callers in callers_by_peer.values()) >= 6


@pytest.mark.parametrize(
    ("partition", "connections"), [(A, 1), (Partition.single_use("a"), 2), (new_partition(), 2)], ids=lambda _: ""
)
def test_the_connection_of_a_probe_or_a_single_use_partition_is_not_kept(partition, connections, certificate):
    async def run():
        async with connected(certificate=certificate) as (call, server, client):
            assert [await call(partition, b"1"), await call(partition, b"2")] == [b"1", b"2"]
            assert (len(server.connections), len(client.pool)) == (connections, 2 - connections)

    uvloop.run(run())


def test_httpx_carries_no_tenants_request():
    with pytest.raises(RuntimeError, match="shared connection"):
        HttpxTransport().send_for(A, Endpoint("http://127.0.0.1"), "GET", "/", {}, None, TIMEOUTS)


@pytest.mark.parametrize(("status", "kept"), [(200, 1), (201, 1), (302, 0), (400, 0), (408, 0), (429, 0), (504, 0)])
def test_only_a_2xx_leaves_a_connection_in_the_pool(status, kept):
    async def answer(writer, head, body):
        writer.write(http_reply(b"{}", status))

    async def run():
        async with connected(answer) as (call, _, client):
            await call()
            return len(client.pool)

    assert uvloop.run(run()) == kept


@pytest.mark.parametrize("error", [ValueError, asyncio.CancelledError])
def test_a_caller_that_fails_after_a_whole_reply_closes_the_connection(error):
    async def run():
        async with connected() as (_, server, client):
            with suppress(error):
                async with client.send_for(A, Endpoint(server.url), "POST", "/", {}, b"1", TIMEOUTS) as response:
                    await response.body()
                    raise error
            return len(client.pool)

    assert uvloop.run(run()) == 0


@pytest.mark.without("hold", "probes")
@pytest.mark.parametrize(
    ("reply", "connections"),
    [(completion(), 1), (b"{not JSON", 2), ({"error": {"message": "failed"}}, 2)],
    ids=["good", "malformed", "an error in a 200"],
)
def test_a_reply_that_could_not_be_used_closes_its_connection(deploy, upstream, reply, connections):
    gateway = deploy(upstream.url, upstream={"retries": 0})
    upstream.replies(reply)
    gateway.chat()
    gateway.chat()
    assert len({request.peer for request in upstream.seen}) == connections


def test_a_reply_that_came_before_the_request_was_sent_closes_its_connection(certificate):
    async def early(writer, head, body):
        writer.write(http_reply(b"early"))
        await asyncio.sleep(20)

    async def run():
        async with connected(early, certificate) as (call, _, client):
            assert await call(body=bytes(32 * 2**20), **{"x-do-not-read": "1"}) == b"early"
            return len(client.pool)

    assert uvloop.run(run()) == 0


@pytest.mark.parametrize("is_read", [True, False], ids=["read", "still in the socket"])
def test_a_reply_that_comes_while_idle_is_never_given_to_a_caller(certificate, is_read, caplog, monkeypatch):
    monkeypatch.setattr(transport, "_WARN_EVERY_S", 0)

    async def run(server):
        async def call(body):
            async with client.send_for(A, Endpoint(server.url), "POST", "/", {}, body, TIMEOUTS) as response:
                return await response.body()

        async with aclosing(LlhttpTransport()) as client:
            await call(b"1")
            go.set()
            assert written.wait(20)  # This keeps the event loop from reading.
            while is_read and len(client.pool):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            return await call(b"2")

    async def twice(writer, head, body):
        writer.write(http_reply(body))
        if body == b"1":
            await asyncio.to_thread(go.wait, 20)
            writer.write(http_reply(b"stray"))
            await asyncio.sleep(0.01)
            written.set()

    go, written = threading.Event(), threading.Event()
    with on_thread(RawUpstream(twice, certificate).serving()) as server:
        assert uvloop.run(run(server)) == b"2"
    assert ("no request was waiting for" in caplog.text) == is_read


def test_a_connection_does_not_stay_one_reply_behind():
    last_replies = {}

    async def one_behind(writer, head, body):
        writer.write(http_reply(last_replies.get(writer, body)))
        last_replies[writer] = body

    async def run():
        async with connected(one_behind) as (call, *_):
            return [await call(body=body) for body in (b"1", b"2", b"3")]

    assert uvloop.run(run()) == [b"1", b"1", b"3"]


def test_a_connection_carries_a_bounded_number_of_requests():
    async def run():
        async with connected() as (call, server, _):
            for _ in range(MAX_REQUESTS):
                await call()
            assert len(server.connections) == 1
            await call()
            assert len(server.connections) == 2

    uvloop.run(run())


def test_the_oldest_idle_connection_makes_room():
    async def run():
        async with connected(max_idle=16) as (call, server, client):
            for number in range(40):
                await call(tenant(f"t{number}"))
            assert len(client.pool) == 16
            await call(tenant("t24"))
            assert len(server.connections) == 40
            await call(tenant("t23"))
            assert len(server.connections) == 41

    uvloop.run(run())


def test_a_tenant_and_a_partition_each_have_a_share_of_the_pool():
    async def run():
        async with connected(max_idle=32) as (call, server, client):
            await call(A)
            await asyncio.gather(*(call(tenant("b")) for _ in range(40)))
            assert len(client.pool) == 1 + 2
            for user in range(40):
                await call(Partition("b", ("user", "b", str(user))))
            assert len(client.pool) == 1 + 4
            connections = len(server.connections)
            await call(A)
            assert len(server.connections) == connections

    uvloop.run(run())


def test_idle_connections_take_a_quarter_of_the_descriptors_at_most(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (40, 40))

    async def run():
        async with connected() as (call, _, client):
            for number in range(20):
                await call(tenant(f"t{number}"))
            return len(client.pool)

    assert uvloop.run(run()) == 10


def test_a_closed_connection_does_not_keep_its_port():
    async def run():
        async with connected() as (call, server, _):
            await call(Partition.single_use("a"))
            await asyncio.sleep(0.05)
            return [one for one in psutil.net_connections() if one.raddr and one.raddr.port == server.port]

    assert uvloop.run(run()) == []


def test_a_large_body_is_encrypted_over_many_turns_of_the_event_loop(trusted, monkeypatch):
    body = os.urandom(4 * 2**20)
    sent_in_each_turn = []
    encrypt_some = TlsLayer._encrypt_some

    def counting(layer):
        before = sum(map(len, layer._unsent))
        encrypt_some(layer)
        sent_in_each_turn.append(before - sum(map(len, layer._unsent)))

    monkeypatch.setattr(TlsLayer, "_encrypt_some", counting)

    async def run():
        async with connected(certificate=trusted) as (call, server, _):
            assert await call(body=body) == body
            assert await call() == b"text"
            assert len(server.connections) == 1

    uvloop.run(run())
    assert max(sent_in_each_turn) == 256 * 1024


@pytest.mark.parametrize("ending", ["close", "garbage"])
def test_over_tls_a_body_ends_at_the_close_unless_a_record_is_forged(trusted, ending):
    async def answer(writer, head, body):
        writer.write(b"HTTP/1.1 200 OK\r\n\r\nwhole")
        await asyncio.sleep(0.01)
        if ending == "garbage":
            os.write(writer.get_extra_info("socket").fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))
        writer.close()

    async def run():
        async with connected(answer, trusted) as (call, *_):
            with suppress(ApiError):
                return await call()

    assert uvloop.run(run()) == (b"whole" if ending == "close" else None)


def test_a_burst_of_handshakes_runs_off_the_event_loop_and_tenants_take_turns(trusted, monkeypatch):
    threads = set()
    step = TlsLayer._handshake_step

    def noting(layer):
        threads.add(threading.current_thread())
        return step(layer)

    monkeypatch.setattr(TlsLayer, "_handshake_step", noting)
    order = []

    async def note(writer, head, body):
        order.append(body)
        await echo(writer, head, body)

    async def run():
        async with connected(note, trusted) as (call, *_):
            await asyncio.gather(*(call(tenant("b"), b"flood") for _ in range(40)), call(A, b"quiet"))

    uvloop.run(run())
    assert order.index(b"quiet") < 20
    assert threading.current_thread() not in threads
    assert len(threads) <= 2
    eventually(lambda: not any(thread.is_alive() for thread in threads))


def test_a_call_that_is_cancelled_at_any_moment_frees_its_body_without_the_collector(certificate):
    freed = []

    class Body(bytes):
        def __del__(self):
            freed.append(1)

    async def run():
        async with connected(certificate=certificate) as (call, *_):
            await call(Partition.single_use("a"))
            for turns in range(1, 13):
                calling = asyncio.create_task(call(Partition.single_use("a"), Body(b"text")))
                for _ in range(turns):
                    await asyncio.sleep(0)
                calling.cancel()
                await asyncio.wait([calling])
            del calling
            await asyncio.sleep(0.05)
            return len(freed)

    gc.disable()
    try:
        assert uvloop.run(run()) == 12
    finally:
        gc.enable()
