"""SmolLM3, some of whose layers have no positions."""

from dataclasses import replace

from cachewall_backend.model.architecture import ModelConfig
from cachewall_backend.model.families.llama import llama, sliding_layers, with_windows
from cachewall_backend.model.rope import Raw


def smollm3(raw: Raw) -> ModelConfig:
    """Read a SmolLM3."""
    config = llama({"rope_theta": 2e6, "tie_word_embeddings": True, **raw})
    interval = raw.get("no_rope_layer_interval", 4)
    has_rope = raw.get("no_rope_layers") or [(index + 1) % interval for index in range(len(config.layers))]
    no_rope = config.layers[0].rope.without_rotation()
    layers = [layer if has_rope[index] else layer._replace(rope=no_rope) for index, layer in enumerate(config.layers)]
    uses_window = bool(raw.get("use_sliding_window"))
    is_sliding = sliding_layers(raw, default=[uses_window and layer.rope is no_rope for layer in layers])
    return with_windows(replace(config, layers=tuple(layers)), raw.get("sliding_window"), is_sliding)
