"""The forward pass on a CPU, in native kernels.

It is batch-invariant: a token's logits are the same bit for bit, whatever else is in its step or was cached.
"""

import platform
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from cachewall_backend.errors import InvariantError
from cachewall_backend.kernels.cpu.layout import LANES, SPAN
from cachewall_backend.kernels.cpu.rows import route
from cachewall_backend.kernels.cpu.threads import address_of, run_operations
from cachewall_backend.memory.store import KVStore, StepAccess
from cachewall_backend.model.architecture import Experts
from cachewall_backend.model.weights import Weights
from cachewall_backend.runners.base import Limits, Step, StepResult
from cachewall_backend.runners.cpu_operations import Buffers, OperationBuilder, Operations, join
from cachewall_backend.runners.cpu_weights import PackedLayer, PackedWeights, UnsupportedModelError


class CpuModel:
    """A model whose weights are packed for the CPU kernels."""

    kernels = "numba"
    dtype = torch.float32
    device = torch.device("cpu")

    def __init__(self, weights: Weights) -> None:
        config = weights.config
        expert_width = config.experts.intermediate_size if config.experts else 0
        widths = (config.hidden_size, config.intermediate_size, expert_width, config.kv.head_dim // 2)
        if any(width % LANES for width in widths):
            raise UnsupportedModelError(f"its sizes are not multiples of {LANES}")
        if torch.backends.cpu.get_cpu_capability() in ("DEFAULT", "NO AVX") and "x86" in platform.machine():
            raise UnsupportedModelError("this processor has no AVX2")
        self.config = config
        self.packed = PackedWeights(weights)

    def runner(self, limits: Limits) -> "CpuRunner":
        """Allocate a KV store and the buffers for steps of these sizes."""
        return CpuRunner(self, limits)

    def weights(self) -> list[Tensor]:
        """Return every weight, without a copy, so that it can be wiped."""
        return self.packed.tensors


class _Mixture(NamedTuple):
    """A layer's experts."""

    routing: Operations  # which leaves the normalized rows in `inputs`, and their scores in `scores`
    experts: list[Operations]


class _Stage(NamedTuple):
    """Operations that run with no return to Python, and the experts that come after them, if any."""

    operations: Operations
    mixture: _Mixture | None = None


class CpuRunner:
    """Runs steps through the CPU kernels."""

    def __init__(self, model: CpuModel, limits: Limits) -> None:
        config = model.config
        self.store = KVStore(config.kv, limits.pages, model.dtype, model.device)
        self._config = config
        self._limits = limits
        self._weights = model.packed
        self._threads = min(torch.get_num_threads(), numba.get_num_threads())
        self._buffers = Buffers(config, model.packed, limits, self._threads)
        self._step_fields: list[int] = []  # those of `STEP` after the number of rows
        self._builder = OperationBuilder(config, self._buffers)
        self._all_rows, self._last_rows = self._list_stages()
        joined = _Stage(join(self._all_rows[-1].operations, self._last_rows[0].operations), self._last_rows[0].mixture)
        self._decoding = [*self._all_rows[:-1], joined, *self._last_rows[1:]]

    def run(self, step: Step) -> StepResult:
        """Compute a step, or raise `OwnershipError` before touching a page."""
        access = StepAccess(self.store, step.spans)
        tokens = array("q", step.read_tokens())
        self._check_bounds(access, tokens)
        spans, tables = _describe(access)
        span_count = len(step.spans)
        self._step_fields = [span_count, address_of(spans), address_of(tables), address_of(tokens)]
        if len(step.tokens) == span_count:
            self._run_stages(self._decoding, span_count)
        else:
            self._run_stages(self._all_rows, len(step.tokens))
            self._keep_last_rows(np.frombuffer(spans, SPAN))
            self._run_stages(self._last_rows, span_count)
        access.record_written()
        return StepResult(torch.from_numpy(self._buffers.logits[:span_count, : self._config.vocab_size]))

    def scratch(self) -> list[Tensor]:
        """Return the buffers that keep something of the last steps."""
        return [torch.from_numpy(buffer) for buffer in self._buffers.all]

    def _list_stages(self) -> tuple[list[_Stage], list[_Stage]]:
        """Return the stages up to the last layer's keys and values, and the rest, which only last tokens need."""
        builder = self._builder
        all_rows: list[_Stage] = []
        stages: list[_Stage] = []
        pending = [builder.start(self._weights.embedding)]
        pools = self.store.data.numpy()
        for layer, settings, pool in zip(self._weights.layers, self._config.layers, pools, strict=True):
            pending.append(builder.write_kv(layer, settings, pool))
            if layer is self._weights.layers[-1]:
                all_rows = [*stages, _Stage(join(*pending))]
                stages, pending = [], []
            pending.append(builder.attend(layer, settings, pool))
            mixture = self._mixture(layer)
            if mixture:
                stages.append(_Stage(join(*pending), mixture))
                pending = []
            else:
                pending.append(builder.mlp(layer))
        return all_rows, [*stages, _Stage(join(*pending, builder.logits(self._weights.norm, self._weights.head)))]

    def _mixture(self, layer: PackedLayer) -> _Mixture | None:
        if layer.router is None:
            return None
        builder = self._builder
        routing = join(builder.norm(layer.mlp_norm, layer.router), builder.matmul(layer.router, self._buffers.scores))
        return _Mixture(routing, [builder.expert(*pair) for pair in zip(layer.gate_up, layer.down, strict=True)])

    def _check_bounds(self, access: StepAccess, tokens: Sequence[int]) -> None:
        """Raise if a step would reach beyond a buffer or the embeddings, since the kernels check no bounds."""
        row_count = sum(span.length for span in access.spans)
        fits_buffers = row_count <= self._limits.step_tokens and len(access.spans) <= self._limits.sequences
        if len(tokens) != row_count or not fits_buffers:
            raise InvariantError("a step does not fit its spans or the buffers")
        if not 0 <= min(tokens) <= max(tokens) < self._config.vocab_size:
            raise InvariantError("a step has a token that the model does not")

    def _run_stages(self, stages: list[_Stage], row_count: int) -> None:
        for operations, mixture in stages:
            self._run(operations, row_count)
            if mixture and self._config.experts:
                self._mix_experts(mixture, self._config.experts, row_count)

    def _run(self, operations: Operations, row_count: int) -> None:
        run_operations(operations, array("q", [row_count, *self._step_fields]), self._threads)

    def _mix_experts(self, mixture: _Mixture, experts: Experts, row_count: int) -> None:
        """Add each token's experts to the residual stream, always in the order of their numbers."""
        buffers, width = self._buffers, self._config.hidden_size
        hidden, inputs, outputs = (
            buffer[: row_count * width].reshape(-1, width)
            for buffer in (buffers.hidden, buffers.inputs, buffers.outputs)
        )
        self._run(mixture.routing, row_count)
        normalized = inputs.copy()
        chosen = np.empty((row_count, experts.per_token), np.int64)
        shares = np.empty(chosen.shape, np.float32)
        route(self._buffers.scores, experts.total, experts.normalizes, chosen, shares)
        for expert in np.unique(chosen):
            members, ranks = np.nonzero(chosen == expert)
            inputs[: len(members)] = normalized[members]
            self._run(mixture.experts[expert], len(members))
            hidden[members] += outputs[: len(members)] * shares[members, ranks, None]
        normalized.fill(0)

    def _keep_last_rows(self, spans: Any) -> None:
        """Shrink each span to its last token."""
        config, buffers = self._config, self._buffers
        last_rows = spans["first_row"] + spans["end"] - spans["start"] - 1
        qkv_width = config.query_width + config.kv.width
        for buffer, width in ((buffers.hidden, config.hidden_size), (buffers.projected, qkv_width)):
            table = buffer[: (last_rows[-1] + 1) * width].reshape(-1, width)
            table[: len(last_rows)] = table[last_rows]
        spans["start"] = spans["end"] - 1
        spans["first_row"] = np.arange(len(spans))


def _describe(access: StepAccess) -> tuple["array[int]", "array[int]"]:
    """Return the `SPAN` records of the spans that `access` has checked, and their pages."""
    spans, pages = array("q"), array("q")
    row_count = 0
    for span in access.spans:
        spans.extend((span.start, span.end, row_count, len(pages), span.is_long))
        pages.extend([ref.page for ref in span.block_table])
        row_count += span.length
    return spans, pages
