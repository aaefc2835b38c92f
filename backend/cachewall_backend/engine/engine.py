"""The engine: admission from any thread, and a loop of steps on one."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import torch

from cachewall_backend.engine.capacity import Capacity, queue_full
from cachewall_backend.engine.fairness import displaced
from cachewall_backend.engine.request import FinishReason, Output, Request, Sample
from cachewall_backend.engine.sampler import sample
from cachewall_backend.engine.scheduler import Scheduler, Work
from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.engine.transfer import Transfer, broken
from cachewall_backend.errors import InvariantError
from cachewall_backend.kernels.attention import batch_order
from cachewall_backend.memory.pool import PagePool
from cachewall_backend.memory.store import OwnershipError
from cachewall_backend.memory.wipe import wipe_device
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_backend.runners.base import Model, Step
from cachewall_backend.states import SequenceState
from cachewall_wire.errors import ApiError, invalid

Result = TypeVar("Result")

log = logging.getLogger(__name__)

_EXPIRE_EVERY_S = 1.0
_MAX_CALLS = 1024


class Engine:
    def __init__(self, model: Model, tokenizer: Tokenizer, capacity: Capacity, fingerprint: str = "") -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.capacity = capacity
        self.fingerprint = fingerprint  # of the model's files
        self.runner = model.runner(capacity.limits)
        self.store = self.runner.store
        pool = PagePool(capacity.limits.pages, self.store.zero)
        self.scheduler = Scheduler(pool, max_running=capacity.max_running, chunk_tokens=capacity.chunk_tokens)
        self.counts: Counter[str] = Counter()
        self.clock = time.monotonic
        self.on_transfer: Callable[[Transfer, bool], Any] = lambda transfer, is_new: None  # new, or no longer wanted
        self._announced: dict[Transfer, bool] = {}
        self._expired_at = 0.0
        self._changed = threading.Condition()  # guards the five fields below
        self._messages: list[Callable[[], object]] = []  # a few for each live request and transfer
        self._calls: list[tuple[Callable[[], Any], Future[Any]]] = []
        self._live: dict[Request, list[Sequence]] = {}
        self._leaving: set[Request] = set()  # live, but their places in the queue are given away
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
            self._post(partial(self.scheduler.add, sequences))

    def cancel(self, request: Request) -> None:
        with self._changed:
            if request in self._live:
                self._post(lambda: self._abort(request, SequenceState.CANCELLED))

    def call(self, work: Callable[[], Result]) -> "Future[Result]":
        """Between two steps, on the engine's thread. Only an `ApiError` is the caller's to handle."""
        future: Future[Result] = Future()
        with self._changed:
            if self._stopped or len(self._calls) >= _MAX_CALLS:
                raise _stopping() if self._stopped else queue_full()
            self._calls.append((work, future))
            self._changed.notify()
        return future

    def give_up(self, transfer: Transfer, error: ApiError) -> None:
        """Fail its request. The pages wait for `hand_back`."""
        self._post(lambda: self._fail_transfer(self.scheduler.transfers[transfer] if transfer.wanted else None, error))

    def hand_back(self, transfer: Transfer) -> None:
        self._post(lambda: self._fail_transfer(self.scheduler.end_transfer(transfer), broken("it is incomplete")))

    def erase(self, owner: str) -> int:
        """Through `call`. It ends the owner's requests too, and returns the number of pages that it zeroed."""
        events = self.scheduler.pool.events
        before = events["zeroed_pages"]
        for request in {one.request for one in self.scheduler.running + self.scheduler.waiting}:
            if request.owner == owner:
                self._fail(
                    request, ApiError("overloaded", "The request was ended, since its owner's cache was erased.")
                )
        self.scheduler.pool.erase(owner)
        self._zero(*self.runner.scratch())
        return events["zeroed_pages"] - before

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def wipe(self) -> None:
        """After `run` has ended. Nothing can be computed afterwards."""
        self._zero(self.store.data, *self.runner.scratch(), *self.model.weights())
        if self.model.device.type == "cuda":
            wipe_device(self.model.device)

    def run(self) -> None:
        """Step until stopped. A broken invariant ends the loop, and fails every request with it."""
        try:
            while not self._stopped:
                if not self.step():
                    with self._changed:
                        self._changed.wait_for(lambda: self._messages or self._calls or self._stopped, _EXPIRE_EVERY_S)
        finally:
            self.stop()
            for request in list(self._live):
                request.deliver(_stopping())
            for _, future in self._calls:
                if future.set_running_or_notify_cancel():
                    future.set_exception(_stopping())

    def step(self) -> bool:
        """Whether there was anything to compute."""
        scheduler, was_idle = self.scheduler, self.scheduler.is_idle
        scheduler.pool.now = self.clock()
        self._take_messages()
        if scheduler.pool.now >= self._expired_at + _EXPIRE_EVERY_S:
            self._expired_at = scheduler.pool.now
            scheduler.pool.expire(self.capacity.cache_seconds)
        batch = sorted(scheduler.plan(), key=lambda work: batch_order(work.span))
        self._announce_transfers()
        if batch:
            with torch.inference_mode():
                self._compute(batch)
        if scheduler.is_idle and (batch or not was_idle):
            scheduler.pool.check_idle()
        return bool(batch)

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
        staying = {one: sequences for one, sequences in self._live.items() if one not in self._leaving}
        excess = sum(map(len, staying.values())) + request.choices - capacity.max_sequences
        leaving = displaced(staying, request, excess) if excess > 0 else []
        self.counts["refused_queue_full"] += 1 if leaving is None else len(leaving)
        for one in leaving or ():
            self._leaving.add(one)
            self._post(partial(self._fail, one, queue_full()))
        return queue_full() if leaving is None else None

    def _post(self, message: Callable[[], object]) -> None:
        with self._changed:
            self._messages.append(message)
            self._changed.notify()

    def _take_messages(self) -> None:
        with self._changed:
            messages, calls, self._messages, self._calls = self._messages, self._calls, [], []
        for message in messages:
            message()
        for work, future in calls:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except ApiError as error:
                    future.set_exception(error)

    def _announce_transfers(self) -> None:
        before, self._announced = self._announced, {transfer: transfer.wanted for transfer in self.scheduler.transfers}
        for transfer, wanted in self._announced.items():
            if before.get(transfer) != wanted:
                self.on_transfer(transfer, transfer not in before)

    def _fail_transfer(self, sequence: Sequence | None, error: ApiError) -> None:
        if sequence:
            self.counts["failed_transfers"] += 1
            self._fail(sequence.request, error)

    @torch.inference_mode()
    def _zero(self, *tensors: torch.Tensor) -> None:
        for tensor in tensors:
            tensor.zero_()

    def _compute(self, batch: list[Work]) -> None:
        tokens = [token for sequence, span in batch for token in sequence.tokens[span.start : span.end]]
        rows = [row for row, (sequence, span) in enumerate(batch) if span.end == len(sequence.tokens)]
        try:
            result = self.runner.run(Step([work.span for work in batch], tokens))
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
        if reason and request.parks:
            sequence.become(SequenceState.PARKED)
        elif reason:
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
                self._leaving.discard(sequence.request)


def _stopping() -> ApiError:
    return ApiError("overloaded", "The server is shutting down.")
