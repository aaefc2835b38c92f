"""Launching steps and reading their results, with one step in flight while the next is prepared.

A *launched* step is queued on the device. Nothing that it computes is trusted until it has been *read*: only then are
its faults known, and only then are its pages offered to the cache and its samples delivered. The next step may be
launched before that, and takes those samples on the device. So a sequence that turns out to have stopped or failed is
in one step too many. That step wrote one token to a page that only the sequence held, and its results are dropped.

Pages may be freed and given out again while a step that uses them is in flight. The device does steps, zeroing and a
transfer's writes in one queue, so each comes after the last, and the stamps are checked in that same order.
"""

import logging
import time
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch

from cachewall_backend.engine.emitter import Emitter
from cachewall_backend.engine.live_requests import LiveRequests
from cachewall_backend.engine.sampler import Sampler, UnreadSamples
from cachewall_backend.engine.scheduler import Scheduler, Work
from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.errors import InvariantError
from cachewall_backend.kernels.attention import batch_order
from cachewall_backend.memory.store import OwnershipError
from cachewall_backend.runners.base import CarriedTokens, Runner, Step
from cachewall_backend.states import SequenceState
from cachewall_wire.errors import ApiError

log = logging.getLogger(__name__)

_COMPUTING = (SequenceState.DECODE, SequenceState.PREFILL)


class _LaunchedStep(NamedTuple):
    batch: list[Work]
    unread: UnreadSamples


class StepPipeline:
    """Runs the scheduler's batches through the runner and the sampler. It belongs to the engine's thread."""

    def __init__(
        self,
        runner: Runner,
        sampler: Sampler,
        scheduler: Scheduler,
        emitter: Emitter,
        live: LiveRequests,
        counts: Counter[str],
    ) -> None:
        self._runner = runner
        self._sampler = sampler
        self._scheduler = scheduler
        self._emitter = emitter
        self._live = live
        self._counts = counts
        self._in_flight: _LaunchedStep | None = None

    @property
    def has_step_in_flight(self) -> bool:
        """Whether a step has been launched and not read."""
        return self._in_flight is not None

    def run(self, batch: list[Work], *, overlaps: bool) -> None:
        """Launch a batch, which may be empty, and read the step before it.

        The batch is read too, unless steps overlap. One that samples for a grammar always is, since the next mask
        depends on its token.
        """
        started = time.monotonic()
        launched = self._try_to_launch(batch) if batch else None
        self.finish()
        if launched is None:
            return
        self._in_flight = launched
        if not overlaps or any(sequence.mask is not None for sequence in launched.unread.sequences):
            self.finish()
            self._emitter.set_mask_deadline(step_seconds=time.monotonic() - started)

    def finish(self) -> None:
        """Wait for the step in flight, if there is one. Fail its faulty spans, and advance and emit the others."""
        if self._in_flight is None:
            return
        batch, unread = self._in_flight
        self._in_flight = None
        samples, faulty_rows = unread.read()
        if faulty_rows:
            self._fail_violations(batch, dict.fromkeys(faulty_rows, "a page's stamp disagrees with the block table"))
        for work in batch:
            if work.sequence.state in _COMPUTING:
                self._scheduler.advance(work)
        for sequence, sampled in zip(unread.sequences, samples, strict=True):
            sequence.unread_samples -= 1
            if sequence.state in _COMPUTING:
                self._emitter.take_sample(sequence, sampled)

    def _try_to_launch(self, batch: list[Work]) -> _LaunchedStep | None:
        """Launch a batch, or fail the requests that keep it from running, after they have had their earlier tokens."""
        batch = sorted(batch, key=lambda work: batch_order(work.span))
        try:
            return self._launch(batch)
        except OwnershipError as error:
            # Nothing ran, so the other sequences are planned again in the next step.
            self.finish()
            self._fail_violations(batch, error.reasons)
        except torch.OutOfMemoryError:
            log.exception("a step ran out of memory; a smaller --kv-tokens leaves more for it")
            self.finish()
            for work in batch:
                self._live.fail(work.sequence.request, ApiError("overloaded", "The server ran out of memory."))
        return None

    def _launch(self, batch: list[Work]) -> _LaunchedStep:
        """Queue the forward pass, and the sampling of a token for each sequence whose span reaches its end."""
        tokens: list[int] = []
        carrying: dict[int, Sequence] = {}  # by the place of its token in `tokens`
        sampled_rows = []
        sampled_sequences = []
        for row, (sequence, span) in enumerate(batch):
            if sequence.unread_samples:
                carrying[len(tokens)] = sequence
                tokens.append(0)
            else:
                tokens += sequence.tokens[span.start : span.end]
            if span.end >= len(sequence.tokens) and sequence.pending_sample is None:
                sampled_rows.append(row)
                sampled_sequences.append(sequence)
        step = Step([work.span for work in batch], tokens, self._carried_tokens(carrying))
        with torch.inference_mode():
            unread = self._sampler.start(self._runner.run(step), sampled_rows, sampled_sequences)
        for sequence, span in batch:
            sequence.launched_tokens = span.end
        for sequence in sampled_sequences:
            sequence.unread_samples += 1
        return _LaunchedStep(batch, unread)

    def _carried_tokens(self, carrying: Mapping[int, Sequence]) -> CarriedTokens | None:
        """Say where the step in flight leaves the newest token of each of these sequences."""
        if not carrying:
            return None
        if self._in_flight is None or self._in_flight.unread.tokens is None:
            raise InvariantError("a sequence has an unread sample that no step holds")
        index_by_sequence = {sequence: index for index, sequence in enumerate(self._in_flight.unread.sequences)}
        indices = [index_by_sequence[sequence] for sequence in carrying.values()]
        return CarriedTokens(self._in_flight.unread.tokens, indices, rows=list(carrying))

    def _fail_violations(self, batch: list[Work], reasons: Mapping[int, str]) -> None:
        """Fail the requests of those rows. A sequence that failed in the step before is not counted again."""
        new_reasons = {
            row: why for row, why in reasons.items() if batch[row].sequence.state is not SequenceState.FAILED
        }
        for row, reason in new_reasons.items():
            self._counts["ownership_violations"] += 1
            log.error("refused to read KV pages: %s", reason)
            message = f"The request was stopped before its KV pages were read: {reason}."
            self._live.fail(batch[row].sequence.request, ApiError("kv_ownership_violation", message))
