"""Measure what it costs to keep upstream connections apart by partition, against a pool that all tenants share.

nginx is the upstream, over plain HTTP and over TLS. The tenants call in rotation, which is the worst order for a pool.
The gateways take turns within each round, and a figure is the median over the rounds.
"""

import argparse
import asyncio
import os
import ssl
import statistics
import tempfile
import time
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack, aclosing
from itertools import cycle, islice
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import trustme
import uvloop

from benchmarks import gateway_peers as peers
from benchmarks.gateway_speed import CHAT_PATH, chat_body
from benchmarks.machine import allow_many_connections, describe
from cachewall.config.settings import Timeouts
from cachewall.upstreams.idle_pool import MAX_IDLE_CONNECTIONS
from cachewall.upstreams.llhttp_transport import LlhttpTransport
from cachewall.upstreams.transport import Endpoint
from cachewall.walls.partition import Partition
from tests.stress.traffic import ClientConnection
from tests.support.deployment import Caller, Deployment, key_of
from tests.support.servers import free_port

TENANT_COUNTS = (1, 200, 5000)
CALLERS = 32
LARGE_BODY_BYTES = 32 * 2**20
HANDSHAKES_AT_ONCE = 500


def start_upstream(stack: ExitStack, folder: Path) -> dict[str, str]:
    """Start nginx, have this process and its children trust it, and return its URL for each scheme."""
    authority = trustme.CA(key_type=trustme.KeyType.RSA)
    certificate = authority.create_child_ca(key_type=trustme.KeyType.RSA).issue_cert("localhost")
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    os.environ["SSL_CERT_FILE"] = str(folder / "ca.pem")
    tls_port = free_port()
    tls = f"""
        listen 127.0.0.1:{tls_port} ssl backlog=8192; ssl_protocols TLSv1.3;
        ssl_certificate {folder}/server.pem; ssl_certificate_key {folder}/server.pem;"""
    plain_url = peers.start_upstream(stack, folder, directives=tls)
    return {"plain": f"{plain_url}/whole/v1", "TLS": f"https://localhost:{tls_port}/whole/v1"}


def start_gateway(stack: ExitStack, folder: Path, upstream_url: str, altered: str | None) -> Caller:
    """Start a gateway that has the most tenants of any case."""
    policies = {f"t{number}": {"limits": peers.LIMITS} for number in range(max(TENANT_COUNTS))}
    deployment = Deployment(folder, upstream_url, tenants=policies, without=("hold", "probes"))
    return stack.enter_context(deployment.serving(altered=altered))


async def send_requests(gateway: Caller, tenants: Iterator[int]) -> None:
    """Send a 1 KB chat as each of `tenants`."""
    address = urlsplit(gateway.url)
    body = chat_body(1)

    async def call_in_turn() -> None:
        loop = asyncio.get_running_loop()
        _, connection = await loop.create_connection(ClientConnection, address.hostname, address.port)
        for tenant in tenants:
            head = f"POST {CHAT_PATH} HTTP/1.1\r\nx-api-key: {key_of(f't{tenant}')}\r\ncontent-length: {len(body)}"
            await connection.exchange(f"{head}\r\n\r\n{body}".encode(), patience_s=60)
            assert b"lazy dog" in connection.received, connection.received
        connection.transport.close()

    await asyncio.gather(*(call_in_turn() for _ in range(CALLERS)))


def cpu_ms_per_request(gateway: Caller, tenants: Iterator[int], requests: int) -> float:
    """Send requests as the next tenants in rotation, and return the gateway's processor time for each."""
    process = psutil.Process(gateway.process.pid)
    before_s = sum(process.cpu_times()[:2])
    uvloop.run(send_requests(gateway, islice(tenants, requests)))
    return 1000 * (sum(process.cpu_times()[:2]) - before_s) / requests


def compare_pools(scheme: str, upstream_url: str, folder: Path, rounds: int, requests: int) -> None:
    """Print a row of the table for each number of tenants."""
    with ExitStack() as stack:
        apart = start_gateway(stack, folder / "apart", upstream_url, altered=None)
        shared = start_gateway(stack, folder / "shared", upstream_url, altered="shared-pool")
        for tenant_count in TENANT_COUNTS:
            rotations = {gateway: cycle(range(tenant_count)) for gateway in (shared, apart)}
            times_ms = {apart: [], shared: []}
            for gateway, tenants in rotations.items():  # Fill the pool.
                cpu_ms_per_request(gateway, tenants, min(MAX_IDLE_CONNECTIONS, tenant_count) + 4 * CALLERS)
            process = psutil.Process(apart.process.pid)
            port = urlsplit(upstream_url).port
            idle = [one for one in process.net_connections() if one.raddr and one.raddr.port == port]
            for _ in range(rounds):
                for gateway, tenants in rotations.items():
                    times_ms[gateway].append(cpu_ms_per_request(gateway, tenants, requests))

            ratios = [ours / theirs for ours, theirs in zip(times_ms[apart], times_ms[shared], strict=True)]
            added_bytes = process.memory_info().rss - psutil.Process(shared.process.pid).memory_info().rss
            print(
                f"| {scheme} | {tenant_count} | {statistics.median(times_ms[shared]):.2f} "
                f"| {statistics.median(times_ms[apart]):.2f} "
                f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
                f"| {len(idle)} | {added_bytes / 1e6:.0f} |",
                flush=True,
            )


async def longest_turn_ms(work: Awaitable[object]) -> float:
    """Run `work`, and return the most processor time that the event loop spent between two of its turns."""
    task = asyncio.ensure_future(work)
    longest_s = 0.0
    while not task.done():
        before_s = time.thread_time()
        await asyncio.sleep(0.001)
        longest_s = max(longest_s, time.thread_time() - before_s)
    task.result()
    return 1000 * longest_s


async def measure_pauses(upstream_url: str) -> None:
    """Print how long a large body and a burst of handshakes hold the event loop, beside the event loop's own TLS."""
    address = urlsplit(upstream_url)
    context = ssl.create_default_context()
    large_body = bytes(LARGE_BODY_BYTES)

    async def call(tenant: str, body: bytes) -> None:
        request = (Endpoint(upstream_url), "POST", "/chat/completions", {}, body, Timeouts(connect_seconds=60))
        async with transport.send_for(Partition.single_use(tenant), *request) as response:
            assert b"lazy dog" in await response.body()

    async def call_on_the_loop(_: str, body: bytes) -> None:
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", address.port, ssl=context, server_hostname="localhost"
        )
        writer.writelines([b"POST /whole/ HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n" % len(body), body])
        await reader.readuntil(b"lazy dog")
        writer.transport.abort()

    async with aclosing(LlhttpTransport()) as transport:
        await call("first", b"")
        for name, send in (("the gateway's TLS", call), ("uvloop's own TLS", call_on_the_loop)):
            body_ms = await longest_turn_ms(send("large", large_body))
            burst_ms = await longest_turn_ms(asyncio.gather(*(send(f"t{n}", b"") for n in range(HANDSHAKES_AT_ONCE))))
            print(
                f"With {name}, the event loop's longest turn is {body_ms:.0f} ms for a body of 32 MiB, "
                f"and {burst_ms:.0f} ms for {HANDSHAKES_AT_ONCE} new connections at once"
            )


def main() -> None:
    """Run both measurements."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=1000, help="in each round")
    options = parser.parse_args()
    allow_many_connections()
    print(f"{describe()}, {ssl.OPENSSL_VERSION}")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        urls = start_upstream(stack, folder)
        uvloop.run(measure_pauses(urls["TLS"]))
        print("| Upstream | Tenants | Shared, ms | Apart, ms | Ratio | Idle connections | More memory, MB |")
        for scheme, url in urls.items():
            compare_pools(scheme, url, folder / scheme, options.rounds, options.requests)


if __name__ == "__main__":
    main()
