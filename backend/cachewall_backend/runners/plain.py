"""The forward pass in plain PyTorch: the reference for the kernels, and what runs where they cannot."""

from itertools import accumulate, chain

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

from cachewall_backend.kernels.attention import PagedAttention
from cachewall_backend.memory.store import Access, KVStore
from cachewall_backend.model.weights import Layer, Weights
from cachewall_backend.runners.base import Limits, Result, Step


class PlainModel:
    kernels = "pytorch"

    def __init__(self, weights: Weights, dtype: torch.dtype, device: torch.device) -> None:
        def own(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype, copy=True)

        self.config = weights.config
        self.dtype = dtype
        self.device = device
        self.embedding = own(weights.embedding())
        self.head = self.embedding if self.config.tied_embeddings else own(weights.head())
        self.norm = own(weights.norm())
        self.layers = [Layer(*map(own, weights.layer(index))) for index in range(self.config.kv.layers)]
        self.frequencies = torch.tensor(self.config.frequencies, device=device)

    def runner(self, limits: Limits) -> "PlainRunner":
        return PlainRunner(self, KVStore(self.config.kv, limits.pages, self.dtype, self.device))

    def weights(self) -> list[Tensor]:
        return list(chain([self.embedding, self.head, self.norm], *self.layers))


class PlainRunner:
    def __init__(self, model: PlainModel, store: KVStore) -> None:
        self.store = store
        self._model = model

    def run(self, step: Step) -> Result:
        model, access = self._model, Access(self.store, step.spans)
        attention = PagedAttention(access)
        positions = [position for span in step.spans for position in range(span.start, span.end)]
        inputs = torch.tensor([step.tokens, positions], device=model.device)
        angles = inputs[1, :, None, None].float() * model.frequencies
        turns, hidden = (angles.cos(), angles.sin()), model.embedding[inputs[0]]
        for index, layer in enumerate(model.layers):
            qkv = linear(self._norm(hidden, layer.attention_norm), layer.qkv, layer.qkv_bias)
            hidden = hidden + linear(attention(index, *self._rotate(qkv, layer, *turns)), layer.out)
            gate, up = linear(self._norm(hidden, layer.mlp_norm), layer.gate_up).chunk(2, 1)
            hidden = hidden + linear(silu(gate) * up, layer.down)
        last_rows = [end - 1 for end in accumulate(span.end - span.start for span in step.spans)]
        return Result(linear(self._norm(hidden[last_rows], model.norm), model.head))

    def scratch(self) -> list[Tensor]:
        return []

    def _norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(hidden, weight.shape, weight, self._model.config.norm_eps)

    def _rotate(self, qkv: Tensor, layer: Layer, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """The queries, and the keys beside the values."""
        config = self._model.config
        *turned, values = qkv.view(len(qkv), -1, config.kv.head_dim).split(
            [config.query_heads, *[config.kv.heads] * 2], 1
        )
        for at, heads in enumerate(turned):
            low, high = (self._norm(heads, layer.qk_norm[at]) if config.qk_norm else heads).float().chunk(2, 2)
            turned[at] = torch.cat([low * cos - high * sin, high * cos + low * sin], 2).to(qkv.dtype)
        return turned[0].flatten(1), torch.cat([turned[1], values], 1).flatten(1)
