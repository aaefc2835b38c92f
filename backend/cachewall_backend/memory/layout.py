"""The few terms that the books and the store have in common."""

from collections.abc import Sequence
from typing import NamedTuple

PAGE_TOKENS = 16


class KVShape(NamedTuple):
    layers: int
    heads: int
    head_dim: int

    @property
    def width(self) -> int:
        """Values per token and layer: the keys, then the values."""
        return 2 * self.heads * self.head_dim


class PageRef(NamedTuple):
    """An entry of a block table. Each allocation has a new, higher generation, so an old entry is void."""

    page: int
    generation: int


class Span(NamedTuple):
    """One sequence's share of a step: it writes positions `start` to `end` and reads 0 to `end`."""

    partition: bytes
    block_table: Sequence[PageRef]
    start: int
    end: int


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def slots_of(span: Span) -> list[int]:
    """Where in a layer each position that it writes lies."""
    positions = range(span.start, span.end)
    return [span.block_table[at // PAGE_TOKENS].page * PAGE_TOKENS + at % PAGE_TOKENS for at in positions]
