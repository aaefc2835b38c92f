"""Kernels that check, write, stamp and zero KV pages, and the layout of the records that all GPU kernels read.

Each record is a few 64-bit integers in a flat tensor.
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
def checked_page(
    span: tl.tensor, tables: tl.tensor, stamps: tl.tensor, position: tl.tensor, mask: tl.tensor, pool_pages: int
) -> tuple[tl.tensor, tl.tensor]:
    """Return the page that holds `position`, and whether its stamp lets the span use it.

    `span` points to the span's record. The rule is that of `Stamps`.
    """
    start = tl.load(span + SPAN_START)
    first_page = tl.load(span + SPAN_FIRST_PAGE)
    partition = partition_at(span, position)
    ref = tables + (first_page + position // PAGE) * REF_FIELDS
    page = tl.load(ref + REF_PAGE, mask, 0)
    generation = tl.load(ref + REF_GENERATION, mask, 0)
    in_pool = mask & (page >= 0) & (page < pool_pages)

    stamp = stamps + page * STAMP_FIELDS
    stamp_partition = tl.load(stamp + STAMP_PARTITION, in_pool, 0)
    stamp_generation = tl.load(stamp + STAMP_GENERATION, in_pool, 0)
    written_slots = tl.load(stamp + STAMP_WRITTEN_SLOTS, in_pool, 0)
    expected_slots = tl.minimum(start - position // PAGE * PAGE, PAGE)  # from earlier steps
    is_own = (stamp_partition == partition) & (stamp_generation == generation)
    is_continued = (expected_slots > 0) & is_own & (written_slots == expected_slots)
    is_blank = (expected_slots <= 0) & (written_slots == 0) & (generation > stamp_generation)
    return page, in_pool & (is_continued | is_blank)


@triton.jit(do_not_specialize=["pool_pages"])
def rotate_and_write(
    qkv: tl.tensor,
    pool: tl.tensor,
    spans: tl.tensor,
    row_spans: tl.tensor,
    tables: tl.tensor,
    stamps: tl.tensor,
    faults: tl.tensor,
    rope: tl.tensor,
    bias: tl.tensor,
    qk_norm: tl.tensor,
    pool_pages: int,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    QK_NORM: tl.constexpr,
) -> None:
    """Apply the bias, the head norms and RoPE to one token. Its queries stay, and its keys and values go to its slot.

    `rope` has three rows: the frequencies, those of a long sequence, and the amplitudes.
    """
    row = tl.program_id(0).to(tl.int64)
    span_index = tl.load(row_spans + row)
    span = spans + span_index * SPAN_FIELDS
    position = tl.load(span + SPAN_START) + row - tl.load(span + SPAN_FIRST_ROW)
    is_token = position < tl.load(span + SPAN_END)  # and not a row that pads a graph
    page, allowed = checked_page(span, tables, stamps, position, is_token, pool_pages)
    tl.store(faults + span_index, 1, is_token & (allowed == 0))

    # A row has the query heads, the key heads and then the value heads. RoPE pairs the two halves of each.
    head = tl.arange(0, PADDED_HEADS)[:, None]
    pair = tl.arange(0, PADDED_DIM // 2)[None, :]
    is_pair = pair < DIM // 2
    is_head = (head < HEADS + 2 * KV_HEADS) & is_pair
    is_rotated = head < HEADS + KV_HEADS
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + pair
    low = tl.load(source, is_head, 0).to(tl.float32) + tl.load(bias + head * DIM + pair, is_head, 0).to(tl.float32)
    high = tl.load(source + DIM // 2, is_head, 0).to(tl.float32)
    high += tl.load(bias + head * DIM + DIM // 2 + pair, is_head, 0).to(tl.float32)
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

    tl.store(source, new_low, (head < HEADS) & is_pair)
    tl.store(source + DIM // 2, new_high, (head < HEADS) & is_pair)
    target = pool + ((page * PAGE + position % PAGE) * 2 * KV_HEADS + head - HEADS) * DIM + pair
    # This is `allowed & (head >= HEADS)`, but the interpreter cannot broadcast a scalar into a mask.
    write_mask = is_head & (tl.where(allowed, head, 0) >= HEADS)
    tl.store(target, new_low, write_mask)
    tl.store(target + DIM // 2, new_high, write_mask)


@triton.jit
def stamp_written(
    spans: tl.tensor, row_spans: tl.tensor, tables: tl.tensor, stamps: tl.tensor, faults: tl.tensor
) -> None:
    """Stamp the pages that a step wrote, after its last layer. A span's last token in each page does it."""
    row = tl.program_id(0)
    span_index = tl.load(row_spans + row)
    span = spans + span_index * SPAN_FIELDS
    position = tl.load(span + SPAN_START) + row - tl.load(span + SPAN_FIRST_ROW)
    end = tl.load(span + SPAN_END)
    is_last_in_page = (position == end - 1) | (position % PAGE == PAGE - 1)
    if (position < end) & is_last_in_page & (tl.load(faults + span_index) == 0):
        ref = tables + (tl.load(span + SPAN_FIRST_PAGE) + position // PAGE) * REF_FIELDS
        stamp = stamps + tl.load(ref + REF_PAGE) * STAMP_FIELDS
        tl.store(stamp + STAMP_PARTITION, partition_at(span, position))
        tl.store(stamp + STAMP_GENERATION, tl.load(ref + REF_GENERATION))
        tl.store(stamp + STAMP_WRITTEN_SLOTS, position % PAGE + 1)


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
