"""Paged attention, for a decoding token and for a chunk of a prompt alike.

A program takes a tile of queries that share a key head: some tokens of one span, times the heads of the group. Every
tile has the same shape, and goes through the same blocks of keys in order. A hidden key has the weight 0. So the order
of a query's sums does not depend on what else is in its step.
"""

import math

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
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit(do_not_specialize=["pool_pages", "window"])
def attend(
    qkv: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    stamps: tl.tensor,
    faults: tl.tensor,
    pool_pages: int,
    window: int,
    scale: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    """Attend one tile of queries to its context, with an online softmax in powers of 2.

    A `CAP` of 0 is none. A page whose stamp is wrong is not read, and its span is marked in `faults`.
    """
    GROUP_SIZE: tl.constexpr = HEADS // KV_HEADS
    TILE_TOKENS: tl.constexpr = QUERIES // GROUP_SIZE
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)
    span_index = tl.load(tiles + tile * TILE_FIELDS + TILE_SPAN)
    tile_offset = tl.load(tiles + tile * TILE_FIELDS + TILE_OFFSET)
    span = spans + span_index * SPAN_FIELDS
    first_position = tl.load(span + SPAN_START) + tile_offset
    end = tl.load(span + SPAN_END)

    # The tile's queries are numbered by token, and within a token by head of the group.
    query = tl.arange(0, QUERIES)
    dim = tl.arange(0, PADDED_DIM)
    is_dim = (dim < DIM)[None, :]
    token = query // GROUP_SIZE
    head = kv_head * GROUP_SIZE + query % GROUP_SIZE
    query_position = first_position + token
    is_query = (token < TILE_TOKENS) & (query_position < end)
    row = tl.load(span + SPAN_FIRST_ROW) + tile_offset + token
    query_starts = qkv + ((row * (HEADS + 2 * KV_HEADS) + head) * DIM)[:, None]
    queries = tl.load(query_starts + dim[None, :], is_query[:, None] & is_dim, 0)

    context_length = tl.minimum(end, first_position + TILE_TOKENS).to(tl.int32)
    first_key = tl.maximum(first_position + 1 - window, 0).to(tl.int32) // KEYS * KEYS
    max_score = tl.full([QUERIES], MASKED_SCORE, tl.float32)
    weight_sum = tl.zeros([QUERIES], tl.float32)
    weighted = tl.zeros([QUERIES, PADDED_DIM], tl.float32)
    refused = tl.zeros([KEYS], tl.int32)
    for block_start in range(first_key, context_length, KEYS):
        position = block_start + tl.arange(0, KEYS)
        in_context = position < context_length
        page, allowed = checked_page(span, tables, stamps, position, in_context, pool_pages)
        refused |= (in_context & (allowed == 0)).to(tl.int32)
        slots = pool + (((page * PAGE + position % PAGE) * 2 * KV_HEADS + kv_head) * DIM)[:, None] + dim[None, :]
        keys = tl.load(slots, allowed[:, None] & is_dim, 0)
        values = tl.load(slots + KV_HEADS * DIM, allowed[:, None] & is_dim, 0)

        distance = query_position[:, None] - position[None, :]
        visible = allowed[None, :] & (distance >= 0) & (distance < window)
        scores = tl.dot(queries, tl.trans(keys)) * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)  # which is CAP * tanh(scores / CAP)
        scores = tl.where(visible, scores * LOG2_E, MASKED_SCORE)
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.where(visible, tl.exp2(scores - new_max[:, None]), 0.0)
        rescale = tl.exp2(max_score - new_max)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * rescale[:, None])
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        max_score = new_max
    tl.store(faults + span_index, 1, tl.max(refused, 0) > 0)

    result = weighted / tl.maximum(weight_sum, 1e-30)[:, None]  # A row that pads has seen no key.
    target = out + ((row * HEADS + head) * DIM)[:, None] + dim[None, :]
    tl.store(target, result.to(out.dtype.element_ty), is_query[:, None] & is_dim)
