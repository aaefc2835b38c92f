"""The Llama forward pass over a flat batch of tokens.

On a CPU a decode step spends as long dispatching small operations as some of its matrix products take, so
the layer is written with as few of them as will do.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from cachewall_backend.kernels.attention import PagedAttention
from cachewall_backend.kernels.linear import Linear, make_linear
from cachewall_backend.model.config import ModelConfig
from cachewall_backend.model.weights import Weights

Norm = Callable[[Tensor], Tensor]


class _Layer(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    out: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear


class Llama:
    def __init__(self, config: ModelConfig, weights: Weights, dtype: torch.dtype, device: torch.device) -> None:
        self.config = config
        self.dtype = dtype
        self.device = device
        table = (config.vocab_size, config.hidden_size)
        embedding = weights.get("model.embed_tokens", *table)
        self._embedding = embedding.to(device, copy=True)
        self._norm = self._load_norm(weights, "model.norm")
        with ThreadPoolExecutor(min(8, torch.get_num_threads())) as loaders:  # packing uses one core a matrix
            head = self._embedding if config.tied_embeddings else weights.get("lm_head", *table)
            packed_head = loaders.submit(make_linear, head, dtype, device)
            self._layers = list(loaders.map(lambda i: self._load_layer(weights, i), range(config.kv.layers)))
            self._head = packed_head.result()
        exponents = torch.arange(0, config.kv.head_dim, 2, device=device).float() / config.kv.head_dim
        self._frequencies = 1.0 / config.rope_theta**exponents
        self._qkv_widths = [config.query_heads * config.kv.head_dim, config.kv.width]

    def forward(self, tokens: Tensor, positions: Tensor, attention: PagedAttention) -> Tensor:
        """The last hidden state of every token."""
        x = self._embedding[tokens].to(self.dtype)
        rotation = self._rotation(positions)
        narrow = self.dtype != torch.float32
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(layer.attention_norm(x))
            if narrow:
                qkv = qkv.float().view(torch.complex64).mul_(rotation).view(torch.float32).to(self.dtype)
            else:
                qkv.view(torch.complex64).mul_(rotation)
            x.add_(layer.out(attention(index, *qkv.split_with_sizes(self._qkv_widths, 1))))
            gate, up = layer.gate_up(layer.mlp_norm(x)).chunk(2, 1)
            x.add_(layer.down(silu(gate).mul_(up)))
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden)).float()

    def _rotation(self, positions: Tensor) -> Tensor:
        """RoPE as one complex factor per pair of a fused QKV row; the factor for the values is 1."""
        angles = positions[:, None].float() * self._frequencies
        turns = torch.polar(torch.ones_like(angles), angles)
        kv_heads = self.config.kv.heads
        rotated = turns.repeat(1, self.config.query_heads + kv_heads)
        return torch.cat([rotated, torch.ones_like(turns).repeat(1, kv_heads)], 1)

    def _load_layer(self, weights: Weights, index: int) -> _Layer:
        config, prefix = self.config, f"model.layers.{index}"
        hidden, inner, head_dim = config.hidden_size, config.intermediate_size, config.kv.head_dim
        query_width, key_width = config.query_heads * head_dim, config.kv.heads * head_dim

        def get(name: str, *shape: int) -> Tensor:
            return weights.get(f"{prefix}.{name}_proj", *shape)

        def paired(weight: Tensor) -> Tensor:
            # RoPE turns element i of a head with element i + half. Moving the two side by side, in queries
            # and keys alike, leaves their dot product as it was and makes each pair a complex number.
            return weight.view(-1, 2, head_dim // 2, hidden).transpose(1, 2).reshape(-1, hidden)

        def fused(*parts: Tensor) -> Linear:
            return make_linear(torch.cat(parts), self.dtype, self.device)

        return _Layer(
            attention_norm=self._load_norm(weights, f"{prefix}.input_layernorm"),
            qkv=fused(
                paired(get("self_attn.q", query_width, hidden)),
                paired(get("self_attn.k", key_width, hidden)),
                get("self_attn.v", key_width, hidden),
            ),
            out=fused(get("self_attn.o", hidden, query_width)),
            mlp_norm=self._load_norm(weights, f"{prefix}.post_attention_layernorm"),
            gate_up=fused(get("mlp.gate", inner, hidden), get("mlp.up", inner, hidden)),
            down=fused(get("mlp.down", hidden, inner)),
        )

    def _load_norm(self, weights: Weights, name: str) -> Norm:
        size, eps = self.config.hidden_size, self.config.norm_eps
        weight = weights.get(name, size).to(self.device, self.dtype, copy=True)
        if self.dtype != torch.float32:
            return lambda x: rms_norm(x, (size,), weight, eps)
        # x / sqrt(mean(x²) + eps) = x * sqrt(n) / hypot(|x|, sqrt(n * eps)), in half the operations.
        scale = weight * math.sqrt(size)
        floor = torch.tensor(math.sqrt(size * eps), device=self.device)
        return lambda x: (x * scale).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor))
