"""Uploads to a device that is as late with its copies as it may be."""

import numpy as np
import pytest
import torch

from cachewall_backend.memory import staging
from cachewall_backend.memory.staging import Uploader

CPU = torch.device("cpu")


class LateDevice:
    """It does a queued copy only when the host waits for a fence behind it."""

    def __init__(self):
        self.queue = []
        self.done = 0

    def run_until(self, position):
        for target, source in self.queue[self.done : position]:
            target.copy_(source)
        self.done = max(self.done, position)


class LateFence:
    def __init__(self, device, holds):
        self.device = device
        self.holds = holds
        self.position = 0

    def place(self):
        self.position = len(self.device.queue)

    def wait(self):
        if self.holds:
            self.device.run_until(self.position)


class LateTarget:
    def __init__(self, device, tensor):
        self.device = device
        self.tensor = tensor

    def __getitem__(self, part):
        return LateTarget(self.device, self.tensor[part])

    def copy_(self, source, non_blocking):
        self.device.queue.append((self.tensor, source))


@pytest.mark.parametrize("fences_hold", [True, False])
def test_memory_is_not_written_again_before_its_copy_is_done(monkeypatch, fences_hold):
    device = LateDevice()
    monkeypatch.setattr(staging, "Fence", lambda _: LateFence(device, fences_hold))
    uploader = Uploader(64, CPU)
    rng = np.random.default_rng(0)
    sent = [rng.integers(0, 256, size, np.uint8) for size in (1, 63, 64, 65, 20, 20, 20, 300, 7)]
    arrived = [torch.zeros(len(values), dtype=torch.uint8) for values in sent]
    for values, target in zip(sent, arrived, strict=True):
        uploader.copy(values, LateTarget(device, target))
    device.run_until(len(device.queue))
    assert all(map(np.array_equal, sent, arrived)) == fences_hold


@pytest.mark.parametrize("rows", [1, 4, 5, 40])
def test_an_upload_keeps_its_shape_and_outlives_the_memory_that_it_went_through(rows):
    uploader = Uploader(64, CPU)
    values = np.arange(1.0, 1 + 2 * rows).reshape(2, rows).T
    uploaded = uploader.upload(values)
    assert uploader.memory.any()
    uploader.memory.zero_()
    assert (uploaded.dtype, uploaded.tolist()) == (torch.float64, values.tolist())
