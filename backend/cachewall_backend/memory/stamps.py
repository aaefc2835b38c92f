"""The ownership check, which makes sure that a sequence reads only pages that its own partition has written.

Every page carries a stamp: whose data it holds, from which allocation, and how many of its slots are written. Only a
completed write sets a stamp and only zeroing clears one. The scheduler and the allocator have no say, so a mistake in
their records shows up here as a block table that disagrees with the stamps.

A public page has its prefix's partition in its stamp. So every sequence of that prefix may read it, as one of its
public pages and nowhere else. Like any full page, it cannot be written again.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cachewall_backend.memory.layout import PAGE_TOKENS, PageRef, Span


class Stamp(NamedTuple):
    """What was last written to a page."""

    partition: bytes | None
    generation: int
    written_slots: int


_BLANK = Stamp(partition=None, generation=0, written_slots=0)


class Stamps:
    """The stamps of a pool's pages. Those that are not in `known` start blank."""

    def __init__(self, pages: int, known: Mapping[int, Stamp] = {}) -> None:
        self._page_count = pages
        self._stamps = dict(known)

    def __getitem__(self, page: int) -> Stamp:
        return self._stamps.get(page, _BLANK)

    def violations(self, spans: Sequence[Span]) -> dict[int, str]:
        """Return why each offending span may not run, keyed by its index in `spans`."""
        reasons = {}
        for index, span in enumerate(spans):
            reason = self._violation(span)
            if reason is not None:
                reasons[index] = reason
        return write_violations(spans, reasons)

    def is_written(self, span: Span) -> bool:
        """Return whether the span's own positions have been written, through this very block table."""
        for page, expected in stamps_after(span).items():
            stamp = self[page]
            if stamp.partition != expected.partition or stamp.generation != expected.generation:
                return False
            if stamp.written_slots < expected.written_slots:
                return False
        return True

    def record_write(self, span: Span) -> None:
        """Stamp the pages of a span that has been written in every layer."""
        for page, stamp in stamps_after(span).items():
            self._stamps[page] = stamp

    def record_zeroing(self, pages: Iterable[int]) -> None:
        """Clear the stamps of zeroed pages. The generation stays, so the former holder cannot write to them either."""
        for page in pages:
            self._stamps[page] = Stamp(None, self[page].generation, 0)

    def _violation(self, span: Span) -> str | None:
        """Return the first way in which the span's block table disagrees with the stamps, if any."""
        refs = span.read_pages
        checked_pages = self._sound_full_pages(span)
        for table_index, (page, generation) in enumerate(refs[checked_pages:], start=checked_pages):
            if not 0 <= page < self._page_count:
                return "a page lies outside the pool"
            stamp = self[page]
            # The slots that earlier steps should have written. It is negative for a page past the span's start.
            expected_slots = min(PAGE_TOKENS, span.start - table_index * PAGE_TOKENS)
            if stamp.written_slots and stamp.partition != span.partition_at(table_index):
                return "a page belongs to another partition"
            if stamp.written_slots < expected_slots:
                return "a page has not been written"
            if stamp.written_slots > max(expected_slots, 0):
                return "a write would overwrite a page"
            is_continued = stamp.written_slots > 0 and generation == stamp.generation
            is_newly_allocated = stamp.written_slots == 0 and generation > stamp.generation
            if not (is_continued or is_newly_allocated):
                return "a page is of another generation"
        return None

    def _sound_full_pages(self, span: Span) -> int:
        """Return how many full pages the span reads, if each has just the stamp that it should, and 0 if not.

        They are most of a long context, and one comparison is enough for each.
        """
        refs = span.block_table[: max(0, span.start // PAGE_TOKENS)]
        public_pages = max(0, span.public.pages)
        is_public_sound = self._are_full(refs[:public_pages], span.public.partition)
        if is_public_sound and self._are_full(refs[public_pages:], span.partition):
            return len(refs)
        return 0

    def _are_full(self, refs: Sequence[PageRef], partition: bytes) -> bool:
        stamps = self._stamps
        return all(stamps.get(page) == (partition, generation, PAGE_TOKENS) for page, generation in refs)


def stamps_after(span: Span) -> dict[int, Stamp]:
    """Return the stamp that each page that the span writes to should have afterwards."""
    stamps = {}
    for table_index, (page, generation) in enumerate(span.written_pages, start=span.start // PAGE_TOKENS):
        written_slots = min(PAGE_TOKENS, span.end - table_index * PAGE_TOKENS)
        stamps[page] = Stamp(span.partition_at(table_index), generation, written_slots)
    return stamps


def write_violations(spans: Sequence[Span], known: Mapping[int, str] = {}) -> dict[int, str]:
    """Return the `known` violations, together with those that show without any stamp, keyed by the span's index."""
    reasons = dict(known)
    writer_by_page: dict[int, int] = {}
    for index, span in enumerate(spans):
        _, block_table, start, end, _, _ = span
        if not 0 <= start < end <= len(block_table) * PAGE_TOKENS:
            reasons[index] = "the block table does not cover the sequence"
        if index in reasons:
            continue
        for page, _ in block_table[start // PAGE_TOKENS : (end - 1) // PAGE_TOKENS + 1]:
            if page in writer_by_page:
                reasons[writer_by_page[page]] = "a page has two writers"
                reasons[index] = "a page has two writers"
            writer_by_page[page] = index
    return reasons
