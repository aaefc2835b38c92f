"""The forward pass on a CPU, in native kernels. Decoding is bound by reading the weights, so they are 16 bits.

It is batch-invariant: a token's logits are the same bit for bit, whatever else is in its step or was cached.
"""

import platform
import threading
from itertools import chain
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from cachewall_backend.kernels.cpu import rows
from cachewall_backend.kernels.cpu.attention import attend
from cachewall_backend.kernels.cpu.layout import SPAN_END, SPAN_FIRST_ROW, SPAN_START
from cachewall_backend.kernels.cpu.matmul import matmul
from cachewall_backend.kernels.cpu.simd import HAS_AVX512, LANES, Array
from cachewall_backend.memory.store import KVStore, StepAccess
from cachewall_backend.model.architecture import Experts
from cachewall_backend.model.rope import Rope
from cachewall_backend.model.weights import Layer, Weights
from cachewall_backend.runners.base import Limits, Step, StepResult

_KERNEL_LOCK = threading.Lock()  # Numba's simplest thread pool aborts if two threads enter it.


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
    output_norms: Array
    router: Array
    gate_up: Array  # These two have a row for each expert.
    down: Array


class _StepArrays(NamedTuple):
    """A step as the kernels take it. `kernels.cpu.layout` describes the first two."""

    spans: Array
    tables: Array
    rotations: dict[Rope, Array]  # for each token, its cosines and then its sines


class CpuModel:
    """A model whose weights are packed for the CPU kernels."""

    kernels = "numba"
    dtype = torch.float32
    device = torch.device("cpu")

    def __init__(self, weights: Weights) -> None:
        config = weights.config
        widths = (
            config.hidden_size,
            config.intermediate_size,
            config.experts.intermediate_size if config.experts else 0,
        )
        if any(width % LANES for width in widths) or config.kv.head_dim % (2 * LANES):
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
    """Runs steps through the CPU kernels, in four flat buffers that every step reuses."""

    def __init__(self, model: CpuModel, limits: Limits) -> None:
        config = model.config
        self.store = KVStore(config.kv, limits.pages, model.dtype, model.device)
        self._model = model
        self._pools = self.store.data.flatten(1).numpy()  # by layer
        self._threads = min(torch.get_num_threads(), numba.get_num_threads())
        self._shape = np.array([config.query_heads, config.kv.heads, config.kv.head_dim, config.qk_norm], np.int64)
        self._ropes = {
            rope: np.array([rope.frequencies, rope.long_frequencies, rope.amplitudes], np.float32)
            for rope in {layer.rope for layer in config.layers}
        }
        self._qkv_width = config.query_width + config.kv.width

        def new_buffer(*widths: int) -> Array:
            return torch.zeros(limits.step_tokens * max(widths)).numpy()

        self._hidden = new_buffer(config.hidden_size)  # the residual stream
        inner = max(config.intermediate_size, config.experts.intermediate_size if config.experts else 0)
        self._inputs = new_buffer(config.hidden_size, config.query_width, inner)  # of a matmul
        self._projected = new_buffer(self._qkv_width, 2 * inner)  # QKV, or the MLP's gate and up
        self._outputs = new_buffer(config.hidden_size)  # that are not simply added to the residual stream

    def run(self, step: Step) -> StepResult:
        """Compute a step, or raise `OwnershipError` before touching a page."""
        model = self._model
        access = StepAccess(self.store, step.spans)
        arrays = self._step_arrays(access)
        row_count = len(step.tokens)
        self._embed(step)
        with _KERNEL_LOCK:
            for index, (layer, settings) in enumerate(zip(model.layers, model.config.layers, strict=True)):
                pool = self._pools[index]
                access.begin_write(index)
                self._write_kv(layer, pool, arrays, settings.rope, row_count)
                access.end_write()
                if layer is model.layers[-1] and row_count > len(step.spans):
                    self._keep_last_rows(arrays.spans)
                    row_count = len(step.spans)
                self._attend(layer, pool, arrays, settings.window, row_count)
                if model.config.experts and settings.has_experts:
                    self._mix_experts(layer, model.config.experts, row_count)
                else:
                    self._mlp(layer, row_count)
            return StepResult(self._logits(row_count))

    def scratch(self) -> list[Tensor]:
        """Return the buffers that keep something of the last steps."""
        return [torch.from_numpy(buffer) for buffer in (self._hidden, self._inputs, self._projected, self._outputs)]

    def _step_arrays(self, access: StepAccess) -> _StepArrays:
        """Describe the spans and the pages that `access` has checked."""
        spans = []
        tables: list[int] = []
        positions: list[int] = []
        long_rows: list[int] = []
        for span in access.spans:
            spans.append((span.start, span.end, len(positions), len(tables)))
            tables += [ref.page for ref in span.block_table]
            positions += range(span.start, span.end)
            long_rows += [int(span.is_long)] * span.length
        rotations = {}
        for rope, table in self._ropes.items():
            angles = (np.array(positions, np.float32)[:, None] * table[long_rows]).astype(np.float64)
            rotation = np.concatenate([np.cos(angles) * table[2], np.sin(angles) * table[2]], 1)
            rotations[rope] = rotation.astype(np.float32).ravel()
        return _StepArrays(np.array(spans, np.int64), np.array(tables, np.int64), rotations)

    def _embed(self, step: Step) -> None:
        """Look the tokens up in the packed embedding matrix, as the start of the residual stream."""
        hidden_size = self._model.config.hidden_size
        tokens = np.array(step.read_tokens())
        panels = self._model.embedding.view(np.float16).reshape(-1, hidden_size, LANES)
        self._hidden[: len(tokens) * hidden_size] = panels[tokens // LANES, :, tokens % LANES].ravel()
        self._hidden[: len(tokens) * hidden_size] *= np.float32(self._model.config.embedding_scale)

    def _write_kv(self, layer: _PackedLayer, pool: Array, arrays: _StepArrays, rope: Rope, row_count: int) -> None:
        """Compute the queries, keys and values, and write the last two to the pages."""
        config = self._model.config
        rows.rms_norm(self._hidden, 0, layer.attention_norm, config.norm_eps, self._inputs, row_count)
        self._matmul(layer.qkv, self._projected, row_count, config.hidden_size, accumulate=False)
        rows.rotate_and_write(
            self._projected,
            pool,
            arrays.spans,
            arrays.tables,
            self._shape,
            layer.qkv_bias,
            layer.qk_norm,
            arrays.rotations[rope],
            config.norm_eps,
            config.attention_scale,
        )

    def _attend(self, layer: _PackedLayer, pool: Array, arrays: _StepArrays, window: int, row_count: int) -> None:
        """Add the layer's attention to the residual stream."""
        config = self._model.config
        cap = float(config.attention_cap)
        attend(
            self._projected, pool, arrays.spans, arrays.tables, self._inputs, self._shape, window, cap, self._threads
        )
        self._add_output(layer.out, layer.output_norms[0], row_count, config.query_width)

    def _mlp(self, layer: _PackedLayer, row_count: int) -> None:
        """Add the layer's MLP to the residual stream."""
        config = self._model.config
        rows.rms_norm(self._hidden, 0, layer.mlp_norm, config.norm_eps, self._inputs, row_count)
        self._activate(layer.gate_up[0], row_count, config.intermediate_size)
        self._add_output(layer.down[0], layer.output_norms[1], row_count, config.intermediate_size)

    def _mix_experts(self, layer: _PackedLayer, experts: Experts, row_count: int) -> None:
        """Add each token's experts to the residual stream, always in the order of their numbers."""
        config = self._model.config
        width = config.hidden_size
        hidden, inputs, outputs = (
            buffer[: row_count * width].reshape(-1, width) for buffer in (self._hidden, self._inputs, self._outputs)
        )
        rows.rms_norm(self._hidden, 0, layer.mlp_norm, config.norm_eps, self._inputs, row_count)
        normalized = inputs.copy()
        scores = np.empty((row_count, len(layer.router) // width), np.float32)
        self._matmul(layer.router, scores.ravel(), row_count, width, accumulate=False)
        chosen = np.empty((row_count, experts.per_token), np.int64)
        shares = np.empty(chosen.shape, np.float32)
        rows.route(scores, experts.total, experts.normalizes, chosen, shares)
        for expert in np.unique(chosen):
            members, ranks = np.nonzero(chosen == expert)
            inputs[: len(members)] = normalized[members]
            self._activate(layer.gate_up[expert], len(members), experts.intermediate_size)
            self._matmul(layer.down[expert], self._outputs, len(members), experts.intermediate_size, accumulate=False)
            hidden[members] += outputs[: len(members)] * shares[members, ranks, None]
        normalized.fill(0)

    def _activate(self, gate_up: Array, row_count: int, inner_width: int) -> None:
        """Replace the rows in `_inputs` with the activations inside an MLP."""
        config = self._model.config
        self._matmul(gate_up, self._projected, row_count, config.hidden_size, accumulate=False)
        rows.activate(self._projected, self._inputs, row_count, inner_width, config.gelu)

    def _add_output(self, weight: Array, norm: Array, row_count: int, in_width: int) -> None:
        """Multiply the rows in `_inputs` by a weight, and add that to the residual stream."""
        config = self._model.config
        if not config.output_norms:
            self._matmul(weight, self._hidden, row_count, in_width, accumulate=True)
            return
        self._matmul(weight, self._outputs, row_count, in_width, accumulate=False)
        rows.rms_norm(self._outputs, 0, norm, config.norm_eps, self._outputs, row_count)
        self._hidden[: row_count * config.hidden_size] += self._outputs[: row_count * config.hidden_size]

    def _logits(self, row_count: int) -> Tensor:
        model = self._model
        config = model.config
        rows.rms_norm(self._hidden, 0, model.norm, config.norm_eps, self._inputs, row_count)
        padded_vocab_size = len(model.head) // config.hidden_size
        logits = np.empty(row_count * padded_vocab_size, np.float32)
        self._matmul(model.head, logits, row_count, config.hidden_size, accumulate=False)
        if config.logit_cap:
            rows.cap_in_place(logits, config.logit_cap)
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
        output_norms=_to_fp32(layer.output_norms),
        router=_pack_matrix(layer.router) if len(layer.router) else np.zeros(0, np.int16),
        gate_up=_pack_matrix(layer.gate_up.flatten(0, 1)).reshape(len(layer.gate_up), -1),
        down=_pack_matrix(layer.down.flatten(0, 1)).reshape(len(layer.down), -1),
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
