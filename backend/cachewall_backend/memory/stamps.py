"""Write before read.

Every page carries a stamp: whose data it holds, from which allocation, and how many of its slots are
written. Only a completed write sets a stamp and only zeroing clears one. The scheduler's books have no say,
so a mistake in them shows up here as a block table that disagrees with the stamps.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cachewall_backend.memory.layout import PAGE_TOKENS, Span, pages_for


class Stamp(NamedTuple):
    partition: bytes | None
    generation: int
    written: int


class Stamps:
    def __init__(self, pages: int, known: Mapping[int, Stamp] = {}) -> None:
        self._stamps = [Stamp(None, 0, 0)] * pages
        for page, stamp in known.items():
            self._stamps[page] = stamp

    def __getitem__(self, page: int) -> Stamp:
        return self._stamps[page]

    def violations(self, spans: Sequence[Span]) -> dict[int, str]:
        """Why each offending span, by its position in `spans`, may not run."""
        found = {i: reason for i, span in enumerate(spans) if (reason := self._violation(span))}
        return write_violations(spans, found)

    def hold(self, span: Span) -> bool:
        """Whether the span's own positions have been written, by this very block table."""
        pairs = ((self._stamps[page], due) for page, due in stamps_after(span).items())
        return all(stamp[:2] == due[:2] and stamp.written >= due.written for stamp, due in pairs)

    def record_write(self, span: Span) -> None:
        for page, stamp in stamps_after(span).items():
            self._stamps[page] = stamp

    def record_zeroing(self, pages: Iterable[int]) -> None:
        # The generation stays, so that the former owner cannot write to the blank page either.
        for page in pages:
            self._stamps[page] = Stamp(None, self._stamps[page].generation, 0)

    def _violation(self, span: Span) -> str | None:
        for position, (page, generation) in enumerate(span.block_table[: pages_for(span.end)]):
            if not 0 <= page < len(self._stamps):
                return "a page lies outside the pool"
            stamp = self._stamps[page]
            before = min(PAGE_TOKENS, span.start - position * PAGE_TOKENS)  # slots due from earlier steps
            if stamp.written and stamp.partition != span.partition:
                return "a page belongs to another partition"
            if stamp.written < before:
                return "a page has not been written"
            if stamp.written > max(before, 0):
                return "a write would overwrite a page"
            if not (generation == stamp.generation if stamp.written else generation > stamp.generation):
                return "a page is of another generation"
        return None


def stamps_after(span: Span) -> dict[int, Stamp]:
    refs = enumerate(span.block_table[span.start // PAGE_TOKENS : pages_for(span.end)], span.start // PAGE_TOKENS)
    return {
        page: Stamp(span.partition, generation, min(PAGE_TOKENS, span.end - position * PAGE_TOKENS))
        for position, (page, generation) in refs
    }


def write_violations(spans: Sequence[Span], known: Mapping[int, str] = {}) -> dict[int, str]:
    """What shows without any stamp, beside the violations that are `known`."""
    short = [i for i, span in enumerate(spans) if not 0 <= span.start < span.end <= len(span.block_table) * PAGE_TOKENS]
    found = {**known, **dict.fromkeys(short, "the block table does not cover the sequence")}
    targets = {i: _written_pages(span) for i, span in enumerate(spans) if i not in found}
    writers = Counter(page for pages in targets.values() for page in pages)
    return found | {
        i: "a page has two writers" for i, pages in targets.items() if any(writers[page] > 1 for page in pages)
    }


def _written_pages(span: Span) -> list[int]:
    return [ref.page for ref in span.block_table[span.start // PAGE_TOKENS : pages_for(span.end)]]
