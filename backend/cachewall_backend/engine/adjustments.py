"""Adjusting a step's logits by penalties, biases and grammars, each as one operation for the whole batch.

No loop here goes over a sequence's tokens or biases, since every other sequence would wait for it in every step.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.engine.token_counts import TokenCounts
from cachewall_backend.memory.staging import Uploader

_LAST_RESORT_BIAS = -1e30  # finite, since a grammar may allow nothing else


class PenalizedRows(NamedTuple):
    """The rows of a step that have one kind of penalty, and their slots in its counts."""

    counts: TokenCounts
    rows: Tensor | None  # None for all of them
    slots: Tensor

    def select(self, table: Tensor) -> Tensor:
        """Return these rows of a table that has all of the step's."""
        return table if self.rows is None else table.index_select(0, self.rows)

    def replace(self, table: Tensor, values: Tensor) -> Tensor:
        """Return a table with these rows replaced. The given one stays as it is."""
        return values if self.rows is None else table.index_copy(0, self.rows, values)

    def count_tokens(self, tokens: Tensor) -> None:
        """Add the step's tokens, of which there is one for each of its rows, to the counts."""
        self.counts.add(self.slots, self.select(tokens))


class Adjusted(NamedTuple):
    """Adjusted logits, and the rows whose next tokens must be counted."""

    scores: Tensor
    penalized: list[PenalizedRows]


class _Addition(NamedTuple):
    indices: NDArray[np.int64]  # in the flattened logits
    values: NDArray[Any]


class LogitAdjuster:
    """Adjusts logits, and keeps what the penalties need from one step to the next."""

    def __init__(self, max_sequences: int, uploader: Uploader) -> None:
        self._uploader = uploader
        self.all_counts = TokenCounts(max_sequences, uploader, counts_prompt=True)
        self.generated_counts = TokenCounts(max_sequences, uploader, counts_prompt=False)

    def adjust(self, logits: Tensor, sequences: list[Sequence]) -> Adjusted:
        """Return the scores to sample from. The logits, which have a row for each sequence, stay as they are."""
        vocab_size = logits.shape[1]
        repeating: dict[int, Sequence] = {}  # These are all by row.
        counting: dict[int, Sequence] = {}
        masks: dict[int, bytes] = {}
        biases = []
        early_stops = []
        for row, sequence in enumerate(sequences):
            sampling = sequence.request.sampling
            if sampling.repetition_penalty != 1:
                repeating[row] = sequence
            if sampling.presence_penalty or sampling.frequency_penalty:
                counting[row] = sequence
            if sampling.logit_bias:
                tokens, amounts = sampling.logit_bias_arrays
                biases.append(_Addition(row * vocab_size + np.asarray(tokens), np.asarray(amounts)))
            if sampling.min_tokens and sampling.stop_tokens and sequence.sampled_tokens < sampling.min_tokens:
                stop_tokens = np.asarray(sampling.stop_token_array)
                indices = row * vocab_size + stop_tokens[stop_tokens < vocab_size]
                early_stops.append(_Addition(indices, np.full(len(indices), _LAST_RESORT_BIAS)))
            if sequence.mask is not None:
                masks[row] = sequence.mask

        scores = logits
        penalized = []
        if repeating:
            rows = self._penalized_rows(self.all_counts, repeating, logits)
            scores = rows.replace(scores, self._penalize_repetition(rows.select(scores), rows.slots, repeating))
            penalized.append(rows)
        if counting:
            rows = self._penalized_rows(self.generated_counts, counting, logits)
            scores = rows.replace(scores, self._penalize_counts(rows.select(scores), rows.slots, counting))
            penalized.append(rows)
        if biases or early_stops or masks:
            scores = scores.clone(memory_format=torch.contiguous_format)
        for additions in (biases, early_stops):  # apart, so that no score gets two in an unknown order
            if additions:
                self._add(scores, additions)
        if masks:
            self._apply_masks(scores, masks)
        return Adjusted(scores, penalized)

    def _penalized_rows(self, counts: TokenCounts, sequences: dict[int, Sequence], logits: Tensor) -> PenalizedRows:
        row_count, vocab_size = logits.shape
        slots = self._uploader.upload_integers(counts.slots_for(list(sequences.values()), vocab_size))
        if len(sequences) == row_count:
            return PenalizedRows(counts, None, slots)
        return PenalizedRows(counts, self._uploader.upload_integers(list(sequences)), slots)

    def _penalize_repetition(self, scores: Tensor, slots: Tensor, sequences: dict[int, Sequence]) -> Tensor:
        settings = [sequence.request.sampling.repetition_penalty for sequence in sequences.values()]
        factors = self._uploader.upload(np.array(settings, np.float32)[:, None])
        is_repeated = self.all_counts.table.index_select(0, slots).bool()
        return torch.where(is_repeated, torch.where(scores > 0, scores / factors, scores * factors), scores)

    def _penalize_counts(self, scores: Tensor, slots: Tensor, sequences: dict[int, Sequence]) -> Tensor:
        samplings = [sequence.request.sampling for sequence in sequences.values()]
        settings = [(sampling.presence_penalty, sampling.frequency_penalty) for sampling in samplings]
        presence, frequency = self._uploader.upload(np.array(settings, np.float32).T[:, :, None]).unbind()
        counts = self.generated_counts.table.index_select(0, slots)
        return scores - (counts.sign() * presence + counts * frequency)

    def _add(self, scores: Tensor, additions: list[_Addition]) -> None:
        indices = np.concatenate([addition.indices for addition in additions])
        values = np.concatenate([addition.values for addition in additions], dtype=np.float32)
        scores.view(-1).index_add_(0, self._uploader.upload(indices), self._uploader.upload(values))

    def _apply_masks(self, scores: Tensor, masks: dict[int, bytes]) -> None:
        rows = self._uploader.upload_integers(list(masks))
        joined_masks = np.frombuffer(bytearray().join(masks.values()), np.uint8)
        mask_bytes = self._uploader.upload(joined_masks).view(len(masks), -1, 1)
        bits = self._uploader.upload(np.array([1 << bit for bit in range(8)], np.uint8))
        allowed = (mask_bytes & bits).flatten(1)[:, : scores.shape[1]]
        masked = scores.index_select(0, rows).masked_fill_(allowed == 0, -torch.inf)
        scores.index_copy_(0, rows, masked)
