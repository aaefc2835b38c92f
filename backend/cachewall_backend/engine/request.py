"""What goes into the engine and what comes out of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from cachewall_backend.memory.prefix import Partition
from cachewall_backend.model.grammar import Constraint
from cachewall_wire.errors import ApiError

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0: all
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many alternatives to report; None: no log probabilities at all
    stop: tuple[str, ...] = ()
    stop_tokens: frozenset[int] = frozenset()
    spelled_tokens: frozenset[int] = frozenset()  # special ones that stay in the text
    constraint: Constraint | None = None  # at its start; each sequence takes a copy


class Prompt(NamedTuple):
    tokens: list[int]
    max_tokens: int


class Logprob(NamedTuple):
    token: int
    value: float


class Sample(NamedTuple):
    token: int
    logprob: float | None = None
    alternatives: tuple[Logprob, ...] = ()


class Output(NamedTuple):
    """One generated token of one choice, with whatever text became final through it."""

    choice: int
    sample: Sample
    text: str
    finish_reason: FinishReason | None


@dataclass(eq=False)
class Request:
    prompts: list[Prompt]
    n: int
    sampling: Sampling
    partition: Partition
    owner: str
    deliver: Callable[[Output | ApiError], None]  # called on the engine's thread; an error is the last call
    parks: bool = False  # It keeps its pages once it has finished, until it is cancelled.
    cached_tokens: int = 0

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n
