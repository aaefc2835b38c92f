"""The part of the GPU benchmark that times the kernels with other values of their constants."""

from unittest.mock import patch

import torch

from benchmarks.gpu.bench import FORMATS, Bench
from benchmarks.gpu.speed import ATTENTION_LAYERS, attention_figures
from benchmarks.gpu.supervisor import Recorder
from cachewall_backend.model.quantization import tensors_of


def tuning(bench: Bench, recorder: Recorder) -> None:
    """Change one constant at a time, for decode attention and for the products of one stream."""
    from cachewall_backend.kernels.gpu import attention, matmul

    bandwidth = bench.bandwidth()
    model = bench.model(layers=ATTENTION_LAYERS)
    attention_changes = {"STAGES": (3, 5, 7, 9), "SPLIT_TOKENS": (128, 512, 1024), "DECODE_PROGRAMS": (264, 528, 8192)}
    for constant, values in attention_changes.items():
        for value in values:
            with patch.object(attention, constant, value):
                for batch in (bench.batch, 1):
                    name = f"attention for {batch}: {constant} = {value}"
                    recorder.run(name, attention_figures, bench, model, batch, bench.context_tokens, bandwidth)

    tile = matmul.SMALL_TILE
    matmul_changes = {
        "SMALL_TILE": (tile, tile._replace(stages=3), tile._replace(stages=8), tile._replace(outputs=128, warps=8)),
        "WANTED_PROGRAMS": (1, 128, 512, 1024),
        "BLOCK_INPUTS": ({16: 128, 8: 256, 4: 256},),
    }
    for weights, bits in FORMATS.items():
        model = bench.model(bits, layers=16)
        for constant, values in matmul_changes.items():
            for value in values:
                with patch.object(matmul, constant, value):
                    recorder.run(f"{weights} products: {constant} = {value}", _product_shares, bench, model, bandwidth)


@torch.inference_mode()
def _product_shares(bench: Bench, model, bandwidth: float) -> dict[str, float]:
    """Return the share of the bandwidth at which each kind of matrix is multiplied by one row."""
    from cachewall_backend.kernels.gpu.matmul import matmul

    def share(matrices: list) -> float:
        row = torch.randn(1, matrices[0].shape[1], device=model.device).to(model.dtype)
        seconds = bench.kernel_seconds(lambda: [matmul(row, matrix) for matrix in matrices])
        size_bytes = sum(tensor.nbytes for matrix in matrices for tensor in tensors_of(matrix))
        return round(size_bytes / seconds / bandwidth, 3)

    layers = model.plain.layers
    return {
        "qkv": share([layer.qkv for layer in layers]),
        "out": share([layer.out for layer in layers]),
        "gate_up": share([layer.gate_up[0] for layer in layers]),
        "down": share([layer.down[0] for layer in layers]),
        "head": share([model.plain.head]),
    }
