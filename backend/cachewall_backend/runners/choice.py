"""Choosing the fastest way to run a model that works here."""

import logging

import torch

from cachewall_backend.memory.layout import PageRef, Span
from cachewall_backend.model.weights import Weights
from cachewall_backend.runners.base import Limits, Model, Step
from cachewall_backend.runners.plain import PlainModel
from cachewall_backend.runners.selfcheck import mismatch

log = logging.getLogger(__name__)


def load_model(weights: Weights, dtype: torch.dtype, device: torch.device) -> Model:
    if device.type == "cuda":
        return checked_kernels(PlainModel(weights, dtype, device))
    if dtype == torch.float32:
        from cachewall_backend.runners.cpu import CpuModel, UnpackableError

        try:
            model = CpuModel(weights)
        except UnpackableError as error:
            log.warning("using plain PyTorch, which is slower: %s", error)
        else:  # A first step compiles the kernels, so that no request waits for it.
            model.runner(Limits(1, 1, 2, 2)).run(Step([Span(b"", [PageRef(0, 1)], 0, 2)], [0, 0]))
            return model
    return PlainModel(weights, dtype, device)


def checked_kernels(plain: PlainModel) -> Model:
    try:
        from cachewall_backend.runners.gpu import GpuModel

        if (problem := mismatch(model := GpuModel(plain), plain)) is None:
            return model
    except Exception as error:  # noqa: BLE001 (Triton, its compiler and the driver each raise their own)
        problem = f"{type(error).__name__}: {error}"
    log.warning("the Triton kernels failed their check, so plain PyTorch is used, which is slower: %s", problem)
    return plain
