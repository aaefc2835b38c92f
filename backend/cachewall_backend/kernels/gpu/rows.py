"""The operations on each token's row between the matrix products."""

import triton
import triton.language as tl


@triton.jit
def norm(
    hidden: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at, row = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64) * WIDTH
    values = tl.load(hidden + row + at, at < WIDTH, 0).to(tl.float32)
    scaled = (
        values * tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps) * tl.load(weight + at, at < WIDTH, 0).to(tl.float32)
    )
    tl.store(out + row + at, scaled.to(out.dtype.element_ty), at < WIDTH)


@triton.jit
def gate(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at, row = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64) * WIDTH
    gates = tl.load(gate_up + 2 * row + at, at < WIDTH, 0).to(tl.float32)
    ups = tl.load(gate_up + 2 * row + WIDTH + at, at < WIDTH, 0).to(tl.float32)
    tl.store(out + row + at, (gates * tl.sigmoid(gates) * ups).to(out.dtype.element_ty), at < WIDTH)
