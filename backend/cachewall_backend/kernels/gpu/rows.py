"""Kernels for the operations on each token's row between the matrix products."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

GELU_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))

_BLOCK = 1024
_NORM_VALUES = 2048  # for one program, unless one row has more


def normalized(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return the RMS norm of each row."""
    out = torch.empty_like(hidden)
    width = len(weight)
    block = next_power_of_2(width)
    block_rows = cdiv(_NORM_VALUES, block)
    rms_norm[(cdiv(len(hidden), block_rows),)](
        hidden, weight, out, len(hidden), eps, width, block_rows, block, num_warps=8
    )
    return out


def activated(gate_up: Tensor, gelu: bool) -> Tensor:
    """Return SiLU(gate) * up, or GELU(gate) * up, for rows that have the gates and then the ups."""
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(len(gate_up), width)
    activate[(cdiv(out.numel(), _BLOCK),)](gate_up, out, len(out), width, _BLOCK, gelu)
    return out


def choose_experts(scores: Tensor, per_token: int, normalizes: bool) -> tuple[Tensor, Tensor]:
    """Return each token's experts, from the best on, and their shares."""
    chosen = scores.new_zeros(len(scores), per_token, dtype=torch.int64)
    shares = scores.new_zeros(len(scores), per_token, dtype=torch.float32)
    total = scores.shape[1]
    route[(len(scores),)](scores, chosen, shares, total, next_power_of_2(total), per_token, normalizes)
    return chosen, shares


def add_by_shares(hidden: Tensor, outputs: Tensor, shares: Tensor) -> None:
    """Add the outputs of each token's experts to its row of `hidden`."""
    row_count, width = hidden.shape
    add_experts[row_count, cdiv(width, _BLOCK)](hidden, outputs, shares, width, _BLOCK, shares.shape[1])


@triton.jit(do_not_specialize=["row_count"])
def rms_norm(
    hidden: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    row_count: int,
    eps: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the RMS norms of some rows to `out`. `BLOCK` is the width, rounded up to a power of 2."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    is_value = (row < row_count) & (column < WIDTH)
    values = tl.load(hidden + row * WIDTH + column, is_value, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    weights = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, (values * scale * weights).to(out.dtype.element_ty), is_value)


@triton.jit(do_not_specialize=["row_count"])
def activate(
    gate_up: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    """Compute one block of the values of `activated`."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_value = place < row_count.to(tl.int64) * WIDTH
    gate_places = gate_up + place + place // WIDTH * WIDTH
    gates = tl.load(gate_places, is_value, 0.0).to(tl.float32)
    ups = tl.load(gate_places + WIDTH, is_value, 0.0).to(tl.float32)
    steepened = gates
    if GELU:
        steepened = GELU_LINEAR * (gates + 0.044715 * gates * gates * gates)
    tl.store(out + place, (gates * tl.sigmoid(steepened) * ups).to(out.dtype.element_ty), is_value)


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
    total = tl.load(hidden + row * WIDTH + columns, in_row, 0.0).to(tl.float32)
    for rank in range(PER_TOKEN):
        pair = row * PER_TOKEN + rank
        total += tl.load(shares + pair) * tl.load(outputs + pair * WIDTH + columns, in_row, 0.0).to(tl.float32)
    tl.store(hidden + row * WIDTH + columns, total.to(hidden.dtype.element_ty), in_row)
