"""Matrix products over packed weights. A weight is a run of panels of 16 outputs, each contiguous along the inputs.

Each output is summed in the order of the inputs, whatever the tile and the number of rows. So a row's result does not
depend on the other rows.
"""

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
_PREFETCH_AHEAD = 512  # in fp16 values
_tile_6_by_1 = matmul_tile(rows=6, panels=1)  # which fills the registers of AVX2
_tile_8_by_3 = matmul_tile(rows=8, panels=3)  # and this, those of AVX-512


@kernel
def _matmul_one_row(
    x: Array, weight: Array, out: Array, in_width: int, accumulate: bool, first_panel: int, end_panel: int
) -> None:
    """Multiply one row by some panels, four at a time so that no addition waits for the one before.

    Each of the four goes through its own quarter of the panels, so that it reads memory in one long run.
    """
    panel_size = in_width * LANES
    quarter = (end_panel - first_panel + 3) // 4
    for panel0 in range(first_panel, first_panel + quarter):
        # Beyond the last panel, the first is computed again in its place, and not stored.
        panel1 = panel0 + quarter if panel0 + quarter < end_panel else panel0
        panel2 = panel0 + 2 * quarter if panel0 + 2 * quarter < end_panel else panel0
        panel3 = panel0 + 3 * quarter if panel0 + 3 * quarter < end_panel else panel0
        at0, at1, at2, at3 = panel0 * panel_size, panel1 * panel_size, panel2 * panel_size, panel3 * panel_size
        sum0 = sum1 = sum2 = sum3 = broadcast(0)
        for pair in range(0, in_width, 2):  # Two inputs take one cache line of each panel.
            for at in (at0, at1, at2, at3):
                prefetch(weight, at + pair * LANES + _PREFETCH_AHEAD)
            for k in range(pair, pair + 2):
                value = load_broadcast(x, k)
                sum0 = fma(value, load_fp16(weight, at0 + k * LANES), sum0)
                sum1 = fma(value, load_fp16(weight, at1 + k * LANES), sum1)
                sum2 = fma(value, load_fp16(weight, at2 + k * LANES), sum2)
                sum3 = fma(value, load_fp16(weight, at3 + k * LANES), sum3)
        store(out, panel0 * LANES, add(load(out, panel0 * LANES) if accumulate else broadcast(0), sum0))
        if panel1 != panel0:
            store(out, panel1 * LANES, add(load(out, panel1 * LANES) if accumulate else broadcast(0), sum1))
        if panel2 != panel0:
            store(out, panel2 * LANES, add(load(out, panel2 * LANES) if accumulate else broadcast(0), sum2))
        if panel3 != panel0:
            store(out, panel3 * LANES, add(load(out, panel3 * LANES) if accumulate else broadcast(0), sum3))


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
