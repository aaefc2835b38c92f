"""Measure how late the chunks of held streams reach their clients when 2,000 streams are held at once.

The clients and the upstream speak HTTP by hand, so that they take little of the machine from the gateway.
"""

import asyncio
import gc
import json
import re
import statistics
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import uvloop

from benchmarks.machine import allow_many_connections, describe
from cachewall.walls.timing import most_dither
from tests.support.deployment import HELLO, Deployment, key_of
from tests.support.standin import chunk, frame

STREAMS = 2000
RAMP_S = 12  # over which the streams are opened; less than the deadline, so that all are held at once
DEADLINE_S = 16
CHUNKS = 5
CHUNK_GAP_S = 0.5
REPLY_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n"


class Experiment:
    """The two ends of every stream. A request carries its stream's number as its `seed`."""

    def __init__(self) -> None:
        self.lateness_s: list[float] = []
        self.most_open_streams = 0
        self._open_streams = 0
        self._written_at: dict[int, list[float]] = {}  # by stream: when the upstream wrote each chunk

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer one request as the upstream, and note when each chunk was written."""
        head = await reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"POST"):
            writer.close()
            return
        body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head.lower())[1]))
        written_at = []
        self._written_at[json.loads(body)["seed"]] = written_at

        writer.write(REPLY_HEAD)
        for _ in range(CHUNKS - 1):
            writer.write(frame(chunk("word")))
            written_at.append(time.monotonic())
            await asyncio.sleep(CHUNK_GAP_S)
        writer.write(frame(chunk("word", finish="stop")))
        written_at.append(time.monotonic())
        writer.close()

    async def call(self, stream_number: int, port: int) -> None:
        """Send one request as a client, and note how long after its due time each chunk arrives."""
        await asyncio.sleep(RAMP_S * stream_number / STREAMS)
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        body = json.dumps({"model": "chat", "messages": HELLO, "stream": True, "seed": stream_number})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nx-api-key: {key_of('a')}\r\ncontent-length: {len(body)}"
        writer.write(f"{head}\r\n\r\n{body}".encode())
        # The gateway starts its own clock a little later, so the time that it takes to read the request counts as late.
        first_due_at = time.monotonic() + DEADLINE_S

        self._open_streams += 1
        self.most_open_streams = max(self.most_open_streams, self._open_streams)
        for index in range(CHUNKS):
            await reader.readuntil(b'"word"')
            written_at = self._written_at[stream_number]
            due_at = first_due_at + written_at[index] - written_at[0]
            self.lateness_s.append(time.monotonic() - due_at)
        self._open_streams -= 1
        writer.close()


async def run_streams(folder: Path) -> Experiment:
    """Send every stream through a gateway that holds them all to one fixed deadline."""
    experiment = Experiment()
    upstream = await asyncio.start_server(experiment.answer, "127.0.0.1", 0, backlog=STREAMS)
    upstream_url = f"http://127.0.0.1:{upstream.sockets[0].getsockname()[1]}/v1"
    models = {"chat": {"upstream": "pool", "deadlines": {"tokens": 1000, "seconds": DEADLINE_S}}}
    tenants = {"a": {"timing": "always", "limits": {"concurrency": STREAMS}}}
    deployment = Deployment(
        folder, upstream_url, kind="generic", tenants=tenants, settings={"models": models}, without=("probes",)
    )
    with deployment.serving() as gateway:
        port = urlsplit(gateway.url).port
        await asyncio.gather(*(experiment.call(number, port) for number in range(STREAMS)))
    return experiment


def main() -> None:
    """Run the streams, and print how late their chunks were."""
    gc.disable()  # so that the pauses which are measured are the gateway's
    allow_many_connections()
    with tempfile.TemporaryDirectory() as folder:
        experiment = uvloop.run(run_streams(Path(folder)))

    lateness_s = experiment.lateness_s
    percentiles = statistics.quantiles(lateness_s, n=100)
    figures = {"least": min(lateness_s), "median": percentiles[49], "p99": percentiles[98], "most": max(lateness_s)}
    dither_ms = most_dither(DEADLINE_S) * 1000
    print(describe())
    print(f"{experiment.most_open_streams} streams open at once.")
    print(f"After the deadline, with a random delay of 0 to {dither_ms:.0f} ms included:")
    print(", ".join(f"{name} {seconds * 1000:.1f} ms" for name, seconds in figures.items()))


if __name__ == "__main__":
    main()
