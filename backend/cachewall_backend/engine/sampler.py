"""Choosing the next token of every sequence at once, on the device, with one copy back to the host.

Each sequence has its own random stream, so a seed ignores the batch. Log probabilities are the model's own: before
penalties, temperature and truncation.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence as Many
from typing import NamedTuple

import torch
from torch import Tensor

from cachewall_backend.engine.request import Logprob, Sample
from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.memory.store import upload
from cachewall_backend.runners.base import Result

_GREEDY_BELOW = 1e-5


class Drawn(NamedTuple):
    samples: list[Sample]
    faulty: list[int]  # spans, by their place in the step


def sample(result: Result, rows: list[int], sequences: Many[Sequence]) -> Drawn:
    """`rows` are the spans whose sequences need a token."""
    parts = [] if result.faults is None else [result.faults]
    most = max((sequence.request.sampling.logprobs or 0 for sequence in sequences), default=0)
    reported = any(sequence.request.sampling.logprobs is not None for sequence in sequences)
    if sequences:
        logits = _rows(result.logits, rows).float()
        tokens = _choose(_adjusted(logits, sequences), sequences)
        columns = [tokens]
        if reported:
            logprobs = logits.log_softmax(1)
            columns += [logprobs.gather(1, tokens), *logprobs.topk(most := min(most, logits.shape[1]))]
        parts.append(torch.cat([column.double() for column in columns], 1).flatten())
    flat = torch.cat([part.double() for part in parts]).tolist() if parts else []
    spans = 0 if result.faults is None else len(result.faults)
    width, samples = 2 + 2 * most if reported else 1, []
    for at, sequence in zip(range(spans, len(flat), width), sequences, strict=True):
        if (wanted := sequence.request.sampling.logprobs) is None:
            samples.append(Sample(int(flat[at])))
        else:
            others = (Logprob(int(flat[at + 2 + most + i]), flat[at + 2 + i]) for i in range(min(wanted, most)))
            samples.append(Sample(int(flat[at]), flat[at + 1], tuple(others)))
    return Drawn(samples, [span for span in range(spans) if flat[span]])


def _adjusted(logits: Tensor, sequences: Many[Sequence]) -> Tensor:
    """Penalties, biases and grammars, each as one operation for the whole batch."""
    vocabulary, device = logits.shape[1], logits.device
    factors: dict[int, float] = {}
    additions: defaultdict[int, float] = defaultdict(float)
    for row, sequence in enumerate(sequences):
        settings, base = sequence.request.sampling, row * vocabulary
        if settings.repetition_penalty != 1:
            factors |= {base + token: settings.repetition_penalty for token in sequence.tokens}
        if settings.presence_penalty or settings.frequency_penalty:
            for token, count in Counter(sequence.generated).items():
                additions[base + token] -= settings.presence_penalty + settings.frequency_penalty * count
        for token, bias in settings.logit_bias.items():
            additions[base + token] += bias
    masks = {row: sequence.constraint.allowed() for row, sequence in enumerate(sequences) if sequence.constraint}
    if not (factors or additions or masks):
        return logits
    scores = logits.clone(memory_format=torch.contiguous_format)
    if factors:
        places, factor = (
            upload(list(factors), torch.int64, device),
            upload(list(factors.values()), torch.float32, device),
        )
        seen = scores.view(-1).index_select(0, places)
        scores.view(-1).index_copy_(0, places, torch.where(seen > 0, seen / factor, seen * factor))
    if additions:
        amounts = upload(list(additions.values()), torch.float32, device)
        scores.view(-1).index_add_(0, upload(list(additions), torch.int64, device), amounts)
    if masks:
        places = upload(list(masks), torch.int64, device)
        allowed = upload(torch.frombuffer(bytearray(b"".join(masks.values())), dtype=torch.uint8), torch.uint8, device)
        scores.index_copy_(
            0, places, scores.index_select(0, places).masked_fill_(allowed.view(len(masks), -1) == 0, -torch.inf)
        )
    return scores


def _choose(scores: Tensor, sequences: Many[Sequence]) -> Tensor:
    """A column of tokens. Only rows with top-k or top-p pay for a sort."""
    tokens = torch.from_numpy(scores.numpy().argmax(1))[:, None] if scores.is_cpu else scores.argmax(1, keepdim=True)
    groups: dict[bool, list[int]] = {}
    for row, sequence in enumerate(sequences):
        if (settings := sequence.request.sampling).temperature >= _GREEDY_BELOW:
            groups.setdefault(settings.top_k > 0 or settings.top_p < 1, []).append(row)
    for truncated, rows in groups.items():
        drawn = _draw(_rows(scores, rows), [sequences[row] for row in rows], truncated=truncated)
        tokens.index_copy_(0, upload(rows, torch.int64, scores.device), drawn)
    return tokens


def _draw(scores: Tensor, sequences: list[Sequence], *, truncated: bool) -> Tensor:
    """Inverse-CDF sampling over the tokens that top-k, and then top-p, leave."""
    vocabulary, order = scores.shape[1], None
    chosen = [
        (s.temperature, min(s.top_k or vocabulary, vocabulary), s.top_p, one.random.random())
        for one in sequences
        for s in [one.request.sampling]
    ]
    temperature, top_k, top_p, uniform = upload(chosen, torch.float64, scores.device).T.contiguous()[:, :, None]
    if truncated:
        most = max(int(row[1]) for row in chosen)
        scores, order = scores.topk(most) if most < vocabulary else scores.sort(descending=True)
        scores = scores.masked_fill(torch.arange(most, device=scores.device) >= top_k, -torch.inf)
    cumulative = (scores.double() / temperature).softmax(1).cumsum(1)
    last = torch.searchsorted(cumulative, top_p * cumulative[:, -1:]).clamp_(max=scores.shape[1] - 1)
    at = torch.minimum(torch.searchsorted(cumulative, uniform * cumulative.gather(1, last), right=True), last)
    return at if order is None else order.gather(1, at)


def _rows(table: Tensor, rows: list[int]) -> Tensor:
    return table if len(rows) == len(table) else table.index_select(0, upload(rows, torch.int64, table.device))
