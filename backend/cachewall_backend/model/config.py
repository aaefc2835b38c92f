"""Reading a model's config.json. A setting that the forward pass does not implement is refused by name."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cachewall_backend.errors import StartupError
from cachewall_backend.model.architecture import ModelConfig
from cachewall_backend.model.families import gemma, llama, mistral, phi, qwen, smollm3
from cachewall_backend.model.files import read_json

FAMILIES: dict[str, Callable[[Mapping[str, Any]], ModelConfig]] = {  # by `model_type`
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "phi3": phi.phi3,
    "smollm3": smollm3.smollm3,
}

# These must be left out, null or false.
_UNSUPPORTED = ("attention_bias", "mlp_bias", "rope_interleaved", "use_bidirectional_attention")

# Older quantized checkpoints describe themselves in a file of their own.
_METHOD_BY_FILE = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "ModelOpt"}


def load_config(folder: Path) -> ModelConfig:
    """Read the configuration in a model's folder."""
    config_json = read_json(folder, "config.json")
    for name, method in _METHOD_BY_FILE.items():
        if (folder / name).exists() and not config_json.get("quantization_config"):
            raise _already_quantized(method)
    generation_json = read_json(folder, "generation_config.json", required=False)
    return parse_config(config_json, generation_json)


def parse_config(config_json: Mapping[str, Any], generation_json: Mapping[str, Any]) -> ModelConfig:
    """Build a `ModelConfig` from the contents of the two files, or raise `StartupError`."""
    try:
        _refuse_unsupported(config_json)
        config = FAMILIES[config_json["model_type"]](config_json)
        _check_activation(config_json, config)
        if config.experts and not 0 < config.experts.per_token <= config.experts.total:
            raise ValueError("num_experts_per_tok must be from 1 to the number of experts")
        eos_tokens = _token_ids(config_json.get("eos_token_id")) | _token_ids(generation_json.get("eos_token_id"))
        return replace(config, eos_tokens=eos_tokens)
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"config.json has a missing or wrong setting: {error}") from error


def _refuse_unsupported(raw: Mapping[str, Any]) -> None:
    model_type = raw.get("model_type")
    if model_type not in FAMILIES:
        hint = ""
        if "linear_attention" in (raw.get("layer_types") or ()) or "linear_num_key_heads" in raw:
            hint = " (hybrid linear attention)"
        elif "vision_config" in raw:
            hint = " (a vision model)"
        raise StartupError(f"this model has model_type = {model_type!r}{hint}; supported: {', '.join(FAMILIES)}")
    if quantization := raw.get("quantization_config"):
        names = [quantization.get(key) for key in ("quant_method", "quant_algo", "format")]
        raise _already_quantized(", ".join(str(name) for name in names if name) or "an unnamed method")
    for key in _UNSUPPORTED:
        if raw.get(key):
            raise StartupError(f"this model has {key} = {raw[key]!r}, which is not supported")
    for architecture in raw.get("architectures") or ():
        if not architecture.endswith("ForCausalLM"):
            raise StartupError(f"this model is a {architecture}; only causal language models are supported")


def _already_quantized(method: str) -> StartupError:
    return StartupError(
        f"this checkpoint is already quantized ({method}), which is not supported; "
        "give the original model, with --quantization int8 or int4"
    )


def _check_activation(raw: Mapping[str, Any], config: ModelConfig) -> None:
    key, supported = "hidden_act", "silu"
    if config.gelu:
        key, supported = "hidden_activation", "gelu_pytorch_tanh"
    if (raw.get(key) or supported) != supported:
        raise StartupError(f"this model has {key} = {raw[key]!r}; supported: {supported!r}")


def _token_ids(value: Any) -> frozenset[int]:
    """Read a setting that is null, one token id or a list of them."""
    if value is None:
        return frozenset()
    if isinstance(value, list):
        return frozenset(value)
    return frozenset([value])
