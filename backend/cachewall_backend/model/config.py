"""Reading a model's config.json. A setting that the forward pass does not implement is refused by name."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachewall_backend.errors import StartupError
from cachewall_backend.memory.layout import KVShape
from cachewall_backend.model.files import read_json

# The values that each setting may have. A setting that is left out counts as the first.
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
    """The sizes and options of a model that the forward pass needs."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv: KVShape
    norm_eps: float
    rope_frequencies: tuple[float, ...]  # one for each pair of a head's values
    max_positions: int
    tied_embeddings: bool
    qkv_bias: bool
    qk_norm: bool
    eos_tokens: frozenset[int]

    @property
    def query_width(self) -> int:
        """The number of values in one token's queries."""
        return self.query_heads * self.kv.head_dim


def load_config(folder: Path) -> ModelConfig:
    """Read the configuration in a model's folder."""
    config_json = read_json(folder, "config.json")
    generation_json = read_json(folder, "generation_config.json", required=False)
    return parse_config(config_json, generation_json)


def parse_config(config_json: Mapping[str, Any], generation_json: Mapping[str, Any]) -> ModelConfig:
    """Build a `ModelConfig` from the contents of the two files, or raise `StartupError`."""
    try:
        raw = _flatten_rope_settings(config_json)
        _refuse_unsupported(raw)
        query_heads = int(raw["num_attention_heads"])
        kv_heads = int(raw.get("num_key_value_heads") or query_heads)
        head_dim = int(raw.get("head_dim") or raw["hidden_size"] // query_heads)
        return ModelConfig(
            vocab_size=int(raw["vocab_size"]),
            hidden_size=int(raw["hidden_size"]),
            intermediate_size=int(raw["intermediate_size"]),
            query_heads=query_heads,
            kv=KVShape(layers=int(raw["num_hidden_layers"]), heads=kv_heads, head_dim=head_dim),
            norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
            rope_frequencies=_rope_frequencies(raw, head_dim),
            max_positions=_max_positions(raw),
            tied_embeddings=bool(raw.get("tie_word_embeddings", False)),
            qkv_bias=raw["model_type"] == "qwen2",
            qk_norm=raw["model_type"] == "qwen3",
            eos_tokens=_token_ids(raw.get("eos_token_id")) | _token_ids(generation_json.get("eos_token_id")),
        )
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"config.json has a missing or wrong setting: {error}") from error


def _flatten_rope_settings(config_json: Mapping[str, Any]) -> dict[str, Any]:
    """Move RoPE's settings to the top level, under whichever of their names the file has them."""
    rope = config_json.get("rope_scaling") or config_json.get("rope_parameters") or {}
    return {"model_type": None, **config_json, "rope_type": rope.get("type", "default"), **rope}


def _refuse_unsupported(raw: Mapping[str, Any]) -> None:
    for key, supported in _SUPPORTED.items():
        if raw.get(key, supported[0]) not in supported:
            raise StartupError(f"this model has {key} = {raw[key]!r}; supported: {', '.join(map(repr, supported))}")
    for architecture in raw.get("architectures") or ():
        if not architecture.endswith("ForCausalLM"):
            raise StartupError(f"this model is a {architecture}; only causal language models are supported")


def _max_positions(raw: Mapping[str, Any]) -> int:
    """Return the longest sequence that can be served. A sliding window caps it: within it, it changes nothing."""
    positions = int(raw["max_position_embeddings"])
    if raw["model_type"] == "mistral" and raw.get("sliding_window"):
        return min(positions, int(raw["sliding_window"]))
    return positions


def _rope_frequencies(raw: Mapping[str, Any], head_dim: int) -> tuple[float, ...]:
    theta = raw.get("rope_theta", 10000)
    return tuple(_scale_frequency(theta ** (-index / head_dim), raw) for index in range(0, head_dim, 2))


def _scale_frequency(frequency: float, raw: Mapping[str, Any]) -> float:
    """Apply RoPE scaling to one frequency.

    Linear scaling slows every wave by `factor`. Llama 3 slows the long ones, leaves the short, and blends the rest.
    """
    if raw["rope_type"] == "default":
        return frequency
    unscaled_share = 0.0
    if raw["rope_type"] == "llama3":
        rotations = raw["original_max_position_embeddings"] * frequency / math.tau
        blend = (rotations - raw["low_freq_factor"]) / (raw["high_freq_factor"] - raw["low_freq_factor"])
        unscaled_share = min(1, max(0, blend))
    return frequency * (unscaled_share + (1 - unscaled_share) / float(raw["factor"]))


def _token_ids(value: Any) -> frozenset[int]:
    """Read a setting that is null, one token id or a list of them."""
    if value is None:
        return frozenset()
    if isinstance(value, list):
        return frozenset(value)
    return frozenset([value])
