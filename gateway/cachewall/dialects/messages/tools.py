"""The tools of the Messages API, which a request lists in `tools` or adds in a block."""

from cachewall.dialects.rebuilders import (
    BOOLEAN,
    FREE_OBJECT,
    OTHER_FIELDS,
    STRING,
    TEXT,
    array_of,
    fields_of,
    map_of,
    tagged_union,
    tree_of,
)

CACHE_CONTROL = tree_of("type ttl")

_CLIENT_RUN_TYPES = "bash* computer* memory* text_editor* wait*"
_PROVIDER_RUN_TYPES = "code_execution* web_search* web_fetch* tool_search_tool_bm25* tool_search_tool_regex*"
_SETTING_KEYS = """type enabled city country region timezone defer_loading
    user_input client_tool_results server_tool_results tools name"""
_BUILT_IN_TOOL_KEYS = """display_width_px display_height_px display_number enable_zoom max_characters allowed_domains
    blocked_domains max_uses user_location citations max_content_tokens response_inclusion max_wait_seconds
    url_sources use_cache"""

# A field that is not declared may restrict what the provider's tool does, so it is passed on.
_OPEN_SETTING = tree_of(_SETTING_KEYS, is_open=True)

TOOL = tagged_union(
    {
        "custom": {"description": TEXT, "input_schema": FREE_OBJECT, "eager_input_streaming": BOOLEAN},
        _CLIENT_RUN_TYPES: fields_of(tree_of(_SETTING_KEYS), _BUILT_IN_TOOL_KEYS),
        _PROVIDER_RUN_TYPES: {**fields_of(_OPEN_SETTING, _BUILT_IN_TOOL_KEYS), **OTHER_FIELDS},
        "computer_toolset* browser_toolset*": {"configs": map_of(_OPEN_SETTING)},
    },
    default_type="custom",
    name=STRING,
    cache_control=CACHE_CONTROL,
    defer_loading=BOOLEAN,
    strict=BOOLEAN,
    allowed_callers=array_of(STRING),
    input_examples=array_of(FREE_OBJECT),
)
