"""The routes of the admin port. All that show anything need a token, or a session that was started with one."""

import asyncio
import hmac
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from cachewall.admin.api import PRIVATE_HEADERS, Handler, Handlers, author_of, json_response, require_admin
from cachewall.admin.console.pages import PAGES, Page
from cachewall.admin.console.rendering import ASSETS, asset, render
from cachewall.admin.incident_api import IncidentApi
from cachewall.admin.login import TokenChecker
from cachewall.admin.openapi import openapi_document
from cachewall.admin.queries import whole_number
from cachewall.admin.sessions import COOKIE, SESSION_S, Sessions
from cachewall.admin.status import PAGE_SIZE, TenantQuery, read_status, status_json
from cachewall.admin.tenant_api import TenantApi
from cachewall.admin.tenants import LevelGauge
from cachewall.probes.prober import Prober
from cachewall.proxy.health import health_routes
from cachewall.state.store import StoreError
from cachewall.telemetry.logs import fields, log
from cachewall.upstreams.transport import CONTROL_TIMEOUTS, Endpoint
from cachewall_wire.body import read_body
from cachewall_wire.disconnect import ClientGoneError
from cachewall_wire.errors import ApiError, openai_error
from cachewall_wire.job_thread import JobThread

CSRF_HEADER = "x-cachewall-csrf"

_MAX_FORM_BYTES = 8192
_MAX_PAGE_SIZE = 10_000
_PAGE_HEADERS = PRIVATE_HEADERS | {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src data:; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    )
}
_PROMETHEUS_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_VIEW = re.compile(r"[a-z]*(\?[!-~]*)?")  # a page of the console, with its query


class AdminApp:
    """The handlers of the admin port. `sibling_urls` are the private addresses of this server's other workers."""

    def __init__(self, prober: Prober, sibling_urls: Sequence[str], levels: LevelGauge) -> None:
        self._gateway = prober.gateway
        self._transport = prober.gateway.upstream_client.transport
        self._sibling_urls = sibling_urls
        self._levels = levels
        self._token_checker = TokenChecker()
        self._sessions = Sessions(self._gateway)
        self._incident_api = IncidentApi(prober)
        self._api: Handlers = TenantApi(self._gateway).handlers() | self._incident_api.handlers()
        self._console_thread = JobThread("console")
        self._metrics_thread = JobThread("metrics")

    def router(self) -> ASGIApp:
        """Return the ASGI app with all routes."""
        routes = [
            Route("/api/status", self._with_login(self._status, _unauthorized)),
            Route("/metrics", self._with_login(self._metrics, _unauthorized)),
            Route("/login", self._log_in, methods=["POST"]),
            Route("/logout", self._log_out, methods=["POST"]),
            Route("/api/openapi.json", self._with_login(_openapi, _unauthorized)),
        ]
        routes += [Route(f"/{name}", Response(asset(name), media_type=media)) for name, media in ASSETS.items()]
        for name, page in PAGES.items():
            routes.append(Route(f"/{name}", self._with_login(partial(self._show, page), _ask_to_log_in)))
        for path, by_method in self._api.items():
            handler = self._with_login(partial(_dispatch, by_method), _unauthorized)
            routes.append(Route(path, handler, methods=list(by_method)))
        return Router([*routes, *health_routes(self._gateway)])

    async def aclose(self) -> None:
        """Stop the work that requests have started."""
        await self._incident_api.aclose()

    def _with_login(self, handler: Handler, refuse: Callable[[Request], Response]) -> Handler:
        """Wrap a handler so that a request with neither a token nor a session gets `refuse`."""

        async def guarded(request: Request) -> Response:
            try:
                if not await self._authenticate(request):
                    return refuse(request)
                if _is_change(request):
                    require_admin(request)
                return await handler(request)
            except ApiError as error:
                return _error_response(error)

        return guarded

    async def _authenticate(self, request: Request) -> bool:
        """Put the caller's `role` and `session` in the request's state, and return whether it has a role.

        A cookie counts for a change only if the request shows that it comes from the console's own page.
        """
        admin = self._gateway.snapshot.settings.admin
        request.state.role = request.state.session = None
        scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if admin and scheme.lower() == b"bearer":
            request.state.role = await self._token_checker.role_of(request, given, admin)
        elif session := self._sessions.read(request.cookies.get(COOKIE, "")):
            has_token = hmac.compare_digest(request.headers.get(CSRF_HEADER, "").encode(), session.csrf_token.encode())
            if not _is_change(request) or (has_token and not _is_from_elsewhere(request)):
                request.state.role, request.state.session = session.role, session
        return request.state.role is not None

    async def _show(self, page: Page, request: Request) -> Response:
        status = await read_status(self._gateway)
        view = await page(status, request.query_params)
        session = request.state.session
        common = {
            "now": status.time,
            "findings": status.findings,
            "csrf_token": session.csrf_token if session else "",
            "is_reader": request.state.role != "admin",
        }
        html = await self._console_thread.run(partial(render, view.template, common | view.values))
        return HTMLResponse(html, view.status, _PAGE_HEADERS)

    async def _status(self, request: Request) -> Response:
        query = TenantQuery(
            text=request.query_params.get("q", ""),
            offset=whole_number(request, "offset", 0),
            limit=min(whole_number(request, "limit", PAGE_SIZE), _MAX_PAGE_SIZE),
        )
        return json_response(await status_json(await read_status(self._gateway), query))

    async def _log_in(self, request: Request) -> Response:
        """Give a session cookie for the token in the login form, and go on to the view that was asked for."""
        admin = self._gateway.snapshot.settings.admin
        form = await _form_in(request)
        view = form.get("view", "")
        if not _VIEW.fullmatch(view):
            view = ""
        role = None
        if admin and not _is_from_elsewhere(request):
            try:
                role = await self._token_checker.role_of(request, form.get("token", "").encode(), admin)
            except ApiError as error:
                return _login_page(view, error.message, error.status, error.headers)
        if role is None:
            return _login_page(view, "That is not the token.")

        cookie = self._sessions.start(role)
        request.state.session = self._sessions.read(cookie)
        log.info("somebody logged in", extra=fields(who=author_of(request), role=role))
        response = RedirectResponse(f"./{view}", 303)
        is_secure = "https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto"))
        response.set_cookie(COOKIE, cookie, max_age=SESSION_S, secure=is_secure, httponly=True, samesite="lax")
        return response

    async def _log_out(self, request: Request) -> Response:
        response = RedirectResponse("./", 303)
        if _is_from_elsewhere(request):
            return response
        if session := self._sessions.read(request.cookies.get(COOKIE, "")):
            given = (await _form_in(request)).get("csrf", "")
            if "origin" in request.headers and not hmac.compare_digest(given.encode(), session.csrf_token.encode()):
                return response  # Over plain HTTP, a browser may not say that another port has made the request.
            self._sessions.end(session)
            with suppress(StoreError):  # The other processes then learn of it when the store is back.
                await self._gateway.state.mirror.sync()
        response.delete_cookie(COOKIE)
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


def _is_change(request: Request) -> bool:
    return request.method not in ("GET", "HEAD")


def _is_from_elsewhere(request: Request) -> bool:
    """Return whether the browser says that another site, or another port of this one, has made the request."""
    return request.headers.get("sec-fetch-site") in ("cross-site", "same-site")


async def _form_in(request: Request) -> QueryParams:
    try:
        return QueryParams(await read_body(request.scope, request.receive, _MAX_FORM_BYTES))
    except (ApiError, ClientGoneError):
        return QueryParams()


def _ask_to_log_in(request: Request) -> Response:
    page, query = request.scope["path"].removeprefix("/"), request.scope["query_string"].decode("latin-1")
    return _login_page(f"{page}?{query}" if query else page)


def _login_page(view: str, problem: str = "", status: int = 401, headers: Mapping[str, str] | None = None) -> Response:
    html = render("login.html", {"view": view, "problem": problem})
    return HTMLResponse(html, status, {**_PAGE_HEADERS, "www-authenticate": "Bearer", **(headers or {})})


def _error_response(error: ApiError) -> Response:
    return JSONResponse(openai_error(error), error.status, error.headers)


def _unauthorized(_: Request) -> Response:
    error = ApiError("invalid_credential", "Send the admin token as `Authorization: Bearer`.")
    return JSONResponse(openai_error(error), 401, {"www-authenticate": "Bearer"})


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
