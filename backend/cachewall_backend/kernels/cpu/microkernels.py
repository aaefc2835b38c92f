"""The innermost loops of the matrix product and of attention, emitted as LLVM IR.

Each is unrolled for a fixed number of sums, so that every sum stays in a register. The Python loops here run at compile
time; only `cgutils.for_range` is a loop in the generated code.
"""

from typing import Any

from numba.core import cgutils, types

from cachewall_backend.kernels.cpu.simd import (
    LANES,
    constant_vector,
    define_intrinsic,
    emit_fma,
    emit_load,
    emit_load_broadcast,
    emit_load_fp16,
    emit_prefetch,
    emit_store,
)


def matmul_tile(*, rows: int, panels: int) -> Any:
    """Build the function that multiplies `rows` rows of `x` by `panels` panels of a weight.

    It takes `(x, weight, out, offsets, sizes, accumulate)`. `offsets` has the tile's start in each of the three arrays,
    and the start of a panel to prefetch. `sizes` has the number of rows left and the widths of `x` and `out`. If too
    few rows are left, the first is computed again in their place, and not stored.
    """

    def emit(builder: Any, x: Any, weight: Any, out: Any, offsets: Any, sizes: Any, accumulate: Any) -> None:
        x_at, weight_at, out_at, prefetch_at = cgutils.unpack_tuple(builder, offsets)
        rows_left, in_width, out_width = cgutils.unpack_tuple(builder, sizes)
        integer = in_width.type
        lanes = integer(LANES)
        zeros = constant_vector(0)

        row_exists = [builder.icmp_signed(">", rows_left, integer(row)) for row in range(rows)]
        row_pointers = []
        for row in range(rows):
            row_at = builder.select(row_exists[row], _stride(builder, x_at, integer(row), in_width), x_at)
            row_pointers.append(builder.gep(x, [row_at]))
        panel_pointers = []
        for panel in range(panels):
            panel_at = _stride(builder, weight_at, integer(panel * LANES), in_width)
            panel_pointers.append(builder.gep(weight, [panel_at]))
        sums = []  # by row and panel
        for _ in range(rows):
            sums.append([cgutils.alloca_once_value(builder, zeros) for _ in range(panels)])

        with cgutils.for_range(builder, in_width) as loop:
            emit_prefetch(builder, weight, _stride(builder, prefetch_at, loop.index, lanes))
            weights = [emit_load_fp16(builder, pointer, builder.mul(loop.index, lanes)) for pointer in panel_pointers]
            for row in range(rows):
                value = emit_load_broadcast(builder, row_pointers[row], loop.index)
                for panel in range(panels):
                    _add_product(builder, sums[row][panel], value, weights[panel])

        for row in range(rows):
            with builder.if_then(row_exists[row]):
                row_at = _stride(builder, out_at, integer(row), out_width)
                for panel in range(panels):
                    target = _stride(builder, row_at, integer(panel), lanes)
                    previous = builder.select(accumulate, emit_load(builder, out, target), zeros)
                    emit_store(builder, out, target, builder.fadd(previous, builder.load(sums[row][panel])))

    return define_intrinsic(types.void, 6, emit)


def attention_sums(count: int, *, accumulate: bool) -> Any:
    """Build the function that computes `count` sums, each of scalars from `pool` times vectors from `scratch`.

    It takes `(pool, scratch, scalars, vectors, factor)`. `scalars` has the index of the first scalar, the stride from
    one sum to the next, and that from one term to the next. `vectors` has the index of the first vector, the number of
    terms, and the index in `scratch` that the sums go to. A sum starts from `factor` or, if `accumulate`, from `factor`
    times what was there.
    """

    def emit(builder: Any, pool: Any, scratch: Any, scalars: Any, vectors: Any, factor: Any) -> None:
        scalars_at, sum_stride, term_stride = cgutils.unpack_tuple(builder, scalars)
        vectors_at, terms, sums_at = cgutils.unpack_tuple(builder, vectors)
        integer = scalars_at.type

        targets = []
        sums = []
        scalar_pointers = []
        for index in range(count):
            target = builder.add(sums_at, integer(index * LANES))
            initial = factor
            if accumulate:
                initial = builder.fmul(factor, emit_load(builder, scratch, target))
            targets.append(target)
            sums.append(cgutils.alloca_once_value(builder, initial))
            scalar_pointers.append(builder.gep(pool, [_stride(builder, scalars_at, integer(index), sum_stride)]))

        with cgutils.for_range(builder, terms) as loop:
            vector = emit_load(builder, scratch, _stride(builder, vectors_at, loop.index, integer(LANES)))
            for index in range(count):
                scalar = emit_load_broadcast(builder, scalar_pointers[index], builder.mul(loop.index, term_stride))
                _add_product(builder, sums[index], scalar, vector)

        for index in range(count):
            emit_store(builder, scratch, targets[index], builder.load(sums[index]))

    return define_intrinsic(types.void, 5, emit)


def _stride(builder: Any, start: Any, count: Any, step: Any) -> Any:
    """Emit `start + count * step`."""
    return builder.add(start, builder.mul(count, step))


def _add_product(builder: Any, variable: Any, a: Any, b: Any) -> None:
    """Emit `variable += a * b`."""
    builder.store(emit_fma(builder, a, b, builder.load(variable)), variable)
