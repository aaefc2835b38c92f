"""Compile every launch that a real model's steps make, for GPUs that are not here. Prints each kernel's name."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from cachewall_backend.memory.layout import PageRef, Span
from cachewall_backend.runners.base import Limits, Step
from tests.support.random_model import gpu_model, shape_of

TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int64: "*i64",
    torch.int32: "*i32",
}
CASES = [
    (80, torch.float16, shape_of(64, 64, 1, 32, 8, 64, 64)),
    (90, torch.bfloat16, shape_of(64, 64, 1, 32, 8, 128, 64, model_type="qwen3")),
]
SHARED_BYTES = 99 * 1024  # the least of any card since sm_80


def main():
    for architecture, dtype, shape in CASES:

        def compile_instead(kernel, *values, grid, warmup, architecture=architecture, **options):
            constants = {p.name: value for p, value in zip(kernel.params, values, strict=True) if p.is_constexpr}
            kinds = [
                TYPES[v.dtype] if torch.is_tensor(v) else "fp32" if isinstance(v, float) else "i32" for v in values
            ]
            signature = dict(zip(kernel.arg_names, kinds, strict=True)) | dict.fromkeys(constants, "constexpr")
            aligned = {(at,): [["tt.divisibility", 16]] for at, value in enumerate(values) if torch.is_tensor(value)}
            built = triton.compile(
                ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", architecture, 32), options
            )
            assert built.asm["cubin"] and built.metadata.shared <= SHARED_BYTES
            print(architecture, kernel.__name__)

        triton.JITFunction.run = compile_instead
        runner = gpu_model(shape, dtype, "cpu").runner(Limits(4, 2, 16, 16))
        runner._processors = 132
        runner.run(Step([Span(b"a", [PageRef(0, 1)], 0, 1), Span(b"a", [PageRef(1, 2)], 0, 4)], [0] * 5))
        runner.store.zero([0])


if __name__ == "__main__":
    main()
