"""Choosing the next token. Each sequence has its own random stream, so a seed ignores the batch."""

import torch
from torch import Tensor

from cachewall_backend.engine.request import Logprob, Sample, Sampling
from cachewall_backend.engine.sequence import Sequence

_GREEDY_BELOW = 1e-5


def sample(logits: Tensor, sequence: Sequence) -> Sample:
    """Log probabilities are the model's own: before penalties, temperature and truncation."""
    settings = sequence.request.sampling
    scores = _penalize(logits, sequence)
    if settings.temperature < _GREEDY_BELOW:
        token = int(scores.numpy().argmax() if scores.is_cpu else scores.argmax())  # NumPy vectorizes it
    else:
        token = _draw(scores, settings, sequence.random.random())
    if settings.logprobs is None:
        return Sample(token)
    logprobs = logits.log_softmax(0)
    top = logprobs.topk(min(settings.logprobs, len(logprobs)))
    return Sample(token, float(logprobs[token]), tuple(map(Logprob, top.indices.tolist(), top.values.tolist())))


def _penalize(logits: Tensor, sequence: Sequence) -> Tensor:
    settings, device = sequence.request.sampling, logits.device
    if settings.repetition_penalty != 1:
        seen = torch.tensor(sequence.tokens, device=device).unique()
        values, factor = logits[seen], settings.repetition_penalty
        logits = logits.index_put((seen,), torch.where(values > 0, values / factor, values * factor))
    if (settings.presence_penalty or settings.frequency_penalty) and sequence.generated:
        seen, counts = torch.tensor(sequence.generated, device=device).unique(return_counts=True)
        logits = logits.index_add(0, seen, -settings.presence_penalty - settings.frequency_penalty * counts.float())
    if settings.logit_bias:
        biased = torch.tensor(list(settings.logit_bias), device=device)
        logits = logits.index_add(0, biased, logits.new_tensor(list(settings.logit_bias.values())))
    return logits


def _draw(scores: Tensor, settings: Sampling, uniform: float) -> int:
    """Inverse-CDF sampling over the tokens that top-k, and then top-p, leave."""
    candidates = None
    if 0 < settings.top_k < len(scores):
        scores, candidates = scores.topk(settings.top_k)
    elif settings.top_p < 1:
        scores, candidates = scores.sort(descending=True)
    cumulative = (scores.double() / settings.temperature).softmax(0).cumsum(0)
    if settings.top_p < 1:
        cumulative = cumulative[: int(torch.searchsorted(cumulative, settings.top_p)) + 1]
    at = int(torch.searchsorted(cumulative, uniform * float(cumulative[-1]), right=True))
    at = min(at, len(cumulative) - 1)
    return at if candidates is None else int(candidates[at])
