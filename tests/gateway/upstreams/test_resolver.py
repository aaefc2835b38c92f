"""Looking up upstreams' host names. The system's resolver is replaced, so no lookup leaves the machine."""

import asyncio
import socket
import threading
from contextlib import aclosing

import pytest
import uvloop

from cachewall.upstreams import resolver
from cachewall.upstreams.httpx_transport import HttpxTransport
from cachewall.upstreams.llhttp_transport import LlhttpTransport
from cachewall.upstreams.resolver import Resolver
from cachewall.upstreams.transport import CONTROL_TIMEOUTS, Endpoint, UnreachableError
from cachewall.walls.partition import Partition
from tests.support.servers import eventually


class NameServer:
    """Every name has `addresses`, but those that start with `slow` wait for `gate`, and `unknown.test` has none."""

    def __init__(self):
        self.addresses = ["127.0.0.1"]
        self.asked = []
        self.gate = threading.Event()

    def getaddrinfo(self, host, port, **_):
        self.asked.append(host)
        if host.startswith("slow"):
            self.gate.wait(20)
        if host == "unknown.test":
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, 0)) for address in self.addresses]


@pytest.fixture
def names(upstream, monkeypatch):
    server = NameServer()
    monkeypatch.setattr(socket, "getaddrinfo", server.getaddrinfo)
    yield server
    server.gate.set()


async def status_at(transport, url, owner=None):
    request = (Endpoint(url, owner=owner), "GET", "/health", {}, None, CONTROL_TIMEOUTS)
    if isinstance(transport, HttpxTransport):
        sending = transport.send(*request)
    else:
        sending = transport.send_for(Partition.single_use("a"), *request)
    async with sending as response:
        return response.status


def test_many_new_connections_share_one_lookup_and_an_address_needs_none(names, upstream):
    async def run():
        async with aclosing(LlhttpTransport()) as transport:
            url = f"http://pool.test:{upstream.port}"
            statuses = await asyncio.gather(*(status_at(transport, url) for _ in range(10)))
            return {*statuses, await status_at(transport, url), await status_at(transport, upstream.root)}

    assert uvloop.run(run()) == {200}
    assert names.asked == ["pool.test"]


@pytest.mark.parametrize("transport_class", [LlhttpTransport, HttpxTransport])
def test_each_address_of_a_tenants_host_is_tried_and_an_unknown_host_says_so(names, upstream, transport_class):
    names.addresses = ["127.0.0.2", "127.0.0.1"]

    async def run():
        async with aclosing(transport_class()) as transport:
            assert await status_at(transport, f"http://own.test:{upstream.port}", "a") == 200
            with pytest.raises(UnreachableError) as raised:
                await status_at(transport, f"http://unknown.test:{upstream.port}", "a")
            assert raised.value.cause == "its host name does not resolve"

    uvloop.run(run())


def test_a_host_that_has_moved_is_looked_up_again_after_one_refusal(names, upstream):
    async def run():
        async with aclosing(LlhttpTransport()) as transport:
            url = f"http://pool.test:{upstream.port}"
            names.addresses = ["127.0.0.2"]
            with pytest.raises(UnreachableError):
                await status_at(transport, url)
            names.addresses = ["127.0.0.1"]
            assert await status_at(transport, url) == 200

    uvloop.run(run())


def test_the_operators_hosts_stay_fresh_without_any_call_and_a_tenants_do_not(names, monkeypatch):
    monkeypatch.setattr(resolver, "FRESH_S", 0.01)

    async def run():
        async with aclosing(Resolver()) as hosts:
            await hosts.resolve("pool.test", None)
            await hosts.resolve("own.test", "a")
            names.addresses = ["127.0.0.2"]
            await asyncio.to_thread(eventually, lambda: names.asked.count("pool.test") > 3)
            assert [address.ip for address in await hosts.resolve("pool.test", None)] == ["127.0.0.2"]

    uvloop.run(run())
    assert names.asked.count("own.test") == 1


def test_one_tenants_answer_is_not_remembered_for_another(names):
    async def run():
        async with aclosing(Resolver()) as hosts:
            for owner in ("a", "a", "b"):
                await hosts.resolve("own.test", owner)

    uvloop.run(run())
    assert names.asked == ["own.test"] * 2


@pytest.mark.parametrize(("slow_tenants", "next_owner"), [(1, "b"), (100, None)])
def test_slow_names_of_tenants_keep_no_other_lookup_waiting(names, slow_tenants, next_owner):
    async def run():
        async with aclosing(Resolver()) as hosts:
            slow = [asyncio.create_task(hosts.resolve(f"slow{n}.test", f"t{n % slow_tenants}")) for n in range(100)]
            await asyncio.to_thread(eventually, lambda: names.asked)
            assert await hosts.resolve("quick.test", next_owner)
            assert not any(lookup.done() for lookup in slow)
            assert len(names.asked) <= min(slow_tenants, 32) + 1
            names.gate.set()
            await asyncio.gather(*slow)

    uvloop.run(run())


@pytest.mark.without("probes")
def test_a_tenants_own_host_is_looked_up_only_on_the_tenants_threads(deploy, upstream, names, monkeypatch):
    threads = set()

    def noting(host, port, *_, **__):
        if host == "own.test":
            threads.add(threading.current_thread().name.partition("_")[0])
            return names.getaddrinfo(host, port)
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (host, port))]

    monkeypatch.setattr(socket, "getaddrinfo", noting)
    account = {"api_key": {"file": "../upstream.key"}, "urls": f"http://own.test:{upstream.port}/v1"}
    gateway = deploy(upstream.url, tenants={"a": {"credentials": {"pool": account}}})
    assert gateway.chat().status_code == 200
    assert all(replica.healthy for replica in gateway.gateway.replica_pool)
    assert threads == {"tenant-lookup"}
