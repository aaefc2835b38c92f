"""The routes of the admin port. All that show anything need its token."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import msgspec
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from cachewall.console import login
from cachewall.console.page import render_console, render_login, stylesheet
from cachewall.console.status import Query, status_of
from cachewall.console.tenants import LevelGauge
from cachewall.proxy.app import health_routes
from cachewall.proxy.gateway import Gateway
from cachewall.upstreams.transport import QUICK, Endpoint, Transport
from cachewall_wire.body import read_body
from cachewall_wire.disconnect import ClientGoneError
from cachewall_wire.errors import ApiError, invalid, openai_error

_MAX_FORM_BYTES, _MAX_LIMIT = 8192, 10_000
_PRIVATE = {
    "cache-control": "no-store",
    "content-security-policy": "default-src 'none'; style-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
}
_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"

Handler = Callable[[Request], Awaitable[Response]]


class AdminApp:
    def __init__(self, gateway: Gateway, transport: Transport, siblings: Sequence[str], levels: LevelGauge) -> None:
        self._levels = levels
        self._guesses = login.Guesses()
        self._gateway = gateway
        self._transport = transport
        self._siblings = siblings  # the private addresses of this server's other workers

    def router(self) -> ASGIApp:
        routes = [
            Route("/", self._guarded(self._console, lambda: _login_page(refused=False))),
            Route("/api/status", self._guarded(self._status, _refusal)),
            Route("/metrics", self._guarded(self._metrics, _refusal)),
            Route("/login", self._log_in, methods=["POST"]),
            Route("/logout", _log_out, methods=["POST"]),
            Route("/style.css", Response(stylesheet(), media_type="text/css")),
        ]
        return Router([*routes, *health_routes(self._gateway)])

    def _guarded(self, handler: Handler, refusal: Callable[[], Response]) -> Handler:
        async def guarded(request: Request) -> Response:
            settings = self._gateway.rules.settings
            if not settings.admin:
                return refusal()
            try:
                if await login.is_admitted(request, settings.admin.token.value, settings.secret.value, self._guesses):
                    return await handler(request)
            except ApiError as error:
                return _error_response(error)
            return refusal()

        return guarded

    async def _console(self, request: Request) -> Response:
        query = _query(request)._replace(limit=Query().limit)
        return HTMLResponse(
            await asyncio.to_thread(render_console, await status_of(self._gateway, query), query), headers=_PRIVATE
        )

    async def _status(self, request: Request) -> Response:
        return Response(
            msgspec.json.encode(await status_of(self._gateway, _query(request))), 200, _PRIVATE, "application/json"
        )

    async def _log_in(self, request: Request) -> Response:
        settings, given = self._gateway.rules.settings, ""
        with suppress(ApiError, ClientGoneError):
            form = await read_body(request.scope, request.receive, _MAX_FORM_BYTES)
            given = QueryParams(form).get("token", "")
        try:
            if not (
                settings.admin and await self._guesses.is_token(request, given.encode(), settings.admin.token.value)
            ):
                return _login_page(refused=True)
        except ApiError as error:
            return _error_response(error)
        response, session = (
            RedirectResponse("./", 303),
            login.new_session(settings.admin.token.value, settings.secret.value),
        )
        secure = request.headers.get("x-forwarded-proto") == "https"
        response.set_cookie(login.COOKIE, session, login.SESSION_S, secure=secure, httponly=True, samesite="strict")
        return response

    async def _metrics(self, request: Request) -> Response:
        metrics = self._gateway.telemetry.metrics
        await self._levels.refresh()
        pages = [await asyncio.to_thread(metrics.exposition)] if metrics else []
        if self._siblings and "own" not in request.query_params:
            pages += await asyncio.gather(*(self._metrics_of(url, request) for url in self._siblings))
        return Response(_merge(pages), media_type=_PROMETHEUS)

    async def _metrics_of(self, sibling: str, request: Request) -> bytes:
        call = (
            "GET",
            "/metrics?own",
            {name: request.headers.get(name, "") for name in ("authorization", "cookie")},
            None,
            QUICK,
        )
        with suppress(ApiError):
            async with self._transport.send(Endpoint(sibling), *call) as response:
                if response.status == 200:
                    return await response.body()
        return b""


async def _log_out(request: Request) -> Response:
    response = RedirectResponse("./", 303)
    response.delete_cookie(login.COOKIE)
    return response


def _login_page(*, refused: bool) -> Response:
    return HTMLResponse(render_login(refused=refused), 401, _PRIVATE | {"www-authenticate": "Bearer"})


def _error_response(error: ApiError) -> Response:
    return JSONResponse(openai_error(error), error.status, error.headers)


def _refusal() -> Response:
    error = ApiError("invalid_credential", "Send the admin token as `Authorization: Bearer`.")
    return JSONResponse(openai_error(error), 401, {"www-authenticate": "Bearer"})


def _query(request: Request) -> Query:
    numbers = [request.query_params.get(name, str(getattr(Query(), name))) for name in ("offset", "limit")]
    if not all(re.fullmatch(r"[0-9]{1,7}", number) for number in numbers):
        raise invalid("`offset` and `limit` must be whole numbers.")
    return Query(request.query_params.get("q", ""), int(numbers[0]), min(int(numbers[1]), _MAX_LIMIT))


def _merge(pages: Sequence[bytes]) -> bytes:
    """One page, with each family's heading once. The workers' series differ by a label."""
    families: dict[bytes, dict[bytes, None]] = {}
    for page in pages:
        for family in (b"\n" + page).split(b"\n# HELP ")[1:]:
            heading, *lines = family.splitlines()
            families.setdefault(heading, {}).update(dict.fromkeys(lines))
    return b"".join(b"\n".join([b"# HELP " + heading, *lines, b""]) for heading, lines in families.items())
