"""What a request to the Responses API, or to one of its side routes, may hold."""

from cachewall.dialects.base import ENGINE_STATE_FIELDS
from cachewall.dialects.extensions import CHAT_TEMPLATE_KWARGS, PLUGINS, PROVIDER
from cachewall.dialects.rebuilders import (
    BOOLEAN,
    FREE_OBJECT,
    HINT,
    INTEGER,
    NUMBER,
    OPAQUE,
    OWNED_ID,
    SCALAR,
    STORED_ID,
    STRING,
    TEXT,
    WORD,
    Rebuilder,
    array_of,
    by_json_type,
    forbidden,
    map_of,
    object_of,
    tree_of,
)
from cachewall.dialects.responses.items import rebuild_item
from cachewall.dialects.responses.model_settings import REASONING_SETTINGS, TEXT_SETTINGS
from cachewall.dialects.responses.tools import TOOL, TOOL_REFERENCE

# The settings of a request that its response repeats, in this order.
ECHOED_FIELDS: dict[str, Rebuilder] = {
    "instructions": TEXT,
    "previous_response_id": OWNED_ID,
    "conversation": by_json_type({str: STORED_ID, dict: object_of({"id": STORED_ID})}),
    "tool_choice": by_json_type({str: WORD, dict: TOOL_REFERENCE}),
    "parallel_tool_calls": BOOLEAN,
    "text": TEXT_SETTINGS,
    "reasoning": REASONING_SETTINGS,
    "temperature": NUMBER,
    "top_p": NUMBER,
    "top_logprobs": INTEGER,
    "max_output_tokens": INTEGER,
    "max_tool_calls": INTEGER,
    "metadata": map_of(SCALAR),
    "store": BOOLEAN,
    "background": BOOLEAN,
    "tools": array_of(TOOL),
    "image": tree_of("context_compression"),
    "access_programs": tree_of("cyber"),
    "prompt_cache_retention": STRING,
}

# A response repeats these too, but the upstream knows only the values that the gateway derived from them.
_HINT_FIELDS: dict[str, Rebuilder] = {"user": HINT, "safety_identifier": HINT, "prompt_cache_key": HINT}
ECHOED_KEYS = (*ECHOED_FIELDS, *_HINT_FIELDS)

REQUEST_FIELDS = {
    **ENGINE_STATE_FIELDS,
    **ECHOED_FIELDS,
    **_HINT_FIELDS,
    "model": OPAQUE,
    "input": by_json_type({str: TEXT, list: array_of(rebuild_item)}),
    "stream": BOOLEAN,
    "include": array_of(STRING),
    "top_k": INTEGER,
    "chat_template_kwargs": CHAT_TEMPLATE_KWARGS,
    "structured_outputs": FREE_OBJECT,
    "provider": PROVIDER,
    "plugins": PLUGINS,
    "prompt_cache_options": object_of(
        {"mode": STRING, "ttl": STRING, "prewarm": BOOLEAN, "comparison_response_id": forbidden}
    ),
    "stream_options": tree_of("include_obfuscation reasoning_summary_delivery"),
    "moderation": tree_of("model policy input output mode", is_open=True),
    "multi_agent": tree_of("enabled max_concurrent_subagents"),
    "background_options": object_of({"completion_window": STRING, "continuation_id": OWNED_ID}),
    "context_management": tree_of("type compact_threshold"),
    "prompt": object_of({"id": STORED_ID, "version": STRING, "variables": FREE_OBJECT}, required=["id"]),
}


def _request_fields(keys: str) -> dict[str, Rebuilder]:
    return {key: REQUEST_FIELDS[key] for key in keys.split()}


_PROMPT_FIELDS = _request_fields(
    "model input instructions previous_response_id conversation tools tool_choice parallel_tool_calls reasoning text"
)
COUNT_FIELDS = _PROMPT_FIELDS | {"personality": STRING, "chat_template_kwargs": CHAT_TEMPLATE_KWARGS}
COMPACTION_FIELDS = _PROMPT_FIELDS | _request_fields(
    "image prompt_cache_key prompt_cache_options prompt_cache_retention safety_identifier"
)
