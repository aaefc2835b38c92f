"""Matrix products over packed weights. A weight is a run of panels of 16 outputs, each contiguous along the inputs."""

import numpy as np
from numba import prange

from cachewall_backend.kernels.cpu.microkernels import matmul_tile
from cachewall_backend.kernels.cpu.simd import (
    LANES,
    Array,
    add,
    broadcast,
    fma,
    kernel,
    load,
    load_broadcast,
    load_fp16,
    prefetch,
    store,
)

_BLOCK_ROWS = 96  # of the input, which stay in the cache while the panels go by
_PREFETCH_AHEAD = 1024  # in fp16 values, as is the next
_CACHE_LINE = 32
_tile_6_by_1 = matmul_tile(rows=6, panels=1)  # which fills the registers of AVX2
_tile_8_by_3 = matmul_tile(rows=8, panels=3)  # and this, those of AVX-512


@kernel
def _matmul_one_row(
    x: Array, weight: Array, out: Array, in_width: int, accumulate: bool, first_panel: int, end_panel: int
) -> None:
    """Multiply one row by some panels, with four sums along the inputs so that no addition waits for the one before."""
    for panel in range(first_panel, end_panel):
        sum0 = sum1 = sum2 = sum3 = broadcast(0)
        for k in range(0, in_width, 4):
            weight_at = (panel * in_width + k) * LANES
            prefetch(weight, weight_at + _PREFETCH_AHEAD)
            prefetch(weight, weight_at + _PREFETCH_AHEAD + _CACHE_LINE)
            sum0 = fma(load_broadcast(x, k), load_fp16(weight, weight_at), sum0)
            sum1 = fma(load_broadcast(x, k + 1), load_fp16(weight, weight_at + LANES), sum1)
            sum2 = fma(load_broadcast(x, k + 2), load_fp16(weight, weight_at + 2 * LANES), sum2)
            sum3 = fma(load_broadcast(x, k + 3), load_fp16(weight, weight_at + 3 * LANES), sum3)
        result = add(add(sum0, sum1), add(sum2, sum3))
        if accumulate:
            result = add(result, load(out, panel * LANES))
        store(out, panel * LANES, result)


@kernel
def _matmul_many_rows(
    x: Array,
    weight: Array,
    out: Array,
    rows: int,
    in_width: int,
    accumulate: bool,
    first_panel: int,
    end_panel: int,
    avx512: bool,
) -> None:
    """Multiply all rows by some panels, a block of rows at a time and tile by tile."""
    panel_size = in_width * LANES
    out_width = len(weight) // in_width
    for block_start in range(0, rows, _BLOCK_ROWS):
        block_end = min(rows, block_start + _BLOCK_ROWS)
        panel = first_panel
        while panel < end_panel:
            if avx512 and panel + 3 <= end_panel:
                tile_rows = 8
                tile_panels = 3
            else:
                tile_rows = 6
                tile_panels = 1
            for row in range(block_start, block_end, tile_rows):
                # The tiles of these panels take turns to prefetch each of the next ones.
                prefetch_panel = panel + tile_panels + row // tile_rows % tile_panels
                out_at = row * out_width + panel * LANES
                offsets = (row * in_width, panel * panel_size, out_at, prefetch_panel * panel_size)
                sizes = (block_end - row, in_width, out_width)
                if tile_panels == 3:
                    _tile_8_by_3(x, weight, out, offsets, sizes, accumulate)
                else:
                    _tile_6_by_1(x, weight, out, offsets, sizes, accumulate)
            panel += tile_panels


@kernel(parallel=True)
def matmul(
    x: Array, weight: Array, out: Array, rows: int, in_width: int, accumulate: bool, threads: int, avx512: bool
) -> None:
    """Write `x` times the weight to `out`, or add it if `accumulate`. All three are flat. Threads share the panels."""
    panels = len(weight) // (in_width * LANES)
    for thread in prange(threads):
        first_panel = panels * np.int64(thread) // threads
        end_panel = panels * (np.int64(thread) + 1) // threads
        if rows == 1:
            _matmul_one_row(x, weight, out, in_width, accumulate, first_panel, end_panel)
        else:
            _matmul_many_rows(x, weight, out, rows, in_width, accumulate, first_panel, end_panel, avx512)
