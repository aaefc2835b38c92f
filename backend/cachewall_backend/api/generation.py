"""Serving the requests that have a prompt: chat completions, legacy completions and `/tokenize`."""

import asyncio
from contextlib import closing
from functools import partial

from starlette.requests import Request as HttpRequest

from cachewall_backend.api import budgets, jobs
from cachewall_backend.api.bodies import held_size, owner_in_header, receive_held_body
from cachewall_backend.api.formats import ChatFormatter, CompletionFormatter, ReplyFormatter
from cachewall_backend.api.grammar_follower import GrammarFollower
from cachewall_backend.api.jobs import PreparedRequest, Served
from cachewall_backend.api.memory_budget import UNKNOWN_OWNER, Holding, MemoryBudget
from cachewall_backend.api.outbox import Outbox
from cachewall_backend.api.schema import ChatRequest, CompletionRequest, owner_of
from cachewall_backend.engine.capacity import queue_full
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.request import Output, Request
from cachewall_backend.helpers.helper import Job
from cachewall_backend.helpers.pool import HelperPool
from cachewall_backend.memory.prefix import partition_for
from cachewall_backend.settings import Settings
from cachewall_wire.body import RawBody
from cachewall_wire.disconnect import UntilClientLeaves
from cachewall_wire.errors import ApiError
from cachewall_wire.reply import Reply

_MAX_SEARCH_BYTES = 2**20  # of a body whose owner is looked for on the event loop

_FORMATTERS: dict[type, type[ReplyFormatter]] = {ChatRequest: ChatFormatter, CompletionRequest: CompletionFormatter}


class GenerationApi:
    """The handlers. Each keeps its request within the budgets, and stops all work on it when the client leaves."""

    def __init__(self, settings: Settings, engine: Engine, helpers: HelperPool) -> None:
        self.memory = MemoryBudget(budgets.for_open_requests(engine.capacity), engine.counts)
        self._settings = settings
        self._engine = engine
        self._helpers = helpers

    async def generate(self, body_type: type[ChatRequest | CompletionRequest], http: HttpRequest, reply: Reply) -> None:
        """Serve a chat completion or a legacy completion."""
        with self.memory.hold() as holding:
            body = await receive_held_body(http, holding)
            with UntilClientLeaves(http.receive):
                await self._find_owner(http, body, holding)
                job = Job(jobs.prepare, (body, body_type, self._served()), budgets.for_preparing(self._engine.capacity))
                prepared = await self._helpers.run(holding.owner, job)
                self._engine.check_lengths(prepared.prompts)
                holding.add(budgets.size_of(prepared) - held_size(body))
                del body, job
                await self._run(prepared, _FORMATTERS[body_type], holding, reply)

    async def tokenize(self, http: HttpRequest, reply: Reply) -> None:
        """Serve `/tokenize`."""
        with self.memory.hold() as holding:
            body = await receive_held_body(http, holding)
            with UntilClientLeaves(http.receive):
                await self._find_owner(http, body, holding)
                job = Job(jobs.tokenize, (body, self._served()), budgets.for_preparing(self._engine.capacity))
                reply_body = await self._helpers.run(holding.owner, job)
                holding.add(len(reply_body))
                await reply.whole(reply_body, "application/json")

    def _served(self) -> Served:
        parses_reasoning = self._settings.reasoning_parser == "auto"
        return Served(self._settings.name, self._engine.capacity.max_model_len, parses_reasoning)

    async def _find_owner(self, http: HttpRequest, body: RawBody, holding: Holding) -> None:
        """Assign a request to the owner that its body names unless a header has, before any other work is done on it.

        Raises a 503 if that owner has too many requests waiting for a helper.
        """
        if not owner_in_header(http):
            holding.assign_to(await self._owner_in_body(body))
        if self._helpers.waiting(holding.owner) >= self._engine.capacity.max_sequences:
            raise queue_full()

    async def _owner_in_body(self, body: RawBody) -> str:
        if held_size(body) <= _MAX_SEARCH_BYTES:
            return owner_of(body.decompressed())
        job = Job(jobs.find_owner, (body,), budgets.for_preparing(self._engine.capacity))
        return await self._helpers.run(UNKNOWN_OWNER, job)

    async def _run(
        self, prepared: PreparedRequest, formatter_type: type[ReplyFormatter], holding: Holding, reply: Reply
    ) -> None:
        """Compile a request's grammar if it has one, give the request to the engine, and send its reply."""
        loop = asyncio.get_running_loop()

        def deliver(item: Output | ApiError) -> None:
            loop.call_soon_threadsafe(outbox.put, item)

        partition = partition_for(prepared.cache_salt, share_unsalted=self._settings.unsalted == "shared")
        request = Request(
            prompts=prepared.prompts,
            sampling=prepared.sampling,
            n=prepared.n,
            partition=partition._replace(public=prepared.public),
            owner=prepared.cache_owner,
            deliver=deliver,
        )
        formatter = formatter_type(request, self._settings.name, self._engine.tokenizer, prepared)
        outbox = Outbox(formatter, holding, stream=prepared.stream, include_usage=prepared.include_usage)
        with closing(outbox):
            if prepared.rules is None:
                await self._submit_and_reply(request, outbox, reply)
                return
            with closing(GrammarFollower(self._helpers, holding, prepared.rules)) as follower:
                request.constraint = await follower.compile()
                async with follower.following(partial(self._engine.resume, request)):
                    await self._submit_and_reply(request, outbox, reply)

    async def _submit_and_reply(self, request: Request, outbox: Outbox, reply: Reply) -> None:
        self._engine.submit(request)
        try:
            await outbox.send(reply)
        finally:
            self._engine.cancel(request)
