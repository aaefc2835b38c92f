"""Paged attention that reads the pages in place, with an online softmax.

For each query it keeps the highest score so far, and two sums relative to that score: of the softmax's weights, and of
the weighted values. When the highest score rises, both are rescaled. Queries come already scaled.

A chunk of a prompt has a query in each lane, and a decoding token has a key or a value in each. Both do the very same
arithmetic in the very same order: along a head for a score, and then key by key and page by page. A hidden key has the
weight 0, and so changes nothing. A query's result is thus the same bit for bit, however its step is made up.
"""

import numpy as np
from numba import prange

from cachewall_backend.kernels.cpu import layout
from cachewall_backend.kernels.cpu.microkernels import attention_sums
from cachewall_backend.kernels.cpu.simd import (
    HAS_AVX512,
    LANES,
    MASKED_SCORE,
    Array,
    add,
    broadcast,
    divide,
    exp,
    fma,
    kernel,
    lane_numbers,
    load,
    load_broadcast,
    maximum,
    multiply,
    prefetch,
    soft_cap,
    store,
    subtract,
    transpose,
    where_visible,
)
from cachewall_backend.memory.layout import PAGE_TOKENS

_SUMS_AT_ONCE = 8 if HAS_AVX512 else 4  # as many as fit in the registers
_score_keys = attention_sums(_SUMS_AT_ONCE, accumulate=False)
_add_weighted_values = attention_sums(_SUMS_AT_ONCE, accumulate=True)

_JOBS_PER_THREAD = 4  # With fewer decoding tokens than give each thread so many, their heads are shared out.


@kernel
def _prefill_tile(
    qkv: Array,
    pool: Array,
    span: Array,
    tables: Array,
    out: Array,
    scratch: Array,
    shape: Array,
    kv_head: int,
    first_query: int,
    window: int,
    cap: float,
) -> None:
    """Attend up to 16 queries of a chunk that share a key head, one in each lane, so that no sum crosses lanes.

    A span's queries are numbered by token, and within a token by head of the group.
    """
    heads = shape[layout.SHAPE_QUERY_HEADS]
    kv_heads = shape[layout.SHAPE_KV_HEADS]
    dim = shape[layout.SHAPE_HEAD_DIM]
    start = span[layout.SPAN_START]
    first_row = span[layout.SPAN_FIRST_ROW]
    first_page = span[layout.SPAN_FIRST_PAGE]
    group_size = heads // kv_heads
    slot_width = 2 * kv_heads * dim
    row_width = (heads + 2 * kv_heads) * dim
    query_count = min(LANES, (span[layout.SPAN_END] - start) * group_size - first_query)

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
            keys = (keys_at + first_key * slot_width, slot_width, 1)
            _score_keys(pool, scratch, keys, (queries_at, dim, scores_at + first_key * LANES), broadcast(0))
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
            values = (values_at + d, 1, slot_width)
            _add_weighted_values(pool, scratch, values, (scores_at, page_tokens, sums_at + d * LANES), rescale)

    for d in range(dim):
        store(scratch, sums_at + d * LANES, divide(load(scratch, sums_at + d * LANES), weight_sum))
    for lane in range(query_count):
        query = first_query + lane
        target = ((first_row + query // group_size) * heads + kv_head * group_size + query % group_size) * dim
        for d in range(dim):
            out[target + d] = scratch[sums_at + d * LANES + lane]


@kernel
def _decode_heads(
    qkv: Array,
    pool: Array,
    span: Array,
    tables: Array,
    out: Array,
    scratch: Array,
    shape: Array,
    first_head: int,
    end_head: int,
    window: int,
    cap: float,
) -> None:
    """Attend some heads of one decoding token."""
    heads = shape[layout.SHAPE_QUERY_HEADS]
    kv_heads = shape[layout.SHAPE_KV_HEADS]
    dim = shape[layout.SHAPE_HEAD_DIM]
    end = span[layout.SPAN_END]
    first_page = span[layout.SPAN_FIRST_PAGE]
    group_size = heads // kv_heads
    slot_width = 2 * kv_heads * dim
    queries_at = span[layout.SPAN_FIRST_ROW] * (heads + 2 * kv_heads) * dim
    sums_at = span[layout.SPAN_FIRST_ROW] * heads * dim  # The weighted values are summed in `out` itself.
    page_count = (end + PAGE_TOKENS - 1) // PAGE_TOKENS

    # `scratch` holds one key head of a page with a key in each lane, and then for each head the page's scores or
    # weights, its highest score, its sum of weights, and the factor by which the page rescales its sums.
    scores_at = dim * LANES
    max_scores_at = scores_at + heads * LANES
    weight_sums_at = max_scores_at + heads
    rescale_at = weight_sums_at + heads
    for head in range(first_head, end_head):
        scratch[max_scores_at + head] = MASKED_SCORE
        scratch[weight_sums_at + head] = 0
        for d in range(0, dim, LANES):
            store(out, sums_at + head * dim + d, broadcast(0))

    for page in range(max(0, end - window) // PAGE_TOKENS, page_count):
        page_at = tables[first_page + page] * PAGE_TOKENS * slot_width
        next_page_at = tables[first_page + min(page + 1, page_count - 1)] * PAGE_TOKENS * slot_width
        page_tokens = min(PAGE_TOKENS, end - page * PAGE_TOKENS)
        distances = subtract(broadcast(end - 1), lane_numbers(page * PAGE_TOKENS))

        for head in range(first_head, end_head):
            if head == first_head or head % group_size == 0:
                for d in range(head // group_size * dim, (head // group_size + 1) * dim, LANES):
                    transpose(pool, (page_at + d, slot_width, d % dim * LANES), scratch)
                    for slot_at in range(next_page_at + d, next_page_at + PAGE_TOKENS * slot_width, slot_width):
                        prefetch(pool, slot_at)
                        prefetch(pool, slot_at + kv_heads * dim)
            scores = broadcast(0)
            for d in range(dim):
                scores = fma(load(scratch, d * LANES), load_broadcast(qkv, queries_at + head * dim + d), scores)
            if cap:
                scores = soft_cap(scores, broadcast(cap))
            store(
                scratch,
                scores_at + head * LANES,
                where_visible(distances, broadcast(window), scores, broadcast(MASKED_SCORE)),
            )

        for head in range(first_head, end_head):
            weights_at = scores_at + head * LANES
            old_max = new_max = scratch[max_scores_at + head]
            for token in range(PAGE_TOKENS):
                new_max = max(new_max, scratch[weights_at + token])
            scratch[max_scores_at + head] = new_max
            rescale = exp(subtract(broadcast(old_max), broadcast(new_max)))
            store(scratch, rescale_at, rescale)
            weights = exp(subtract(load(scratch, weights_at), broadcast(new_max)))
            store(scratch, weights_at, where_visible(distances, broadcast(window), weights, broadcast(0)))
            weight_sum = scratch[weight_sums_at + head] * scratch[rescale_at]
            for token in range(page_tokens):
                weight_sum += scratch[weights_at + token]
            scratch[weight_sums_at + head] = weight_sum

            values_at = page_at + (kv_heads + head // group_size) * dim
            for d in range(0, dim, 2 * LANES):
                target = sums_at + head * dim + d
                low = multiply(rescale, load(out, target))
                high = multiply(rescale, load(out, target + LANES))
                for token in range(page_tokens):
                    weight = load_broadcast(scratch, weights_at + token)
                    low = fma(load(pool, values_at + token * slot_width + d), weight, low)
                    high = fma(load(pool, values_at + token * slot_width + d + LANES), weight, high)
                store(out, target, low)
                store(out, target + LANES, high)

    for head in range(first_head, end_head):
        for target in range(sums_at + head * dim, sums_at + (head + 1) * dim, LANES):
            store(out, target, divide(load(out, target), load_broadcast(scratch, weight_sums_at + head)))


@kernel
def _attend_on_thread(
    qkv: Array,
    pool: Array,
    spans: Array,
    tables: Array,
    out: Array,
    shape: Array,
    window: int,
    cap: float,
    thread: int,
    threads: int,
) -> None:
    """Do one thread's share of the tiles and of the decoding tokens' heads, which are dealt to the threads in turn."""
    heads = shape[layout.SHAPE_QUERY_HEADS]
    kv_heads = shape[layout.SHAPE_KV_HEADS]
    parts = min(heads, threads) if len(spans) < _JOBS_PER_THREAD * threads else 1
    unaligned = np.empty((2 * shape[layout.SHAPE_HEAD_DIM] + PAGE_TOKENS + 2 * heads + 3) * LANES, np.float32)
    floats_past_cache_line = np.int64(unaligned.ctypes.data) // 4 % LANES
    scratch = unaligned[LANES - floats_past_cache_line :]

    job = 0
    for index in range(len(spans)):
        span = spans[index]
        tokens = span[layout.SPAN_END] - span[layout.SPAN_START]
        seen = window if window else span[layout.SPAN_END]
        if tokens == 1:
            for part in range(parts):
                job += 1
                if job % threads == thread:
                    first_head, end_head = heads * part // parts, heads * (part + 1) // parts
                    _decode_heads(qkv, pool, span, tables, out, scratch, shape, first_head, end_head, seen, cap)
            continue
        for kv_head in range(kv_heads):
            for first_query in range(0, tokens * (heads // kv_heads), LANES):
                job += 1
                if job % threads == thread:
                    _prefill_tile(qkv, pool, span, tables, out, scratch, shape, kv_head, first_query, seen, cap)


@kernel(parallel=True)
def attend(
    qkv: Array,
    pool: Array,
    spans: Array,
    tables: Array,
    out: Array,
    shape: Array,
    window: int,
    cap: float,
    threads: int,
) -> None:
    """Write one layer's attention to `out`. A `window` or a `cap` of 0 is none."""
    for thread in prange(threads):
        _attend_on_thread(qkv, pool, spans, tables, out, shape, window, cap, np.int64(thread), threads)
