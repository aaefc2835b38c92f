"""How late held streams leave when 2,000 are held at once, as their client sees it."""

import asyncio
import gc
import json
import resource
import statistics
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.machine import describe
from cachewall.walls.timing import most_dither
from tests.support.deployment import HELLO, Deployment, key_of
from tests.support.standin import chunk, frame

STREAMS, DEADLINE_S, RAMP_S = 2000, 16, 12
CHUNKS, GAP_S = 5, 0.5
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n"


async def measure(folder: Path) -> None:
    dispatched, written, late, peak = {}, {}, [], [0, 0]

    async def upstream(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if head.startswith(b"POST"):
            body = await reader.readexactly(int(head.lower().partition(b"content-length: ")[2].split()[0]))
            written[number := json.loads(body)["seed"]] = []
            writer.write(HEAD)
            for left in reversed(range(CHUNKS)):
                writer.write(frame(chunk("word", finish=None if left else "stop")))
                written[number].append(time.monotonic())
                await asyncio.sleep(GAP_S * bool(left))
        writer.close()

    async def client(number: int, port: int) -> None:
        await asyncio.sleep(RAMP_S * number / STREAMS)
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        body = json.dumps({"model": "chat", "messages": HELLO, "stream": True, "seed": number})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nx-api-key: {key_of('a')}\r\ncontent-length: {len(body)}"
        writer.write(f"{head}\r\n\r\n{body}".encode())
        dispatched[number] = time.monotonic()  # sooner than the gateway's, so its own delay counts as late
        peak[0] += 1
        peak[1] = max(peak)
        for at in range(CHUNKS):
            await reader.readuntil(b'"word"')
            late.append(time.monotonic() - (dispatched[number] + DEADLINE_S + written[number][at] - written[number][0]))
        peak[0] -= 1
        writer.close()

    server = await asyncio.start_server(upstream, "127.0.0.1", 0, backlog=STREAMS)
    models = {"chat": {"upstream": "pool", "deadlines": {"tokens": 1000, "seconds": DEADLINE_S}}}
    tenants = {"a": {"timing": "always", "limits": {"concurrency": STREAMS}}}
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
    with Deployment(folder, url, kind="generic", tenants=tenants, settings={"models": models}).serving() as gateway:
        await asyncio.gather(*(client(number, int(gateway.url.rpartition(":")[2])) for number in range(STREAMS)))
    marks = statistics.quantiles(late, n=100)
    dither_ms = most_dither(DEADLINE_S) * 1000
    print(describe())
    print(f"{peak[1]} streams open at once. After the deadline, with 0 to {dither_ms:.0f} ms of dither included:")
    figures = {"least": min(late), "median": marks[49], "p99": marks[98], "most": max(late)}
    print(", ".join(f"{name} {seconds * 1000:.1f} ms" for name, seconds in figures.items()))


if __name__ == "__main__":
    gc.disable()  # so that the pauses measured are the gateway's
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with tempfile.TemporaryDirectory() as name:
        uvloop.run(measure(Path(name)))
