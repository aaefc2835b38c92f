"""Attention for a chunk of a prompt, with a query in each lane."""

from cachewall_backend.kernels.cpu.layout import LANES
from cachewall_backend.kernels.cpu.microkernels import attention_sums
from cachewall_backend.kernels.cpu.native import Pointer, Record, floats_at, inlined
from cachewall_backend.kernels.cpu.simd import (
    HAS_AVX512,
    MASKED_SCORE,
    add,
    broadcast,
    divide,
    exp,
    load,
    maximum,
    multiply,
    soft_cap,
    store,
    subtract,
    where_visible,
)
from cachewall_backend.memory.layout import PAGE_TOKENS

_SUMS_AT_ONCE = 8 if HAS_AVX512 else 4  # as many as fit in the registers
_score_keys = attention_sums(_SUMS_AT_ONCE, accumulate=False)
_add_weighted_values = attention_sums(_SUMS_AT_ONCE, accumulate=True)


@inlined
def prefill_tile(
    operation: Record, span: Record, tables: Pointer, scratch: Pointer, kv_head: int, first_query: int
) -> None:
    """Attend up to 16 queries of a chunk that share a key head, one in each lane, so that no sum crosses lanes.

    A span's queries are numbered by token, and within a token by head of the group.
    """
    qkv, pool, out = floats_at(operation.source), floats_at(operation.pool), floats_at(operation.target)
    heads, kv_heads, dim = operation.heads, operation.kv_heads, operation.head_dim
    window, cap = operation.window or span.end, operation.cap
    start = span.start
    first_row = span.first_row
    first_page = span.first_page
    group_size = heads // kv_heads
    slot_width = 2 * kv_heads * dim
    row_width = (heads + 2 * kv_heads) * dim
    query_count = min(LANES, (span.end - start) * group_size - first_query)

    # `scratch` holds vectors with a lane for each query: the queries, the weighted values, one page's scores, and the
    # queries' positions.
    queries_at = 0
    sums_at = dim * LANES
    scores_at = 2 * dim * LANES
    positions_at = (2 * dim + PAGE_TOKENS) * LANES
    for lane in range(LANES):
        query = first_query + min(lane, query_count - 1)  # Spare lanes repeat the last query.
        source = (first_row + query // group_size) * row_width + (kv_head * group_size + query % group_size) * dim
        scratch[positions_at + lane] = start + query // group_size
        for d in range(dim):
            scratch[queries_at + d * LANES + lane] = qkv[source + d]
            scratch[sums_at + d * LANES + lane] = 0

    context_length = start + (first_query + query_count - 1) // group_size + 1
    query_positions = load(scratch, positions_at)
    max_score = broadcast(MASKED_SCORE)
    weight_sum = broadcast(0)
    first_key_seen = max(0, start + first_query // group_size + 1 - window)
    for page_start in range(first_key_seen // PAGE_TOKENS * PAGE_TOKENS, context_length, PAGE_TOKENS):
        keys_at = tables[first_page + page_start // PAGE_TOKENS] * PAGE_TOKENS * slot_width + kv_head * dim
        values_at = keys_at + kv_heads * dim
        page_tokens = min(PAGE_TOKENS, context_length - page_start)

        new_max = max_score
        for first_key in range(0, page_tokens, _SUMS_AT_ONCE):
            keys = (pool, keys_at + first_key * slot_width, slot_width, 1)
            _score_keys(keys, (scratch, queries_at, LANES, dim), (scratch, scores_at + first_key * LANES), broadcast(0))
            for key in range(first_key, first_key + _SUMS_AT_ONCE):
                score = load(scratch, scores_at + key * LANES)
                if cap:
                    score = soft_cap(score, broadcast(cap))
                distances = subtract(query_positions, broadcast(page_start + key))
                score = where_visible(distances, broadcast(window), score, broadcast(MASKED_SCORE))
                store(scratch, scores_at + key * LANES, score)
                new_max = maximum(new_max, score)

        rescale = exp(subtract(max_score, new_max))
        max_score = new_max
        weight_sum = multiply(weight_sum, rescale)
        for key in range(page_tokens):
            weight = exp(subtract(load(scratch, scores_at + key * LANES), max_score))
            distances = subtract(query_positions, broadcast(page_start + key))
            weight = where_visible(distances, broadcast(window), weight, broadcast(0))
            store(scratch, scores_at + key * LANES, weight)
            weight_sum = add(weight_sum, weight)
        for d in range(0, dim, _SUMS_AT_ONCE):
            values = (pool, values_at + d, 1, slot_width)
            weights = (scratch, scores_at, LANES, page_tokens)
            _add_weighted_values(values, weights, (scratch, sums_at + d * LANES), rescale)

    for d in range(dim):
        store(scratch, sums_at + d * LANES, divide(load(scratch, sums_at + d * LANES), weight_sum))
    for lane in range(query_count):
        query = first_query + lane
        target = ((first_row + query // group_size) * heads + kv_head * group_size + query % group_size) * dim
        for d in range(dim):
            out[target + d] = scratch[sums_at + d * LANES + lane]
