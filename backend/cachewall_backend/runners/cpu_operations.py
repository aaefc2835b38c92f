"""The lists of operations that make up a step on the CPU kernels, and the buffers that they work in."""

from typing import Any

import numpy as np

from cachewall_backend.kernels.cpu import inputs, rows
from cachewall_backend.kernels.cpu.attention import attend, scratch_floats
from cachewall_backend.kernels.cpu.layout import OPERATION
from cachewall_backend.kernels.cpu.matmul import matmul_for
from cachewall_backend.kernels.cpu.native import Kernel, compiled_operation
from cachewall_backend.kernels.cpu.packing import Arena, PackedMatrix
from cachewall_backend.kernels.cpu.simd import HAS_AVX512
from cachewall_backend.model.architecture import LayerConfig, ModelConfig
from cachewall_backend.runners.base import Limits
from cachewall_backend.runners.cpu_weights import PackedLayer, PackedWeights

Operations = Any  # an array of `OPERATION`. It holds addresses, so the buffers and the weights must outlive it.


class Buffers:
    """The arrays of floats that every step reuses."""

    def __init__(self, config: ModelConfig, weights: PackedWeights, limits: Limits, threads: int) -> None:
        step_tokens = limits.step_tokens
        arena = Arena()
        self.all: list[Any] = []

        def allocate(floats: int) -> Any:
            self.all.append(arena.allocate(4 * floats).view(np.float32))
            return self.all[-1]

        inner = max(config.intermediate_size, config.experts.intermediate_size if config.experts else 0)
        in_width = max(config.hidden_size, config.query_width, inner)
        projected_width = max(config.query_width + config.kv.width, 2 * inner)  # of QKV, or of the gates and ups
        self.hidden = allocate(step_tokens * config.hidden_size)  # the residual stream
        self.inputs = allocate(step_tokens * in_width)  # of a matrix product
        self.rounded = allocate(step_tokens * in_width)  # the same, for a quantized weight
        self.projected = allocate((step_tokens + 1) * projected_width)  # Attention reads a little past the last row.
        self.outputs = allocate(step_tokens * config.hidden_size)  # that are not simply added to the residual stream
        router_width = max(layer.router.out_width if layer.router else 0 for layer in weights.layers)
        self.scores = allocate(step_tokens * router_width).reshape(step_tokens, router_width)  # of the experts
        self.logits = allocate(limits.sequences * weights.head.out_width).reshape(limits.sequences, -1)
        self.attention = allocate(threads * scratch_floats(config.query_heads, config.kv.head_dim))
        ropes = {layer.rope for layer in config.layers}
        self.rotations = {rope: allocate(step_tokens * config.kv.head_dim) for rope in ropes}
        self.rope_tables = {  # They hold nothing of a request, and are not among `all`.
            rope: np.array([rope.frequencies, rope.long_frequencies, rope.amplitudes], np.float32) for rope in ropes
        }


class OperationBuilder:
    """Lists the operations of each part of a model."""

    def __init__(self, config: ModelConfig, buffers: Buffers) -> None:
        self._config = config
        self._buffers = buffers

    def start(self, embedding: PackedMatrix) -> Operations:
        """Put the tokens' embeddings in the residual stream, and work out their rotations."""
        config, buffers = self._config, self._buffers
        fields = {"bits": embedding.bits, "out_width": config.hidden_size, "scale": config.embedding_scale}
        operations = [_operation(inputs.embed, weight=embedding.data, target=buffers.hidden, **fields)]
        for rope, target in buffers.rotations.items():
            table = buffers.rope_tables[rope]
            operations.append(
                _operation(inputs.set_rotations, weight=table, target=target, head_dim=config.kv.head_dim)
            )
        return join(*operations)

    def write_kv(self, layer: PackedLayer, settings: LayerConfig, pool: Any) -> Operations:
        """Compute the queries, keys and values, and write the last two to the pages."""
        config, buffers = self._config, self._buffers
        writing = _operation(
            rows.write_kv,
            **self._attention_fields(pool),
            in_width=layer.qkv.out_width,
            weight=layer.qk_norm if config.qk_norm else 0,
            bias=layer.qkv_bias,
            rotations=buffers.rotations[settings.rope],
            eps=config.norm_eps,
            scale=config.attention_scale,
        )
        return join(self.norm(layer.attention_norm, layer.qkv), self.matmul(layer.qkv, buffers.projected), writing)

    def attend(self, layer: PackedLayer, settings: LayerConfig, pool: Any) -> Operations:
        """Add the layer's attention to the residual stream."""
        attending = _operation(
            attend,
            **self._attention_fields(pool),
            target=self._buffers.inputs,
            scratch=self._buffers.attention,
            window=settings.window,
            cap=self._config.attention_cap,
        )
        return join(attending, self._round(layer.out), self._add_output(layer.out, layer.output_norms[0]))

    def mlp(self, layer: PackedLayer) -> Operations:
        """Add the MLP of a layer without experts to the residual stream."""
        gate_up, down = layer.gate_up[0], layer.down[0]
        return join(
            self.norm(layer.mlp_norm, gate_up),
            self._activate(gate_up, down),
            self._add_output(down, layer.output_norms[1]),
        )

    def expert(self, gate_up: PackedMatrix, down: PackedMatrix) -> Operations:
        """Take the rows in `inputs` through an expert, to `outputs`."""
        return join(self._round(gate_up), self._activate(gate_up, down), self.matmul(down, self._buffers.outputs))

    def logits(self, norm: Any, head: PackedMatrix) -> Operations:
        """Compute the logits of the residual stream."""
        logits, cap = self._buffers.logits, self._config.logit_cap
        operations = [self.norm(norm, head), self.matmul(head, logits)]
        if cap:
            operations.append(_operation(rows.cap_rows, target=logits, out_width=head.out_width, cap=cap))
        return join(*operations)

    def norm(self, weight: Any, next_matrix: PackedMatrix) -> Operations:
        """Normalize the residual stream, as the input of a matrix."""
        fields = self._input_fields(next_matrix)
        return _operation(
            rows.rms_norm, source=self._buffers.hidden, weight=weight, eps=self._config.norm_eps, **fields
        )

    def matmul(self, matrix: PackedMatrix, target: Any, *, accumulate: bool = False) -> Operations:
        """Multiply the rows in `inputs` by a matrix."""
        return _operation(
            matmul_for(matrix.bits, HAS_AVX512),
            source=self._buffers.inputs if matrix.bits == 16 else self._buffers.rounded,
            weight=matrix.data,
            target=target,
            in_width=matrix.in_width,
            out_width=matrix.out_width,
            accumulate=accumulate,
        )

    def _activate(self, gate_up: PackedMatrix, down: PackedMatrix) -> Operations:
        projected = self._buffers.projected
        activating = _operation(rows.activate, source=projected, gelu=self._config.gelu, **self._input_fields(down))
        return join(self.matmul(gate_up, projected), activating)

    def _add_output(self, matrix: PackedMatrix, norm: Any) -> Operations:
        config, buffers = self._config, self._buffers
        if not config.output_norms:
            return self.matmul(matrix, buffers.hidden, accumulate=True)
        adding = _operation(
            rows.rms_norm,
            source=buffers.outputs,
            target=buffers.hidden,
            weight=norm,
            out_width=config.hidden_size,
            eps=config.norm_eps,
            accumulate=True,
        )
        return join(self.matmul(matrix, buffers.outputs), adding)

    def _round(self, next_matrix: PackedMatrix) -> Operations:
        if next_matrix.bits == 16:
            return join()
        return _operation(rows.round_rows, **self._input_fields(next_matrix))

    def _input_fields(self, matrix: PackedMatrix) -> dict[str, Any]:
        rounded = 0 if matrix.bits == 16 else self._buffers.rounded
        return {"target": self._buffers.inputs, "out_width": matrix.in_width, "rounded": rounded}

    def _attention_fields(self, pool: Any) -> dict[str, Any]:
        kv = self._config.kv
        shape = {"heads": self._config.query_heads, "kv_heads": kv.heads, "head_dim": kv.head_dim}
        return {"source": self._buffers.projected, "pool": pool, **shape}


def join(*lists: Operations) -> Operations:
    """Put lists of operations end to end."""
    return np.frombuffer(bytearray(b"".join(operations.tobytes() for operations in lists)), OPERATION)


def _operation(function: Kernel, **fields: Any) -> Operations:
    """Return a list of one operation. An array among its fields is given by its address."""
    operations = np.zeros(1, OPERATION)
    operations["function"] = compiled_operation(function).address
    for name, value in fields.items():
        operations[name] = value.ctypes.data if isinstance(value, np.ndarray) else value
    return operations
