"""The one thread that computes embeddings, at which owners take turns an input at a time."""

import asyncio
import base64
from functools import partial

import msgspec

from cachewall_backend.embeddings.jobs import PreparedRequest
from cachewall_backend.embeddings.model import EmbeddingModel
from cachewall_backend.engine.capacity import queue_full
from cachewall_wire.fair_queue import FairQueue
from cachewall_wire.job_thread import JobThread

_TURN_TIMEOUT_S = 60
_INPUT_TIMEOUT_S = 120
_LAST_INPUT_WAIT_S = 30  # at shutdown


class Worker:
    """Runs a model off the event loop. No two inputs are computed together, so none can change another's vector."""

    def __init__(self, model: EmbeddingModel) -> None:
        self._model = model
        self._thread = JobThread("embeddings")
        self._turns = FairQueue(1)

    @property
    def waiting(self) -> int:
        """How many requests wait for a turn."""
        return self._turns.waiting()

    async def embed(self, owner: str, request: PreparedRequest, index: int) -> bytes:
        """Return the reply's JSON for one input of a request. Raises a 503 if the wait is too long."""
        try:
            async with asyncio.timeout(_TURN_TIMEOUT_S):
                await self._turns.acquire(owner)
            try:
                async with asyncio.timeout(_INPUT_TIMEOUT_S):
                    return await self._thread.run(partial(self._compute, request, index))
            finally:
                self._turns.release(owner)
        except TimeoutError:
            raise queue_full() from None

    async def wipe(self) -> None:
        """Zero the weights, after the input that is being computed if that ends in time."""
        try:
            await asyncio.wait_for(self._thread.run(self._model.wipe), _LAST_INPUT_WAIT_S)
        except TimeoutError:
            self._model.wipe()

    def _compute(self, request: PreparedRequest, index: int) -> bytes:
        tokens, prompt_tokens = request.inputs[index]
        vector = self._model.embed(tokens, prompt_tokens, request.dimensions)
        embedding: str | list[float]
        if request.encoding_format == "base64":
            embedding = base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
        else:
            embedding = vector.tolist()
        return msgspec.json.encode({"object": "embedding", "index": index, "embedding": embedding})
