"""Writing, stamping and zeroing pages.

A span is five integers: its first position, its end, its first row, where its block table starts, and its owner.
An entry of a block table is a page and a generation. A stamp is an owner, a generation and the slots written.
"""

import triton
import triton.language as tl

from cachewall_backend.memory.layout import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)


@triton.jit
def checked_page(
    spans: tl.tensor,
    span: tl.tensor,
    tables: tl.tensor,
    stamps: tl.tensor,
    position: tl.tensor,
    wanted: tl.tensor,
    pool_pages: int,
) -> tuple[tl.tensor, tl.tensor]:
    """The page that holds `position`, and whether its stamp lets this span use it. The rule is that of `Stamps`."""
    start, table, owner = tl.load(spans + span * 5), tl.load(spans + span * 5 + 3), tl.load(spans + span * 5 + 4)
    entry = tables + (table + position // PAGE) * 2
    page, generation = tl.load(entry, wanted, 0), tl.load(entry + 1, wanted, 0)
    inside = wanted & (page >= 0) & (page < pool_pages)
    stamp = stamps + page * 3
    its_owner, its_generation, written = (
        tl.load(stamp, inside, 0),
        tl.load(stamp + 1, inside, 0),
        tl.load(stamp + 2, inside, 0),
    )
    due = tl.minimum(start - position // PAGE * PAGE, PAGE)  # slots from earlier steps
    continued = (due > 0) & (its_owner == owner) & (its_generation == generation) & (written == due)
    blank = (due <= 0) & (written == 0) & (generation > its_generation)
    return page, inside & (continued | blank)


@triton.jit(do_not_specialize=["pool_pages"])
def rotate_and_write(
    qkv: tl.tensor,
    pool: tl.tensor,
    spans: tl.tensor,
    row_spans: tl.tensor,
    tables: tl.tensor,
    stamps: tl.tensor,
    faults: tl.tensor,
    frequencies: tl.tensor,
    qk_norm: tl.tensor,
    pool_pages: int,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    QK_NORM: tl.constexpr,
) -> None:
    """For one token: norms and RoPE, the queries back in place, and the keys and values into their slot."""
    row = tl.program_id(0).to(tl.int64)
    span = tl.load(row_spans + row)
    position = tl.load(spans + span * 5) + row - tl.load(spans + span * 5 + 2)
    live = position < tl.load(spans + span * 5 + 1)  # not a row that pads a graph
    page, sound = checked_page(spans, span, tables, stamps, position, live, pool_pages)
    tl.store(faults + span, 1, live & (sound == 0))

    head, pair = tl.arange(0, ALL_HEADS)[:, None], tl.arange(0, DIM // 2)[None, :]
    real, turned = head < HEADS + 2 * KV_HEADS, head < HEADS + KV_HEADS
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + pair
    low, high = tl.load(source, real, 0).to(tl.float32), tl.load(source + DIM // 2, real, 0).to(tl.float32)
    if QK_NORM:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        weight = qk_norm + tl.where(head < HEADS, 0, DIM) + pair
        low = tl.where(turned, low * scale * tl.load(weight).to(tl.float32), low)
        high = tl.where(turned, high * scale * tl.load(weight + DIM // 2).to(tl.float32), high)
    angle = position.to(tl.float32) * tl.load(frequencies + pair)
    cos, sin = tl.where(turned, tl.cos(angle), 1.0), tl.where(turned, tl.sin(angle), 0.0)
    new_low, new_high = (
        (low * cos - high * sin).to(qkv.dtype.element_ty),
        (high * cos + low * sin).to(qkv.dtype.element_ty),
    )
    tl.store(source, new_low, head < HEADS)
    tl.store(source + DIM // 2, new_high, head < HEADS)
    target = pool + ((page * PAGE + position % PAGE) * 2 * KV_HEADS + head - HEADS) * DIM + pair
    writes = real & (tl.where(sound, head, 0) >= HEADS)  # The interpreter cannot broadcast a scalar into a mask.
    tl.store(target, new_low, writes)
    tl.store(target + DIM // 2, new_high, writes)


@triton.jit
def stamp_written(
    spans: tl.tensor, row_spans: tl.tensor, tables: tl.tensor, stamps: tl.tensor, faults: tl.tensor
) -> None:
    """After the last layer. The last token that a span wrote to a page stamps it."""
    row = tl.program_id(0)
    span = tl.load(row_spans + row)
    position, end = tl.load(spans + span * 5) + row - tl.load(spans + span * 5 + 2), tl.load(spans + span * 5 + 1)
    if (position < end) & ((position == end - 1) | (position % PAGE == PAGE - 1)) & (tl.load(faults + span) == 0):
        entry = tables + (tl.load(spans + span * 5 + 3) + position // PAGE) * 2
        stamp = stamps + tl.load(entry) * 3
        tl.store(stamp, tl.load(spans + span * 5 + 4))
        tl.store(stamp + 1, tl.load(entry + 1))
        tl.store(stamp + 2, position % PAGE + 1)


@triton.jit(do_not_specialize=["pool_pages"])
def zero_pages(
    data: tl.tensor,
    pages: tl.tensor,
    stamps: tl.tensor,
    pool_pages: int,
    PAGE_VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One page of one layer. The generation stays, so that the former owner cannot write to the blank page."""
    page, layer = tl.load(pages + tl.program_id(0)), tl.program_id(1).to(tl.int64)
    for first in range(0, PAGE_VALUES, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(data + (layer * pool_pages + page) * PAGE_VALUES + at, 0, at < PAGE_VALUES)
    if layer == 0:
        tl.store(stamps + page * 3, 0)
        tl.store(stamps + page * 3 + 2, 0)
