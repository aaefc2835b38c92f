"""The forward pass in plain PyTorch: the reference for the kernels, and what runs where they cannot."""

from itertools import accumulate, chain

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

from cachewall_backend.kernels.attention import PagedAttention
from cachewall_backend.memory.store import KVStore, StepAccess
from cachewall_backend.model.weights import Layer, Weights
from cachewall_backend.runners.base import Limits, Step, StepResult


class PlainModel:
    """A model whose weights are ordinary tensors on the device."""

    kernels = "pytorch"

    def __init__(self, weights: Weights, dtype: torch.dtype, device: torch.device) -> None:
        def to_device(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype, copy=True)

        self.config = weights.config
        self.dtype = dtype
        self.device = device
        self.embedding = to_device(weights.embedding())
        self.head = self.embedding if self.config.tied_embeddings else to_device(weights.head())
        self.norm = to_device(weights.norm())
        self.layers = [Layer(*map(to_device, weights.layer(index))) for index in range(self.config.kv.layers)]
        self.rope_frequencies = torch.tensor(self.config.rope_frequencies, device=device)

    def runner(self, limits: Limits) -> "PlainRunner":
        """Allocate a KV store of this size."""
        return PlainRunner(self, KVStore(self.config.kv, limits.pages, self.dtype, self.device))

    def weights(self) -> list[Tensor]:
        """Return every weight, without a copy, so that it can be wiped."""
        return list(chain([self.embedding, self.head, self.norm], *self.layers))


class PlainRunner:
    """Runs steps with PyTorch's own operations."""

    def __init__(self, model: PlainModel, store: KVStore) -> None:
        self.store = store
        self._model = model

    def run(self, step: Step) -> StepResult:
        """Compute a step, or raise `OwnershipError` before touching a page."""
        model = self._model
        attention = PagedAttention(StepAccess(self.store, step.spans))
        step_positions: list[int] = []
        for span in step.spans:
            step_positions += range(span.start, span.end)
        tokens, positions = torch.tensor([step.tokens, step_positions], device=model.device)
        angles = positions[:, None, None].float() * model.rope_frequencies
        cos = angles.cos()
        sin = angles.sin()

        hidden = model.embedding[tokens]
        for index, layer in enumerate(model.layers):
            qkv = linear(self._rms_norm(hidden, layer.attention_norm), layer.qkv, layer.qkv_bias)
            queries, kv = self._split_and_rotate(qkv, layer, cos, sin)
            hidden = hidden + linear(attention(index, queries, kv), layer.out)
            gate, up = linear(self._rms_norm(hidden, layer.mlp_norm), layer.gate_up).chunk(2, 1)
            hidden = hidden + linear(silu(gate) * up, layer.down)
        last_rows = [end - 1 for end in accumulate(span.length for span in step.spans)]
        return StepResult(linear(self._rms_norm(hidden[last_rows], model.norm), model.head))

    def scratch(self) -> list[Tensor]:
        """Return no buffers, since it keeps none between steps."""
        return []

    def _rms_norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(hidden, weight.shape, weight, self._model.config.norm_eps)

    def _split_and_rotate(self, qkv: Tensor, layer: Layer, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the head norms and RoPE. Returns the queries, and the keys beside the values."""
        config = self._model.config
        heads = qkv.view(len(qkv), -1, config.kv.head_dim)
        queries, keys, values = heads.split([config.query_heads, config.kv.heads, config.kv.heads], 1)
        if config.qk_norm:
            queries = self._rms_norm(queries, layer.qk_norm[0])
            keys = self._rms_norm(keys, layer.qk_norm[1])
        queries = _apply_rope(queries, cos, sin)
        keys = _apply_rope(keys, cos, sin)
        return queries.flatten(1), torch.cat([keys, values], 1).flatten(1)


def _apply_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = heads.float().chunk(2, 2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], 2).to(heads.dtype)
