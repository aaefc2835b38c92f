"""The handlers for an embedding model. Each keeps its request within the budgets, and stops when the client leaves."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

import msgspec
from starlette.requests import Request as HttpRequest
from starlette.types import Message

from cachewall_backend.api import budgets
from cachewall_backend.api.bodies import held_size, owner_in_header, receive_held_body
from cachewall_backend.api.control import Handler
from cachewall_backend.api.memory_budget import Holding, MemoryBudget
from cachewall_backend.embeddings import jobs, metrics
from cachewall_backend.embeddings.jobs import ModelAndOwner, PreparedRequest
from cachewall_backend.embeddings.worker import Worker
from cachewall_backend.engine.capacity import queue_full
from cachewall_backend.helpers.helper import Budget, Job, OverBudgetError
from cachewall_backend.helpers.pool import HelperPool
from cachewall_wire.body import RawBody, receive_body
from cachewall_wire.disconnect import UntilClientLeaves
from cachewall_wire.errors import ApiError, invalid
from cachewall_wire.reply import Reply

_OPEN_REQUESTS_BYTES = 256 * 2**20
_MAX_SEARCH_BYTES = 2**20  # of a body whose model and owner are looked for on the event loop
_BYTES_PER_TOKEN = 4
_BYTES_PER_INPUT = 200
_PREPARING = Budget(2 * budgets.JOB_SECONDS, budgets.JOB_BYTES, "Parsing the request and tokenizing it", "input")


class EmbeddingApi:
    """Serves one embedding model. A handler that takes `otherwise` shares its route with a model that generates."""

    def __init__(self, name: str, max_model_len: int, worker: Worker, helpers: HelperPool, max_open: int) -> None:
        """`max_open` is how many requests one owner may have open."""
        self.name = name
        self.max_model_len = max_model_len
        self._worker = worker
        self._helpers = helpers
        self._max_open = max_open
        self._counts: Counter[str] = Counter()
        self._memory = MemoryBudget(_OPEN_REQUESTS_BYTES, self._counts)
        self._open: dict[str, set[Holding]] = {}  # by owner

    @property
    def is_working(self) -> bool:
        """Whether helper processes can be started."""
        return self._helpers.is_working

    async def embed(self, http: HttpRequest, reply: Reply) -> None:
        """Serve `/v1/embeddings`."""
        with self._memory.hold() as holding:
            body = await receive_held_body(http, holding)
            with UntilClientLeaves(http.receive):
                if not owner_in_header(http):
                    await self._find_model_and_owner(http, body, holding)
                with self._admitted(holding):
                    request = await self._helpers.run(holding.owner, Job(jobs.prepare, (body,), _PREPARING))
                    prepared_bytes = request.total_tokens * _BYTES_PER_TOKEN + len(request.inputs) * _BYTES_PER_INPUT
                    holding.add(prepared_bytes - held_size(body))
                    del body
                    await reply.whole(await self._compute(request, holding), "application/json")

    async def tokenize(self, http: HttpRequest, reply: Reply, otherwise: Handler | None) -> None:
        """Serve `/tokenize`, or pass a request that does not name this model on."""
        with self._memory.hold() as holding:
            body = await receive_held_body(http, holding)
            with UntilClientLeaves(http.receive):
                named = await self._find_model_and_owner(http, body, holding)
                if otherwise is None or named.model == self.name:
                    with self._admitted(holding):
                        reply_body = await self._helpers.run(holding.owner, Job(jobs.tokenize, (body,), _PREPARING))
                        holding.add(len(reply_body))
                        await reply.whole(reply_body, "application/json")
                    return
        await otherwise(_unread(http, body), reply)

    async def erase(self, http: HttpRequest, reply: Reply, otherwise: Handler | None) -> None:
        """End an owner's open requests, which are all that an embedding model has of it, and pass the request on."""
        body = await receive_body(http.scope, http.receive, _MAX_SEARCH_BYTES, charge=lambda size_bytes: None)
        owner = jobs.model_and_owner_of(body).cache_owner
        if not owner:
            raise invalid("`cache_owner` must name the owner to erase.", "cache_owner")
        for holding in list(self._open.get(owner, ())):
            holding.end(ApiError("overloaded", "This request was ended, since its owner's data was erased."))
        if otherwise is None:
            await reply.json({"erased_pages": 0})
        else:
            await otherwise(_unread(http, body), reply)

    def stats(self) -> dict[str, int]:
        """Return this model's part of `/stats`."""
        gauges = {"waiting": self._worker.waiting, "request_bytes": self._memory.held_bytes}
        return gauges | {name: self._counts[name] for name in metrics.COUNTERS}

    def prometheus_text(self) -> bytes:
        """Return this model's part of `/metrics`."""
        return metrics.prometheus_text(self.stats())

    async def _find_model_and_owner(self, http: HttpRequest, body: RawBody, holding: Holding) -> ModelAndOwner:
        """Find a body's model and owner, and assign the request to that owner unless a header has named one."""
        if held_size(body) <= _MAX_SEARCH_BYTES:
            named = jobs.model_and_owner_of(body)
        else:
            named = await self._helpers.run(holding.owner, Job(jobs.find_model_and_owner, (body,), _PREPARING))
        if not owner_in_header(http):
            holding.assign_to(named.cache_owner or "")
        return named

    @contextmanager
    def _admitted(self, holding: Holding) -> Iterator[None]:
        """Count a request among its owner's open ones during the block, or raise a 503. This counts refusals too."""
        owner = holding.owner
        if len(self._open.get(owner, ())) >= self._max_open:
            self._counts["refused_queue_full"] += 1
            raise queue_full()
        self._open.setdefault(owner, set()).add(holding)
        try:
            yield
        except ApiError as error:
            if isinstance(error, OverBudgetError):
                self._counts["refused_over_budget"] += 1
                raise invalid(error.message, error.param) from None  # The app would count it as the engine's.
            if error.code == "context_length_exceeded":
                self._counts["refused_too_long"] += 1
            raise
        finally:
            self._open[owner].remove(holding)
            if not self._open[owner]:
                del self._open[owner]

    async def _compute(self, request: PreparedRequest, holding: Holding) -> bytes:
        """Embed each input in a turn of its own, and return the body of the reply."""
        body = BytesIO()
        body.write(b'{"object":"list","data":[')
        for index, item in enumerate(request.inputs):
            entry = await self._worker.embed(holding.owner, request, index)
            self._counts["inputs"] += 1
            self._counts["tokens"] += len(item.tokens)
            holding.add(len(entry))
            if index:
                body.write(b",")
            body.write(entry)
        usage = {"prompt_tokens": request.total_tokens, "total_tokens": request.total_tokens}
        body.write(b'],"model":%b,"usage":%b}' % (msgspec.json.encode(self.name), msgspec.json.encode(usage)))
        return body.getvalue()


def _unread(http: HttpRequest, body: RawBody) -> HttpRequest:
    """Return a request as it was before its body was read, for another handler."""
    messages: list[Message] = [{"type": "http.request", "body": body.data}]

    async def receive() -> Message:
        if messages:
            return messages.pop()
        return await http.receive()

    return HttpRequest(http.scope, receive)
