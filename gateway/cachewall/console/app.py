"""The routes of the admin port. All but the health checks need its token."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from cachewall.proxy.app import health_routes
from cachewall.proxy.gateway import Gateway
from cachewall.upstreams.transport import QUICK, Endpoint, Transport
from cachewall_wire.errors import ApiError, openai_error

_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"

Handler = Callable[[Request], Awaitable[Response]]


class AdminApp:
    def __init__(self, gateway: Gateway, transport: Transport, siblings: Sequence[str]) -> None:
        self._gateway = gateway
        self._transport = transport
        self._siblings = siblings  # the private addresses of this server's other workers

    def router(self) -> ASGIApp:
        return Router([Route("/metrics", self._guarded(self._metrics)), *health_routes(self._gateway)])

    def _guarded(self, handler: Handler) -> Handler:
        async def guarded(request: Request) -> Response:
            admin = self._gateway.rules.settings.admin
            scheme, _, token = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
            if admin and scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), admin.token.value.encode()):
                return await handler(request)
            refusal = ApiError("invalid_credential", "Send the admin token as `Authorization: Bearer`.")
            return JSONResponse(openai_error(refusal), 401, {"www-authenticate": "Bearer"})

        return guarded

    async def _metrics(self, request: Request) -> Response:
        metrics = self._gateway.telemetry.metrics
        pages = [await asyncio.to_thread(metrics.exposition)] if metrics else []
        if self._siblings and "own" not in request.query_params:
            pages += await asyncio.gather(*(self._metrics_of(url, request) for url in self._siblings))
        return Response(_merge(pages), media_type=_PROMETHEUS)

    async def _metrics_of(self, sibling: str, request: Request) -> bytes:
        call = "GET", "/metrics?own", {"authorization": request.headers["authorization"]}, None, QUICK
        with suppress(ApiError):
            async with self._transport.send(Endpoint(sibling), *call) as response:
                if response.status == 200:
                    return await response.body()
        return b""


def _merge(pages: Sequence[bytes]) -> bytes:
    """One page, with each family's heading once. The workers' series differ by a label."""
    families: dict[bytes, dict[bytes, None]] = {}
    for page in pages:
        for family in (b"\n" + page).split(b"\n# HELP ")[1:]:
            heading, *lines = family.splitlines()
            families.setdefault(heading, {}).update(dict.fromkeys(lines))
    return b"".join(b"\n".join([b"# HELP " + heading, *lines, b""]) for heading, lines in families.items())
