"""The routes of the tenants' port."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from starlette.responses import JSONResponse
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from cachewall.dialects.base import Dialect
from cachewall.dialects.chat import Chat
from cachewall.dialects.completions import Completions
from cachewall.proxy.exchange import Exchange
from cachewall.proxy.gateway import Gateway, model_not_found
from cachewall.telemetry.logs import fields, log
from cachewall_wire.disconnect import ClientGoneError
from cachewall_wire.errors import ApiError

Handler = Callable[[Gateway, Exchange], Awaitable[None]]


@dataclass(frozen=True)
class _Endpoint:
    """Runs a handler, turns any failure into a reply in the caller's dialect, and records every outcome."""

    gateway: Gateway
    method: str | None
    dialect: Dialect
    handler: Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self.dialect, scope, receive, send)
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
    chat = Chat()
    routes = [
        Route("/v1" + dialect.path, _Endpoint(gateway, "POST", dialect, Gateway.generate))
        for dialect in (chat, Completions())
    ]
    routes += [
        Route("/v1/models", _Endpoint(gateway, "GET", chat, _list_models)),
        Route("/v1/models/{model:path}", _Endpoint(gateway, "GET", chat, _show_model)),
        Route("/healthz", JSONResponse({"status": "ok"})),
        Route("/readyz", JSONResponse({"status": "ready"})),
    ]
    return Router(routes, redirect_slashes=False, default=_Endpoint(gateway, None, chat, _no_route))


async def _list_models(gateway: Gateway, exchange: Exchange) -> None:
    gateway.authenticate(exchange)
    await exchange.reply.json({"object": "list", "data": [_model(name) for name in gateway.models_of(exchange)]})


async def _show_model(gateway: Gateway, exchange: Exchange) -> None:
    gateway.authenticate(exchange)
    if (name := exchange.scope["path_params"]["model"]) not in gateway.models_of(exchange):
        raise model_not_found()
    await exchange.reply.json(_model(name))


async def _no_route(gateway: Gateway, exchange: Exchange) -> None:
    raise ApiError("not_found", "There is no such route. The base URL ends in /v1.")


def _model(name: str) -> dict[str, object]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "cachewall"}
