"""A proxy between a client and the gateway, which notes what was sent and what arrived upstream."""

import asyncio
from typing import NamedTuple

import aiohttp
from aiohttp import web

from tests.support.standin import StandIn

_PER_HOP = ("host", "connection", "content-length", "content-encoding", "transfer-encoding", "accept-encoding")


class Exchange(NamedTuple):
    path: str
    headers: dict
    body: dict
    upstream_headers: dict | None  # None if nothing arrived
    upstream_body: dict | None
    status: int
    dropped: str
    reply: str
    request_id: str


class Recorder(StandIn):
    """Passes requests to `target` one at a time, so that it can tell which of `upstream`'s belongs to each."""

    def __init__(self, target, upstream):
        super().__init__()
        self.exchanges = []
        self._target = target
        self._upstream = upstream
        self._turn = asyncio.Lock()

    async def _handle(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        data = await request.read()
        async with self._turn, aiohttp.ClientSession(self._target) as session:
            seen_before = len(self._upstream.seen)
            reply = await session.request(request.method, request.path_qs, headers=_passed_on(headers), data=data)
            content = await reply.read()
            arrived = self._upstream.seen[seen_before:]
        if request.method == "POST":
            exchange = Exchange(
                request.path_qs,
                headers,
                await request.json(),
                upstream_headers=arrived[-1].headers if arrived else None,
                upstream_body=arrived[-1].body if arrived else None,
                status=reply.status,
                dropped=reply.headers.get("x-cachewall-dropped", ""),
                reply=content.decode(),
                request_id=reply.headers.get("x-request-id", ""),
            )
            self.exchanges.append(exchange)
        return web.Response(body=content, status=reply.status, headers=_passed_on(reply.headers))


def _passed_on(headers):
    return {name: value for name, value in headers.items() if name.lower() not in _PER_HOP}
