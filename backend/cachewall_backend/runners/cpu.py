"""The forward pass on a CPU, in native kernels. Decoding is bound by reading the weights, so they are 16 bits."""

import platform
import threading
from itertools import chain
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from cachewall_backend.kernels.cpu import rows
from cachewall_backend.kernels.cpu.attention import attend, merge
from cachewall_backend.kernels.cpu.layout import SPAN_END, SPAN_FIRST_ROW, SPAN_START
from cachewall_backend.kernels.cpu.matmul import matmul
from cachewall_backend.kernels.cpu.simd import HAS_AVX512, LANES, Array
from cachewall_backend.memory.store import KVStore, StepAccess
from cachewall_backend.model.weights import Layer, Weights
from cachewall_backend.runners.base import Limits, Step, StepResult

_KERNEL_LOCK = threading.Lock()  # Numba's simplest thread pool aborts if two threads enter it.
_SPLITS_PER_THREAD = 4  # how many jobs each thread should get from a batch of decoding tokens


class UnsupportedModelError(Exception):
    """The model or the processor does not suit these kernels."""


class _PackedLayer(NamedTuple):
    """A layer's weights as the kernels take them: matrices packed in fp16, and vectors in fp32."""

    attention_norm: Array
    qkv: Array
    qkv_bias: Array
    qk_norm: Array
    out: Array
    mlp_norm: Array
    gate_up: Array
    down: Array


class _StepArrays(NamedTuple):
    """A step as the kernels take it. `kernels.cpu.layout` describes the first two."""

    spans: Array
    tables: Array
    rope: Array  # for each token, its cosines and then its sines


class CpuModel:
    """A model whose weights are packed for the CPU kernels."""

    kernels = "numba"
    dtype = torch.float32
    device = torch.device("cpu")

    def __init__(self, weights: Weights) -> None:
        config = weights.config
        if config.hidden_size % LANES or config.intermediate_size % LANES or config.kv.head_dim % (2 * LANES):
            raise UnsupportedModelError(f"its sizes are not multiples of {LANES}")
        if torch.backends.cpu.get_cpu_capability() in ("DEFAULT", "NO AVX") and "x86" in platform.machine():
            raise UnsupportedModelError("this processor has no AVX2")
        self.config = config
        self.embedding = _pack_matrix(weights.embedding())
        self.head = self.embedding if config.tied_embeddings else _pack_matrix(weights.head())
        self.norm = _to_fp32(weights.norm())
        self.layers = [_pack_layer(weights.layer(index)) for index in range(config.kv.layers)]

    def runner(self, limits: Limits) -> "CpuRunner":
        """Allocate a KV store and the buffers for steps of these sizes."""
        return CpuRunner(self, limits)

    def weights(self) -> list[Tensor]:
        """Return every weight, without a copy, so that it can be wiped."""
        arrays = chain([self.embedding, self.head, self.norm], *self.layers)
        return [torch.from_numpy(array) for array in arrays]


class CpuRunner:
    """Runs steps through the CPU kernels, in three flat buffers that every step reuses."""

    def __init__(self, model: CpuModel, limits: Limits) -> None:
        config = model.config
        self.store = KVStore(config.kv, limits.pages, model.dtype, model.device)
        self._model = model
        self._pools = self.store.data.flatten(1).numpy()  # by layer
        self._threads = min(torch.get_num_threads(), numba.get_num_threads())
        self._shape = np.array([config.query_heads, config.kv.heads, config.kv.head_dim, config.qk_norm], np.int64)
        self._rope_frequencies = np.array(config.rope_frequencies, np.float32)
        self._qkv_width = config.query_width + config.kv.width

        def new_buffer(*widths: int) -> Array:
            return torch.zeros(limits.step_tokens * max(widths)).numpy()

        self._hidden = new_buffer(config.hidden_size)  # the residual stream
        self._inputs = new_buffer(config.hidden_size, config.query_width, config.intermediate_size)  # of a matmul
        self._projected = new_buffer(self._qkv_width, 2 * config.intermediate_size)  # QKV, or the MLP's gate and up

    def run(self, step: Step) -> StepResult:
        """Compute a step, or raise `OwnershipError` before touching a page."""
        model = self._model
        access = StepAccess(self.store, step.spans)
        arrays = self._step_arrays(access)
        partials = self._new_partials(len(step.spans))
        row_count = len(step.tokens)
        self._embed(step)
        with _KERNEL_LOCK:
            for index, layer in enumerate(model.layers):
                pool = self._pools[index]
                access.begin_write(index)
                self._write_kv(layer, pool, arrays, row_count)
                access.end_write()
                if layer is model.layers[-1] and row_count > len(step.spans):
                    self._keep_last_rows(arrays.spans)
                    row_count = len(step.spans)
                self._attend(layer, pool, arrays, partials, row_count)
                self._mlp(layer, row_count)
            return StepResult(self._logits(row_count))

    def scratch(self) -> list[Tensor]:
        """Return the buffers that keep something of the last steps."""
        return [torch.from_numpy(buffer) for buffer in (self._hidden, self._inputs, self._projected)]

    def _step_arrays(self, access: StepAccess) -> _StepArrays:
        """Describe the spans and the pages that `access` has checked."""
        spans = []
        tables: list[int] = []
        positions: list[int] = []
        for span in access.spans:
            spans.append((span.start, span.end, len(positions), len(tables)))
            tables += [ref.page for ref in span.block_table]
            positions += range(span.start, span.end)
        angles = np.array(positions, np.float32)[:, None] * self._rope_frequencies
        rope = np.concatenate([np.cos(angles), np.sin(angles)], 1).ravel()
        return _StepArrays(np.array(spans, np.int64), np.array(tables, np.int64), rope)

    def _new_partials(self, span_count: int) -> Array:
        """Allocate attention's partial results. With few spans, each one's context is split among the threads."""
        config = self._model.config
        splits = max(1, min(self._threads, _SPLITS_PER_THREAD * self._threads // span_count))
        return np.empty((span_count, splits, config.query_heads * (config.kv.head_dim + LANES)), np.float32)

    def _embed(self, step: Step) -> None:
        """Look the tokens up in the packed embedding matrix, as the start of the residual stream."""
        hidden_size = self._model.config.hidden_size
        tokens = np.array(step.tokens)
        panels = self._model.embedding.view(np.float16).reshape(-1, hidden_size, LANES)
        self._hidden[: len(tokens) * hidden_size] = panels[tokens // LANES, :, tokens % LANES].ravel()

    def _write_kv(self, layer: _PackedLayer, pool: Array, arrays: _StepArrays, row_count: int) -> None:
        """Compute the queries, keys and values, and write the last two to the pages."""
        config = self._model.config
        rows.rms_norm(self._hidden, 0, layer.attention_norm, config.norm_eps, self._inputs, row_count)
        self._matmul(layer.qkv, self._projected, row_count, config.hidden_size, accumulate=False)
        spans, tables, rope = arrays
        rows.rotate_and_write(
            self._projected, pool, spans, tables, self._shape, layer.qkv_bias, layer.qk_norm, rope, config.norm_eps
        )

    def _attend(self, layer: _PackedLayer, pool: Array, arrays: _StepArrays, partials: Array, row_count: int) -> None:
        """Add the layer's attention to the residual stream."""
        attend(self._projected, pool, arrays.spans, arrays.tables, self._inputs, self._shape, partials, self._threads)
        merge(arrays.spans, self._inputs, self._shape, partials)
        self._matmul(layer.out, self._hidden, row_count, self._model.config.query_width, accumulate=True)

    def _mlp(self, layer: _PackedLayer, row_count: int) -> None:
        """Add the layer's MLP to the residual stream."""
        config = self._model.config
        rows.rms_norm(self._hidden, 0, layer.mlp_norm, config.norm_eps, self._inputs, row_count)
        self._matmul(layer.gate_up, self._projected, row_count, config.hidden_size, accumulate=False)
        rows.silu_and_multiply(self._projected, self._inputs, row_count, config.intermediate_size)
        self._matmul(layer.down, self._hidden, row_count, config.intermediate_size, accumulate=True)

    def _logits(self, row_count: int) -> Tensor:
        model = self._model
        config = model.config
        rows.rms_norm(self._hidden, 0, model.norm, config.norm_eps, self._inputs, row_count)
        padded_vocab_size = len(model.head) // config.hidden_size
        logits = np.empty(row_count * padded_vocab_size, np.float32)
        self._matmul(model.head, logits, row_count, config.hidden_size, accumulate=False)
        return torch.from_numpy(logits).view(row_count, -1)[:, : config.vocab_size]

    def _matmul(self, weight: Array, out: Array, row_count: int, in_width: int, *, accumulate: bool) -> None:
        """Multiply the rows in `_inputs` by a packed weight."""
        matmul(self._inputs, weight, out, row_count, in_width, accumulate, self._threads, HAS_AVX512)

    def _keep_last_rows(self, spans: Array) -> None:
        """Shrink each span to its last token, which is all that matters once the last layer has its keys and values."""
        last_rows = spans[:, SPAN_FIRST_ROW] + spans[:, SPAN_END] - spans[:, SPAN_START] - 1
        for buffer, width in ((self._hidden, self._model.config.hidden_size), (self._projected, self._qkv_width)):
            table = buffer[: (last_rows[-1] + 1) * width].reshape(-1, width)
            table[: len(last_rows)] = table[last_rows]
        spans[:, SPAN_START] = spans[:, SPAN_END] - 1
        spans[:, SPAN_FIRST_ROW] = np.arange(len(spans))


def _pack_layer(layer: Layer) -> _PackedLayer:
    return _PackedLayer(
        attention_norm=_to_fp32(layer.attention_norm),
        qkv=_pack_matrix(layer.qkv),
        qkv_bias=_to_fp32(layer.qkv_bias),
        qk_norm=_to_fp32(layer.qk_norm),
        out=_pack_matrix(layer.out),
        mlp_norm=_to_fp32(layer.mlp_norm),
        gate_up=_pack_matrix(layer.gate_up),
        down=_pack_matrix(layer.down),
    )


def _pack_matrix(weight: Tensor) -> Array:
    """Pack a matrix into transposed panels of 16 rows, as the bits of fp16. The last panel is padded with zeros."""
    out_width, in_width = weight.shape
    if out_width % LANES:
        weight = torch.cat([weight, weight.new_zeros(-out_width % LANES, in_width)])
    packed = torch.empty(len(weight) // LANES, in_width, LANES, dtype=torch.float16)
    packed.copy_(weight.view(-1, LANES, in_width).transpose(1, 2))
    lowest, highest = weight.aminmax()
    if max(abs(float(lowest)), abs(float(highest))) > torch.finfo(torch.float16).max:
        raise UnsupportedModelError("a weight is beyond the range of fp16")
    return packed.view(torch.int16).flatten().numpy()


def _to_fp32(tensor: Tensor) -> Array:
    return tensor.to(torch.float32, copy=True).numpy()
