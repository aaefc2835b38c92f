"""Attention for a decoding token, with a key or a value in each lane."""

from cachewall_backend.kernels.cpu.layout import LANES
from cachewall_backend.kernels.cpu.microkernels import attention_sums
from cachewall_backend.kernels.cpu.native import Pointer, Record, floats_at, inlined
from cachewall_backend.kernels.cpu.simd import (
    MASKED_SCORE,
    broadcast,
    divide,
    exp,
    highest_lane,
    lane_numbers,
    load,
    load_broadcast,
    multiply,
    prefetch,
    soft_cap,
    store,
    subtract,
    transpose,
    where_visible,
)
from cachewall_backend.memory.layout import PAGE_TOKENS

HEADS_AT_ONCE = 4  # of one group. Their sums are independent, so no addition waits for the one before.
_score_keys = attention_sums(HEADS_AT_ONCE, accumulate=False)
_add_weighted_values = attention_sums(HEADS_AT_ONCE, accumulate=True)


@inlined
def decode_heads(
    operation: Record, span: Record, tables: Pointer, scratch: Pointer, first_head: int, end_head: int
) -> None:
    """Attend some heads of one token, in blocks of heads that share their keys.

    A block that is not full computes its spare places from whatever follows its queries, and never uses them.
    """
    qkv, pool, out = floats_at(operation.source), floats_at(operation.pool), floats_at(operation.target)
    heads, kv_heads, dim = operation.heads, operation.kv_heads, operation.head_dim
    window = operation.window or span.end
    group_size = heads // kv_heads
    slot_width = 2 * kv_heads * dim
    queries_at = span.first_row * (heads + 2 * kv_heads) * dim
    page_count = (span.end + PAGE_TOKENS - 1) // PAGE_TOKENS

    # `scratch` holds one key head of a page with a key in each lane, and a block's scores or weights. Then it has, for
    # each head, its highest score and its sum of weights; and for each vector of a head, all heads' weighted values.
    scores_at = dim * LANES
    max_scores_at = scores_at + HEADS_AT_ONCE * LANES
    weight_sums_at = max_scores_at + heads * LANES
    sums_at = weight_sums_at + heads * LANES
    sums_per_vector = heads * HEADS_AT_ONCE
    for head in range(first_head, end_head):
        scratch[max_scores_at + head] = MASKED_SCORE
        scratch[weight_sums_at + head] = 0
    for d in range(0, dim, LANES):
        for place in range(first_head * HEADS_AT_ONCE, end_head * HEADS_AT_ONCE):
            store(scratch, sums_at + d * sums_per_vector + place * LANES, broadcast(0))

    for page in range(max(0, span.end - window) // PAGE_TOKENS, page_count):
        page_at = tables[span.first_page + page] * PAGE_TOKENS * slot_width
        to_next_page = tables[span.first_page + min(page + 1, page_count - 1)] * PAGE_TOKENS * slot_width - page_at
        page_tokens = min(PAGE_TOKENS, span.end - page * PAGE_TOKENS)
        distances = subtract(broadcast(span.end - 1), lane_numbers(page * PAGE_TOKENS))

        block = first_head
        while block < end_head:
            kv_head = block // group_size
            block_heads = min(HEADS_AT_ONCE, end_head - block, (kv_head + 1) * group_size - block)
            block_sums_at = sums_at + block * HEADS_AT_ONCE * LANES
            keys_at = page_at + kv_head * dim
            values_at = keys_at + kv_heads * dim
            if block == first_head or block % group_size == 0:
                for d in range(0, dim, LANES):
                    _prefetch_share(pool, keys_at + to_next_page, slot_width, d, dim)
                    transpose(pool, (keys_at + d, slot_width, d * LANES), scratch)
            queries = (qkv, queries_at + block * dim, dim, 1)
            _score_keys(queries, (scratch, 0, LANES, dim), (scratch, scores_at), broadcast(0))

            for place in range(block_heads):
                weights_at = scores_at + place * LANES
                scores = load(scratch, weights_at)
                if operation.cap:
                    scores = soft_cap(scores, broadcast(operation.cap))
                scores = where_visible(distances, broadcast(window), scores, broadcast(MASKED_SCORE))
                old_max = scratch[max_scores_at + block + place]
                new_max = max(old_max, highest_lane(scores))
                scratch[max_scores_at + block + place] = new_max
                weights = exp(subtract(scores, broadcast(new_max)))
                store(scratch, weights_at, where_visible(distances, broadcast(window), weights, broadcast(0)))

                weight_sum = scratch[weight_sums_at + block + place]
                if new_max != old_max:  # Otherwise the factor is exactly 1.
                    rescale = exp(subtract(broadcast(old_max), broadcast(new_max)))
                    weight_sum *= highest_lane(rescale)
                    for d in range(0, dim, LANES):
                        at = block_sums_at + d * sums_per_vector + place * LANES
                        store(scratch, at, multiply(rescale, load(scratch, at)))
                for token in range(PAGE_TOKENS):
                    weight_sum += scratch[weights_at + token]
                scratch[weight_sums_at + block + place] = weight_sum

            for d in range(0, dim, LANES):
                _prefetch_share(pool, values_at + to_next_page, slot_width, d, dim)
                sums = (scratch, block_sums_at + d * sums_per_vector)
                values = (pool, values_at + d, slot_width, page_tokens)
                _add_weighted_values((scratch, scores_at, LANES, 1), values, sums, broadcast(1))

            if page == page_count - 1:
                for place in range(block_heads):
                    total = load_broadcast(scratch, weight_sums_at + block + place)
                    for d in range(0, dim, LANES):
                        weighted = load(scratch, block_sums_at + d * sums_per_vector + place * LANES)
                        store(out, (span.first_row * heads + block + place) * dim + d, divide(weighted, total))
            block += block_heads


@inlined
def _prefetch_share(pool: Pointer, head_at: int, slot_width: int, d: int, dim: int) -> None:
    """Ask for some slots of a page's head. The calls for each vector `d` of a head cover them all, in their order."""
    for token in range(d * PAGE_TOKENS // dim, (d + LANES) * PAGE_TOKENS // dim):
        for i in range(0, dim, LANES):
            prefetch(pool, head_at + token * slot_width + i)
