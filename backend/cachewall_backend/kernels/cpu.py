"""Fused CPU kernels for a step of a few tokens, compiled by Numba.

Such a step spends a third of its time dispatching tiny PyTorch operations. These do the same work in four
calls a layer, and attend to the pages where they lie. They use one core, so larger steps stay with PyTorch.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cachewall_backend.memory.layout import PAGE_TOKENS
from cachewall_backend.memory.store import Access

MAX_TOKENS = 4

Array = NDArray[Any]


def _kernel(signature: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Compile at import, so that no request waits for it. Sums may be reordered; NaN stays NaN."""

    def build(function: Callable[..., None]) -> Callable[..., None]:
        options: Any = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
        kernel: Callable[..., None]
        try:
            kernel = numba.njit(signature, cache=True, **options)(function)
        except RuntimeError:  # There is nowhere to keep the cache, as on a read-only filesystem.
            kernel = numba.njit(signature, **options)(function)
        return kernel

    return build


@_kernel("void(f4[:, ::1], f4[:, ::1], f4[::1], f4, f4[:, ::1])")
def _add_norm(residual: Array, update: Array, weight: Array, eps: float, out: Array) -> None:
    rows, width = residual.shape
    for row in range(rows):
        squares = np.float32(0)
        for i in range(width):
            residual[row, i] += update[row, i]
            squares += residual[row, i] * residual[row, i]
        scale = np.float32(1 / np.sqrt(squares / width + eps))
        for i in range(width):
            out[row, i] = residual[row, i] * scale * weight[i]


@_kernel("void(f4[:, ::1], f4[:, ::1])")
def _gate(gate_up: Array, out: Array) -> None:
    rows, width = out.shape
    for row in range(rows):
        for i in range(width):
            gate = gate_up[row, i]
            out[row, i] = gate / (np.float32(1) + np.exp(-gate)) * gate_up[row, width + i]


@_kernel("void(f4[:, ::1], i8[:, ::1], i8[::1], f4[:, ::1], c8[:, ::1], f4[:, :, ::1])")
def _attend(slots: Array, tables: Array, positions: Array, qkv: Array, turns: Array, out: Array) -> None:
    rows, heads, head_dim = out.shape
    kv_heads = slots.shape[1] // (2 * head_dim)
    for row in range(rows):
        for pair in range((heads + kv_heads) * head_dim // 2):
            turn, a, b = turns[row, pair % (head_dim // 2)], qkv[row, 2 * pair], qkv[row, 2 * pair + 1]
            qkv[row, 2 * pair] = a * turn.real - b * turn.imag
            qkv[row, 2 * pair + 1] = a * turn.imag + b * turn.real
        slot = tables[row, positions[row] // PAGE_TOKENS] * PAGE_TOKENS + positions[row] % PAGE_TOKENS
        for i in range(slots.shape[1]):
            slots[slot, i] = qkv[row, heads * head_dim + i]

    pool = slots.reshape(-1, 2, kv_heads, head_dim)
    queries = qkv.reshape(rows, -1, head_dim)
    scale = np.float32(1 / np.sqrt(head_dim))
    for row in range(rows):
        length = positions[row] + 1
        scores = np.empty((length, heads), np.float32)
        highest = np.full(heads, -np.inf, np.float32)
        for at in range(length):
            slot = tables[row, at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS
            for head in range(heads):
                kv_head, dot = head * kv_heads // heads, np.float32(0)
                for i in range(head_dim):
                    dot += queries[row, head, i] * pool[slot, 0, kv_head, i]
                scores[at, head] = dot * scale
                highest[head] = max(highest[head], dot * scale)
        totals = np.zeros(heads, np.float32)
        out[row] = 0
        for at in range(length):
            slot = tables[row, at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS
            for head in range(heads):
                kv_head, share = head * kv_heads // heads, np.exp(scores[at, head] - highest[head])
                totals[head] += share
                for i in range(head_dim):
                    out[row, head, i] += share * pool[slot, 1, kv_head, i]
        for head in range(heads):
            for i in range(head_dim):
                out[row, head, i] /= totals[head]


class FusedCpuOps:
    def __init__(self, access: Access, turns: Tensor, query_heads: int, eps: float) -> None:
        self._access = access
        self._turns = turns.numpy()
        self._eps = eps
        members = [i for i, span in enumerate(access.spans) for _ in range(span.start, span.end)]
        self._tables = access.page_index(members).view(len(members), -1).numpy()
        self._positions = np.array([at for span in access.spans for at in range(span.start, span.end)], np.int64)
        self._buffers: dict[int, tuple[Tensor, Array]] = {}
        self._attended = torch.empty(len(members), query_heads * access.store.shape.head_dim)
        self._attended_heads = self._attended.view(len(members), query_heads, -1).numpy()

    def add_norm(self, residual: Tensor, update: Tensor, weight: Tensor) -> Tensor:
        scale = weight.numpy()
        result, out = self._buffer(len(scale))
        _add_norm(residual.numpy(), update.numpy(), scale, self._eps, out)
        return result

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        arguments = (self._tables, self._positions, qkv.numpy(), self._turns, self._attended_heads)
        self._access.write_with(layer, lambda slots: _attend(slots.numpy(), *arguments))
        return self._attended

    def gate(self, gate_up: Tensor) -> Tensor:
        halves = gate_up.numpy()
        result, out = self._buffer(halves.shape[1] // 2)
        _gate(halves, out)
        return result

    def _buffer(self, width: int) -> tuple[Tensor, Array]:
        if width not in self._buffers:
            tensor = torch.empty(len(self._positions), width)
            self._buffers[width] = tensor, tensor.numpy()
        return self._buffers[width]
