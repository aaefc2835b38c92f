"""The KV tensors. A step reaches them only through an `Access`, which exists only for spans that pass."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from cachewall_backend.errors import InvariantError
from cachewall_backend.memory.layout import PAGE_TOKENS, KVShape, Span, pages_for, slots_of
from cachewall_backend.memory.stamps import Stamps


class Pages(Protocol):
    data: Tensor  # by layer, page and slot

    def zero(self, pages: Sequence[int]) -> None: ...

    def stamps_under(self, span: Span) -> Stamps:
        """At least those of its block table."""

    def record_write(self, span: Span) -> None: ...


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """To the device, without waiting for it."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class OwnershipError(Exception):
    """Some spans disagree with the stamps. Nothing was read or written."""

    def __init__(self, reasons: dict[int, str]) -> None:
        super().__init__("; ".join(reasons.values()))
        self.reasons = reasons


class KVStore:
    def __init__(self, shape: KVShape, pages: int, dtype: torch.dtype, device: torch.device) -> None:
        self.shape = shape
        self.device = device
        self.stamps = Stamps(pages)
        self.padding_page = pages  # never handed out, so always zeros
        self.data = torch.zeros(shape.layers, pages + 1, PAGE_TOKENS, shape.width, dtype=dtype, device=device)
        self.by_page = self.data.unbind()
        self.by_slot = self.data.flatten(1, 2).unbind()

    def zero(self, pages: Sequence[int]) -> None:
        self.data.index_fill_(1, torch.tensor(pages, device=self.device), 0)
        self.stamps.record_zeroing(pages)

    def stamps_under(self, span: Span) -> Stamps:
        return self.stamps

    def record_write(self, span: Span) -> None:
        self.stamps.record_write(span)


class Access:
    """One step's right to write and read its spans, a layer at a time and the write first."""

    def __init__(self, store: KVStore, spans: Sequence[Span]) -> None:
        # A copy, so that what is used is what was checked.
        self.spans = [s._replace(block_table=tuple(s.block_table[: pages_for(s.end)])) for s in spans]
        if reasons := store.stamps.violations(self.spans):
            raise OwnershipError(reasons)
        self.store = store
        self._layers_written = 0

    @cached_property
    def _slots(self) -> Tensor:
        return torch.tensor([slot for span in self.spans for slot in slots_of(span)], device=self.store.device)

    def page_index(self, members: Sequence[int]) -> Tensor:
        """The pages of those spans, one after another, each padded to the length of the longest."""
        tables = [[ref.page for ref in self.spans[member].block_table] for member in members]
        longest = max(map(len, tables))
        padded = [table + [self.store.padding_page] * (longest - len(table)) for table in tables]
        return torch.tensor(padded, device=self.store.device).flatten()

    def write(self, layer: int, kv: Tensor) -> None:
        self.begin_write(layer)
        self.store.by_slot[layer].index_copy_(0, self._slots, kv)
        self.end_write()

    def begin_write(self, layer: int) -> None:
        """For a kernel that writes this step's tokens itself, and then reads the layer's pages in place."""
        if layer != self._layers_written:
            raise InvariantError(f"layer {layer} was written out of turn")

    def end_write(self) -> None:
        self._layers_written += 1
        if self._layers_written == self.store.shape.layers:
            for span in self.spans:
                self.store.record_write(span)

    def read(self, layer: int, page_index: Tensor, out: Tensor) -> None:
        if layer >= self._layers_written:
            raise InvariantError(f"layer {layer} was read before it was written")
        torch.index_select(self.store.by_page[layer], 0, page_index, out=out)
