"""Kernels for the operations on each token's row between the matrix products."""

import triton
import triton.language as tl


@triton.jit
def rms_norm(
    hidden: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Write the RMS norm of one row to `out`. `BLOCK` is the width, rounded up to a power of 2."""
    row_start = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.arange(0, BLOCK)
    in_row = columns < WIDTH
    values = tl.load(hidden + row_start + columns, in_row, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps)
    weights = tl.load(weight + columns, in_row, 0).to(tl.float32)
    tl.store(out + row_start + columns, (values * scale * weights).to(out.dtype.element_ty), in_row)


@triton.jit
def silu_and_multiply(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Write SiLU(gate) * up for one block of one row. A row of `gate_up` has the gates and then the ups."""
    row_start = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_row = columns < WIDTH
    gates = tl.load(gate_up + 2 * row_start + columns, in_row, 0).to(tl.float32)
    ups = tl.load(gate_up + 2 * row_start + WIDTH + columns, in_row, 0).to(tl.float32)
    tl.store(out + row_start + columns, (gates * tl.sigmoid(gates) * ups).to(out.dtype.element_ty), in_row)
