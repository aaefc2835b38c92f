"""Out of descriptors, the gateway blames itself and not its upstream."""

import asyncio
import resource
from contextlib import aclosing, contextmanager

import pytest
import uvloop

from cachewall.isolation.engine_reader import read_replica
from cachewall.probes.client import new_partition
from cachewall.upstreams.capacity import EngineServer
from cachewall.upstreams.httpx_transport import HttpxTransport
from cachewall.upstreams.llhttp_transport import LlhttpTransport
from cachewall.upstreams.transport import CONTROL_TIMEOUTS, Endpoint, OwnTroubleError, gateway_is_short
from tests.support.servers import eventually


@contextmanager
def no_free_descriptor(pid=0):
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("transport_class", [LlhttpTransport, HttpxTransport])
@pytest.mark.parametrize("start", ["http://127.0.0.1", "http://localhost", "https://127.0.0.1"])
@pytest.mark.parametrize("owner", [None, "a"])
def test_both_transports_name_the_trouble_as_the_gateways_own(upstream, transport_class, start, owner):
    async def call(transport, url):
        endpoint = Endpoint(url, owner=owner)
        async with transport.send_for(new_partition(), endpoint, "GET", "/health", {}, None, CONTROL_TIMEOUTS) as reply:
            return reply.status

    async def run():
        async with aclosing(transport_class()) as transport:
            await call(transport, upstream.root)
            await asyncio.to_thread(int)
            with no_free_descriptor(), pytest.raises(OwnTroubleError) as raised:
                await call(transport, f"{start}:{upstream.port}")
            assert raised.value.cause.startswith("the gateway is out of file descriptors")
            assert await call(transport, f"http://localhost:{upstream.port}") == 200

    uvloop.run(run())


@pytest.mark.slow
def test_a_healthy_replica_is_not_marked_down_or_blamed(write, upstream):
    deployment = write(upstream.url, settings={"admin": {"listen": "127.0.0.1:0", "token": {"file": "admin.token"}}})
    with deployment.serving() as gateway:
        assert gateway.chat("a").status_code == 200
        with no_free_descriptor(gateway.process.pid):
            eventually(lambda: "for a reason of its own" in gateway.log.read_text())  # from a health check
            reply = gateway.chat("b")
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "overloaded")
        assert reply.headers["retry-after"]
        assert gateway.chat("b").status_code == 200
        assert "cachewall_upstream_failures_total{" not in gateway.admin("/metrics").text
    assert "out of file descriptors" in gateway.log.read_text()
    assert "a replica is down" not in gateway.log.read_text()


def test_a_worker_that_the_gateway_could_not_call_does_not_count_as_gone(deploy, start_engine, monkeypatch):
    front, worker = start_engine(), start_engine()
    gateway = deploy({"url": front.url, "workers": [worker.root]})
    route = gateway.gateway.snapshot.shared_routes[0]
    replica = gateway.gateway.replica_pool.replicas(route)[0]
    previous = gateway.gateway.isolation.engines.capacity(route, replica)
    page = EngineServer.page

    async def short_at_the_worker(server, *args):
        if server.endpoint.url == worker.root:
            raise gateway_is_short("out of file descriptors")
        return await page(server, *args)

    monkeypatch.setattr(EngineServer, "page", short_at_the_worker)
    with pytest.raises(OwnTroubleError):
        gateway.run(read_replica(gateway.gateway.upstream_client, route, replica, previous))
