"""Weights as small integers, with one scale for each group of 32 inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

GROUP = 32
INT4_OFFSET = 8  # that is added to a 4-bit weight, so that it is stored as 0 to 15

# A group's largest weight is put on each of these integers in turn, and the scale with the least error is kept.
_TRIED_PEAKS = {
    4: [-8 + step / 4 for step in range(-5, 6)] + [7 + step / 4 for step in range(-2, 4)],
    8: range(-128, -120),
}
_VALUES_AT_ONCE = 2**18  # which stay in the processor's cache


@dataclass(frozen=True)
class QuantizedMatrix:
    """A matrix of outputs by inputs, or a stack of them. A weight is its integer times its group's scale."""

    values: Tensor  # int8; or uint8, with an even input in the low 4 bits and the next one in the high 4
    scales: Tensor  # fp16

    @property
    def bits(self) -> int:
        """The size of a weight: 8 or 4."""
        return 8 if self.values.dtype == torch.int8 else 4

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrix that it stands for."""
        return (*self.scales.shape[:-1], self.scales.shape[-1] * GROUP)

    def __getitem__(self, rows: Any) -> "QuantizedMatrix":
        """Index along the first dimension."""
        return QuantizedMatrix(self.values[rows], self.scales[rows])

    def integers(self) -> Tensor:
        """Return the weights before their scales, as int8."""
        if self.bits == 8:
            return self.values
        return torch.stack([self.values & 15, self.values >> 4], -1).flatten(-2).to(torch.int8) - INT4_OFFSET


Matrix = Tensor | QuantizedMatrix


def dense(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """Return a matrix as floats."""
    if isinstance(matrix, Tensor):
        return matrix.to(dtype)
    groups = matrix.integers().view(*matrix.scales.shape, GROUP)
    return (groups * matrix.scales.float()[..., None]).flatten(-2).to(dtype)


def tensors_of(matrix: Matrix) -> list[Tensor]:
    """Return the tensors that hold a matrix, without a copy."""
    return [matrix] if isinstance(matrix, Tensor) else [matrix.values, matrix.scales]


def concatenate(matrices: Sequence[Matrix]) -> Matrix:
    """Join matrices of one format along their first dimension."""
    joined = [torch.cat(parts) for parts in zip(*map(tensors_of, matrices), strict=True)]
    return joined[0] if len(joined) == 1 else QuantizedMatrix(*joined)


def bits_for(name: str, bits: int) -> int:
    """Return the bits that a matrix gets. The embeddings and the head keep 8, since they lose too much with 4."""
    return 8 if name in ("model.embed_tokens.weight", "lm_head.weight") else bits


def quantize(weight: Tensor, bits: int) -> QuantizedMatrix:
    """Round a matrix whose rows are whole groups."""
    groups = weight.reshape(-1, GROUP)
    parts = [_quantize_groups(part.float(), bits) for part in groups.split(_VALUES_AT_ONCE // GROUP)]
    integers, scales = (torch.cat(column).view(len(weight), -1) for column in zip(*parts, strict=True))
    if bits == 8:
        return QuantizedMatrix(integers, scales)
    nibbles = (integers + INT4_OFFSET).to(torch.uint8)
    return QuantizedMatrix(nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales)


def _quantize_groups(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Return each group's integers and its scale. A scale may be negative, so the largest weight has either end."""
    highest = 2 ** (bits - 1) - 1

    def rounded(scales: Tensor) -> Tensor:
        return (groups / scales).nan_to_num_(0).round_().clamp_(-highest - 1, highest)

    peaks = groups.gather(1, groups.abs().argmax(1, keepdim=True))
    best_scales = torch.zeros_like(peaks)
    least_errors = torch.full_like(peaks, torch.inf)
    for integer in _TRIED_PEAKS[bits]:
        integers = rounded(peaks / integer)
        fitted = (groups * integers).sum(1, keepdim=True) / integers.square().sum(1, keepdim=True).clamp_(min=1)
        scales = fitted.half().float()
        errors = (groups - integers * scales).square_().sum(1, keepdim=True)
        best_scales = torch.where(errors < least_errors, scales, best_scales)
        least_errors = torch.minimum(errors, least_errors)
    return rounded(best_scales).to(torch.int8), best_scales.half()
