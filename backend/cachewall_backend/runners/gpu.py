"""The forward pass on a GPU: Triton kernels, each of whose sums has a fixed order, and CUDA graphs for decoding."""

from bisect import bisect_left
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from cachewall_backend.kernels.attention import capped
from cachewall_backend.kernels.gpu import attention, pages, rows
from cachewall_backend.kernels.gpu.matmul import expert_matmul, matmul, tiles_by_expert
from cachewall_backend.kernels.gpu.weights import embed
from cachewall_backend.memory.stamps import write_violations
from cachewall_backend.memory.store import OwnershipError
from cachewall_backend.model.architecture import Experts, ModelConfig
from cachewall_backend.model.quantization import Matrix
from cachewall_backend.model.weights import Layer
from cachewall_backend.runners.base import Limits, Step, StepResult
from cachewall_backend.runners.gpu_store import GpuKVStore, StepBuffer
from cachewall_backend.runners.plain import PlainModel

_BLOCK_PAGES = 512  # that one program checks or stamps at once
_ROTATED_VALUES = 2048  # by one program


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

    def __init__(self, plain: PlainModel, *, graphs: bool = True) -> None:
        config = plain.config
        if not attention.has_kernel(_heads_of(config)):
            group_size = config.query_heads // config.kv.heads
            raise ValueError(f"there is no kernel for heads of {config.kv.head_dim} in groups of {group_size}")
        self._has_graphs = graphs
        self.plain = plain
        self.config = config
        self.dtype = plain.dtype
        self.device = plain.device

    def runner(self, limits: Limits) -> "GpuRunner":
        """Allocate a KV store and capture the CUDA graphs for steps of these sizes."""
        return GpuRunner(self.plain, limits, graphs=self._has_graphs)

    def weights(self) -> list[Tensor]:
        """Return every weight, without a copy, so that it can be wiped."""
        return self.plain.weights()


class GpuRunner:
    """Runs steps through the Triton kernels. A step that only decodes is padded to the size of a CUDA graph."""

    def __init__(self, model: PlainModel, limits: Limits, *, graphs: bool = True) -> None:
        config = model.config
        device = model.device
        self.store = GpuKVStore(config.kv, limits.pages, model.dtype, device)
        self.inputs = StepBuffer(limits, device)
        self._model = model
        self._max_tokens = limits.sequence_tokens
        self._heads = _heads_of(config)
        self._partials = attention.allocate_partials(self._heads, limits.sequences, limits.sequence_tokens, device)
        self._faults = torch.zeros(limits.sequences, dtype=torch.int32, device=device)
        batch_sizes = (1, 2, 4, *range(8, limits.sequences + 8, 8))
        self._batch_sizes = sorted({min(size, limits.sequences) for size in batch_sizes})
        self._graphs: dict[int, _Graph] = {}  # by batch size
        if graphs and device.type == "cuda":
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
        return [*self.inputs.buffers, self._partials, *(graph.logits for graph in self._graphs.values())]

    def load(self, step: Step, padded_spans: int) -> StepSize:
        """Copy a step's description to the device, with empty spans added to make at least `padded_spans`."""
        tile_tokens = attention.tile_tokens(self._heads)
        tiles = self.inputs.load(step, tile_tokens, padded_spans)
        padding = max(0, padded_spans - len(step.spans))
        return StepSize(spans=len(step.spans) + padding, rows=len(step.tokens) + padding, tiles=tiles)

    def check_pages(self, size: StepSize) -> None:
        """Check the loaded step's pages against their stamps. The other kernels skip a span that this refuses."""
        inputs = self.inputs
        store = self.store
        pages.check_pages[(size.spans,)](
            inputs.spans, inputs.tables, store.stamps, self._faults, store.page_count, self._max_tokens, _BLOCK_PAGES
        )

    def attend(self, qkv: Tensor, pool: Tensor, size: StepSize, window: int = 0) -> Tensor:
        """Return one layer's attention for the loaded and checked step."""
        inputs = self.inputs
        records = attention.StepRecords(inputs.spans, inputs.tiles, inputs.tables, self._faults, size.spans, size.tiles)
        return attention.attend(self._heads, qkv, pool, records, self._partials, window)

    def stamp_pages(self, size: StepSize) -> None:
        """Stamp the pages that the loaded step has written in every layer."""
        inputs = self.inputs
        pages.stamp_written[(size.spans,)](inputs.spans, inputs.tables, self.store.stamps, self._faults, _BLOCK_PAGES)

    def _forward(self, size: StepSize) -> Tensor:
        """Run the loaded step, and return the logits after each span's last token."""
        model = self._model
        config = model.config
        inputs = self.inputs
        self.check_pages(size)
        hidden = embed(inputs.tokens[: size.rows], model.embedding, config.embedding_scale, model.dtype)
        for layer, settings, pool in zip(model.layers, config.layers, self.store.data, strict=True):
            qkv = matmul(self._rms_norm(hidden, layer.attention_norm), layer.qkv)
            self.rotate_and_write(qkv, pool, layer, model.ropes[settings.rope])
            self._add_product(hidden, self.attend(qkv, pool, size, settings.window), layer.out, layer.output_norms[0])
            normalized = self._rms_norm(hidden, layer.mlp_norm)
            if config.experts and settings.has_experts:
                self._add_experts(hidden, normalized, layer, config.experts)
            else:
                activated = rows.activated(matmul(normalized, layer.gate_up[0]), config.gelu)
                self._add_product(hidden, activated, layer.down[0], layer.output_norms[1])
        self.stamp_pages(size)
        if size.rows != size.spans:
            hidden = hidden.index_select(0, inputs.last_rows[: size.spans])
        return capped(matmul(self._rms_norm(hidden, model.norm), model.head), config.logit_cap)

    def rotate_and_write(self, qkv: Tensor, pool: Tensor, layer: Layer, rope: Tensor) -> None:
        """Finish the loaded and checked step's queries in place, and write its keys and values to one layer."""
        config = self._model.config
        padded_dim = next_power_of_2(config.kv.head_dim)
        block_heads = _ROTATED_VALUES // padded_dim
        pages.rotate_and_write[(cdiv(qkv.numel(), block_heads * config.kv.head_dim),)](
            qkv=qkv,
            pool=pool,
            spans=self.inputs.spans,
            row_spans=self.inputs.row_spans,
            tables=self.inputs.tables,
            faults=self._faults,
            rope=rope,
            bias=layer.qkv_bias,
            qk_norm=layer.qk_norm,
            row_count=len(qkv),
            eps=config.norm_eps,
            HEADS=config.query_heads,
            KV_HEADS=config.kv.heads,
            DIM=config.kv.head_dim,
            PADDED_DIM=padded_dim,
            BLOCK_HEADS=block_heads,
            QK_NORM=config.qk_norm,
            num_warps=8,
            maxnreg=128,  # Left to itself, the ptxas of Triton 3.6 takes too few registers and spills.
            enable_fp_fusion=False,  # or a head's rounding could depend on its place in the block
        )

    def _rms_norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return rows.normalized(hidden, weight, self._model.config.norm_eps)

    def _add_product(self, hidden: Tensor, inputs: Tensor, weight: Matrix, norm: Tensor) -> None:
        if self._model.config.output_norms:
            hidden += self._rms_norm(matmul(inputs, weight), norm)
        else:
            matmul(inputs, weight, add_to=hidden)

    def _add_experts(self, hidden: Tensor, normalized: Tensor, layer: Layer, experts: Experts) -> None:
        chosen, shares = rows.choose_experts(matmul(normalized, layer.router), experts.per_token, experts.normalizes)
        tiles = tiles_by_expert(chosen, experts.total)
        activated = rows.activated(expert_matmul(normalized, layer.gate_up, tiles), self._model.config.gelu)
        rows.add_by_shares(hidden, expert_matmul(activated, layer.down, tiles), shares)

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


def _heads_of(config: ModelConfig) -> attention.Heads:
    _, kv_heads, head_dim = config.kv
    return attention.Heads(config.query_heads, kv_heads, head_dim, config.attention_scale, config.attention_cap)
