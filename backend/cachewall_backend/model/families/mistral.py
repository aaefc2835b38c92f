"""Mistral, which may have a sliding window, and Mixtral, which has experts."""

from dataclasses import replace

from cachewall_backend.model.architecture import Experts, ModelConfig
from cachewall_backend.model.families.llama import llama, with_windows
from cachewall_backend.model.rope import Raw


def mistral(raw: Raw) -> ModelConfig:
    """Read a Mistral."""
    return with_windows(llama(raw), raw.get("sliding_window", 4096))


def mixtral(raw: Raw) -> ModelConfig:
    """Read a Mixtral."""
    config = mistral({"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5, **raw})
    experts = Experts(
        total=int(raw.get("num_local_experts", 8)),
        per_token=int(raw.get("num_experts_per_tok", 2)),
        intermediate_size=config.intermediate_size,
        normalizes=True,
        module="block_sparse_moe",
        projections=("w1", "w3", "w2"),
    )
    return replace(config, experts=experts, layers=tuple(layer._replace(has_experts=True) for layer in config.layers))
