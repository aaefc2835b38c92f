"""Copying KV out of one worker's pages and into another's, under the same ownership check as a step."""

import torch
from torch import Tensor

from cachewall_backend.memory.layout import Span, slots_of
from cachewall_backend.memory.store import OwnershipError, PageStore, upload


def copy_out(store: PageStore, span: Span) -> Tensor:
    """Return the span's KV, by layer and token. It is a copy, so the pages may be freed while it is being sent."""
    if not store.stamps_for(span).is_written(span):
        raise OwnershipError({0: "a page does not hold what was asked for"})
    return store.data.flatten(1, 2).index_select(1, _slots(store, span))


def copy_in(store: PageStore, span: Span, values: Tensor) -> None:
    """Write KV from `copy_out` to the span's pages and stamp them, or raise `OwnershipError` and write nothing."""
    reasons = store.stamps_for(span).violations([span])
    if reasons:
        raise OwnershipError(reasons)
    store.data.flatten(1, 2).index_copy_(1, _slots(store, span), values)
    store.record_write(span)


def _slots(store: PageStore, span: Span) -> Tensor:
    return upload(slots_of(span), torch.int64, store.data.device)
