"""The backend's settings."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Settings:
    """The options of `cachewall backend`, which `__main__` describes. None means chosen at start."""

    model: str
    host: str = "127.0.0.1"
    port: int = 8000
    kv_tokens: int | None = None
    max_model_len: int | None = None
    api_key: str | None = field(default=None, repr=False)
    unsalted: Literal["private", "shared"] = "private"
    served_model_name: str | None = None
    embedding_model: str | None = None
    served_embedding_model_name: str | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16"] = "auto"
    quantization: Literal["none", "int8", "int4"] = "none"
    reasoning_parser: Literal["auto", "none"] = "auto"
    allow_plain_fallback: bool = False
    drain_seconds: int = 30
    max_running: int = 64
    max_queue: int = 256
    chunk_tokens: int | None = None
    cache_seconds: int = 3600
    role: Literal["both", "prefill", "decode"] = "both"
    prefill: tuple[str, ...] = ()
    transfer_host: str | None = None

    @property
    def name(self) -> str:
        """The model's name in requests."""
        return self.served_model_name or self.model

    @property
    def embedding_name(self) -> str | None:
        """The name in requests of the embedding model that is served beside it, if there is one."""
        return self.served_embedding_model_name or self.embedding_model
