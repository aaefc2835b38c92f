"""The routes of the tenants' port."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from cachewall.dialects.base import Dialect
from cachewall.dialects.responses.request import StoredResponse
from cachewall.dialects.table import DIALECTS, SIDE_ROUTES
from cachewall.proxy.exchange import Exchange
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.models import list_models, show_model
from cachewall.telemetry.logs import fields, log
from cachewall_wire.disconnect import ClientGoneError
from cachewall_wire.errors import ApiError

Handler = Callable[[Gateway, Exchange], Awaitable[None]]


class _Entry(NamedTuple):
    methods: tuple[str, ...]
    path: str | None
    dialect: Dialect | None  # None where the caller's headers tell
    handler: Handler


class _Endpoint:
    """Runs a handler, turns any failure into a reply in the caller's dialect, and records every outcome."""

    def __init__(self, gateway: Gateway, entry: _Entry) -> None:
        self._gateway = gateway
        self._entry = entry

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        dialect = self._entry.dialect or _dialect_of(scope)
        exchange = Exchange(self._gateway.rules, dialect, self._entry.path, scope, receive, send)
        try:
            if exchange.method != "POST" and exchange.header("upgrade").lower() == "websocket":
                raise ApiError("invalid_request", "WebSockets are not served; use HTTP.", status=426)
            if (methods := self._entry.methods) and exchange.method not in methods:
                allow = ", ".join(methods)
                raise ApiError("invalid_request", f"This route takes {allow}.", status=405, headers={"allow": allow})
            await self._entry.handler(self._gateway, exchange)
        except ClientGoneError:
            exchange.outcome = "client_gone"
        except asyncio.CancelledError:  # by the server, at the end of its drain
            await exchange.fail(ApiError("upstream_unavailable", "The gateway is shutting down."))
        except ApiError as error:
            await exchange.fail(error)
        except Exception:
            log.exception("a request failed unexpectedly", extra=fields(request_id=exchange.id))
            await exchange.fail(ApiError("internal_error", "The gateway failed. Its log has the request id."))
        finally:
            self._gateway.record(exchange)


def create_app(gateway: Gateway) -> ASGIApp:
    endpoints = {entry.path or "": _Endpoint(gateway, entry) for entry in _entries()}
    fixed = {path: endpoint for path, endpoint in endpoints.items() if "{" not in path}
    routes = [Route(path, endpoint) for path, endpoint in endpoints.items() if path not in fixed]
    default = _Endpoint(gateway, _Entry((), None, None, _no_route))
    router = Router([*health_routes(gateway), *routes], redirect_slashes=False, default=default)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        scope["path_params"] = {}
        await fixed.get(scope["path"], router)(scope, receive, send)

    return app


def health_routes(gateway: Gateway) -> list[Route]:
    async def readiness(_: Request) -> JSONResponse:
        status = "draining" if gateway.draining() else "ready" if gateway.state.ready else "waiting for the state"
        return JSONResponse({"status": status}, 200 if status == "ready" else 503)

    return [Route("/healthz", JSONResponse({"status": "ok"})), Route("/readyz", readiness)]


def _entries() -> Iterator[_Entry]:
    stored = StoredResponse()
    for base in ("/v1", "/openai/v1", "/openai", "/openai/deployments/{deployment}"):
        for dialect in (*DIALECTS.values(), *SIDE_ROUTES):
            if base == "/v1" or dialect.name != "messages":
                yield _Entry(("POST",), base + dialect.path, dialect, Gateway.generate)
        yield _Entry(("GET", "DELETE"), base + "/responses/{id}", stored, Gateway.recall)
        yield _Entry(("POST",), base + "/responses/{id}/cancel", stored, Gateway.recall)
        yield _Entry(("GET",), base + "/responses/{id}/input_items", stored, Gateway.recall)
        yield _Entry(("GET",), base + "/models", None, list_models)
        yield _Entry(("GET",), base + "/models/{model:path}", None, show_model)


def _dialect_of(scope: Scope) -> Dialect:
    return DIALECTS["messages" if any(name == b"anthropic-version" for name, _ in scope["headers"]) else "chat"]


async def _no_route(gateway: Gateway, exchange: Exchange) -> None:
    raise ApiError(
        "not_found", "There is no such route. An OpenAI base URL ends in /v1, and an Anthropic one does not."
    )
