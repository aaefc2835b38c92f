"""One forward pass for a list of spans."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cachewall_backend.engine.scheduler import Work
from cachewall_backend.memory.store import Access, KVStore
from cachewall_backend.model.llama import Llama


def run_step(model: Llama, store: KVStore, batch: Sequence[Work]) -> dict[int, Tensor]:
    """Logits, by position in `batch`, for each span that reaches the end of its sequence.

    Raises `OwnershipError`, before touching a page, if a span disagrees with the stamps.
    """
    access = Access(store, [work.span for work in batch])
    tokens: list[int] = []
    positions: list[int] = []
    last_rows: dict[int, int] = {}
    for index, (sequence, span) in enumerate(batch):
        tokens += sequence.tokens[span.start : span.end]
        positions += range(span.start, span.end)
        if span.end == len(sequence.tokens):
            last_rows[index] = len(tokens) - 1
    inputs = torch.tensor([tokens, positions], device=model.device)
    hidden = model.forward(inputs[0], inputs[1], access)
    if not last_rows:
        return {}
    if len(last_rows) < len(tokens):
        hidden = hidden[list(last_rows.values())]
    return dict(zip(last_rows, model.logits(hidden), strict=True))
