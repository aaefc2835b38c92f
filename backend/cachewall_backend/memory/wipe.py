"""Zeroing memory at shutdown and reading it back, since a GPU keeps its contents for whoever gets the card next."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

_HIGH_PRIORITY = -1


@torch.inference_mode()
def zero_tensors(tensors: Iterable[Tensor], device: torch.device) -> None:
    """Zero tensors of the device and of the host, and wait until that is done."""
    _synchronize(device)  # A queued copy could otherwise fill a pinned tensor after it was zeroed.
    for tensor in tensors:
        tensor.zero_()
    _synchronize(device)


def wipe_device(device: torch.device) -> None:
    """Zero all that torch's allocator holds: the pool, the weights, graphs' pools, and blocks kept for reuse."""
    _synchronize(device)
    zero_segments(allocator_segments(device), device)
    _synchronize(device)


def allocator_segments(device: torch.device) -> list[tuple[int, int]]:
    """Return the address and size of all the memory that torch has taken from a GPU. A CPU has no such list."""
    if device.type != "cuda":
        return []
    return [(segment["address"], segment["total_size"]) for segment in torch.cuda.memory_snapshot()]


def zero_segments(segments: Iterable[tuple[int, int]], device: torch.device) -> None:
    """Zero memory by address and size, since a freed block has no tensor."""
    for address, size_bytes in segments:
        _bytes_at(address, size_bytes, device).zero_()


@torch.inference_mode()
def find_leftovers(tensors: Mapping[str, Sequence[Tensor]], device: torch.device) -> list[str]:
    """Read back the named tensors and all that torch's allocator holds, and describe each part that is not zero."""
    _synchronize(device)
    parts: list[tuple[str, Tensor]] = []
    for name, group in tensors.items():
        parts += [(f"{name} (tensor {index})", tensor) for index, tensor in enumerate(group)]
    for address, size_bytes in allocator_segments(device):
        parts.append((f"the {size_bytes} bytes at {address:#x}", _bytes_at(address, size_bytes, device)))
    if device.type != "cuda":
        return _not_zero(parts)
    # A reduction needs memory of its own. On a stream that nothing else uses, that lies outside the segments above.
    with torch.cuda.stream(torch.cuda.Stream(device, priority=_HIGH_PRIORITY)):
        return _not_zero(parts)


def _not_zero(parts: list[tuple[str, Tensor]]) -> list[str]:
    return [name for name, tensor in parts if tensor.numel() and tensor.flatten().contiguous().view(torch.uint8).max()]


def _bytes_at(address: int, size_bytes: int, device: torch.device) -> Tensor:
    storage = torch._C._construct_storage_from_data_pointer(address, device, size_bytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
