"""Matrix products whose sums have one order, whatever the number of rows. cuBLAS chooses its order by the shape.

A weight's shape and format alone divide its inputs into splits, and those into blocks. A split is summed from zero,
block by block, and the splits' sums are added from the first on. With few rows each split has a program of its own, so
that enough of the weight is being read at once. With many rows, one program takes all the splits in turn.

The weights are the left side of each product. So quantized ones go from registers to the tensor cores, and a tile can
have as few as 16 rows with the same kind of instruction.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cachewall_backend.kernels.gpu.weights import FLOAT_BITS, Matrix, load_weights, stored


class Tile(NamedTuple):
    """A program's share of a product. None of these numbers changes the order of a sum."""

    rows: int
    outputs: int
    warps: int
    stages: int  # blocks that are being loaded at once


SMALL_TILE = Tile(rows=16, outputs=64, warps=4, stages=5)
MEDIUM_TILE = Tile(rows=64, outputs=64, warps=4, stages=4)
LARGE_TILE = Tile(rows=128, outputs=128, warps=8, stages=3)
LARGE_QUANTIZED_TILE = Tile(rows=64, outputs=128, warps=8, stages=3)
MAX_MEDIUM_ROWS = 256

# These do change the order.
BLOCK_INPUTS = {16: 64, 8: 128, 4: 128}  # by the bits of a weight
WANTED_PROGRAMS = 256  # for one row: about two for each multiprocessor of an H100
MIN_SPLIT_INPUTS = 512
_PROGRAM_OUTPUTS = 64

_SUM_BLOCK = 512


class ExpertTiles(NamedTuple):
    """The pairs of a token and one of its experts, in tiles that each have one expert."""

    pairs: Tensor  # their numbers, sorted by expert
    records: Tensor  # for each tile, its expert and its start and end in `pairs`
    tile: Tile


def matmul(rows: Tensor, weight: Matrix, add_to: Tensor | None = None) -> Tensor:
    """Return the rows times the transposed weight. With `add_to`, add that to it in place and return it."""
    out_width, in_width = weight.shape
    matrix = stored(weight)
    tile = _tile_for(len(rows), matrix.bits)
    block_inputs = BLOCK_INPUTS[matrix.bits]
    split_blocks = triton.cdiv(in_width, _split_count(out_width, in_width) * block_inputs)
    split_programs = 1
    if len(rows) <= MAX_MEDIUM_ROWS:
        split_programs = triton.cdiv(in_width, split_blocks * block_inputs)

    adds = int(add_to is not None)
    out = rows.new_empty(len(rows), out_width) if add_to is None else add_to
    partials = rows.new_empty(split_programs * out.numel() if split_programs > 1 else 1, dtype=torch.float32)
    grid = triton.cdiv(len(rows), tile.rows), triton.cdiv(out_width, tile.outputs), split_programs
    dense_tile[grid](
        rows,
        out,
        partials,
        len(rows),
        out_width,
        split_blocks,
        adds,
        *matrix,
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        INPUTS=block_inputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if split_programs > 1:
        sum_splits[(triton.cdiv(out.numel(), _SUM_BLOCK),)](
            partials, out, out.numel(), adds, split_programs, _SUM_BLOCK
        )
    return out


def expert_matmul(rows: Tensor, weights: Matrix, tiles: ExpertTiles) -> Tensor:
    """Return a row for each pair: its own row, or its token's, times its expert's transposed weight."""
    out_width = weights.shape[1]
    matrix = stored(weights)
    pairs, records, tile = tiles
    out = rows.new_empty(len(pairs), out_width)
    expert_tile[len(records), triton.cdiv(out_width, tile.outputs)](
        rows,
        out,
        pairs,
        records,
        len(pairs) // len(rows),
        out_width,
        *matrix,
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        INPUTS=BLOCK_INPUTS[matrix.bits],
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def tiles_by_expert(chosen: Tensor, total: int) -> ExpertTiles:
    """Sort each token's chosen experts into tiles. Nothing here waits for the device, so a CUDA graph can hold it."""
    tile = SMALL_TILE if len(chosen) <= SMALL_TILE.rows else MEDIUM_TILE
    experts, pairs = chosen.flatten().sort(stable=True)
    bounds = torch.searchsorted(experts, torch.arange(total + 1, device=chosen.device))
    tile_counts = (bounds.diff() + tile.rows - 1) // tile.rows
    tile_ends = tile_counts.cumsum(0)
    most_tiles = min(len(pairs), len(pairs) // tile.rows + total)
    number = torch.arange(most_tiles, device=chosen.device)
    expert = torch.searchsorted(tile_ends, number, right=True).clamp_(max=total - 1)
    tile_starts = tile_ends - tile_counts
    starts = bounds[expert] + (number - tile_starts[expert]) * tile.rows
    return ExpertTiles(pairs, torch.stack([expert, starts, bounds[expert + 1]], 1), tile)


def _tile_for(row_count: int, bits: int) -> Tile:
    if row_count <= SMALL_TILE.rows:
        return SMALL_TILE
    if row_count <= MAX_MEDIUM_ROWS:
        return MEDIUM_TILE
    return LARGE_TILE if bits == FLOAT_BITS.value else LARGE_QUANTIZED_TILE


def _split_count(out_width: int, in_width: int) -> int:
    """Return the number of splits that gives one row enough programs, unless they would be too short."""
    splits = 1
    while splits * out_width < WANTED_PROGRAMS * _PROGRAM_OUTPUTS and 2 * splits * MIN_SPLIT_INPUTS <= in_width:
        splits *= 2
    return splits


@triton.jit
def multiply_blocks(
    rows: tl.tensor,
    is_row: tl.tensor,
    output: tl.tensor,
    is_output: tl.tensor,
    first_block: tl.tensor,
    end_block: tl.tensor,
    matrix: tl.tuple,
    BITS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """Return the sums over some blocks of the inputs, by output and row.

    `rows` points to the start of each row, and `matrix` has the first four fields of a `Stored`.
    """
    values, scales, in_width, groups = matrix
    ROWS: tl.constexpr = rows.shape[0]
    OUTPUTS: tl.constexpr = output.shape[0]
    sums = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for block in range(first_block, end_block):
        column = block * INPUTS + tl.arange(0, INPUTS)[:, None]
        inputs = tl.load(rows[None, :] + column, is_row[None, :] & (column < in_width), 0.0)
        weights = load_weights(
            values, scales, in_width, groups, output, is_output, block, BITS, OUTPUTS, INPUTS, inputs.dtype
        )
        sums = tl.dot(weights, inputs, sums)
    return sums


@triton.jit
def store_sums(target: tl.tensor, sums: tl.tensor, mask: tl.tensor, adds: int) -> None:
    """Round finished sums and store them, after adding what is there already if `adds` is 1."""
    if adds == 1:
        sums += tl.load(target, mask, 0.0).to(tl.float32)
    tl.store(target, sums.to(target.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["row_count", "split_blocks", "adds"])
def dense_tile(
    rows: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    row_count: int,
    out_width: int,
    split_blocks: int,
    adds: int,
    values: tl.tensor,
    scales: tl.tensor,
    in_width: int,
    groups: int,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Compute one tile of `matmul`: one split into `partials` if each has a program, else all into `out`."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    output = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    is_row = row < row_count
    is_output = output < out_width
    blocks = (in_width + INPUTS - 1) // INPUTS
    matrix = (values, scales, in_width, groups)
    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for first_block in range(tl.program_id(2) * split_blocks, blocks, tl.num_programs(2) * split_blocks):
        end_block = tl.minimum(first_block + split_blocks, blocks)
        row_starts = rows + row * in_width
        total += multiply_blocks(row_starts, is_row, output, is_output, first_block, end_block, matrix, BITS, INPUTS)

    place = row[None, :] * out_width + output[:, None]
    mask = is_row[None, :] & is_output[:, None]
    if tl.num_programs(2) > 1:
        tl.store(partials + tl.program_id(2) * row_count * out_width + place, total, mask)
    else:
        store_sums(out + place, total, mask, adds)


@triton.jit(do_not_specialize=["adds"])
def sum_splits(
    partials: tl.tensor, out: tl.tensor, size: int, adds: int, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Add up the splits of one block of `matmul`'s result, in the order in which a single program would."""
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(partials + split * size + place, place < size, 0.0)
    store_sums(out + place, total, place < size, adds)


@triton.jit(do_not_specialize=["pairs_per_row"])
def expert_tile(
    rows: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    records: tl.tensor,
    pairs_per_row: int,
    out_width: int,
    values: tl.tensor,
    scales: tl.tensor,
    in_width: int,
    groups: int,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Compute one tile of `expert_matmul`, unless it is a spare one. Experts are many and small, so none is split."""
    record = records + 3 * tl.program_id(0)
    start, end = tl.load(record + 1), tl.load(record + 2)
    if start < end:
        place = start + tl.arange(0, ROWS)
        is_pair = place < end
        pair = tl.load(pairs + place, is_pair, 0)
        output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
        is_output = output < out_width
        stacked_output = tl.load(record) * out_width + output
        blocks = (in_width + INPUTS - 1) // INPUTS
        row_starts = rows + pair // pairs_per_row * in_width
        matrix = (values, scales, in_width, groups)
        sums = multiply_blocks(row_starts, is_pair, stacked_output, is_output, 0, blocks, matrix, BITS, INPUTS)
        target = out + pair[None, :] * out_width + output[:, None]
        tl.store(target, sums.to(out.dtype.element_ty), is_pair[None, :] & is_output[:, None])
