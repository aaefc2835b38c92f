"""Loading an embedding model's tensors in fp32, under any of the names that checkpoints give them."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from cachewall_backend.errors import StartupError
from cachewall_backend.model.weights import open_checkpoint

_EARLY_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


class Affine(NamedTuple):
    """The weights of a linear layer or of a layer norm."""

    weight: Tensor
    bias: Tensor | None


class Checkpoint:
    """The safetensors files of one module."""

    def __init__(self, folder: Path, device: torch.device, prefix: str = "") -> None:
        """A tensor that is not found by its name is looked for under `prefix`."""
        self.loaded: list[Tensor] = []
        self._source = open_checkpoint(folder)
        self._device = device
        self._prefix = prefix

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Load a copy of one tensor, or raise `StartupError`."""
        tensor = self._find(name, shape).to(self._device, torch.float32, copy=True)
        self.loaded.append(tensor)
        return tensor

    def linear(self, name: str, inputs: int, outputs: int, *, has_bias: bool = True) -> Affine:
        """Load a linear layer."""
        weight = self.tensor(f"{name}.weight", outputs, inputs)
        if not has_bias:
            return Affine(weight, None)
        return Affine(weight, self.tensor(f"{name}.bias", outputs))

    def norm(self, name: str, width: int) -> Affine:
        """Load a layer norm."""
        return Affine(self.tensor(f"{name}.weight", width), self.tensor(f"{name}.bias", width))

    def _find(self, name: str, shape: tuple[int, ...]) -> Tensor:
        try:
            return self._source(name, shape)
        except StartupError:
            early_name = name
            for present, early in _EARLY_NAMES.items():
                early_name = early_name.replace(present, early)
            for other_name in (f"{self._prefix}.{name}", early_name, f"{self._prefix}.{early_name}"):
                with suppress(StartupError):
                    return self._source(other_name, shape)
            raise
