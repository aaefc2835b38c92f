"""Paged attention, for a decoding token and for a chunk of a prompt alike.

A program takes a tile of queries that share a key head: some tokens of one span, times the heads of the group. A
decoding token's context is split among several programs, whose results `merge` joins.
"""

import triton
import triton.language as tl

from cachewall_backend.kernels.gpu.pages import (
    PAGE,
    SPAN_END,
    SPAN_FIELDS,
    SPAN_FIRST_ROW,
    SPAN_START,
    TILE_FIELDS,
    TILE_OFFSET,
    TILE_SPAN,
    checked_page,
)

MASKED_SCORE = tl.constexpr(-1e30)
# A partial result is a head's values and then the log of its weight, padded so that the next one is aligned.
PARTIAL_PADDING = tl.constexpr(16)


@triton.jit(do_not_specialize=["pool_pages", "first_tile"])
def attend(
    qkv: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    spans: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    stamps: tl.tensor,
    faults: tl.tensor,
    pool_pages: int,
    first_tile: int,
    scale: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Attend one tile of queries to one split of its context, with an online softmax in powers of 2.

    `scale` includes the factor log2(e). A page whose stamp is wrong is not read, and its span is marked in `faults`.
    """
    GROUP_SIZE: tl.constexpr = HEADS // KV_HEADS
    TILE_TOKENS: tl.constexpr = QUERIES // GROUP_SIZE
    tile = first_tile + tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    span_index = tl.load(tiles + tile * TILE_FIELDS + TILE_SPAN)
    tile_offset = tl.load(tiles + tile * TILE_FIELDS + TILE_OFFSET)
    span = spans + span_index * SPAN_FIELDS
    first_position = tl.load(span + SPAN_START) + tile_offset
    end = tl.load(span + SPAN_END)

    # The tile's queries are numbered by token, and within a token by head of the group.
    query = tl.arange(0, QUERIES)
    dim = tl.arange(0, DIM)
    token = query // GROUP_SIZE
    head = kv_head * GROUP_SIZE + query % GROUP_SIZE
    query_position = first_position + token
    is_query = (token < TILE_TOKENS) & (query_position < end)
    row = tl.load(span + SPAN_FIRST_ROW) + tile_offset + token
    query_starts = qkv + ((row * (HEADS + 2 * KV_HEADS) + head) * DIM)[:, None]
    queries = tl.load(query_starts + dim[None, :], is_query[:, None], 0)

    context_length = tl.minimum(end, first_position + TILE_TOKENS).to(tl.int32)
    split_length = tl.cdiv(tl.cdiv(context_length, KEYS), SPLITS) * KEYS
    split_end = tl.minimum(context_length, (split + 1) * split_length)
    max_score = tl.full([QUERIES], MASKED_SCORE, tl.float32)
    weight_sum = tl.zeros([QUERIES], tl.float32)
    weighted = tl.zeros([QUERIES, DIM], tl.float32)
    refused = tl.zeros([KEYS], tl.int32)
    for block_start in range(split * split_length, split_end, KEYS):
        position = block_start + tl.arange(0, KEYS)
        in_split = position < split_end
        page, allowed = checked_page(span, tables, stamps, position, in_split, pool_pages)
        refused |= (in_split & (allowed == 0)).to(tl.int32)
        slots = pool + (((page * PAGE + position % PAGE) * 2 * KV_HEADS + kv_head) * DIM)[:, None] + dim[None, :]
        keys = tl.load(slots, allowed[:, None], 0)
        values = tl.load(slots + KV_HEADS * DIM, allowed[:, None], 0)

        visible = allowed[None, :] & (position[None, :] <= query_position[:, None])
        scores = tl.where(visible, tl.dot(queries, tl.trans(keys)) * scale, MASKED_SCORE)
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.where(visible, tl.exp2(scores - new_max[:, None]), 0.0)
        rescale = tl.exp2(max_score - new_max)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * rescale[:, None])
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        max_score = new_max
    tl.store(faults + span_index, 1, tl.max(refused, 0) > 0)

    weight_sum = tl.maximum(weight_sum, 1e-30)  # A split may have seen no key.
    result = weighted / weight_sum[:, None]
    if SPLITS == 1:
        target = out + ((row * HEADS + head) * DIM)[:, None] + dim[None, :]
        tl.store(target, result.to(out.dtype.element_ty), is_query[:, None])
    else:
        # Only a decoding token is split. Its tile and its row have the same number.
        in_group = query < GROUP_SIZE
        partial = partials + ((tile * HEADS + head) * SPLITS + split) * (DIM + PARTIAL_PADDING)
        tl.store(partial[:, None] + dim[None, :], result, in_group[:, None])
        tl.store(partial + DIM, max_score + tl.log2(weight_sum), in_group)


@triton.jit
def merge(partials: tl.tensor, out: tl.tensor, DIM: tl.constexpr, SPLITS: tl.constexpr) -> None:
    """Join the partial results of one head of one decoding token, as their weighted mean."""
    token_head = tl.program_id(0)
    dim = tl.arange(0, DIM)
    partial = partials + (token_head * SPLITS + tl.arange(0, SPLITS)) * (DIM + PARTIAL_PADDING)
    log_weights = tl.load(partial + DIM)
    weights = tl.exp2(log_weights - tl.max(log_weights, 0))
    split_results = tl.load(partial[:, None] + dim[None, :])
    result = tl.sum(split_results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + token_head * DIM + dim, result.to(out.dtype.element_ty))
