"""The types that describe paged KV memory, shared by the page allocator and the KV store."""

from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

PAGE_TOKENS = 16

_PACKED_REF_BYTES = 16


class KVShape(NamedTuple):
    """The dimensions of one token's keys and values."""

    layers: int
    heads: int
    head_dim: int

    @property
    def width(self) -> int:
        """The number of values for one token in one layer: the keys, then the values."""
        return 2 * self.heads * self.head_dim

    @property
    def page_values(self) -> int:
        """The number of values in one page, over all layers."""
        return self.layers * PAGE_TOKENS * self.width


class PageRef(NamedTuple):
    """An entry of a block table. Each allocation has a new, higher generation, so an old entry is void."""

    page: int
    generation: int


class BlockTable(tuple[PageRef, ...]):
    """A sequence's pages. It never changes, so it is packed for the device once, and not in every step."""

    @cached_property
    def packed(self) -> bytes:
        """Each entry's page and generation, as 64-bit integers."""
        return _pack(self)

    def extended(self, refs: Sequence[PageRef]) -> "BlockTable":
        """Return a table that has these entries too, at its end."""
        table = BlockTable([*self, *refs])
        table.packed = self.packed + _pack(refs)
        return table


class PublicPages(NamedTuple):
    """The first pages of a sequence, which hold only a public prefix and belong to that prefix's partition."""

    partition: bytes = b""
    pages: int = 0


class Span(NamedTuple):
    """One sequence's share of a step: it writes positions `start` to `end` and reads 0 to `end`."""

    partition: bytes
    block_table: Sequence[PageRef]
    start: int
    end: int
    public: PublicPages = PublicPages()
    is_long: bool = False  # Its sequence is past the model's `long_after_tokens`.

    def partition_at(self, table_index: int) -> bytes:
        """Return the partition that the page at this place in the block table must belong to."""
        if table_index < self.public.pages:
            return self.public.partition
        return self.partition

    @property
    def length(self) -> int:
        """The number of tokens that the span writes."""
        return self.end - self.start

    @property
    def written_pages(self) -> Sequence[PageRef]:
        """The entries of the block table that the span writes to."""
        return self.block_table[self.start // PAGE_TOKENS : pages_for(self.end)]

    @property
    def read_pages(self) -> Sequence[PageRef]:
        """The entries of the block table that the span reads, which include those that it writes to."""
        return self.block_table[: pages_for(self.end)]

    def packed_read_pages(self) -> bytes:
        """Return the page and generation of each of `read_pages`, as 64-bit integers."""
        if isinstance(self.block_table, BlockTable):
            return self.block_table.packed[: pages_for(self.end) * _PACKED_REF_BYTES]
        return _pack(self.read_pages)


def pages_for(tokens: int) -> int:
    """Return the number of pages that hold this many tokens."""
    return (tokens + PAGE_TOKENS - 1) // PAGE_TOKENS


def slots_of(span: Span) -> list[int]:
    """Return the slot, counted from the start of a layer, of each position that the span writes."""
    return [
        span.block_table[position // PAGE_TOKENS].page * PAGE_TOKENS + position % PAGE_TOKENS
        for position in range(span.start, span.end)
    ]


def _pack(refs: Iterable[PageRef]) -> bytes:
    return array("q", chain.from_iterable(refs)).tobytes()
