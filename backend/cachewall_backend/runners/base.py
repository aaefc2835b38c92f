"""What the engine needs of a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from cachewall_backend.memory.layout import Span
from cachewall_backend.memory.store import Pages
from cachewall_backend.model.config import ModelConfig


class Limits(NamedTuple):
    pages: int
    sequences: int  # in a step
    chunk_tokens: int
    sequence_tokens: int

    @property
    def step_tokens(self) -> int:
        return self.sequences + self.chunk_tokens


class Step(NamedTuple):
    spans: Sequence[Span]  # those of a single token first
    tokens: Sequence[int]  # of all the spans, end to end


class Result(NamedTuple):
    logits: Tensor  # after the last token of each span
    faults: Tensor | None = None  # by span, where the kernels check ownership: not 0 if its logits must not be used


class Runner(Protocol):
    """A model with a pool of its own."""

    @property
    def store(self) -> Pages: ...

    def run(self, step: Step) -> Result:
        """Raises `OwnershipError`, before touching a page, at what the host's own checks find."""

    def scratch(self) -> Sequence[Tensor]:
        """The buffers that keep something of the last steps."""


class Model(Protocol):
    config: ModelConfig
    dtype: torch.dtype
    device: torch.device
    kernels: str

    def runner(self, limits: Limits) -> Runner: ...

    def weights(self) -> Sequence[Tensor]: ...
