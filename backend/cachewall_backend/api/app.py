"""The backend's ASGI app: authentication, routing, errors, and the routes that report its state."""

import asyncio
import hmac
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from importlib.metadata import version
from typing import Protocol

from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from cachewall_backend.api.control import Handler, control_routes
from cachewall_backend.api.generation import GenerationApi
from cachewall_backend.api.metrics import engine_stats, prometheus_text
from cachewall_backend.api.schema import ChatRequest, CompletionRequest
from cachewall_backend.engine.engine import Engine
from cachewall_backend.errors import StartupError
from cachewall_backend.helpers.fork_server import ForkServer
from cachewall_backend.helpers.helper import OverBudgetError, helpers_unavailable
from cachewall_backend.helpers.pool import HelperPool
from cachewall_backend.kv_transfer.channel import select_interface
from cachewall_backend.kv_transfer.receiver import KVReceiver
from cachewall_backend.kv_transfer.sender import KVSender
from cachewall_backend.settings import Settings
from cachewall_wire.disconnect import ClientGoneError
from cachewall_wire.errors import ApiError, invalid, openai_error
from cachewall_wire.reply import Reply, event

log = logging.getLogger(__name__)

_WATCH_ENGINE_EVERY_S = 5
_UNAUTHENTICATED_PATHS = ("/healthz", "/readyz")
_ERASE_ROUTE = ("POST", "/erase")


class Embeddings(Protocol):
    """What the app needs of an embedding model. `otherwise` is the same route's handler for the engine."""

    name: str
    max_model_len: int

    @property
    def is_working(self) -> bool: ...

    async def embed(self, http: HttpRequest, reply: Reply) -> None: ...

    async def tokenize(self, http: HttpRequest, reply: Reply, otherwise: Handler | None) -> None: ...

    async def erase(self, http: HttpRequest, reply: Reply, otherwise: Handler | None) -> None: ...

    def stats(self) -> dict[str, int]: ...

    def prometheus_text(self) -> bytes: ...


class BackendApp:
    """An ASGI app. It answers health checks from the start, and the rest once it has its models."""

    def __init__(self, settings: Settings) -> None:
        self._engine: Engine | None = None
        self._helpers: HelperPool  # These two are set along with the engine.
        self._generation: GenerationApi
        self._receiver: KVReceiver | None = None
        self._sender: KVSender | None = None
        self._embeddings: Embeddings | None = None
        self._generates = True  # False if an embedding model is the only one
        self._settings = settings
        self._transfer_address = ""
        if settings.role != "both":
            self._transfer_address = select_interface(settings.transfer_host or settings.host)
        self._created = int(time.time())
        self._routes: dict[tuple[str, str], Handler] = {
            ("POST", "/tokenize"): self._tokenize,
            ("GET", "/v1/models"): self._models,
            ("GET", "/stats"): self._stats,
            ("GET", "/metrics"): self._metrics,
            ("GET", "/healthz"): self._healthz,
            ("GET", "/readyz"): self._readyz,
        }
        if settings.role != "prefill":
            self._routes["POST", "/v1/chat/completions"] = partial(self._generate, ChatRequest)
            self._routes["POST", "/v1/completions"] = partial(self._generate, CompletionRequest)
            self._routes["POST", "/v1/embeddings"] = self._embed

    def add_embeddings(self, embeddings: Embeddings, *, is_alone: bool) -> None:
        """Serve an embedding model: alone, or beside the engine that `serving` is given later."""
        self._embeddings = embeddings
        self._generates = not is_alone
        self._routes["POST", "/tokenize"] = partial(embeddings.tokenize, otherwise=None if is_alone else self._tokenize)
        if is_alone:
            self._add_control_routes({_ERASE_ROUTE: partial(embeddings.erase, otherwise=None)})

    @asynccontextmanager
    async def serving(self, engine: Engine, fork_server: ForkServer) -> AsyncIterator[None]:
        """Serve requests from this engine during the block, and run a split worker's side of KV transfer.

        The fork server must have been given the `HelperState` of the engine's model.
        """
        settings = self._settings
        self._helpers = HelperPool(fork_server)
        await self._helpers.wait_until_loaded()
        if not self._helpers.is_working:
            raise StartupError("cannot start the helper processes that tokenize prompts and follow grammars")
        self._generation = GenerationApi(settings, engine, self._helpers)
        if settings.role == "prefill":
            self._sender = KVSender(engine, self._transfer_address)
        elif settings.role == "decode":
            self._receiver = KVReceiver(engine, settings.prefill, settings.api_key or "", self._transfer_address)
        self._engine = engine
        routes = control_routes(engine, self._sender, self._receiver)
        if self._embeddings:
            routes[_ERASE_ROUTE] = partial(self._embeddings.erase, otherwise=routes[_ERASE_ROUTE])
        self._add_control_routes(routes)
        with closing(self._helpers):
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(side.run()) for side in (self._sender, self._receiver) if side]
                tasks.append(group.create_task(self._helpers.supervise()))
                tasks.append(group.create_task(_log_stalls(engine)))
                yield
                for task in tasks:
                    task.cancel()

    async def before_closing(self) -> None:
        """Let a prefill worker finish its open transfers, while the server still listens."""
        if self._sender:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._sender.drain(), self._settings.drain_seconds)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Authenticate and route one request. An `ApiError` becomes its reply, or the last event of its stream."""
        http = HttpRequest(scope, receive)
        reply = Reply(send)
        with suppress(ClientGoneError):
            try:
                await self._route(http, reply)
                return
            except ApiError as error:
                if isinstance(error, OverBudgetError) and self._engine:
                    self._engine.counts["refused_over_budget"] += 1
                error_body = openai_error(error)
                status = error.status
                reply.headers.update(error.headers)
                error.__traceback__ = None  # Its frames hold the request's memory, and may refer back to it.
            if not reply.started:
                await reply.json(error_body, status)
            elif reply.writes:
                await reply.events(event(error_body), last=True)

    def _add_control_routes(self, routes: dict[tuple[str, str], Handler]) -> None:
        for route, handler in routes.items():
            self._routes[route] = handler if self._settings.api_key else _refuse_without_api_key

    async def _route(self, http: HttpRequest, reply: Reply) -> None:
        self._authenticate(http)
        handler = self._routes.get((http.method, http.scope["path"]))
        if handler is None:
            if self._generates:
                self._loaded_engine()  # The control routes exist only once it has loaded.
            raise ApiError("not_found", "There is no such route.")
        await handler(http, reply)

    async def _generate(
        self, body_type: type[ChatRequest | CompletionRequest], http: HttpRequest, reply: Reply
    ) -> None:
        if not self._generates:
            message = f"{self._settings.name} is an embedding model, and cannot generate. Use /v1/embeddings."
            raise invalid(message, "model")
        self._ready_engine()
        await self._generation.generate(body_type, http, reply)

    async def _embed(self, http: HttpRequest, reply: Reply) -> None:
        if self._embeddings is None:
            self._loaded_engine()  # Until then it is not known what kind of model there is.
            message = "This server has no model for embeddings. Start it with --embedding-model."
            raise ApiError("model_not_found", message, param="model")
        await self._embeddings.embed(http, reply)

    async def _tokenize(self, http: HttpRequest, reply: Reply) -> None:
        self._ready_engine()
        await self._generation.tokenize(http, reply)

    async def _models(self, http: HttpRequest, reply: Reply) -> None:
        lengths = {}
        if self._generates:
            lengths[self._settings.name] = self._ready_engine().capacity.max_model_len
        if self._embeddings:
            lengths[self._embeddings.name] = self._embeddings.max_model_len
        models = [
            {"id": name, "object": "model", "created": self._created, "owned_by": "cachewall", "max_model_len": length}
            for name, length in lengths.items()
        ]
        await reply.json({"object": "list", "data": models})

    async def _stats(self, http: HttpRequest, reply: Reply) -> None:
        stats: dict[str, object] = {"version": version("cachewall")}
        if self._generates:
            stats |= engine_stats(self._loaded_engine())
            stats["request_bytes"] = self._generation.memory.held_bytes
        if self._receiver:
            stats["prefill_workers"] = self._receiver.joined_workers
        if self._embeddings:
            stats["embeddings"] = self._embeddings.stats()
            stats["caches_embeddings"] = False
        await reply.json(stats)

    async def _metrics(self, http: HttpRequest, reply: Reply) -> None:
        text = b""
        if self._generates:
            text += prometheus_text(self._loaded_engine())
        if self._embeddings:
            text += self._embeddings.prometheus_text()
        await reply.whole(text, "text/plain; version=0.0.4; charset=utf-8")

    async def _healthz(self, http: HttpRequest, reply: Reply) -> None:
        await reply.json({"status": "ok"})

    async def _readyz(self, http: HttpRequest, reply: Reply) -> None:
        if self._generates:
            if self._ready_engine().is_stalled:
                raise _not_ready("The engine has stalled.")
            if not self._helpers.is_working:
                raise helpers_unavailable()
        if self._embeddings and not self._embeddings.is_working:
            raise helpers_unavailable()
        await reply.json({"status": "ready"})

    def _loaded_engine(self) -> Engine:
        """Return the engine, or raise a 503 while the model is loading."""
        if self._engine is None:
            raise _not_ready("The model is still loading.")
        return self._engine

    def _ready_engine(self) -> Engine:
        """Return the engine, or raise a 503 while it cannot generate."""
        if self._receiver and not self._receiver.joined_workers:
            raise _not_ready("No prefill worker has joined.")
        return self._loaded_engine()

    def _authenticate(self, http: HttpRequest) -> None:
        key = self._settings.api_key
        if key is None or http.scope["path"] in _UNAUTHENTICATED_PATHS:
            return
        scheme, _, credential = http.headers.get("authorization", "").partition(" ")
        presented_key = credential.strip().encode("latin-1")
        if scheme.lower() != "bearer" or not hmac.compare_digest(presented_key, key.encode()):
            raise ApiError("invalid_credential", "The API key is missing or wrong.")


def _not_ready(message: str) -> ApiError:
    return ApiError("overloaded", message, headers={"retry-after": "5"})


async def _refuse_without_api_key(http: HttpRequest, reply: Reply) -> None:
    raise ApiError("forbidden", "This route is open only on a server that has an --api-key.")


async def _log_stalls(engine: Engine) -> None:
    was_stalled = False
    while True:
        await asyncio.sleep(_WATCH_ENGINE_EVERY_S)
        is_stalled = engine.is_stalled
        if is_stalled and not was_stalled:
            log.error("the engine has stalled in a step, so /readyz answers 503")
        was_stalled = is_stalled
