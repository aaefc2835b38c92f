"""The forward pass on a GPU: Triton kernels, each of whose sums has a fixed order, and CUDA graphs for decoding."""

from bisect import bisect_left
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding
from triton import cdiv, next_power_of_2

from cachewall_backend.kernels.attention import capped
from cachewall_backend.kernels.gpu import attention, pages, rows
from cachewall_backend.kernels.gpu.matmul import expert_matmul, matmul, tiles_by_expert
from cachewall_backend.memory.stamps import write_violations
from cachewall_backend.memory.store import OwnershipError
from cachewall_backend.model.architecture import Experts
from cachewall_backend.model.weights import Layer
from cachewall_backend.runners.base import Limits, Step, StepResult
from cachewall_backend.runners.gpu_store import GpuKVStore, StepBuffer
from cachewall_backend.runners.plain import PlainModel

_TILE_VALUES = 8192  # in a tile of queries or of keys, at most
_MAX_TILE_ROWS = 64
_MAX_HEAD_DIM = 256
_ROW_BLOCK = 1024
_NO_WINDOW = 2**30


class StepSize(NamedTuple):
    """The size of a step that is loaded on the device, padding included."""

    spans: int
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
        if config.kv.head_dim % 32 or config.kv.head_dim > _MAX_HEAD_DIM or group_size > _tile_rows(config.kv.head_dim):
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
        if device.type == "cuda":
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
        tile_tokens = _tile_rows(self._model.config.kv.head_dim) // self._group_size
        tiles = self.inputs.load(step, tile_tokens, padded_spans)
        padding = max(0, padded_spans - len(step.spans))
        return StepSize(spans=len(step.spans) + padding, rows=len(step.tokens) + padding, tiles=tiles)

    def attend(self, qkv: Tensor, pool: Tensor, size: StepSize, window: int = 0) -> Tensor:
        """Return one layer's attention for the loaded step."""
        config = self._model.config
        head_dim = config.kv.head_dim
        out = qkv.new_zeros(size.rows, config.query_width)
        attention.attend[size.tiles, config.kv.heads](
            qkv=qkv,
            pool=pool,
            out=out,
            spans=self.inputs.spans,
            tiles=self.inputs.tiles,
            tables=self.inputs.tables,
            stamps=self.store.stamps,
            faults=self._faults,
            pool_pages=self.store.page_count,
            window=window or _NO_WINDOW,
            scale=config.attention_scale,
            HEADS=config.query_heads,
            KV_HEADS=config.kv.heads,
            DIM=head_dim,
            PADDED_DIM=next_power_of_2(head_dim),
            QUERIES=_tile_rows(head_dim),
            KEYS=_tile_rows(head_dim),
            CAP=float(config.attention_cap),
            num_warps=4,
            num_stages=2,
        )
        return out

    def _forward(self, size: StepSize) -> Tensor:
        """Run the loaded step, and return the logits after each span's last token."""
        model = self._model
        config = model.config
        inputs = self.inputs
        self._faults.zero_()
        hidden = embedding(inputs.tokens[: size.rows], model.embedding) * config.embedding_scale
        for layer, settings, pool in zip(model.layers, config.layers, self.store.data, strict=True):
            qkv = matmul(self._rms_norm(hidden, layer.attention_norm), layer.qkv)
            self._rotate_and_write(qkv, pool, layer, model.ropes[settings.rope])
            self._add(hidden, matmul(self.attend(qkv, pool, size, settings.window), layer.out), layer.output_norms[0])
            normalized = self._rms_norm(hidden, layer.mlp_norm)
            if config.experts and settings.has_experts:
                self._add_experts(hidden, normalized, layer, config.experts)
            else:
                activated = self._activate(matmul(normalized, layer.gate_up[0]))
                self._add(hidden, matmul(activated, layer.down[0]), layer.output_norms[1])
        pages.stamp_written[(size.rows,)](
            inputs.spans, inputs.row_spans, inputs.tables, self.store.stamps, self._faults
        )
        if size.rows != size.spans:
            hidden = hidden.index_select(0, inputs.last_rows[: size.spans])
        return capped(matmul(self._rms_norm(hidden, model.norm), model.head), config.logit_cap)

    def _rotate_and_write(self, qkv: Tensor, pool: Tensor, layer: Layer, rope: Tensor) -> None:
        config = self._model.config
        pages.rotate_and_write[(len(qkv),)](
            qkv=qkv,
            pool=pool,
            spans=self.inputs.spans,
            row_spans=self.inputs.row_spans,
            tables=self.inputs.tables,
            stamps=self.store.stamps,
            faults=self._faults,
            rope=rope,
            bias=layer.qkv_bias,
            qk_norm=layer.qk_norm,
            pool_pages=self.store.page_count,
            eps=config.norm_eps,
            HEADS=config.query_heads,
            KV_HEADS=config.kv.heads,
            DIM=config.kv.head_dim,
            PADDED_DIM=next_power_of_2(config.kv.head_dim),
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

    def _add(self, hidden: Tensor, output: Tensor, norm: Tensor) -> None:
        hidden += self._rms_norm(output, norm) if self._model.config.output_norms else output

    def _activate(self, gate_up: Tensor) -> Tensor:
        width = gate_up.shape[1] // 2
        out = gate_up.new_empty(len(gate_up), width)
        rows.activate[len(gate_up), cdiv(width, _ROW_BLOCK)](gate_up, out, width, _ROW_BLOCK, self._model.config.gelu)
        return out

    def _add_experts(self, hidden: Tensor, normalized: Tensor, layer: Layer, experts: Experts) -> None:
        row_count, width = hidden.shape
        chosen = hidden.new_zeros(row_count, experts.per_token, dtype=torch.int64)
        shares = hidden.new_zeros(row_count, experts.per_token, dtype=torch.float32)
        scores = matmul(normalized, layer.router)
        block = next_power_of_2(experts.total)
        rows.route[(row_count,)](scores, chosen, shares, experts.total, block, experts.per_token, experts.normalizes)
        tiles = tiles_by_expert(chosen, experts.total)
        outputs = expert_matmul(self._activate(expert_matmul(normalized, layer.gate_up, tiles)), layer.down, tiles)
        rows.add_experts[row_count, cdiv(width, _ROW_BLOCK)](
            hidden, outputs, shares, width, _ROW_BLOCK, experts.per_token
        )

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


def _tile_rows(head_dim: int) -> int:
    """Return how many queries, and how many keys, a tile of attention has."""
    return min(_MAX_TILE_ROWS, _TILE_VALUES // int(next_power_of_2(head_dim)))
