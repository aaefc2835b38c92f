"""The forward pass in plain PyTorch: the reference for the kernels, and what runs where they cannot."""

from itertools import accumulate, chain
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, rms_norm, silu

from cachewall_backend.kernels.attention import PagedAttention, capped
from cachewall_backend.memory.store import KVStore, StepAccess
from cachewall_backend.model.quantization import Matrix, QuantizedMatrix, dense, tensors_of
from cachewall_backend.model.weights import NORMS, Layer, Weights
from cachewall_backend.runners.base import Limits, Step, StepResult

Weight = TypeVar("Weight", Tensor, Matrix)


class PlainModel:
    """A model whose weights are ordinary tensors on the device. Quantized ones stay so, and are widened at each use."""

    kernels = "pytorch"

    def __init__(self, weights: Weights, dtype: torch.dtype, device: torch.device) -> None:
        def to_device(weight: Weight, *, is_norm: bool = False) -> Weight:
            if isinstance(weight, QuantizedMatrix):
                return QuantizedMatrix(weight.values.to(device, copy=True), weight.scales.to(device, copy=True))
            return weight.to(device, torch.float32 if is_norm else dtype, copy=True)

        self.config = weights.config
        self.dtype = dtype
        self.device = device
        self.embedding = to_device(weights.embedding())
        self.head = self.embedding if self.config.tied_embeddings else to_device(weights.head())
        self.norm = to_device(weights.norm(), is_norm=True)
        self.layers = []
        for index in range(self.config.kv.layers):
            tensors = weights.layer(index)._asdict()
            self.layers.append(Layer(*(to_device(tensor, is_norm=name in NORMS) for name, tensor in tensors.items())))
        # Each has three rows: the frequencies, those of a long sequence, and the amplitudes.
        self.ropes = {
            rope: torch.tensor([rope.frequencies, rope.long_frequencies, rope.amplitudes], device=device)
            for rope in {layer.rope for layer in self.config.layers}
        }

    def runner(self, limits: Limits) -> "PlainRunner":
        """Allocate a KV store of this size."""
        return PlainRunner(self, KVStore(self.config.kv, limits.pages, self.dtype, self.device))

    def weights(self) -> list[Tensor]:
        """Return every weight, without a copy, so that it can be wiped."""
        weights = chain([self.embedding, self.head, self.norm], *self.layers)
        return [tensor for weight in weights for tensor in tensors_of(weight)]


class PlainRunner:
    """Runs steps with PyTorch's own operations."""

    def __init__(self, model: PlainModel, store: KVStore) -> None:
        self.store = store
        self._model = model

    def run(self, step: Step) -> StepResult:
        """Compute a step, or raise `OwnershipError` before touching a page."""
        model = self._model
        config = model.config
        attention = PagedAttention(StepAccess(self.store, step.spans), config.attention_scale, config.attention_cap)
        step_positions: list[int] = []
        long_rows: list[int] = []
        for span in step.spans:
            step_positions += range(span.start, span.end)
            long_rows += [int(span.is_long)] * span.length
        tokens, positions, is_long = torch.tensor([step.read_tokens(), step_positions, long_rows], device=model.device)
        rotations = {}
        for rope, table in model.ropes.items():
            angles = positions[:, None, None].float() * table[is_long, None]
            rotations[rope] = (angles.cos() * table[2], angles.sin() * table[2])

        hidden = dense(model.embedding[tokens], model.dtype) * config.embedding_scale
        for index, (layer, settings) in enumerate(zip(model.layers, config.layers, strict=True)):
            qkv = _linear(self._rms_norm(hidden, layer.attention_norm), layer.qkv, layer.qkv_bias)
            queries, kv = self._split_and_rotate(qkv, layer, *rotations[settings.rope])
            attended = _linear(attention(index, queries, kv, settings.window), layer.out)
            hidden = hidden + self._output(attended, layer.output_norms[0])
            hidden = hidden + self._output(
                self._mlp(self._rms_norm(hidden, layer.mlp_norm), layer), layer.output_norms[1]
            )
        last_rows = [end - 1 for end in accumulate(span.length for span in step.spans)]
        return StepResult(capped(_linear(self._rms_norm(hidden[last_rows], model.norm), model.head), config.logit_cap))

    def scratch(self) -> list[Tensor]:
        """Return no buffers, since it keeps none between steps."""
        return []

    def _rms_norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(hidden.float(), weight.shape, weight, self._model.config.norm_eps).to(hidden.dtype)

    def _output(self, rows: Tensor, norm: Tensor) -> Tensor:
        return self._rms_norm(rows, norm) if self._model.config.output_norms else rows

    def _mlp(self, rows: Tensor, layer: Layer) -> Tensor:
        experts = self._model.config.experts
        if experts is None or not len(layer.router):
            return self._expert(rows, layer, 0)
        shares, chosen = _linear(rows, layer.router).float().softmax(1).topk(experts.per_token)
        if experts.normalizes:
            shares = shares / shares.sum(1, keepdim=True)
        out = torch.zeros_like(rows)
        for expert in chosen.unique().tolist():
            members, ranks = torch.where(chosen == expert)
            weighted = self._expert(rows[members], layer, expert) * shares[members, ranks, None]
            out.index_add_(0, members, weighted.to(rows.dtype))
        return out

    def _expert(self, rows: Tensor, layer: Layer, expert: int) -> Tensor:
        gate, up = _linear(rows, layer.gate_up[expert]).chunk(2, 1)
        activated = gelu(gate, approximate="tanh") if self._model.config.gelu else silu(gate)
        return _linear(activated * up, layer.down[expert])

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


def _linear(rows: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    return linear(rows, dense(weight, rows.dtype), bias)
