"""The upstream and the quiet tenant of an abuse run. Each has a process of its own, so that no abuser slows it."""

import asyncio
import http.client
import itertools
import multiprocessing
import re
import time
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import NamedTuple

import uvloop

from cachewall_wire.server import listen, url_of
from tests.stress.costly_inputs import CHAT, REPLIES, chat, compact, completion, events, stream
from tests.support.deployment import key_of

PAUSE_S = 0.01  # between the quiet tenant's calls

_PROCESSES = multiprocessing.get_context("spawn")
_ASKED_FOR = re.compile(rb"reply=([a-z0-9-]+)(?:@(\d+))?;")
_ENDLESS = {
    "endless-event": b"data: " + b"x" * 65536,
    "endless-keep-alives": b": keep-alive\n\n",
    "endless-text": events({"choices": [{"index": 0, "delta": {"content": "x" * 65536}}]}),
}


class Call(NamedTuple):
    started: float  # on the monotonic clock
    seconds: float
    status: int | None
    replica: str  # the port that answered


@contextmanager
def _process(target, *args):
    process = _PROCESSES.Process(target=target, args=args)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


@contextmanager
def upstreams(count, scales):
    """Yield the URLs of replicas that parse no request. A prompt may choose its reply, which is else the port."""
    listeners = [listen("127.0.0.1", 0) for _ in range(count)]
    is_ready = _PROCESSES.Event()
    with _process(_serve, listeners, scales, is_ready):
        urls = [url_of(listener) + "/v1" for listener in listeners]
        for listener in listeners:
            listener.close()
        assert is_ready.wait(120)
        yield urls


def _serve(listeners, scales, is_ready):
    for name, scale in itertools.product(REPLIES, scales):  # Making one would stall the quiet tenant's.
        _costly_reply(name, scale)
    is_ready.set()

    async def serve():
        for listener in listeners:
            await asyncio.start_server(partial(_connection, listener.getsockname()[1]), sock=listener, backlog=2048)
        await asyncio.Event().wait()

    uvloop.run(serve())


async def _connection(port, reader, writer):
    with suppress(OSError, EOFError, RuntimeError):
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"content-length: (\d+)", head)
            left = int(length[1]) if length else 0
            start = end = await reader.readexactly(min(left, 2048))
            left -= len(start)
            while left:
                piece = await reader.readexactly(min(left, 65536))
                end, left = end[-2048:] + piece, left - len(piece)
            await _answer(port, head.split()[1].decode(), start + end[-2048:], writer)
    writer.close()


async def _answer(port, path, body, writer):
    is_served = not path.endswith(("/tokenize", "/count_tokens", "/input_tokens", "/metrics", "/version", "/workers"))
    asked = _ASKED_FOR.search(body) if is_served else None
    name = asked[1].decode() if asked else ""
    if name in _ENDLESS:
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
        while True:
            writer.write(_ENDLESS[name])
            await writer.drain()
            await asyncio.sleep(0.01 if len(_ENDLESS[name]) < 100 else 0)
    status, reply = 200, b'{"data":[]}'
    if not is_served:
        status = 404
    elif name in REPLIES:
        reply = _costly_reply(name, int(asked[2] or 1))
    elif path.endswith("/messages"):
        reply = compact({"content": [{"type": "text", "text": "Ready."}], "stop_reason": "end_turn"})
    elif body:
        await asyncio.sleep({"slow": 0.05, "stalled": 3}.get(name, 0))
        reply = (stream if b'"stream":true' in body else completion)(f"port {port};")
    content_type = b"text/event-stream" if reply.startswith(b"data:") else b"application/json"
    writer.write(
        b"HTTP/1.1 %d OK\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n" % (status, content_type, len(reply))
    )
    writer.write(reply)
    await writer.drain()


@cache
def _costly_reply(name, scale):
    return REPLIES[name](scale)


@contextmanager
def quiet_tenant(address, tenant="quiet"):
    """Call the gateway one request after another. Yields a function that returns the calls since it was last used."""
    ours, theirs = _PROCESSES.Pipe()

    def take_calls():
        ours.send(None)
        return ours.recv()

    with _process(_call_quietly, address, tenant, theirs):
        take_calls()
        yield take_calls


def _call_quietly(address, tenant, pipe):
    connection, calls = http.client.HTTPConnection(*address, timeout=60), []
    for number in itertools.count():
        body = chat(f"Question {number}", model="limited" if number % 4 == 3 else "chat", stream=number % 2 == 0)
        started, status, text = time.monotonic(), None, b""
        try:
            connection.request("POST", CHAT, body, {"x-api-key": key_of(tenant)})
            reply = connection.getresponse()
            text = reply.read()
            status = reply.status
        except (OSError, http.client.HTTPException):
            connection.close()
        port = re.search(rb"port (\d+);", text)
        if status == 200 and not port:
            status = None
        seconds = time.monotonic() - started
        calls.append(Call(started, seconds, status, port[1].decode() if port else ""))
        if pipe.poll(PAUSE_S):
            pipe.recv()
            pipe.send(calls)
            calls = []
