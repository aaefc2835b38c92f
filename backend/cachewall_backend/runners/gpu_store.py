"""What the Triton kernels read on the device: the KV pages with their stamps, and the description of a step.

`kernels.gpu.pages` describes the records.
"""

from array import array
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from cachewall_backend.kernels.gpu.pages import REF_FIELDS, SPAN_FIELDS, STAMP_FIELDS, TILE_FIELDS, zero_pages
from cachewall_backend.memory.layout import PAGE_TOKENS, KVShape, Span, pages_for
from cachewall_backend.memory.stamps import Stamp, Stamps, stamps_after
from cachewall_backend.memory.store import upload
from cachewall_backend.runners.base import Limits, Step

_ZEROING_BLOCK = 1024


class GpuKVStore:
    """A `PageStore` whose stamps are on the device, where the kernels check them."""

    def __init__(self, shape: KVShape, pages: int, dtype: torch.dtype, device: torch.device) -> None:
        self.page_count = pages
        self.data = torch.zeros(shape.layers, pages, PAGE_TOKENS, shape.width, dtype=dtype, device=device)
        self.stamps = torch.zeros(pages, STAMP_FIELDS.value, dtype=torch.int64, device=device)

    def zero(self, pages: Sequence[int]) -> None:
        """Zero the pages in every layer, and clear their stamps."""
        layers = len(self.data)
        page_values = self.data[0, 0].numel()
        zero_pages[len(pages), layers](
            self.data, self._upload(pages), self.stamps, self.page_count, page_values, _ZEROING_BLOCK
        )

    def stamps_for(self, span: Span) -> Stamps:
        """Copy the stamps of the span's block table to the host. This waits for the device."""
        pages = [ref.page for ref in span.block_table if 0 <= ref.page < self.page_count]
        records = self.stamps.index_select(0, self._upload(pages)).tolist()
        known = {_partition_tag(partition): partition for partition in (span.partition, span.public.partition)}
        stamps = {}
        for page, (tag, generation, written_slots) in zip(pages, records, strict=True):
            stamps[page] = Stamp(known.get(tag), generation, written_slots)
        return Stamps(self.page_count, stamps)

    def record_write(self, span: Span) -> None:
        """Stamp the pages of a span that has been written in every layer."""
        stamps = stamps_after(span)
        records = [(_partition_tag(partition or b""), *rest) for partition, *rest in stamps.values()]
        self.stamps.index_copy_(0, self._upload(list(stamps)), self._upload(records))

    def _upload(self, integers: object) -> Tensor:
        return upload(integers, torch.int64, self.data.device)


class StepBuffer:
    """Holds a step's description in one buffer at a fixed address, so that it is one copy and a graph can read it."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        section_sizes = {
            "spans": SPAN_FIELDS.value * limits.sequences,
            "last_rows": limits.sequences,  # by span
            "tokens": limits.step_tokens,  # by row
            "row_spans": limits.step_tokens,  # the span of each row
            "tiles": TILE_FIELDS.value * limits.step_tokens,
            "tables": REF_FIELDS.value * limits.sequences * pages_for(limits.sequence_tokens),
        }
        self._offsets: dict[str, int] = {}
        total_size = 0
        for name, size in section_sizes.items():
            self._offsets[name] = total_size
            total_size += size + size % 2  # Offsets are even, since Triton compiles anew for each alignment.
        self._staging = torch.zeros(total_size, dtype=torch.int64, pin_memory=device.type == "cuda")
        self._on_device = torch.zeros(total_size, dtype=torch.int64, device=device)
        self.buffers = (self._staging, self._on_device)

        def section(name: str) -> Tensor:
            start = self._offsets[name]
            return self._on_device[start : start + section_sizes[name]]

        self.spans = section("spans")
        self.last_rows = section("last_rows")
        self.tokens = section("tokens")
        self.row_spans = section("row_spans")
        self.tiles = section("tiles")
        self.tables = section("tables")

    def load(self, step: Step, tile_tokens: int, padded_spans: int) -> int:
        """Copy a step to the device, and return its number of attention tiles.

        A span that pads is empty, and has a row and a tile that do nothing.
        """
        sections: dict[str, list[int]] = {name: [] for name in self._offsets}
        tables = array("q")
        row_count = 0
        for index in range(max(padded_spans, len(step.spans))):
            first_page = len(tables) // REF_FIELDS.value
            if index < len(step.spans):
                span = step.spans[index]
                sections["spans"] += [span.start, span.end, row_count, first_page, _partition_tag(span.partition)]
                sections["spans"] += [_partition_tag(span.public.partition), span.public.pages, int(span.is_long)]
                tables.extend(chain.from_iterable(span.read_pages))
                span_rows = max(1, span.length)
            else:
                sections["spans"] += [0, 0, row_count, first_page, 0, 0, 0, 0]
                span_rows = 1
            sections["row_spans"] += [index] * span_rows
            for offset in range(0, span_rows, tile_tokens):
                sections["tiles"] += [index, offset]
            row_count += span_rows
            sections["last_rows"].append(row_count - 1)
        sections["tokens"] = list(step.tokens) + [0] * (row_count - len(step.tokens))

        # The block tables come last, so that only the part of them that is in use is copied.
        packed = array("q", bytes(tables.itemsize * self._offsets["tables"])) + tables
        for name, values in sections.items():
            start = self._offsets[name]
            packed[start : start + len(values)] = array("q", values)
        # The step before has been waited for, so the staging buffer is free.
        self._staging[: len(packed)] = torch.frombuffer(packed, dtype=torch.int64)
        self._on_device[: len(packed)].copy_(self._staging[: len(packed)], non_blocking=True)
        return len(sections["tiles"]) // int(TILE_FIELDS.value)


def _partition_tag(partition: bytes) -> int:
    """Return the 64 bits of a partition that stand for it on the device."""
    return int.from_bytes(partition[:8].ljust(8, b"\xff"), signed=True)
