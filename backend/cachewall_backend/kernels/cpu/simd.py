"""A vector of 16 floats for Numba code. LLVM maps it to one AVX-512 register, two of AVX2 or four of NEON.

The `emit_*` functions write LLVM IR. The names at the end of the file are the operations that kernels call. Loads and
stores take a pointer and an index, and check no bounds.
"""

from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, register_model

from cachewall_backend.kernels.cpu.layout import LANES
from cachewall_backend.kernels.cpu.native import define_intrinsic, emit_call

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
MASKED_SCORE = -1e30  # It stands for minus infinity, but gives no NaN when it is subtracted from itself.

_INT32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_INTEGERS = ir.VectorType(_INT32, LANES)
_LANE_NUMBERS = _FLOATS([float(lane) for lane in range(LANES)])

# Numba's type for a vector, which it keeps as LLVM's `_FLOATS`.
_VECTOR = type("Vector", (types.Type,), {})("Vector16")
register_model(type(_VECTOR))(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _FLOATS))

_LOG2_E = 1.4426950408889634
_LN2_HIGH = 0.693359375  # ln 2 is the sum of these two. The first has few bits, so its products are exact.
_LN2_LOW = -2.12194440e-4
_ROUNDER = 1.5 * 2**23  # Adding it to a float rounds that to an integer, which is left in the low bits.
_EXPONENT_BIAS = 127
_MANTISSA_BITS = 23


def constant_vector(value: float) -> Any:
    """Return the constant that has `value` in every lane."""
    return _FLOATS([value] * LANES)


def emit_broadcast(builder: Any, value: Any) -> Any:
    """Convert a number to a float, and put it in every lane."""
    if isinstance(value.type, ir.IntType):
        value = builder.sitofp(value, ir.FloatType())
    elif value.type != ir.FloatType():
        value = builder.fptrunc(value, ir.FloatType())
    in_first_lane = builder.insert_element(_FLOATS(ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(in_first_lane, in_first_lane, _INTEGERS(None))


def emit_load(builder: Any, data: Any, index: Any) -> Any:
    """Load 16 floats."""
    return builder.load(_emit_pointer(builder, data, index, _FLOATS), align=4)


def emit_load_fp16(builder: Any, data: Any, index: Any) -> Any:
    """Load 16 fp16 values, and widen them to floats."""
    return builder.fpext(emit_load_as(builder, data, index, _HALVES), _FLOATS)


def emit_load_as(builder: Any, data: Any, index: Any, value_type: Any) -> Any:
    """Load a value of any type."""
    return builder.load(_emit_pointer(builder, data, index, value_type), align=1)


def emit_load_broadcast(builder: Any, data: Any, index: Any) -> Any:
    """Load one float into every lane."""
    return emit_broadcast(builder, builder.load(builder.gep(data, [index])))


def emit_store(builder: Any, data: Any, index: Any, value: Any) -> None:
    """Store 16 floats."""
    builder.store(value, _emit_pointer(builder, data, index, _FLOATS), align=4)


def emit_prefetch(builder: Any, data: Any, index: Any) -> None:
    """Ask for a cache line to be loaded. An index beyond the array does no harm."""
    address = _emit_pointer(builder, data, index, ir.IntType(8))
    for_reading = _INT32(0)
    locality = _INT32(2)
    data_cache = _INT32(1)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, locality, data_cache)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute `a * b + c`, fused where the processor can."""
    return emit_call(builder, "llvm.fmuladd.v16f32", _FLOATS, a, b, c)


def emit_add_product(builder: Any, variable: Any, a: Any, b: Any) -> None:
    """Compute `variable += a * b`."""
    builder.store(emit_fma(builder, a, b, builder.load(variable)), variable)


def emit_offset(builder: Any, start: Any, count: Any, stride: Any) -> Any:
    """Compute the integer `start + count * stride`."""
    return builder.add(start, builder.mul(count, stride))


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_sum_lanes(builder: Any, vector: Any) -> Any:
    zero = ir.FloatType()(0)
    return emit_call(builder, "llvm.vector.reduce.fadd.v16f32", ir.FloatType(), zero, vector, fastmath=("reassoc",))


def _emit_highest_lane(builder: Any, vector: Any) -> Any:
    return emit_call(builder, "llvm.vector.reduce.fmax.v16f32", ir.FloatType(), vector, fastmath=("nnan",))


def _emit_store_rounded(builder: Any, data: Any, index: Any, vector: Any) -> None:
    """Round to the nearest integers, and store them in 16 bits each."""
    in_low_bits = builder.bitcast(builder.fadd(vector, constant_vector(_ROUNDER)), _INTEGERS)
    shorts = ir.VectorType(ir.IntType(16), LANES)
    builder.store(builder.trunc(in_low_bits, shorts), _emit_pointer(builder, data, index, shorts), align=4)


def _emit_where_visible(builder: Any, distances: Any, window: Any, visible: Any, hidden: Any) -> Any:
    """Choose by lane. A key is visible if its distance behind the query is at least 0, and less than the window."""
    is_past = builder.fcmp_ordered(">=", distances, constant_vector(0))
    is_near = builder.fcmp_ordered("<", distances, window)
    return builder.select(builder.and_(is_past, is_near), visible, hidden)


def _emit_transpose(builder: Any, source: Any, places: Any, target: Any) -> None:
    """Transpose 16 vectors. `places` has the index of the first, the stride between them, and where they go."""
    source_at, stride, target_at = cgutils.unpack_tuple(builder, places)
    integer, half = source_at.type, LANES // 2
    rows = [
        emit_load(builder, source, builder.add(source_at, builder.mul(stride, integer(row)))) for row in range(LANES)
    ]
    orders = [_INTEGERS([first + lane // 2 + LANES * (lane % 2) for lane in range(LANES)]) for first in (0, half)]
    for _ in range(4):  # Interleaving each row with the one 8 below it, four times, is a transposition.
        rows = [builder.shuffle_vector(rows[row], rows[row + half], order) for row in range(half) for order in orders]
    for row, vector in enumerate(rows):
        emit_store(builder, target, builder.add(target_at, integer(row * LANES)), vector)


def _emit_soft_cap(builder: Any, x: Any, cap: Any) -> Any:
    """Compute `cap * tanh(x / cap)`."""
    one = constant_vector(1)
    growth = _emit_exp(builder, builder.fdiv(builder.fadd(x, x), cap))
    return builder.fmul(cap, builder.fdiv(builder.fsub(growth, one), builder.fadd(growth, one)))


def _emit_exp(builder: Any, x: Any) -> Any:
    """Compute e^x as 2^n * e^r, where n is an integer and r is small. `x` is first clamped to between -60 and 80."""
    at_most_80 = builder.fneg(_emit_maximum(builder, constant_vector(-80), builder.fneg(x)))
    x = _emit_maximum(builder, constant_vector(-60), at_most_80)

    n_in_low_bits = emit_fma(builder, x, constant_vector(_LOG2_E), constant_vector(_ROUNDER))
    n = builder.fsub(n_in_low_bits, constant_vector(_ROUNDER))
    r = emit_fma(builder, n, constant_vector(-_LN2_HIGH), x)
    r = emit_fma(builder, n, constant_vector(-_LN2_LOW), r)

    taylor_series = constant_vector(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1):
        taylor_series = emit_fma(builder, taylor_series, r, constant_vector(coefficient))

    exponent = builder.add(builder.bitcast(n_in_low_bits, _INTEGERS), _INTEGERS([_EXPONENT_BIAS] * LANES))
    two_to_the_n = builder.bitcast(builder.shl(exponent, _INTEGERS([_MANTISSA_BITS] * LANES)), _FLOATS)
    return builder.fmul(taylor_series, two_to_the_n)


def _emit_pointer(builder: Any, data: Any, index: Any, pointee_type: Any) -> Any:
    return builder.bitcast(builder.gep(data, [index]), pointee_type.as_pointer())


load_one_fp16 = define_intrinsic(
    types.float32,
    2,
    lambda builder, data, at: builder.fpext(emit_load_as(builder, data, at, ir.HalfType()), ir.FloatType()),
)
load = define_intrinsic(_VECTOR, 2, emit_load)
load_broadcast = define_intrinsic(_VECTOR, 2, emit_load_broadcast)
store = define_intrinsic(types.void, 3, emit_store)
prefetch = define_intrinsic(types.void, 2, emit_prefetch)
broadcast = define_intrinsic(_VECTOR, 1, emit_broadcast)
add = define_intrinsic(_VECTOR, 2, lambda builder, a, b: builder.fadd(a, b))
subtract = define_intrinsic(_VECTOR, 2, lambda builder, a, b: builder.fsub(a, b))
multiply = define_intrinsic(_VECTOR, 2, lambda builder, a, b: builder.fmul(a, b))
divide = define_intrinsic(_VECTOR, 2, lambda builder, a, b: builder.fdiv(a, b))
fma = define_intrinsic(_VECTOR, 3, emit_fma)
maximum = define_intrinsic(_VECTOR, 2, _emit_maximum)
exp = define_intrinsic(_VECTOR, 1, _emit_exp)
sum_lanes = define_intrinsic(types.float32, 1, _emit_sum_lanes)
highest_lane = define_intrinsic(types.float32, 1, _emit_highest_lane)
absolute = define_intrinsic(_VECTOR, 1, lambda builder, a: emit_call(builder, "llvm.fabs.v16f32", _FLOATS, a))
store_rounded = define_intrinsic(types.void, 3, _emit_store_rounded)
where_visible = define_intrinsic(_VECTOR, 4, _emit_where_visible)
transpose = define_intrinsic(types.void, 3, _emit_transpose)
soft_cap = define_intrinsic(_VECTOR, 2, _emit_soft_cap)
lane_numbers = define_intrinsic(
    _VECTOR, 1, lambda builder, first: builder.fadd(emit_broadcast(builder, first), _LANE_NUMBERS)
)
