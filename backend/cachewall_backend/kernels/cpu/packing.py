"""Weights in the order in which the matrix product reads them, in memory that the system can give huge pages.

A matrix is a run of panels of 16 outputs, the last padded with zeros. In fp16, a panel has its 16 weights for each
input in turn. Quantized, it has a block for each group of 32 inputs: 16 scales, and then the integers. Those come by
pair of inputs, and within that by output. With 4 bits, each 16-bit word holds the weights of four pairs.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cachewall_backend.kernels.cpu.layout import CACHE_LINE_BYTES, LANES

GROUP = 32
SCALES_BYTES = 2 * LANES  # at the start of a block
_ARENA_BYTES = 64 * 2**20


class Arena:
    """Hands out zeroed memory that starts on a cache line. NumPy asks for huge pages for blocks as large as its own."""

    def __init__(self) -> None:
        self._free = np.zeros(0, np.uint8)

    def allocate(self, size_bytes: int) -> Any:
        """Return an array of bytes. What is never written takes no memory."""
        if size_bytes > len(self._free):
            block = np.zeros(max(size_bytes, _ARENA_BYTES) + CACHE_LINE_BYTES, np.uint8)
            self._free = block[_padding_bytes(block.ctypes.data) :]
        array = self._free[:size_bytes]
        self._free = self._free[size_bytes + _padding_bytes(size_bytes) :]
        return array

    def copy(self, tensor: Tensor) -> Any:
        """Return a copy of a tensor's bytes."""
        array = self.allocate(tensor.nbytes)
        torch.from_numpy(array).view(tensor.dtype).view(tensor.shape).copy_(tensor)
        return array


class PackedMatrix(NamedTuple):
    """A matrix as `matmul` takes it."""

    data: Any
    bits: int
    in_width: int
    out_width: int  # with the padding


def pack_floats(weight: Tensor, arena: Arena) -> PackedMatrix:
    """Pack a matrix in fp16."""
    panels = _panels(weight.half())
    return PackedMatrix(arena.copy(panels.transpose(1, 2)), 16, weight.shape[1], len(panels) * LANES)


def pack_integers(integers: Tensor, scales: Tensor, bits: int, arena: Arena) -> PackedMatrix:
    """Pack a quantized matrix, whose integers are given as int8."""
    pairs = _panels(integers).unflatten(2, (-1, GROUP // 2, 2)).permute(0, 2, 3, 1, 4)  # by panel, group, pair, output
    if bits == 4:
        nibbles = (pairs.short() & 15).unflatten(2, (-1, 4)).unbind(3)
        pairs = nibbles[0] | nibbles[1] << 4 | nibbles[2] << 8 | nibbles[3] << 12
    parts = [_panels(scales).transpose(1, 2), pairs.flatten(2)]
    blocks = torch.cat([part.contiguous().view(torch.uint8) for part in parts], 2)
    return PackedMatrix(arena.copy(blocks), bits, integers.shape[1], len(blocks) * LANES)


def _padding_bytes(offset: int) -> int:
    """Return the bytes from `offset` to the start of the next cache line, or 0 if one starts there."""
    return -offset % CACHE_LINE_BYTES


def _panels(matrix: Tensor) -> Tensor:
    """Return a matrix by panel, output and input, with the last panel padded."""
    if len(matrix) % LANES:
        matrix = torch.cat([matrix, matrix.new_zeros(-len(matrix) % LANES, matrix.shape[1])])
    return matrix.reshape(-1, LANES, matrix.shape[1])
