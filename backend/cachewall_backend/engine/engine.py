"""The engine, which admits requests from any thread and runs a loop of steps on one."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import torch

from cachewall_backend.engine.capacity import Capacity, queue_full
from cachewall_backend.engine.fairness import requests_to_displace
from cachewall_backend.engine.inbox import Inbox, shutting_down
from cachewall_backend.engine.request import FinishReason, Output, Prompt, Request, Sample, too_long
from cachewall_backend.engine.sampler import sample
from cachewall_backend.engine.scheduler import Scheduler, Work
from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.engine.transfer import Transfer, transfer_failed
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

STALLED_AFTER_S = 60.0

_EXPIRE_EVERY_S = 1.0

# A step waits for the masks that follow the last one's tokens, but only for this share of that step's time.
_MASK_WAIT_SHARE = 0.25
_MIN_MASK_WAIT_S = 0.001
_MAX_MASK_WAIT_S = 0.02


class Engine:
    """Runs requests on a model, with a KV pool and a scheduler of its own.

    `run`, `step` and `erase` belong to the engine's thread. The other public methods may be called from any thread.
    """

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
        self._last_expiry = 0.0
        self._step_began: float | None = None
        self._just_paused: list[Sequence] = []  # those that the last step left waiting for their grammars
        self._mask_deadline = 0.0

        # A decode worker's receiver sets these two. They are called on the engine's thread.
        self.on_transfer_started: Callable[[Transfer], object] = lambda transfer: None
        self.on_transfer_unwanted: Callable[[Transfer], object] = lambda transfer: None
        self._announced_transfers: dict[Transfer, bool] = {}  # whether each was still wanted

        self._inbox = Inbox()  # Its lock also guards the two fields below.
        self._live: dict[Request, list[Sequence]] = {}
        self._displaced: set[Request] = set()  # live, but their places in the queue are given away

    @property
    def is_stalled(self) -> bool:
        """Whether the engine has stopped, or has been in one step for too long."""
        if self._inbox.closed:
            return True
        return self._step_began is not None and time.monotonic() - self._step_began > STALLED_AFTER_S

    def check_lengths(self, prompts: list[Prompt]) -> None:
        """Raise if a prompt and its output would not fit, as `submit` does."""
        max_model_len = self.capacity.max_model_len
        for tokens, max_tokens in prompts:
            if len(tokens) + max_tokens > max_model_len:
                self.counts["refused_too_long"] += 1
                raise too_long(max_model_len, len(tokens), max_tokens)

    def submit(self, request: Request) -> None:
        """Queue a request, or raise at once. No page is touched either way."""
        sequences = [Sequence(request, choice) for choice in range(request.choices)]
        with self._inbox.lock:
            try:
                self._admit(request)
            except ApiError:
                for sequence in sequences:
                    sequence.transition_to(SequenceState.REJECTED)
                raise
            for sequence in sequences:
                sequence.transition_to(SequenceState.WAITING)
            self._live[request] = sequences
            self._inbox.post(partial(self.scheduler.add, sequences))

    def cancel(self, request: Request) -> None:
        """End a request before the next step, unless it has ended already."""
        with self._inbox.lock:
            if request in self._live:
                self._inbox.post(partial(self._abort, request, SequenceState.CANCELLED))

    def resume(self, request: Request, choice: int, mask: bytes | None) -> None:
        """Let a choice go on, now that its grammar has taken its last token. With no mask, the choice is complete."""

        def set_mask() -> None:
            for sequence in self._live.get(request, ()):
                if sequence.choice == choice:
                    sequence.mask = mask
                    sequence.awaits_grammar = False

        self._inbox.post(set_mask)

    def call_between_steps(self, function: Callable[[], Result]) -> "Future[Result]":
        """Run a function on the engine's thread. An `ApiError` goes to the future; any other error stops the engine."""
        return self._inbox.call(function)

    def fail_transfer(self, transfer: Transfer, error: ApiError) -> None:
        """Fail a transfer's request. Its pages stay out of use until `end_transfer`."""

        def fail() -> None:
            if transfer.wanted:
                self._fail_receiving(self.scheduler.transfers[transfer], error)

        self._inbox.post(fail)

    def end_transfer(self, transfer: Transfer) -> None:
        """Take back the pages of a transfer that can no longer write. Its request goes on only if it is complete."""

        def end() -> None:
            incomplete = self.scheduler.end_transfer(transfer)
            if incomplete:
                self._fail_receiving(incomplete, transfer_failed("it is incomplete"))

        self._inbox.post(end)

    def erase(self, owner: str) -> int:
        """End an owner's requests and zero its pages, and return how many. Use it through `call_between_steps`."""
        pool = self.scheduler.pool
        zeroed_before = pool.events["zeroed_pages"]
        sequences = self.scheduler.running + self.scheduler.waiting
        for request in {sequence.request for sequence in sequences if sequence.owner == owner}:
            self._abort(request, SequenceState.CANCELLED)  # A failure would free its public pages too.
            request.deliver(ApiError("overloaded", "The request was ended, since its owner's cache was erased."))
        pool.erase(owner)
        _zero_tensors(*self.runner.scratch())
        return pool.events["zeroed_pages"] - zeroed_before

    def stop(self) -> None:
        """Make `run` return after the present step."""
        self._inbox.close()

    def wipe(self) -> None:
        """Zero the pool, the buffers and the weights, once `run` has ended. Nothing can be computed afterwards."""
        _zero_tensors(self.store.data, *self.runner.scratch(), *self.model.weights())
        if self.model.device.type == "cuda":
            wipe_device(self.model.device)

    def run(self) -> None:
        """Step until stopped. A broken invariant ends the loop, and fails every request with it."""
        try:
            while not self._inbox.closed:
                self._step_began = time.monotonic()
                did_work = self.step()
                self._step_began = None
                if not did_work:
                    self._inbox.wait(_EXPIRE_EVERY_S)
        finally:
            self.stop()
            for request in list(self._live):
                request.deliver(shutting_down())
            self._inbox.fail_pending_calls()

    def step(self) -> bool:
        """Take in what other threads have sent, and compute one batch. Returns whether there was one."""
        scheduler = self.scheduler
        was_idle = scheduler.is_idle
        now = self.clock()
        scheduler.pool.now = now
        self._inbox.run_pending()
        self._wait_briefly_for_masks()
        self._emit_resumed()
        if now >= self._last_expiry + _EXPIRE_EVERY_S:
            self._last_expiry = now
            scheduler.pool.expire(self.capacity.cache_seconds)
        batch = sorted(scheduler.plan(), key=lambda work: batch_order(work.span))
        self._announce_transfers()
        if batch:
            started = time.monotonic()
            with torch.inference_mode():
                self._compute(batch)
            self._set_mask_deadline(step_seconds=time.monotonic() - started)
        if scheduler.is_idle and (batch or not was_idle):
            scheduler.pool.check_idle()
        return bool(batch)

    def _admit(self, request: Request) -> None:
        """Raise if the request must be refused, and make room for it otherwise. The caller holds the lock."""
        capacity = self.capacity
        self.check_lengths(request.prompts)
        if request.choices > capacity.max_sequences:
            raise invalid(f"A request may have at most {capacity.max_sequences} choices.", "n")
        if self._inbox.closed:
            raise shutting_down()
        self._make_room_in_queue(request)

    def _make_room_in_queue(self, newcomer: Request) -> None:
        """If the queue is full, displace requests of a larger owner, or raise if there is none."""
        queued = {request: sequences for request, sequences in self._live.items() if request not in self._displaced}
        missing_places = sum(map(len, queued.values())) + newcomer.choices - self.capacity.max_sequences
        if missing_places <= 0:
            return
        displaced = requests_to_displace(queued, newcomer, missing_places)
        if displaced is None:
            self.counts["refused_queue_full"] += 1
            raise queue_full()
        self.counts["refused_queue_full"] += len(displaced)
        for request in displaced:
            self._displaced.add(request)
            self._inbox.post(partial(self._fail, request, queue_full()))

    def _set_mask_deadline(self, step_seconds: float) -> None:
        wait_s = min(max(step_seconds * _MASK_WAIT_SHARE, _MIN_MASK_WAIT_S), _MAX_MASK_WAIT_S)
        self._mask_deadline = time.monotonic() + wait_s

    def _wait_briefly_for_masks(self) -> None:
        """Give quick grammars the time to join the next step. A slow one's sequence sits it out, and holds up none."""
        paused = self._just_paused
        self._just_paused = []
        while any(sequence.awaits_grammar and sequence.state is SequenceState.DECODE for sequence in paused):
            remaining_s = self._mask_deadline - time.monotonic()
            if remaining_s <= 0:
                return
            self._inbox.wait(remaining_s)
            self._inbox.run_pending()

    def _emit_resumed(self) -> None:
        """Emit the samples that their grammars have taken. One that was preempted waits until it is computed again."""
        for sequence in list(self.scheduler.running):
            sampled = sequence.pending_sample
            if sampled is not None and not sequence.awaits_grammar and sequence.state is SequenceState.DECODE:
                sequence.pending_sample = None
                self._emit(sequence, sampled)

    def _announce_transfers(self) -> None:
        """Tell the receiver of each transfer that is new, or no longer wanted, since the last step."""
        previous = self._announced_transfers
        self._announced_transfers = {transfer: transfer.wanted for transfer in self.scheduler.transfers}
        for transfer, wanted in self._announced_transfers.items():
            if transfer not in previous:
                self.on_transfer_started(transfer)
            elif previous[transfer] != wanted:
                self.on_transfer_unwanted(transfer)

    def _compute(self, batch: list[Work]) -> None:
        """Run the model on a batch, and emit a token for each sequence whose span reaches its end."""
        tokens = []
        sampled_rows = []
        sampled_sequences = []
        for row, (sequence, span) in enumerate(batch):
            tokens += sequence.tokens[span.start : span.end]
            if span.end == len(sequence.tokens) and sequence.pending_sample is None:
                sampled_rows.append(row)
                sampled_sequences.append(sequence)
        try:
            result = self.runner.run(Step([work.span for work in batch], tokens))
            samples, faulty_rows = sample(result, sampled_rows, sampled_sequences)
        except OwnershipError as error:
            # Nothing ran, so the other sequences are planned again in the next step.
            for row, reason in error.reasons.items():
                self._fail_violation(batch[row].sequence, reason)
            return
        except torch.OutOfMemoryError:
            log.exception("a step ran out of memory; a smaller --kv-tokens leaves more for it")
            for work in batch:
                self._fail(work.sequence.request, ApiError("overloaded", "The server ran out of memory."))
            return
        for row in faulty_rows:
            self._fail_violation(batch[row].sequence, "a page's stamp disagrees with the block table")
        for work in batch:
            if work.sequence.state is not SequenceState.FAILED:
                self.scheduler.advance(work)
        for sequence, sampled in zip(sampled_sequences, samples, strict=True):
            if sequence.state is not SequenceState.FAILED:
                self._take_sample(sequence, sampled)

    def _take_sample(self, sequence: Sequence, sampled: Sample) -> None:
        """Emit a sample, or pause its sequence while its grammar takes it."""
        if sequence.state is not SequenceState.DECODE:
            raise InvariantError(f"a sequence in {sequence.state} reached the sampler")
        constraint = sequence.request.constraint
        if constraint is None:
            self._emit(sequence, sampled)
            return
        sequence.pending_sample = sampled
        sequence.awaits_grammar = True
        self._just_paused.append(sequence)
        constraint.on_sampled(sequence.choice, sampled.token)

    def _emit(self, sequence: Sequence, sampled: Sample) -> None:
        """Append a sampled token to its sequence, finish the sequence if it is the last, and deliver it."""
        request = sequence.request
        sequence.append(sampled.token)
        self.counts["generated_tokens"] += 1
        text, finish_reason = self._detokenize(sequence, sampled.token)
        if finish_reason and request.keep_pages:
            sequence.transition_to(SequenceState.SENDING)
        elif finish_reason:
            self._retire(sequence, SequenceState.FINISHED)
        request.deliver(Output(sequence.choice, sampled, text, finish_reason))

    def _detokenize(self, sequence: Sequence, token: int) -> tuple[str, FinishReason | None]:
        """Return the text that the sequence's newest token makes final, and why the sequence ends, if it does."""
        sampling = sequence.request.sampling
        is_stop_token = token in sampling.stop_tokens
        is_skipped = sampling.skip_special_tokens and token in self.tokenizer.special_tokens
        is_hidden = is_skipped and token not in sampling.visible_special_tokens
        data = b"" if is_stop_token or is_hidden else self.tokenizer.token_bytes[token]
        stops = is_stop_token or (sequence.request.constraint is not None and sequence.mask is None)
        may_stop = sequence.generated_tokens > sampling.min_tokens
        text = sequence.text.push(data, last=stops or sequence.reached_max_tokens, may_stop=may_stop)
        if stops or sequence.text.stopped:
            return text, "stop"
        if sequence.reached_max_tokens:
            return text, "length"
        return text, None

    def _fail_violation(self, sequence: Sequence, reason: str) -> None:
        self.counts["ownership_violations"] += 1
        log.error("refused to read KV pages: %s", reason)
        message = f"The request was stopped before its KV pages were read: {reason}."
        self._fail(sequence.request, ApiError("kv_ownership_violation", message))

    def _fail_receiving(self, sequence: Sequence, error: ApiError) -> None:
        self.counts["failed_transfers"] += 1
        self._fail(sequence.request, error)

    def _fail(self, request: Request, error: ApiError) -> None:
        if request in self._live:
            self._abort(request, SequenceState.FAILED)
            request.deliver(error)

    def _abort(self, request: Request, state: SequenceState) -> None:
        for sequence in list(self._live.get(request, ())):
            self._retire(sequence, state)

    def _retire(self, sequence: Sequence, state: SequenceState) -> None:
        """Remove a sequence that has ended, and forget its request if it was the last."""
        self.scheduler.remove(sequence, state)
        with self._inbox.lock:
            siblings = self._live[sequence.request]
            siblings.remove(sequence)
            if not siblings:
                del self._live[sequence.request]
                self._displaced.discard(sequence.request)


@torch.inference_mode()
def _zero_tensors(*tensors: torch.Tensor) -> None:
    for tensor in tensors:
        tensor.zero_()
