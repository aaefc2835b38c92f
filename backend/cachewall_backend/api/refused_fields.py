"""The parameters of other providers that this server cannot honour, each with the reason."""

from collections.abc import Mapping

# Each reason completes the sentence "This server does not support `NAME`:".
_NAMES_BY_REASON = {
    "it has no safety filter": "moderation safety_settings guardrails safe_prompt safety_model compliance",
    "it runs no search and no tools of its own": """search_settings include_domains exclude_domains search_parameters
        search_domain_filter search_language_filter search_recency_filter search_after_date_filter
        search_before_date_filter search_mode disable_search stop_server_tools_when compound_custom""",
    "those are another provider's settings": "provider google extra_body",
    "a grammar binds the answer from its start. For calls amid free text, use a `strict` tool": """structural_tag
        grammar_lazy grammar_triggers""",
    "the white space in JSON is fixed": "guided_whitespace_pattern",
    "it always lowers a limit that the context has no room for": "context_length_exceeded_behavior",
    "only a chat has reasoning": "thinking_token_budget",
    "the model's files say how its vectors are made": """normalize normalized embd_normalize use_activation
        add_special_tokens late_chunking""",
    "its vectors are 32-bit floats, little-endian in base64": "embedding_type embed_dtype output_dtype endianness",
    "choose one of the model's own prompts with `prompt_name`": "input_type task task_type",
}

# The values at which a parameter asks for nothing, or for what this server does anyway.
_NEUTRAL_VALUES: Mapping[str, tuple[object, ...]] = {
    "best_of": (1,),
    "context_length_exceeded_behavior": ("truncate",),
    "disable_search": (True, False),
    "echo": (False,),
    "embed_dtype": ("float32",),
    "embedding_type": ("float",),
    "endianness": ("little",),
    "functions": ([],),
    "grammar": ("",),
    "grammar_lazy": (False,),
    "grammar_triggers": ([],),
    "late_chunking": (False,),
    "modalities": (["text"],),
    "output_dtype": ("float",),
    "response_format": ({"type": "text"},),
    "safe_prompt": (False,),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tools": ([],),
}

REASONS: Mapping[str, str] = {name: reason for reason, names in _NAMES_BY_REASON.items() for name in names.split()}


def is_neutral(name: str, value: object) -> bool:
    """Return whether a request means the same without this parameter. Null stands for the default."""
    return value is None or value in _NEUTRAL_VALUES.get(name, ())
