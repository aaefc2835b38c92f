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

_BLOCK_ROWS = 96  # of the input, which stay in the cache while the panels go by


@kernel
def _share(
    x: Array, weight: Array, out: Array, rows: int, inner: int, outer: int, adding: bool, first: int, last: int
) -> None:
    panel_size = inner * LANES
    for top in range(0, rows, _BLOCK_ROWS):
        bottom = min(rows, top + _BLOCK_ROWS)
        for panel in range(first, last):
            base = panel * panel_size
            for row in range(top, bottom, 6):
                a0 = a1 = a2 = a3 = a4 = a5 = splat(0)
                r0, left = row * inner, bottom - row
                if left == 1:  # Four sums along the inputs, so that no addition waits for the one before.
                    for k in range(0, inner, 4):
                        at = base + k * LANES
                        prefetch(weight, at + 1024)
                        prefetch(weight, at + 1056)
                        a0 = fma(load_one(x, r0 + k), load_halves(weight, at), a0)
                        a1 = fma(load_one(x, r0 + k + 1), load_halves(weight, at + LANES), a1)
                        a2 = fma(load_one(x, r0 + k + 2), load_halves(weight, at + 2 * LANES), a2)
                        a3 = fma(load_one(x, r0 + k + 3), load_halves(weight, at + 3 * LANES), a3)
                    a0 = add(add(a0, a1), add(a2, a3))
                else:  # Six rows fill AVX2's registers. Where fewer are left, the last is repeated.
                    r1, r2, r3 = r0 + inner, r0 + min(2, left - 1) * inner, r0 + min(3, left - 1) * inner
                    r4, r5 = r0 + min(4, left - 1) * inner, r0 + min(5, left - 1) * inner
                    for k in range(inner):
                        prefetch(weight, base + panel_size + k * LANES)
                        column = load_halves(weight, base + k * LANES)
                        a0 = fma(load_one(x, r0 + k), column, a0)
                        a1 = fma(load_one(x, r1 + k), column, a1)
                        a2 = fma(load_one(x, r2 + k), column, a2)
                        a3 = fma(load_one(x, r3 + k), column, a3)
                        a4 = fma(load_one(x, r4 + k), column, a4)
                        a5 = fma(load_one(x, r5 + k), column, a5)
                for i in range(min(6, left)):
                    at = (row + i) * outer + panel * LANES
                    store(out, at, add(a0, load(out, at)) if adding else a0)
                    a0, a1, a2, a3, a4 = a1, a2, a3, a4, a5


@kernel
def _share_in_pairs(
    x: Array, weight: Array, out: Array, rows: int, inner: int, outer: int, adding: bool, first: int, last: int
) -> None:
    """Two panels at a time, since six sums are too few to keep AVX-512 busy."""
    panel_size = inner * LANES
    for top in range(0, rows, _BLOCK_ROWS):
        bottom = min(rows, top + _BLOCK_ROWS)
        for panel in range(first, last, 2):
            base = panel * panel_size
            for row in range(top, bottom, 6):
                a0 = a1 = a2 = a3 = a4 = a5 = b0 = b1 = b2 = b3 = b4 = b5 = splat(0)
                r0, left = row * inner, bottom - row
                r1, r2, r3 = r0 + min(1, left - 1) * inner, r0 + min(2, left - 1) * inner, r0 + min(3, left - 1) * inner
                r4, r5 = r0 + min(4, left - 1) * inner, r0 + min(5, left - 1) * inner
                ahead = base + (2 + (row - top) // 6 % 2) * panel_size
                for k in range(inner):
                    prefetch(weight, ahead + k * LANES)
                    one, two = load_halves(weight, base + k * LANES), load_halves(weight, base + panel_size + k * LANES)
                    x0, x1, x2 = load_one(x, r0 + k), load_one(x, r1 + k), load_one(x, r2 + k)
                    x3, x4, x5 = load_one(x, r3 + k), load_one(x, r4 + k), load_one(x, r5 + k)
                    a0, a1, a2 = fma(x0, one, a0), fma(x1, one, a1), fma(x2, one, a2)
                    a3, a4, a5 = fma(x3, one, a3), fma(x4, one, a4), fma(x5, one, a5)
                    b0, b1, b2 = fma(x0, two, b0), fma(x1, two, b1), fma(x2, two, b2)
                    b3, b4, b5 = fma(x3, two, b3), fma(x4, two, b4), fma(x5, two, b5)
                for i in range(min(6, left)):
                    at = (row + i) * outer + panel * LANES
                    store(out, at, add(a0, load(out, at)) if adding else a0)
                    store(out, at + LANES, add(b0, load(out, at + LANES)) if adding else b0)
                    a0, a1, a2, a3, a4 = a1, a2, a3, a4, a5
                    b0, b1, b2, b3, b4 = b1, b2, b3, b4, b5


@kernel(parallel=True)
def product(
    x: Array, weight: Array, out: Array, rows: int, inner: int, adding: bool, parts: int, in_pairs: bool
) -> None:
    """`out` becomes, or gains, `x` times the weight. All three are flat."""
    panels = len(weight) // (inner * LANES)
    for part in prange(parts):
        first, last = panels * np.int64(part) // parts, panels * (np.int64(part) + 1) // parts
        middle = last - (last - first) % 2 if in_pairs and rows > 1 else first
        _share_in_pairs(x, weight, out, rows, inner, panels * LANES, adding, first, middle)
        _share(x, weight, out, rows, inner, panels * LANES, adding, middle, last)
