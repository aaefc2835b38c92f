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
    signatures = {
        1: lambda _, a: typed(a),
        2: lambda _, a, b: typed(a, b),
        3: lambda _, a, b, c: typed(a, b, c),
        6: lambda _, a, b, c, d, e, f: typed(a, b, c, d, e, f),
    }
    return intrinsic(signatures[arity])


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


def _halves(builder: Any, data: Any, index: Any) -> Any:
    return builder.fpext(builder.load(_at(builder, data, index, ir.VectorType(ir.HalfType(), LANES)), align=2), _FLOATS)


def _store(builder: Any, data: Any, index: Any, value: Any) -> None:
    builder.store(value, _at(builder, data, index, _FLOATS), align=4)


def _prefetch(builder: Any, data: Any, index: Any) -> None:
    _call(
        builder, "llvm.prefetch.p0", ir.VoidType(), _at(builder, data, index, ir.IntType(8)), _INT(0), _INT(2), _INT(1)
    )


load = _operation(_VECTOR, 2, lambda b, data, i: b.load(_at(b, data, i, _FLOATS), align=4))
load_halves = _operation(_VECTOR, 2, _halves)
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


def tile_of(height: int, width: int) -> Any:
    """The heart of a matrix product: `height` rows by `width` panels, with every sum in a register.

    Where fewer than `height` rows are `left`, the first is repeated and not stored. It prefetches a panel at `ahead`.
    """

    def emit(b: Any, x: Any, weight: Any, out: Any, places: Any, sizes: Any, adding: Any) -> None:
        (x_at, weight_at, out_at, ahead), (left, inner, outer) = (cgutils.unpack_tuple(b, t) for t in (places, sizes))

        def plus(start: Any, count: Any, step: Any) -> Any:
            return b.add(start, b.mul(inner.type(count) if isinstance(count, int) else count, step))

        lanes = inner.type(LANES)
        exists = [b.icmp_signed(">", left, inner.type(row)) for row in range(height)]
        rows = [b.gep(x, [b.select(exists[row], plus(x_at, row, inner), x_at)]) for row in range(height)]
        panels = [b.gep(weight, [plus(weight_at, panel * LANES, inner)]) for panel in range(width)]
        sums = [[cgutils.alloca_once_value(b, _FLOATS([0] * LANES)) for _ in panels] for _ in rows]
        with cgutils.for_range(b, inner) as loop:
            _prefetch(b, weight, plus(ahead, loop.index, lanes))
            columns = [_halves(b, panel, b.mul(loop.index, lanes)) for panel in panels]
            for row, cells in zip(rows, sums, strict=True):
                value = _splat(b, b.load(b.gep(row, [loop.index])))
                for column, cell in zip(columns, cells, strict=True):
                    b.store(_fma(b, value, column, b.load(cell)), cell)
        for row, cells in enumerate(sums):
            with b.if_then(exists[row]):
                for panel, cell in enumerate(cells):
                    at = plus(plus(out_at, row, outer), panel, lanes)
                    before = b.select(adding, b.load(_at(b, out, at, _FLOATS), align=4), _FLOATS([0] * LANES))
                    _store(b, out, at, b.fadd(before, b.load(cell)))

    return _operation(types.void, 6, emit)
