"""Choosing the next token of every sequence at once, on the device, with one copy back to the host.

A row's result does not depend on the others: each sequence has its own random stream, ties go to the lower token, and
the width of every sum is set by the row's own settings. Log probabilities are the model's own: before penalties,
temperature and truncation.
"""

from array import array
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cachewall_backend.engine.request import Logprob, Sample, SamplingParams
from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.memory.store import upload
from cachewall_backend.runners.base import StepResult

_GREEDY_BELOW_TEMPERATURE = 1e-5
_LAST_RESORT_BIAS = -1e30  # finite, since a grammar may allow nothing else
_WEIGHT_OF_CERTAINTY = 2.0**52  # Doubles add whole numbers of this size exactly, so in any order.
_LEAST_CANDIDATES = 64
_UNSORTED = 0  # in place of a number of candidates


class SampledBatch(NamedTuple):
    """A step's samples, and the rows that failed the device's ownership check, whose samples must not be used."""

    samples: list[Sample]
    faulty_rows: list[int]


class _Adjustment(NamedTuple):
    indices: Tensor  # in the flattened logits
    values: Tensor


def sample(result: StepResult, rows: list[int], sequences: list[Sequence]) -> SampledBatch:
    """Sample a token for each of the sequences, whose logits are in those `rows` of the result."""
    # The faults and the table of samples are joined, so that the host waits for the device only once.
    on_device = []
    fault_count = 0
    if result.faults is not None:
        on_device.append(result.faults.double())
        fault_count = len(result.faults)
    table_width = 0
    if sequences:
        table = _sample_table(_select_rows(result.logits, rows).float(), sequences)
        on_device.append(table.flatten())
        table_width = table.shape[1]
    if not on_device:
        return SampledBatch([], [])
    values = torch.cat(on_device).tolist()

    samples = []
    for index, sequence in enumerate(sequences):
        start = fault_count + index * table_width
        samples.append(_read_sample(values[start : start + table_width], sequence.request.sampling.logprobs))
    return SampledBatch(samples, faulty_rows=[row for row in range(fault_count) if values[row]])


def _sample_table(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """Return a row of doubles for each sequence, which starts with its token.

    If any sequence asks for log probabilities, each row goes on with that of its token, then those of the likeliest
    tokens, and then those tokens.
    """
    tokens = _choose_tokens(_adjust_logits(logits, sequences), sequences)
    columns = [tokens]
    logprob_settings = [sequence.request.sampling.logprobs for sequence in sequences]
    alternative_counts = [count for count in logprob_settings if count is not None]
    if alternative_counts:
        logprobs = logits.log_softmax(1)
        likeliest = _best_tokens(logits, min(max(alternative_counts), logits.shape[1]))
        columns += [logprobs.gather(1, tokens), logprobs.gather(1, likeliest), likeliest]
    return torch.cat([column.double() for column in columns], 1)


def _read_sample(row: list[float], alternative_count: int | None) -> Sample:
    """Turn a row of `_sample_table` into a sample with the number of alternatives that its request asked for."""
    if alternative_count is None:
        return Sample(int(row[0]))
    token, logprob, *likeliest = row
    half = len(likeliest) // 2
    alternatives = [Logprob(int(likeliest[half + rank]), likeliest[rank]) for rank in range(half)]
    return Sample(int(token), logprob, tuple(alternatives[:alternative_count]))


def _adjust_logits(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """Return the logits after penalties, biases and grammars, each applied as one operation for the whole batch.

    No loop here goes over a sequence's tokens or biases, since every other sequence would wait for it in every step.
    """
    vocab_size = logits.shape[1]
    repetition_penalties: list[_Adjustment] = []
    count_penalties: list[_Adjustment] = []
    biases: list[_Adjustment] = []
    early_stops: list[_Adjustment] = []
    masks: dict[int, bytes] = {}  # by row
    for row, sequence in enumerate(sequences):
        sampling = sequence.request.sampling
        row_start = row * vocab_size
        generated = sequence.generated
        if sampling.repetition_penalty != 1:
            indices = row_start + _as_tensor(sequence.distinct_prompt_tokens + generated.tokens)
            repetition_penalties.append(_Adjustment(indices, torch.full(indices.shape, sampling.repetition_penalty)))
        if generated.tokens and (sampling.presence_penalty or sampling.frequency_penalty):
            penalties = sampling.presence_penalty + sampling.frequency_penalty * _as_tensor(generated.counts).double()
            count_penalties.append(_Adjustment(row_start + _as_tensor(generated.tokens), -penalties))
        if sampling.logit_bias:
            tokens, amounts = sampling.logit_bias_arrays
            biases.append(_Adjustment(row_start + _as_tensor(tokens), _as_tensor(amounts)))
        if sampling.stop_tokens and sequence.generated_tokens < sampling.min_tokens:
            stop_tokens = _as_tensor(sampling.stop_token_array)
            indices = row_start + stop_tokens[stop_tokens < vocab_size]
            early_stops.append(_Adjustment(indices, torch.full(indices.shape, _LAST_RESORT_BIAS)))
        if sequence.mask is not None:
            masks[row] = sequence.mask
    if not (repetition_penalties or count_penalties or biases or early_stops or masks):
        return logits

    scores = logits.clone(memory_format=torch.contiguous_format)
    if repetition_penalties:
        _apply_repetition_penalties(scores.view(-1), _upload_all(repetition_penalties, scores.device))
    for additions in (count_penalties, biases, early_stops):  # apart, so that no score gets two in an unknown order
        if additions:
            scores.view(-1).index_add_(0, *_upload_all(additions, scores.device))
    if masks:
        _apply_masks(scores, masks)
    return scores


def _as_tensor(values: "array[Any]") -> Tensor:
    """Return a view of an array, which must not be empty, and must not grow while the view is in use."""
    return torch.frombuffer(values, dtype=torch.int64 if values.typecode == "q" else torch.float64)


def _upload_all(adjustments: list[_Adjustment], device: torch.device) -> _Adjustment:
    indices = torch.cat([adjustment.indices for adjustment in adjustments])
    values = torch.cat([adjustment.values for adjustment in adjustments])
    return _Adjustment(upload(indices, torch.int64, device), upload(values, torch.float32, device))


def _apply_repetition_penalties(flat_scores: Tensor, penalties: _Adjustment) -> None:
    """Penalize each token once. One that is listed twice is given the same new score twice."""
    indices, factors = penalties
    repeated = flat_scores.index_select(0, indices)
    flat_scores.index_copy_(0, indices, torch.where(repeated > 0, repeated / factors, repeated * factors))


def _apply_masks(scores: Tensor, masks: dict[int, bytes]) -> None:
    rows = upload(list(masks), torch.int64, scores.device)
    joined_masks = torch.frombuffer(bytearray(b"".join(masks.values())), dtype=torch.uint8)
    mask_bytes = upload(joined_masks, torch.uint8, scores.device).view(len(masks), -1, 1)
    bits = upload([1 << bit for bit in range(8)], torch.uint8, scores.device)
    allowed = (mask_bytes & bits).flatten(1)[:, : scores.shape[1]]
    masked = scores.index_select(0, rows).masked_fill_(allowed == 0, -torch.inf)
    scores.index_copy_(0, rows, masked)


def _choose_tokens(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    """Return a column with each row's token. Only rows with top-k or top-p pay for a sort."""
    tokens = _argmax(scores)
    rows_by_candidates: defaultdict[int, list[int]] = defaultdict(list)
    for row, sequence in enumerate(sequences):
        sampling = sequence.request.sampling
        if sampling.temperature >= _GREEDY_BELOW_TEMPERATURE:
            rows_by_candidates[_candidate_count(sampling, scores.shape[1])].append(row)
    for candidates, rows in rows_by_candidates.items():
        drawn = _draw_tokens(_select_rows(scores, rows), [sequences[row] for row in rows], candidates)
        tokens.index_copy_(0, upload(rows, torch.int64, scores.device), drawn)
    return tokens


def _argmax(scores: Tensor) -> Tensor:
    if scores.is_cpu:
        return torch.from_numpy(scores.numpy().argmax(1))[:, None]
    return scores.argmax(1, keepdim=True)


def _candidate_count(sampling: SamplingParams, vocab_size: int) -> int:
    """Return how many of a row's best tokens are sorted. It is rounded up, so that a batch has few different counts."""
    if sampling.top_k > 0:
        power_of_two = 1 << (sampling.top_k - 1).bit_length()
        return min(max(power_of_two, _LEAST_CANDIDATES), vocab_size)
    if sampling.top_p < 1:
        return vocab_size
    return _UNSORTED


def _best_tokens(scores: Tensor, count: int) -> Tensor:
    """Return each row's best tokens in falling order, and of equal ones the lower first.

    `topk` breaks ties as it likes, so it is given keys that have none: a score's bits, and below them its token.
    """
    bits = scores.contiguous().view(torch.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).long()  # These integers are in the order of the floats.
    keys <<= 32
    keys -= torch.arange(scores.shape[1], device=scores.device)
    return keys.topk(count).indices


def _draw_tokens(scores: Tensor, sequences: list[Sequence], candidates: int) -> Tensor:
    """Draw a token for each row, by inverse-CDF sampling over the tokens that top-k, then top-p and min-p leave."""
    vocab_size = scores.shape[1]
    parameters = []
    for sequence in sequences:
        sampling = sequence.request.sampling
        row_top_k = min(sampling.top_k or vocab_size, vocab_size)
        parameters.append((sampling.temperature, row_top_k, sampling.top_p, sampling.min_p, sequence.random.random()))
    columns = upload(parameters, torch.float64, scores.device).T.contiguous()
    temperature, top_k, top_p, min_p, uniform = columns[:, :, None]

    sorted_tokens = None
    if candidates != _UNSORTED:
        sorted_tokens = _best_tokens(scores, candidates)
        ranks = torch.arange(candidates, device=scores.device)
        scores = scores.gather(1, sorted_tokens).masked_fill_(ranks >= top_k, -torch.inf)

    weights = (scores.double() / temperature).softmax(1).mul_(_WEIGHT_OF_CERTAINTY).floor_()
    if sorted_tokens is not None:
        weight_before = weights.cumsum(1).sub_(weights)
        wanted_weight = (top_p * weights.sum(1, keepdim=True)).clamp_(min=1)
        weights.masked_fill_(weight_before >= wanted_weight, 0)
    if any(sequence.request.sampling.min_p for sequence in sequences):
        weights.masked_fill_(weights < min_p * weights.amax(1, keepdim=True), 0)

    cumulative = weights.cumsum(1)
    total = cumulative[:, -1:]
    drawn_weight = torch.minimum(uniform * total, total - 1)
    drawn = torch.searchsorted(cumulative, drawn_weight, right=True).clamp_(max=scores.shape[1] - 1)
    if sorted_tokens is None:
        return drawn
    return sorted_tokens.gather(1, drawn)


def _select_rows(table: Tensor, rows: list[int]) -> Tensor:
    """Return those rows, which are in rising order, without a copy if they are all of them."""
    if len(rows) == len(table):
        return table
    return table.index_select(0, upload(rows, torch.int64, table.device))
