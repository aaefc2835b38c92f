"""The forward pass on a GPU: cuBLAS for the products, Triton for the rest, and CUDA graphs for decoding."""

import math
from bisect import bisect_left
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear
from triton import cdiv, next_power_of_2

from cachewall_backend.kernels.gpu import attention, pages, rows
from cachewall_backend.memory.stamps import write_violations
from cachewall_backend.memory.store import OwnershipError
from cachewall_backend.model.weights import Layer
from cachewall_backend.runners.base import Limits, Result, Step
from cachewall_backend.runners.gpu_pages import DevicePages, StepBuffer
from cachewall_backend.runners.plain import PlainModel

_KEYS = 64
_CHUNK_QUERIES = 64
_MAX_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 4


class Extent(NamedTuple):
    spans: int
    singles: int  # spans of one token, which come first
    rows: int
    tiles: int


class GpuModel:
    """It shares its weights with the plain model, against which it is checked."""

    kernels = "triton"

    def __init__(self, plain: PlainModel) -> None:
        config = plain.config
        if config.kv.head_dim not in (32, 64, 128, 256) or config.query_heads // config.kv.heads > _CHUNK_QUERIES:
            raise ValueError(f"there is no kernel for heads of {config.kv.head_dim} in these groups")
        self.plain = plain
        self.config, self.dtype, self.device = config, plain.dtype, plain.device

    def runner(self, limits: Limits) -> "GpuRunner":
        return GpuRunner(self.plain, limits)

    def weights(self) -> list[Tensor]:
        return self.plain.weights()


class GpuRunner:
    def __init__(self, model: PlainModel, limits: Limits) -> None:
        config, device = model.config, model.device
        self.store = DevicePages(config.kv, limits.pages, model.dtype, device)
        self.inputs = StepBuffer(limits, device)
        self._model = model
        self._group = config.query_heads // config.kv.heads
        self._processors = (
            torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4
        )
        self._faults = torch.zeros(limits.sequences, dtype=torch.int32, device=device)
        self._batch_sizes = sorted(
            {min(size, limits.sequences) for size in (1, 2, 4, *range(8, limits.sequences + 8, 8))}
        )
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        if device.type == "cuda":
            self._capture()

    def run(self, step: Step) -> Result:
        """The kernels check every page. The host checks only what no single program can see."""
        if reasons := write_violations(step.spans):
            raise OwnershipError(reasons)
        count = len(step.spans)
        if len(step.tokens) == count:
            size = self._batch_sizes[bisect_left(self._batch_sizes, count)]
            extent = self.load(step, size)
            if size in self._graphs:
                graph, logits = self._graphs[size]
                graph.replay()
                return Result(logits[:count], self._faults[:count])
        else:
            extent = self.load(step, 0)
        return Result(self._forward(extent)[:count], self._faults[:count])

    def scratch(self) -> list[Tensor]:
        return [*self.inputs.buffers, *(logits for _, logits in self._graphs.values())]

    def load(self, step: Step, padded_spans: int) -> Extent:
        tiles, padding = (
            self.inputs.load(step, _CHUNK_QUERIES // self._group, padded_spans),
            max(0, padded_spans - len(step.spans)),
        )
        singles = next((i for i, span in enumerate(step.spans) if span.end - span.start > 1), len(step.spans))
        return Extent(len(step.spans) + padding, singles + padding, len(step.tokens) + padding, tiles)

    def attend(self, qkv: Tensor, pool: Tensor, extent: Extent) -> Tensor:
        config, inputs = self._model.config, self.inputs
        heads, dim = (config.query_heads, config.kv.heads), config.kv.head_dim
        out = qkv.new_zeros(extent.rows, config.query_width)
        wanted = _PROGRAMS_PER_PROCESSOR * self._processors // max(1, extent.singles * config.kv.heads)
        splits = min(_MAX_SPLITS, next_power_of_2(max(1, wanted)))
        partials = qkv.new_empty(max(1, extent.singles) * config.query_heads * splits * (dim + 16), dtype=torch.float32)
        arrays = qkv, pool, out, partials, inputs.spans, inputs.tiles, inputs.tables, self.store.stamps, self._faults
        for first, tiles, queries, parts in (
            (0, extent.singles, max(16, next_power_of_2(self._group)), splits),
            (extent.singles, extent.tiles - extent.singles, _CHUNK_QUERIES, 1),
        ):
            if tiles:
                scalars = self.store.count, first, math.log2(math.e) / math.sqrt(dim)
                attention.attend[tiles, config.kv.heads, parts](
                    *arrays, *scalars, *heads, dim, queries, _KEYS, parts, num_warps=4, num_stages=2
                )
        if extent.singles and splits > 1:
            attention.merge[(extent.singles * config.query_heads,)](partials, out, dim, splits)
        return out

    def _forward(self, extent: Extent) -> Tensor:
        model, inputs = self._model, self.inputs
        self._faults.zero_()
        hidden = embedding(inputs.tokens[: extent.rows], model.embedding)
        for layer, pool in zip(model.layers, self.store.data, strict=True):
            qkv = linear(
                self._norm(hidden, layer.attention_norm), layer.qkv, layer.qkv_bias if model.config.qkv_bias else None
            )
            self._write(qkv, pool, layer)
            hidden.addmm_(self.attend(qkv, pool, extent), layer.out.T)
            hidden.addmm_(self._gate(linear(self._norm(hidden, layer.mlp_norm), layer.gate_up)), layer.down.T)
        pages.stamp_written[(extent.rows,)](
            inputs.spans, inputs.row_spans, inputs.tables, self.store.stamps, self._faults
        )
        last = hidden if extent.rows == extent.spans else hidden.index_select(0, inputs.last_rows[: extent.spans])
        return linear(self._norm(last, model.norm), model.head)

    def _write(self, qkv: Tensor, pool: Tensor, layer: Layer) -> None:
        config, inputs, store = self._model.config, self.inputs, self.store
        arrays = (
            qkv,
            pool,
            inputs.spans,
            inputs.row_spans,
            inputs.tables,
            store.stamps,
            self._faults,
            self._model.frequencies,
            layer.qk_norm,
        )
        shape = (
            config.query_heads,
            config.kv.heads,
            config.kv.head_dim,
            next_power_of_2(qkv.shape[1] // config.kv.head_dim),
        )
        pages.rotate_and_write[(len(qkv),)](*arrays, store.count, config.norm_eps, *shape, config.qk_norm, num_warps=8)

    def _norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        out, width = torch.empty_like(hidden), len(weight)
        rows.norm[(len(hidden),)](
            hidden, weight, out, self._model.config.norm_eps, width, next_power_of_2(width), num_warps=8
        )
        return out

    def _gate(self, gate_up: Tensor) -> Tensor:
        width = gate_up.shape[1] // 2
        out = gate_up.new_empty(len(gate_up), width)
        rows.gate[len(out), cdiv(width, 1024)](gate_up, out, width, 1024)
        return out

    @torch.inference_mode()
    def _capture(self) -> None:
        """Over spans that are all padding, so no page is touched. The largest goes first, and lends its memory."""
        memory = torch.cuda.graph_pool_handle()
        for size in reversed(self._batch_sizes):
            extent, graph = self.load(Step([], []), size), torch.cuda.CUDAGraph()
            self._forward(extent)  # which compiles the kernels
            torch.cuda.synchronize()
            with torch.cuda.graph(graph, pool=memory):
                logits = self._forward(extent)
            self._graphs[size] = graph, logits
