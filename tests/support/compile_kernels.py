"""Compile every launch that real models' steps make, for GPUs that are not here, and print what each build uses.

Each line is a JSON object. The models have their real shapes on torch's `meta` device, so nothing is allocated.
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from cachewall_backend.memory.layout import PageRef, Span, pages_for
from cachewall_backend.model.config import parse_config
from cachewall_backend.model.quantization import GROUP, QuantizedMatrix, bits_for
from cachewall_backend.model.weights import Weights
from cachewall_backend.runners.base import Limits, Step
from cachewall_backend.runners.gpu import GpuModel
from cachewall_backend.runners.plain import PlainModel
from tests.support.random_model import SHAPES, shape_of

MODELS = SHAPES | {
    "experts": SHAPES["8B"]
    | {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 8, "moe_intermediate_size": 1536},
    "Gemma": shape_of(2304, 9216, 1, 8, 4, 256, 256000, model_type="gemma2"),
}
CHUNK_TOKENS = 512


class Case(NamedTuple):
    architecture: int
    model: str
    dtype: torch.dtype
    bits: int | None
    batches: tuple[int, ...] = (1, 64)  # that it decodes
    prefills: bool = False


CASES = [
    Case(90, "8B", torch.bfloat16, None, prefills=True),
    Case(90, "8B", torch.bfloat16, 8, prefills=True),
    Case(90, "8B", torch.bfloat16, 4, prefills=True),
    Case(90, "1B", torch.float16, None),
    Case(90, "1B", torch.float16, 8),
    Case(90, "1B", torch.float16, 4),
    Case(90, "experts", torch.bfloat16, None),
    Case(90, "experts", torch.bfloat16, 4, batches=(1,)),
    Case(80, "1B", torch.float16, 4, batches=(1,)),
    Case(80, "Gemma", torch.bfloat16, None, batches=(1,), prefills=True),
]


class AbsentDriver:
    """Tells Triton what to compile for. Each architecture is a device, since Triton keeps its builds by device."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return None

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def builds_of(architecture, work):
    """Return the builds that `work` would launch, specialized by Triton itself as they would be on a device."""
    builds = []
    run = triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **named):
        builds.append(run(kernel, *arguments, warmup=True, **named))

    triton.runtime.driver.set_active(AbsentDriver(architecture))
    triton.JITFunction.run = compile_only
    try:
        work()
    finally:
        triton.JITFunction.run = run
    return builds


def resources_of(build):
    """Return the registers of a thread, the bytes that it spills, and a program's shared memory."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(build.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    # Spills go on the stack. So does an array that the PTX itself declares, as sine does for huge angles.
    declared_bytes = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", build.asm["ptx"])))
    spilled_bytes = max(0, stack_bytes - triton.cdiv(declared_bytes, 8) * 8)
    return {"registers": registers, "spilled_bytes": spilled_bytes, "shared_bytes": build.metadata.shared}


def runner_of(case):
    def floats(name, size):
        return torch.empty(size, device="meta" if len(size) > 1 else "cpu")

    def integers(name, size):
        bits = bits_for(name, case.bits)
        dtype = torch.int8 if bits == 8 else torch.uint8
        values = torch.empty(size[0], size[1] * bits // 8, dtype=dtype, device="meta")
        return QuantizedMatrix(values, torch.empty(size[0], size[1] // GROUP, dtype=torch.float16, device="meta"))

    config = parse_config(MODELS[case.model] | {"num_hidden_layers": 1}, {})
    plain = PlainModel(Weights(config, floats, case.bits and integers), case.dtype, torch.device("meta"))
    return GpuModel(plain).runner(Limits(pages=4096, sequences=64, chunk_tokens=CHUNK_TOKENS, sequence_tokens=8192))


def builds_by_phase(case):
    """Return the builds for decoding batches, and those for a chunk of a prompt."""
    runner = runner_of(case)

    def decode():
        for batch in case.batches:
            runner.run(Step([Span(b"a", [PageRef(page, 1)], 0, 1) for page in range(batch)], [0] * batch))
        runner.store.zero([0])

    def prefill():
        table = [PageRef(page, 1) for page in range(pages_for(CHUNK_TOKENS))]
        runner.run(Step([Span(b"a", table, 0, CHUNK_TOKENS)], [0] * CHUNK_TOKENS))

    return {
        "decode": builds_of(case.architecture, decode),
        "prefill": builds_of(case.architecture, prefill) if case.prefills else [],
    }


@triton.jit
def control(values, count, SIZE: tl.constexpr):
    """Keep more values alive through a loop than its registers can hold."""
    kept = tl.load(values + tl.arange(0, SIZE))
    for _ in range(count):
        kept = kept * kept + 1
    tl.store(values + tl.arange(0, SIZE), kept)


def main():
    """Print each build once, under the first case that needs it. Decoding goes first, and the control last."""
    by_case = {case: builds_by_phase(case) for case in CASES}
    seen = set()
    for phase in ("decode", "prefill"):
        for case, builds in by_case.items():
            for build in builds[phase]:
                if build.hash not in seen:
                    seen.add(build.hash)
                    label = {"architecture": case.architecture, "model": case.model, "bits": case.bits, "phase": phase}
                    print(json.dumps({"kernel": build.name, **label, **resources_of(build)}), flush=True)
    [build] = builds_of(90, lambda: control[(1,)](torch.empty(2048), 5, 2048, num_warps=1, maxnreg=32))
    print(json.dumps({"kernel": build.name, "architecture": 90, "phase": "control", **resources_of(build)}))


if __name__ == "__main__":
    main()
