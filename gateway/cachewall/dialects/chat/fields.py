"""What a chat request may hold."""

from cachewall.dialects.choices.request import COMMON_FIELDS, ENGINE_SAMPLING_FIELDS
from cachewall.dialects.media import MediaKind
from cachewall.dialects.rebuilders import (
    BOOLEAN,
    FREE_OBJECT,
    HINT,
    INTEGER,
    OPAQUE,
    SIGNED_TEXT,
    STORED_ID,
    STRING,
    TEXT,
    TOOL_ARGUMENTS,
    WORD,
    Rebuilder,
    array_of,
    by_json_type,
    maybe_signed,
    media_data,
    media_url,
    object_of,
    one_of,
    tagged_union,
    tree_of,
)


def _media_object(kind: MediaKind) -> Rebuilder:
    return object_of({"url": media_url(kind), "detail": STRING}, required=["url"])


_CONTENT_PART = tagged_union(
    {
        "text": {"text": TEXT},
        "refusal": {"refusal": TEXT},
        "image_url": {"image_url": by_json_type({str: media_url("image"), dict: _media_object("image")})},
        "video_url": {"video_url": _media_object("video")},
        "audio_url": {"audio_url": _media_object("audio")},
        "input_audio": {"input_audio": object_of({"data": media_data("audio"), "format": STRING})},
        "file": {"file": object_of({"file_data": media_data("file"), "filename": TEXT, "file_id": STORED_ID})},
    },
    is_open=True,
    cache_control=tree_of("type ttl"),
    prompt_cache_breakpoint=tree_of("mode"),
)
_CONTENT = by_json_type({str: TEXT, list: array_of(_CONTENT_PART)})

# Gemini refuses a tool call that comes back without its signature.
_EXTRA_CONTENT = tree_of("google", thought_signature=SIGNED_TEXT)

_FUNCTION_CALL = object_of({"name": STRING, "arguments": TOOL_ARGUMENTS})
_CUSTOM_CALL = object_of({"name": STRING, "input": TEXT})
_TOOL_CALL = tagged_union(
    {"function": {"function": _FUNCTION_CALL}, "custom": {"custom": _CUSTOM_CALL}},
    default_type="function",
    id=STRING,
    extra_content=_EXTRA_CONTENT,
)
_REASONING_DETAIL = object_of(
    {
        "type": STRING,
        "id": STRING,
        "format": STRING,
        "index": INTEGER,
        "summary": TEXT,
        "text": SIGNED_TEXT,
        "data": OPAQUE,
        "signature": OPAQUE,
    }
)
_MESSAGE = object_of(
    {
        "role": one_of("system", "developer", "user", "assistant", "tool", "function"),
        "content": _CONTENT,
        "name": STRING,
        "refusal": TEXT,
        "reasoning": TEXT,
        "reasoning_content": TEXT,
        "reasoning_details": array_of(maybe_signed(_REASONING_DETAIL, text_key="text")),
        "tool_call_id": STRING,
        "tool_calls": array_of(_TOOL_CALL),
        "function_call": _FUNCTION_CALL,
        "audio": object_of({"id": STORED_ID}),
        "extra_content": _EXTRA_CONTENT,
    },
    required=["role"],
)

_FUNCTION = object_of(
    {"name": STRING, "description": TEXT, "parameters": FREE_OBJECT, "strict": BOOLEAN}, required=["name"]
)
_CUSTOM_TOOL = object_of(
    {"name": STRING, "description": TEXT, "format": tree_of("type grammar syntax", text_keys="definition")},
    required=["name"],
)
_TOOL = tagged_union({"function": {"function": _FUNCTION}, "custom": {"custom": _CUSTOM_TOOL}})
_JSON_SCHEMA = object_of({"name": STRING, "description": TEXT, "schema": FREE_OBJECT, "strict": BOOLEAN})

# The top-level fields that only some kinds take.
OPTIONAL_FIELDS = {
    **ENGINE_SAMPLING_FIELDS,
    "prompt_cache_key": HINT,
    "safety_identifier": HINT,
    "prompt_cache_options": tree_of("mode"),
    "verbosity": WORD,
    "modalities": array_of(STRING),
    "prediction": object_of({"type": STRING, "content": _CONTENT}),
    "audio": object_of({"format": STRING, "voice": by_json_type({str: STRING, dict: object_of({"id": STORED_ID})})}),
    "web_search_options": tree_of("search_context_size user_location type approximate city country region timezone"),
    "reasoning": tree_of("max_tokens exclude enabled", effort=WORD, summary=WORD),
    "thinking": tree_of("type budget_tokens"),
    "reasoning_format": WORD,
}

# The keys, at any depth, that only some kinds take.
OPTIONAL_INNER_KEYS = frozenset(
    ["cache_control", "prompt_cache_breakpoint", "reasoning", "reasoning_content", "reasoning_details", "extra_content"]
)

REQUEST_FIELDS = {
    **COMMON_FIELDS,
    **OPTIONAL_FIELDS,
    "messages": array_of(_MESSAGE, non_empty=True),
    "max_completion_tokens": INTEGER,
    "logprobs": BOOLEAN,
    "top_logprobs": INTEGER,
    "tools": array_of(_TOOL),
    "tool_choice": by_json_type({str: WORD, dict: tree_of("type function custom name allowed_tools mode tools")}),
    "parallel_tool_calls": BOOLEAN,
    "functions": array_of(_FUNCTION),
    "function_call": by_json_type({str: WORD, dict: tree_of("name")}),
    "response_format": tagged_union({"text json_object": {}, "json_schema": {"json_schema": _JSON_SCHEMA}}),
    "reasoning_effort": WORD,
}
