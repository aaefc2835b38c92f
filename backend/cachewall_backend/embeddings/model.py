"""A whole embedding model: the encoder, the pooling, and the steps that follow it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from cachewall_backend.embeddings.config import Dense, EmbeddingConfig, Normalize, PoolingMode
from cachewall_backend.embeddings.encoder import Encoder
from cachewall_backend.embeddings.weights import Checkpoint
from cachewall_backend.memory.wipe import wipe_device

_normalize = partial(functional.normalize, dim=0)


class EmbeddingModel:
    """Computes one input's vector at a time, in fp32, and keeps nothing of it."""

    def __init__(self, config: EmbeddingConfig, device: torch.device) -> None:
        """Load the weights, or raise `StartupError`."""
        self.config = config
        self.device = device
        checkpoint = Checkpoint(config.folder / config.encoder_path, device, config.family.prefix)
        self._encoder = Encoder(config.family, config.encoder, checkpoint)
        self.weights = list(checkpoint.loaded)
        self._steps: list[Callable[[Tensor], Tensor]] = []
        for step in config.steps:
            if isinstance(step, Normalize):
                self._steps.append(_normalize)
            else:
                checkpoint = Checkpoint(config.folder / step.path, device)
                self._steps.append(_DenseLayer(step, checkpoint))
                self.weights += checkpoint.loaded
        self._is_normalized = bool(config.steps) and isinstance(config.steps[-1], Normalize)

    @torch.inference_mode()
    def embed(self, tokens: Sequence[int], prompt_tokens: int = 0, dimensions: int | None = None) -> Tensor:
        """Return an input's vector, on the CPU. Its first `prompt_tokens` are a prompt, which some models do not pool.

        A vector that is cut to `dimensions` is normalized again, if the model's own are normalized.
        """
        hidden = self._encoder(torch.tensor(tokens, dtype=torch.long, device=self.device))
        pooling = self.config.pooling
        first = 0
        if not pooling.include_prompt:
            first = min(prompt_tokens, len(tokens) - 1)
        vector = torch.cat([_pool(mode, hidden, first) for mode in pooling.pooling_mode])
        for step in self._steps:
            vector = step(vector)
        vector = vector[: self.config.dimensions]
        if dimensions is not None and dimensions < len(vector):
            vector = vector[:dimensions]
            if self._is_normalized:
                vector = _normalize(vector)
        return vector.cpu()

    @torch.inference_mode()
    def wipe(self) -> None:
        """Zero the weights. Nothing can be computed afterwards."""
        for tensor in self.weights:
            tensor.zero_()
        if self.device.type == "cuda":
            wipe_device(self.device)


class _DenseLayer:
    def __init__(self, config: Dense, checkpoint: Checkpoint) -> None:
        sizes = (config.in_features, config.out_features)
        self._linear = checkpoint.linear("linear", *sizes, has_bias=config.bias)
        self._activation: Callable[[Tensor], Tensor] = getattr(torch.nn, config.activation)()
        self._has_residual = config.use_residual
        self._residual_projection = None
        if config.use_residual and config.in_features != config.out_features:
            self._residual_projection = checkpoint.linear("residual", *sizes, has_bias=False)

    def __call__(self, vector: Tensor) -> Tensor:
        output = self._activation(functional.linear(vector, *self._linear))
        if not self._has_residual:
            return output
        if self._residual_projection is None:
            return output + vector
        return output + functional.linear(vector, *self._residual_projection)


def _pool(mode: PoolingMode, hidden: Tensor, first: int) -> Tensor:
    """Reduce the tokens' vectors to one, leaving out those before `first`."""
    rows = hidden[first:]
    match mode:
        case "cls":
            return rows[0]
        case "lasttoken":
            return rows[-1]
        case "max":
            return rows.amax(0)
        case "mean":
            return rows.mean(0)
        case "mean_sqrt_len_tokens":
            return rows.sum(0) / math.sqrt(len(rows))
        case "weightedmean":
            weights = torch.arange(first + 1, len(hidden) + 1, dtype=rows.dtype, device=rows.device)
            return weights @ rows / weights.sum()
    assert_never(mode)
