"""A vector of 16 floats for Numba code. LLVM maps it to one AVX-512 register, two of AVX2 or four of NEON.

The loads take a flat array and an index, and check no bounds.
"""

from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

LANES = 16
WIDE_REGISTERS = torch.backends.cpu.get_cpu_capability() == "AVX512"

Array = Any
Kernel = Callable[..., Any]

FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
_INT = ir.IntType(32)
_VECTOR = type("Vector", (types.Type,), {})("Vector16")
register_model(type(_VECTOR))(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def kernel(function: Kernel | None = None, *, parallel: bool = False) -> Any:
    """Compiled at its first call, and cached on disk where there is somewhere to write."""

    def build(function: Kernel) -> Any:
        options: Any = {"nogil": True, "error_model": "numpy", "parallel": parallel, "no_cfunc_wrapper": True}
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:
            return numba.njit(**options)(function)

    return build(function) if function else build


def operation(result: Any, arity: int, emit: Callable[..., Any]) -> Any:
    def typed(*kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            plain = [
                context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
                for kind, value in zip(kinds, values, strict=True)
            ]
            return emit(builder, *plain) or context.get_dummy_value()

        return result(*kinds), generate

    # Numba reads the number of arguments from the function's own signature.
    signatures = {
        1: lambda _, a: typed(a),
        2: lambda _, a, b: typed(a, b),
        3: lambda _, a, b, c: typed(a, b, c),
        5: lambda _, a, b, c, d, e: typed(a, b, c, d, e),
        6: lambda _, a, b, c, d, e, f: typed(a, b, c, d, e, f),
    }
    return intrinsic(signatures[arity])


def _call(builder: Any, name: str, result: Any, *values: Any, fastmath: tuple[str, ...] = ()) -> Any:
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [v.type for v in values]), name)
    return builder.call(function, values, fastmath=fastmath)


def vector_at(builder: Any, data: Any, index: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(data, [index]), kind.as_pointer())


def emit_splat(builder: Any, value: Any) -> Any:
    if value.type != ir.FloatType():
        value = (builder.sitofp if isinstance(value.type, ir.IntType) else builder.fptrunc)(value, ir.FloatType())
    one = builder.insert_element(FLOATS(ir.Undefined), value, _INT(0))
    return builder.shuffle_vector(one, one, _INTEGERS(None))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, c)


def _greater(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _exp(builder: Any, x: Any) -> Any:
    """2^n times a Taylor series of the remainder. Adding 1.5 * 2^23 rounds, and leaves n in the low bits."""

    def all_of(value: float) -> Any:
        return FLOATS([value] * LANES)

    x = _greater(builder, all_of(-60), builder.fneg(_greater(builder, all_of(-80), builder.fneg(x))))
    shifted = emit_fma(builder, x, all_of(1.4426950408889634), all_of(12582912))
    whole = builder.fsub(shifted, all_of(12582912))
    rest = emit_fma(builder, whole, all_of(2.12194440e-4), emit_fma(builder, whole, all_of(-0.693359375), x))
    series = all_of(1 / 720)
    for factor in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1):
        series = emit_fma(builder, series, rest, all_of(factor))
    exponent = builder.shl(
        builder.add(builder.bitcast(shifted, _INTEGERS), _INTEGERS([127] * LANES)), _INTEGERS([23] * LANES)
    )
    return builder.fmul(series, builder.bitcast(exponent, FLOATS))


def emit_halves(builder: Any, data: Any, index: Any) -> Any:
    return builder.fpext(
        builder.load(vector_at(builder, data, index, ir.VectorType(ir.HalfType(), LANES)), align=2), FLOATS
    )


def emit_store(builder: Any, data: Any, index: Any, value: Any) -> None:
    builder.store(value, vector_at(builder, data, index, FLOATS), align=4)


def emit_prefetch(builder: Any, data: Any, index: Any) -> None:
    _call(
        builder,
        "llvm.prefetch.p0",
        ir.VoidType(),
        vector_at(builder, data, index, ir.IntType(8)),
        _INT(0),
        _INT(2),
        _INT(1),
    )


load = operation(_VECTOR, 2, lambda b, data, i: b.load(vector_at(b, data, i, FLOATS), align=4))
load_halves = operation(_VECTOR, 2, emit_halves)
load_one = operation(_VECTOR, 2, lambda b, data, i: emit_splat(b, b.load(b.gep(data, [i]))))  # into every lane
store = operation(types.void, 3, emit_store)
prefetch = operation(types.void, 2, emit_prefetch)
splat = operation(_VECTOR, 1, emit_splat)
add = operation(_VECTOR, 2, lambda b, x, y: b.fadd(x, y))
subtract = operation(_VECTOR, 2, lambda b, x, y: b.fsub(x, y))
multiply = operation(_VECTOR, 2, lambda b, x, y: b.fmul(x, y))
divide = operation(_VECTOR, 2, lambda b, x, y: b.fdiv(x, y))
fma = operation(_VECTOR, 3, emit_fma)
greater = operation(_VECTOR, 2, _greater)
exp = operation(_VECTOR, 1, _exp)
total = operation(
    types.float32,
    1,
    lambda b, x: _call(
        b, "llvm.vector.reduce.fadd.v16f32", ir.FloatType(), ir.FloatType()(0), x, fastmath=("reassoc",)
    ),
)
hidden_past = operation(
    _VECTOR, 3, lambda b, x, at, last: b.select(b.fcmp_ordered(">", at, last), FLOATS([-1e30] * LANES), x)
)
