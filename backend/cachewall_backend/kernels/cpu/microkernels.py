"""The innermost loop of attention, emitted as LLVM IR.

It is unrolled for a fixed number of sums, so that every sum stays in a register. The Python loops here run at compile
time; only `cgutils.for_range` is a loop in the generated code.
"""

from typing import Any

from numba.core import cgutils, types

from cachewall_backend.kernels.cpu.layout import LANES
from cachewall_backend.kernels.cpu.native import define_intrinsic
from cachewall_backend.kernels.cpu.simd import emit_add_product, emit_load, emit_load_broadcast, emit_offset, emit_store


def attention_sums(count: int, *, accumulate: bool) -> Any:
    """Build the function that computes `count` sums, each of scalars times vectors.

    It takes `(scalars, vectors, sums, factor)`. `scalars` has a pointer, the index of the first scalar, the stride from
    one sum to the next, and that from one term to the next. `vectors` has a pointer, the index of the first vector,
    their stride and their number. `sums` has a pointer and the index that the sums go to. A sum starts from `factor`
    or, if `accumulate`, from `factor` times what was there.
    """

    def emit(builder: Any, scalars: Any, vectors: Any, results: Any, factor: Any) -> None:
        scalar_data, scalars_at, sum_stride, term_stride = cgutils.unpack_tuple(builder, scalars)
        vector_data, vectors_at, vector_stride, terms = cgutils.unpack_tuple(builder, vectors)
        scratch, sums_at = cgutils.unpack_tuple(builder, results)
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
            first_scalar = emit_offset(builder, scalars_at, integer(index), sum_stride)
            scalar_pointers.append(builder.gep(scalar_data, [first_scalar]))

        with cgutils.for_range(builder, terms) as loop:
            vector = emit_load(builder, vector_data, emit_offset(builder, vectors_at, loop.index, vector_stride))
            for index in range(count):
                scalar = emit_load_broadcast(builder, scalar_pointers[index], builder.mul(loop.index, term_stride))
                emit_add_product(builder, sums[index], scalar, vector)

        for index in range(count):
            emit_store(builder, scratch, targets[index], builder.load(sums[index]))

    return define_intrinsic(types.void, 4, emit)
