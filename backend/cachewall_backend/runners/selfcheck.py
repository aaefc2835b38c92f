"""Checking a model's kernels against the plain PyTorch path, on the device and the weights that they will serve."""

import torch

from cachewall_backend.memory.layout import PageRef, Span, pages_for
from cachewall_backend.memory.store import OwnershipError
from cachewall_backend.runners.base import Limits, Model, Runner, Step

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.12}  # of the logits, relative
_LIMITS = Limits(pages=48, sequences=4, chunk_tokens=256, sequence_tokens=256)

# Each step's spans, as a sequence and its new end: ragged chunks, chunks over a prefix beside decoding, and decoding
# alone, each on both sides of a page's edge.
_STEPS = ([(0, 15), (1, 16), (2, 70)], [(0, 16), (1, 17), (2, 150), (3, 2)], [(0, 17), (2, 151), (3, 3)], [(2, 152)])


@torch.inference_mode()
def mismatch(model: Model, reference: Model) -> str | None:
    """What is wrong with `model`, if anything."""
    ours, theirs, ends = model.runner(_LIMITS), reference.runner(_LIMITS), [0] * _LIMITS.sequences
    tables = [[PageRef((7 * (12 * sequence + page)) % _LIMITS.pages, 1) for page in range(12)] for sequence in range(4)]
    for number, wanted in enumerate(_STEPS):
        spans = [Span(bytes([sequence + 1]) * 32, tables[sequence], ends[sequence], end) for sequence, end in wanted]
        step = _step(spans, model)
        result, expected = ours.run(step), theirs.run(step).logits.float()
        error = float(((result.logits.float() - expected).norm(dim=1) / expected.norm(dim=1)).max())
        if not error <= _TOLERANCE[model.dtype] or (result.faults is not None and result.faults.any()):
            return f"in step {number + 1} of the check, the logits differ by {error:.1%}"
        for sequence, end in wanted:
            ends[sequence] = end
    thief = Span(bytes([1]) * 32, [tables[2][0], *tables[0][1:]], ends[0], ends[0] + 1)
    if not _is_refused(ours, _step([thief], model)):
        return "another partition's page was read"
    ours.store.zero([ref.page for table, end in zip(tables, ends, strict=True) for ref in table[: pages_for(end)]])
    return "zeroing left data behind" if ours.store.data.any() else None


def _step(spans: list[Span], model: Model) -> Step:
    tokens = [
        (position * 37 + span.partition[0]) % model.config.vocab_size
        for span in spans
        for position in range(span.start, span.end)
    ]
    return Step(spans, tokens)


def _is_refused(runner: Runner, step: Step) -> bool:
    try:
        faults = runner.run(step).faults
    except OwnershipError:
        return True
    return faults is not None and bool(faults.all())
