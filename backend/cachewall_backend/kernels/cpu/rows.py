"""Kernels for the operations on each token's row between the matrix products. The arrays of rows are flat."""

import math

import numpy as np

from cachewall_backend.kernels.cpu import layout
from cachewall_backend.kernels.cpu.simd import (
    LANES,
    Array,
    add,
    broadcast,
    divide,
    exp,
    fma,
    kernel,
    load,
    multiply,
    soft_cap,
    store,
    subtract,
    sum_lanes,
)
from cachewall_backend.memory.layout import PAGE_TOKENS

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@kernel
def rms_norm(x: Array, offset: int, weight: Array, eps: float, out: Array, rows: int) -> None:
    """Write the RMS norm of rows as wide as `weight` to `out`. They start at `offset` in both arrays."""
    width = len(weight)
    for row_at in range(offset, offset + rows * width, width):
        squares = broadcast(0)
        for i in range(row_at, row_at + width, LANES):
            squares = fma(load(x, i), load(x, i), squares)
        scale = broadcast(1 / np.sqrt(sum_lanes(squares) / width + eps))
        for i in range(0, width, LANES):
            normalized = multiply(load(x, row_at + i), scale)
            store(out, row_at + i, multiply(normalized, load(weight, i)))


@kernel
def activate(gate_up: Array, out: Array, rows: int, width: int, gelu: bool) -> None:
    """Write SiLU(gate) * up, or GELU(gate) * up, to `out`. A row of `gate_up` has `width` gates and as many ups.

    Both are the gate times a sigmoid: for SiLU of the gate itself, and for GELU of a cubic in it.
    """
    for row in range(rows):
        for i in range(0, width, LANES):
            gates = load(gate_up, 2 * row * width + i)
            ups = load(gate_up, (2 * row + 1) * width + i)
            steepened = gates
            if gelu:
                steepened = multiply(
                    gates, fma(multiply(gates, gates), broadcast(_GELU_CUBIC), broadcast(_GELU_LINEAR))
                )
            inverse_sigmoid = add(broadcast(1), exp(subtract(broadcast(0), steepened)))
            store(out, row * width + i, divide(multiply(gates, ups), inverse_sigmoid))


@kernel
def cap_in_place(values: Array, cap: float) -> None:
    """Bend values smoothly so that none is beyond `cap`."""
    for i in range(0, len(values), LANES):
        store(values, i, soft_cap(load(values, i), broadcast(cap)))


@kernel
def route(scores: Array, total: int, normalizes: bool, chosen: Array, shares: Array) -> None:
    """Fill each row of `chosen` with its best experts, and of `shares` with their shares of the softmax.

    `scores` has a row for each token, which may be padded. It is used up.
    """
    for row in range(len(chosen)):
        highest = scores[row, :total].max()
        all_weights = chosen_weights = 0.0
        for expert in range(total):
            scores[row, expert] = np.exp(scores[row, expert] - highest)
            all_weights += scores[row, expert]
        for rank in range(chosen.shape[1]):
            best = scores[row, :total].argmax()
            chosen[row, rank] = best
            shares[row, rank] = scores[row, best]
            chosen_weights += scores[row, best]
            scores[row, best] = -1
        for rank in range(chosen.shape[1]):
            shares[row, rank] /= chosen_weights if normalizes else all_weights


@kernel
def rotate_and_write(
    qkv: Array,
    pool: Array,
    spans: Array,
    tables: Array,
    shape: Array,
    bias: Array,
    qk_norm: Array,
    rope: Array,
    eps: float,
    query_scale: float,
) -> None:
    """Apply the bias, the head norms, RoPE and the queries' scale in place, and copy keys and values to their slots."""
    heads = shape[layout.SHAPE_QUERY_HEADS]
    kv_heads = shape[layout.SHAPE_KV_HEADS]
    dim = shape[layout.SHAPE_HEAD_DIM]
    half = dim // 2
    row_width = (heads + 2 * kv_heads) * dim
    slot_width = 2 * kv_heads * dim
    for index in range(len(spans)):
        start = spans[index, layout.SPAN_START]
        for position in range(start, spans[index, layout.SPAN_END]):
            row = spans[index, layout.SPAN_FIRST_ROW] + position - start
            row_at = row * row_width
            keys_at = row_at + heads * dim

            for i in range(0, row_width, LANES):
                store(qkv, row_at + i, add(load(qkv, row_at + i), load(bias, i)))
            if shape[layout.SHAPE_HAS_QK_NORM]:
                rms_norm(qkv, row_at, qk_norm[0], eps, qkv, heads)
                rms_norm(qkv, keys_at, qk_norm[1], eps, qkv, kv_heads)

            for head in range(heads + kv_heads):
                scale = broadcast(query_scale if head < heads else 1.0)
                for i in range(0, half, LANES):
                    low_at = row_at + head * dim + i
                    low = multiply(load(qkv, low_at), scale)
                    high = multiply(load(qkv, low_at + half), scale)
                    cos = load(rope, row * dim + i)
                    sin = load(rope, row * dim + half + i)
                    store(qkv, low_at, subtract(multiply(low, cos), multiply(high, sin)))
                    store(qkv, low_at + half, fma(low, sin, multiply(high, cos)))

            page = tables[spans[index, layout.SPAN_FIRST_PAGE] + position // PAGE_TOKENS]
            slot_at = (page * PAGE_TOKENS + position % PAGE_TOKENS) * slot_width
            for i in range(0, slot_width, LANES):
                store(pool, slot_at + i, load(qkv, keys_at + i))
