"""Kernels that check, write, stamp and zero KV pages, and the layout of the records that all GPU kernels read.

Each record is a few 64-bit integers in a flat tensor. A step begins with `check_pages`, which gives each span its
verdict in `faults`. Every other kernel reads that verdict first, and touches no page of a refused span.
"""

import triton
import triton.language as tl

from cachewall_backend.memory.layout import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)

# A span, in `spans`.
SPAN_FIELDS = tl.constexpr(8)
SPAN_START = tl.constexpr(0)  # the first position that it writes
SPAN_END = tl.constexpr(1)
SPAN_FIRST_ROW = tl.constexpr(2)  # among the step's tokens
SPAN_FIRST_PAGE = tl.constexpr(3)  # where its block table starts in `tables`
SPAN_PARTITION = tl.constexpr(4)
SPAN_PUBLIC_PARTITION = tl.constexpr(5)
SPAN_PUBLIC_PAGES = tl.constexpr(6)  # how many of its first pages belong to that partition
SPAN_IS_LONG = tl.constexpr(7)  # 1 if it is rotated by the frequencies of a long sequence

# An entry of a block table, in `tables`.
REF_FIELDS = tl.constexpr(2)
REF_PAGE = tl.constexpr(0)
REF_GENERATION = tl.constexpr(1)

# A page's stamp, in `stamps`.
STAMP_FIELDS = tl.constexpr(3)
STAMP_PARTITION = tl.constexpr(0)
STAMP_GENERATION = tl.constexpr(1)
STAMP_WRITTEN_SLOTS = tl.constexpr(2)

# A tile of attention's queries, in `tiles`.
TILE_FIELDS = tl.constexpr(2)
TILE_SPAN = tl.constexpr(0)
TILE_OFFSET = tl.constexpr(1)  # its first token, counted from the span's start


@triton.jit
def partition_at(span: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Return the partition that the page which holds `position` must belong to."""
    is_public = position // PAGE < tl.load(span + SPAN_PUBLIC_PAGES)
    return tl.where(is_public, tl.load(span + SPAN_PUBLIC_PARTITION), tl.load(span + SPAN_PARTITION))


@triton.jit
def is_allowed(
    span: tl.tensor, tables: tl.tensor, stamps: tl.tensor, table_index: tl.tensor, mask: tl.tensor, pool_pages: int
) -> tl.tensor:
    """Return whether the stamps let a span use these entries of its block table. The rule is that of `Stamps`."""
    ref = tables + (tl.load(span + SPAN_FIRST_PAGE) + table_index) * REF_FIELDS
    page = tl.load(ref + REF_PAGE, mask, 0)
    generation = tl.load(ref + REF_GENERATION, mask, 0)
    in_pool = mask & (page >= 0) & (page < pool_pages)

    stamp = stamps + page * STAMP_FIELDS
    stamp_partition = tl.load(stamp + STAMP_PARTITION, in_pool, 0)
    stamp_generation = tl.load(stamp + STAMP_GENERATION, in_pool, 0)
    written_slots = tl.load(stamp + STAMP_WRITTEN_SLOTS, in_pool, 0)
    expected_slots = tl.minimum(tl.load(span + SPAN_START) - table_index * PAGE, PAGE)  # from earlier steps
    is_own = (stamp_partition == partition_at(span, table_index * PAGE)) & (stamp_generation == generation)
    is_continued = (expected_slots > 0) & is_own & (written_slots == expected_slots)
    is_blank = (expected_slots <= 0) & (written_slots == 0) & (generation > stamp_generation)
    return in_pool & (is_continued | is_blank)


@triton.jit(do_not_specialize=["pool_pages", "max_tokens"])
def check_pages(
    spans: tl.tensor,
    tables: tl.tensor,
    stamps: tl.tensor,
    faults: tl.tensor,
    pool_pages: int,
    max_tokens: int,
    BLOCK: tl.constexpr,
) -> None:
    """Check every page that one span reads or writes. Its entry in `faults` becomes 1 if any is refused, else 0.

    A span that ends beyond `max_tokens` is refused too, since its splits would overrun into another span's.
    """
    span_index = tl.program_id(0)
    span = spans + span_index * SPAN_FIELDS
    end = tl.load(span + SPAN_END)
    page_count = ((end + PAGE - 1) // PAGE).to(tl.int32)
    refused = tl.zeros([BLOCK], tl.int32)
    for block_start in range(0, page_count, BLOCK):
        table_index = block_start + tl.arange(0, BLOCK)
        is_used = table_index < page_count
        allowed = is_allowed(span, tables, stamps, table_index, is_used, pool_pages)
        refused |= (is_used & (allowed == 0)).to(tl.int32)
    tl.store(faults + span_index, tl.max(refused, 0) | (end > max_tokens).to(tl.int32))


@triton.jit
def table_of(span: tl.tensor, tables: tl.tensor) -> tl.tensor:
    """Return a pointer to a span's block table."""
    return tables + tl.load(span + SPAN_FIRST_PAGE) * REF_FIELDS


@triton.jit
def slot_of(table: tl.tensor, position: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return the slot of a position, counted from the start of a layer. `table` points to a checked block table."""
    return tl.load(table + position // PAGE * REF_FIELDS + REF_PAGE, mask, 0) * PAGE + position % PAGE


@triton.jit(do_not_specialize=["row_count"])
def rotate_and_write(
    qkv: tl.tensor,
    pool: tl.tensor,
    spans: tl.tensor,
    row_spans: tl.tensor,
    tables: tl.tensor,
    faults: tl.tensor,
    rope: tl.tensor,
    bias: tl.tensor,
    qk_norm: tl.tensor,
    row_count: int,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    QK_NORM: tl.constexpr,
) -> None:
    """Apply the bias, the head norms and RoPE to some heads. Queries stay, and keys and values go to their slots.

    `rope` has three rows: the frequencies, those of a long sequence, and the amplitudes.
    """
    # A row has the query heads, the key heads and then the value heads. They are numbered through all the rows.
    ROW_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    number = tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    row = number // ROW_HEADS
    head = number % ROW_HEADS
    is_row = row < row_count
    span_index = tl.load(row_spans + row, is_row, 0)
    span = spans + span_index * SPAN_FIELDS
    position = tl.load(span + SPAN_START) + row - tl.load(span + SPAN_FIRST_ROW)
    is_token = is_row & (position < tl.load(span + SPAN_END))  # and not a row that pads a graph
    allowed = is_token & (tl.load(faults + span_index) == 0)
    slot = slot_of(table_of(span, tables), position, allowed)

    # RoPE pairs the two halves of each head.
    pair = tl.arange(0, PADDED_DIM // 2)[None, :]
    is_pair = pair < DIM // 2
    is_head = is_row & is_pair
    is_rotated = head < HEADS + KV_HEADS
    source = qkv + number.to(tl.int64) * DIM + pair
    low = tl.load(source, is_head, 0).to(tl.float32) + tl.load(bias + head * DIM + pair, is_head, 0.0).to(tl.float32)
    high = tl.load(source + DIM // 2, is_head, 0.0).to(tl.float32)
    high += tl.load(bias + head * DIM + DIM // 2 + pair, is_head, 0.0).to(tl.float32)
    if QK_NORM:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        weight = qk_norm + tl.where(head < HEADS, 0, DIM) + pair
        low = tl.where(is_rotated, low * scale * tl.load(weight, is_head, 0), low)
        high = tl.where(is_rotated, high * scale * tl.load(weight + DIM // 2, is_head, 0), high)
    angle = position.to(tl.float32) * tl.load(rope + tl.load(span + SPAN_IS_LONG) * (DIM // 2) + pair, is_pair, 0)
    amplitude = tl.load(rope + DIM + pair, is_pair, 0)
    cos = tl.where(is_rotated, tl.cos(angle) * amplitude, 1.0)
    sin = tl.where(is_rotated, tl.sin(angle) * amplitude, 0.0)
    new_low = (low * cos - high * sin).to(qkv.dtype.element_ty)
    new_high = (high * cos + low * sin).to(qkv.dtype.element_ty)

    tl.store(source, new_low, is_head & (head < HEADS))
    tl.store(source + DIM // 2, new_high, is_head & (head < HEADS))
    target = pool + (slot * 2 * KV_HEADS + head - HEADS) * DIM + pair
    write_mask = is_head & allowed & (head >= HEADS)
    tl.store(target, new_low, write_mask)
    tl.store(target + DIM // 2, new_high, write_mask)


@triton.jit
def stamp_written(
    spans: tl.tensor, tables: tl.tensor, stamps: tl.tensor, faults: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Stamp the pages that one span wrote, after the step's last layer."""
    span_index = tl.program_id(0)
    span = spans + span_index * SPAN_FIELDS
    end = tl.load(span + SPAN_END).to(tl.int32)
    if tl.load(faults + span_index) == 0:
        for block_start in range(tl.load(span + SPAN_START).to(tl.int32) // PAGE * PAGE, end, BLOCK * PAGE):
            page_start = block_start + tl.arange(0, BLOCK) * PAGE
            is_written = page_start < end
            ref = tables + (tl.load(span + SPAN_FIRST_PAGE) + page_start // PAGE) * REF_FIELDS
            stamp = stamps + tl.load(ref + REF_PAGE, is_written, 0) * STAMP_FIELDS
            tl.store(stamp + STAMP_PARTITION, partition_at(span, page_start), is_written)
            tl.store(stamp + STAMP_GENERATION, tl.load(ref + REF_GENERATION, is_written, 0), is_written)
            tl.store(stamp + STAMP_WRITTEN_SLOTS, tl.minimum(end - page_start, PAGE), is_written)


@triton.jit(do_not_specialize=["pool_pages"])
def zero_pages(
    data: tl.tensor,
    pages: tl.tensor,
    stamps: tl.tensor,
    pool_pages: int,
    PAGE_VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Zero one layer of one page. The stamp keeps its generation, so the former holder cannot write to it again."""
    page = tl.load(pages + tl.program_id(0))
    layer = tl.program_id(1).to(tl.int64)
    for block_start in range(0, PAGE_VALUES, BLOCK):
        offsets = block_start + tl.arange(0, BLOCK)
        tl.store(data + (layer * pool_pages + page) * PAGE_VALUES + offsets, 0, offsets < PAGE_VALUES)
    if layer == 0:
        stamp = stamps + page * STAMP_FIELDS
        tl.store(stamp + STAMP_PARTITION, 0)
        tl.store(stamp + STAMP_WRITTEN_SLOTS, 0)
