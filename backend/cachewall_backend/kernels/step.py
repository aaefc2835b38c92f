"""The operations between a layer's matrix products, and their plain PyTorch form."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from cachewall_backend.kernels.attention import PagedAttention
from cachewall_backend.memory.store import Access


class StepOps(Protocol):
    """Made for one step. Every tensor has a row per token, and a result lasts until the next call."""

    def add_norm(self, residual: Tensor, update: Tensor, weight: Tensor) -> Tensor:
        """Add `update` to `residual` in place, and return the RMS norm of the sum."""

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        """Rotate the queries and keys, store the keys and values, then attend."""

    def gate(self, gate_up: Tensor) -> Tensor:
        """SwiGLU over the two halves of each row."""


class TorchOps:
    def __init__(self, access: Access, turns: Tensor, query_heads: int, eps: float) -> None:
        """`turns` holds RoPE's complex factor for each token and each pair of a head."""
        shape = access.store.shape
        self._attention = PagedAttention(access)
        self._eps = eps
        self._widths = [query_heads * shape.head_dim, shape.width]
        unturned = torch.ones_like(turns).repeat(1, shape.heads)  # for the values
        self._rotation = torch.cat([turns.repeat(1, query_heads + shape.heads), unturned], 1)

    def add_norm(self, residual: Tensor, update: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(residual.add_(update), weight.shape, weight, self._eps)

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        qkv = qkv.float().view(torch.complex64).mul_(self._rotation).view(torch.float32).to(qkv.dtype)
        return self._attention(layer, *qkv.split_with_sizes(self._widths, 1))

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, 1)
        return silu(gate).mul_(up)
