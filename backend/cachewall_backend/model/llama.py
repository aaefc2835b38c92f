"""The Llama forward pass over a flat batch of tokens."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from cachewall_backend.kernels import cpu
from cachewall_backend.kernels.linear import Linear, make_linear
from cachewall_backend.kernels.step import StepOps, TorchOps
from cachewall_backend.memory.store import Access
from cachewall_backend.model.config import ModelConfig
from cachewall_backend.model.weights import Weights


class _Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Linear
    out: Linear
    mlp_norm: Tensor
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

    def forward(self, tokens: Tensor, positions: Tensor, access: Access) -> Tensor:
        """The last hidden state of every token, normalized."""
        angles = positions[:, None].float() * self._frequencies
        turns = torch.polar(torch.ones_like(angles), angles)
        fuse = self.device.type == "cpu" and self.dtype == torch.float32 and len(tokens) <= cpu.MAX_TOKENS
        kind = cpu.FusedCpuOps if fuse else TorchOps
        ops: StepOps = kind(access, turns, self.config.query_heads, self.config.norm_eps)

        update = self._embedding[tokens].to(self.dtype)
        residual = torch.zeros_like(update)
        for index, layer in enumerate(self._layers):
            update = layer.out(ops.attend(index, layer.qkv(ops.add_norm(residual, update, layer.attention_norm))))
            update = layer.down(ops.gate(layer.gate_up(ops.add_norm(residual, update, layer.mlp_norm))))
        return ops.add_norm(residual, update, self._norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).float()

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

    def _load_norm(self, weights: Weights, name: str) -> Tensor:
        return weights.get(name, self.config.hidden_size).to(self.device, self.dtype, copy=True)
