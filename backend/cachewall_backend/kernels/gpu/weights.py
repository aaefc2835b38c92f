"""Reading a matrix of weights in place, whether it holds floats or quantized integers, and the embedding lookup."""

from typing import NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

# The format is that of `model.quantization`.
GROUP = tl.constexpr(32)
INT4_OFFSET = tl.constexpr(8)
FLOAT_BITS = tl.constexpr(16)

# Adding a small integer to the bits of this float adds it to the float. That is much faster than a GPU's conversion.
BIAS = tl.constexpr(1.5 * 2**23)
BIAS_BITS = tl.constexpr(0x4B400000)

_EMBEDDED_TOKENS = 16  # by one program
_EMBEDDED_VALUES = 128


class Quantized(Protocol):
    """A matrix of integers, or a stack of them, with a scale for each group of inputs."""

    @property
    def values(self) -> Tensor:
        """The integers: int8, or two of 4 bits in each uint8, the first in the low bits."""

    @property
    def scales(self) -> Tensor:
        """The scales, in fp16."""

    @property
    def bits(self) -> int:
        """The size of an integer."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrix that it stands for."""


Matrix = Tensor | Quantized


class Stored(NamedTuple):
    """A matrix as a kernel's arguments. Its sizes are not constants, so one compiled kernel serves many shapes."""

    values: Tensor
    scales: Tensor  # A matrix of floats has none, and repeats its values here.
    in_width: int
    groups: int  # in a row. Triton aligns its loads of the scales by this number.
    bits: int


def stored(matrix: Matrix) -> Stored:
    """Describe a matrix, or a stack of them, without a copy."""
    in_width = matrix.shape[-1]
    if isinstance(matrix, Tensor):
        return Stored(matrix, matrix, in_width, 0, FLOAT_BITS.value)
    return Stored(matrix.values, matrix.scales, in_width, in_width // GROUP.value, matrix.bits)


def embed(tokens: Tensor, embedding: Matrix, scale: float, dtype: torch.dtype) -> Tensor:
    """Return each token's embedding times `scale`."""
    vocab_size, width = embedding.shape
    out = tokens.new_empty(len(tokens), width, dtype=dtype)
    grid = triton.cdiv(len(tokens), _EMBEDDED_TOKENS), triton.cdiv(width, _EMBEDDED_VALUES)
    embed_tokens[grid](
        tokens, out, len(tokens), vocab_size, float(scale), *stored(embedding), _EMBEDDED_TOKENS, _EMBEDDED_VALUES
    )
    return out


@triton.jit
def load_weights(
    values: tl.tensor,
    scales: tl.tensor,
    in_width: int,
    groups: int,
    row: tl.tensor,
    is_row: tl.tensor,
    block: tl.tensor,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Return one block of `INPUTS` inputs from each of `ROWS` rows, as floats. What is outside the matrix is 0."""
    row = row[:, None]
    is_row = is_row[:, None]
    if BITS == FLOAT_BITS:
        column = block * INPUTS + tl.arange(0, INPUTS)[None, :]
        weights = tl.load(values + row * in_width + column, is_row & (column < in_width), 0.0)
    else:
        BLOCK_BYTES: tl.constexpr = INPUTS * BITS // 8
        row_bytes = groups * (GROUP * BITS // 8)
        byte = block * BLOCK_BYTES + tl.arange(0, BLOCK_BYTES)[None, :]
        integers = tl.load(values + row * row_bytes + byte, is_row & (byte < row_bytes), 0)
        if BITS == 4:
            integers = tl.interleave(integers & 15, integers >> 4)
        STORED_ZERO: tl.constexpr = BIAS + (INT4_OFFSET if BITS == 4 else 0)
        unscaled = (integers.to(tl.int32) + BIAS_BITS).to(tl.float32, bitcast=True) - STORED_ZERO
        group = block * (INPUTS // GROUP) + tl.arange(0, INPUTS // GROUP)[None, :]
        group_scales = tl.load(scales + row * groups + group, is_row & (group < groups), 0.0).to(tl.float32)
        by_group = tl.reshape(unscaled, [ROWS, INPUTS // GROUP, GROUP]) * group_scales[:, :, None]
        weights = tl.reshape(by_group, [ROWS, INPUTS]).to(DTYPE)
    return weights


@triton.jit(do_not_specialize=["row_count", "vocab_size"])
def embed_tokens(
    tokens: tl.tensor,
    out: tl.tensor,
    row_count: int,
    vocab_size: int,
    scale: float,
    values: tl.tensor,
    scales: tl.tensor,
    width: int,
    groups: int,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write one block of some tokens' embeddings. A token outside the vocabulary gets zeros."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    block = tl.program_id(1)
    token = tl.load(tokens + row, row < row_count, -1)
    is_token = (token >= 0) & (token < vocab_size)
    weights = load_weights(
        values, scales, width, groups, token, is_token, block, BITS, ROWS, BLOCK, out.dtype.element_ty
    )
    column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    scaled = (weights.to(tl.float32) * scale).to(out.dtype.element_ty)
    tl.store(out + row[:, None] * width + column, scaled, (row < row_count)[:, None] & (column < width))
