"""Selecting the fastest implementation of the forward pass that works for this model and device."""

import logging

import torch

from cachewall_backend.errors import StartupError
from cachewall_backend.memory.layout import PageRef, Span
from cachewall_backend.model.weights import Weights
from cachewall_backend.runners.base import Limits, Model, Step
from cachewall_backend.runners.plain import PlainModel
from cachewall_backend.runners.selfcheck import find_mismatch

log = logging.getLogger(__name__)


def load_model(
    weights: Weights, dtype: torch.dtype, device: torch.device, *, allow_plain_fallback: bool = False
) -> Model:
    """Load the weights for the Triton or CPU kernels if they suit, and for plain PyTorch if not.

    On a GPU that needs `allow_plain_fallback`. Without it, this raises `StartupError`.
    """
    if device.type == "cuda":
        return triton_or_plain(PlainModel(weights, dtype, device), allow_plain_fallback=allow_plain_fallback)
    if dtype == torch.float32:
        from cachewall_backend.runners.cpu import CpuModel
        from cachewall_backend.runners.cpu_weights import UnsupportedModelError

        try:
            model = CpuModel(weights)
        except UnsupportedModelError as error:
            log.warning("using plain PyTorch, which is slower: %s", error)
        else:
            _warm_up(model)
            return model
    return PlainModel(weights, dtype, device)


def triton_or_plain(plain: PlainModel, *, allow_plain_fallback: bool = False) -> Model:
    """Return the model on the Triton kernels if they pass their checks. If not, raise or return `plain` itself."""
    try:
        from cachewall_backend.runners.gpu import GpuModel
        from cachewall_backend.runners.kernel_check import find_wrong_kernel

        model = GpuModel(plain)
        # A CUDA graph replays the very kernels that run without it, so the logits must be equal.
        problem = find_wrong_kernel(plain) or find_mismatch(model, GpuModel(plain, graphs=False), tolerance=0)
        if problem is None:
            return model
    except torch.OutOfMemoryError:  # which is no fault of the kernels
        raise
    except Exception as error:  # noqa: BLE001 (Triton, its compiler and the driver each raise their own)
        problem = f"{type(error).__name__}: {error}"
    if not allow_plain_fallback:
        raise StartupError(
            f"the Triton kernels cannot serve this model: {problem}. "
            "With --allow-plain-fallback it runs in plain PyTorch, which is much slower and not batch-invariant"
        )
    log.warning("the Triton kernels cannot serve this model, so plain PyTorch is used, which is slower: %s", problem)
    return plain


def _warm_up(model: Model) -> None:
    """Run a first step, which compiles the kernels, so that no request waits for that."""
    runner = model.runner(Limits(pages=1, sequences=1, chunk_tokens=2, sequence_tokens=2))
    span = Span(b"", [PageRef(page=0, generation=1)], start=0, end=2)
    runner.run(Step([span], tokens=[0, 0]))
