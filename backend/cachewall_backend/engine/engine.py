"""The engine: admission from any thread, and a loop of steps on one."""

import logging
import threading
from collections import Counter
from dataclasses import dataclass

import torch

from cachewall_backend.engine.request import FinishReason, Output, Request, Sample
from cachewall_backend.engine.sampler import sample
from cachewall_backend.engine.scheduler import Scheduler, Work
from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.errors import InvariantError
from cachewall_backend.kernels.attention import batch_order
from cachewall_backend.memory.layout import pages_for
from cachewall_backend.memory.pool import PagePool
from cachewall_backend.memory.store import OwnershipError
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_backend.runners.base import Limits, Model, Step
from cachewall_backend.states import SequenceState
from cachewall_wire.errors import ApiError, invalid

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Capacity:
    kv_tokens: int
    max_model_len: int
    max_running: int
    max_queue: int
    chunk_tokens: int

    @property
    def max_sequences(self) -> int:
        return self.max_running + self.max_queue

    @property
    def limits(self) -> Limits:
        return Limits(pages_for(self.kv_tokens), self.max_running, self.chunk_tokens, self.max_model_len)

    def too_long(self, prompt_tokens: int | str, max_tokens: int) -> ApiError:
        return ApiError(
            "context_length_exceeded",
            f"This model's maximum context length is {self.max_model_len} tokens, but the request has "
            f"{prompt_tokens} in the prompt and asks for {max_tokens} more.",
        )


class Engine:
    def __init__(self, model: Model, tokenizer: Tokenizer, capacity: Capacity) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.capacity = capacity
        self._runner = model.runner(capacity.limits)
        self.store = self._runner.store
        pool = PagePool(capacity.limits.pages, self.store.zero)
        self.scheduler = Scheduler(pool, max_running=capacity.max_running, chunk_tokens=capacity.chunk_tokens)
        self.counts: Counter[str] = Counter()
        self._changed = threading.Condition()  # guards the four fields below
        self._arrived: list[Sequence] = []
        self._cancelled: set[Request] = set()
        self._live: dict[Request, list[Sequence]] = {}
        self._stopped = False

    def submit(self, request: Request) -> None:
        """Queue a request, or raise at once. No page is touched either way."""
        sequences = [Sequence(request, choice) for choice in range(request.choices)]
        with self._changed:
            refusal = self._refusal(request)
            for sequence in sequences:
                sequence.become(SequenceState.REJECTED if refusal else SequenceState.WAITING)
            if refusal:
                raise refusal
            self._live[request] = sequences
            self._arrived += sequences
            self._changed.notify()

    def cancel(self, request: Request) -> None:
        with self._changed:
            if request in self._live:
                self._cancelled.add(request)

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def run(self) -> None:
        """Step until stopped. A broken invariant ends the loop, and fails every request with it."""
        try:
            while self._wait_for_work():
                self.step()
        finally:
            self.stop()
            for request in list(self._live):
                request.deliver(_stopping())

    def step(self) -> None:
        self._take_messages()
        batch = sorted(self.scheduler.plan(), key=lambda work: batch_order(work.span))
        if batch:
            with torch.inference_mode():
                self._compute(batch)
        if not self.scheduler.running:
            self.scheduler.pool.check_idle()

    def _refusal(self, request: Request) -> ApiError | None:
        capacity = self.capacity
        for tokens, max_tokens in request.prompts:
            if len(tokens) + max_tokens > capacity.max_model_len:
                self.counts["refused_too_long"] += 1
                return capacity.too_long(len(tokens), max_tokens)
        if request.choices > capacity.max_sequences:
            return invalid(f"A request may have at most {capacity.max_sequences} choices.", "n")
        if self._stopped:
            return _stopping()
        if sum(map(len, self._live.values())) + request.choices > capacity.max_sequences:
            self.counts["refused_queue_full"] += 1
            return queue_full()
        return None

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._live or self._stopped)
            return not self._stopped

    def _take_messages(self) -> None:
        with self._changed:
            arrived, self._arrived = self._arrived, []
            cancelled, self._cancelled = self._cancelled, set()
        for sequence in arrived:
            self.scheduler.add(sequence)
        for request in cancelled:
            self._abort(request, SequenceState.CANCELLED)

    def _compute(self, batch: list[Work]) -> None:
        tokens = [token for sequence, span in batch for token in sequence.tokens[span.start : span.end]]
        rows = [row for row, (sequence, span) in enumerate(batch) if span.end == len(sequence.tokens)]
        try:
            result = self._runner.run(Step([work.span for work in batch], tokens))
            drawn = sample(result, rows, [batch[row].sequence for row in rows])
        except OwnershipError as error:
            self._refuse(batch, error.reasons)  # Nothing ran: the others are planned again in the next step.
            return
        except torch.OutOfMemoryError:
            log.exception("a step ran out of memory; a smaller --kv-tokens leaves more for it")
            for work in batch:
                self._fail(work.sequence.request, ApiError("overloaded", "The server ran out of memory."))
            return
        self._refuse(batch, dict.fromkeys(drawn.faulty, "a page's stamp disagrees with the block table"))
        for work in batch:
            if work.sequence.state is not SequenceState.FAILED:
                self.scheduler.advance(work)
        for row, chosen in zip(rows, drawn.samples, strict=True):
            if batch[row].sequence.state is not SequenceState.FAILED:
                self._emit(batch[row].sequence, chosen)

    def _refuse(self, batch: list[Work], reasons: dict[int, str]) -> None:
        for index, reason in reasons.items():
            self.counts["ownership_violations"] += 1
            log.error("refused to read KV pages: %s", reason)
            message = f"The request was stopped before its KV pages were read: {reason}."
            self._fail(batch[index].sequence.request, ApiError("kv_ownership_violation", message))

    def _emit(self, sequence: Sequence, chosen: Sample) -> None:
        if sequence.state is not SequenceState.DECODE:
            raise InvariantError(f"a sequence in {sequence.state} reached the sampler")
        request, token, constraint = sequence.request, chosen.token, sequence.constraint
        if constraint and (error := constraint.advance(token)):
            self._fail(request, error)
            return
        sequence.tokens.append(token)
        self.counts["generated_tokens"] += 1
        is_stop = token in request.sampling.stop_tokens
        silent = is_stop or (token in self.tokenizer.special and token not in request.sampling.spelled_tokens)
        is_stop = is_stop or (constraint is not None and constraint.is_complete)
        text = sequence.text.push(
            b"" if silent else self.tokenizer.token_bytes[token], last=is_stop or sequence.at_limit
        )
        reason: FinishReason | None = None
        if is_stop or sequence.text.stopped:
            reason = "stop"
        elif sequence.at_limit:
            reason = "length"
        if reason:
            self._retire(sequence, SequenceState.FINISHED)
        request.deliver(Output(sequence.choice, chosen, text, reason))

    def _fail(self, request: Request, error: ApiError) -> None:
        if request in self._live:
            self._abort(request, SequenceState.FAILED)
            request.deliver(error)

    def _abort(self, request: Request, state: SequenceState) -> None:
        for sequence in list(self._live.get(request, ())):
            self._retire(sequence, state)

    def _retire(self, sequence: Sequence, state: SequenceState) -> None:
        self.scheduler.remove(sequence, state)
        with self._changed:
            siblings = self._live[sequence.request]
            siblings.remove(sequence)
            if not siblings:
                del self._live[sequence.request]


def queue_full() -> ApiError:
    return ApiError("overloaded", "The queue is full. Try again shortly.", headers={"retry-after": "1"})


def _stopping() -> ApiError:
    return ApiError("overloaded", "The server is shutting down.")
