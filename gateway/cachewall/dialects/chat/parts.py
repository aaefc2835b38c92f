"""What a model may put in a chat message beside plain text. A reply has these, and a later request brings them back."""

from typing import Any

from cachewall.dialects.choices.sources import SOURCE_KEYS, provider_data
from cachewall.dialects.media import MediaKind
from cachewall.dialects.rebuilders import (
    BOOLEAN,
    INTEGER,
    OPAQUE,
    SIGNED_TEXT,
    STORED_ID,
    STRING,
    TEXT,
    Rebuilder,
    array_of,
    by_json_type,
    fields_of,
    maybe_signed,
    media_data,
    media_url,
    object_of,
    omitted_if_null,
    tagged_union,
    tree_of,
)
from cachewall.dialects.unknown_types import rebuild_unknown_source
from cachewall.dialects.visitors import Visitor

CACHE_CONTROL = tree_of("type ttl")

_CITATION_TYPES = "url_citation web_search_citation document_citation function_citation file_citation file"
_KNOWN_ANNOTATION = provider_data(
    f"""{SOURCE_KEYS} {_CITATION_TYPES} uncited cited_text encrypted_index document_id tool_call_id file_id filename
    quote hash image_url summary publish_time logo_url"""
)


def _annotation(value: Any, visitor: Visitor) -> Any:
    if isinstance(value, dict) and value.get("type") in _CITATION_TYPES.split():
        return _KNOWN_ANNOTATION(value, visitor)
    return rebuild_unknown_source(value, visitor)


def _media(kind: MediaKind) -> Rebuilder:
    media_object = object_of({"url": media_url(kind), "detail": STRING}, required=["url"])
    return by_json_type({str: media_url(kind), dict: media_object})


# Gemini refuses a tool call that comes back without its signature.
EXTRA_CONTENT = tree_of("google vertex thought", thought_signature=SIGNED_TEXT)
# LiteLLM's place for that signature.
PROXY_FIELDS = tree_of(thought_signature=SIGNED_TEXT, thought_signatures=array_of(SIGNED_TEXT))

_ANNOTATIONS = omitted_if_null(array_of(_annotation))
_TEXT_AND_REFERENCES = {
    "text": {"text": TEXT, "annotations": _ANNOTATIONS},
    "reference": {"reference_ids": provider_data("")},
    "tool_reference": fields_of(provider_data(""), "tool name title url favicon description"),
}
_THINKING = by_json_type({str: SIGNED_TEXT, list: array_of(tagged_union(_TEXT_AND_REFERENCES, is_open=True))})
_SUMMARY_TEXT = object_of({"type": STRING, "text": SIGNED_TEXT, "data": OPAQUE, "signature": OPAQUE})
_THINKING_BLOCK = object_of(
    {"type": STRING, "thinking": SIGNED_TEXT, "data": OPAQUE, "signature": OPAQUE, "cache_control": CACHE_CONTROL}
)
_REASONING_DETAIL = object_of(
    {
        **fields_of(STRING, "type id format tool_name tool_call_id"),
        **fields_of(TEXT, "arguments result"),
        **fields_of(SIGNED_TEXT, "text summary"),
        **fields_of(OPAQUE, "data signature"),
        "index": INTEGER,
    }
)
_INPUT_AUDIO = by_json_type(
    {str: media_data("audio"), dict: object_of({"data": media_data("audio"), "format": STRING})}
)
_EXECUTED_TOOLS = provider_data(
    f"""{SOURCE_KEYS} arguments output browser_results live_view_url search_results results images code_results png
    chart charts elements label angle first_quartile third_quartile group min max median outliers points radius value
    x_label x_scale x_tick_labels x_ticks x_unit y_label y_scale y_tick_labels y_ticks y_unit"""
)


def _block_list(block: Rebuilder, *text_keys: str, is_reply: bool) -> Rebuilder:
    """Declare a list of blocks of reasoning. A reply's never change, since a stream brings the signature last."""
    if not is_reply:
        for key in text_keys:
            block = maybe_signed(block, text_key=key)
    return array_of(block)


def content_parts(*, is_reply: bool) -> Rebuilder:
    """Declare a message's content as a list of parts."""
    summary = _block_list(_SUMMARY_TEXT, "text", is_reply=is_reply)
    part = tagged_union(
        {
            **_TEXT_AND_REFERENCES,
            "refusal": {"refusal": TEXT},
            "thinking": {"thinking": _THINKING, "text": TEXT, "signature": OPAQUE, "closed": BOOLEAN},
            "reasoning": {"summary": summary, "thinking": SIGNED_TEXT, "text": TEXT, "signature": OPAQUE},
            "redacted_thinking": {"data": OPAQUE},
            "image_url": {"image_url": _media("image")},
            "video_url": {"video_url": _media("video")},
            "audio_url": {"audio_url": _media("audio")},
            "document_url": {"document_url": media_url("file"), "document_name": TEXT},
            "input_audio": {"input_audio": _INPUT_AUDIO},
            "file": {"file": object_of({"file_data": media_data("file"), "filename": TEXT, "file_id": STORED_ID})},
        },
        default_type="text" if is_reply else None,
        is_open=True,
        cache_control=CACHE_CONTROL,
        prompt_cache_breakpoint=tree_of("mode ttl"),
    )
    return array_of(maybe_signed(part, text_key="thinking"))


def model_fields(*, is_reply: bool) -> dict[str, Rebuilder]:
    """Declare the fields of a message that hold lists or objects of the model's making, but for its calls and audio."""
    return {
        "reasoning_details": _block_list(_REASONING_DETAIL, "text", "summary", is_reply=is_reply),
        "thinking_blocks": _block_list(_THINKING_BLOCK, "thinking", is_reply=is_reply),
        "annotations": _ANNOTATIONS,
        "images": array_of(object_of({"type": STRING, "index": INTEGER, "image_url": _media("image")})),
        "executed_tools": array_of(_EXECUTED_TOOLS),
        "extra_content": EXTRA_CONTENT,
        "provider_specific_fields": PROXY_FIELDS,
    }
