"""A scripted upstream on a real socket, for providers that cannot run here and for faults."""

import asyncio
import json
import ssl
import threading
from contextlib import asynccontextmanager
from typing import NamedTuple

from aiohttp import web

from cachewall_wire.server import listen, url_of
from tests.support.servers import on_thread

PROBE_HEADER = "x-test-probe"
USAGE = {
    "prompt_tokens": 100,
    "completion_tokens": 2,
    "total_tokens": 102,
    "prompt_tokens_details": {"cached_tokens": 64},
}


class Seen(NamedTuple):
    path: str
    headers: dict
    body: dict
    raw: bytes
    peer: tuple


def chunk(content=None, finish=None, **more):
    delta = {} if content is None else {"content": content}
    return {"id": "up-1", "created": 1, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **more}


def completion(content="Ready.", **more):
    choice = {"index": 0, "message": {"role": "assistant", "content": content}, "finish_reason": "stop"}
    return {"id": "up-1", "created": 1, "model": "served", "choices": [choice], "usage": USAGE, **more}


def frame(event):
    if isinstance(event, bytes):
        return event
    return f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()


def events_of(text):
    data = [line[6:] for line in text.splitlines() if line.startswith("data: ")]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


async def open_stream(request, *events, headers=None):
    response = web.StreamResponse(headers={"content-type": "text/event-stream", **(headers or {})})
    await response.prepare(request)
    for event in events:
        await response.write(frame(event))
    return response


async def answer(request, body, text="Ready.", usage=USAGE):
    if not body.get("stream"):
        return web.json_response(completion(text, usage=usage))
    return await open_stream(request, chunk(text), chunk(finish="stop"), {"choices": [], "usage": usage}, "[DONE]")


async def refuse_probe(request, body):
    return web.json_response({"error": {"message": "not served"}}, status=404)


async def passed(gate):
    while not gate.is_set():  # noqa: ASYNC110 (it is set from another thread)
        await asyncio.sleep(0.02)


def json_route(value, status=200):
    async def route(body):
        return web.json_response(value, status=status)

    return route


class StandIn:
    """Set `handler` to an `async def (request, body)`. `seen` lists the POSTs, `cancelled` those cut short.

    A probe that has `PROBE_HEADER` is left out of such lists, and goes to `probe_handler`. By default that refuses it,
    so nothing is proven and every reply is held.
    """

    def __init__(self, handler=answer, host="127.0.0.1", port=0, certificate=None, probe_handler=refuse_probe):
        self.handler = handler
        self.probe_handler = probe_handler
        self.pages = {
            "/v1/models": {"data": []},
            "/health": 200,
            "/readyz": 200,
            "/api/version": 200,
        }  # by path: the answer to a GET
        self.fetched = []
        self.side_routes = {}  # by path: an `async def (body)` for a POST that runs no model
        self._tls = certificate and ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        if certificate:
            certificate.configure_cert(self._tls)
        self.seen = []
        self.cancelled = []
        self._listener = listen(host, port)
        self.port = self._listener.getsockname()[1]
        self.root = url_of(self._listener)
        self.url = self.root + "/v1"

    def __enter__(self):
        self._thread = on_thread(self._serve())
        self._thread.__enter__()
        return self

    def __exit__(self, *_):
        if self._thread:
            self._thread.__exit__(None, None, None)
            self._thread = None

    stop = __exit__

    def replies(self, value, status=200, headers=None):
        async def handler(request, body):
            return web.Response(
                body=value if isinstance(value, bytes) else json.dumps(value), status=status, headers=headers
            )

        self.handler = handler

    def streams(self, *events, headers=None):
        self.handler = lambda request, body: open_stream(request, *events, headers=headers)

    def hangs(self, *events, then=None):
        """`then` is sent once the event that is returned has been set."""
        gate = threading.Event()

        async def handler(request, body):
            if events:
                await open_stream(request, *events)
            elif then:
                await passed(gate)
                await open_stream(request, then)
            await asyncio.sleep(120)

        self.handler = handler
        return gate

    def side_gate(self, path):
        """Two events: one that the route sets when it is called, and one that it waits for."""
        called, gate, route = threading.Event(), threading.Event(), self.side_routes[path]

        async def gated(body):
            called.set()
            await passed(gate)
            return await route(body)

        self.side_routes[path] = gated
        return called, gate

    def waits(self, *first):
        """Each reply sends `first`, and goes on once the event that is returned has been set."""
        gate = threading.Event()

        async def handler(request, body):
            response = await open_stream(request, *first) if first else None
            await passed(gate)
            if response is None:
                return await answer(request, body)
            for event in (chunk(finish="stop"), {"choices": [], "usage": USAGE}, "[DONE]"):
                await response.write(frame(event))
            return response

        self.handler = handler
        return gate

    @asynccontextmanager
    async def _serve(self):
        app = web.Application(client_max_size=2**27)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await runner.setup()
        await web.SockSite(runner, self._listener, backlog=2048, ssl_context=self._tls).start()
        yield
        await runner.cleanup()

    async def _handle(self, request):
        if request.method == "GET" and request.path in self.pages:
            self.fetched.append(request.path)
            page = self.pages[request.path]
            page = page(request) if callable(page) else page
            if isinstance(page, int):
                return web.Response(status=page)
            return web.Response(text=page) if isinstance(page, str) else web.json_response(page)
        if request.method == "GET" and "/responses/" not in request.path:
            return web.Response(status=404)
        raw = await request.read()
        if request.path in self.side_routes:
            return await self.side_routes[request.path](json.loads(raw))
        if request.path.endswith(("/tokenize", "/api/show", "/apply-template")):
            return web.Response(status=404)
        headers = {name.lower(): value for name, value in request.headers.items()}
        peer = request.transport.get_extra_info("peername")
        seen = Seen(request.path_qs, headers, json.loads(raw) if raw[:1] == b"{" else {}, raw, peer)
        if PROBE_HEADER in headers:
            return await self.probe_handler(request, seen.body)
        self.seen.append(seen)
        try:
            return await self.handler(request, seen.body)
        except asyncio.CancelledError:
            self.cancelled.append(seen)
            raise
