"""The interface between the engine and the implementations of the forward pass."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from cachewall_backend.memory.layout import Span
from cachewall_backend.memory.store import PageStore
from cachewall_backend.model.architecture import ModelConfig


class Limits(NamedTuple):
    """The sizes that a runner allocates for."""

    pages: int
    sequences: int  # in a step
    chunk_tokens: int
    sequence_tokens: int

    @property
    def step_tokens(self) -> int:
        """The most tokens in one step."""
        return self.sequences + self.chunk_tokens


class CarriedTokens(NamedTuple):
    """Tokens that a step takes from the samples of the step before, which the host has not read yet."""

    samples: Tensor  # on the device
    sample_indices: list[int]
    rows: list[int]  # the place of each among the step's tokens


class Step(NamedTuple):
    """The input of one forward pass."""

    spans: Sequence[Span]  # those of a single token first
    tokens: Sequence[int]  # of all the spans, end to end, with 0 in place of a carried one
    carried: CarriedTokens | None = None

    def read_tokens(self) -> Sequence[int]:
        """Return the tokens with the carried ones in their places. That waits for the device."""
        if self.carried is None:
            return self.tokens
        tokens = list(self.tokens)
        samples = self.carried.samples.tolist()
        for row, index in zip(self.carried.rows, self.carried.sample_indices, strict=True):
            tokens[row] = samples[index]
        return tokens


class StepResult(NamedTuple):
    """The output of one forward pass."""

    logits: Tensor  # after the last token of each span. The next step may overwrite them.
    faults: Tensor | None = None  # by span, where the kernels check ownership: not 0 if its logits must not be used


class Runner(Protocol):
    """A model together with a KV store of its own."""

    @property
    def store(self) -> PageStore:
        """The KV memory that its steps read and write."""

    def run(self, step: Step) -> StepResult:
        """Compute a step. Raises `OwnershipError`, before touching a page, at what the host's own checks find."""

    def scratch(self) -> Sequence[Tensor]:
        """Return the buffers that keep something of the last steps, so that they can be wiped."""


class Model(Protocol):
    """A model's weights, loaded for one implementation of the forward pass."""

    config: ModelConfig
    dtype: torch.dtype
    device: torch.device
    kernels: str  # the implementation's name, for the log and `/stats`

    def runner(self, limits: Limits) -> Runner:
        """Allocate a KV store and the buffers for steps of these sizes."""

    def weights(self) -> Sequence[Tensor]:
        """Return every weight, without a copy, so that it can be wiped."""
