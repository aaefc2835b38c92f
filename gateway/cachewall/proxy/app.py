"""The routes of the tenants' port."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from cachewall.dialects.base import Dialect
from cachewall.dialects.chat import Chat
from cachewall.dialects.completions import Completions
from cachewall.proxy.exchange import Exchange
from cachewall.proxy.gateway import Gateway
from cachewall.telemetry.logs import fields, log
from cachewall_wire.disconnect import ClientGoneError
from cachewall_wire.errors import ApiError

Handler = Callable[[Gateway, Exchange], Awaitable[None]]


@dataclass(frozen=True)
class _Endpoint:
    """Runs a handler, turns any failure into a reply in the caller's dialect, and records every outcome."""

    gateway: Gateway
    method: str | None
    path: str | None
    dialect: Dialect
    handler: Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self.gateway.rules, self.dialect, self.path, scope, receive, send)
        try:
            with suppress(ClientGoneError):
                await self._answer(exchange)
        finally:
            self.gateway.record(exchange)

    async def _answer(self, exchange: Exchange) -> None:
        try:
            if self.method not in (None, exchange.scope["method"]):
                allow = {"allow": str(self.method)}
                raise ApiError("invalid_request", f"This route takes {self.method}.", status=405, headers=allow)
            await self.handler(self.gateway, exchange)
        except ClientGoneError:
            exchange.outcome = "client_gone"
        except ApiError as error:
            await exchange.fail(error)
        except Exception:
            log.exception("a request failed unexpectedly", extra=fields(request_id=exchange.id))
            await exchange.fail(ApiError("internal_error", "The gateway failed. Its log has the request id."))


def create_app(gateway: Gateway) -> ASGIApp:
    def route(method: str, path: str, dialect: Dialect, handler: Handler) -> Route:
        return Route(path, _Endpoint(gateway, method, path, dialect, handler))

    chat = Chat()
    routes = [route("POST", "/v1" + dialect.path, dialect, Gateway.generate) for dialect in (chat, Completions())]
    routes += [
        route("GET", "/v1/models", chat, _list_models),
        route("GET", "/v1/models/{model:path}", chat, _show_model),
    ]
    return Router(
        [*routes, *health_routes(gateway)],
        redirect_slashes=False,
        default=_Endpoint(gateway, None, None, chat, _no_route),
    )


def health_routes(gateway: Gateway) -> list[Route]:
    async def readiness(_: Request) -> JSONResponse:
        if gateway.state.ready:
            return JSONResponse({"status": "ready"})
        return JSONResponse({"status": "waiting for the shared state"}, 503)

    return [Route("/healthz", JSONResponse({"status": "ok"})), Route("/readyz", readiness)]


async def _list_models(gateway: Gateway, exchange: Exchange) -> None:
    gateway.authenticate(exchange)
    names = exchange.rules.models_of(exchange.caller.policy)
    await exchange.reply.json({"object": "list", "data": [_model(name) for name in names]})


async def _show_model(gateway: Gateway, exchange: Exchange) -> None:
    gateway.authenticate(exchange)
    route = exchange.rules.route(exchange.caller.policy, exchange.scope["path_params"]["model"])
    await exchange.reply.json(_model(route.model))


async def _no_route(gateway: Gateway, exchange: Exchange) -> None:
    raise ApiError("not_found", "There is no such route. The base URL ends in /v1.")


def _model(name: str) -> dict[str, object]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "cachewall"}
