"""The backend's ASGI app: authentication, routing, and the handlers of the public routes."""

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
from cachewall_backend.api.formats import ChatFormatter, CompletionFormatter, ReplyFormatter
from cachewall_backend.api.metrics import engine_stats, prometheus_text
from cachewall_backend.api.schema import Body, ChatRequest, CompletionRequest, TokenizeRequest, validate
from cachewall_backend.api.tools import ToolCallParser
from cachewall_backend.engine.capacity import queue_full
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.request import Output, Request
from cachewall_backend.kv_transfer.channel import select_interface
from cachewall_backend.kv_transfer.receiver import KVReceiver
from cachewall_backend.kv_transfer.sender import KVSender
from cachewall_backend.memory.prefix import partition_for
from cachewall_backend.settings import Settings
from cachewall_wire.body import parse_body, read_body
from cachewall_wire.disconnect import ClientGoneError, UntilClientLeaves
from cachewall_wire.errors import ApiError, invalid, openai_error
from cachewall_wire.reply import DONE, Reply, event

Result = TypeVar("Result")

_UNAUTHENTICATED_PATHS = ("/healthz", "/readyz")


class BackendApp:
    """An ASGI app. It answers health checks from the start, and the rest while it is `serving` an engine."""

    def __init__(self, settings: Settings) -> None:
        self._engine: Engine | None = None
        self._receiver: KVReceiver | None = None
        self._sender: KVSender | None = None
        self._settings = settings
        self._transfer_address = ""
        if settings.role != "both":
            self._transfer_address = select_interface(settings.transfer_host or settings.host)
        self._created = int(time.time())
        self._tokenizer_threads = ThreadPoolExecutor(2, "tokenize")
        self._tokenizer_jobs: Counter[str] = Counter()  # queued or running, by owner
        self._routes: dict[tuple[str, str], Handler] = {
            ("POST", "/tokenize"): self._tokenize,
            ("GET", "/v1/models"): self._models,
            ("GET", "/stats"): self._stats,
            ("GET", "/metrics"): self._metrics,
            ("GET", "/healthz"): self._healthz,
            ("GET", "/readyz"): self._readyz,
        }
        if settings.role != "prefill":
            self._routes["POST", "/v1/chat/completions"] = partial(self._generate, ChatRequest, ChatFormatter)
            self._routes["POST", "/v1/completions"] = partial(self._generate, CompletionRequest, CompletionFormatter)

    @asynccontextmanager
    async def serving(self, engine: Engine) -> AsyncIterator[None]:
        """Serve requests from this engine during the block, and run a split worker's side of KV transfer."""
        settings = self._settings
        if settings.role == "prefill":
            self._sender = KVSender(engine, self._transfer_address)
        elif settings.role == "decode":
            self._receiver = KVReceiver(engine, settings.prefill, settings.api_key or "", self._transfer_address)
        self._engine = engine
        for route, handler in control_routes(engine, self._sender, self._receiver).items():
            self._routes[route] = handler if settings.api_key else _refuse_without_api_key
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(side.run()) for side in (self._sender, self._receiver) if side]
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
                self._authenticate(http)
                handler = self._routes.get((http.method, scope["path"]))
                if handler is None:
                    self._loaded_engine()  # The control routes exist only once it has loaded.
                    raise ApiError("not_found", "There is no such route.")
                await handler(http, reply)
            except ApiError as error:
                if reply.started:
                    await reply.events(event(openai_error(error)), last=True)
                else:
                    reply.headers.update(error.headers)
                    await reply.json(openai_error(error), error.status)

    async def _generate(
        self,
        schema: type[ChatRequest | CompletionRequest],
        formatter_class: type[ReplyFormatter],
        http: HttpRequest,
        reply: Reply,
    ) -> None:
        """Serve a chat completion or a legacy completion. The request is cancelled if its client leaves."""
        engine = self._ready_engine()
        body = await self._read_request(http, schema)
        if body.stream_options and not body.stream:
            raise invalid("`stream_options` needs `stream: true`.", "stream_options")
        loop = asyncio.get_running_loop()
        # Bounded by the request's own max_tokens, so the engine never waits for a slow reader.
        queue: asyncio.Queue[Output | ApiError] = asyncio.Queue()

        def deliver(item: Output | ApiError) -> None:
            loop.call_soon_threadsafe(queue.put_nowait, item)

        def build_request() -> Request:
            return Request(
                prompts=prompts.build_prompts(body, engine),
                sampling=prompts.build_sampling(body, engine),
                n=body.n,
                partition=partition_for(body.cache_salt, share_unsalted=self._settings.unsalted == "shared"),
                owner=body.cache_owner,
                deliver=deliver,
            )

        request = await self._on_tokenizer_thread(build_request, body.cache_owner)
        formatter = formatter_class(request, self._settings.name, engine.tokenizer, _tool_parser_factory(body, engine))
        engine.submit(request)
        try:
            with UntilClientLeaves(http.receive):
                outputs = _outputs_until_finished(queue, request)
                if body.stream:
                    include_usage = bool(body.stream_options and body.stream_options.include_usage)
                    await _stream(outputs, formatter, reply, include_usage=include_usage)
                else:
                    await reply.json(formatter.whole([output async for output in outputs]))
        finally:
            engine.cancel(request)

    async def _tokenize(self, http: HttpRequest, reply: Reply) -> None:
        engine = self._ready_engine()
        body = await self._read_request(http, TokenizeRequest)
        tokens = await self._on_tokenizer_thread(partial(prompts.tokenize, body, engine))
        await reply.json({"count": len(tokens), "max_model_len": engine.capacity.max_model_len, "tokens": tokens})

    async def _models(self, http: HttpRequest, reply: Reply) -> None:
        model = {
            "id": self._settings.name,
            "object": "model",
            "created": self._created,
            "owned_by": "cachewall",
            "max_model_len": self._ready_engine().capacity.max_model_len,
        }
        await reply.json({"object": "list", "data": [model]})

    async def _stats(self, http: HttpRequest, reply: Reply) -> None:
        stats = engine_stats(self._loaded_engine())
        if self._receiver:
            stats["prefill_workers"] = self._receiver.joined_workers
        await reply.json(stats)

    async def _metrics(self, http: HttpRequest, reply: Reply) -> None:
        await reply.whole(prometheus_text(self._loaded_engine()), "text/plain; version=0.0.4; charset=utf-8")

    async def _healthz(self, http: HttpRequest, reply: Reply) -> None:
        await reply.json({"status": "ok"})

    async def _readyz(self, http: HttpRequest, reply: Reply) -> None:
        self._ready_engine()
        await reply.json({"status": "ready"})

    def _loaded_engine(self) -> Engine:
        """Return the engine, or raise a 503 while the model is loading."""
        if self._engine is None:
            raise ApiError("overloaded", "The model is still loading.", headers={"retry-after": "5"})
        return self._engine

    def _ready_engine(self) -> Engine:
        """Return the engine, or raise a 503 while it cannot generate."""
        if self._receiver and not self._receiver.joined_workers:
            raise ApiError("overloaded", "No prefill worker has joined.", headers={"retry-after": "5"})
        return self._loaded_engine()

    def _authenticate(self, http: HttpRequest) -> None:
        key = self._settings.api_key
        if key is None or http.scope["path"] in _UNAUTHENTICATED_PATHS:
            return
        scheme, _, credential = http.headers.get("authorization", "").partition(" ")
        presented_key = credential.strip().encode("latin-1")
        if scheme.lower() != "bearer" or not hmac.compare_digest(presented_key, key.encode()):
            raise ApiError("invalid_credential", "The API key is missing or wrong.")

    async def _read_request(self, http: HttpRequest, schema: type[Body]) -> Body:
        data = await read_body(http.scope, http.receive)
        fields = await parse_body(data)
        body = validate(fields, schema)
        if fields.get("model") not in (None, self._settings.name):
            raise ApiError("model_not_found", f"This server has only the model {self._settings.name}.", param="model")
        return body

    async def _on_tokenizer_thread(self, job: Callable[[], Result], owner: str = "") -> Result:
        """Run a blocking job off the event loop, or raise a 503 if too many are waiting.

        An owner that has no job here still gets in, up to twice the bound.
        """
        max_jobs = self._loaded_engine().capacity.max_sequences
        if owner not in self._tokenizer_jobs:
            max_jobs *= 2
        if self._tokenizer_jobs.total() >= max_jobs:
            raise queue_full()
        self._tokenizer_jobs[owner] += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._tokenizer_threads, job)
        finally:
            self._tokenizer_jobs[owner] -= 1
            if not self._tokenizer_jobs[owner]:
                del self._tokenizer_jobs[owner]


async def _refuse_without_api_key(http: HttpRequest, reply: Reply) -> None:
    raise ApiError("forbidden", "This route is open only on a server that has an --api-key.")


def _tool_parser_factory(body: ChatRequest | CompletionRequest, engine: Engine) -> Callable[[], ToolCallParser] | None:
    """Return a function that makes the parser of one choice's tool calls, or None if the reply may have none."""
    if not isinstance(body, ChatRequest):
        return None
    tool_format = prompts.reply_tool_format(body, engine)
    if tool_format is None:
        return None
    tool_names = [tool.function.name for tool in body.tools]
    return partial(ToolCallParser, tool_format, tool_names, parallel=body.parallel_tool_calls)


async def _outputs_until_finished(queue: asyncio.Queue[Output | ApiError], request: Request) -> AsyncIterator[Output]:
    """Yield a request's outputs until every choice has finished, or raise its error."""
    unfinished_choices = request.choices
    while unfinished_choices:
        item = await queue.get()
        if isinstance(item, ApiError):
            raise item
        if item.finish_reason is not None:
            unfinished_choices -= 1
        yield item


async def _stream(
    outputs: AsyncIterator[Output], formatter: ReplyFormatter, reply: Reply, *, include_usage: bool
) -> None:
    async for output in outputs:
        await reply.events(event(formatter.chunk(output)))
    ending = DONE
    if include_usage:
        ending = event(formatter.usage_chunk()) + DONE
    await reply.events(ending, last=True)
