"""What a chat request may hold."""

from cachewall.dialects.chat.parts import CACHE_CONTROL, EXTRA_CONTENT, PROXY_FIELDS, content_parts, model_fields
from cachewall.dialects.choices.fields import COMMON_FIELDS, OPTIONAL_COMMON_FIELDS
from cachewall.dialects.extensions import CHAT_TEMPLATE_KWARGS, GOOGLE_FIELDS, PLUGINS
from cachewall.dialects.rebuilders import (
    BOOLEAN,
    FREE_OBJECT,
    HINT,
    INTEGER,
    NUMBER,
    OPAQUE,
    OTHER_FIELDS,
    STORED_ID,
    STRING,
    TEXT,
    TOOL_ARGUMENTS,
    WORD,
    array_of,
    by_json_type,
    fields_of,
    free_json,
    media_data,
    object_of,
    one_of,
    tagged_union,
    tree_of,
)

_CONTENT = by_json_type({str: TEXT, list: content_parts(is_reply=False)})

_FUNCTION_CALL = object_of(
    {"name": STRING, "arguments": by_json_type({str: TOOL_ARGUMENTS, dict: free_json, list: free_json})}
)
_CUSTOM_CALL = object_of({"name": STRING, "input": TEXT})
_TOOL_CALL = tagged_union(
    {"function": {"function": _FUNCTION_CALL}, "custom": {"custom": _CUSTOM_CALL}},
    default_type="function",
    id=STRING,
    index=INTEGER,
    extra_content=EXTRA_CONTENT,
    provider_specific_fields=PROXY_FIELDS,
)
_AUDIO = object_of(
    {"id": STORED_ID, "data": media_data("audio"), "transcript": TEXT, "format": STRING, "expires_at": INTEGER}
)
_MESSAGE = object_of(
    {
        "role": one_of("system", "developer", "user", "assistant", "tool", "function"),
        "content": _CONTENT,
        "name": STRING,
        **fields_of(TEXT, "refusal reasoning reasoning_content reasoning_text"),
        **model_fields(is_reply=False),
        "reasoning_opaque": OPAQUE,
        "tool_call_id": STRING,
        "tool_calls": array_of(_TOOL_CALL),
        "function_call": _FUNCTION_CALL,
        "audio": _AUDIO,
        "phase": WORD,
        **fields_of(BOOLEAN, "prefix partial"),  # The model is to go on from this message.
        "cache_control": CACHE_CONTROL,
    },
    required=["role"],
)

_FUNCTION = object_of(
    {"name": STRING, "description": TEXT, "parameters": FREE_OBJECT, "strict": BOOLEAN, "defer_loading": BOOLEAN},
    required=["name"],
)
_CUSTOM_TOOL = object_of(
    {"name": STRING, "description": TEXT, "format": tree_of("type grammar syntax", text_keys="definition")},
    required=["name"],
)
_SEARCH_TOOL_KEYS = """parameters allowed_domains excluded_domains engine mode max_characters max_results
    max_total_results max_uses search_context_size user_location x_search"""
_TOOL = tagged_union(
    {
        "function": {"function": _FUNCTION},
        "custom": {"custom": _CUSTOM_TOOL},
        "browser_search code_interpreter": {},  # Groq's
        "web_search web_search_preview openrouter:web_search openrouter:web_fetch openrouter:datetime": {
            **fields_of(free_json, _SEARCH_TOOL_KEYS),
            **OTHER_FIELDS,
        },
    },
    defer_loading=BOOLEAN,
    cache_control=CACHE_CONTROL,
)

# These restrict the model, its tools or the provider. Every kind is sent them.
_RESTRICTING_FIELDS = {
    **GOOGLE_FIELDS,
    **fields_of(
        free_json,
        """moderation safety_settings guardrails search_settings include_domains exclude_domains search_parameters
        search_domain_filter search_language_filter search_recency_filter search_after_date_filter
        search_before_date_filter search_mode stop_server_tools_when""",
    ),
    **fields_of(BOOLEAN, "safe_prompt disable_search"),
    "compound_custom": object_of({"tools": FREE_OBJECT}),
}

# The top-level fields that only some kinds take.
OPTIONAL_FIELDS = {
    **OPTIONAL_COMMON_FIELDS,
    **fields_of(HINT, "prompt_cache_key safety_identifier session_id"),
    **fields_of(WORD, "verbosity reasoning_format reasoning_history prompt_mode citation_options"),
    **fields_of(INTEGER, "thinking_budget thinking_budget_tokens"),
    **fields_of(
        BOOLEAN,
        """store enable_thinking include_reasoning separate_reasoning reasoning_split add_generation_prompt
        continue_final_message parse_tool_calls disable_tool_validation enable_search return_citations return_images
        return_videos return_related_questions""",
    ),
    "metadata": FREE_OBJECT,
    "prompt_cache_retention": STRING,
    "prompt_cache_options": tree_of("mode ttl"),
    "cache_control": CACHE_CONTROL,
    "modalities": array_of(STRING),
    "image_config": FREE_OBJECT,
    "prediction": object_of({"type": STRING, "content": _CONTENT}),
    "audio": object_of({"format": STRING, "voice": by_json_type({str: STRING, dict: object_of({"id": STORED_ID})})}),
    "web_search_options": tree_of(
        "search_context_size search_type user_location type approximate city country region timezone latitude longitude"
    ),
    "reasoning": tree_of("max_tokens exclude enabled context mode", effort=WORD, summary=WORD),
    "thinking": tree_of("type budget_tokens clear_thinking keep display", effort=WORD),
    "chat_template_kwargs": CHAT_TEMPLATE_KWARGS,
    "documents": array_of(free_json),
    "plugins": PLUGINS,
}

# The keys, at any depth, that only some kinds take.
OPTIONAL_INNER_KEYS = frozenset(
    [
        "cache_control",
        "prompt_cache_breakpoint",
        "reasoning",
        "reasoning_content",
        "reasoning_details",
        "extra_content",
        "index",
    ]
)

REQUEST_FIELDS = {
    **COMMON_FIELDS,
    **_RESTRICTING_FIELDS,
    **OPTIONAL_FIELDS,
    "messages": array_of(_MESSAGE, non_empty=True),
    "max_completion_tokens": INTEGER,
    "logprobs": by_json_type({bool: BOOLEAN, int: INTEGER}),
    "top_logprobs": INTEGER,
    "tools": array_of(_TOOL),
    "tool_choice": by_json_type({str: WORD, dict: tree_of("type function custom name allowed_tools mode tools")}),
    "parallel_tool_calls": BOOLEAN,
    "functions": array_of(_FUNCTION),
    "function_call": by_json_type({str: WORD, dict: tree_of("name")}),
    "reasoning_effort": by_json_type({str: WORD, int: NUMBER, float: NUMBER, bool: BOOLEAN}),
}
