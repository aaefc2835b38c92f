"""Zeroing a GPU's memory at shutdown, since it keeps its contents for whoever gets the card next."""

from collections.abc import Iterable

import torch


def wipe_device(device: torch.device) -> None:
    """Zero all that torch's allocator holds: the pool, the weights, graphs' buffers, and blocks kept for reuse."""
    torch.cuda.synchronize()
    segments = [(segment["address"], segment["total_size"]) for segment in torch.cuda.memory_snapshot()]
    zero_segments(segments, device)
    torch.cuda.synchronize()


def zero_segments(segments: Iterable[tuple[int, int]], device: torch.device) -> None:
    """Zero memory by address and size, since a freed block has no tensor."""
    for address, size_bytes in segments:
        storage = torch._C._construct_storage_from_data_pointer(address, device, size_bytes)
        torch.empty(0, dtype=torch.uint8, device=device).set_(storage).zero_()
