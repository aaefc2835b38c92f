"""Tensors by name from one or more safetensors files."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from cachewall_backend.errors import StartupError
from cachewall_backend.model.files import read_json


class Weights:
    def __init__(self, folder: Path) -> None:
        index = read_json(folder, "model.safetensors.index.json", required=False)
        names = set(index.get("weight_map", {}).values()) or {"model.safetensors"}
        try:
            files = [safe_open(folder / name, framework="pt") for name in sorted(names)]
        except (OSError, SafetensorError) as error:
            raise StartupError(f"cannot read the weights in {folder}: {error}") from error
        self._files = {key: file for file in files for key in file.keys()}  # noqa: SIM118 (not a dict)

    def get(self, name: str, *shape: int) -> Tensor:
        key = f"{name}.weight"
        if key not in self._files:
            raise StartupError(f"the checkpoint has no tensor {key}")
        tensor: Tensor = self._files[key].get_tensor(key)
        if tensor.shape != shape:
            raise StartupError(f"{key} has the shape {tuple(tensor.shape)}, but config.json implies {shape}")
        return tensor
