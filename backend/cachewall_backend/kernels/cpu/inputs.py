"""The operations that start a step: looking up the tokens' embeddings, and working out their rotations."""

import math

import numpy as np

from cachewall_backend.kernels.cpu.layout import LANES, OPERATION, SPAN, STEP
from cachewall_backend.kernels.cpu.native import bytes_at, floats_at, integers_at, records_at
from cachewall_backend.kernels.cpu.packing import GROUP, SCALES_BYTES
from cachewall_backend.kernels.cpu.parts import rows_in_span, rows_of_part
from cachewall_backend.kernels.cpu.simd import load_one_fp16

_BLOCK_BYTES = SCALES_BYTES + GROUP * LANES  # with 8 bits


def embed(operation_at: int, step_at: int, part: int, parts: int) -> None:
    """Write each token's row of a packed matrix of 16 or 8 bits to the target, times the scale."""
    operation = records_at(operation_at, 1, OPERATION)[0]
    step = records_at(step_at, 1, STEP)[0]
    tokens, weight, target = integers_at(step.tokens), bytes_at(operation.weight), floats_at(operation.target)
    width = operation.out_width
    for row in rows_of_part(step_at, part, parts):
        panel, lane = divmod(tokens[row], LANES)
        for i in range(width):
            if operation.bits == 16:
                value = load_one_fp16(weight, 2 * ((panel * width + i) * LANES + lane))
            else:
                block_at = (panel * width + i) // GROUP * _BLOCK_BYTES
                pair = i % GROUP // 2
                integer = weight[block_at + SCALES_BYTES + (pair * LANES + lane) * 2 + i % 2]
                value = np.float32(integer) * load_one_fp16(weight, block_at + 2 * lane)
            target[row * width + i] = value * np.float32(operation.scale)


def set_rotations(operation_at: int, step_at: int, part: int, parts: int) -> None:
    """Write each token's cosines and then its sines to the target.

    The weight has three rows: the frequencies, those of a long sequence, and the amplitudes.
    """
    operation = records_at(operation_at, 1, OPERATION)[0]
    step = records_at(step_at, 1, STEP)[0]
    table, target = floats_at(operation.weight), floats_at(operation.target)
    half = operation.head_dim // 2
    rows = rows_of_part(step_at, part, parts)
    for span in records_at(step.spans, step.span_count, SPAN):
        for row in rows_in_span(rows, span):
            position = np.float32(span.start + row - span.first_row)
            for pair in range(half):
                angle = np.float64(position * table[span.is_long * half + pair])
                amplitude = table[2 * half + pair]
                target[2 * row * half + pair] = math.cos(angle) * amplitude
                target[(2 * row + 1) * half + pair] = math.sin(angle) * amplitude
