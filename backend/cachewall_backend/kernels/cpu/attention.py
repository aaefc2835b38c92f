"""Attention that reads the pages where they lie.

`spans` has a row for each sequence: its first position, its end, its first row in `qkv` and `out`, and where its
pages start in `tables`. Queries come scaled. A slot of `pool` is one token's keys and then its values.
"""

import numpy as np
from numba import prange

from cachewall_backend.kernels.cpu.simd import (
    LANES,
    WIDE_REGISTERS,
    Array,
    add,
    divide,
    exp,
    fma,
    greater,
    hidden_past,
    kernel,
    load,
    load_one,
    multiply,
    prefetch,
    splat,
    store,
    subtract,
    total,
)
from cachewall_backend.kernels.cpu.tiles import sums_of
from cachewall_backend.memory.layout import PAGE_TOKENS

_LOWEST = -1e30
_AT_ONCE = 8 if WIDE_REGISTERS else 4
_score, _weigh = sums_of(_AT_ONCE, faded=False), sums_of(_AT_ONCE, faded=True)


@kernel
def _tile(
    qkv: Array, pool: Array, span: Array, tables: Array, out: Array, work: Array, shape: Array, head: int, first: int
) -> None:
    """Sixteen queries of a chunk that share a key head, one in each lane, so that no sum crosses lanes."""
    heads, kv_heads, dim = shape[0], shape[1], shape[2]
    group, slot_width, row_width = heads // kv_heads, 2 * kv_heads * dim, (heads + 2 * kv_heads) * dim
    count = min(LANES, (span[1] - span[0]) * group - first)
    sums, scores, places = dim * LANES, 2 * dim * LANES, (2 * dim + PAGE_TOKENS) * LANES  # the parts of `work`
    for lane in range(LANES):
        query = first + min(lane, count - 1)
        at = (span[2] + query // group) * row_width + (head * group + query % group) * dim
        work[places + lane] = span[0] + query // group
        for d in range(dim):
            work[d * LANES + lane], work[sums + d * LANES + lane] = qkv[at + d], 0
    length, last = span[0] + (first + count - 1) // group + 1, load(work, places)
    highest, weight = splat(_LOWEST), splat(0)
    for begin in range(0, length, PAGE_TOKENS):
        keys = tables[span[3] + begin // PAGE_TOKENS] * PAGE_TOKENS * slot_width + head * dim
        tokens, higher = min(PAGE_TOKENS, length - begin), highest
        for token in range(0, tokens, _AT_ONCE):
            _score(pool, work, (keys + token * slot_width, slot_width, 1), (0, dim, scores + token * LANES), splat(0))
            for i in range(token, token + _AT_ONCE):
                score = hidden_past(load(work, scores + i * LANES), splat(begin + i), last)
                store(work, scores + i * LANES, score)
                higher = greater(higher, score)
        fade, highest = exp(subtract(highest, higher)), higher
        weight = multiply(weight, fade)
        for token in range(tokens):
            share = exp(subtract(load(work, scores + token * LANES), highest))
            store(work, scores + token * LANES, share)
            weight = add(weight, share)
        for d in range(0, dim, _AT_ONCE):
            _weigh(pool, work, (keys + kv_heads * dim + d, 1, slot_width), (scores, tokens, sums + d * LANES), fade)
    for d in range(dim):
        store(work, sums + d * LANES, divide(load(work, sums + d * LANES), weight))
    for lane in range(count):
        at = ((span[2] + (first + lane) // group) * heads + head * group + (first + lane) % group) * dim
        for d in range(dim):
            out[at + d] = work[sums + d * LANES + lane]


@kernel
def _stretch(
    qkv: Array, pool: Array, span: Array, tables: Array, part: Array, work: Array, shape: Array, split: int, splits: int
) -> None:
    """One token's heads over a share of its pages. `part` gets each head's sum, its highest score and its weight."""
    heads, kv_heads, dim = shape[0], shape[1], shape[2]
    slot_width, pages = 2 * kv_heads * dim, (span[1] + PAGE_TOKENS - 1) // PAGE_TOKENS
    queries, end = span[2] * (heads + 2 * kv_heads) * dim, pages * (split + 1) // splits
    for head in range(heads):
        for d in range(dim + LANES):
            part[head * (dim + LANES) + d] = _LOWEST if d == dim else 0
    for page in range(pages * split // splits, end):
        slots, tokens = (
            tables[span[3] + page] * PAGE_TOKENS * slot_width,
            min(PAGE_TOKENS, span[1] - page * PAGE_TOKENS),
        )
        ahead, lines = (
            tables[span[3] + min(page + 1, end - 1)] * PAGE_TOKENS * slot_width,
            slot_width // (LANES * heads) + 1,
        )
        for head in range(heads):
            keys, sums = slots + head * kv_heads // heads * dim, head * (dim + LANES)
            highest = before = part[sums + dim]
            store(work, 0, splat(_LOWEST))
            for token in range(tokens):
                dot = splat(0)
                for d in range(0, dim, LANES):
                    dot = fma(load(qkv, queries + head * dim + d), load(pool, keys + token * slot_width + d), dot)
                work[token] = score = total(dot)
                highest = max(highest, score)
                for _ in range(lines):
                    prefetch(pool, ahead)
                    ahead += LANES
            shares, fade = exp(subtract(load(work, 0), splat(highest))), np.exp(before - highest)
            store(work, 0, shares)
            part[sums + dim], part[sums + dim + 1] = highest, part[sums + dim + 1] * fade + total(shares)
            for d in range(0, dim, LANES):
                summed = multiply(load(part, sums + d), splat(fade))
                for token in range(tokens):
                    summed = fma(
                        load_one(work, token), load(pool, keys + kv_heads * dim + token * slot_width + d), summed
                    )
                store(part, sums + d, summed)


@kernel
def _share(
    qkv: Array,
    pool: Array,
    spans: Array,
    tables: Array,
    out: Array,
    shape: Array,
    partials: Array,
    part: int,
    parts: int,
) -> None:
    work, turn = np.empty((2 * shape[2] + PAGE_TOKENS + 2) * LANES, np.float32), 0
    work = work[LANES - np.int64(work.ctypes.data) // 4 % LANES :]  # on a cache line
    for index in range(len(spans)):
        span, splits = spans[index], partials.shape[1]
        if span[1] - span[0] == 1:
            for split in range(splits):
                if (turn := turn + 1) % parts == part:
                    _stretch(qkv, pool, span, tables, partials[index, split], work, shape, split, splits)
            continue
        for head in range(shape[1]):
            for first in range(0, (span[1] - span[0]) * (shape[0] // shape[1]), LANES):
                if (turn := turn + 1) % parts == part:
                    _tile(qkv, pool, span, tables, out, work, shape, head, first)


@kernel(parallel=True)
def attend(
    qkv: Array, pool: Array, spans: Array, tables: Array, out: Array, shape: Array, partials: Array, parts: int
) -> None:
    """`shape` has the query heads, the key heads and the size of one. `merge` must follow."""
    for part in prange(parts):
        _share(qkv, pool, spans, tables, out, shape, partials, np.int64(part), parts)


@kernel
def merge(spans: Array, out: Array, shape: Array, partials: Array) -> None:
    heads, dim = shape[0], shape[2]
    for index in range(len(spans)):
        for head in range(heads if spans[index, 1] - spans[index, 0] == 1 else 0):
            at, target, highest, weight = (
                head * (dim + LANES),
                (spans[index, 2] * heads + head) * dim,
                np.float32(_LOWEST),
                np.float32(0),
            )
            for split in range(partials.shape[1]):
                highest = max(highest, partials[index, split, at + dim])
            for d in range(0, dim, LANES):
                summed, weight = splat(0), np.float32(0)
                for split in range(partials.shape[1]):
                    fade = np.exp(partials[index, split, at + dim] - highest)
                    weight += fade * partials[index, split, at + dim + 1]
                    summed = fma(
                        splat(fade),
                        load(partials, (index * partials.shape[1] + split) * partials.shape[2] + at + d),
                        summed,
                    )
                store(out, target + d, divide(summed, splat(weight)))
