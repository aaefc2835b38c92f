"""Llama, which the other families start from."""

from collections.abc import Iterable
from dataclasses import replace

from cachewall_backend.errors import StartupError
from cachewall_backend.memory.layout import KVShape
from cachewall_backend.model.architecture import LayerConfig, ModelConfig
from cachewall_backend.model.rope import Raw, read_rope, rope_settings

_LAYER_TYPES = ("full_attention", "sliding_attention")


def llama(raw: Raw) -> ModelConfig:
    """Read the settings that all families have."""
    query_heads = int(raw["num_attention_heads"])
    kv_heads = int(raw.get("num_key_value_heads") or query_heads)
    if query_heads % kv_heads:
        raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
    head_dim = int(raw.get("head_dim") or raw["hidden_size"] // query_heads)
    layer_count = int(raw["num_hidden_layers"])
    rope = read_rope(rope_settings(raw), head_dim)
    return ModelConfig(
        vocab_size=int(raw["vocab_size"]),
        hidden_size=int(raw["hidden_size"]),
        intermediate_size=int(raw["intermediate_size"]),
        query_heads=query_heads,
        kv=KVShape(layers=layer_count, heads=kv_heads, head_dim=head_dim),
        layers=(LayerConfig(rope),) * layer_count,
        norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
        max_positions=max(int(raw["max_position_embeddings"]), rope.stretched_positions),
        tied_embeddings=bool(raw.get("tie_word_embeddings", False)),
        eos_tokens=frozenset(),
        attention_scale=head_dim**-0.5,
    )


def with_windows(config: ModelConfig, window: int | None, is_sliding: Iterable[bool] | None = None) -> ModelConfig:
    """Give some layers a sliding window, or all."""
    if is_sliding is None:
        is_sliding = [True] * len(config.layers)
    layers = [
        layer._replace(window=int(window or 0)) if slides else layer
        for layer, slides in zip(config.layers, is_sliding, strict=True)
    ]
    return replace(config, layers=tuple(layers))


def sliding_layers(raw: Raw, default: Iterable[bool]) -> list[bool]:
    """Return which layers have a sliding window, by `layer_types` if the file has that."""
    if not raw.get("layer_types"):
        return list(default)
    for layer_type in raw["layer_types"]:
        if layer_type not in _LAYER_TYPES:
            raise StartupError(f"this model has layers of the type {layer_type}; supported: {', '.join(_LAYER_TYPES)}")
    return [layer_type == "sliding_attention" for layer_type in raw["layer_types"]]
