"""What the parts of the GPU benchmark share: the device, the sizes, models, steps and the clock."""

import gc
import random
import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from cachewall_backend.memory.layout import PageRef, Span, pages_for
from cachewall_backend.model.quantization import bits_for, quantize
from cachewall_backend.runners.base import Limits, Step
from cachewall_backend.runners.plain import PlainModel
from tests.support.random_model import SHAPES, random_tensor, random_weights, shape_of

FORMATS = {"bf16": None, "int8": 8, "int4": 4}  # the bits of the weights


class Bench(NamedTuple):
    """Where the benchmark runs, and the sizes of its work."""

    device: str
    shape: dict
    batch: int = 64
    context_tokens: int = 4096  # of each sequence of a batch, for timing attention
    long_context_tokens: int = 32768  # of one stream
    prompt_tokens: int = 128
    output_tokens: int = 128
    chunk_tokens: int = 2048  # the backend's default on a GPU
    copied_bytes: int = 2**31
    repeats: int = 10

    def model(self, bits: int | None = None, layers: int | None = None):
        """Make a model of this shape, or of its first layers. Quantized layers are copies of one, which is quicker."""
        from cachewall_backend.runners.gpu import GpuModel

        @cache
        def quantized(size: tuple[int, ...], matrix_bits: int):
            return quantize(random_tensor("any", size, self.device), matrix_bits)

        gc.collect()  # the model before
        shape = dict(self.shape)
        if layers:
            shape["num_hidden_layers"] = min(layers, shape["num_hidden_layers"])
        weights = random_weights(shape, self.device)
        if bits:
            weights = weights._replace(quantized=lambda name, size: quantized(size, bits_for(name, bits)))
        return GpuModel(PlainModel(weights, torch.bfloat16, torch.device(self.device)))

    def seconds(self, work: Callable[[], object], repeats: int = 1) -> float:
        """Return the mean time of `work`, after one call that warms it up."""
        work()
        self.synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        self.synchronize()
        return (time.perf_counter() - started) / repeats

    def kernel_seconds(self, work: Callable[[], object]) -> float:
        """Return the device's time for `work`. It is replayed as a CUDA graph, so that launching does not count."""
        if self.device != "cuda":
            return self.seconds(work)
        work()  # which compiles the kernels
        self.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return self.seconds(graph.replay, self.repeats)

    def synchronize(self) -> None:
        """Wait until the GPU, if there is one, has finished its work."""
        if self.device == "cuda":
            torch.cuda.synchronize()

    def bandwidth(self) -> float:
        """Return the bytes a second that a plain copy moves, counting both those read and those written."""
        source = torch.zeros(self.copied_bytes, dtype=torch.uint8, device=self.device)
        destination = torch.empty_like(source)
        return 2 * self.copied_bytes / self.seconds(lambda: destination.copy_(source), self.repeats)


def bench_for(shape: str | None, *, rehearses: bool) -> Bench:
    """Return the real benchmark of a shape, or a tiny one for Triton's interpreter."""
    if not rehearses:
        return Bench("cuda", SHAPES[shape or "1B"])
    return Bench(
        "cpu",
        shape_of(64, 32, 1, 2, 1, 32, 64),
        batch=2,
        context_tokens=20,
        long_context_tokens=300,
        prompt_tokens=4,
        output_tokens=3,
        chunk_tokens=16,
        copied_bytes=2**16,
        repeats=1,
    )


def decoding(model, batch: int, context_tokens: int):
    """Return a runner whose pool is full of random keys and values in scattered pages, and its next step."""
    pages_each = pages_for(context_tokens)
    pages = [PageRef(page, 1) for page in range(batch * pages_each)]
    random.shuffle(pages)
    runner = model.runner(Limits(len(pages), batch, chunk_tokens=1, sequence_tokens=context_tokens))
    runner.store.data.normal_()
    spans = []
    for start in range(0, len(pages), pages_each):
        written = Span(b"a", pages[start : start + pages_each], 0, context_tokens - 1)
        runner.store.record_write(written)
        spans.append(written._replace(start=written.end, end=context_tokens))
    return runner, Step(spans, [1] * batch)
