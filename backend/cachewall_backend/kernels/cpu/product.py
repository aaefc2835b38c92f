"""Matrix products. A weight is packed in panels of 16 outputs, each panel contiguous along the inputs."""

import numpy as np
from numba import prange

from cachewall_backend.kernels.cpu.simd import (
    LANES,
    Array,
    add,
    fma,
    kernel,
    load,
    load_halves,
    load_one,
    prefetch,
    splat,
    store,
)
from cachewall_backend.kernels.cpu.tiles import tile_of

_BLOCK_ROWS = 96  # of the input, which stay in the cache while the panels go by
_six_by_one, _eight_by_three = tile_of(6, 1), tile_of(8, 3)  # which fill the registers of AVX2, and of AVX-512


@kernel
def _one_row(x: Array, weight: Array, out: Array, inner: int, adding: bool, first: int, last: int) -> None:
    """Four sums along the inputs, so that no addition waits for the one before."""
    for panel in range(first, last):
        a0 = a1 = a2 = a3 = splat(0)
        for k in range(0, inner, 4):
            at = (panel * inner + k) * LANES
            prefetch(weight, at + 1024)
            prefetch(weight, at + 1056)
            a0 = fma(load_one(x, k), load_halves(weight, at), a0)
            a1 = fma(load_one(x, k + 1), load_halves(weight, at + LANES), a1)
            a2 = fma(load_one(x, k + 2), load_halves(weight, at + 2 * LANES), a2)
            a3 = fma(load_one(x, k + 3), load_halves(weight, at + 3 * LANES), a3)
        a0 = add(add(a0, a1), add(a2, a3))
        store(out, panel * LANES, add(a0, load(out, panel * LANES)) if adding else a0)


@kernel
def _many_rows(
    x: Array, weight: Array, out: Array, rows: int, inner: int, adding: bool, first: int, last: int, wide: bool
) -> None:
    size, outer = inner * LANES, len(weight) // inner
    for top in range(0, rows, _BLOCK_ROWS):
        bottom, panel = min(rows, top + _BLOCK_ROWS), first
        while panel < last:
            height, width = (8, 3) if wide and panel + 3 <= last else (6, 1)
            for row in range(top, bottom, height):
                ahead = (panel + width + row // height % width) * size
                places = row * inner, panel * size, row * outer + panel * LANES, ahead
                if width == 3:
                    _eight_by_three(x, weight, out, places, (bottom - row, inner, outer), adding)
                else:
                    _six_by_one(x, weight, out, places, (bottom - row, inner, outer), adding)
            panel += width


@kernel(parallel=True)
def product(x: Array, weight: Array, out: Array, rows: int, inner: int, adding: bool, parts: int, wide: bool) -> None:
    """`out` becomes, or gains, `x` times the weight. All three are flat. `wide` suits AVX-512."""
    panels = len(weight) // (inner * LANES)
    for part in prange(parts):
        first, last = panels * np.int64(part) // parts, panels * (np.int64(part) + 1) // parts
        if rows == 1:
            _one_row(x, weight, out, inner, adding, first, last)
        else:
            _many_rows(x, weight, out, rows, inner, adding, first, last, wide)
