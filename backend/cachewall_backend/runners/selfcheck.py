"""Checking whole steps of a model against a reference, and that it refuses a foreign page and zeroes its own."""

import torch
from torch import Tensor

from cachewall_backend.memory.layout import PageRef, Span, pages_for
from cachewall_backend.memory.store import OwnershipError
from cachewall_backend.runners.base import Limits, Model, Runner, Step

_LIMITS = Limits(pages=48, sequences=4, chunk_tokens=256, sequence_tokens=256)

# For each step, the new length of each sequence that takes part. They cover ragged chunks, chunks over a prefix beside
# decoding, and decoding alone, each on both sides of a page's edge.
_STEPS = ({0: 15, 1: 16, 2: 70}, {0: 16, 1: 17, 2: 150, 3: 2}, {0: 17, 2: 151, 3: 3}, {2: 152})


@torch.inference_mode()
def find_mismatch(model: Model, reference: Model, tolerance: float = 1e-3) -> str | None:
    """Return what is wrong with the model's logits, ownership check or zeroing, or None if nothing is.

    `tolerance` bounds the relative error of each row of logits. The default suits arithmetic in fp32.
    """
    runner = model.runner(_LIMITS)
    reference_runner = reference.runner(_LIMITS)
    tables = [_scattered_table(sequence) for sequence in range(_LIMITS.sequences)]
    lengths = [0] * _LIMITS.sequences

    for number, new_lengths in enumerate(_STEPS, start=1):
        spans = []
        for sequence, new_length in new_lengths.items():
            spans.append(Span(_partition(sequence), tables[sequence], lengths[sequence], new_length))
            lengths[sequence] = new_length
        step = _step(spans, model)
        result = runner.run(step)
        error = _relative_error(result.logits, reference_runner.run(step).logits)
        is_close = error <= tolerance  # and so not NaN
        if result.faults is not None and result.faults.any():
            return f"in step {number} of the check, a sequence's own page was refused"
        if not is_close:
            return f"in step {number} of the check, the logits differ by {error:.2%}"

    table_with_foreign_page = [tables[2][0], *tables[0][1:]]
    trespassing = Span(_partition(0), table_with_foreign_page, lengths[0], lengths[0] + 1)
    if not _is_refused(runner, _step([trespassing], model)):
        return "another partition's page was read"

    written_pages = []
    for table, length in zip(tables, lengths, strict=True):
        written_pages += [ref.page for ref in table[: pages_for(length)]]
    runner.store.zero(written_pages)
    if runner.store.data.any():
        return "zeroing left data behind"
    return None


def _partition(sequence: int) -> bytes:
    return bytes([sequence + 1]) * 32


def _scattered_table(sequence: int) -> list[PageRef]:
    """Return a sequence's share of the pool, out of order. The stride of 7 reaches each of the 48 pages once."""
    share = _LIMITS.pages // _LIMITS.sequences
    indices = range(sequence * share, (sequence + 1) * share)
    return [PageRef(7 * index % _LIMITS.pages, generation=1) for index in indices]


def _step(spans: list[Span], model: Model) -> Step:
    """Make a step of arbitrary tokens, which depend on their position and partition."""
    tokens = []
    for span in spans:
        for position in range(span.start, span.end):
            tokens.append((position * 37 + span.partition[0]) % model.config.vocab_size)
    return Step(spans, tokens)


def _relative_error(logits: Tensor, expected: Tensor) -> float:
    """Return the relative error of the worst row."""
    differences = (logits.float() - expected.float()).norm(dim=1)
    return float((differences / expected.float().norm(dim=1)).max())


def _is_refused(runner: Runner, step: Step) -> bool:
    try:
        faults = runner.run(step).faults
    except OwnershipError:
        return True
    return faults is not None and bool(faults.all())
