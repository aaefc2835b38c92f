"""The content blocks of the Messages API, which are the same in a request and in a reply."""

from typing import Any

from cachewall.dialects.media import MediaKind
from cachewall.dialects.shapes import (
    BOOLEAN,
    DOCUMENT,
    OPAQUE,
    SIGNED,
    STORED,
    STRING,
    TEXT,
    Shape,
    array,
    either,
    media_data,
    media_url,
    nested,
    signed_by,
    tagged,
)
from cachewall.dialects.walk import Walk

CACHE_CONTROL = nested("type ttl")
CITATION = nested(
    """type document_index start_char_index end_char_index start_page_number end_page_number start_block_index
    end_block_index search_result_index enabled""",
    "cited_text document_title title url source",
    file_id=STORED,
    encrypted_index=OPAQUE,
)


def _blocks(value: Any, walk: Walk) -> Any:
    return _BLOCKS(value, walk)


CONTENT = either({str: TEXT, list: _blocks})


def _source(kind: MediaKind) -> Shape:
    return tagged(
        {
            "base64": {"media_type": STRING, "data": media_data(kind)},
            "text": {"media_type": STRING, "data": TEXT},
            "content": {"content": CONTENT},
            "url": {"url": media_url(kind)},
            "file": {"file_id": STORED},
        }
    )


_CALLER = nested("type tool_id")
_RESULT = nested(
    """type error_code page_age return_code file_type num_lines start_line
    total_lines is_file_update new_lines new_start old_lines old_start tool_references tool_name stop_reason""",
    "content text title url stdout stderr lines error_message",
    file_id=STORED,
    encrypted_content=OPAQUE,
    encrypted_stdout=OPAQUE,
    source=_source("file"),
    citations=CITATION,
)
_SERVER_RESULTS = " ".join(
    f"{tool}_tool_result"
    for tool in (
        "web_search",
        "web_fetch",
        "code_execution",
        "bash_code_execution",
        "text_editor_code_execution",
        "tool_search",
        "advisor",
    )
)
_BROWSER = nested("type tab_id active download_id size_bytes", "title url path error")
_CALL: dict[str, Shape] = {"caller": _CALLER, "toolset_name": STRING}

_BLOCK = tagged(
    {
        "text": {"text": TEXT, "citations": CITATION},
        "image": {"source": _source("image")},
        "document": {"source": _source("file"), "title": TEXT, "context": TEXT, "citations": CITATION},
        "search_result": {"source": TEXT, "title": TEXT, "content": CONTENT, "citations": CITATION},
        "thinking": {"thinking": SIGNED, "signature": OPAQUE},
        "redacted_thinking": {"data": OPAQUE},
        "tool_use server_tool_use": {**_CALL, "id": STRING, "name": TEXT, "input": DOCUMENT},
        "tool_result": {**_CALL, "tool_use_id": STRING, "content": CONTENT, "is_error": BOOLEAN},
        "tool_reference": {"tool_name": STRING},
        _SERVER_RESULTS: {**_CALL, "tool_use_id": STRING, "content": _RESULT},
        "browser_state": dict.fromkeys(["tabs", "state_changes"], _BROWSER),
        "tool_addition tool_removal": {"tool": nested("type name definition", "description", input_schema=DOCUMENT)},
        "container_upload": {"file_id": STORED},
        "compaction": {"content": SIGNED, "encrypted_content": OPAQUE, "signature": OPAQUE},
    },
    cache_control=CACHE_CONTROL,
)


block = signed_by("signature", _BLOCK, "thinking")
_BLOCKS = array(block)
