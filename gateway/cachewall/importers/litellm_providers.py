"""How to call each of the providers that LiteLLM and cachewall both have."""

import re
from typing import NamedTuple


class Provider(NamedTuple):
    """How to call one provider."""

    kind: str
    url: str | None = None  # if the configuration gives none
    key_variable: str | None = None  # that LiteLLM reads if the configuration gives no key
    url_variable: str | None = None


_OPENAI = Provider("openai", "https://api.openai.com/v1", "OPENAI_API_KEY")
_OLLAMA = Provider("ollama", "http://localhost:11434")
_VLLM = Provider("vllm", url_variable="HOSTED_VLLM_API_BASE")

PROVIDERS = {
    "openai": _OPENAI,
    "text-completion-openai": _OPENAI,
    "azure": Provider("azure", None, "AZURE_API_KEY", "AZURE_API_BASE"),
    "anthropic": Provider("anthropic", "https://api.anthropic.com", "ANTHROPIC_API_KEY"),
    "gemini": Provider("gemini", "https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    "bedrock": Provider("bedrock"),
    "bedrock_converse": Provider("bedrock"),
    "vertex_ai": Provider("vertex"),
    "vertex_ai_beta": Provider("vertex"),
    "deepseek": Provider("deepseek", "https://api.deepseek.com", "DEEPSEEK_API_KEY"),
    "fireworks_ai": Provider("fireworks", "https://api.fireworks.ai/inference/v1", "FIREWORKS_AI_API_KEY"),
    "groq": Provider("groq", "https://api.groq.com/openai/v1", "GROQ_API_KEY"),
    "together_ai": Provider("together", "https://api.together.xyz/v1", "TOGETHERAI_API_KEY"),
    "openrouter": Provider("openrouter", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "hosted_vllm": _VLLM,
    "vllm": _VLLM,
    "ollama": _OLLAMA,
    "ollama_chat": _OLLAMA,
    "llamafile": Provider("llamacpp", "http://127.0.0.1:8080/v1"),
    "mistral": Provider("generic", "https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
    "xai": Provider("generic", "https://api.x.ai/v1", "XAI_API_KEY"),
    "perplexity": Provider("generic", "https://api.perplexity.ai", "PERPLEXITYAI_API_KEY"),
    "cerebras": Provider("generic", "https://api.cerebras.ai/v1", "CEREBRAS_API_KEY"),
    "deepinfra": Provider("generic", "https://api.deepinfra.com/v1/openai", "DEEPINFRA_API_KEY"),
    "nvidia_nim": Provider("generic", "https://integrate.api.nvidia.com/v1", "NVIDIA_NIM_API_KEY"),
    "sambanova": Provider("generic", "https://api.sambanova.ai/v1", "SAMBANOVA_API_KEY"),
    "lm_studio": Provider("generic", url_variable="LM_STUDIO_API_BASE"),
    "openai_like": Provider("generic"),
    "custom_openai": Provider("generic"),
    "litellm_proxy": Provider("generic"),
}

_OPENAI_MODEL = re.compile(r"(ft:)?(gpt-|chatgpt-|o\d|codex-|text-embedding-|davinci-|babbage-)")


def split_model(model: str, named_provider: str) -> tuple[str, str]:
    """Return the provider of a LiteLLM model, or an empty string if that is not known, and the model's own name."""
    if named_provider:
        return named_provider, model.removeprefix(f"{named_provider}/")
    provider, slash, name = model.partition("/")
    if slash:
        return provider, name
    if _OPENAI_MODEL.match(model):
        return "openai", model
    if model.startswith("claude-"):
        return "anthropic", model
    return "", model
