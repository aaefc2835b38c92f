"""The operations on each token's row between the matrix products. All arrays are flat."""

import numpy as np

from cachewall_backend.kernels.cpu.simd import (
    LANES,
    Array,
    add,
    divide,
    exp,
    fma,
    kernel,
    load,
    multiply,
    splat,
    store,
    subtract,
    total,
)
from cachewall_backend.memory.layout import PAGE_TOKENS


@kernel
def norm(x: Array, at: int, weight: Array, eps: float, out: Array, rows: int) -> None:
    """RMS norm of rows as wide as `weight`, from index `at` of both arrays."""
    width = len(weight)
    for start in range(at, at + rows * width, width):
        squares = splat(0)
        for i in range(start, start + width, LANES):
            squares = fma(load(x, i), load(x, i), squares)
        scale = splat(1 / np.sqrt(total(squares) / width + eps))
        for i in range(0, width, LANES):
            store(out, start + i, multiply(multiply(load(x, start + i), scale), load(weight, i)))


@kernel
def gate(gate_up: Array, out: Array, rows: int, width: int) -> None:
    for row in range(rows):
        for i in range(0, width, LANES):
            gates, ups = load(gate_up, 2 * row * width + i), load(gate_up, (2 * row + 1) * width + i)
            store(out, row * width + i, divide(multiply(gates, ups), add(splat(1), exp(subtract(splat(0), gates)))))


@kernel
def rotate_and_write(
    qkv: Array,
    pool: Array,
    spans: Array,
    tables: Array,
    shape: Array,
    bias: Array,
    qk_norm: Array,
    turns: Array,
    eps: float,
) -> None:
    """Bias, norms, RoPE and the queries' scale, in place; then the keys and values into their slots."""
    heads, kv_heads, dim = shape[0], shape[1], shape[2]
    width, half = (heads + 2 * kv_heads) * dim, dim // 2
    for index in range(len(spans)):
        for position in range(spans[index, 0], spans[index, 1]):
            row = spans[index, 2] + position - spans[index, 0]
            start = row * width
            for i in range(0, width, LANES):
                store(qkv, start + i, add(load(qkv, start + i), load(bias, i)))
            if shape[3]:
                norm(qkv, start, qk_norm[0], eps, qkv, heads)
                norm(qkv, start + heads * dim, qk_norm[1], eps, qkv, kv_heads)
            for head in range(heads + kv_heads):
                scale = splat(1 / np.sqrt(dim) if head < heads else 1.0)
                for i in range(0, half, LANES):
                    at = start + head * dim + i
                    low, high = multiply(load(qkv, at), scale), multiply(load(qkv, at + half), scale)
                    cos, sin = load(turns, row * dim + i), load(turns, row * dim + half + i)
                    store(qkv, at, subtract(multiply(low, cos), multiply(high, sin)))
                    store(qkv, at + half, fma(low, sin, multiply(high, cos)))
            slot = tables[spans[index, 3] + position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
            for i in range(0, 2 * kv_heads * dim, LANES):
                store(pool, slot * 2 * kv_heads * dim + i, load(qkv, start + heads * dim + i))
