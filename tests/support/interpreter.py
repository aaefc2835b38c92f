"""Running the Triton kernels without a GPU: in Triton's interpreter, made quicker and given bf16."""

import dataclasses
import os

import numpy as np


def use_interpreter():
    """Turn the interpreter on. Call this before anything imports Triton, which reads the variable then."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    _add_bfloat16(interpreter, tl)
    # It widens every integer operation to look for overflow, and then ignores the answer outside its debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _patch_the_language_once(interpreter)
    _reuse_types(interpreter, tl)


def _add_bfloat16(interpreter, tl):
    """Make conversions round to the nearest, and products read bf16 as numbers. It holds them as 16-bit integers."""
    builder = interpreter.interpreter_builder
    cast = builder.cast_impl

    def floats(handle):
        if handle.dtype.scalar == tl.bfloat16:
            return (handle.data.astype(np.uint32) << 16).view(np.float32)
        return handle.data

    def convert(source, target):
        if target.scalar == tl.bfloat16:
            bits = floats(source).astype(np.float32).view(np.uint32)
            return interpreter.TensorHandle(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), tl.bfloat16)
        if source.dtype.scalar == tl.bfloat16:
            source = interpreter.TensorHandle(floats(source), tl.float32)
        return cast(source, target)

    def dot(left, right, sums, *precision):
        # Not through a BLAS, whose order of sums depends on the shape and whose idle threads spin.
        product = np.einsum("ik,kj", floats(left).astype(np.float64), floats(right).astype(np.float64))
        return interpreter.TensorHandle((product + sums.data).astype(np.float32), tl.float32)

    builder.cast_impl = convert
    builder.create_dot = dot
    builder.get_bf16 = lambda value: convert(builder.get_fp32(value), tl.bfloat16)


def _patch_the_language_once(interpreter):
    """Keep it from patching all of `triton.language` anew at each launch, and at each call within a kernel."""
    patch_language = interpreter._patch_lang
    patched = set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once


def _reuse_types(interpreter, tl):
    """Keep the types that it would build again for each operation."""
    block_types = {}
    numpy_types = {}
    numpy_type_of = interpreter._get_np_dtype

    def block_type(element, shape):
        key = element.name, *shape
        if key not in block_types:
            block_types[key] = tl.block_type(element, shape)
        return block_types[key]

    def numpy_type(triton_type):
        if triton_type.name not in numpy_types:
            numpy_types[triton_type.name] = numpy_type_of(triton_type)
        return numpy_types[triton_type.name]

    interpreter.interpreter_builder.get_block_ty = block_type
    tl.block_type.with_element_ty = lambda self, element: block_type(element, self.shape)
    interpreter._get_np_dtype = numpy_type
