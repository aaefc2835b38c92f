"""Leaving nothing in a device's memory, which keeps its contents for whoever gets the card next."""

from collections.abc import Iterable

import torch


def wipe_device(device: torch.device) -> None:
    """All that torch's allocator holds: the pool, the weights, graphs' buffers, and blocks that it keeps for reuse."""
    torch.cuda.synchronize()
    zero_segments([(part["address"], part["total_size"]) for part in torch.cuda.memory_snapshot()], device)
    torch.cuda.synchronize()


def zero_segments(segments: Iterable[tuple[int, int]], device: torch.device) -> None:
    """By address and size, since a freed block has no tensor."""
    for address, size in segments:
        storage = torch._C._construct_storage_from_data_pointer(address, device, size)
        torch.empty(0, dtype=torch.uint8, device=device).set_(storage).zero_()
