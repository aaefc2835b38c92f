"""Gemma 2, and Gemma 3 for text. Most of their layers have a sliding window, and each layer has four norms."""

from dataclasses import replace

from cachewall_backend.model.architecture import ModelConfig
from cachewall_backend.model.families.llama import llama, sliding_layers, with_windows
from cachewall_backend.model.rope import Raw, read_rope, rope_settings

_DEFAULTS = {"head_dim": 256, "num_key_value_heads": 4, "tie_word_embeddings": True}


def gemma2(raw: Raw) -> ModelConfig:
    """Read a Gemma 2, which caps its scores and its logits."""
    config = _gemma({"final_logit_softcapping": 30, **raw}, full_every=2)
    return replace(config, attention_cap=float(raw.get("attn_logit_softcapping", 50) or 0))


def gemma3(raw: Raw) -> ModelConfig:
    """Read a Gemma 3, whose layers with a window have a rope of their own."""
    by_layer_type = raw.get("rope_parameters") or {}
    of_full = {"rope_theta": 1e6, **raw, "rope_parameters": by_layer_type.get("full_attention")}
    config = _gemma(of_full, full_every=raw.get("sliding_window_pattern", 6))
    of_sliding = {
        "max_position_embeddings": config.max_positions,
        "rope_theta": raw.get("rope_local_base_freq", 10000),
        "rope_parameters": by_layer_type.get("sliding_attention"),
    }
    local_rope = read_rope(rope_settings(of_sliding), config.kv.head_dim)
    layers = [layer._replace(rope=local_rope) if layer.window else layer for layer in config.layers]
    return replace(config, qk_norm=True, layers=tuple(layers))


def _gemma(raw: Raw, full_every: int) -> ModelConfig:
    config = llama({**_DEFAULTS, **raw})
    is_sliding = sliding_layers(raw, ((index + 1) % full_every != 0 for index in range(len(config.layers))))
    return replace(
        with_windows(config, raw.get("sliding_window", 4096), is_sliding),
        attention_scale=raw.get("query_pre_attn_scalar", 256) ** -0.5,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=float(raw.get("final_logit_softcapping") or 0),
        gelu=True,
        output_norms=True,
        norm_offset=1,
    )
