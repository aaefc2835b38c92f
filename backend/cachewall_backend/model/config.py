"""A model's shape. A setting that the forward pass does not implement is refused by name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachewall_backend.errors import StartupError
from cachewall_backend.memory.store import KVShape
from cachewall_backend.model.files import read_json

_ONLY = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "sliding_window": None,
    "quantization_config": None,
    "rope_type": "default",
}


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv: KVShape
    norm_eps: float
    rope_theta: float
    max_positions: int
    tied_embeddings: bool
    eos_tokens: frozenset[int]


def load_config(folder: Path) -> ModelConfig:
    raw = read_json(folder, "config.json")
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    raw = {**raw, "rope_type": rope.get("type", "default"), **rope}
    for key, supported in _ONLY.items():
        if raw.get(key, supported) != supported:
            raise StartupError(f"this model has {key} = {raw[key]!r}; only {supported!r} is supported")
    generation = read_json(folder, "generation_config.json", required=False)
    try:
        heads = int(raw["num_attention_heads"])
        return ModelConfig(
            vocab_size=int(raw["vocab_size"]),
            hidden_size=int(raw["hidden_size"]),
            intermediate_size=int(raw["intermediate_size"]),
            query_heads=heads,
            kv=KVShape(
                layers=int(raw["num_hidden_layers"]),
                heads=int(raw.get("num_key_value_heads") or heads),
                head_dim=int(raw.get("head_dim") or raw["hidden_size"] // heads),
            ),
            norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
            rope_theta=float(raw.get("rope_theta", 10000)),
            max_positions=int(raw["max_position_embeddings"]),
            tied_embeddings=bool(raw.get("tie_word_embeddings", False)),
            eos_tokens=_ids(raw.get("eos_token_id")) | _ids(generation.get("eos_token_id")),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise StartupError(f"{folder / 'config.json'} has a missing or wrong setting: {error}") from error


def _ids(value: Any) -> frozenset[int]:
    if value is None:
        return frozenset()
    return frozenset(value if isinstance(value, list) else [value])
