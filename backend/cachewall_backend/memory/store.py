"""The KV tensors. A step reaches them only through a `StepAccess`, which checks the stamps as it is created."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from cachewall_backend.errors import InvariantError
from cachewall_backend.memory.layout import PAGE_TOKENS, KVShape, Span, slots_of
from cachewall_backend.memory.stamps import Stamps

_CACHE_LINE = 64


class PageStore(Protocol):
    """What the engine needs of KV memory, whether its stamps are on the host or on the device."""

    data: Tensor  # by layer, page and slot

    def zero(self, pages: Sequence[int]) -> None:
        """Zero the pages in every layer, and clear their stamps."""

    def stamps_for(self, span: Span) -> Stamps:
        """Return stamps that cover at least the pages that the span reads."""

    def record_write(self, span: Span) -> None:
        """Stamp the pages of a span that has been written in every layer."""

    def page_index(self, pages: Sequence[int]) -> Tensor:
        """Return the pages' numbers as a tensor on the device."""

    def tensors(self) -> Sequence[Tensor]:
        """Return every tensor that it holds, on the device or pinned, so that it can be wiped."""


class OwnershipError(Exception):
    """Some spans disagree with the stamps. Nothing was read or written."""

    def __init__(self, reasons: dict[int, str]) -> None:
        super().__init__("; ".join(reasons.values()))
        self.reasons = reasons  # by the span's index in the step


class KVStore:
    """A `PageStore` whose stamps are kept and checked on the host."""

    def __init__(self, shape: KVShape, pages: int, dtype: torch.dtype, device: torch.device) -> None:
        self.shape = shape
        self.device = device
        self.stamps = Stamps(pages)
        self.padding_page = pages  # never allocated, so always zeros
        self.data = _zeros((shape.layers, pages + 1, PAGE_TOKENS, shape.width), dtype, device)
        self.layers_by_page = self.data.unbind()
        self.layers_by_slot = self.data.flatten(1, 2).unbind()

    def zero(self, pages: Sequence[int]) -> None:
        """Zero the pages in every layer, and clear their stamps."""
        self.data.index_fill_(1, self.page_index(pages), 0)
        self.stamps.record_zeroing(pages)

    def stamps_for(self, span: Span) -> Stamps:
        """Return all the stamps, since they are at hand."""
        return self.stamps

    def record_write(self, span: Span) -> None:
        """Stamp the pages of a span that has been written in every layer."""
        self.stamps.record_write(span)

    def page_index(self, pages: Sequence[int]) -> Tensor:
        """Return the pages' numbers as a tensor on the device."""
        return torch.tensor(pages, device=self.device)

    def tensors(self) -> list[Tensor]:
        """Return the pages, which are all that it holds in tensors."""
        return [self.data]


class StepAccess:
    """One step's right to write and read its spans, a layer at a time and the write first.

    Creating one raises `OwnershipError` if any span disagrees with the stamps.
    """

    def __init__(self, store: KVStore, spans: Sequence[Span]) -> None:
        # The block tables are copied, so that what is used is what was checked.
        self.spans = [span._replace(block_table=tuple(span.read_pages)) for span in spans]
        reasons = store.stamps.violations(self.spans)
        if reasons:
            raise OwnershipError(reasons)
        self.store = store
        self._layers_written = 0

    @cached_property
    def _slots(self) -> Tensor:
        slots = []
        for span in self.spans:
            slots += slots_of(span)
        return torch.tensor(slots, device=self.store.device)

    def page_index(self, span_indices: Sequence[int]) -> Tensor:
        """Return the pages of those spans, one block table after another, each padded to the length of the longest."""
        tables = [self.spans[index].block_table for index in span_indices]
        longest = max(len(table) for table in tables)
        pages = []
        for table in tables:
            pages += [ref.page for ref in table]
            pages += [self.store.padding_page] * (longest - len(table))
        return torch.tensor(pages, device=self.store.device)

    def write(self, layer: int, kv: Tensor) -> None:
        """Write one layer's keys and values, which have a row for each token of the step."""
        if layer != self._layers_written:
            raise InvariantError(f"layer {layer} was written out of turn")
        self.store.layers_by_slot[layer].index_copy_(0, self._slots, kv)
        self._layers_written += 1
        if self._layers_written == self.store.shape.layers:
            self.record_written()

    def record_written(self) -> None:
        """Stamp the pages, once every layer is written. A kernel that writes them in place calls this itself."""
        for span in self.spans:
            self.store.record_write(span)

    def read(self, layer: int, page_index: Tensor, out: Tensor) -> None:
        """Copy one layer of the pages in `page_index` to `out`."""
        if layer >= self._layers_written:
            raise InvariantError(f"layer {layer} was read before it was written")
        torch.index_select(self.store.layers_by_page[layer], 0, page_index, out=out)


def _zeros(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate zeros. On a CPU they come from NumPy, which asks the system for huge pages."""
    if device.type != "cpu":
        return torch.zeros(size, dtype=dtype, device=device)
    size_bytes = math.prod(size) * dtype.itemsize
    try:
        block = np.empty(size_bytes + _CACHE_LINE, np.uint8)
    except MemoryError as error:
        raise torch.OutOfMemoryError(str(error)) from error
    aligned = block[-block.ctypes.data % _CACHE_LINE :][:size_bytes]
    return torch.from_numpy(aligned).view(dtype).view(size).zero_()
