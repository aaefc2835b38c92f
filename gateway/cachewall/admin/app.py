"""The routes of the admin port. All that show anything need the admin token."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import msgspec
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from cachewall.admin import login
from cachewall.admin.openapi import openapi_document
from cachewall.admin.page import render_console, render_login, stylesheet
from cachewall.admin.queries import whole_number
from cachewall.admin.status import PAGE_SIZE, TenantQuery, status_of
from cachewall.admin.tenant_api import Handler, TenantApi
from cachewall.admin.tenants import LevelGauge
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.health import health_routes
from cachewall.upstreams.httpx_transport import HttpxTransport
from cachewall.upstreams.transport import CONTROL_TIMEOUTS, Endpoint
from cachewall_wire.body import read_body
from cachewall_wire.disconnect import ClientGoneError
from cachewall_wire.errors import ApiError, openai_error
from cachewall_wire.job_thread import JobThread

_MAX_FORM_BYTES = 8192
_MAX_PAGE_SIZE = 10_000
_PRIVATE_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": "default-src 'none'; style-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
}
_PROMETHEUS_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class AdminApp:
    """The handlers of the admin port. `sibling_urls` are the private addresses of this server's other workers."""

    def __init__(
        self, gateway: Gateway, transport: HttpxTransport, sibling_urls: Sequence[str], levels: LevelGauge
    ) -> None:
        self._gateway = gateway
        self._transport = transport
        self._sibling_urls = sibling_urls
        self._levels = levels
        self._token_checker = login.TokenChecker()
        self._console_thread = JobThread("console")
        self._metrics_thread = JobThread("metrics")

    def router(self) -> ASGIApp:
        """Return the ASGI app with all routes."""
        routes = [
            Route("/", self._with_login(self._console, partial(_login_page, refused=False))),
            Route("/api/status", self._with_login(self._status, _unauthorized)),
            Route("/metrics", self._with_login(self._metrics, _unauthorized)),
            Route("/login", self._log_in, methods=["POST"]),
            Route("/logout", _log_out, methods=["POST"]),
            Route("/style.css", Response(stylesheet(), media_type="text/css")),
            Route("/api/openapi.json", self._with_login(_openapi, _unauthorized)),
        ]
        for path, by_method in TenantApi(self._gateway).handlers().items():
            handler = self._with_login(partial(_dispatch, by_method), _unauthorized)
            routes.append(Route(path, handler, methods=list(by_method)))
        return Router([*routes, *health_routes(self._gateway)])

    def _with_login(self, handler: Handler, refuse: Callable[[], Response]) -> Handler:
        """Wrap a handler so that a request with neither the token nor a session gets `refuse()`."""

        async def guarded(request: Request) -> Response:
            settings = self._gateway.snapshot.settings
            if not settings.admin:
                return refuse()
            token = settings.admin.token.value
            try:
                if await login.is_authenticated(request, token, settings.secret.value, self._token_checker):
                    return await handler(request)
            except ApiError as error:
                return _error_response(error)
            return refuse()

        return guarded

    async def _console(self, request: Request) -> Response:
        query = _parse_query(request)._replace(limit=PAGE_SIZE)
        status = await status_of(self._gateway, query)
        page = await self._console_thread.run(partial(render_console, status, query))
        return HTMLResponse(page, headers=_PRIVATE_HEADERS)

    async def _status(self, request: Request) -> Response:
        status = await status_of(self._gateway, _parse_query(request))
        return Response(msgspec.json.encode(status), headers=_PRIVATE_HEADERS, media_type="application/json")

    async def _log_in(self, request: Request) -> Response:
        """Give a session cookie for the token in the login form."""
        settings = self._gateway.snapshot.settings
        given = await _token_in_form(request)
        if not settings.admin:
            return _login_page(refused=True)
        token = settings.admin.token.value
        try:
            if not await self._token_checker.matches(request, given, token):
                return _login_page(refused=True)
        except ApiError as error:
            return _error_response(error)

        response = RedirectResponse("./", 303)
        response.set_cookie(
            login.COOKIE,
            login.new_session(token, settings.secret.value),
            max_age=login.SESSION_S,
            secure="https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto")),
            httponly=True,
            samesite="strict",
        )
        return response

    async def _metrics(self, request: Request) -> Response:
        """Serve the metrics of all workers, or with `?own` only this one's."""
        await self._levels.refresh()
        pages = []
        if metrics := self._gateway.telemetry.metrics:
            pages.append(await self._metrics_thread.run(metrics.exposition))
        if "own" not in request.query_params:
            pages += await asyncio.gather(*(self._sibling_metrics(url, request) for url in self._sibling_urls))
        return Response(_merge_metrics(pages), media_type=_PROMETHEUS_MEDIA_TYPE)

    async def _sibling_metrics(self, url: str, request: Request) -> bytes:
        """Fetch another worker's page with the caller's credentials. One that fails gives an empty page."""
        credentials = {name: request.headers.get(name, "") for name in ("authorization", "cookie")}
        with suppress(ApiError):
            async with self._transport.send(
                Endpoint(url), "GET", "/metrics?own", credentials, None, CONTROL_TIMEOUTS
            ) as response:
                if response.status == 200:
                    return await response.body()
        return b""


async def _dispatch(by_method: dict[str, Handler], request: Request) -> Response:
    return await by_method["GET" if request.method == "HEAD" else request.method](request)


async def _openapi(_: Request) -> Response:
    return JSONResponse(openapi_document())


async def _log_out(request: Request) -> Response:
    response = RedirectResponse("./", 303)
    response.delete_cookie(login.COOKIE)
    return response


async def _token_in_form(request: Request) -> bytes:
    try:
        form = await read_body(request.scope, request.receive, _MAX_FORM_BYTES)
    except (ApiError, ClientGoneError):
        return b""
    return QueryParams(form).get("token", "").encode()


def _login_page(*, refused: bool) -> Response:
    return HTMLResponse(render_login(refused=refused), 401, _PRIVATE_HEADERS | {"www-authenticate": "Bearer"})


def _error_response(error: ApiError) -> Response:
    return JSONResponse(openai_error(error), error.status, error.headers)


def _unauthorized() -> Response:
    error = ApiError("invalid_credential", "Send the admin token as `Authorization: Bearer`.")
    return JSONResponse(openai_error(error), 401, {"www-authenticate": "Bearer"})


def _parse_query(request: Request) -> TenantQuery:
    return TenantQuery(
        text=request.query_params.get("q", ""),
        offset=whole_number(request, "offset", 0),
        limit=min(whole_number(request, "limit", PAGE_SIZE), _MAX_PAGE_SIZE),
    )


def _merge_metrics(pages: Sequence[bytes]) -> bytes:
    """Join the workers' Prometheus pages, with each family's heading once. Their series differ by a label."""
    families: dict[bytes, list[bytes]] = {}
    for page in pages:
        _, *sections = (b"\n" + page).split(b"\n# HELP ")
        for section in sections:
            heading, *lines = section.splitlines()
            families.setdefault(heading, []).extend(lines)
    merged = []
    for heading, lines in families.items():
        merged.append(b"# HELP " + heading)
        merged.extend(dict.fromkeys(lines))  # Every page has the family's TYPE line.
    return b"".join(line + b"\n" for line in merged)
