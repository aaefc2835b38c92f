"""Paged attention that reads the pages in place, with an online softmax.

For each query it keeps the highest score so far, and two sums relative to that score: of the softmax's weights, and of
the weighted values. When the highest score rises, both are rescaled. Queries come already scaled.

A chunk of a prompt has a query in each lane, and a decoding token has a key or a value in each. Both do the very same
arithmetic in the very same order: along a head for a score, and then key by key and page by page. A hidden key has the
weight 0, and so changes nothing. A query's result is thus the same bit for bit, however its step is made up.
"""

from cachewall_backend.kernels.cpu.decode_attention import HEADS_AT_ONCE, decode_heads
from cachewall_backend.kernels.cpu.layout import LANES, OPERATION, SPAN, STEP
from cachewall_backend.kernels.cpu.native import floats_at, inlined, integers_at, records_at
from cachewall_backend.kernels.cpu.prefill_attention import prefill_tile
from cachewall_backend.memory.layout import PAGE_TOKENS

_JOBS_PER_THREAD = 4  # With fewer decoding tokens than give each thread so many, their heads are shared out.


def scratch_floats(heads: int, head_dim: int) -> int:
    """Return how much of the operation's scratch buffer each part needs."""
    return (2 * head_dim + PAGE_TOKENS + 2 * heads + HEADS_AT_ONCE) * LANES + heads * HEADS_AT_ONCE * head_dim


_scratch_floats = inlined(scratch_floats)


def attend(operation_at: int, step_at: int, part: int, parts: int) -> None:
    """Write one layer's attention to the target. Tiles, and decoding tokens' heads, are dealt to the parts in turn."""
    operation = records_at(operation_at, 1, OPERATION)[0]
    step = records_at(step_at, 1, STEP)[0]
    heads, kv_heads = operation.heads, operation.kv_heads
    tables = integers_at(step.tables)
    scratch = floats_at(operation.scratch + 4 * part * _scratch_floats(heads, operation.head_dim))
    shares = min(heads, parts) if step.span_count < _JOBS_PER_THREAD * parts else 1

    job = 0
    for span in records_at(step.spans, step.span_count, SPAN):
        tokens = span.end - span.start
        if tokens == 1:
            for share in range(shares):
                job += 1
                if job % parts == part:
                    first_head, end_head = heads * share // shares, heads * (share + 1) // shares
                    decode_heads(operation, span, tables, scratch, first_head, end_head)
            continue
        for kv_head in range(kv_heads):
            for first_query in range(0, tokens * (heads // kv_heads), LANES):
                job += 1
                if job % parts == part:
                    prefill_tile(operation, span, tables, scratch, kv_head, first_query)
