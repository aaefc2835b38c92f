"""Compile every launch that a real model's steps make, for GPUs that are not here. Prints each kernel's name."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from cachewall_backend.memory.layout import PageRef, Span
from cachewall_backend.runners.base import Limits, Step
from tests.support.random_model import EXPERTS, gpu_model, shape_of

POINTER_TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int64: "*i64",
    torch.int32: "*i32",
}
CASES = [
    (80, torch.float16, shape_of(64, 64, 1, 32, 8, 64, 64)),
    (90, torch.bfloat16, shape_of(64, 64, 1, 32, 8, 128, 64, model_type="qwen3_moe", **EXPERTS)),
    (80, torch.bfloat16, shape_of(64, 64, 1, 8, 4, 256, 64, model_type="gemma2")),
]
MAX_SHARED_BYTES = 99 * 1024  # the least of any card since sm_80


def triton_type(value):
    """Return Triton's name for the type of a kernel's argument."""
    if torch.is_tensor(value):
        return POINTER_TYPES[value.dtype]
    if isinstance(value, float):
        return "fp32"
    return "i32"


def compiling_launcher(architecture):
    """Return a replacement for `JITFunction.run` that compiles the kernel for an architecture, and runs nothing."""

    def compile_instead(kernel, *positional, grid, warmup, **named):
        arguments = dict(zip(kernel.arg_names, positional, strict=False)) | named
        signature = {}
        constants = {}
        alignments = {}
        for index, parameter in enumerate(kernel.params):
            value = arguments.pop(parameter.name)
            if parameter.is_constexpr:
                signature[parameter.name] = "constexpr"
                constants[parameter.name] = value
            else:
                signature[parameter.name] = triton_type(value)
            if torch.is_tensor(value):
                alignments[(index,)] = [["tt.divisibility", 16]]
        options = arguments  # What is left, such as num_warps, is for the compiler.
        source = ASTSource(kernel, signature, constants, alignments)
        compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= MAX_SHARED_BYTES
        print(architecture, kernel.__name__)

    return compile_instead


def main():
    """Run a step that both decodes and prefills, and zero a page, for each case."""
    for architecture, dtype, shape in CASES:
        triton.JITFunction.run = compiling_launcher(architecture)
        runner = gpu_model(shape, dtype, "cpu").runner(Limits(4, 2, 16, 16))
        runner.run(Step([Span(b"a", [PageRef(0, 1)], 0, 1), Span(b"a", [PageRef(1, 2)], 0, 4)], [0] * 5))
        runner.store.zero([0])


if __name__ == "__main__":
    main()
