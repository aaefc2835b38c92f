"""Quantizing a checkpoint's matrices as they are loaded, and keeping the results on disk for the next start."""

import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from cachewall_backend.errors import StartupError
from cachewall_backend.model.files import fingerprint
from cachewall_backend.model.quantization import GROUP, QuantizedMatrix, bits_for, quantize
from cachewall_backend.model.weights import TensorSource

log = logging.getLogger(__name__)

_VERSION = 1  # of the rounding and of the files


class QuantizingSource:
    """A `MatrixSource` that quantizes each matrix once. If the cache cannot be written, it does so at every start."""

    def __init__(self, folder: Path, source: TensorSource, bits: int) -> None:
        files = [(path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(folder.glob("model*.safetensors"))]
        name = f"{fingerprint(folder, files, _VERSION)}-int{bits}"
        self._cache = Path(constants.HF_ASSETS_CACHE) / "cachewall" / name
        self._source = source
        self._bits = bits
        self._has_announced = False
        self._can_write = True

    def __call__(self, name: str, shape: tuple[int, ...]) -> QuantizedMatrix:
        """Return a matrix from the cache, or else from the checkpoint."""
        if shape[1] % GROUP:
            raise StartupError(
                f"--quantization needs rows in multiples of {GROUP}, but those of {name} have {shape[1]}"
            )
        path = self._cache / f"{name}.safetensors"
        with suppress(OSError, SafetensorError, TypeError):
            cached = QuantizedMatrix(**load_file(path))
            if cached.shape == shape:
                return cached
        if not self._has_announced:
            self._has_announced = True
            log.info("quantizing the weights, which later starts will find in %s", self._cache)
        matrix = quantize(self._source(name, shape), bits_for(name, self._bits))
        if self._can_write:
            self._save(matrix, path)
        return matrix

    def _save(self, matrix: QuantizedMatrix, path: Path) -> None:
        """Write a file whole or not at all, since another backend may be starting too."""
        unfinished = path.with_suffix(f".{secrets.token_hex(8)}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file({"values": matrix.values, "scales": matrix.scales}, unfinished)
            with unfinished.open("rb") as file:
                os.fsync(file.fileno())
            unfinished.replace(path)
        except (OSError, SafetensorError) as error:
            self._can_write = False
            log.warning("the quantized weights are not kept, so the next start will make them again: %s", error)
            with suppress(OSError):
                unfinished.unlink()
