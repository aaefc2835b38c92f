"""The forward pass on a GPU: cuBLAS for the matrix products, Triton for the rest, and CUDA graphs for decoding."""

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
from cachewall_backend.runners.base import Limits, Step, StepResult
from cachewall_backend.runners.gpu_store import GpuKVStore, StepBuffer
from cachewall_backend.runners.plain import PlainModel

_TILE_KEYS = 64
_PREFILL_TILE_QUERIES = 64
_MIN_TILE_QUERIES = 16
_MAX_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 4
_INTERPRETER_PROCESSORS = 4  # assumed where there is no GPU
_SILU_BLOCK = 1024


class StepSize(NamedTuple):
    """The size of a step that is loaded on the device, padding included."""

    spans: int
    decode_spans: int  # those of one token, which come first
    rows: int
    tiles: int


class _Graph(NamedTuple):
    """A captured decode step, and the tensor that its replay leaves the logits in."""

    graph: torch.cuda.CUDAGraph
    logits: Tensor


class GpuModel:
    """A model on the Triton kernels. It shares its weights with the plain model, against which it is checked."""

    kernels = "triton"

    def __init__(self, plain: PlainModel) -> None:
        config = plain.config
        group_size = config.query_heads // config.kv.heads
        if config.kv.head_dim not in (32, 64, 128, 256) or group_size > _PREFILL_TILE_QUERIES:
            raise ValueError(f"there is no kernel for heads of {config.kv.head_dim} in these groups")
        self.plain = plain
        self.config = config
        self.dtype = plain.dtype
        self.device = plain.device

    def runner(self, limits: Limits) -> "GpuRunner":
        """Allocate a KV store and capture the CUDA graphs for steps of these sizes."""
        return GpuRunner(self.plain, limits)

    def weights(self) -> list[Tensor]:
        """Return every weight, without a copy, so that it can be wiped."""
        return self.plain.weights()


class GpuRunner:
    """Runs steps through the Triton kernels. A step that only decodes is padded to the size of a CUDA graph."""

    def __init__(self, model: PlainModel, limits: Limits) -> None:
        config = model.config
        device = model.device
        self.store = GpuKVStore(config.kv, limits.pages, model.dtype, device)
        self.inputs = StepBuffer(limits, device)
        self._model = model
        self._group_size = config.query_heads // config.kv.heads
        self._faults = torch.zeros(limits.sequences, dtype=torch.int32, device=device)
        batch_sizes = (1, 2, 4, *range(8, limits.sequences + 8, 8))
        self._batch_sizes = sorted({min(size, limits.sequences) for size in batch_sizes})
        self._graphs: dict[int, _Graph] = {}  # by batch size
        self._processors = _INTERPRETER_PROCESSORS
        if device.type == "cuda":
            self._processors = torch.cuda.get_device_properties(device).multi_processor_count
            self._capture_graphs()

    def run(self, step: Step) -> StepResult:
        """Compute a step. The kernels check every page, so the host checks only what no single program can see."""
        reasons = write_violations(step.spans)
        if reasons:
            raise OwnershipError(reasons)
        span_count = len(step.spans)
        padded_spans = 0
        if len(step.tokens) == span_count:  # Every span decodes.
            padded_spans = self._batch_sizes[bisect_left(self._batch_sizes, span_count)]
        size = self.load(step, padded_spans)
        if padded_spans in self._graphs:
            graph, logits = self._graphs[padded_spans]
            graph.replay()
        else:
            logits = self._forward(size)
        return StepResult(logits[:span_count], self._faults[:span_count])

    def scratch(self) -> list[Tensor]:
        """Return the buffers that keep something of the last steps."""
        return [*self.inputs.buffers, *(graph.logits for graph in self._graphs.values())]

    def load(self, step: Step, padded_spans: int) -> StepSize:
        """Copy a step's description to the device, with empty spans added to make at least `padded_spans`."""
        tiles = self.inputs.load(step, _PREFILL_TILE_QUERIES // self._group_size, padded_spans)
        padding = max(0, padded_spans - len(step.spans))
        decode_spans = 0
        for span in step.spans:
            if span.length > 1:
                break
            decode_spans += 1
        return StepSize(
            spans=len(step.spans) + padding,
            decode_spans=decode_spans + padding,
            rows=len(step.tokens) + padding,
            tiles=tiles,
        )

    def attend(self, qkv: Tensor, pool: Tensor, size: StepSize) -> Tensor:
        """Return one layer's attention for the loaded step, with one launch for decoding and one for prefill."""
        config = self._model.config
        inputs = self.inputs
        head_dim = config.kv.head_dim
        decode_tiles = size.decode_spans
        decode_splits = self._decode_splits(decode_tiles)
        out = qkv.new_zeros(size.rows, config.query_width)
        partial_count = max(1, decode_tiles) * config.query_heads * decode_splits
        partials = qkv.new_empty(partial_count * (head_dim + attention.PARTIAL_PADDING.value), dtype=torch.float32)

        def launch(*, first_tile: int, tile_count: int, tile_queries: int, splits: int) -> None:
            attention.attend[tile_count, config.kv.heads, splits](
                qkv=qkv,
                pool=pool,
                out=out,
                partials=partials,
                spans=inputs.spans,
                tiles=inputs.tiles,
                tables=inputs.tables,
                stamps=self.store.stamps,
                faults=self._faults,
                pool_pages=self.store.page_count,
                first_tile=first_tile,
                scale=math.log2(math.e) / math.sqrt(head_dim),
                HEADS=config.query_heads,
                KV_HEADS=config.kv.heads,
                DIM=head_dim,
                QUERIES=tile_queries,
                KEYS=_TILE_KEYS,
                SPLITS=splits,
                num_warps=4,
                num_stages=2,
            )

        if decode_tiles:
            tile_queries = max(_MIN_TILE_QUERIES, next_power_of_2(self._group_size))
            launch(first_tile=0, tile_count=decode_tiles, tile_queries=tile_queries, splits=decode_splits)
        prefill_tiles = size.tiles - decode_tiles
        if prefill_tiles:
            launch(first_tile=decode_tiles, tile_count=prefill_tiles, tile_queries=_PREFILL_TILE_QUERIES, splits=1)
        if decode_tiles and decode_splits > 1:
            attention.merge[(decode_tiles * config.query_heads,)](partials, out, head_dim, decode_splits)
        return out

    def _decode_splits(self, decode_tiles: int) -> int:
        """Return among how many programs each decoding token's context is split, so as to keep the GPU full."""
        unsplit_programs = max(1, decode_tiles * self._model.config.kv.heads)
        splits: int = next_power_of_2(max(1, _PROGRAMS_PER_PROCESSOR * self._processors // unsplit_programs))
        return min(_MAX_SPLITS, splits)

    def _forward(self, size: StepSize) -> Tensor:
        """Run the loaded step, and return the logits after each span's last token."""
        model = self._model
        inputs = self.inputs
        self._faults.zero_()
        hidden = embedding(inputs.tokens[: size.rows], model.embedding)
        for layer, pool in zip(model.layers, self.store.data, strict=True):
            qkv_bias = layer.qkv_bias if model.config.qkv_bias else None
            qkv = linear(self._rms_norm(hidden, layer.attention_norm), layer.qkv, qkv_bias)
            self._rotate_and_write(qkv, pool, layer)
            hidden.addmm_(self.attend(qkv, pool, size), layer.out.T)
            self._add_mlp(hidden, layer)
        pages.stamp_written[(size.rows,)](
            inputs.spans, inputs.row_spans, inputs.tables, self.store.stamps, self._faults
        )
        if size.rows != size.spans:
            hidden = hidden.index_select(0, inputs.last_rows[: size.spans])
        return linear(self._rms_norm(hidden, model.norm), model.head)

    def _rotate_and_write(self, qkv: Tensor, pool: Tensor, layer: Layer) -> None:
        config = self._model.config
        pages.rotate_and_write[(len(qkv),)](
            qkv=qkv,
            pool=pool,
            spans=self.inputs.spans,
            row_spans=self.inputs.row_spans,
            tables=self.inputs.tables,
            stamps=self.store.stamps,
            faults=self._faults,
            frequencies=self._model.rope_frequencies,
            qk_norm=layer.qk_norm,
            pool_pages=self.store.page_count,
            eps=config.norm_eps,
            HEADS=config.query_heads,
            KV_HEADS=config.kv.heads,
            DIM=config.kv.head_dim,
            PADDED_HEADS=next_power_of_2(qkv.shape[1] // config.kv.head_dim),
            QK_NORM=config.qk_norm,
            num_warps=8,
        )

    def _rms_norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        out = torch.empty_like(hidden)
        width = len(weight)
        eps = self._model.config.norm_eps
        rows.rms_norm[(len(hidden),)](hidden, weight, out, eps, width, next_power_of_2(width), num_warps=8)
        return out

    def _add_mlp(self, hidden: Tensor, layer: Layer) -> None:
        gate_up = linear(self._rms_norm(hidden, layer.mlp_norm), layer.gate_up)
        width = gate_up.shape[1] // 2
        activated = gate_up.new_empty(len(gate_up), width)
        rows.silu_and_multiply[len(gate_up), cdiv(width, _SILU_BLOCK)](gate_up, activated, width, _SILU_BLOCK)
        hidden.addmm_(activated, layer.down.T)

    @torch.inference_mode()
    def _capture_graphs(self) -> None:
        """Capture a CUDA graph for each batch size, over spans that are all padding, so that no page is touched.

        The largest goes first, and the others reuse its memory.
        """
        memory_pool = torch.cuda.graph_pool_handle()
        for batch_size in reversed(self._batch_sizes):
            size = self.load(Step([], []), batch_size)
            graph = torch.cuda.CUDAGraph()
            self._forward(size)  # which compiles the kernels
            torch.cuda.synchronize()
            with torch.cuda.graph(graph, pool=memory_pool):
                logits = self._forward(size)
            self._graphs[batch_size] = _Graph(graph, logits)
