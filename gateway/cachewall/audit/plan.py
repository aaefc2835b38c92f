"""What to audit, and how hard."""

from dataclasses import dataclass, field
from typing import Literal

Api = Literal["openai", "azure", "anthropic"]


@dataclass(frozen=True)
class Target:
    api: Api
    base_url: str
    model: str
    api_key: str | None = field(default=None, repr=False)
    api_version: str | None = None


@dataclass(frozen=True)
class Plan:
    n: int = 300
    workers: int = 20
    trials: int = 17
    samples: int = 250
    alpha: float = 1e-8
    prompt_tokens: int = 2000
    warm_sends: int = 1
    context_tokens: int | None = None
