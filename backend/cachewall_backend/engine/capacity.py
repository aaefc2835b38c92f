"""An engine's limits, and the error for a request that finds its queue full."""

from dataclasses import dataclass

from cachewall_backend.memory.layout import pages_for
from cachewall_backend.runners.base import Limits
from cachewall_wire.errors import ApiError


@dataclass(frozen=True)
class Capacity:
    """How much an engine can hold and run. Each field is the command's option of the same name."""

    kv_tokens: int
    max_model_len: int
    max_running: int
    max_queue: int
    chunk_tokens: int
    cache_seconds: float = 3600

    @property
    def max_sequences(self) -> int:
        """The most sequences that may be running or waiting."""
        return self.max_running + self.max_queue

    @property
    def limits(self) -> Limits:
        """The sizes that a model runner allocates for."""
        return Limits(
            pages=pages_for(self.kv_tokens),
            sequences=self.max_running,
            chunk_tokens=self.chunk_tokens,
            sequence_tokens=self.max_model_len,
        )


def queue_full() -> ApiError:
    """Return the error for a request that finds no place in the queue."""
    return ApiError("overloaded", "The queue is full. Try again shortly.", headers={"retry-after": "1"})
