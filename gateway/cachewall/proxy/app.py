"""The HTTP routes of the tenants' port."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import NamedTuple

from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from cachewall.dialects.base import Dialect
from cachewall.dialects.responses.request import StoredResponse
from cachewall.dialects.table import DIALECTS, SECONDARY_PATHS
from cachewall.proxy.downstream import Downstream
from cachewall.proxy.files.following import BatchFollower
from cachewall.proxy.files.routes import ANTHROPIC_BATCH_ROUTES, FILE_ROUTES, OPENAI_BATCH_ROUTES, serve_file_request
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.health import health_routes
from cachewall.proxy.models import list_models, show_model
from cachewall.proxy.pipeline import serve_model_request, serve_stored_response
from cachewall.sharing.memory import MemoryFullError
from cachewall.telemetry.logs import fields, log
from cachewall_wire.disconnect import ClientGoneError
from cachewall_wire.errors import ApiError

Handler = Callable[[Gateway, Downstream], Awaitable[None]]

_ACCOUNT_BASE_PATHS = ("/v1", "/openai/v1", "/openai")  # All but the first are Azure's.
_BASE_PATHS = (*_ACCOUNT_BASE_PATHS, "/openai/deployments/{deployment}")
_NO_TENANT = "no tenant"  # No tenant's name has a space.


class _RouteSpec(NamedTuple):
    methods: tuple[str, ...]  # empty for any
    path: str | None  # None for the route that takes every unknown path
    dialect: Dialect | None  # None where the caller's headers tell
    handler: Handler


class _Endpoint:
    """Runs a route's handler, turns any failure into a reply in the caller's dialect, and records the outcome."""

    def __init__(self, gateway: Gateway, spec: _RouteSpec) -> None:
        self._gateway = gateway
        self._spec = spec

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        dialect = self._spec.dialect or _dialect_by_headers(scope)
        client = Downstream(self._gateway.snapshot, dialect, self._spec.path, scope, receive, send)
        try:
            _check_method(client, self._spec.methods)
            await self._spec.handler(self._gateway, client)
        except ClientGoneError:
            client.log.outcome = "client_gone"
        except asyncio.CancelledError:  # by the server, at the end of its drain
            await client.write_error(ApiError("upstream_unavailable", "The gateway is shutting down."))
        except ApiError as error:
            await self._write_in_turn(client, error)
        except Exception:
            log.exception("a request failed unexpectedly", extra=fields(request_id=client.log.id))
            await client.write_error(ApiError("internal_error", "The gateway failed. Its log has the request id."))
        finally:
            if client.has_account:
                client.resources.close()
            client.log.ended = time.time()
            client.log.status = client.reply.status
            self._gateway.telemetry.record(client.log)

    async def _write_in_turn(self, client: Downstream, error: ApiError) -> None:
        """Write an error. All who have shown no credential take their turns as one tenant."""
        if isinstance(error, MemoryFullError):
            client.log.limit = "memory"
        if not client.has_account:
            with suppress(MemoryFullError):
                await client.open_account(self._gateway.sharing, _NO_TENANT)
        await client.write_error(error)


def create_app(gateway: Gateway, follower: BatchFollower) -> ASGIApp:
    """Build the ASGI app of the tenants' port."""
    exact: dict[str, ASGIApp] = {}  # A lookup is quicker than the router, which tries one pattern after another.
    routes = health_routes(gateway)
    for spec in (*_route_specs(), *_file_route_specs(follower)):
        path = spec.path or ""
        if "{" in path:
            routes.append(Route(path, _Endpoint(gateway, spec)))
        else:
            exact[path] = _Endpoint(gateway, spec)
    not_found = _Endpoint(gateway, _RouteSpec((), None, None, _no_route))
    router = Router(routes, redirect_slashes=False, default=not_found)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        scope["path_params"] = {}
        endpoint = exact.get(scope["path"], router)
        await endpoint(scope, receive, send)

    return app


def _route_specs() -> Iterator[_RouteSpec]:
    yield _RouteSpec(("POST",), "/v2/rerank", DIALECTS["rerank"], serve_model_request)  # Cohere's client calls this.
    stored = StoredResponse()
    for base in _BASE_PATHS:
        for dialect in (*DIALECTS.values(), *SECONDARY_PATHS):
            if base == "/v1" or dialect.name != "messages":
                yield _RouteSpec(("POST",), base + dialect.path, dialect, serve_model_request)
        yield _RouteSpec(("GET", "DELETE"), base + "/responses/{id}", stored, serve_stored_response)
        yield _RouteSpec(("POST",), base + "/responses/{id}/cancel", stored, serve_stored_response)
        yield _RouteSpec(("GET",), base + "/responses/{id}/input_items", stored, serve_stored_response)
        yield _RouteSpec(("GET",), base + "/models", None, list_models)
        yield _RouteSpec(("GET",), base + "/models/{model:path}", None, show_model)


def _file_route_specs(follower: BatchFollower) -> Iterator[_RouteSpec]:
    for bases, routes, dialect in (
        (_ACCOUNT_BASE_PATHS, FILE_ROUTES, None),
        (_ACCOUNT_BASE_PATHS, OPENAI_BATCH_ROUTES, DIALECTS["chat"]),
        (["/v1"], ANTHROPIC_BATCH_ROUTES, DIALECTS["messages"]),
    ):
        for base, (path, handlers) in product(bases, routes.items()):
            yield _RouteSpec(tuple(handlers), base + path, dialect, partial(serve_file_request, handlers, follower))


def _check_method(client: Downstream, allowed: tuple[str, ...]) -> None:
    if client.method != "POST" and client.header("upgrade").lower() == "websocket":
        raise ApiError("invalid_request", "WebSockets are not served; use HTTP.", status=426)
    if allowed and client.method not in allowed:
        allow = ", ".join(allowed)
        raise ApiError("invalid_request", f"This route takes {allow}.", status=405, headers={"allow": allow})


def _dialect_by_headers(scope: Scope) -> Dialect:
    """Tell Anthropic's clients from OpenAI's on a route that both use."""
    if any(name == b"anthropic-version" for name, _ in scope["headers"]):
        return DIALECTS["messages"]
    return DIALECTS["chat"]


async def _no_route(gateway: Gateway, client: Downstream) -> None:
    message = "There is no such route. An OpenAI base URL ends in /v1, and an Anthropic one does not."
    raise ApiError("not_found", message)
