"""The requests that go into the engine, and the outputs that come out of it."""

from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from cachewall_backend.memory.prefix import Partition
from cachewall_wire.errors import ApiError

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class SamplingParams:
    """How a request's tokens are chosen, and when its generation stops."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0: all
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many alternatives to report; None: no log probabilities at all
    stop: tuple[str, ...] = ()
    stop_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0  # Neither a stop token nor a stop string ends a choice before it has this many.
    skip_special_tokens: bool = True
    visible_special_tokens: frozenset[int] = frozenset()  # These are in the text even if the others are skipped.

    @cached_property
    def stop_token_array(self) -> "array[int]":
        """The stop tokens, in the form that the sampler needs."""
        return array("q", self.stop_tokens)

    @cached_property
    def logit_bias_arrays(self) -> "tuple[array[int], array[float]]":
        """The tokens of `logit_bias`, and their biases."""
        return array("q", self.logit_bias), array("d", self.logit_bias.values())


class Constraint(NamedTuple):
    """A grammar that is followed outside the engine.

    A mask has a bit for each token of the vocabulary, the lowest first, which is 1 if that token may come next. After
    each token, its choice pauses until `Engine.resume` brings the next mask.
    """

    first_mask: bytes
    on_sampled: Callable[[int, int], None]  # called on the engine's thread, with the choice and its token


class Prompt(NamedTuple):
    """A prompt's tokens, and the most tokens that may be generated after it."""

    tokens: list[int]
    max_tokens: int


class Logprob(NamedTuple):
    """A token and its log probability."""

    token: int
    value: float


class Sample(NamedTuple):
    """A sampled token, with log probabilities if the request asked for them."""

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
    """One API request. The engine runs a sequence for each of its choices."""

    prompts: list[Prompt]
    n: int  # choices for each prompt
    sampling: SamplingParams
    partition: Partition
    owner: str  # the tenant, for fairness and erasure
    deliver: Callable[[Output | ApiError], None]  # called on the engine's thread; an error is the last call
    keep_pages: bool = False  # for a KV transfer: it keeps its pages once it has finished, until it is cancelled
    constraint: Constraint | None = None
    cached_tokens: int = 0

    @property
    def choices(self) -> int:
        """The number of sequences, over all prompts."""
        return len(self.prompts) * self.n


def too_long(max_model_len: int, prompt_tokens: int | str, max_tokens: int) -> ApiError:
    """Return the error for a request beyond `max_model_len`."""
    return ApiError(
        "context_length_exceeded",
        f"This model's maximum context length is {max_model_len} tokens, but the request has "
        f"{prompt_tokens} in the prompt and asks for {max_tokens} more.",
    )
