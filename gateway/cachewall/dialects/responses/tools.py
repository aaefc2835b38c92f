"""The tools of the Responses API, which are the same in a request and in a reply."""

from cachewall.dialects.rebuilders import (
    BOOLEAN,
    FREE_OBJECT,
    OPAQUE,
    OTHER_FIELDS,
    STORED_ID,
    STRING,
    TEXT,
    URL,
    Rebuilder,
    array_of,
    by_json_type,
    fields_of,
    map_of,
    media_url,
    object_of,
    tagged_union,
    tree_of,
)

# A field that is not declared may restrict what the provider's tool does, so it is passed on.
_SETTING = tree_of(
    """type allowed_domains city country region timezone caption max_results ranker score_threshold
    read_only tool_names always never blocked_domains hybrid_search embedding_weight text_weight
    model reasoning effort""",
    is_open=True,
)


def settings(keys: str) -> dict[str, Rebuilder]:
    """Declare settings of a built-in tool, which name nothing stored. The keys are separated by spaces."""
    return fields_of(_SETTING, keys)


# Where a tool runs code.
SANDBOX = tree_of(
    "type memory_limit network_policy allowed_domains skills version",
    text_keys="name description path",
    file_ids=array_of(STORED_ID),
    container_id=STORED_ID,
    skill_id=STORED_ID,
    domain_secrets=array_of(object_of({"domain": STRING, "name": STRING, "value": OPAQUE})),  # They reach no prompt.
    source=object_of({"type": STRING, "media_type": STRING, "data": OPAQUE}),  # a skill's archive
    is_open=True,
)

_DEFINITION_FIELDS: dict[str, Rebuilder] = {
    "name": STRING,
    "description": TEXT,
    "defer_loading": BOOLEAN,
    "allowed_callers": array_of(STRING),
    "async": BOOLEAN,
}
_TENANT_DEFINED_TOOLS: dict[str, dict[str, Rebuilder]] = {
    "function": {**_DEFINITION_FIELDS, "parameters": FREE_OBJECT, "output_schema": FREE_OBJECT, "strict": BOOLEAN},
    "custom": {**_DEFINITION_FIELDS, "format": tree_of("type syntax", text_keys="definition")},
}

_PROVIDER_RUN_TOOLS: dict[str, dict[str, Rebuilder]] = {
    "shell": {**settings("allowed_callers"), "environment": SANDBOX},
    "video_read": settings("execution"),
    "web_search* web_search_preview*": {
        **settings("external_web_access indexed_web_access index_gated_web_access filters image_settings"),
        **settings("search_content_types search_context_size user_location"),
    },
    "file_search": {
        "vector_store_ids": array_of(STORED_ID),
        "filters": FREE_OBJECT,
        **settings("max_num_results ranking_options"),
    },
    "code_interpreter": {**settings("allowed_callers"), "container": by_json_type({str: STORED_ID, dict: SANDBOX})},
    "image_generation": {
        **settings("action background input_fidelity moderation output_compression output_format"),
        **settings("partial_images quality size model complexity frame_count frame_duration_ms svg"),
        "input_image_mask": object_of({"image_url": media_url("image"), "file_id": STORED_ID}),
    },
    "mcp": {
        **settings("server_label allowed_tools require_approval defer_loading allowed_callers"),
        "server_description": TEXT,
        "server_url": URL,
        "connector_id": STORED_ID,
        "tunnel_id": STORED_ID,
        # These two are meant for that server, and reach no prompt.
        "authorization": OPAQUE,
        "headers": map_of(OPAQUE),
    },
}

TOOL = tagged_union(
    {
        **_TENANT_DEFINED_TOOLS,
        "namespace": {**_DEFINITION_FIELDS, "tools": array_of(tagged_union(_TENANT_DEFINED_TOOLS))},
        "tool_search": {"description": TEXT, "execution": STRING, "parameters": FREE_OBJECT},
        "local_shell apply_patch computer clock programmatic_tool_calling": settings("allowed_callers"),
        "computer_use_preview": settings("display_width display_height environment"),
        **{type_names: fields | OTHER_FIELDS for type_names, fields in _PROVIDER_RUN_TOOLS.items()},
    }
)

# A choice among the tools, or a tool named by a later change to them.
TOOL_REFERENCE = tree_of("type name namespace mode tools server_label function custom", is_open=True)
