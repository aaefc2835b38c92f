"""A model's shape. A setting that the forward pass does not implement is refused by name."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachewall_backend.errors import StartupError
from cachewall_backend.memory.layout import KVShape
from cachewall_backend.model.files import read_json

_SUPPORTED: dict[str, tuple[object, ...]] = {
    "model_type": ("llama", "mistral", "qwen2", "qwen3"),
    "hidden_act": ("silu",),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "use_sliding_window": (False,),
    "quantization_config": (None,),
    "rope_type": ("default", "llama3", "linear"),
}


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv: KVShape
    norm_eps: float
    frequencies: tuple[float, ...]  # RoPE's, for each pair of a head
    max_positions: int
    tied_embeddings: bool
    qkv_bias: bool
    qk_norm: bool
    eos_tokens: frozenset[int]

    @property
    def query_width(self) -> int:
        return self.query_heads * self.kv.head_dim


def load_config(folder: Path) -> ModelConfig:
    return config_of(read_json(folder, "config.json"), read_json(folder, "generation_config.json", required=False))


def config_of(raw: Mapping[str, Any], generation: Mapping[str, Any]) -> ModelConfig:
    try:
        rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
        raw = {"model_type": None, **raw, "rope_type": rope.get("type", "default"), **rope}
        _refuse_unsupported(raw)
        heads, positions = int(raw["num_attention_heads"]), int(raw["max_position_embeddings"])
        head_dim = int(raw.get("head_dim") or raw["hidden_size"] // heads)
        window = raw.get("sliding_window") if raw["model_type"] == "mistral" else None
        return ModelConfig(
            vocab_size=int(raw["vocab_size"]),
            hidden_size=int(raw["hidden_size"]),
            intermediate_size=int(raw["intermediate_size"]),
            query_heads=heads,
            kv=KVShape(int(raw["num_hidden_layers"]), int(raw.get("num_key_value_heads") or heads), head_dim),
            norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
            frequencies=tuple(
                _scaled(raw.get("rope_theta", 10000) ** (-at / head_dim), raw) for at in range(0, head_dim, 2)
            ),
            max_positions=min(positions, int(window or positions)),  # Within its window, a window changes nothing.
            tied_embeddings=bool(raw.get("tie_word_embeddings", False)),
            qkv_bias=raw["model_type"] == "qwen2",
            qk_norm=raw["model_type"] == "qwen3",
            eos_tokens=_ids(raw.get("eos_token_id")) | _ids(generation.get("eos_token_id")),
        )
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"config.json has a missing or wrong setting: {error}") from error


def _refuse_unsupported(raw: Mapping[str, Any]) -> None:
    for key, supported in _SUPPORTED.items():
        if raw.get(key, supported[0]) not in supported:
            raise StartupError(f"this model has {key} = {raw[key]!r}; supported: {', '.join(map(repr, supported))}")
    for architecture in raw.get("architectures") or ():
        if not architecture.endswith("ForCausalLM"):
            raise StartupError(f"this model is a {architecture}; only causal language models are supported")


def _scaled(frequency: float, raw: Mapping[str, Any]) -> float:
    """Llama 3 slows the long waves by `factor`, leaves the short ones, and blends those between."""
    if raw["rope_type"] == "default":
        return frequency
    kept = 0.0
    if raw["rope_type"] == "llama3":
        turns = raw["original_max_position_embeddings"] * frequency / math.tau
        kept = min(1, max(0, (turns - raw["low_freq_factor"]) / (raw["high_freq_factor"] - raw["low_freq_factor"])))
    return frequency * (kept + (1 - kept) / float(raw["factor"]))


def _ids(value: Any) -> frozenset[int]:
    if value is None:
        return frozenset()
    return frozenset(value if isinstance(value, list) else [value])
