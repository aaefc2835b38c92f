"""What to audit, and how hard."""

from dataclasses import dataclass, field
from typing import Literal

Api = Literal["openai", "azure", "anthropic"]


@dataclass(frozen=True)
class Target:
    """A model at an endpoint, with one tenant's key."""

    api: Api
    base_url: str
    model: str
    api_key: str | None = field(default=None, repr=False)
    api_version: str | None = None  # Azure's


@dataclass(frozen=True)
class Plan:
    """The sizes of the checks. A field that has an option has its name."""

    n: int = 300  # the requests of the canary check
    workers: int = 20  # how many of those are sent at once
    trials: int = 17  # of the neighbour check
    samples: int = 250  # the hits, and the misses, that the timing check measures with each key
    max_rounds: int = 1  # how often it may take that many samples, while a key's own hits do not show
    alpha: float = 1e-8  # the significance level of the timing check
    prompt_tokens: int = 2000
    warm_sends: int = 1  # how often a prompt is sent before it is taken to be cached
    context_tokens: int | None = None  # the endpoint's limit
    system: str = ""  # a public prefix, with which every prompt starts
    tools: str = "[]"  # the JSON of the tools that go with it

    @property
    def public_tokens(self) -> int:
        """A high estimate of the public prefix's tokens."""
        return (len(self.system.encode()) + len(self.tools)) // 3

    @property
    def sent_tokens(self) -> int:
        """The tokens of a prompt, with the public prefix."""
        return self.prompt_tokens + self.public_tokens
