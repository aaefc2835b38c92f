"""BERT's encoder and its close relatives, in plain PyTorch. It takes one input at a time, so it needs no mask."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cachewall_backend.embeddings.config import EncoderConfig
from cachewall_backend.embeddings.families import Family
from cachewall_backend.embeddings.weights import Affine, Checkpoint

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}

# MPNet sorts the distances in each direction into buckets: one for each short distance, and then ever wider ones.
_BUCKETS_PER_DIRECTION = 16
_EXACT_BUCKETS = 8
_LAST_BUCKET_DISTANCE = 128


class _Layer(NamedTuple):
    query: Affine
    key: Affine
    value: Affine
    out: Affine
    attention_norm: Affine
    up: Affine
    down: Affine
    mlp_norm: Affine


class Encoder:
    """Turns the token ids of one input into a vector for each token."""

    def __init__(self, family: Family, config: EncoderConfig, checkpoint: Checkpoint) -> None:
        self._family = family
        self._config = config
        self._activation = _ACTIVATIONS[config.hidden_act]
        width = config.hidden_size
        self._words = checkpoint.tensor("embeddings.word_embeddings.weight", config.vocab_size, width)
        self._positions = checkpoint.tensor(
            "embeddings.position_embeddings.weight", config.max_position_embeddings, width
        )
        self._token_types: Tensor | None = None
        if family.has_token_types:
            self._token_types = checkpoint.tensor(
                "embeddings.token_type_embeddings.weight", config.type_vocab_size, width
            )
        self._input_norm = checkpoint.norm("embeddings.LayerNorm", width)
        self._bias_by_bucket: Tensor | None = None
        if family.has_relative_bias:
            self._bias_by_bucket = checkpoint.tensor(
                "encoder.relative_attention_bias.weight", 2 * _BUCKETS_PER_DIRECTION, config.num_attention_heads
            )
        self._layers = [self._load_layer(checkpoint, index) for index in range(config.num_hidden_layers)]

    def __call__(self, tokens: Tensor) -> Tensor:
        """Return the last layer's output, with a row for each token."""
        hidden = self._words[tokens]
        if self._token_types is not None:
            hidden = hidden + self._token_types[0]
        hidden = self._norm(hidden + self._positions[self._position_ids(tokens)], self._input_norm)

        bias = None
        if self._bias_by_bucket is not None:
            bias = self._bias_by_bucket[_distance_buckets(len(tokens), tokens.device)].permute(2, 0, 1)
        for layer in self._layers:
            hidden = self._norm(hidden + self._attend(hidden, layer, bias), layer.attention_norm)
            inner = self._activation(functional.linear(hidden, *layer.up))
            hidden = self._norm(hidden + functional.linear(inner, *layer.down), layer.mlp_norm)
        return hidden

    def _position_ids(self, tokens: Tensor) -> Tensor:
        if not self._family.counts_from_padding:
            return torch.arange(len(tokens), device=tokens.device)
        padding = self._config.pad_token_id
        is_counted = tokens != padding
        return is_counted.cumsum(0) * is_counted + padding

    def _attend(self, hidden: Tensor, layer: _Layer, bias: Tensor | None) -> Tensor:
        def by_head(projection: Affine) -> Tensor:
            projected = functional.linear(hidden, *projection)
            return projected.view(1, len(hidden), self._config.num_attention_heads, -1).transpose(1, 2)

        attended = functional.scaled_dot_product_attention(
            by_head(layer.query), by_head(layer.key), by_head(layer.value), attn_mask=bias
        )
        return functional.linear(attended.transpose(1, 2).reshape(hidden.shape), *layer.out)

    def _norm(self, hidden: Tensor, norm: Affine) -> Tensor:
        return functional.layer_norm(hidden, hidden.shape[-1:], norm.weight, norm.bias, self._config.layer_norm_eps)

    def _load_layer(self, checkpoint: Checkpoint, index: int) -> _Layer:
        names = self._family.names
        layer = f"{self._family.layers}.{index}"
        width = self._config.hidden_size
        inner = self._config.intermediate_size
        return _Layer(
            query=checkpoint.linear(f"{layer}.{names.query}", width, width),
            key=checkpoint.linear(f"{layer}.{names.key}", width, width),
            value=checkpoint.linear(f"{layer}.{names.value}", width, width),
            out=checkpoint.linear(f"{layer}.{names.out}", width, width),
            attention_norm=checkpoint.norm(f"{layer}.{names.attention_norm}", width),
            up=checkpoint.linear(f"{layer}.{names.up}", width, inner),
            down=checkpoint.linear(f"{layer}.{names.down}", inner, width),
            mlp_norm=checkpoint.norm(f"{layer}.{names.mlp_norm}", width),
        )


def _distance_buckets(length: int, device: torch.device) -> Tensor:
    """Return the bucket of each query's distance to each key."""
    positions = torch.arange(length, device=device)
    offsets = positions[None, :] - positions[:, None]
    distances = offsets.abs()
    growth = torch.log(distances.clamp(min=1) / _EXACT_BUCKETS) / math.log(_LAST_BUCKET_DISTANCE / _EXACT_BUCKETS)
    wide_buckets = _EXACT_BUCKETS + (growth * (_BUCKETS_PER_DIRECTION - _EXACT_BUCKETS)).long()
    buckets = torch.where(distances < _EXACT_BUCKETS, distances, wide_buckets.clamp(max=_BUCKETS_PER_DIRECTION - 1))
    return buckets + (offsets > 0) * _BUCKETS_PER_DIRECTION
