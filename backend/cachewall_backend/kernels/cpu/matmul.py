"""Matrix products over packed weights.

Each output is summed in the order of the inputs, whatever the tile and the number of rows. So a row's result does not
depend on the other rows.
"""

from functools import cache

from cachewall_backend.kernels.cpu.layout import GROUP_WORDS, LANES, OPERATION, STEP
from cachewall_backend.kernels.cpu.native import Kernel, records_at
from cachewall_backend.kernels.cpu.packing import GROUP, SCALES_BYTES
from cachewall_backend.kernels.cpu.tiles import multiply_tile

_BLOCK_ROWS = 96  # of the input, which stay in the cache while the panels go by
_ONE_ROW_PANELS = 2
_ONE_ROW_PREFETCH_BYTES = 4096

# The rows and panels of a tile that fills the registers, by whether they are AVX-512's and whether it is quantized.
_TILES = {(True, False): (8, 3), (True, True): (8, 2), (False, False): (6, 1), (False, True): (4, 1)}


@cache
def matmul_for(bits: int, avx512: bool) -> Kernel:
    """Return the operation that multiplies rows by a weight of so many bits.

    Its source has floats for 16 bits, and rounded rows otherwise.
    """
    tile_rows, tile_panels = _TILES[avx512, bits < 16]
    few_rows = tile_rows // 2

    def matmul(operation_at: int, step_at: int, part: int, parts: int) -> None:
        operation = records_at(operation_at, 1, OPERATION)[0]
        rows = records_at(step_at, 1, STEP)[0].rows
        in_width = operation.in_width
        panel_bytes = in_width * LANES * bits // 8
        if bits == 16:
            row_bytes = 4 * in_width
        else:
            groups = in_width // GROUP
            row_bytes = groups * 4 * GROUP_WORDS
            panel_bytes += groups * SCALES_BYTES
        out_row_bytes = 4 * operation.out_width
        panels = operation.out_width // LANES

        # The part's panels are cut into runs, and a tile takes one panel of each. So memory is read in long streams.
        streams = _ONE_ROW_PANELS if rows == 1 else tile_panels
        tiles = (panels + streams - 1) // streams
        first_panel = tiles * part // parts * streams
        end_panel = min(panels, tiles * (part + 1) // parts * streams)
        run = (end_panel - first_panel) // streams
        strides = (row_bytes, run * panel_bytes, out_row_bytes, run * 4 * LANES)
        ahead = _ONE_ROW_PREFETCH_BYTES if rows == 1 else panel_bytes

        for block_start in range(0, rows, _BLOCK_ROWS):
            block_end = min(rows, block_start + _BLOCK_ROWS)
            for panel in range(first_panel, end_panel):
                is_left_over = panel >= first_panel + run * streams
                if panel >= first_panel + run and not is_left_over:
                    continue
                for row in range(block_start, block_end, few_rows if is_left_over else tile_rows):
                    addresses = (
                        operation.source + row * row_bytes,
                        operation.weight + panel * panel_bytes,
                        operation.target + row * out_row_bytes + panel * 4 * LANES,
                    )
                    sizes = (block_end - row, in_width, *strides, ahead, operation.accumulate)
                    if is_left_over:
                        multiply_tile(bits, few_rows, 1, addresses, sizes)
                    elif rows == 1:
                        multiply_tile(bits, 1, _ONE_ROW_PANELS, addresses, sizes)
                    elif block_end - row <= few_rows:
                        multiply_tile(bits, few_rows, tile_panels, addresses, sizes)
                    else:
                        multiply_tile(bits, tile_rows, tile_panels, addresses, sizes)

    matmul.__qualname__ = f"matmul_{bits}_bits_{tile_rows}_rows"  # Each has a file of its own in the cache.
    return matmul
