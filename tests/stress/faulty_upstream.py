"""An upstream that answers each request with its nonce, and often fails. It is written on bare sockets, for speed."""

import asyncio
import random
import re
from weakref import WeakKeyDictionary

import aiohttp
import httptools

from cachewall_wire.server import listen
from tests.support.raw_upstream import chat_reply, http_reply
from tests.support.standin import chunk, frame

USAGE = {"prompt_tokens": 17, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 8}}
NONCE = re.compile(rb"nonce_(\d+)_\d+_")
LATE = b"late_"  # before the nonce of a reply that follows its request's 504

# Of a thousand requests. The rest are answered within 4 ms.
FAULTS = {"hang": 2, "stall": 58, "cut short": 30, "reset": 30, "late": 10, "repeated": 10, "stray": 10}

_SALT = re.compile(rb'"cache_salt":"(\w+)"')
_COUNT = http_reply(b'{"count": %d}' % USAGE["prompt_tokens"])
_GATEWAY_TIMEOUT = http_reply(b'{"error": {"message": "timed out"}}', status=504)
_IDLE_TIMEOUT = http_reply(b"", status=408)
_RESTART_S = 0.05


class _Template:
    """A reply that is built once, and into which each request's text is put."""

    def __init__(self, *, stream):
        head, _, self._body = chat_reply(b'"stream":true' if stream else b"", "%s", USAGE).partition(b"\r\n\r\n")
        self._head = re.sub(rb"content-length: \d+", b"content-length: %d", head) + b"\r\n\r\n"

    def reply(self, text):
        body = self._body % text
        return self._head % len(body) + body


_WHOLE = _Template(stream=False)
_STREAM = _Template(stream=True)


class FaultyUpstream:
    """Passes whatever has no nonce, such as a probe, on to `engine`. It counts its faults in `results`."""

    def __init__(self, engine, results, seed):
        self.connections = set()
        self._engine = engine
        self._results = results
        self._rng = random.Random(seed)
        self._faults = [name for name, share in FAULTS.items() for _ in range(share)]
        self._faults += [None] * (1000 - len(self._faults))
        self._tenants_by_salt = {}
        self._before_next_reply = WeakKeyDictionary()  # by connection
        self._forwarding = set()
        self._listener = listen("127.0.0.1", 0)
        self._port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}/v1"

    async def __aenter__(self):
        self._loop = asyncio.get_running_loop()
        self._session = aiohttp.ClientSession(self._engine.root)
        await self._start()
        return self

    async def __aexit__(self, *_):
        self._stop()
        for task in self._forwarding:
            task.cancel()
        await self._session.close()

    async def restart(self):
        self._stop()
        await asyncio.sleep(_RESTART_S)
        self._listener = listen("127.0.0.1", self._port)
        await self._start()
        self._results.counts["restarts"] += 1

    def handle(self, connection, method, path, body, *, has_cookie):
        if connection in self._before_next_reply:
            self._reply(connection, self._before_next_reply.pop(connection))
        match = NONCE.search(body)
        if match is None:
            task = asyncio.create_task(self._forward(connection, method, path, body))
            self._forwarding.add(task)
            task.add_done_callback(self._forwarding.discard)
        elif path.endswith(b"/tokenize"):
            connection.write(_COUNT)
        else:
            nonce, tenant = match[0], match[1]
            if self._tenants_by_salt.setdefault(_SALT.search(body)[1], tenant) != tenant or has_cookie:
                self._results.problems["a request went upstream with another's salt or cookie"] += 1
            self._answer(connection, nonce, _STREAM if b'"stream":true' in body else _WHOLE)

    def _answer(self, connection, nonce, template):
        later, uniform = self._loop.call_later, self._rng.uniform
        fault = self._rng.choice(self._faults)
        delay_s = uniform(0, 0.004)
        match fault:
            case None:
                later(delay_s, self._reply, connection, template.reply(nonce))
            case "hang":
                later(5, self._reply, connection, template.reply(nonce))
            case "stall":
                later(uniform(0, 0.2), self._reply, connection, template.reply(nonce))
            case "cut short":
                head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nset-cookie: a=%s\r\n" % nonce
                event = frame(chunk(nonce.decode()))
                connection.write(head + b"content-length: 9999\r\n\r\n" + event + event[:60])
                later(delay_s, connection.abort)
            case "reset":
                later(delay_s, connection.abort)
            case "late":
                connection.write(_GATEWAY_TIMEOUT)
                self._reply_unasked(connection, template.reply(LATE + nonce), within_s=0.15)
            case "repeated":
                self._reply(connection, template.reply(nonce))
                self._reply_unasked(connection, template.reply(nonce), within_s=0.02)
            case "stray":  # It is unlike the reply before it, as if a proxy had sent the request twice.
                self._reply(connection, template.reply(nonce))
                stray = self._rng.choice([template.reply(b"again " + nonce), _IDLE_TIMEOUT])
                self._reply_unasked(connection, stray, within_s=0.02)
        if fault in ("late", "repeated", "stray"):
            self._results.counts[f"{fault} replies"] += 1

    def _reply_unasked(self, connection, reply, *, within_s):
        """Send one reply too many: soon, or at the worst moment, when the connection's next request has come."""
        if self._rng.random() < 0.3:
            self._loop.call_later(self._rng.uniform(0, within_s), self._reply, connection, reply)
        else:
            self._before_next_reply[connection] = reply

    def _reply(self, connection, reply):
        if connection.write(reply):
            self._results.counts["answered upstream"] += 1

    async def _forward(self, connection, method, path, body):
        async with self._session.request(method.decode(), path.decode(), data=body or None) as reply:
            connection.write(http_reply(await reply.read(), reply.status, reply.content_type))

    async def _start(self):
        self._server = await self._loop.create_server(lambda: _Connection(self), sock=self._listener, backlog=2048)

    def _stop(self):
        self._server.close()
        for connection in list(self.connections):
            connection.abort()


class _Connection(asyncio.Protocol):
    def __init__(self, upstream):
        self._upstream = upstream
        self._parser = httptools.HttpRequestParser(self)
        self._path = self._body = b""
        self._has_cookie = False

    def write(self, data):
        """Write unless the connection is gone, and return whether it was there."""
        if self._transport.is_closing():
            return False
        self._transport.write(data)
        return True

    def abort(self):
        self._transport.abort()

    def connection_made(self, transport):
        self._transport = transport
        self._upstream.connections.add(self)

    def connection_lost(self, _):
        self._upstream.connections.discard(self)
        del self._parser

    def data_received(self, data):
        if b"\r\ncookie:" in data:
            self._has_cookie = True
        self._parser.feed_data(data)

    def on_url(self, path):
        self._path += path

    def on_body(self, body):
        self._body += body

    def on_message_complete(self):
        self._upstream.handle(self, self._parser.get_method(), self._path, self._body, has_cookie=self._has_cookie)
        self._path = self._body = b""
