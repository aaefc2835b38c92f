"""Clients that abuse a gateway. Each abuse is a coroutine, which returns the statuses that it got, or `closed`."""

import asyncio
import gzip
import socket
import time
from contextlib import suppress
from functools import cache

from tests.stress.costly_inputs import CHAT, EMBEDDINGS, EXCHANGES, chat, compact, filled
from tests.support.deployment import key_of

CLOSE = "connection: close\r\n"
GZIP = "content-encoding: gzip\r\n"
HEALTH = b"GET /healthz HTTP/1.1\r\nhost: a\r\n\r\n"

# For each abuse, the answers that it must get, and those that it may. A full share of memory is a 429.
ANSWERS = {
    "connections that send nothing": ("closed", ""),
    "connections that drip their headers": ("closed", ""),
    "connections with a large, unfinished head": ("closed", ""),
    "connections that drip their bodies": ("408", "429"),
    "a refused body that never ends": ("401", ""),
    "endless headers": ("", "431 closed"),
    "pipelined requests that are never read": ("", "borne closed"),
    "a body in chunks of one byte": ("", "400 408 429"),
    "a flood of bad keys": ("401", ""),
    "a flood of bad tokens": ("401", ""),
    "a flood of small requests": ("200", "429"),
    "a flood of small, costly requests": ("200", "429"),
    "a flood at an upstream's concurrency": ("200", "429"),
    "costly bodies from a tenant over its limit": ("429", ""),
    "14 costly bodies at once": ("", "200 429"),
    "large bodies that stop short": ("", "408 429"),
    "large bodies at a stalled upstream": ("", "200 408 429"),
    "compression bombs": ("413", "429"),
    "a million empty lists": ("", "413 429"),
    "unread replies, with a concurrency of 1": ("200 429", ""),
    "unread replies": ("", "200 429"),
    "streams that are never read": ("closed", ""),
    "an upstream's endless event": ("", "502 429 200"),  # After a heartbeat, the error is an event.
    "an upstream's endless keep-alives": ("", "502 429 200"),
}


def head_of(length, tenant="hostile", more="", path=CHAT):
    key = key_of(tenant) if "." not in tenant else tenant
    return f"POST {path} HTTP/1.1\r\nhost: x\r\nx-api-key: {key}\r\n{more}content-length: {length}\r\n\r\n".encode()


def request_of(body, tenant="hostile", more="", path=CHAT):
    return head_of(len(body), tenant, more + CLOSE, path) + body


@cache
def costly_request(name, scale):
    exchange = EXCHANGES[name](scale)
    return request_of(exchange.body, exchange.tenant, path=exchange.path)


async def exchange(address, first, drip=b"", *, reads="line", then_waits_s=0):
    """Send `first`, then `drip` five times a second. It `reads` the status `line`, `all`, or `nothing`."""
    raw = socket.socket()
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    raw.setblocking(False)
    await asyncio.get_running_loop().sock_connect(raw, address)
    reader, writer = await asyncio.open_connection(sock=raw)

    async def sending():
        with suppress(OSError, RuntimeError):
            writer.write(first)
            while not writer.is_closing():
                await asyncio.sleep(0.2)
                writer.write(drip)
                await writer.drain()

    sender, said = asyncio.create_task(sending()), b""
    try:
        with suppress(OSError):
            if reads == "nothing":
                await sender
            else:
                said = await reader.readline()
                while reads == "all" and await reader.read(2**20):
                    pass
        await asyncio.sleep(then_waits_s)
    finally:
        sender.cancel()
        writer.transport.abort()
    return said.split()[1].decode() if said else "closed"


async def together(abuses):
    return " ".join(sorted({word for said in await asyncio.gather(*abuses) for word in said.split()}))


async def several(count, *args, **options):
    return await together(exchange(*args, **options) for _ in range(count))


async def flood(address, request, connections, seconds):
    """Send one request after another on each connection."""
    ends = time.monotonic() + seconds

    async def calls():
        statuses = set()
        reader, writer = await asyncio.open_connection(*address)
        while time.monotonic() < ends:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
            statuses.add(head.split()[1].decode())
        writer.close()
        return " ".join(statuses)

    return await together(calls() for _ in range(connections))


async def for_a_while(seconds, abuse):
    """Give up on an abuse that the gateway puts up with."""
    with suppress(TimeoutError):
        return await asyncio.wait_for(abuse, seconds)
    return "borne"


async def unread_replies(address, tenant, count, scale):
    request = request_of(compact({"model": "chat", "input": f"reply=base64@{scale};"}), tenant, path=EMBEDDINGS)
    return await several(count, address, request, then_waits_s=scale / 2)


async def over_the_limit(address, scale):
    await exchange(address, request_of(chat("Hello"), "limited"), reads="all")
    body = gzip.compress(chat(filled("4111 ", 46_000 * scale)))
    return await several(8, address, request_of(body, "limited", GZIP))


def kept_alive(body, tenant):
    return head_of(len(body), tenant) + body


def abuses(address, scale):
    """Return a function for each abuse, by its name. At a `scale` of 10 the default size limits are reached."""
    limit, seconds = max_body_bytes(scale), scale
    slow_head = f"POST {CHAT} HTTP/1.1\r\nx: ".encode()
    tiny_chunks = (
        head_of(0).replace(b"content-length: 0", b"transfer-encoding: chunked") + b"1\r\n \r\n" * 10**5 * scale
    )
    bomb = request_of(gzip.compress(bytes(4 * limit), 6), "bomber", GZIP)
    cards = request_of(gzip.compress(chat(filled("4111 ", 10**5 * scale))), "strict", GZIP)
    small_cards = kept_alive(chat(filled("4111 ", 30_000)), "strict")
    stalled = request_of(chat("reply=stalled;" + "x" * 315_000 * scale), "hoarder")

    def asking(name):
        return request_of(chat(f"reply={name};", stream=True))

    on_connections = {
        "connections that send nothing": lambda: several(100 * scale, address, b""),
        "connections that drip their headers": lambda: several(20 * scale, address, slow_head, b"x"),
        "connections with a large, unfinished head": lambda: several(100 * scale, address, slow_head + b"x" * 120_000),
        "connections that drip their bodies": lambda: several(10 * scale, address, head_of(10**5), b" "),
        "a refused body that never ends": lambda: exchange(address, head_of(10**9, "nobody"), b" ", reads="all"),
        "endless headers": lambda: exchange(address, slow_head, b"x" * 2**17),
        "pipelined requests that are never read": lambda: for_a_while(
            seconds, several(4, address, HEALTH * 60_000 * scale, reads="nothing")
        ),
        "a body in chunks of one byte": lambda: several(4, address, tiny_chunks + b"0\r\n\r\n"),
        "a flood of bad keys": lambda: flood(address, kept_alive(chat("Hi"), "nobody"), 20 * scale, seconds),
        "a flood of bad tokens": lambda: flood(address, kept_alive(b"", "eyJhbGciOiJSUzI1NiJ9.e30.1"), 50, seconds),
    }
    by_tenants = {
        "a flood of small requests": lambda: flood(address, kept_alive(chat("Hi"), "unheld"), 20 * scale, seconds),
        "a flood of small, costly requests": lambda: flood(address, small_cards, 10 * scale, seconds),
        "a flood at an upstream's concurrency": lambda: flood(
            address, kept_alive(chat("reply=slow;", model="limited"), "flooder"), 20 * scale, seconds
        ),
        "costly bodies from a tenant over its limit": lambda: over_the_limit(address, scale),
        "14 costly bodies at once": lambda: several(14, address, cards, reads="all"),
        "large bodies that stop short": lambda: several(8, address, head_of(limit, "hoarder") + bytes(limit - 1)),
        "large bodies at a stalled upstream": lambda: several(100, address, stalled),
        "compression bombs": lambda: several(10, address, bomb),
        "a million empty lists": lambda: exchange(address, request_of(b'{"messages": [' + b"[]," * 10**6 + b"[]]}")),
        "unread replies, with a concurrency of 1": lambda: unread_replies(address, "single", 100, scale),
        "unread replies": lambda: unread_replies(address, "unheld", 10 * scale, scale),
        "streams that are never read": lambda: several(10, address, asking("endless-text"), b"\r\n", reads="nothing"),
        "an upstream's endless event": lambda: exchange(address, asking("endless-event")),
        "an upstream's endless keep-alives": lambda: exchange(address, asking("endless-keep-alives")),
    }
    costly = {name: lambda name=name: exchange(address, costly_request(name, scale), reads="all") for name in EXCHANGES}
    return on_connections | by_tenants | costly


def max_body_bytes(scale):
    return 2**25 if scale >= 10 else 2**22


def unexpected(said_by_abuse, *, all_at_once=False):
    """Return the abuses that got an answer which they should not, or lack one that they must get."""
    wrong = {}
    for name, said in said_by_abuse.items():
        if name in EXCHANGES:
            required, allowed = "", str(EXCHANGES[name](0).status)
            if all_at_once:  # Its tenant's share or hold may be full, and the run's timeout for a body is short.
                allowed += " 408 429 502"
        else:
            required, allowed = ANSWERS[name]
            if all_at_once and "429" in allowed:  # Other abuses may have filled its tenant's share first.
                required, allowed = "", f"{required} {allowed}"
        if not set(required.split()) <= set(said.split()) <= set(f"{required} {allowed}".split()):
            wrong[name] = said
    return wrong
