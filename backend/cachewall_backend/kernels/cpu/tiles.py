"""The innermost loop of the matrix product, emitted as LLVM IR: a few rows times a few panels of a packed weight.

It is unrolled so that the sums stay in registers. The Python loops here run at compile time; only `for_range` is a loop
in the generated code. A quantized group is summed in integers, which is exact, and then scaled.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import UniTuple
from numba.extending import intrinsic

from cachewall_backend.kernels.cpu.layout import CACHE_LINE_BYTES, GROUP_WORDS, LANES
from cachewall_backend.kernels.cpu.packing import GROUP, SCALES_BYTES
from cachewall_backend.kernels.cpu.simd import (
    constant_vector,
    emit_add_product,
    emit_load,
    emit_load_as,
    emit_load_broadcast,
    emit_load_fp16,
    emit_offset,
    emit_prefetch,
    emit_store,
)

_PAIRS_AT_ONCE = 4

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_SUMS = ir.VectorType(_INT32, LANES)
_PAIRS_8, _PAIRS_16, _PAIRS_32 = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (8, 16, 32))


@intrinsic(prefer_literal=True)
def multiply_tile(_: Any, bits: Any, rows: Any, panels: Any, addresses: Any, sizes: Any) -> Any:
    """Compute one tile. The first three arguments must be constants.

    `addresses` has those of the tile's first row, first panel and first output. `sizes` has the number of rows left,
    the width of a row, the bytes from one row, panel, row of outputs and panel of outputs to the next, how far ahead
    to prefetch, and whether to add to the outputs. If too few rows are left, the first is computed again in their
    place, and not stored.
    """
    if not all(isinstance(constant, types.IntegerLiteral) for constant in (bits, rows, panels)):
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = cgutils.unpack_tuple(builder, values[3]) + cgutils.unpack_tuple(builder, values[4])
        _Tile(builder, rows.literal_value, panels.literal_value, arguments).emit(bits.literal_value)
        return context.get_dummy_value()

    return types.void(bits, rows, panels, UniTuple(types.int64, 3), UniTuple(types.int64, 8)), generate


class _Tile:
    """Emits the code of one tile. `arguments` are the addresses and then the sizes that `multiply_tile` takes."""

    def __init__(self, builder: Any, rows: int, panels: int, arguments: list[Any]) -> None:
        x_at, weight_at, self._out_at, rows_left, self._in_width, row_bytes, panel_bytes = arguments[:7]
        self._out_row_bytes, self._out_panel_bytes, self._prefetch_bytes, self._accumulate = arguments[7:]
        self._builder = builder
        self._row_exists = [builder.icmp_signed(">", rows_left, _INT64(row)) for row in range(rows)]
        self._rows = []
        for row, exists in enumerate(self._row_exists):
            row_at = builder.select(exists, emit_offset(builder, x_at, _INT64(row), row_bytes), x_at)
            self._rows.append(builder.inttoptr(row_at, ir.FloatType().as_pointer()))
        self._panels = [
            builder.inttoptr(emit_offset(builder, weight_at, _INT64(panel), panel_bytes), ir.IntType(8).as_pointer())
            for panel in range(panels)
        ]
        self._cells = list(product(range(rows), range(panels)))
        self._sums = {cell: cgutils.alloca_once_value(builder, constant_vector(0)) for cell in self._cells}

    def emit(self, bits: int) -> None:
        if bits == 16:
            self._sum_floats()
        else:
            self._sum_groups(bits)
        self._store()

    def _sum_floats(self) -> None:
        builder = self._builder
        with cgutils.for_range(builder, builder.sdiv(self._in_width, _INT64(2))) as pair:
            self._prefetch(builder.mul(pair.index, _INT64(CACHE_LINE_BYTES)))
            for half in range(2):
                k = emit_offset(builder, _INT64(half), pair.index, _INT64(2))
                weights = [emit_load_fp16(builder, panel, builder.mul(k, _INT64(2 * LANES))) for panel in self._panels]
                for row, pointer in enumerate(self._rows):
                    value = emit_load_broadcast(builder, pointer, k)
                    for panel, weight in enumerate(weights):
                        emit_add_product(builder, self._sums[row, panel], value, weight)

    def _sum_groups(self, bits: int) -> None:
        builder = self._builder
        pair_bytes = 2 * LANES * bits // 8
        with cgutils.for_range(builder, builder.sdiv(self._in_width, _INT64(GROUP))) as group:
            block_at = builder.mul(group.index, _INT64(SCALES_BYTES + GROUP // 2 * pair_bytes))
            words_at = builder.mul(group.index, _INT64(GROUP_WORDS))
            self._prefetch(block_at)
            exact = {cell: cgutils.alloca_once_value(builder, _SUMS(None)) for cell in self._cells}
            with cgutils.for_range(builder, _INT64(GROUP // 2 // _PAIRS_AT_ONCE)) as run:
                run_bytes = _PAIRS_AT_ONCE * pair_bytes
                run_at = emit_offset(builder, builder.add(block_at, _INT64(SCALES_BYTES)), run.index, _INT64(run_bytes))
                for line in range(0, run_bytes, CACHE_LINE_BYTES):
                    self._prefetch(builder.add(run_at, _INT64(line)))
                for pair in range(_PAIRS_AT_ONCE):
                    weights = [self._load_pairs(bits, panel, run_at, pair) for panel in self._panels]
                    word = emit_offset(builder, builder.add(words_at, _INT64(pair)), run.index, _INT64(_PAIRS_AT_ONCE))
                    for row, pointer in enumerate(self._rows):
                        inputs = builder.bitcast(emit_load_broadcast(builder, pointer, word), _PAIRS_16)
                        for panel, weight in enumerate(weights):
                            self._add_pair_products(exact[row, panel], inputs, weight)

            weight_scales = [emit_load_fp16(builder, panel, block_at) for panel in self._panels]
            for row, panel in self._cells:
                row_scale = emit_load_broadcast(builder, self._rows[row], builder.add(words_at, _INT64(GROUP // 2)))
                group_sum = builder.sitofp(builder.load(exact[row, panel]), row_scale.type)
                emit_add_product(
                    builder, self._sums[row, panel], builder.fmul(group_sum, weight_scales[panel]), row_scale
                )

    def _load_pairs(self, bits: int, panel: Any, run_at: Any, pair: int) -> Any:
        """Load the weights of a pair of inputs, as 16-bit integers."""
        builder = self._builder
        if bits == 8:
            narrow = emit_load_as(builder, panel, builder.add(run_at, _INT64(pair * 2 * LANES)), _PAIRS_8)
            return builder.sext(narrow, _PAIRS_16)
        words = emit_load_as(builder, panel, run_at, _PAIRS_16)
        in_top_bits = builder.shl(words, _PAIRS_16([12 - 4 * pair] * 2 * LANES))
        return builder.ashr(in_top_bits, _PAIRS_16([12] * 2 * LANES))  # This shift extends the sign.

    def _add_pair_products(self, variable: Any, inputs: Any, weights: Any) -> None:
        """Add each output's two products. LLVM makes one instruction of this with VNNI, and two without."""
        builder = self._builder
        products = builder.mul(builder.sext(inputs, _PAIRS_32), builder.sext(weights, _PAIRS_32))
        even, odd = (builder.shuffle_vector(products, products, _SUMS([*range(at, 2 * LANES, 2)])) for at in (0, 1))
        builder.store(builder.add(builder.load(variable), builder.add(even, odd)), variable)

    def _store(self) -> None:
        builder = self._builder
        accumulates = builder.icmp_signed("!=", self._accumulate, _INT64(0))
        for row, exists in enumerate(self._row_exists):
            with builder.if_then(exists):
                row_at = emit_offset(builder, self._out_at, _INT64(row), self._out_row_bytes)
                for panel in range(len(self._panels)):
                    target_at = emit_offset(builder, row_at, _INT64(panel), self._out_panel_bytes)
                    target = builder.inttoptr(target_at, ir.FloatType().as_pointer())
                    total = builder.load(self._sums[row, panel])
                    with builder.if_else(accumulates) as (adding, replacing):
                        with adding:
                            previous = emit_load(builder, target, _INT64(0))
                            emit_store(builder, target, _INT64(0), builder.fadd(previous, total))
                        with replacing:
                            emit_store(builder, target, _INT64(0), total)

    def _prefetch(self, offset: Any) -> None:
        for panel in self._panels:
            emit_prefetch(self._builder, panel, self._builder.add(offset, self._prefetch_bytes))
