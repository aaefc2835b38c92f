"""The engine, which admits requests from any thread and runs a loop of steps on one."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from itertools import chain
from typing import TypeVar

from cachewall_backend.engine.capacity import Capacity
from cachewall_backend.engine.emitter import Emitter
from cachewall_backend.engine.inbox import Inbox, shutting_down
from cachewall_backend.engine.live_requests import LiveRequests
from cachewall_backend.engine.pipeline import StepPipeline
from cachewall_backend.engine.request import Prompt, Request, too_long
from cachewall_backend.engine.sampler import Sampler
from cachewall_backend.engine.scheduler import Scheduler
from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.engine.transfer import Transfer, transfer_failed
from cachewall_backend.memory.pool import PagePool
from cachewall_backend.memory.wipe import find_leftovers, wipe_device, zero_tensors
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_backend.runners.base import Model
from cachewall_backend.states import SequenceState
from cachewall_wire.errors import ApiError, invalid

Result = TypeVar("Result")

STALLED_AFTER_S = 60.0

_EXPIRE_EVERY_S = 1.0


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
        self.overlaps = model.device.type == "cuda"  # whether a step is launched before the last one has been read

        # A decode worker's receiver sets these two. They are called on the engine's thread.
        self.on_transfer_started: Callable[[Transfer], object] = lambda transfer: None
        self.on_transfer_unwanted: Callable[[Transfer], object] = lambda transfer: None
        self._announced_transfers: dict[Transfer, bool] = {}  # whether each was still wanted

        self.sampler = Sampler(capacity.max_running, model.device)
        self._inbox = Inbox()
        self._live = LiveRequests(self.scheduler, self._inbox, self.counts, on_retired=self.sampler.forget)
        self._emitter = Emitter(tokenizer, self._live, self.counts)
        self._pipeline = StepPipeline(self.runner, self.sampler, self.scheduler, self._emitter, self._live, self.counts)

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
        max_sequences = self.capacity.max_sequences
        try:
            self.check_lengths(request.prompts)
            if request.choices > max_sequences:
                raise invalid(f"A request may have at most {max_sequences} choices.", "n")
            self._live.add(request, sequences, max_sequences)
        except ApiError:
            for sequence in sequences:
                sequence.transition_to(SequenceState.REJECTED)
            raise

    def cancel(self, request: Request) -> None:
        """End a request before the next step, unless it has ended already."""
        self._live.cancel(request)

    def resume(self, request: Request, choice: int, mask: bytes | None) -> None:
        """Let a choice go on, now that its grammar has taken its last token. With no mask, the choice is complete."""

        def set_mask() -> None:
            for sequence in self._live.sequences_of(request):
                if sequence.choice == choice:
                    sequence.mask = mask
                    sequence.awaits_grammar = False

        self._inbox.post(set_mask)

    def call_between_steps(self, function: Callable[[], Result]) -> "Future[Result]":
        """Run a function on the engine's thread. An `ApiError` goes to the future; any other error stops the engine.

        A step may be in flight. Work that the function queues on the device comes after it.
        """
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
        self._pipeline.finish()
        pool = self.scheduler.pool
        zeroed_before = pool.events["zeroed_pages"]
        sequences = self.scheduler.running + self.scheduler.waiting
        for request in {sequence.request for sequence in sequences if sequence.owner == owner}:
            self._live.abort(request, SequenceState.CANCELLED)  # A failure would free its public pages too.
            request.deliver(ApiError("overloaded", "The request was ended, since its owner's cache was erased."))
        pool.erase(owner)
        zero_tensors([*self.runner.scratch(), *self.sampler.scratch()], self.model.device)
        return pool.events["zeroed_pages"] - zeroed_before

    def stop(self) -> None:
        """Make `run` return after the present step."""
        self._inbox.close()

    def wipe(self) -> list[str]:
        """Zero the pool, the buffers and the weights, once `run` has ended. Nothing can be computed afterwards.

        It reads them back, and returns a description of each part that is not zero.
        """
        device = self.model.device
        tensors = {
            "the pool": self.store.tensors(),
            "the runner's buffers": self.runner.scratch(),
            "the sampler's buffers": self.sampler.scratch(),
            "the penalties' counts": self.sampler.token_counts(),
            "the weights": self.model.weights(),
        }
        zero_tensors(chain.from_iterable(tensors.values()), device)
        wipe_device(device)
        return find_leftovers(tensors, device)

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
            for request in self._live.requests():
                request.deliver(shutting_down())
            self._inbox.fail_pending_calls()

    def step(self) -> bool:
        """Take in what other threads have sent, and compute one batch. Returns whether there was any work.

        With `overlaps`, it launches that batch and delivers the outputs of the one before.
        """
        scheduler = self.scheduler
        was_idle = scheduler.is_idle
        now = self.clock()
        scheduler.pool.now = now
        self._inbox.run_pending()
        self._emitter.wait_briefly_for_masks(self._inbox)
        self._emitter.emit_resumed(scheduler.running)
        if now >= self._last_expiry + _EXPIRE_EVERY_S:
            self._last_expiry = now
            scheduler.pool.expire(self.capacity.cache_seconds)
        batch = scheduler.plan()
        self._announce_transfers()
        has_work = bool(batch) or self._pipeline.has_step_in_flight
        self._pipeline.run(batch, overlaps=self.overlaps)
        if scheduler.is_idle and (has_work or not was_idle):
            scheduler.pool.check_idle()
        return has_work

    def _announce_transfers(self) -> None:
        """Tell the receiver of each transfer that is new, or no longer wanted, since the last step."""
        previous = self._announced_transfers
        self._announced_transfers = {transfer: transfer.wanted for transfer in self.scheduler.transfers}
        for transfer, wanted in self._announced_transfers.items():
            if transfer not in previous:
                self.on_transfer_started(transfer)
            elif previous[transfer] != wanted:
                self.on_transfer_unwanted(transfer)

    def _fail_receiving(self, sequence: Sequence, error: ApiError) -> None:
        self.counts["failed_transfers"] += 1
        self._live.fail(sequence.request, error)
