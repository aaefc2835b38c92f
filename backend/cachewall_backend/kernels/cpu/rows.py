"""The operations on each token's row between the matrix products. A part takes its share of the rows."""

import math
from typing import Any

import numpy as np

from cachewall_backend.kernels.cpu.layout import GROUP_WORDS, LANES, OPERATION, SPAN, STEP
from cachewall_backend.kernels.cpu.native import Pointer, Record, floats_at, inlined, integers_at, kernel, records_at
from cachewall_backend.kernels.cpu.packing import GROUP
from cachewall_backend.kernels.cpu.parts import rows_in_span, rows_of_part
from cachewall_backend.kernels.cpu.simd import (
    absolute,
    add,
    broadcast,
    divide,
    exp,
    fma,
    highest_lane,
    load,
    maximum,
    multiply,
    soft_cap,
    store,
    store_rounded,
    subtract,
    sum_lanes,
)
from cachewall_backend.memory.layout import PAGE_TOKENS

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_LARGEST_ROUNDED = np.float32(2**15 - 1)
_SMALLEST_PEAK = np.float32(1e-20)


def rms_norm(operation_at: int, step_at: int, part: int, parts: int) -> None:
    """Write the RMS norm of the source's rows to the target, or add it."""
    operation = records_at(operation_at, 1, OPERATION)[0]
    source, target, weight = floats_at(operation.source), floats_at(operation.target), floats_at(operation.weight)
    width = operation.out_width
    for row in rows_of_part(step_at, part, parts):
        scale = _inverse_rms(source, row * width, width, operation.eps)
        for i in range(0, width, LANES):
            values = multiply(multiply(load(source, row * width + i), scale), load(weight, i))
            if operation.accumulate:
                values = add(load(target, row * width + i), values)
            store(target, row * width + i, values)
        _round_row(operation, row)


def activate(operation_at: int, step_at: int, part: int, parts: int) -> None:
    """Write SiLU(gate) * up, or GELU(gate) * up, to the target. A row of the source has the gates and then the ups.

    Both are the gate times a sigmoid: for SiLU of the gate itself, and for GELU of a cubic in it.
    """
    operation = records_at(operation_at, 1, OPERATION)[0]
    gate_up, target = floats_at(operation.source), floats_at(operation.target)
    width = operation.out_width
    for row in rows_of_part(step_at, part, parts):
        for i in range(0, width, LANES):
            gates = load(gate_up, 2 * row * width + i)
            ups = load(gate_up, (2 * row + 1) * width + i)
            steepened = gates
            if operation.gelu:
                slope = fma(multiply(gates, gates), broadcast(_GELU_CUBIC), broadcast(_GELU_LINEAR))
                steepened = multiply(gates, slope)
            inverse_sigmoid = add(broadcast(1), exp(subtract(broadcast(0), steepened)))
            store(target, row * width + i, divide(multiply(gates, ups), inverse_sigmoid))
        _round_row(operation, row)


def round_rows(operation_at: int, step_at: int, part: int, parts: int) -> None:
    """Only round the target's rows, for a quantized weight."""
    operation = records_at(operation_at, 1, OPERATION)[0]
    for row in rows_of_part(step_at, part, parts):
        _round_row(operation, row)


def cap_rows(operation_at: int, step_at: int, part: int, parts: int) -> None:
    """Bend the target's values smoothly so that none is beyond the cap."""
    operation = records_at(operation_at, 1, OPERATION)[0]
    target = floats_at(operation.target)
    for row in rows_of_part(step_at, part, parts):
        for i in range(row * operation.out_width, (row + 1) * operation.out_width, LANES):
            store(target, i, soft_cap(load(target, i), broadcast(operation.cap)))


def write_kv(operation_at: int, step_at: int, part: int, parts: int) -> None:
    """Apply the bias, the head norms, RoPE and the queries' scale in place, and copy keys and values to their slots."""
    operation = records_at(operation_at, 1, OPERATION)[0]
    step = records_at(step_at, 1, STEP)[0]
    qkv, pool, tables = floats_at(operation.source), floats_at(operation.pool), integers_at(step.tables)
    slot_width = 2 * operation.kv_heads * operation.head_dim
    rows = rows_of_part(step_at, part, parts)
    for span in records_at(step.spans, step.span_count, SPAN):
        for row in rows_in_span(rows, span):
            _rotate_row(operation, row)
            position = span.start + row - span.first_row
            page = tables[span.first_page + position // PAGE_TOKENS]
            slot_at = (page * PAGE_TOKENS + position % PAGE_TOKENS) * slot_width
            keys_at = (row + 1) * operation.in_width - slot_width
            for i in range(0, slot_width, LANES):
                store(pool, slot_at + i, load(qkv, keys_at + i))


@kernel
def route(scores: Any, total: int, normalizes: bool, chosen: Any, shares: Any) -> None:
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


@inlined
def _inverse_rms(values: Pointer, start: int, width: int, eps: float) -> Any:
    """Return 1 over the root mean square of some values, in every lane."""
    squares = broadcast(0)
    for i in range(start, start + width, LANES):
        squares = fma(load(values, i), load(values, i), squares)
    return broadcast(1 / np.sqrt(sum_lanes(squares) / width + eps))


@inlined
def _round_row(operation: Record, row: int) -> None:
    """Write a row of the target as 16-bit integers, with a scale for each group, if the next weight is quantized."""
    if not operation.rounded:
        return
    values, words = floats_at(operation.target), floats_at(operation.rounded)
    groups = operation.out_width // GROUP
    for group in range(row * groups, (row + 1) * groups):
        low, high = load(values, group * GROUP), load(values, group * GROUP + LANES)
        peak = max(highest_lane(maximum(absolute(low), absolute(high))), _SMALLEST_PEAK)
        factor = broadcast(_LARGEST_ROUNDED / peak)
        store_rounded(words, group * GROUP_WORDS, multiply(low, factor))
        store_rounded(words, group * GROUP_WORDS + LANES // 2, multiply(high, factor))
        words[group * GROUP_WORDS + LANES] = peak / _LARGEST_ROUNDED


@inlined
def _rotate_row(operation: Record, row: int) -> None:
    """Add the bias to a row, and apply the head norms, the queries' scale and RoPE to its queries and keys."""
    qkv, bias, norms = floats_at(operation.source), floats_at(operation.bias), floats_at(operation.weight)
    rotations = floats_at(operation.rotations)
    dim = operation.head_dim
    half = dim // 2
    row_at = row * operation.in_width
    for i in range(0, operation.in_width, LANES):
        store(qkv, row_at + i, add(load(qkv, row_at + i), load(bias, i)))

    for head in range(operation.heads + operation.kv_heads):
        head_at = row_at + head * dim
        is_query = head < operation.heads
        if operation.weight:
            inverse_rms = _inverse_rms(qkv, head_at, dim, operation.eps)
            for i in range(0, dim, LANES):
                weights = load(norms, i if is_query else dim + i)
                store(qkv, head_at + i, multiply(multiply(load(qkv, head_at + i), inverse_rms), weights))
        scale = broadcast(operation.scale if is_query else 1.0)
        for i in range(0, half, LANES):
            low = multiply(load(qkv, head_at + i), scale)
            high = multiply(load(qkv, head_at + half + i), scale)
            cos = load(rotations, row * dim + i)
            sin = load(rotations, row * dim + half + i)
            store(qkv, head_at + i, subtract(multiply(low, cos), multiply(high, sin)))
            store(qkv, head_at + half + i, fma(low, sin, multiply(high, cos)))
