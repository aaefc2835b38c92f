"""The items of the Responses API, which are the same in a request's input and in a reply's output."""

from typing import Any

from cachewall.dialects.json_values import Json, without
from cachewall.dialects.rebuilders import (
    BOOLEAN,
    ENCRYPTED,
    FREE_OBJECT,
    ITEM_ID,
    OBJECT,
    OPAQUE,
    OWNED_ID,
    PROVIDER_TEXT,
    SIGNED_TEXT,
    STORED_ID,
    STRING,
    TEXT,
    TOOL_ARGUMENTS,
    Rebuilder,
    array_of,
    by_json_type,
    fields_of,
    free_json,
    media_data,
    media_url,
    object_of,
    one_of,
    tagged_union,
    tree_of,
)
from cachewall.dialects.responses.model_settings import REASONING_SETTINGS, TEXT_SETTINGS
from cachewall.dialects.responses.tools import SANDBOX, TOOL, TOOL_REFERENCE, settings
from cachewall.dialects.visitors import RequestVisitor, Visitor

ANNOTATION = tree_of(
    "type index start_index end_index", text_keys="title url filename", file_id=STORED_ID, container_id=STORED_ID
)
LOGPROBS = tree_of("token logprob bytes top_logprobs")
_VIDEO_SOURCE: dict[str, Rebuilder] = {"execution": STRING, "video_id": STRING, "file_id": STORED_ID}
CONTENT_PART = tagged_union(
    {
        "input_text summary_text reasoning_text text": {"text": TEXT},
        "output_text": {"text": TEXT, "annotations": array_of(ANNOTATION), "logprobs": LOGPROBS},
        "refusal": {"refusal": TEXT},
        "input_image computer_screenshot": {"image_url": media_url("image"), "file_id": STORED_ID, "detail": STRING},
        "input_file": {
            "file_data": media_data("file"),
            "file_url": media_url("file"),
            "file_id": STORED_ID,
            "filename": TEXT,
            "detail": STRING,
        },
        "input_audio": {"audio_url": media_url("audio"), "file_id": STORED_ID, "format": tree_of("type sample_rate")},
        "input_video_reference": _VIDEO_SOURCE,
        "encrypted_content": {"encrypted_content": ENCRYPTED},
    },
    is_open=True,
    prompt_cache_breakpoint=tree_of("mode ttl"),
)

# What a built-in tool was asked to do, or what came of it.
TOOL_DATA = tree_of(
    "type button x y scroll_x scroll_y keys timeout_ms max_output_length outcome exit_code score id "
    "image_height image_width thumbnail_height thumbnail_width",
    text_keys="""text command commands user working_directory diff path query queries sources url pattern snippet title
    stdout stderr logs code message filename name description caption image_url source_website_url thumbnail_url""",
    annotations=free_json,
    content=free_json,
    env=FREE_OBJECT,
    attributes=FREE_OBJECT,
    input_schema=FREE_OBJECT,
    file_id=STORED_ID,
)

_VIDEO_DATA = tree_of(
    """type fps crop size x y width height duration_seconds has_audio source_fps audio frames start_seconds
    timestamp_seconds prompt_cache_breakpoint mode ttl""",
    audio_url=media_url("audio"),
    image_url=media_url("image"),
    code=STRING,
    message=PROVIDER_TEXT,
)
_IMAGE_ERROR = tree_of("type code param moderation_details categories moderation_stage", message=PROVIDER_TEXT)
_TOOL_ENTRIES = array_of(object_of({"definition": TOOL, "reference": TOOL_REFERENCE}))
_TOOL_UPDATE = object_of({"add": _TOOL_ENTRIES, "replace": _TOOL_ENTRIES, "remove": TOOL_REFERENCE})
_CONTENT = by_json_type({str: TEXT, list: array_of(CONTENT_PART)})
_ROLE = one_of("system", "developer", "user", "assistant")
_SAFETY_CHECKS = tree_of("id code message")
_CALL_FIELDS: dict[str, Rebuilder] = {
    "name": TEXT,
    "namespace": STRING,
    "async": BOOLEAN,
    "caller": tree_of("type caller_id"),
}

# An item whose `id` is an `OWNED_ID` stands for something that the provider ran, and keeps.
_ITEM_FIELDS: dict[str, dict[str, Rebuilder]] = {
    "message": {"role": _ROLE, "content": _CONTENT, "phase": STRING},
    "agent_message": {"author": STRING, "recipient": STRING, "content": _CONTENT},
    "configuration_update": {"reasoning": REASONING_SETTINGS, "text": TEXT_SETTINGS, "tools": _TOOL_UPDATE},
    "function_call": {**_CALL_FIELDS, "arguments": TOOL_ARGUMENTS, "encrypted_function_args": array_of(STRING)},
    "multi_agent_call multi_agent_call_output": {"action": STRING, "arguments": TOOL_ARGUMENTS, "output": _CONTENT},
    "video_metadata_call video_read_call video_metadata_call_output video_read_call_output": {
        **_VIDEO_SOURCE,
        **fields_of(_VIDEO_DATA, "start_seconds end_seconds modalities compression frames output"),
    },
    "custom_tool_call": {**_CALL_FIELDS, "input": TEXT},
    "function_call_output custom_tool_call_output apply_patch_call_output": {**_CALL_FIELDS, "output": _CONTENT},
    "reasoning": {
        "summary": array_of(CONTENT_PART),
        "content": array_of(CONTENT_PART),
        "encrypted_content": ENCRYPTED,
        "signature": OPAQUE,  # OpenRouter's
        "format": STRING,
    },
    "compaction compaction_summary compaction_trigger context_compaction": {"encrypted_content": ENCRYPTED},
    "local_shell_call_output": {"id": STRING, "output": TEXT},  # Its id is the call's.
    "program program_output": {"code": SIGNED_TEXT, "fingerprint": OPAQUE, "result": TEXT},
    "current_time_reminder reasoning_deadline": settings("current_time deadline reason"),
    "item_reference": {"id": OWNED_ID},
    "local_shell_call shell_call": {**_CALL_FIELDS, "action": TOOL_DATA, "environment": SANDBOX},
    "shell_call_output": {**_CALL_FIELDS, "output": TOOL_DATA, "max_output_length": TOOL_DATA},
    "apply_patch_call": {**_CALL_FIELDS, "operation": TOOL_DATA},
    "computer_call": {"action": TOOL_DATA, "actions": TOOL_DATA, "pending_safety_checks": _SAFETY_CHECKS},
    "computer_call_output": {"output": CONTENT_PART, "acknowledged_safety_checks": _SAFETY_CHECKS},
    "tool_search_call": {"arguments": free_json, "execution": STRING},
    "tool_search_output additional_tools": {"tools": array_of(TOOL), "execution": STRING, "role": _ROLE},
    "clock_call clock_call_output": {"output": TEXT},
    "web_search_call": {"action": TOOL_DATA, "results": TOOL_DATA},
    "file_search_call": {"id": OWNED_ID, "queries": array_of(TEXT), "results": TOOL_DATA},
    "code_interpreter_call": {"id": OWNED_ID, "code": TEXT, "container_id": STORED_ID, "outputs": TOOL_DATA},
    "image_generation_call": {
        "id": OWNED_ID,
        **settings("action background output_format quality size"),
        "result": media_data("image"),
        "revised_prompt": TEXT,
        "error": _IMAGE_ERROR,
        "svg_usage": tree_of("model input_tokens output_tokens reasoning_tokens total_tokens"),
    },
    "mcp_list_tools mcp_call mcp_approval_request": {
        "id": OWNED_ID,
        "server_label": STRING,
        "name": TEXT,
        "arguments": TOOL_ARGUMENTS,
        "tools": TOOL_DATA,
        "output": TEXT,
        "error": TOOL_DATA,
        "approval_request_id": OWNED_ID,
    },
    "mcp_approval_response": {"approval_request_id": OWNED_ID, "approve": BOOLEAN, "reason": TEXT},
}
_KNOWN_TYPES = frozenset(" ".join(_ITEM_FIELDS).split())
_ID_ALONE = object_of({"id": ITEM_ID})
_ITEM_BY_TYPE = tagged_union(
    _ITEM_FIELDS,
    default_type="message",
    is_open=True,
    id=ITEM_ID,
    agent=tree_of("agent_name"),
    call_id=STRING,
    status=STRING,
)

# An item that has one of these is given in full, so an upstream need not look it up by its id.
_PAYLOAD_KEYS = (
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
    "call_id",
)
_NEVER_STORED_TYPES = ("compaction_trigger", "configuration_update", "context_compaction")


def rebuild_item(value: Any, visitor: Visitor) -> Any:
    """Rebuild one item. Encrypted reasoning binds a request to no account, since a fallback can go without it."""
    is_encrypted_reasoning = OBJECT(value, visitor).get("type") == "reasoning" and value.get("encrypted_content")
    if not is_encrypted_reasoning or not isinstance(visitor, RequestVisitor):
        return _rebuild_item(value, visitor)
    was_bound = visitor.account_bound
    item = _rebuild_item(value, visitor)
    visitor.account_bound = was_bound
    return item


def _rebuild_item(value: Json, visitor: Visitor) -> Any:
    """Rebuild an item and its id. In a request, one that is little more than an id is a reference, of any type."""
    item_id = value.get("id")
    if item_id is None:
        return _ITEM_BY_TYPE(value, visitor)

    if isinstance(visitor, RequestVisitor):
        if isinstance(item_id, str) and value.get("encrypted_content"):
            visitor.follow_reference(item_id)  # The id tells where the content can be read.
        elif not _is_given_in_full(value):
            visitor.path.append("id")
            upstream_id = OWNED_ID(item_id, visitor)  # This raises unless the item is the tenant's.
            visitor.path.pop()
            if not value.get("type") and not value.get("role"):
                return {"type": "item_reference", "id": upstream_id}

    if _has_known_type(value):
        return _ITEM_BY_TYPE(value, visitor)
    item = _ITEM_BY_TYPE(without(value, "id"), visitor)
    item.update(_ID_ALONE({"id": item_id}, visitor))
    return item


def _has_known_type(item: Json) -> bool:
    return str(item.get("type") or "message") in _KNOWN_TYPES


def _is_given_in_full(item: Json) -> bool:
    if not _has_known_type(item):
        return bool(item.keys() - {"type", "id", "status"})
    return item.get("type") in _NEVER_STORED_TYPES or any(item.get(key) for key in _PAYLOAD_KEYS)
