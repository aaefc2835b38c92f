"""One worker at its extremes: 5,000 open streams, bodies up to the limit, and a stream beside a huge request."""

import asyncio
import gzip
import json
import resource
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
from benchmarks.gateway_speed import body_of
from benchmarks.machine import describe
from tests.support.deployment import key_of
from tests.support.standin import StandIn, chunk, frame, open_stream

STREAMS = 5000
PATH = "/v1/chat/completions"
HUGE = {
    "prose": lambda: body_of(28_000),
    "prose, gzipped": lambda: gzip.compress(body_of(28_000).encode(), 1),
    "100,000 short turns": lambda: json.dumps(
        {"model": "chat", "messages": [{"role": "user", "content": "x" * 260}] * 100_000}
    ),
    "ten million empty lists": lambda: '{"model": "chat", "messages": [' + "[]," * 10**7 + "[]]}",
}


@contextmanager
def gateway_for(target: str):
    with ExitStack() as stack:
        yield peers.cachewall(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())), target)


def post(gateway: peers.Running, body: str | bytes) -> int:
    headers = {"x-api-key": key_of("t1")} | ({"content-encoding": "gzip"} if isinstance(body, bytes) else {})
    return httpx.post(gateway.url + PATH, content=body, headers=headers, timeout=120).status_code


def peak_megabytes(gateway: peers.Running) -> float:
    return int(Path(f"/proc/{gateway.pids[0]}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


async def open_streams(gateway: peers.Running) -> None:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), headers={"x-api-key": key_of("t0")}
    ) as session:
        body, replies = body_of(1, stream=True), []
        for _ in range(STREAMS // 250):
            replies += await asyncio.gather(*(session.post(gateway.url + PATH, data=body) for _ in range(250)))
        await asyncio.sleep(10)
        megabytes = gateway.megabytes()
        whole = sum([(await reply.read()).endswith(b"[DONE]\n\n") for reply in replies])
    print(f"{STREAMS} open streams, each with an event a second: {megabytes:.0f} MB; {whole} ended whole")


def growth(target: str) -> None:
    for size in (1, 4, 16, 28):
        with gateway_for(target) as gateway:
            body, idle, before = body_of(1000 * size), peak_megabytes(gateway), gateway.cpu_seconds()
            assert [post(gateway, body) for _ in range(10)] == [200] * 10
            cpu_ms, size = 100 * (gateway.cpu_seconds() - before), len(body) / 1e6
            memory = (peak_megabytes(gateway) - idle) / size
            print(f"A body of {size:4.1f} MB: {cpu_ms / size:.1f} ms of CPU and {memory:.1f} MB for each MB")


def neighbours() -> None:
    """The upstream ticks every 10 ms, and the longest pause in that stream is the other tenant's doing."""

    async def ticking(request, body):
        response = await open_stream(request)
        for _ in range(30_000):
            await response.write(frame(chunk("tick")))
            await asyncio.sleep(0.01)

    bodies, ticks, stop = {name: make() for name, make in HUGE.items()}, [], threading.Event()
    with ExitStack() as stack:
        folder, ticker = Path(stack.enter_context(tempfile.TemporaryDirectory())), stack.enter_context(StandIn(ticking))
        gateway = peers.cachewall(stack, folder, peers.upstream(stack, folder) + "/whole/v1", own_url=ticker.url)

        def listen() -> None:
            options = {"content": body_of(1, stream=True), "headers": {"x-api-key": key_of("t0")}}
            with httpx.stream("POST", gateway.url + PATH, **options) as reply:
                for _ in reply.iter_raw():
                    ticks.append(time.perf_counter())
                    if stop.is_set():
                        return

        (listener := threading.Thread(target=listen)).start()
        for name, body in bodies.items():
            time.sleep(1)
            first, status = len(ticks) - 1, post(gateway, body)
            time.sleep(0.3)
            pause = max(later - earlier for earlier, later in pairwise(ticks[first:]))
            print(f"Beside 30 MB of {name} (status {status}), a stream's longest pause is {1000 * pause:.0f} ms")
        stop.set()
        listener.join()


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(describe())
    with ExitStack() as stack:
        upstream = peers.upstream(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        with gateway_for(f"{upstream}/slow/v1") as gateway:
            uvloop.run(open_streams(gateway))
        growth(f"{upstream}/whole/v1")
    neighbours()


if __name__ == "__main__":
    main()
