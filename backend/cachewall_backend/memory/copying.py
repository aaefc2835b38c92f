"""Copying whole pages of KV out of one worker's pool and into another's, under the same ownership check as a step."""

from torch import Tensor

from cachewall_backend.errors import InvariantError
from cachewall_backend.memory.layout import PAGE_TOKENS, Span
from cachewall_backend.memory.store import OwnershipError, PageStore


def copy_out(store: PageStore, span: Span) -> Tensor:
    """Return the span's KV by layer, page and slot, with zeros after its end.

    It is a copy, so the pages may be freed while it is being sent.
    """
    if not store.stamps_for(span).is_written(span):
        raise OwnershipError({0: "a page does not hold what was asked for"})
    values = store.data.index_select(1, _page_index(store, span))
    _zero_after_end(values, span)
    return values


def copy_in(store: PageStore, span: Span, values: Tensor) -> None:
    """Write KV from `copy_out` to the span's pages and stamp them, or raise `OwnershipError` and write nothing."""
    reasons = store.stamps_for(span).violations([span])
    if reasons:
        raise OwnershipError(reasons)
    _zero_after_end(values, span)  # Whatever was sent, a slot that the stamp calls unwritten stays blank.
    store.data.index_copy_(1, _page_index(store, span), values)
    store.record_write(span)


def _page_index(store: PageStore, span: Span) -> Tensor:
    if span.start % PAGE_TOKENS:
        raise InvariantError("a copy must begin where a page does")
    return store.page_index([ref.page for ref in span.written_pages])


def _zero_after_end(values: Tensor, span: Span) -> None:
    last_page_tokens = span.end % PAGE_TOKENS
    if last_page_tokens:
        values[:, -1, last_page_tokens:].zero_()
