"""Kernels for the operations on each token's row between the matrix products."""

import math

import triton
import triton.language as tl

GELU_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))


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
def activate(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr) -> None:
    """Write SiLU(gate) * up, or GELU(gate) * up, for one block of a row that has the gates and then the ups."""
    row_start = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_row = columns < WIDTH
    gates = tl.load(gate_up + 2 * row_start + columns, in_row, 0).to(tl.float32)
    ups = tl.load(gate_up + 2 * row_start + WIDTH + columns, in_row, 0).to(tl.float32)
    steepened = gates
    if GELU:
        steepened = GELU_LINEAR * (gates + 0.044715 * gates * gates * gates)
    tl.store(out + row_start + columns, (gates * tl.sigmoid(steepened) * ups).to(out.dtype.element_ty), in_row)


@triton.jit
def route(
    scores: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    TOTAL: tl.constexpr,
    BLOCK: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    NORMALIZES: tl.constexpr,
) -> None:
    """Write one token's best experts to `chosen`, and their shares of the softmax to `shares`."""
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, BLOCK)
    values = tl.load(scores + row * TOTAL + expert, expert < TOTAL, float("-inf")).to(tl.float32)
    weights = tl.exp(values - tl.max(values, 0))
    rank_of_expert = tl.full([BLOCK], -1, tl.int32)
    for rank in range(PER_TOKEN):
        best = tl.argmax(tl.where((rank_of_expert < 0) & (expert < TOTAL), weights, -1.0), 0)
        rank_of_expert = tl.where(expert == best, rank, rank_of_expert)
    is_chosen = (rank_of_expert >= 0) & (expert < TOTAL)
    if NORMALIZES:
        weights = tl.where(is_chosen, weights, 0.0)
    tl.store(chosen + row * PER_TOKEN + rank_of_expert, expert, is_chosen)
    tl.store(shares + row * PER_TOKEN + rank_of_expert, weights / tl.sum(weights, 0), is_chosen)


@triton.jit
def add_experts(
    hidden: tl.tensor,
    outputs: tl.tensor,
    shares: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PER_TOKEN: tl.constexpr,
) -> None:
    """Add the outputs of one token's experts to its residual stream, by their shares and from the best on."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_row = columns < WIDTH
    total = tl.load(hidden + row * WIDTH + columns, in_row, 0).to(tl.float32)
    for rank in range(PER_TOKEN):
        pair = row * PER_TOKEN + rank
        total += tl.load(shares + pair) * tl.load(outputs + pair * WIDTH + columns, in_row, 0).to(tl.float32)
    tl.store(hidden + row * WIDTH + columns, total.to(hidden.dtype.element_ty), in_row)
