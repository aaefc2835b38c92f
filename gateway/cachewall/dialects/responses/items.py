"""The items and tools of the Responses API, which are the same in a request and in a reply."""

from typing import Any

from cachewall.dialects.shapes import (
    ARGUMENTS,
    BOOLEAN,
    DOCUMENT,
    ENCRYPTED,
    LABEL,
    OBJECT,
    OPAQUE,
    OWNED,
    SIGNED,
    STORED,
    STRING,
    TEXT,
    URL,
    Shape,
    array,
    document,
    either,
    fields,
    media_data,
    media_url,
    nested,
    one_of,
    tagged,
    values,
)
from cachewall.dialects.walk import RequestWalk, Walk

ANNOTATION = nested("type index start_index end_index", "title url filename", file_id=STORED, container_id=STORED)
LOGPROBS = nested("token logprob bytes top_logprobs")
PART = tagged(
    {
        "input_text summary_text reasoning_text text": {"text": TEXT},
        "output_text": {"text": TEXT, "annotations": array(ANNOTATION), "logprobs": LOGPROBS},
        "refusal": {"refusal": TEXT},
        "input_image computer_screenshot": {"image_url": media_url("image"), "file_id": STORED, "detail": STRING},
        "input_file": {
            "file_data": media_data("file"),
            "file_url": media_url("file"),
            "file_id": STORED,
            "filename": TEXT,
            "detail": STRING,
        },
        "input_audio": {"audio_url": media_url("audio"), "file_id": STORED, "format": nested("type sample_rate")},
    },
    prompt_cache_breakpoint=nested("mode ttl"),
)
_CONTENT = either({str: TEXT, list: array(PART)})

_SANDBOX = nested(
    "type memory_limit network_policy allowed_domains skills version",
    "name description path",
    file_ids=array(STORED),
    container_id=STORED,
    skill_id=STORED,
)
_DEFINED: dict[str, Shape] = {
    "name": STRING,
    "description": TEXT,
    "defer_loading": BOOLEAN,
    "allowed_callers": array(STRING),
    "async": BOOLEAN,
}
_OWN_TOOLS: dict[str, dict[str, Shape]] = {
    "function": {**_DEFINED, "parameters": DOCUMENT, "output_schema": DOCUMENT, "strict": BOOLEAN},
    "custom": {**_DEFINED, "format": nested("type syntax", "definition")},
}


def _settings(names: str) -> dict[str, Shape]:
    inner = "type allowed_domains city country region timezone caption max_results ranker score_threshold"
    return dict.fromkeys(names.split(), nested(f"{inner} read_only tool_names always never"))


TOOL = tagged(
    {
        **_OWN_TOOLS,
        "namespace": {**_DEFINED, "tools": array(tagged(_OWN_TOOLS))},
        "tool_search": {"description": TEXT, "execution": STRING, "parameters": DOCUMENT},
        "local_shell apply_patch computer clock programmatic_tool_calling": _settings("allowed_callers"),
        "computer_use_preview": _settings("display_width display_height environment"),
        "shell": {**_settings("allowed_callers"), "environment": _SANDBOX},
        "web_search* web_search_preview*": _settings(
            "external_web_access filters image_settings search_content_types search_context_size user_location"
        ),
        "file_search": {
            "vector_store_ids": array(STORED),
            "filters": DOCUMENT,
            **_settings("max_num_results ranking_options"),
        },
        "code_interpreter": {**_settings("allowed_callers"), "container": either({str: STORED, dict: _SANDBOX})},
        "image_generation": {
            **_settings("action background input_fidelity moderation output_compression output_format"),
            **_settings("partial_images quality size model"),
            "input_image_mask": fields({"image_url": media_url("image"), "file_id": STORED}),
        },
        "mcp": {
            **_settings("server_label allowed_tools require_approval defer_loading allowed_callers"),
            "authorization": OPAQUE,  # These are meant for that server, and reach no prompt.
            "server_description": TEXT,
            "server_url": URL,
            "headers": values(OPAQUE),
            "connector_id": STORED,
            "tunnel_id": STORED,
        },
    }
)

DETAIL = nested(
    "type button x y scroll_x scroll_y keys timeout_ms max_output_length outcome exit_code score id",
    """text command commands user working_directory diff path query queries sources url pattern snippet title
    stdout stderr logs code message filename name description""",
    env=DOCUMENT,
    attributes=DOCUMENT,
    input_schema=DOCUMENT,
    file_id=STORED,
)
_CALLED: dict[str, Shape] = {"name": TEXT, "namespace": STRING, "async": BOOLEAN, "caller": nested("type caller_id")}
_ROLE = one_of("system", "developer", "user", "assistant")
_CHECKS = nested("id code message")
_HOSTED: dict[str, Shape] = {"id": OWNED}  # what the provider ran, and keeps

_ITEM = tagged(
    {
        "message": {"role": _ROLE, "content": _CONTENT, "phase": STRING},
        "function_call": {**_CALLED, "arguments": ARGUMENTS},
        "custom_tool_call": {**_CALLED, "input": TEXT},
        "function_call_output custom_tool_call_output apply_patch_call_output": {**_CALLED, "output": _CONTENT},
        "reasoning": {"summary": array(PART), "content": array(PART), "encrypted_content": ENCRYPTED},
        "compaction compaction_summary compaction_trigger": {"encrypted_content": ENCRYPTED},
        "local_shell_call_output": {"id": STRING, "output": TEXT},  # whose id is the call's
        "program program_output": {"code": SIGNED, "fingerprint": OPAQUE, "result": TEXT},
        "current_time_reminder reasoning_deadline": _settings("current_time deadline reason"),
        "item_reference": _HOSTED,
        "local_shell_call shell_call": {**_CALLED, "action": DETAIL, "environment": _SANDBOX},
        "shell_call_output": {**_CALLED, "output": DETAIL, "max_output_length": DETAIL},
        "apply_patch_call": {**_CALLED, "operation": DETAIL},
        "computer_call": {"action": DETAIL, "actions": DETAIL, "pending_safety_checks": _CHECKS},
        "computer_call_output": {"output": PART, "acknowledged_safety_checks": _CHECKS},
        "tool_search_call": {"arguments": document, "execution": STRING},
        "tool_search_output additional_tools": {"tools": array(TOOL), "execution": STRING, "role": _ROLE},
        "clock_call clock_call_output": {"output": TEXT},
        "web_search_call": {"action": DETAIL, "results": DETAIL},
        "file_search_call": {**_HOSTED, "queries": array(TEXT), "results": DETAIL},
        "code_interpreter_call": {**_HOSTED, "code": TEXT, "container_id": STORED, "outputs": DETAIL},
        "image_generation_call": {
            **_HOSTED,
            **_settings("action background output_format quality size"),
            "result": media_data("image"),
            "revised_prompt": TEXT,
        },
        "mcp_list_tools mcp_call mcp_approval_request": {
            **_HOSTED,
            "server_label": STRING,
            "name": TEXT,
            "arguments": ARGUMENTS,
            "tools": DETAIL,
            "output": TEXT,
            "error": DETAIL,
            "approval_request_id": OWNED,
        },
        "mcp_approval_response": {"approval_request_id": OWNED, "approve": BOOLEAN, "reason": TEXT},
    },
    "message",
    id=LABEL,
    call_id=STRING,
    status=STRING,
)
_SUBSTANCE = (
    "content",
    "arguments",
    "input",
    "output",
    "encrypted_content",
    "action",
    "actions",
    "operation",
    "tools",
    "current_time",
    "deadline",
)


def item(value: Any, walk: Walk) -> Any:
    """An item that is little more than an id is a reference, whatever type it claims."""
    if isinstance(walk, RequestWalk) and OBJECT(value, walk).get("id") is not None:
        if value.get("encrypted_content"):
            walk.prefer_place_of(value["id"])
        elif (
            not any(value.get(key) for key in _SUBSTANCE)
            and not value.get("call_id")
            and value.get("type") != "compaction_trigger"
        ):
            walk.path.append("id")
            reference = {"type": "item_reference", "id": OWNED(value["id"], walk)}
            walk.path.pop()
            if not value.get("type") and not value.get("role"):
                return reference
    return _ITEM(value, walk)
