"""Matrix products whose sums have one order, whatever the number of rows. cuBLAS chooses its order by the shape."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = tl.constexpr(64)  # rows, outputs and inputs


class ExpertTiles(NamedTuple):
    """The pairs of a token and one of its experts, in tiles that each have one expert."""

    pairs: Tensor  # their numbers, sorted by expert
    records: Tensor  # for each tile, its expert and its start and end in `pairs`


def matmul(rows: Tensor, weight: Tensor) -> Tensor:
    """Return the rows times the transposed weight."""
    out_width, in_width = weight.shape
    out = rows.new_empty(len(rows), out_width)
    grid = triton.cdiv(len(rows), TILE.value), triton.cdiv(out_width, TILE.value)
    dense_tile[grid](rows, weight, out, len(rows), in_width, out_width, num_warps=4, num_stages=3)
    return out


def expert_matmul(rows: Tensor, weights: Tensor, tiles: ExpertTiles) -> Tensor:
    """Return a row for each pair: its own row, or its token's, times its expert's transposed weight."""
    _, out_width, in_width = weights.shape
    out = rows.new_zeros(len(tiles.pairs), out_width)
    pairs_per_row = len(tiles.pairs) // len(rows)
    grid = len(tiles.records), triton.cdiv(out_width, TILE.value)
    expert_tile[grid](rows, weights, out, *tiles, in_width, out_width, pairs_per_row, num_warps=4, num_stages=3)
    return out


def tiles_by_expert(chosen: Tensor, total: int) -> ExpertTiles:
    """Sort each token's chosen experts into tiles. Nothing here waits for the device, so a CUDA graph can hold it."""
    experts, pairs = chosen.flatten().sort(stable=True)
    bounds = torch.searchsorted(experts, torch.arange(total + 1, device=chosen.device))
    tile_counts = (bounds.diff() + TILE.value - 1) // TILE.value
    tile_ends = tile_counts.cumsum(0)
    tile = torch.arange(min(len(pairs), len(pairs) // TILE.value + total), device=chosen.device)  # as many as can be
    expert = torch.searchsorted(tile_ends, tile, right=True).clamp_(max=total - 1)
    starts = bounds[expert] + (tile - (tile_ends - tile_counts)[expert]) * TILE.value
    return ExpertTiles(pairs, torch.stack([expert, starts, bounds[expert + 1]], 1))


@triton.jit
def multiply_tile(
    rows: tl.tensor, is_row: tl.tensor, weight: tl.tensor, out: tl.tensor, IN: tl.constexpr, OUT: tl.constexpr
) -> None:
    """Compute this program's outputs. `rows` and `out` point to the start of each of the tile's rows."""
    output = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)
    sums = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, IN, TILE):
        k = start + tl.arange(0, TILE)
        inputs = tl.load(rows[:, None] + k[None, :], is_row[:, None] & (k < IN)[None, :], 0)
        weights = tl.load(weight + output[None, :] * IN + k[:, None], (output < OUT)[None, :] & (k < IN)[:, None], 0)
        sums = tl.dot(inputs, weights, sums)
    tl.store(
        out[:, None] + output[None, :], sums.to(weight.dtype.element_ty), is_row[:, None] & (output < OUT)[None, :]
    )


@triton.jit(do_not_specialize=["row_count"])
def dense_tile(
    rows: tl.tensor, weight: tl.tensor, out: tl.tensor, row_count: int, IN: tl.constexpr, OUT: tl.constexpr
) -> None:
    """Compute one tile of `matmul`."""
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    multiply_tile(rows + row * IN, row < row_count, weight, out + row * OUT, IN, OUT)


@triton.jit
def expert_tile(
    rows: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    records: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
) -> None:
    """Compute one tile of `expert_matmul`, unless it is a spare one."""
    record = records + 3 * tl.program_id(0)
    start, end = tl.load(record + 1), tl.load(record + 2)
    if start < end:
        place = start + tl.arange(0, TILE)
        pair = tl.load(pairs + place, place < end, 0)
        weight = weights + tl.load(record) * IN * OUT
        multiply_tile(rows + pair // PAIRS_PER_ROW * IN, place < end, weight, out + pair * OUT, IN, OUT)
