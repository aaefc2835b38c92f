"""Qwen2 and Qwen2.5, which have a bias; Qwen3, which normalizes each head instead; and Qwen3 with experts."""

from dataclasses import replace

from cachewall_backend.model.architecture import Experts, ModelConfig
from cachewall_backend.model.families.llama import llama, sliding_layers, with_windows
from cachewall_backend.model.rope import Raw


def qwen2(raw: Raw) -> ModelConfig:
    """Read a Qwen2 or Qwen2.5."""
    return replace(_with_late_windows(raw), qkv_bias=True)


def qwen3(raw: Raw) -> ModelConfig:
    """Read a Qwen3."""
    return replace(_with_late_windows({"head_dim": 128, **raw}), qk_norm=True)


def qwen3_moe(raw: Raw) -> ModelConfig:
    """Read a Qwen3 with experts, which some layers may lack."""
    config = with_windows(llama(raw), _window(raw))
    experts = Experts(
        total=int(raw.get("num_local_experts") or raw["num_experts"]),
        per_token=int(raw["num_experts_per_tok"]),
        intermediate_size=int(raw["moe_intermediate_size"]),
        normalizes=bool(raw.get("norm_topk_prob")),
    )
    dense_layers = raw.get("mlp_only_layers") or ()
    step = raw.get("decoder_sparse_step", 1)
    layers = [
        layer._replace(has_experts=index not in dense_layers and (index + 1) % step == 0)
        for index, layer in enumerate(config.layers)
    ]
    return replace(config, qk_norm=True, experts=experts, layers=tuple(layers))


def _with_late_windows(raw: Raw) -> ModelConfig:
    config = llama(raw)
    is_late = (index >= raw.get("max_window_layers", 28) for index in range(len(config.layers)))
    return with_windows(config, _window(raw), sliding_layers(raw, is_late))


def _window(raw: Raw) -> int | None:
    return raw.get("sliding_window", 4096) if raw.get("use_sliding_window") else None
