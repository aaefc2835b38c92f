"""The forward pass on a CPU, in native kernels. Decoding is bound by reading the weights, so they are 16 bits."""

import platform
import threading
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from cachewall_backend.kernels.cpu import rows
from cachewall_backend.kernels.cpu.attention import attend, merge
from cachewall_backend.kernels.cpu.product import product
from cachewall_backend.kernels.cpu.simd import LANES, WIDE_REGISTERS, Array
from cachewall_backend.memory.store import Access, KVStore
from cachewall_backend.model.config import ModelConfig
from cachewall_backend.model.weights import Weights
from cachewall_backend.runners.base import Limits, Result, Step

_ONE_AT_A_TIME = threading.Lock()  # Numba's simplest thread pool aborts if two threads enter it.


class UnpackableError(Exception):
    """The model does not suit these kernels."""


class _Layer(NamedTuple):
    attention_norm: Array
    qkv: Array
    qkv_bias: Array
    qk_norm: Array
    out: Array
    mlp_norm: Array
    gate_up: Array
    down: Array


class CpuModel:
    kernels = "numba"
    dtype = torch.float32
    device = torch.device("cpu")

    def __init__(self, weights: Weights) -> None:
        config = self.config = weights.config
        if config.hidden_size % LANES or config.intermediate_size % LANES or config.kv.head_dim % (2 * LANES):
            raise UnpackableError(f"its sizes are not multiples of {LANES}")
        if torch.backends.cpu.get_cpu_capability() in ("DEFAULT", "NO AVX") and "x86" in platform.machine():
            raise UnpackableError("this processor has no AVX2")
        self.embedding = _packed(weights.embedding())
        self.head = self.embedding if config.tied_embeddings else _packed(weights.head())
        self.norm = _floats(weights.norm())
        self.layers = [
            _Layer(
                **{
                    name: (_packed if name in ("qkv", "out", "gate_up", "down") else _floats)(tensor)
                    for name, tensor in layer._asdict().items()
                }
            )
            for layer in map(weights.layer, range(config.kv.layers))
        ]

    def runner(self, limits: Limits) -> "CpuRunner":
        return CpuRunner(self, limits)

    def weights(self) -> list[Tensor]:
        return list(map(torch.from_numpy, chain([self.embedding, self.head, self.norm], *self.layers)))


class CpuRunner:
    def __init__(self, model: CpuModel, limits: Limits) -> None:
        config = model.config
        self.store = KVStore(config.kv, limits.pages, model.dtype, model.device)
        self._model = model
        self._pool = self.store.data.flatten(1).numpy()
        self._parts = min(torch.get_num_threads(), numba.get_num_threads())
        self._shape = np.array([config.query_heads, config.kv.heads, config.kv.head_dim, config.qk_norm], np.int64)
        self._frequencies = np.array(config.frequencies, np.float32)
        self._qkv_width = config.query_width + config.kv.width
        widths = config.hidden_size, _widest_input(config), max(self._qkv_width, 2 * config.intermediate_size)
        self._hidden, self._narrow, self._wide = (torch.zeros(limits.step_tokens * width).numpy() for width in widths)

    def run(self, step: Step) -> Result:
        access, model, config = Access(self.store, step.spans), self._model, self._model.config
        spans, tables, turns = self._describe(access)
        count, size, parts, eps = len(step.tokens), config.hidden_size, self._parts, config.norm_eps
        hidden, narrow, wide, shape = self._hidden, self._narrow, self._wide, self._shape
        tokens = np.array(step.tokens)
        hidden[: count * size] = (
            model.embedding.view(np.float16).reshape(-1, size, LANES)[tokens // LANES, :, tokens % LANES].ravel()
        )
        splits = max(1, min(parts, 4 * parts // len(spans)))
        partials = np.empty((len(spans), splits, config.query_heads * (config.kv.head_dim + LANES)), np.float32)
        with _ONE_AT_A_TIME:
            for index, (layer, pool) in enumerate(zip(model.layers, self._pool, strict=True)):
                rows.norm(hidden, 0, layer.attention_norm, eps, narrow, count)
                product(narrow, layer.qkv, wide, count, size, False, parts, WIDE_REGISTERS)
                access.begin_write(index)
                rows.rotate_and_write(wide, pool, spans, tables, shape, layer.qkv_bias, layer.qk_norm, turns, eps)
                access.end_write()
                if layer is model.layers[-1] and count > len(spans):
                    count = self._keep_last_rows(spans)
                attend(wide, pool, spans, tables, narrow, shape, partials, parts)
                merge(spans, narrow, shape, partials)
                product(narrow, layer.out, hidden, count, config.query_width, True, parts, WIDE_REGISTERS)
                rows.norm(hidden, 0, layer.mlp_norm, eps, narrow, count)
                product(narrow, layer.gate_up, wide, count, size, False, parts, WIDE_REGISTERS)
                rows.gate(wide, narrow, count, config.intermediate_size)
                product(narrow, layer.down, hidden, count, config.intermediate_size, True, parts, WIDE_REGISTERS)
            rows.norm(hidden, 0, model.norm, eps, narrow, count)
            logits = np.empty(count * len(model.head) // size, np.float32)
            product(narrow, model.head, logits, count, size, False, parts, WIDE_REGISTERS)
        return Result(torch.from_numpy(logits).view(count, -1)[:, : config.vocab_size])

    def scratch(self) -> list[Tensor]:
        return list(map(torch.from_numpy, (self._hidden, self._narrow, self._wide)))

    def _describe(self, access: Access) -> tuple[Array, Array, Array]:
        """The spans and the pages that were checked, and RoPE's cosines and sines for each token."""
        checked = access.spans
        first_rows = accumulate((span.end - span.start for span in checked), initial=0)
        first_pages = accumulate((len(span.block_table) for span in checked), initial=0)
        spans = [
            (span.start, span.end, row, page) for span, row, page in zip(checked, first_rows, first_pages, strict=False)
        ]
        tables = [page for span in checked for page, _ in span.block_table]
        positions = np.array([position for span in checked for position in range(span.start, span.end)], np.float32)
        angles = positions[:, None] * self._frequencies
        return (
            np.array(spans, np.int64),
            np.array(tables, np.int64),
            np.concatenate([np.cos(angles), np.sin(angles)], 1).ravel(),
        )

    def _keep_last_rows(self, spans: Array) -> int:
        """Once the last layer has its keys and values, only each span's last token still matters."""
        last = spans[:, 2] + spans[:, 1] - spans[:, 0] - 1
        for flat, width in ((self._hidden, self._model.config.hidden_size), (self._wide, self._qkv_width)):
            table = flat[: (last[-1] + 1) * width].reshape(-1, width)
            table[: len(last)] = table[last]
        spans[:, 0], spans[:, 2] = spans[:, 1] - 1, np.arange(len(spans))
        return len(spans)


def _widest_input(config: ModelConfig) -> int:
    return max(config.hidden_size, config.query_width, config.intermediate_size)


def _packed(weight: Tensor) -> Any:
    """Panels of 16 rows, transposed, as the bits of fp16."""
    outer, inner = weight.shape
    if outer % LANES:
        weight = torch.cat([weight, weight.new_zeros(-outer % LANES, inner)])
    packed = torch.empty(len(weight) // LANES, inner, LANES, dtype=torch.float16)
    packed.copy_(weight.view(-1, LANES, inner).transpose(1, 2))
    if max(map(abs, map(float, weight.aminmax()))) > torch.finfo(torch.float16).max:
        raise UnpackableError("a weight is beyond the range of fp16")
    return packed.view(torch.int16).flatten().numpy()


def _floats(tensor: Tensor) -> Any:
    return tensor.to(torch.float32, copy=True).numpy()
