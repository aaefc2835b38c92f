"""What an engine can take."""

from dataclasses import dataclass

from cachewall_backend.memory.layout import pages_for
from cachewall_backend.runners.base import Limits
from cachewall_wire.errors import ApiError


@dataclass(frozen=True)
class Capacity:
    kv_tokens: int
    max_model_len: int
    max_running: int
    max_queue: int
    chunk_tokens: int
    cache_seconds: float = 3600

    @property
    def max_sequences(self) -> int:
        return self.max_running + self.max_queue

    @property
    def limits(self) -> Limits:
        return Limits(pages_for(self.kv_tokens), self.max_running, self.chunk_tokens, self.max_model_len)

    def too_long(self, prompt_tokens: int | str, max_tokens: int) -> ApiError:
        return ApiError(
            "context_length_exceeded",
            f"This model's maximum context length is {self.max_model_len} tokens, but the request has "
            f"{prompt_tokens} in the prompt and asks for {max_tokens} more.",
        )


def queue_full() -> ApiError:
    return ApiError("overloaded", "The queue is full. Try again shortly.", headers={"retry-after": "1"})
