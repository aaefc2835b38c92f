"""Choosing the device that a model runs on."""

import torch

from cachewall_backend.errors import StartupError

CPU = torch.device("cpu")


def choose_device(name: str) -> torch.device:
    """Return the device that `--device` names, or raise `StartupError`. With `auto` it is a GPU if there is one."""
    if name == "cpu":
        return CPU
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())  # With its index, it equals its tensors' devices.
    if name == "cuda":
        raise StartupError("--device cuda was given, but torch finds no CUDA device")
    return CPU
