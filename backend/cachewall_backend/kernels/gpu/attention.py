"""Paged attention, for a decoding token and for a chunk of a prompt alike.

A program takes a tile of queries that share a key head: some tokens of one span, times the heads of the group. A
decoding token's context is split among several programs, whose results `merge` joins.
"""

import triton
import triton.language as tl

from cachewall_backend.kernels.gpu.pages import PAGE, checked_page

LOWEST = tl.constexpr(-1e30)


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
    """`scale` is for powers of 2. A page whose stamp is wrong is not read, and its span is marked as at fault."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head, split = first_tile + tl.program_id(0), tl.program_id(1), tl.program_id(2)
    span, offset = tl.load(tiles + tile * 2), tl.load(tiles + tile * 2 + 1)
    first, end = tl.load(spans + span * 5) + offset, tl.load(spans + span * 5 + 1)
    query, dim = tl.arange(0, QUERIES), tl.arange(0, DIM)
    token, head = query // GROUP, kv_head * GROUP + query % GROUP
    live = (token < QUERIES // GROUP) & (first + token < end)
    row = tl.load(spans + span * 5 + 2) + offset + token
    queries = tl.load(qkv + ((row * (HEADS + 2 * KV_HEADS) + head) * DIM)[:, None] + dim[None, :], live[:, None], 0)

    length = tl.minimum(end, first + QUERIES // GROUP).to(tl.int32)
    share = tl.cdiv(tl.cdiv(length, KEYS), SPLITS) * KEYS
    stop = tl.minimum(length, (split + 1) * share)
    highest, weight = tl.full([QUERIES], LOWEST, tl.float32), tl.zeros([QUERIES], tl.float32)
    summed, unsound = tl.zeros([QUERIES, DIM], tl.float32), tl.zeros([KEYS], tl.int32)
    for begin in range(split * share, stop, KEYS):
        position = begin + tl.arange(0, KEYS)
        page, sound = checked_page(spans, span, tables, stamps, position, position < stop, pool_pages)
        unsound |= ((position < stop) & (sound == 0)).to(tl.int32)
        slots = pool + (((page * PAGE + position % PAGE) * 2 * KV_HEADS + kv_head) * DIM)[:, None] + dim[None, :]
        keys, values = tl.load(slots, sound[:, None], 0), tl.load(slots + KV_HEADS * DIM, sound[:, None], 0)
        visible = sound[None, :] & (position[None, :] <= (first + token)[:, None])
        scores = tl.where(visible, tl.dot(queries, tl.trans(keys)) * scale, LOWEST)
        higher = tl.maximum(highest, tl.max(scores, 1))
        shares, fade = tl.where(visible, tl.exp2(scores - higher[:, None]), 0.0), tl.exp2(highest - higher)
        summed = tl.dot(shares.to(values.dtype), values, summed * fade[:, None])
        highest, weight = higher, weight * fade + tl.sum(shares, 1)
    tl.store(faults + span, 1, tl.max(unsound, 0) > 0)

    summed = summed / tl.maximum(weight, 1e-30)[:, None]
    if SPLITS == 1:
        tl.store(
            out + ((row * HEADS + head) * DIM)[:, None] + dim[None, :], summed.to(out.dtype.element_ty), live[:, None]
        )
    else:  # A decoding token's tile and row have the same number.
        own, part = query < GROUP, partials + ((tile * HEADS + head) * SPLITS + split) * (DIM + 16)
        tl.store(part[:, None] + dim[None, :], summed, own[:, None])
        tl.store(part + DIM, highest + tl.log2(tl.maximum(weight, 1e-30)), own)


@triton.jit
def merge(partials: tl.tensor, out: tl.tensor, DIM: tl.constexpr, SPLITS: tl.constexpr) -> None:
    """One head of one token."""
    head, dim = tl.program_id(0), tl.arange(0, DIM)
    parts = partials + (head * SPLITS + tl.arange(0, SPLITS)) * (DIM + 16)
    logs = tl.load(parts + DIM)
    weights = tl.exp2(logs - tl.max(logs, 0))
    summed = tl.sum(tl.load(parts[:, None] + dim[None, :]) * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * DIM + dim, summed.to(out.dtype.element_ty))
