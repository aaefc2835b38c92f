"""Phi-3, Phi-3.5 and Phi-4, whose checkpoints have their projections fused."""

from dataclasses import replace

from cachewall_backend.model.architecture import ModelConfig
from cachewall_backend.model.families.llama import llama, with_windows
from cachewall_backend.model.rope import Raw, rope_settings

_OLD_NAMES_OF_LONGROPE = ("su", "yarn")


def phi3(raw: Raw) -> ModelConfig:
    """Read a Phi-3, Phi-3.5 or Phi-4."""
    raw = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096, **raw}
    rope = rope_settings(raw)
    if rope["rope_type"] in _OLD_NAMES_OF_LONGROPE:
        rope["rope_type"] = "longrope"
    config = with_windows(llama({**raw, "rope_scaling": rope}), raw.get("sliding_window"))
    return replace(config, fused_projections=True)
