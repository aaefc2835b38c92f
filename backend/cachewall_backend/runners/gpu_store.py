"""What the Triton kernels read on the device: the KV pages with their stamps, and the description of a step.

`kernels.gpu.pages` describes the records.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from cachewall_backend.kernels.gpu.pages import REF_FIELDS, SPAN_FIELDS, STAMP_FIELDS, TILE_FIELDS, zero_pages
from cachewall_backend.memory.layout import PAGE_TOKENS, BlockTable, KVShape, Span, pages_for
from cachewall_backend.memory.staging import Uploader
from cachewall_backend.memory.stamps import Stamp, Stamps, stamps_after
from cachewall_backend.runners.base import CarriedTokens, Limits, Step

_ZEROING_BLOCK = 1024
_STORE_UPLOAD_BYTES = 2**19
_REF_BYTES = REF_FIELDS.value * torch.int64.itemsize
_PADDING = Span(b"", BlockTable(), start=0, end=0)


class GpuKVStore:
    """A `PageStore` whose stamps are on the device, where the kernels check them."""

    def __init__(self, shape: KVShape, pages: int, dtype: torch.dtype, device: torch.device) -> None:
        self.page_count = pages
        self.data = torch.zeros(shape.layers, pages, PAGE_TOKENS, shape.width, dtype=dtype, device=device)
        self.stamps = torch.zeros(pages, STAMP_FIELDS.value, dtype=torch.int64, device=device)
        self._uploader = Uploader(_STORE_UPLOAD_BYTES, device)

    def zero(self, pages: Sequence[int]) -> None:
        """Zero the pages in every layer, and clear their stamps."""
        layers = len(self.data)
        page_values = self.data[0, 0].numel()
        zero_pages[len(pages), layers](
            self.data, self.page_index(pages), self.stamps, self.page_count, page_values, _ZEROING_BLOCK
        )

    def stamps_for(self, span: Span) -> Stamps:
        """Copy the stamps of the pages that the span reads to the host. This waits for the device."""
        pages = [ref.page for ref in span.read_pages if 0 <= ref.page < self.page_count]
        records = self.stamps.index_select(0, self.page_index(pages)).tolist()
        known = {_partition_tag(partition): partition for partition in (span.partition, span.public.partition)}
        stamps = {}
        for page, (tag, generation, written_slots) in zip(pages, records, strict=True):
            stamps[page] = Stamp(known.get(tag), generation, written_slots)
        return Stamps(self.page_count, stamps)

    def record_write(self, span: Span) -> None:
        """Stamp the pages of a span that has been written in every layer."""
        stamps = stamps_after(span)
        records = [(_partition_tag(partition or b""), *rest) for partition, *rest in stamps.values()]
        self.stamps.index_copy_(0, self.page_index(list(stamps)), self._uploader.upload_integers(records))

    def page_index(self, pages: Sequence[int]) -> Tensor:
        """Return the pages' numbers as a tensor on the device."""
        return self._uploader.upload_integers(pages)

    def tensors(self) -> list[Tensor]:
        """Return the pages, their stamps, and the pinned memory through which stamps are written."""
        return [self.data, self.stamps, self._uploader.memory]


class StepBuffer:
    """Holds a step's description in one buffer at a fixed address, so that it is one copy and a graph can read it."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        section_sizes = {
            "spans": SPAN_FIELDS.value * limits.sequences,
            "last_rows": limits.sequences,  # by span
            "tokens": limits.step_tokens,  # by row
            "carried_rows": limits.sequences,
            "carried_samples": limits.sequences,
            "row_spans": limits.step_tokens,  # the span of each row
            "tiles": TILE_FIELDS.value * limits.step_tokens,
            "tables": REF_FIELDS.value * limits.sequences * pages_for(limits.sequence_tokens),
        }
        self._offsets: dict[str, int] = {}
        total_size = 0
        for name, size in section_sizes.items():
            self._offsets[name] = total_size
            total_size += size + size % 2  # Offsets are even, since Triton compiles anew for each alignment.
        self._packed = np.zeros(self._offsets["tables"], np.int64)  # all the other sections
        self._on_device = torch.zeros(total_size, dtype=torch.int64, device=device)
        self._uploader = Uploader(self._on_device.nbytes, device)
        self._on_device_bytes = self._on_device.view(torch.uint8)
        self.buffers = (torch.from_numpy(self._packed), self._uploader.memory, self._on_device)

        def section(name: str) -> Tensor:
            start = self._offsets[name]
            return self._on_device[start : start + section_sizes[name]]

        self.spans = section("spans")
        self.last_rows = section("last_rows")
        self.tokens = section("tokens")
        self.row_spans = section("row_spans")
        self.tiles = section("tiles")
        self.tables = section("tables")
        self._carried_rows = section("carried_rows")
        self._carried_samples = section("carried_samples")

    def load(self, step: Step, tile_tokens: int, padded_spans: int) -> int:
        """Queue the copy of a step to the device, and return its number of attention tiles.

        A span that pads is empty, and has a row and a tile that do nothing.
        """
        records: list[int] = []
        row_spans: list[int] = []
        last_rows = []
        tiles: list[int] = []
        tables = []
        page_count = 0
        spans = [*step.spans, *[_PADDING] * (padded_spans - len(step.spans))]
        for index, span in enumerate(spans):
            partition, _, start, end, public, is_long = span
            records += (start, end, len(row_spans), page_count)
            records += (_partition_tag(partition), _partition_tag(public.partition), public.pages, is_long)
            table = span.packed_read_pages()
            tables.append(table)
            page_count += len(table) // _REF_BYTES
            row_spans.append(index)
            tiles += (index, 0)
            if end - start > 1:
                row_spans += [index] * (end - start - 1)
                for offset in range(tile_tokens, end - start, tile_tokens):
                    tiles += (index, offset)
            last_rows.append(len(row_spans) - 1)

        self._pack("spans", records)
        self._pack("last_rows", last_rows)
        self._pack("tokens", [*step.tokens, *[0] * (len(row_spans) - len(step.tokens))])
        self._pack("row_spans", row_spans)
        self._pack("tiles", tiles)
        if step.carried is not None:
            self._pack("carried_rows", step.carried.rows)
            self._pack("carried_samples", step.carried.sample_indices)
        # The block tables come last, so that only the part of them that is in use is copied.
        packed = b"".join([self._packed.data, *tables])
        self._uploader.copy(np.frombuffer(packed, np.uint8), self._on_device_bytes)
        if step.carried is not None:
            self._fill_in(step.carried)
        return len(tiles) // int(TILE_FIELDS.value)

    def _pack(self, section: str, values: list[int]) -> None:
        start = self._offsets[section]
        self._packed[start : start + len(values)] = values

    def _fill_in(self, carried: CarriedTokens) -> None:
        """Put the carried tokens in their rows, on the device."""
        count = len(carried.rows)
        tokens = carried.samples.index_select(0, self._carried_samples[:count])
        self.tokens.index_copy_(0, self._carried_rows[:count], tokens)


@lru_cache(maxsize=1024)
def _partition_tag(partition: bytes) -> int:
    """Return the 64 bits of a partition that stand for it on the device."""
    return int.from_bytes(partition[:8].ljust(8, b"\xff"), signed=True)
