"""Measure one worker at its extremes: 5,000 open streams, the largest bodies, and a stream beside a huge request."""

import asyncio
import gzip
import json
import re
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

import aiohttp
import httpx
import uvloop

from benchmarks import gateway_peers as peers
from benchmarks.gateway_speed import CHAT_PATH, chat_body
from benchmarks.machine import allow_many_connections, describe
from tests.support.deployment import key_of
from tests.support.standin import StandIn, chunk, frame, open_stream

STREAMS = 5000
STREAMS_OPENED_AT_ONCE = 250
BODY_MEGABYTES = (1, 4, 16, 28)
REQUESTS_OF_EACH_SIZE = 10
TICK_S = 0.01


@contextmanager
def fresh_gateway(upstream_url: str, **options):
    """Run a new gateway, so that its peak memory is that of one measurement."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        yield peers.start_cachewall(stack, folder, upstream_url, **options)


def post(gateway: peers.RunningServer, body: str | bytes) -> int:
    """Send a body as the second tenant, and return the status. A body in bytes is taken to be gzipped."""
    headers = {"x-api-key": key_of("t1")}
    if isinstance(body, bytes):
        headers["content-encoding"] = "gzip"
    return httpx.post(gateway.url + CHAT_PATH, content=body, headers=headers, timeout=120).status_code


def peak_megabytes(gateway: peers.RunningServer) -> float:
    """Return the most memory that the gateway has had resident so far."""
    status = Path(f"/proc/{gateway.pids[0]}/status").read_text()
    kibibytes = int(re.search(r"VmHWM:\s*(\d+)", status)[1])
    return kibibytes * 1024 / 1e6


async def measure_open_streams(gateway: peers.RunningServer) -> None:
    """Print the gateway's memory while it relays thousands of slow streams."""
    body = chat_body(1, stream=True)
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, headers={"x-api-key": key_of("t0")}) as session:
        replies = []
        while len(replies) < STREAMS:
            batch = [session.post(gateway.url + CHAT_PATH, data=body) for _ in range(STREAMS_OPENED_AT_ONCE)]
            replies += await asyncio.gather(*batch)
        await asyncio.sleep(10)
        megabytes = gateway.megabytes()

        complete = 0
        for reply in replies:
            events = await reply.read()
            if events.endswith(b"[DONE]\n\n"):
                complete += 1
    print(f"{STREAMS} open streams, each with an event a second: {megabytes:.0f} MB; {complete} ended whole")


def measure_large_body(upstream_url: str, kilobytes: int) -> None:
    """Print the processor time and the memory that a request takes for each megabyte of its body."""
    body = chat_body(kilobytes)
    body_mb = len(body) / 1e6
    with fresh_gateway(upstream_url) as gateway:
        idle_mb = peak_megabytes(gateway)
        cpu_before_s = gateway.cpu_seconds()
        for _ in range(REQUESTS_OF_EACH_SIZE):
            status = post(gateway, body)
            assert status == 200
        cpu_ms = 1000 * (gateway.cpu_seconds() - cpu_before_s) / REQUESTS_OF_EACH_SIZE
        added_mb = peak_megabytes(gateway) - idle_mb
    print(f"A body of {body_mb:4.1f} MB: {cpu_ms / body_mb:.1f} ms of CPU and {added_mb / body_mb:.1f} MB for each MB")


def huge_bodies() -> dict[str, str | bytes]:
    """Return bodies of about 30 MB, each costly in a different way."""
    prose = chat_body(28_000)
    short_turns = [{"role": "user", "content": "x" * 260}] * 100_000
    return {
        "prose": prose,
        "prose, gzipped": gzip.compress(prose.encode(), compresslevel=1),
        "100,000 short turns": json.dumps({"model": "chat", "messages": short_turns}),
        "ten million empty lists": '{"model": "chat", "messages": [' + "[]," * 10**7 + "[]]}",
    }


async def send_ticks(request, body):
    """Answer with a stream that has an event every `TICK_S`."""
    response = await open_stream(request)
    for _ in range(30_000):
        await response.write(frame(chunk("tick")))
        await asyncio.sleep(TICK_S)


def record_ticks(gateway: peers.RunningServer, arrivals: list[float], stop: threading.Event) -> None:
    """Read the first tenant's stream until `stop` is set, and note when each piece of it arrives."""
    body = chat_body(1, stream=True)
    with httpx.stream("POST", gateway.url + CHAT_PATH, content=body, headers={"x-api-key": key_of("t0")}) as reply:
        for _ in reply.iter_raw():
            arrivals.append(time.perf_counter())
            if stop.is_set():
                return


def measure_pauses(upstream_url: str) -> None:
    """Print the longest pause in one tenant's steady stream while another tenant sends a huge request."""
    bodies = huge_bodies()
    arrivals = []
    stop = threading.Event()
    with StandIn(send_ticks) as ticker, fresh_gateway(upstream_url, first_tenants_url=ticker.url) as gateway:
        reader = threading.Thread(target=record_ticks, args=(gateway, arrivals, stop))
        reader.start()
        for name, body in bodies.items():
            time.sleep(1)
            last_before = len(arrivals) - 1
            status = post(gateway, body)
            time.sleep(0.3)
            pause_s = max(later - earlier for earlier, later in pairwise(arrivals[last_before:]))
            print(f"Beside 30 MB of {name} (status {status}), a stream's longest pause is {1000 * pause_s:.0f} ms")
        stop.set()
        reader.join()


def main() -> None:
    """Run the three measurements."""
    allow_many_connections()
    print(describe())
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        nginx_url = peers.start_upstream(stack, folder)
        with fresh_gateway(f"{nginx_url}/slow/v1") as gateway:
            uvloop.run(measure_open_streams(gateway))
        for megabytes in BODY_MEGABYTES:
            measure_large_body(f"{nginx_url}/whole/v1", 1000 * megabytes)
        measure_pauses(f"{nginx_url}/whole/v1")


if __name__ == "__main__":
    main()
