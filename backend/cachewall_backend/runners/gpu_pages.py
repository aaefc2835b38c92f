"""A pool whose stamps are on the device, and a step's description in the form that the kernels read."""

from array import array
from collections.abc import Sequence
from itertools import chain

import torch

from cachewall_backend.kernels.gpu.pages import zero_pages
from cachewall_backend.memory.layout import PAGE_TOKENS, KVShape, Span, pages_for
from cachewall_backend.memory.stamps import Stamp, Stamps, stamps_after
from cachewall_backend.memory.store import upload
from cachewall_backend.runners.base import Limits, Step


class DevicePages:
    def __init__(self, shape: KVShape, pages: int, dtype: torch.dtype, device: torch.device) -> None:
        self.count = pages
        self.data = torch.zeros(shape.layers, pages, PAGE_TOKENS, shape.width, dtype=dtype, device=device)
        self.stamps = torch.zeros(pages, 3, dtype=torch.int64, device=device)

    def zero(self, pages: Sequence[int]) -> None:
        listed, values = upload(pages, torch.int64, self.data.device), self.data[0, 0].numel()
        zero_pages[len(pages), len(self.data)](self.data, listed, self.stamps, self.count, values, 1024)

    def stamps_under(self, span: Span) -> Stamps:
        """A copy on the host, for which it waits."""
        pages, own = [ref.page for ref in span.block_table if 0 <= ref.page < self.count], _tag(span.partition)
        rows = self.stamps.index_select(0, upload(pages, torch.int64, self.data.device)).tolist()
        stamps = (
            Stamp(span.partition if tag == own else None, generation, written) for tag, generation, written in rows
        )
        return Stamps(self.count, dict(zip(pages, stamps, strict=True)))

    def record_write(self, span: Span) -> None:
        stamps, device = stamps_after(span), self.data.device
        rows = [(_tag(span.partition), stamp.generation, stamp.written) for stamp in stamps.values()]
        self.stamps.index_copy_(0, upload(list(stamps), torch.int64, device), upload(rows, torch.int64, device))


class StepBuffer:
    """One buffer at a fixed address, so that a step is one copy to the device and a CUDA graph can read it."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        rows = limits.step_tokens
        sizes = {
            "spans": 5 * limits.sequences,
            "last_rows": limits.sequences,
            "tokens": rows,
            "row_spans": rows,
            "tiles": 2 * rows,
            "tables": 2 * limits.sequences * pages_for(limits.sequence_tokens),
        }
        self._offsets, size = {}, 0
        for name, length in sizes.items():
            self._offsets[name], size = size, size + length + length % 2  # Triton compiles anew for each alignment.
        self._staging = torch.zeros(size, dtype=torch.int64, pin_memory=device.type == "cuda")
        self._whole = torch.zeros(size, dtype=torch.int64, device=device)
        self.buffers = self._staging, self._whole
        self.spans, self.last_rows, self.tokens, self.row_spans, self.tiles, self.tables = (
            self._whole[start : start + sizes[name]] for name, start in self._offsets.items()
        )

    def load(self, step: Step, tile_tokens: int, padded_spans: int) -> int:
        """Returns the number of tiles. A span that pads is empty, and has a row and a tile that do nothing."""
        parts: dict[str, list[int]] = {name: [] for name in self._offsets}
        tables, row = array("q"), 0
        for index in range(max(padded_spans, len(step.spans))):
            start = end = owner = 0
            first_page = len(tables) // 2
            if index < len(step.spans):
                partition, block_table, start, end = step.spans[index]
                owner = _tag(partition)
                tables.extend(chain.from_iterable(block_table[: pages_for(end)]))
            rows = max(1, end - start)
            parts["spans"] += start, end, row, first_page, owner
            parts["row_spans"] += [index] * rows
            parts["tiles"] += chain.from_iterable((index, offset) for offset in range(0, rows, tile_tokens))
            parts["last_rows"].append((row := row + rows) - 1)
        parts["tokens"] = [*step.tokens, *[0] * (row - len(step.tokens))]
        packed = array("q", bytes(8 * self._offsets["tables"])) + tables
        for name, values in parts.items():
            packed[self._offsets[name] : self._offsets[name] + len(values)] = array("q", values)
        # The step before has been waited for, so the staging buffer is free.
        self._staging[: len(packed)] = torch.frombuffer(packed, dtype=torch.int64)
        self._whole[: len(packed)].copy_(self._staging[: len(packed)], non_blocking=True)
        return len(parts["tiles"]) // 2


def _tag(partition: bytes) -> int:
    return int.from_bytes(partition[:8].ljust(8, b"\xff"), signed=True)
