"""Drawing each row's token from its scores: greedily, or by temperature, top-k, top-p and min-p.

A row's result does not depend on the others: each sequence has its own random stream, ties go to the lower token, and
the width of every sum is set by the row's own settings.
"""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from cachewall_backend.engine.request import SamplingParams
from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.memory.staging import Uploader

_GREEDY_BELOW_TEMPERATURE = 1e-5
_WEIGHT_OF_CERTAINTY = 2.0**52  # Doubles add whole numbers of this size exactly, so in any order.
_LEAST_CANDIDATES = 64
_UNSORTED = 0  # in place of a number of candidates


def choose_tokens(scores: Tensor, sequences: list[Sequence], uploader: Uploader) -> Tensor:
    """Return a column with each row's token. Only rows with top-k or top-p pay for a sort."""
    rows_by_candidates: defaultdict[int, list[int]] = defaultdict(list)
    for row, sequence in enumerate(sequences):
        sampling = sequence.request.sampling
        if sampling.temperature >= _GREEDY_BELOW_TEMPERATURE:
            rows_by_candidates[_candidate_count(sampling, scores.shape[1])].append(row)
    for candidates, rows in rows_by_candidates.items():
        if len(rows) == len(sequences):
            return _draw_tokens(scores, sequences, candidates, uploader)

    tokens = _argmax(scores)
    for candidates, rows in rows_by_candidates.items():
        row_index = uploader.upload_integers(rows)
        members = [sequences[row] for row in rows]
        tokens.index_copy_(0, row_index, _draw_tokens(scores.index_select(0, row_index), members, candidates, uploader))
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


def best_tokens(scores: Tensor, count: int) -> Tensor:
    """Return each row's best tokens in falling order, and of equal ones the lower first.

    `topk` breaks ties as it likes, so it is given keys that have none: a score's bits, and below them its token.
    """
    bits = scores.contiguous().view(torch.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).long()  # These integers are in the order of the floats.
    keys <<= 32
    keys -= torch.arange(scores.shape[1], device=scores.device)
    return keys.topk(count).indices


def _draw_tokens(scores: Tensor, sequences: list[Sequence], candidates: int, uploader: Uploader) -> Tensor:
    """Draw a token for each row, by inverse-CDF sampling over the tokens that top-k, then top-p and min-p leave."""
    vocab_size = scores.shape[1]
    samplings = [sequence.request.sampling for sequence in sequences]
    parameters = [
        [sampling.temperature for sampling in samplings],
        [min(sampling.top_k or vocab_size, vocab_size) for sampling in samplings],
        [sampling.top_p for sampling in samplings],
        [sampling.min_p for sampling in samplings],
        [sequence.random.random() for sequence in sequences],
    ]
    temperature, top_k, top_p, min_p, uniform = uploader.upload(np.array(parameters, np.float64)[:, :, None]).unbind()

    sorted_tokens = None
    if candidates != _UNSORTED:
        sorted_tokens = best_tokens(scores, candidates)
        scores = scores.gather(1, sorted_tokens)
    if any(sampling.top_k for sampling in samplings):  # Then the scores are sorted, and a copy.
        ranks = torch.arange(candidates, device=scores.device)
        scores.masked_fill_(ranks >= top_k, -torch.inf)

    weights = (scores.double() / temperature).softmax(1).mul_(_WEIGHT_OF_CERTAINTY).floor_()
    if sorted_tokens is not None:
        weight_before = weights.cumsum(1).sub_(weights)
        wanted_weight = (top_p * weights.sum(1, keepdim=True)).clamp_(min=1)
        weights.masked_fill_(weight_before >= wanted_weight, 0)
    if any(sampling.min_p for sampling in samplings):
        weights.masked_fill_(weights < min_p * weights.amax(1, keepdim=True), 0)

    cumulative = weights.cumsum(1)
    total = cumulative[:, -1:]
    drawn_weight = torch.minimum(uniform * total, total - 1)
    drawn = torch.searchsorted(cumulative, drawn_weight, right=True).clamp_(max=scores.shape[1] - 1)
    if sorted_tokens is None:
        return drawn
    return sorted_tokens.gather(1, drawn)
