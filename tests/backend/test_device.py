"""The device that `--device` chooses, on a host with a GPU and on one without."""

import pytest
import torch

from cachewall_backend.device import choose_device
from cachewall_backend.errors import StartupError


@pytest.mark.parametrize(
    ("name", "has_gpu", "chosen"),
    [("auto", True, "cuda:1"), ("cuda", True, "cuda:1"), ("cpu", True, "cpu"), ("auto", False, "cpu")],
)
def test_a_gpu_is_chosen_with_its_index_unless_the_cpu_is_named(monkeypatch, name, has_gpu, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert choose_device(name) == torch.device(chosen)


def test_a_gpu_that_is_named_and_missing_stops_the_start(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(StartupError, match="no CUDA device"):
        choose_device("cuda")
