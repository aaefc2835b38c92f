"""A model's weights, packed for the CPU kernels."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cachewall_backend.kernels.cpu.packing import Arena, PackedMatrix, pack_floats, pack_integers
from cachewall_backend.model.quantization import Matrix, QuantizedMatrix
from cachewall_backend.model.weights import Layer, Weights


class UnsupportedModelError(Exception):
    """The model or the processor does not suit the CPU kernels."""


class PackedLayer(NamedTuple):
    """A `Layer` whose matrices are packed, and whose vectors are arrays of fp32."""

    attention_norm: Any
    qkv: PackedMatrix
    qkv_bias: Any
    qk_norm: Any
    out: PackedMatrix
    mlp_norm: Any
    output_norms: Any
    router: PackedMatrix | None
    gate_up: list[PackedMatrix]  # These two are by expert.
    down: list[PackedMatrix]


class PackedWeights:
    """All of a model's weights. Matrices that are not quantized are kept in fp16."""

    def __init__(self, weights: Weights) -> None:
        self.tensors: list[Tensor] = []  # views of them all
        self._arena = Arena()
        self.embedding = self._matrix(weights.embedding())
        self.layers = [self._layer(weights.layer(index)) for index in range(weights.config.kv.layers)]
        self.norm = self._vector(weights.norm())
        self.head = self.embedding if weights.config.tied_embeddings else self._matrix(weights.head())

    def _layer(self, layer: Layer) -> PackedLayer:
        experts = range(layer.down.shape[0])
        return PackedLayer(
            attention_norm=self._vector(layer.attention_norm),
            qkv=self._matrix(layer.qkv),
            qkv_bias=self._vector(layer.qkv_bias),
            qk_norm=self._vector(layer.qk_norm),
            out=self._matrix(layer.out),
            mlp_norm=self._vector(layer.mlp_norm),
            output_norms=self._vector(layer.output_norms),
            router=self._matrix(layer.router) if len(layer.router) else None,
            gate_up=[self._matrix(layer.gate_up[expert]) for expert in experts],
            down=[self._matrix(layer.down[expert]) for expert in experts],
        )

    def _matrix(self, matrix: Matrix) -> PackedMatrix:
        if isinstance(matrix, QuantizedMatrix):
            packed = pack_integers(matrix.integers(), matrix.scales, matrix.bits, self._arena)
        else:
            lowest, highest = matrix.aminmax()
            if max(abs(float(lowest)), abs(float(highest))) > torch.finfo(torch.float16).max:
                raise UnsupportedModelError("a weight is beyond the range of fp16")
            packed = pack_floats(matrix, self._arena)
        self.tensors.append(torch.from_numpy(packed.data))
        return packed

    def _vector(self, vector: Tensor) -> Any:
        array = self._arena.copy(vector.float()).view(np.float32).reshape(vector.shape)
        self.tensors.append(torch.from_numpy(array))
        return array
