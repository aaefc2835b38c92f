"""Copying KV out of one pool and into another, under the same stamps as a step."""

import torch
from torch import Tensor

from cachewall_backend.memory.layout import Span, slots_of
from cachewall_backend.memory.store import OwnershipError, Pages, upload


def copy_out(store: Pages, span: Span) -> Tensor:
    """By layer and token. A copy, so the pages may be freed while it travels."""
    if not store.stamps_under(span).hold(span):
        raise OwnershipError({0: "a page does not hold what was asked for"})
    return store.data.flatten(1, 2).index_select(1, _slots(store, span))


def land(store: Pages, span: Span, values: Tensor) -> None:
    if reasons := store.stamps_under(span).violations([span]):
        raise OwnershipError(reasons)
    store.data.flatten(1, 2).index_copy_(1, _slots(store, span), values)
    store.record_write(span)


def _slots(store: Pages, span: Span) -> Tensor:
    return upload(slots_of(span), torch.int64, store.data.device)
