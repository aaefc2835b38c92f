"""The content blocks of the Messages API, which are the same in a request and in a reply."""

from typing import Any

from cachewall.dialects.media import MediaKind
from cachewall.dialects.messages.tools import CACHE_CONTROL, TOOL
from cachewall.dialects.rebuilders import (
    BOOLEAN,
    FREE_OBJECT,
    OPAQUE,
    SIGNED_TEXT,
    STORED_ID,
    STRING,
    TEXT,
    Rebuilder,
    array_of,
    by_json_type,
    maybe_signed,
    media_data,
    media_url,
    object_of,
    tagged_union,
    tree_of,
)
from cachewall.dialects.visitors import Visitor


def _block_list(value: Any, visitor: Visitor) -> Any:
    """Rebuild a list of blocks. Blocks hold other blocks, so this looks the rebuilder up only when it is called."""
    return _BLOCK_LIST(value, visitor)


CONTENT = by_json_type({str: TEXT, list: _block_list})
CITATION = tree_of(
    """type document_index start_char_index end_char_index start_page_number end_page_number start_block_index
    end_block_index search_result_index enabled""",
    text_keys="cited_text document_title title url source",
    file_id=STORED_ID,
    encrypted_index=OPAQUE,
)


# Where a request's code runs, and its reply's ran.
CONTAINER = tree_of("skills type version", id=STORED_ID, skill_id=STORED_ID)


def _source(kind: MediaKind) -> Rebuilder:
    """Declare the `source` of an image or a document."""
    return tagged_union(
        {
            "base64": {"media_type": STRING, "data": media_data(kind)},
            "text": {"media_type": STRING, "data": TEXT},
            "content": {"content": CONTENT},
            "url": {"url": media_url(kind)},
            "file": {"file_id": STORED_ID},
        }
    )


# The results of the tools that Anthropic runs itself.
_SERVER_RESULT_TYPES = """web_search_tool_result web_fetch_tool_result code_execution_tool_result
    bash_code_execution_tool_result text_editor_code_execution_tool_result tool_search_tool_result
    advisor_tool_result"""
_SERVER_RESULT = tree_of(
    """type error_code page_age return_code file_type num_lines start_line
    total_lines is_file_update new_lines new_start old_lines old_start tool_references tool_name stop_reason
    retrieved_at""",
    text_keys="content text title context url stdout stderr lines error_message",
    cache_control=CACHE_CONTROL,
    file_id=STORED_ID,
    encrypted_content=OPAQUE,
    encrypted_stdout=OPAQUE,
    source=_source("file"),
    citations=CITATION,
)
_BROWSER_STATE = tree_of("type tab_id active download_id size_bytes", text_keys="title url path error")
_TOOL_CHANGE = object_of({"type": STRING, "name": STRING, "server_name": STRING, "definition": TOOL})
_MCP_TOOL = object_of({"name": STRING, "description": TEXT, "input_schema": FREE_OBJECT})
_CALL_FIELDS: dict[str, Rebuilder] = {"caller": tree_of("type tool_id"), "toolset_name": STRING}

_BLOCK_BY_TYPE = tagged_union(
    {
        "text": {"text": TEXT, "citations": CITATION},
        "image": {"source": _source("image"), "transformations": tree_of("oversized_image")},
        "document": {"source": _source("file"), "title": TEXT, "context": TEXT, "citations": CITATION},
        "search_result": {"source": TEXT, "title": TEXT, "content": CONTENT, "citations": CITATION},
        "thinking": {"thinking": SIGNED_TEXT, "signature": OPAQUE},
        "redacted_thinking": {"data": OPAQUE},
        "tool_use server_tool_use mcp_tool_use": {
            **_CALL_FIELDS,
            "id": STRING,
            "name": TEXT,
            "server_name": STRING,
            "input": FREE_OBJECT,
        },
        "tool_result mcp_tool_result": {
            **_CALL_FIELDS,
            "tool_use_id": STRING,
            "content": CONTENT,
            "is_error": BOOLEAN,
            "status": STRING,
        },
        "mcp_tool_listing": {"mcp_server_name": STRING, "tools": array_of(_MCP_TOOL)},
        "tool_reference": {"tool_name": STRING},
        _SERVER_RESULT_TYPES: {**_CALL_FIELDS, "tool_use_id": STRING, "content": _SERVER_RESULT},
        "browser_state": {"tabs": _BROWSER_STATE, "state_changes": _BROWSER_STATE},
        "tool_addition tool_removal": {"tool": _TOOL_CHANGE},
        "container_upload": {"file_id": STORED_ID},
        "compaction": {
            "content": SIGNED_TEXT,
            "encrypted_content": OPAQUE,
            "signature": OPAQUE,
            "tool_changes": _block_list,
        },
        "fallback": {"from": tree_of("model"), "to": tree_of("model"), "trigger": FREE_OBJECT},
    },
    is_open=True,
    cache_control=CACHE_CONTROL,
)
BLOCK = maybe_signed(_BLOCK_BY_TYPE, text_key="thinking")

# What a reply shows of a block that it stopped inside of.
INCOMPLETE_BLOCK = tree_of(
    "type name tool_use_id server_name toolset_name caller tool_id",
    text_keys="text thinking partial_json",
    citations=CITATION,
)
_BLOCK_LIST = array_of(BLOCK)
