"""The innermost loops, written out for a given number of sums so that each sum stays in a register."""

from typing import Any

from numba.core import cgutils, types

from cachewall_backend.kernels.cpu.simd import (
    FLOATS,
    LANES,
    emit_fma,
    emit_halves,
    emit_prefetch,
    emit_splat,
    emit_store,
    operation,
    vector_at,
)


def tile_of(height: int, width: int) -> Any:
    """The heart of a matrix product: `height` rows by `width` panels.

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
        sums = [[cgutils.alloca_once_value(b, FLOATS([0] * LANES)) for _ in panels] for _ in rows]
        with cgutils.for_range(b, inner) as loop:
            emit_prefetch(b, weight, plus(ahead, loop.index, lanes))
            columns = [emit_halves(b, panel, b.mul(loop.index, lanes)) for panel in panels]
            for row, cells in zip(rows, sums, strict=True):
                value = emit_splat(b, b.load(b.gep(row, [loop.index])))
                for column, cell in zip(columns, cells, strict=True):
                    b.store(emit_fma(b, value, column, b.load(cell)), cell)
        for row, cells in enumerate(sums):
            with b.if_then(exists[row]):
                for panel, cell in enumerate(cells):
                    at = plus(plus(out_at, row, outer), panel, lanes)
                    before = b.select(adding, b.load(vector_at(b, out, at, FLOATS), align=4), FLOATS([0] * LANES))
                    emit_store(b, out, at, b.fadd(before, b.load(cell)))

    return operation(types.void, 6, emit)


def sums_of(count: int, *, faded: bool) -> Any:
    """The heart of attention: `count` sums, each of `terms` scalars of `pool` times as many vectors of `work`.

    A sum starts from `fade` or, if `faded`, from that times what `work` held at its place.
    """

    def emit(b: Any, pool: Any, work: Any, scalars: Any, vectors: Any, fade: Any) -> None:
        (start, apart, step), (at, terms, target) = (cgutils.unpack_tuple(b, t) for t in (scalars, vectors))
        index = start.type
        places = [b.add(target, index(i * LANES)) for i in range(count)]
        before = [b.fmul(fade, b.load(vector_at(b, work, p, FLOATS), align=4)) if faded else fade for p in places]
        sums = [cgutils.alloca_once_value(b, value) for value in before]
        rows = [b.gep(pool, [b.add(start, b.mul(index(i), apart))]) for i in range(count)]
        with cgutils.for_range(b, terms) as loop:
            vector = b.load(vector_at(b, work, b.add(at, b.mul(loop.index, index(LANES))), FLOATS), align=4)
            for row, cell in zip(rows, sums, strict=True):
                b.store(
                    emit_fma(b, emit_splat(b, b.load(b.gep(row, [b.mul(loop.index, step)]))), vector, b.load(cell)),
                    cell,
                )
        for place, cell in zip(places, sums, strict=True):
            emit_store(b, work, place, b.load(cell))

    return operation(types.void, 5, emit)
