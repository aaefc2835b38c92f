"""Hostile clients and upstreams, all at once, while a well-behaved tenant goes on calling."""

import asyncio
import gzip
import json
import socket
import time
from contextlib import ExitStack, suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
import psutil
import uvloop

from tests.support.deployment import HELLO, Deployment, key_of
from tests.support.standin import StandIn, answer, chunk, frame, open_stream

PATH = "/v1/chat/completions"
GIVE_UP_S = 150


class Ending(NamedTuple):
    said: str  # the status or the error's code, or `closed`
    seconds: float


async def hostile_upstream(request, body):
    endless = {
        "one endless event": b"data: " + b"x" * 65536,
        "endless keep-alives": b": keep-alive\n\n",
        "endless text": frame(chunk("x" * 65536)),
    }
    piece = next((piece for words, piece in endless.items() if words in str(body)), None)
    if piece is None:
        return await answer(request, body)
    response = await open_stream(request)
    for _ in range(100 * GIVE_UP_S):
        await response.write(piece)
        await asyncio.sleep(0.01 if len(piece) < 100 else 0)
    return response


def head_of(length, key=None, more=""):
    headers = f"host: x\r\nx-api-key: {key or key_of('hostile')}\r\n{more}content-length: {length}"
    return f"POST {PATH} HTTP/1.1\r\n{headers}\r\n\r\n".encode()


def request_of(body, **options):
    body = body if isinstance(body, bytes) else json.dumps({"model": "chat", **body}).encode()
    return head_of(len(body), **options) + body


def asking(text):
    return request_of({"messages": [{"role": "user", "content": text}], "stream": True}, more="connection: close\r\n")


async def exchange(address, first, drip=b"", *, reads=True, until_closed=False):
    """Send `first`, then `drip` five times a second. Gives the reply's status, or `closed` if there is none."""
    raw = socket.socket()
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    raw.connect(address)
    reader, writer = await asyncio.open_connection(sock=raw)
    writer.write(first)

    async def dripping():
        with suppress(OSError):
            while not writer.is_closing():
                await asyncio.sleep(0.2)
                writer.write(drip)
                await writer.drain()

    sending, said = asyncio.create_task(dripping()), b""
    try:
        with suppress(OSError):
            if not reads:
                await sending
            else:
                said = await reader.readline()
                while until_closed and await reader.read(65536):
                    pass
    finally:
        sending.cancel()
        writer.transport.abort()
    return said.split()[1].decode() if said else "closed"


async def flood(address):
    statuses = set()
    async with aiohttp.ClientSession(f"http://{address[0]}:{address[1]}") as session:

        async def guess(number):
            key = f"cw_{number:043}" if number % 2 else f"eyJhbGciOiJSUzI1NiJ9.e30.{number}"
            async with session.post(PATH, json={"messages": HELLO}, headers={"x-api-key": key}) as reply:
                statuses.add(str(reply.status))

        for start in range(0, 3000, 50):
            await asyncio.gather(*map(guess, range(start, start + 50)))
    return " ".join(sorted(statuses))


async def several(count, *args, **options):
    return " ".join(sorted(set(await asyncio.gather(*(exchange(*args, **options) for _ in range(count))))))


def attacks(address, limit):
    bomb = gzip.compress(bytes(2**27), 6)
    return {
        "200 connections that send nothing": several(200, address, b""),
        "200 that drip their headers": several(200, address, f"POST {PATH} HTTP/1.1\r\nx: ".encode(), b"x"),
        "100 that drip their bodies": several(100, address, head_of(10**6), b" "),
        "a refused body that never ends": exchange(address, head_of(10**9, "wrong"), b" ", until_closed=True),
        "endless headers": exchange(address, f"POST {PATH} HTTP/1.1\r\nx: ".encode(), b"x" * 2**17),
        "8 large bodies that stop short": several(8, address, head_of(limit, key_of("hoarder")) + bytes(limit - 1)),
        "10 readers that never read": several(10, address, asking("endless text"), b"\r\n", reads=False),
        "10 compression bombs": several(
            10, address, request_of(bomb, key=key_of("bomber"), more="content-encoding: gzip\r\n")
        ),
        "a million empty lists": exchange(address, request_of(b'{"messages": [' + b"[]," * 10**6 + b"[]]}")),
        "an upstream's endless event": exchange(address, asking("one endless event")),
        "an upstream's endless keep-alives": exchange(address, asking("endless keep-alives")),
        "3,000 bad credentials": flood(address),
    }


async def besiege(url, limit):
    address, statuses, slowest = (urlsplit(url).hostname, urlsplit(url).port), [], 0

    async def timed(attack):
        started = time.monotonic()
        with suppress(TimeoutError):
            return Ending(await asyncio.wait_for(attack, GIVE_UP_S), time.monotonic() - started)
        return Ending("never refused", GIVE_UP_S)

    running = {name: asyncio.create_task(timed(attack)) for name, attack in attacks(address, limit).items()}
    async with aiohttp.ClientSession(headers={"x-api-key": key_of("good")}) as session:
        while not all(task.done() for task in running.values()):
            started = time.monotonic()
            async with session.post(url + PATH, json={"model": "chat", "messages": HELLO}) as reply:
                statuses.append(reply.status)
            slowest = max(slowest, time.monotonic() - started)
            await asyncio.sleep(0.02)
    return {name: task.result() for name, task in running.items()}, statuses, slowest


def run(folder, altered=None, limit=2**25):
    """How each attack ended, the well-behaved tenant's statuses and its slowest call, and the gateway's memory."""
    with ExitStack() as stack:
        upstream = stack.enter_context(StandIn(hostile_upstream))
        deployment = Deployment(
            folder,
            upstream.url,
            tenants={name: {} for name in ("good", "hostile", "hoarder", "bomber")},
            upstream={"timeouts": {"first_byte_seconds": 10}, "retries": 0},
            quick_hold=True,
        )
        deployment.write_settings(max_body_bytes=limit)
        gateway = stack.enter_context(deployment.serving(altered=altered))
        return *uvloop.run(besiege(gateway.url, limit)), psutil.Process(gateway.process.pid).memory_info().rss / 1e6
