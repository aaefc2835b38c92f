"""The backend's routes."""

import asyncio
import hmac
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from cachewall_backend.api import prompts
from cachewall_backend.api.control import Handler, control_routes
from cachewall_backend.api.formats import ChatFormat, CompletionFormat, Format
from cachewall_backend.api.metrics import exposition, stats_of
from cachewall_backend.api.schema import Body, ChatRequest, CompletionRequest, TokenizeRequest, parse
from cachewall_backend.api.tools import CallReader
from cachewall_backend.engine.capacity import queue_full
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.request import Output, Request
from cachewall_backend.handoff.channel import own_address
from cachewall_backend.handoff.courier import Courier
from cachewall_backend.handoff.supplier import Supplier
from cachewall_backend.memory.prefix import partition_for
from cachewall_backend.settings import Settings
from cachewall_wire.body import parse_in_turn, read_body
from cachewall_wire.disconnect import ClientGoneError, UntilClientLeaves
from cachewall_wire.errors import ApiError, invalid, openai_error
from cachewall_wire.reply import DONE, Reply, event

Result = TypeVar("Result")

_OPEN_PATHS = ("/healthz", "/readyz")


class BackendApp:
    """An ASGI app. It answers health checks from the start, and the rest while it is `serving` an engine."""

    def __init__(self, settings: Settings) -> None:
        self._engine: Engine | None = None
        self._courier: Courier | None = None
        self._supplier: Supplier | None = None
        self._settings = settings
        self._address = own_address(settings.transfer_host or settings.host) if settings.role != "both" else ""
        self._created = int(time.time())
        self._tokenizers = ThreadPoolExecutor(2, "tokenize")
        self._tokenizing: Counter[str] = Counter()  # by owner
        self._routes: dict[tuple[str, str], Handler] = {
            ("POST", "/tokenize"): self._tokenize,
            ("GET", "/v1/models"): self._models,
            ("GET", "/stats"): self._stats,
            ("GET", "/metrics"): self._metrics,
            ("GET", "/healthz"): self._healthz,
            ("GET", "/readyz"): self._readyz,
        }
        if settings.role != "prefill":
            self._routes["POST", "/v1/chat/completions"] = partial(self._generate, ChatRequest, ChatFormat)
            self._routes["POST", "/v1/completions"] = partial(self._generate, CompletionRequest, CompletionFormat)

    @asynccontextmanager
    async def serving(self, engine: Engine) -> AsyncIterator[None]:
        settings = self._settings
        if settings.role == "prefill":
            self._supplier = Supplier(engine, self._address)
        elif settings.role == "decode":
            self._courier = Courier(engine, settings.prefill, settings.api_key or "", self._address)
        self._engine, role = engine, self._supplier or self._courier
        routes = control_routes(engine, role)
        self._routes |= routes if settings.api_key else dict.fromkeys(routes, _needs_key)
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(role.watch()) if role else None
            yield
            if watching:
                watching.cancel()

    async def before_closing(self) -> None:
        if self._supplier:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._supplier.drain(), self._settings.drain_seconds)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, reply = HttpRequest(scope, receive), Reply(scope, send)
        with suppress(ClientGoneError):
            try:
                self._authenticate(http)
                handler = self._routes.get((http.method, scope["path"]))
                if handler is None:
                    self._loaded()
                    raise ApiError("not_found", "There is no such route.")
                await handler(http, reply)
            except ApiError as error:
                if reply.started:
                    await reply.events(event(openai_error(error)), last=True)
                else:
                    reply.headers.update(error.headers)
                    await reply.json(openai_error(error), error.status)

    async def _generate(
        self, schema: type[ChatRequest | CompletionRequest], form: type[Format], http: HttpRequest, reply: Reply
    ) -> None:
        engine = self._ready()
        body = await self._read(http, schema)
        if body.stream_options and not body.stream:
            raise invalid("`stream_options` needs `stream: true`.", "stream_options")
        loop = asyncio.get_running_loop()
        # Bounded by the request's own max_tokens, so the engine never waits for a slow reader.
        queue: asyncio.Queue[Output | ApiError] = asyncio.Queue()

        def deliver(item: Output | ApiError) -> None:
            loop.call_soon_threadsafe(queue.put_nowait, item)

        token_lists, sampling = await self._off_loop(
            lambda: (prompts.prompts_of(body, engine), prompts.sampling_of(body, engine)), body.cache_owner
        )
        request = Request(
            prompts=token_lists,
            sampling=sampling,
            n=body.n,
            partition=partition_for(body.cache_salt, share_unsalted=self._settings.unsalted == "shared"),
            owner=body.cache_owner,
            deliver=deliver,
        )
        new_reader = None
        if isinstance(body, ChatRequest) and (calls := prompts.tool_format_of(body, engine)):
            new_reader = partial(
                CallReader, calls, [tool.function.name for tool in body.tools], body.parallel_tool_calls
            )
        render = form(request, self._settings.name, engine.tokenizer, new_reader)
        engine.submit(request)
        try:
            with UntilClientLeaves(http.scope):
                if not body.stream:
                    await reply.json(render.whole([output async for output in _drain(queue, request)]))
                    return
                async for output in _drain(queue, request):
                    await reply.events(event(render.chunk(output)))
                with_usage = body.stream_options and body.stream_options.include_usage
                await reply.events((event(render.usage_chunk()) if with_usage else b"") + DONE, last=True)
        finally:
            engine.cancel(request)

    async def _tokenize(self, http: HttpRequest, reply: Reply) -> None:
        engine = self._ready()
        tokens = await self._off_loop(partial(prompts.tokens_of, await self._read(http, TokenizeRequest), engine))
        await reply.json({"count": len(tokens), "max_model_len": engine.capacity.max_model_len, "tokens": tokens})

    async def _models(self, http: HttpRequest, reply: Reply) -> None:
        model = {
            "id": self._settings.name,
            "object": "model",
            "created": self._created,
            "owned_by": "cachewall",
            "max_model_len": self._ready().capacity.max_model_len,
        }
        await reply.json({"object": "list", "data": [model]})

    async def _stats(self, http: HttpRequest, reply: Reply) -> None:
        split = {"prefill_workers": self._courier.joined} if self._courier else {}
        await reply.json(stats_of(self._loaded()) | split)

    async def _metrics(self, http: HttpRequest, reply: Reply) -> None:
        await reply.whole(exposition(self._loaded()), "text/plain; version=0.0.4; charset=utf-8")

    async def _healthz(self, http: HttpRequest, reply: Reply) -> None:
        await reply.json({"status": "ok"})

    async def _readyz(self, http: HttpRequest, reply: Reply) -> None:
        self._ready()
        await reply.json({"status": "ready"})

    def _loaded(self) -> Engine:
        if self._engine is None:
            raise ApiError("overloaded", "The model is still loading.", headers={"retry-after": "5"})
        return self._engine

    def _ready(self) -> Engine:
        if self._courier and not self._courier.joined:
            raise ApiError("overloaded", "No prefill worker has joined.", headers={"retry-after": "5"})
        return self._loaded()

    def _authenticate(self, http: HttpRequest) -> None:
        key = self._settings.api_key
        if key is None or http.scope["path"] in _OPEN_PATHS:
            return
        scheme, _, given = http.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), key.encode()):
            raise ApiError("invalid_credential", "The API key is missing or wrong.")

    async def _read(self, http: HttpRequest, schema: type[Body]) -> Body:
        fields = await parse_in_turn(await read_body(http.scope, http.receive))
        body = parse(fields, schema)
        if fields.get("model") not in (None, self._settings.name):
            raise ApiError("model_not_found", f"This server has only the model {self._settings.name}.", param="model")
        return body

    async def _off_loop(self, work: Callable[[], Result], owner: str = "") -> Result:
        """An owner that has none waiting here still gets in, up to twice the bound."""
        if self._tokenizing.total() >= self._loaded().capacity.max_sequences * (1 if owner in self._tokenizing else 2):
            raise queue_full()
        self._tokenizing[owner] += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._tokenizers, work)
        finally:
            self._tokenizing -= Counter([owner])


async def _needs_key(http: HttpRequest, reply: Reply) -> None:
    raise ApiError("forbidden", "This route is open only on a server that has an --api-key.")


async def _drain(queue: asyncio.Queue[Output | ApiError], request: Request) -> AsyncIterator[Output]:
    unfinished = request.choices
    while unfinished:
        item = await queue.get()
        if isinstance(item, ApiError):
            raise item
        unfinished -= item.finish_reason is not None
        yield item
