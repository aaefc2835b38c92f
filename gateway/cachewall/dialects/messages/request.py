"""What a request to the Messages API may hold."""

from typing import ClassVar

from cachewall.dialects.base import Dialect, ReplyBuilder, named_event
from cachewall.dialects.choices import ENGINE_STATE
from cachewall.dialects.counting import count_builder
from cachewall.dialects.marking import describe, mark_format
from cachewall.dialects.messages.blocks import CACHE_CONTROL, CONTENT
from cachewall.dialects.messages.reply import MessageBuilder
from cachewall.dialects.shapes import (
    BOOLEAN,
    DOCUMENT,
    HINT,
    INTEGER,
    NUMBER,
    STORED,
    STRING,
    TEXT,
    Json,
    array,
    either,
    fields,
    forbidden,
    nested,
    tagged,
    text_of,
    values,
)
from cachewall_wire.errors import ApiError

_BILLING_BLOCK = "x-anthropic-billing-header"
_MAX_BILLING_CHARACTERS = 512

_SETTING = nested("type enabled city country region timezone defer_loading")
_BUILT_IN = """bash* code_execution* computer* memory* text_editor* web_search* web_fetch* tool_search_tool_bm25*
    tool_search_tool_regex* wait*"""
_BUILT_IN_SETTINGS = """display_width_px display_height_px display_number enable_zoom max_characters allowed_domains
    blocked_domains max_uses user_location citations max_content_tokens response_inclusion max_wait_seconds"""
_TOOL = tagged(
    {
        "custom": {"description": TEXT, "input_schema": DOCUMENT, "eager_input_streaming": BOOLEAN},
        _BUILT_IN: dict.fromkeys(_BUILT_IN_SETTINGS.split(), _SETTING),
        "computer_toolset* browser_toolset*": {"configs": values(_SETTING)},
    },
    "custom",
    name=STRING,
    cache_control=CACHE_CONTROL,
    defer_loading=BOOLEAN,
    strict=BOOLEAN,
    allowed_callers=array(STRING),
    input_examples=array(DOCUMENT),
)
_FORMAT = fields({"type": STRING, "schema": DOCUMENT}, ["schema"])
_PROMPT = {
    **ENGINE_STATE,
    **dict.fromkeys(["thread", "fallback_credit_token", "mcp_servers"], forbidden),
    "model": STRING,
    "messages": array(
        fields({"role": STRING, "content": CONTENT, "clear_at": STRING, "output_config": nested("effort")}, ["role"]),
        least=1,
    ),
    "system": CONTENT,
    "tools": array(_TOOL),
    "tool_choice": nested("type name disable_parallel_tool_use"),
    "thinking": nested("type budget_tokens display block_binding prefix_mismatch_behavior"),
    "output_config": fields({"effort": STRING, "task_budget": nested("type total remaining"), "format": _FORMAT}),
    "output_format": _FORMAT,
    "cache_control": CACHE_CONTROL,
    "context_management": nested(
        "edits type value clear_at_least clear_tool_inputs exclude_tools keep trigger pause_after_compaction",
        "instructions",
    ),
    "diagnostics": fields({"previous_message_id": forbidden}),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    529: "overloaded_error",
}


class Messages(Dialect):
    name = "messages"
    operation = "chat"
    path = "/messages"
    required = ("model", "messages")
    builder: ClassVar[type[ReplyBuilder]] = MessageBuilder
    headers = {"anthropic-version": "2023-06-01", "anthropic-beta": None}
    optional = frozenset(["inference_geo", "compaction"])
    heartbeat = named_event({"type": "ping"})
    markable = True
    shapes = {
        **_PROMPT,
        "max_tokens": INTEGER,
        "inference_geo": STRING,
        "compaction": nested("type", "instructions"),
        "resumption": fields({"token": forbidden}),
        "stream": BOOLEAN,
        "temperature": NUMBER,
        "top_p": NUMBER,
        "top_k": INTEGER,
        "stop_sequences": array(STRING),
        "metadata": fields({"user_id": HINT}),
        "container": either({str: STORED, dict: nested("skills type version", id=STORED, skill_id=STORED)}),
    }

    def user(self, request: Json) -> str | None:
        metadata = request.get("metadata")
        return user if isinstance(metadata, dict) and isinstance(user := metadata.get("user_id"), str) else None

    def opening(self, request: Json) -> tuple[str, str]:
        system = request.get("system") or ""
        return text_of(system[1:] if _has_billing_block(system) else system), text_of(
            request["messages"][0].get("content")
        )

    def output_tokens(self, request: Json) -> int:
        return int(request.get("max_tokens") or 0)

    def plant(self, request: Json, line: str) -> None:
        """A billing block counts only if it is first and unaltered, and vLLM discards it whole."""
        system = request.get("system") or ""
        if isinstance(system, str):
            request["system"] = line + system
        else:
            system.insert(int(_has_billing_block(system)), {"type": "text", "text": line})

    def mark(self, request: Json, line: str) -> None:
        for tool in request.get("tools") or ():
            if (tool.get("type") or "custom") == "custom":
                describe(tool, line, "input_schema", "input_examples")
                if not tool.get("defer_loading"):  # which only some upstreams honour
                    break
            tool.pop("cache_control", None)  # No cache entry may end before the marker.
        for shape in ((request.get("output_config") or {}).get("format"), request.get("output_format")):
            if shape and shape["schema"]:
                mark_format(shape, line)

    def complete(self, request: Json) -> None:
        for emptied in ("diagnostics", "resumption"):
            request.pop(emptied, None)

    def error_body(self, error: ApiError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": error.message, "code": error.code}}

    def error_event(self, error: ApiError) -> bytes:
        return named_event(self.error_body(error))


class MessagesCount(Messages):
    path = "/messages/count_tokens"
    builder = count_builder({})
    streams = runs_model = False
    shapes = _PROMPT


def _has_billing_block(system: object) -> bool:
    text = text_of(system[:1]) if isinstance(system, list) else ""
    return text.startswith(_BILLING_BLOCK) and len(text) <= _MAX_BILLING_CHARACTERS and text.rstrip().isprintable()
