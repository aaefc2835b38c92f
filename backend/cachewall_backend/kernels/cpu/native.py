"""Compiling Python to native code with Numba, and what such code needs beyond Numba: raw memory and atomics."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.misc import CPointer
from numba.extending import intrinsic

Pointer = Any  # to floats or integers. Indexing one checks no bounds.
Record = Any  # of a type in `layout`
Kernel = Callable[..., Any]

# Numba's disk cache notices a change only to a function's own file, so the names in it carry a hash of all of them.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES).hexdigest()[:8]


def kernel(function: Kernel | None = None, *, parallel: bool = False) -> Any:
    """Decorate a function to be compiled at its first call."""
    if function is None:
        return lambda function: kernel(function, parallel=parallel)
    return _cached_if_possible(numba.njit, function, nogil=True, parallel=parallel, no_cfunc_wrapper=True)


def inlined(function: Kernel) -> Any:
    """Decorate a function to be compiled as a part of each kernel that calls it."""
    return numba.njit(inline="always")(function)


@cache
def compiled_operation(function: Kernel) -> Any:
    """Compile an operation, as `layout` describes them. The result's `address` is valid for good."""
    return _cached_if_possible(numba.cfunc, function, "void(int64, int64, int64, int64)")


def _cached_if_possible(compiler: Any, function: Kernel, *signature: str, **options: Any) -> Any:
    function.__qualname__ += f"_{_VERSION}"
    try:
        return compiler(*signature, cache=True, error_model="numpy", **options)(function)
    except RuntimeError:  # There is nowhere to write.
        return compiler(*signature, error_model="numpy", **options)(function)


def define_intrinsic(result_type: Any, arity: int, emit: Callable[..., Any]) -> Any:
    """Make a function that kernels can call from `emit(builder, *arguments)`, which writes LLVM IR."""

    def resolve(*argument_types: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            result = emit(builder, *values)
            if result is None:
                return context.get_dummy_value()
            return result

        return result_type(*argument_types), generate

    # Numba reads the number of arguments from the function's own signature.
    by_arity = {
        1: lambda _, a: resolve(a),
        2: lambda _, a, b: resolve(a, b),
        3: lambda _, a, b, c: resolve(a, b, c),
        4: lambda _, a, b, c, d: resolve(a, b, c, d),
        5: lambda _, a, b, c, d, e: resolve(a, b, c, d, e),
    }
    return intrinsic(by_arity[arity])


def emit_call(builder: Any, name: str, result_type: Any, *arguments: Any, fastmath: tuple[str, ...] = ()) -> Any:
    """Call one of LLVM's own intrinsics, or a function of the C library."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments, fastmath=fastmath)


def _pointer_maker(numba_type: Any, pointee_type: Any) -> Any:
    return define_intrinsic(numba_type, 1, lambda builder, at: builder.inttoptr(at, pointee_type.as_pointer()))


def _emit_call_operation(builder: Any, function: Any, *arguments: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(function, function_type.as_pointer()), arguments)


def _emit_replace(builder: Any, at: Any, expected: Any, new: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(at, expected, new, "acq_rel", "acquire"), 1)


def _emit_sleep(builder: Any, microseconds: Any) -> None:
    emit_call(builder, "usleep", ir.IntType(32), builder.trunc(microseconds, ir.IntType(32)))


floats_at = _pointer_maker(CPointer(types.float32), ir.FloatType())
integers_at = _pointer_maker(CPointer(types.int64), ir.IntType(64))
bytes_at = _pointer_maker(CPointer(types.int8), ir.IntType(8))
_untyped_at = _pointer_maker(types.voidptr, ir.IntType(8))
call_operation = define_intrinsic(types.void, 5, _emit_call_operation)
sleep = define_intrinsic(types.void, 1, _emit_sleep)
atomic_load = define_intrinsic(types.int64, 1, lambda builder, at: builder.load_atomic(at, "acquire", 8))
atomic_replace = define_intrinsic(types.boolean, 3, _emit_replace)  # if the value is as expected; returns whether
atomic_increment = define_intrinsic(
    types.int64, 1, lambda builder, at: builder.atomic_rmw("add", at, ir.IntType(64)(1), "acq_rel")
)


@inlined
def records_at(address: int, count: int, dtype: Any) -> Any:
    """Return the array of records at an address."""
    return numba.carray(_untyped_at(address), count, dtype)
