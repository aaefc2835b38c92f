"""Paged attention, with one order of sums for a token whether it is decoded or is part of any chunk of a prompt.

A context is divided by position into splits of `SPLIT_TOKENS`. Each split is attended from an empty state, and the
splits are merged from the first on. For a span of one token, the splits are shared out among programs, and a second
kernel merges them. For a longer span, a program takes a tile of queries through all its splits in turn.

A tile has queries that share a key head: some tokens of one span, times the heads of the group. It has the same shape
in both kernels. Neither reads a page of a span that `check_pages` has refused, and such a span's output is 0.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from cachewall_backend.kernels.gpu.pages import (
    SPAN_END,
    SPAN_FIELDS,
    SPAN_FIRST_ROW,
    SPAN_START,
    TILE_FIELDS,
    TILE_OFFSET,
    TILE_SPAN,
    table_of,
)
from cachewall_backend.kernels.gpu.softmax import attend_keys, empty_state, merge, result_of

SPLIT_TOKENS = 256  # This changes the order of the sums, and the next two do not.
DECODE_PROGRAMS = 1024  # among which the splits of a step are shared out
STAGES = 7  # Triton gives half of them to the block table, so three blocks of keys are being loaded at once.

# A query's state after one split, in `partials`, is its weighted values and then these.
STATE_MAX = tl.constexpr(0)
STATE_SUM = tl.constexpr(1)
STATE_FIELDS = tl.constexpr(8)  # with padding, which keeps each state aligned

_QUERY_VALUES = 8192  # in a tile, at most
_KEY_VALUES = 4096  # in a block of keys. With more, the registers spill.
_MAX_TILE_ROWS = 64
_MAX_HEAD_DIM = 256
_MERGED_HEADS = 4  # by one program
_NO_WINDOW = 2**30


class Heads(NamedTuple):
    """A model's attention heads, and how they score a key."""

    queries: int
    keys: int
    dim: int
    scale: float
    cap: float  # 0 for none


class StepRecords(NamedTuple):
    """The records of a step on the device, as `pages` describes them."""

    spans: Tensor
    tiles: Tensor
    tables: Tensor
    faults: Tensor
    span_count: int
    tile_count: int


def has_kernel(heads: Heads) -> bool:
    """Return whether the kernels take these heads."""
    return heads.dim % 32 == 0 and heads.dim <= _MAX_HEAD_DIM and tile_tokens(heads) > 0


def tile_tokens(heads: Heads) -> int:
    """Return how many tokens a tile of queries has."""
    return _tile_rows(heads, _QUERY_VALUES) // (heads.queries // heads.keys)


def allocate_partials(heads: Heads, sequences: int, sequence_tokens: int, device: torch.device) -> Tensor:
    """Allocate room for the state of each query head after each split of each decoding sequence."""
    splits = cdiv(sequence_tokens, SPLIT_TOKENS)
    state_size = heads.dim + STATE_FIELDS.value
    return torch.zeros(sequences, splits, heads.queries, state_size, dtype=torch.float32, device=device)


def attend(heads: Heads, qkv: Tensor, pool: Tensor, step: StepRecords, partials: Tensor, window: int) -> Tensor:
    """Return one layer's attention. The grids do not depend on any span's length, so a CUDA graph can hold them."""
    spans, tiles, tables, faults, span_count, tile_count = step
    max_spans, max_splits = partials.shape[:2]
    kv_heads = heads.keys
    window = window or _NO_WINDOW
    scale = float(heads.scale)
    out = qkv.new_empty(len(qkv), heads.queries * heads.dim)
    common = {
        "HEADS": heads.queries,
        "DIM": heads.dim,
        "PADDED_DIM": next_power_of_2(heads.dim),
        "SPLIT": SPLIT_TOKENS,
        "enable_fp_fusion": False,  # or the compiler could fuse other products and sums in each kernel
    }
    tiled = common | {
        "KV_HEADS": kv_heads,
        "QUERIES": _tile_rows(heads, _QUERY_VALUES),
        "KEYS": _tile_rows(heads, _KEY_VALUES),
        "CAP": float(heads.cap),
        "num_warps": 4,
        "num_stages": STAGES,
    }
    programs = min(span_count * max_splits, cdiv(DECODE_PROGRAMS, kv_heads))
    padded_spans = next_power_of_2(max(max_spans, 64))
    attend_splits[kv_heads, programs](
        qkv, pool, partials, spans, tables, faults, span_count, max_splits, window, scale, padded_spans, **tiled
    )
    head_blocks = cdiv(heads.queries, _MERGED_HEADS)
    merge_splits[span_count, head_blocks](partials, out, spans, faults, max_splits, window, _MERGED_HEADS, **common)
    if len(qkv) > span_count:
        attend_tile[tile_count, kv_heads](qkv, pool, out, spans, tiles, tables, faults, window, scale, **tiled)
    return out


def _tile_rows(heads: Heads, values: int) -> int:
    """Return how many queries, or keys, fit in this many values."""
    return min(_MAX_TILE_ROWS, values // int(next_power_of_2(heads.dim)))


@triton.jit(do_not_specialize=["span_count", "max_splits", "window"])
def attend_splits(
    qkv: tl.tensor,
    pool: tl.tensor,
    partials: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    faults: tl.tensor,
    span_count: int,
    max_splits: int,
    window: int,
    scale: float,
    PADDED_SPANS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    """Attend this program's share of the splits of all spans of one token, and leave their states in `partials`."""
    GROUP_SIZE: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0)

    # The splits in each span's window are numbered through the whole step, and the programs take them in turn.
    each = tl.arange(0, PADDED_SPANS)
    starts = tl.load(spans + each * SPAN_FIELDS + SPAN_START, each < span_count, 0).to(tl.int32)
    ends = tl.load(spans + each * SPAN_FIELDS + SPAN_END, each < span_count, 0).to(tl.int32)
    is_decoded = (ends - starts == 1) & (tl.load(faults + each, each < span_count, 1) == 0)
    counts = tl.where(is_decoded, starts // SPLIT + 1 - tl.maximum(ends - window, 0) // SPLIT, 0)
    number_ends = tl.cumsum(counts, 0)

    query = tl.arange(0, QUERIES)
    dim = tl.arange(0, PADDED_DIM)[None, :]
    head = kv_head * GROUP_SIZE + query
    is_query = query < GROUP_SIZE
    is_value = is_query[:, None] & (dim < DIM)
    for number in range(tl.program_id(1), tl.sum(counts, 0), tl.num_programs(1)):
        is_before = number_ends <= number
        span_index = tl.sum(is_before.to(tl.int32), 0)
        span = spans + span_index * SPAN_FIELDS
        end = tl.load(span + SPAN_END).to(tl.int32)
        first_visible = tl.maximum(end - window, 0)
        split = first_visible // SPLIT + number - tl.sum(tl.where(is_before, counts, 0), 0)

        row = tl.load(span + SPAN_FIRST_ROW)
        queries = tl.load(qkv + ((row * (HEADS + 2 * KV_HEADS) + head) * DIM)[:, None] + dim, is_value, 0.0)
        query_position = tl.full([QUERIES], -1, tl.int32) + end
        head_pool = pool + kv_head * DIM
        table = table_of(span, tables)
        first_key = tl.maximum(split * SPLIT, first_visible // KEYS * KEYS)
        end_key = tl.minimum(split * SPLIT + SPLIT, end)
        max_score, weight_sum, weighted = attend_keys(
            queries, query_position, head_pool, table, first_key, end_key, window, scale, KV_HEADS, DIM, KEYS, CAP
        )
        state = partials + ((span_index.to(tl.int64) * max_splits + split) * HEADS + head) * (DIM + STATE_FIELDS)
        tl.store(state[:, None] + dim, weighted, is_value)
        tl.store(state + DIM + STATE_MAX, max_score, is_query)
        tl.store(state + DIM + STATE_SUM, weight_sum, is_query)


@triton.jit(do_not_specialize=["max_splits", "window"])
def merge_splits(
    partials: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    faults: tl.tensor,
    max_splits: int,
    window: int,
    BLOCK_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Merge the splits of some heads of one span, if it has one token or only pads a graph."""
    span_index = tl.program_id(0).to(tl.int64)
    span = spans + span_index * SPAN_FIELDS
    end = tl.load(span + SPAN_END).to(tl.int32)
    if end - tl.load(span + SPAN_START) <= 1:
        end = tl.where(tl.load(faults + span_index) == 0, end, 0)
        head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
        dim = tl.arange(0, PADDED_DIM)[None, :]
        is_head = head < HEADS
        is_value = is_head[:, None] & (dim < DIM)
        max_score, weight_sum, weighted = empty_state(BLOCK_HEADS, PADDED_DIM)
        for split in tl.range(tl.maximum(end - window, 0) // SPLIT, (end + SPLIT - 1) // SPLIT, num_stages=6):
            state = partials + ((span_index * max_splits + split) * HEADS + head) * (DIM + STATE_FIELDS)
            split_max = tl.load(state + DIM + STATE_MAX, is_head, 0.0)
            split_sum = tl.load(state + DIM + STATE_SUM, is_head, 0.0)
            split_weighted = tl.load(state[:, None] + dim, is_value, 0.0)
            max_score, weight_sum, weighted = merge(
                max_score, weight_sum, weighted, split_max, split_sum, split_weighted
            )
        target = out + ((tl.load(span + SPAN_FIRST_ROW) * HEADS + head) * DIM)[:, None] + dim
        tl.store(target, result_of(weight_sum, weighted).to(out.dtype.element_ty), is_value)


@triton.jit(do_not_specialize=["window"])
def attend_tile(
    qkv: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    faults: tl.tensor,
    window: int,
    scale: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    """Attend one tile of queries to its whole context, if its span has more than one token."""
    GROUP_SIZE: tl.constexpr = HEADS // KV_HEADS
    TILE_TOKENS: tl.constexpr = QUERIES // GROUP_SIZE
    tile = tiles + tl.program_id(0) * TILE_FIELDS
    kv_head = tl.program_id(1)
    span_index = tl.load(tile + TILE_SPAN)
    span = spans + span_index * SPAN_FIELDS
    start = tl.load(span + SPAN_START).to(tl.int32)
    end = tl.load(span + SPAN_END).to(tl.int32)
    if end - start > 1:
        # The tile's queries are numbered by token, and within a token by head of the group.
        tile_offset = tl.load(tile + TILE_OFFSET).to(tl.int32)
        first_position = start + tile_offset
        query = tl.arange(0, QUERIES)
        dim = tl.arange(0, PADDED_DIM)[None, :]
        token = query // GROUP_SIZE
        head = kv_head * GROUP_SIZE + query % GROUP_SIZE
        query_position = first_position + token
        is_value = ((token < TILE_TOKENS) & (query_position < end))[:, None] & (dim < DIM)
        row = tl.load(span + SPAN_FIRST_ROW) + tile_offset + token
        queries = tl.load(qkv + ((row * (HEADS + 2 * KV_HEADS) + head) * DIM)[:, None] + dim, is_value, 0.0)

        first_key = tl.maximum(first_position + 1 - window, 0) // KEYS * KEYS
        end_key = tl.where(tl.load(faults + span_index) == 0, tl.minimum(end, first_position + TILE_TOKENS), 0)
        max_score, weight_sum, weighted = empty_state(QUERIES, PADDED_DIM)
        for split_start in range(first_key // SPLIT * SPLIT, end_key, SPLIT):
            head_pool = pool + kv_head * DIM
            table = table_of(span, tables)
            from_key = tl.maximum(split_start, first_key)
            to_key = tl.minimum(split_start + SPLIT, end_key)
            split_max, split_sum, split_weighted = attend_keys(
                queries, query_position, head_pool, table, from_key, to_key, window, scale, KV_HEADS, DIM, KEYS, CAP
            )
            max_score, weight_sum, weighted = merge(
                max_score, weight_sum, weighted, split_max, split_sum, split_weighted
            )
        target = out + ((row * HEADS + head) * DIM)[:, None] + dim
        tl.store(target, result_of(weight_sum, weighted).to(out.dtype.element_ty), is_value)
