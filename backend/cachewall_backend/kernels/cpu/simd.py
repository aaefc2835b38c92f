"""A vector of 16 floats for Numba code. LLVM maps it to one AVX-512 register, two of AVX2 or four of NEON.

The loads take a flat array and an index, and check no bounds.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

LANES = 16

Array = Any
Kernel = Callable[..., Any]

_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
_INT = ir.IntType(32)
_VECTOR = type("Vector", (types.Type,), {})("Vector16")
register_model(type(_VECTOR))(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def kernel(function: Kernel | None = None, *, parallel: bool = False) -> Any:
    """Compiled at its first call, and cached on disk where there is somewhere to write."""

    def build(function: Kernel) -> Any:
        options: Any = {"nogil": True, "error_model": "numpy", "parallel": parallel, "no_cfunc_wrapper": True}
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:
            return numba.njit(**options)(function)

    return build(function) if function else build


def _operation(result: Any, arity: int, emit: Callable[..., Any]) -> Any:
    def typed(*kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            plain = [
                context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
                for kind, value in zip(kinds, values, strict=True)
            ]
            return emit(builder, *plain) or context.get_dummy_value()

        return result(*kinds), generate

    # Numba reads the number of arguments from the function's own signature.
    return intrinsic([lambda _, a: typed(a), lambda _, a, b: typed(a, b), lambda _, a, b, c: typed(a, b, c)][arity - 1])


def _call(builder: Any, name: str, result: Any, *values: Any, fastmath: tuple[str, ...] = ()) -> Any:
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [v.type for v in values]), name)
    return builder.call(function, values, fastmath=fastmath)


def _at(builder: Any, data: Any, index: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(data, [index]), kind.as_pointer())


def _splat(builder: Any, value: Any) -> Any:
    if value.type != ir.FloatType():
        value = (builder.sitofp if isinstance(value.type, ir.IntType) else builder.fptrunc)(value, ir.FloatType())
    one = builder.insert_element(_FLOATS(ir.Undefined), value, _INT(0))
    return builder.shuffle_vector(one, one, _INTEGERS(None))


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, "llvm.fmuladd.v16f32", _FLOATS, a, b, c)


def _greater(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _exp(builder: Any, x: Any) -> Any:
    """2^n times a Taylor series of the remainder. Adding 1.5 * 2^23 rounds, and leaves n in the low bits."""

    def all_of(value: float) -> Any:
        return _FLOATS([value] * LANES)

    x = _greater(builder, all_of(-60), builder.fneg(_greater(builder, all_of(-80), builder.fneg(x))))
    shifted = _fma(builder, x, all_of(1.4426950408889634), all_of(12582912))
    whole = builder.fsub(shifted, all_of(12582912))
    rest = _fma(builder, whole, all_of(2.12194440e-4), _fma(builder, whole, all_of(-0.693359375), x))
    series = all_of(1 / 720)
    for factor in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1):
        series = _fma(builder, series, rest, all_of(factor))
    exponent = builder.shl(
        builder.add(builder.bitcast(shifted, _INTEGERS), _INTEGERS([127] * LANES)), _INTEGERS([23] * LANES)
    )
    return builder.fmul(series, builder.bitcast(exponent, _FLOATS))


def _store(builder: Any, data: Any, index: Any, value: Any) -> None:
    builder.store(value, _at(builder, data, index, _FLOATS), align=4)


def _prefetch(builder: Any, data: Any, index: Any) -> None:
    _call(
        builder, "llvm.prefetch.p0", ir.VoidType(), _at(builder, data, index, ir.IntType(8)), _INT(0), _INT(2), _INT(1)
    )


load = _operation(_VECTOR, 2, lambda b, data, i: b.load(_at(b, data, i, _FLOATS), align=4))
load_halves = _operation(
    _VECTOR,
    2,
    lambda b, data, i: b.fpext(b.load(_at(b, data, i, ir.VectorType(ir.HalfType(), LANES)), align=2), _FLOATS),
)
load_one = _operation(_VECTOR, 2, lambda b, data, i: _splat(b, b.load(b.gep(data, [i]))))  # into every lane
store = _operation(types.void, 3, _store)
prefetch = _operation(types.void, 2, _prefetch)
splat = _operation(_VECTOR, 1, _splat)
add = _operation(_VECTOR, 2, lambda b, x, y: b.fadd(x, y))
subtract = _operation(_VECTOR, 2, lambda b, x, y: b.fsub(x, y))
multiply = _operation(_VECTOR, 2, lambda b, x, y: b.fmul(x, y))
divide = _operation(_VECTOR, 2, lambda b, x, y: b.fdiv(x, y))
fma = _operation(_VECTOR, 3, _fma)
greater = _operation(_VECTOR, 2, _greater)
exp = _operation(_VECTOR, 1, _exp)
total = _operation(
    types.float32,
    1,
    lambda b, x: _call(
        b, "llvm.vector.reduce.fadd.v16f32", ir.FloatType(), ir.FloatType()(0), x, fastmath=("reassoc",)
    ),
)
hidden_past = _operation(
    _VECTOR, 3, lambda b, x, at, last: b.select(b.fcmp_ordered(">", at, last), _FLOATS([-1e30] * LANES), x)
)
