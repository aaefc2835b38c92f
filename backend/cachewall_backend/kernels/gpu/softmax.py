"""The arithmetic of attention, which all its kernels share so that they round alike.

It is an online softmax in powers of 2. The state of a query is its highest score so far, the sum of its weights, and
the sum of its weighted values. A key that a query may not see has the weight 0, and leaves that state exactly as it is.
"""

import math

import triton
import triton.language as tl

from cachewall_backend.kernels.gpu.pages import slot_of

MASKED_SCORE = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def empty_state(QUERIES: tl.constexpr, PADDED_DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the state of queries that have seen no key."""
    max_score = tl.full([QUERIES], MASKED_SCORE, tl.float32)
    return max_score, tl.full([QUERIES], 0, tl.float32), tl.full([QUERIES, PADDED_DIM], 0, tl.float32)


@triton.jit
def attend_keys(
    queries: tl.tensor,
    query_position: tl.tensor,
    head_pool: tl.tensor,
    table: tl.tensor,
    first_key: tl.tensor,
    end_key: tl.tensor,
    window: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    CAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the state of a tile of queries after these keys alone. `first_key` is a multiple of `KEYS`.

    `head_pool` points to the key head's place in the layer's first slot. A `CAP` of 0 is none.
    """
    QUERIES: tl.constexpr = queries.shape[0]
    PADDED_DIM: tl.constexpr = queries.shape[1]
    dim = tl.arange(0, PADDED_DIM)[None, :]
    max_score, weight_sum, weighted = empty_state(QUERIES, PADDED_DIM)
    for block_start in range(first_key, end_key, KEYS):
        position = block_start + tl.arange(0, KEYS)
        is_key = position < end_key
        places = head_pool + (slot_of(table, position, is_key) * (2 * KV_HEADS * DIM))[:, None] + dim
        is_place = is_key[:, None] & (dim < DIM)
        keys = tl.load(places, is_place, 0.0)
        values = tl.load(places + KV_HEADS * DIM, is_place, 0.0)

        distance = query_position[:, None] - position[None, :]
        visible = (distance >= 0) & (distance < window)
        scores = tl.dot(queries, tl.trans(keys))
        if CAP > 0:
            scores = (CAP * LOG2_E) * (2 * tl.sigmoid(scores * (2 * scale / CAP)) - 1)  # CAP * tanh(score / CAP)
        else:
            scores *= scale * LOG2_E
        scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(max_score - new_max)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * rescale[:, None])
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        max_score = new_max
    return max_score, weight_sum, weighted


@triton.jit
def merge(
    max_score: tl.tensor,
    weight_sum: tl.tensor,
    weighted: tl.tensor,
    split_max: tl.tensor,
    split_sum: tl.tensor,
    split_weighted: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a state with that of the next split merged into it. An empty one changes nothing."""
    new_max = tl.maximum(max_score, split_max)
    rescale = tl.exp2(max_score - new_max)
    split_rescale = tl.exp2(split_max - new_max)
    weight_sum = weight_sum * rescale + split_sum * split_rescale
    weighted = weighted * rescale[:, None] + split_weighted * split_rescale[:, None]
    return new_max, weight_sum, weighted


@triton.jit
def result_of(weight_sum: tl.tensor, weighted: tl.tensor) -> tl.tensor:
    """Return the output of attention from a final state. It is 0 for a query that has seen no key."""
    return weighted * tl.div_rn(tl.full(weight_sum.shape, 1, tl.float32), tl.maximum(weight_sum, 1e-30))[:, None]
