"""Copies between the host and the device that do not wait for the device, through pinned memory that can be wiped.

torch's own pinned blocks would keep what passed through them, and it has no way to list them.
"""

import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT_BYTES = 16


class Fence:
    """A point in the device's queue of work. A CPU has no queue, so there it is always passed."""

    def __init__(self, device: torch.device) -> None:
        self._event: Any = torch.cuda.Event() if device.type == "cuda" else None

    def place(self) -> None:
        """Move the fence behind all the work that has been queued."""
        if self._event is not None:
            self._event.record()

    def wait(self) -> None:
        """Block until the device has done all that is ahead of the fence."""
        if self._event is not None:
            self._event.synchronize()


class Uploader:
    """Copies arrays to the device, from any thread.

    Its memory has two halves. It fills one, and goes on to the other once the copies out of that one are done.
    """

    def __init__(self, half_bytes: int, device: torch.device) -> None:
        self.device = device
        self._half_bytes = _aligned(half_bytes)
        self.memory = torch.zeros(2 * self._half_bytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._bytes = self.memory.numpy()
        self._fences = (Fence(device), Fence(device))
        self._half = 0
        self._used_bytes = 0  # of that half
        self._lock = threading.Lock()

    def upload(self, values: NDArray[Any]) -> Tensor:
        """Return a new tensor on the device with these values, in the same shape and type."""
        if values.nbytes > self._half_bytes:
            target = torch.empty(values.shape, dtype=torch.from_numpy(values).dtype, device=self.device)
            self.copy(values, target.view(-1).view(torch.uint8))
            return target
        with self._lock:
            return self._stage(values).to(self.device, non_blocking=True, copy=True)

    def upload_integers(self, integers: object) -> Tensor:
        """Return a new tensor of 64-bit integers on the device."""
        return self.upload(np.array(integers, np.int64))

    def copy(self, values: NDArray[Any], target_bytes: Tensor) -> None:
        """Queue a copy to the start of a flat tensor of bytes. The values may be changed as soon as this returns."""
        source = values.ravel().view(np.uint8)
        with self._lock:
            for start in range(0, len(source), self._half_bytes):
                part = source[start : start + self._half_bytes]
                target_bytes[start : start + len(part)].copy_(self._stage(part), non_blocking=True)

    def _stage(self, values: NDArray[Any]) -> Tensor:
        """Put values in a part of the memory that no queued copy reads, and return that part."""
        size_bytes = values.nbytes
        if self._used_bytes + size_bytes > self._half_bytes:
            self._fences[self._half].place()
            self._half = 1 - self._half
            self._fences[self._half].wait()
            self._used_bytes = 0
        start = self._half * self._half_bytes + self._used_bytes
        self._used_bytes += _aligned(size_bytes)
        staged = np.ndarray(values.shape, values.dtype, self._bytes, offset=start)
        staged[...] = values
        return torch.from_numpy(staged)


class Downloader:
    """Copies a flat tensor of doubles to the host. Its memory grows to the largest that it is given."""

    def __init__(self, device: torch.device) -> None:
        self.memory = torch.zeros(0, dtype=torch.float64)
        self._is_pinned = device.type == "cuda"
        self._fence = Fence(device)
        self._length = 0

    def start(self, values: Tensor) -> None:
        """Queue the copy. It replaces the one before."""
        self._length = values.shape[0]
        if self._length > self.memory.shape[0]:
            self._fence.wait()
            self.memory.zero_()
            self.memory = torch.zeros(2 * self._length, dtype=torch.float64, pin_memory=self._is_pinned)
        self.memory[: self._length].copy_(values, non_blocking=True)
        self._fence.place()

    def read(self) -> list[float]:
        """Wait for the copy, but for nothing that was queued after it, and return the values."""
        self._fence.wait()
        return self.memory[: self._length].tolist()


def _aligned(size_bytes: int) -> int:
    return (size_bytes + _ALIGNMENT_BYTES - 1) // _ALIGNMENT_BYTES * _ALIGNMENT_BYTES
