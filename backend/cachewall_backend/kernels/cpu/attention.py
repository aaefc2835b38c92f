"""Paged attention that reads the pages in place, with an online softmax.

For each query it keeps the highest score so far, and two sums relative to that score: of the softmax's weights, and of
the weighted values. When the highest score rises, both are rescaled. Queries come already scaled by 1 / sqrt(dim).

A chunk of a prompt is computed in tiles of 16 queries. A decoding token's pages are split among threads, whose partial
results `merge` joins.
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
    load,
    load_broadcast,
    mask_future,
    maximum,
    multiply,
    prefetch,
    store,
    subtract,
    sum_lanes,
)
from cachewall_backend.memory.layout import PAGE_TOKENS

_SUMS_AT_ONCE = 8 if HAS_AVX512 else 4  # as many as fit in the registers
_score_keys = attention_sums(_SUMS_AT_ONCE, accumulate=False)
_add_weighted_values = attention_sums(_SUMS_AT_ONCE, accumulate=True)

# A head's partial result is `dim` weighted values and one more vector, of which two lanes are used.
_MAX_SCORE_LANE = 0
_WEIGHT_SUM_LANE = 1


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
    for page_start in range(0, context_length, PAGE_TOKENS):
        keys_at = tables[first_page + page_start // PAGE_TOKENS] * PAGE_TOKENS * slot_width + kv_head * dim
        values_at = keys_at + kv_heads * dim
        page_tokens = min(PAGE_TOKENS, context_length - page_start)

        new_max = max_score
        for first_key in range(0, page_tokens, _SUMS_AT_ONCE):
            keys = (keys_at + first_key * slot_width, slot_width, 1)
            _score_keys(pool, scratch, keys, (queries_at, dim, scores_at + first_key * LANES), broadcast(0))
            for key in range(first_key, first_key + _SUMS_AT_ONCE):
                score = load(scratch, scores_at + key * LANES)
                score = mask_future(score, broadcast(page_start + key), query_positions)
                store(scratch, scores_at + key * LANES, score)
                new_max = maximum(new_max, score)

        rescale = exp(subtract(max_score, new_max))
        max_score = new_max
        weight_sum = multiply(weight_sum, rescale)
        for key in range(page_tokens):
            weight = exp(subtract(load(scratch, scores_at + key * LANES), max_score))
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
def _decode_split(
    qkv: Array,
    pool: Array,
    span: Array,
    tables: Array,
    partial: Array,
    scratch: Array,
    shape: Array,
    split: int,
    splits: int,
) -> None:
    """Attend all heads of one decoding token to one split of its pages, and leave the result in `partial`."""
    heads = shape[layout.SHAPE_QUERY_HEADS]
    kv_heads = shape[layout.SHAPE_KV_HEADS]
    dim = shape[layout.SHAPE_HEAD_DIM]
    end = span[layout.SPAN_END]
    first_page = span[layout.SPAN_FIRST_PAGE]
    slot_width = 2 * kv_heads * dim
    queries_at = span[layout.SPAN_FIRST_ROW] * (heads + 2 * kv_heads) * dim
    page_count = (end + PAGE_TOKENS - 1) // PAGE_TOKENS
    split_start = page_count * split // splits
    split_end = page_count * (split + 1) // splits
    # The next page is prefetched a few cache lines at a time, spread over this page's scores.
    prefetch_lines = slot_width // (LANES * heads) + 1

    for head in range(heads):
        sums_at = head * (dim + LANES)
        for d in range(dim + LANES):
            partial[sums_at + d] = 0
        partial[sums_at + dim + _MAX_SCORE_LANE] = MASKED_SCORE

    for page in range(split_start, split_end):
        page_at = tables[first_page + page] * PAGE_TOKENS * slot_width
        page_tokens = min(PAGE_TOKENS, end - page * PAGE_TOKENS)
        prefetch_at = tables[first_page + min(page + 1, split_end - 1)] * PAGE_TOKENS * slot_width
        for head in range(heads):
            query_at = queries_at + head * dim
            keys_at = page_at + head * kv_heads // heads * dim
            values_at = keys_at + kv_heads * dim
            sums_at = head * (dim + LANES)
            max_score_at = sums_at + dim + _MAX_SCORE_LANE
            weight_sum_at = sums_at + dim + _WEIGHT_SUM_LANE

            # The page's scores, and then its weights, are one vector at the start of `scratch`.
            old_max = partial[max_score_at]
            new_max = old_max
            store(scratch, 0, broadcast(MASKED_SCORE))
            for token in range(page_tokens):
                dot = broadcast(0)
                for d in range(0, dim, LANES):
                    dot = fma(load(qkv, query_at + d), load(pool, keys_at + token * slot_width + d), dot)
                score = sum_lanes(dot)
                scratch[token] = score
                new_max = max(new_max, score)
                for _ in range(prefetch_lines):
                    prefetch(pool, prefetch_at)
                    prefetch_at += LANES

            weights = exp(subtract(load(scratch, 0), broadcast(new_max)))
            rescale = np.exp(old_max - new_max)
            store(scratch, 0, weights)
            partial[max_score_at] = new_max
            partial[weight_sum_at] = partial[weight_sum_at] * rescale + sum_lanes(weights)
            for d in range(0, dim, LANES):
                weighted = multiply(load(partial, sums_at + d), broadcast(rescale))
                for token in range(page_tokens):
                    values = load(pool, values_at + token * slot_width + d)
                    weighted = fma(load_broadcast(scratch, token), values, weighted)
                store(partial, sums_at + d, weighted)


@kernel
def _attend_on_thread(
    qkv: Array,
    pool: Array,
    spans: Array,
    tables: Array,
    out: Array,
    shape: Array,
    partials: Array,
    thread: int,
    threads: int,
) -> None:
    """Do one thread's share of the tiles and splits, which are dealt to the threads in turn."""
    kv_heads = shape[layout.SHAPE_KV_HEADS]
    group_size = shape[layout.SHAPE_QUERY_HEADS] // kv_heads
    splits = partials.shape[1]
    unaligned = np.empty((2 * shape[layout.SHAPE_HEAD_DIM] + PAGE_TOKENS + 2) * LANES, np.float32)
    floats_past_cache_line = np.int64(unaligned.ctypes.data) // 4 % LANES
    scratch = unaligned[LANES - floats_past_cache_line :]

    job = 0
    for index in range(len(spans)):
        span = spans[index]
        tokens = span[layout.SPAN_END] - span[layout.SPAN_START]
        if tokens == 1:
            for split in range(splits):
                job += 1
                if job % threads == thread:
                    _decode_split(qkv, pool, span, tables, partials[index, split], scratch, shape, split, splits)
            continue
        for kv_head in range(kv_heads):
            for first_query in range(0, tokens * group_size, LANES):
                job += 1
                if job % threads == thread:
                    _prefill_tile(qkv, pool, span, tables, out, scratch, shape, kv_head, first_query)


@kernel(parallel=True)
def attend(
    qkv: Array, pool: Array, spans: Array, tables: Array, out: Array, shape: Array, partials: Array, threads: int
) -> None:
    """Compute one layer's attention: into `out` for chunks, and into `partials`, for `merge`, for decoding tokens."""
    for thread in prange(threads):
        _attend_on_thread(qkv, pool, spans, tables, out, shape, partials, np.int64(thread), threads)


@kernel
def merge(spans: Array, out: Array, shape: Array, partials: Array) -> None:
    """Join each decoding token's partial results, which are by span and split, into its row of `out`."""
    heads = shape[layout.SHAPE_QUERY_HEADS]
    dim = shape[layout.SHAPE_HEAD_DIM]
    _, splits, partial_width = partials.shape
    for index in range(len(spans)):
        if spans[index, layout.SPAN_END] - spans[index, layout.SPAN_START] != 1:
            continue
        for head in range(heads):
            sums_at = head * (dim + LANES)
            max_score_at = sums_at + dim + _MAX_SCORE_LANE
            weight_sum_at = sums_at + dim + _WEIGHT_SUM_LANE
            target = (spans[index, layout.SPAN_FIRST_ROW] * heads + head) * dim
            max_score = np.float32(MASKED_SCORE)
            for split in range(splits):
                max_score = max(max_score, partials[index, split, max_score_at])
            for d in range(0, dim, LANES):
                weighted = broadcast(0)
                weight_sum = np.float32(0)
                for split in range(splits):
                    rescale = np.exp(partials[index, split, max_score_at] - max_score)
                    weight_sum += rescale * partials[index, split, weight_sum_at]
                    split_values = load(partials, (index * splits + split) * partial_width + sums_at + d)
                    weighted = fma(broadcast(rescale), split_values, weighted)
                store(out, target + d, divide(weighted, broadcast(weight_sum)))
