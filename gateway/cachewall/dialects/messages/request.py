"""What a request to the Messages API may hold."""

import re
from itertools import takewhile
from typing import ClassVar

from cachewall.dialects import forms
from cachewall.dialects.base import Dialect, Pacing, ReplyBuilder, longest_bytes, named_event
from cachewall.dialects.choices import ENGINE_STATE
from cachewall.dialects.counting import count_builder
from cachewall.dialects.forms import Form, Rendering
from cachewall.dialects.marking import Marker, describe, mark_format, marked, messages_to_mark
from cachewall.dialects.messages.blocks import CACHE_CONTROL, CONTENT
from cachewall.dialects.messages.reply import MessageBuilder
from cachewall.dialects.shapes import (
    BOOLEAN,
    DOCUMENT,
    HINT,
    INTEGER,
    NUMBER,
    OPAQUE,
    STORED,
    STRING,
    TEXT,
    WORD,
    Json,
    array,
    either,
    fields,
    forbidden,
    nested,
    one_of,
    tagged,
    text_of,
    values,
)
from cachewall_wire.errors import ApiError

_BILLING_BLOCK = re.compile(r"x-anthropic-billing-header:(?: ?[a-z_]{1,32}=[\w.-]{0,64}+;?){0,8}\s{0,2}", re.ASCII)
_MAX_SETTINGS_AHEAD = 24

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
_ROLE = one_of("user", "assistant", "system")
_FORMAT = fields({"type": STRING, "schema": DOCUMENT}, ["schema"])
_PROMPT = {
    **ENGINE_STATE,
    **dict.fromkeys(["thread", "fallback_credit_token", "mcp_servers"], forbidden),
    "model": OPAQUE,
    "messages": array(
        fields({"role": _ROLE, "content": CONTENT, "clear_at": STRING, "output_config": nested(effort=WORD)}, ["role"]),
        least=1,
    ),
    "system": CONTENT,
    "tools": array(_TOOL),
    "tool_choice": nested("type name disable_parallel_tool_use"),
    "thinking": nested("type budget_tokens display block_binding prefix_mismatch_behavior"),
    "output_config": fields({"effort": WORD, "task_budget": nested("type total remaining"), "format": _FORMAT}),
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
    layouts = forms.LAYOUTS_WITH_SYSTEM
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

    def pacing(self, request: Json) -> Pacing:
        thinking = request.get("thinking")
        thinks = isinstance(thinking, dict) and thinking.get("type") != "disabled"
        return Pacing(stop_bytes=longest_bytes(request.get("stop_sequences")), may_reason_unseen=thinks)

    def plant(self, request: Json, line: str) -> None:
        _mark_system(request, line, after_billing=True)

    def mark(self, request: Json, marker: Marker) -> None:
        at_breakpoints = marker.rendering.caches_at_breakpoints
        _mark_system(request, marker.line, after_billing=at_breakpoints)
        for message in messages_to_mark(request["messages"], marker, system_leads=True):
            if "tool_result" not in _block_types([message]):  # which must stay first
                message["content"] = marked(message.get("content"), marker.line)
        tools = request.get("tools") or []
        for tool in tools[: len(_ahead_of_marker(tools)) + 1]:
            if _is_custom(tool):
                describe(tool, marker.line)
        for tool in _ahead_of_marker(tools):
            tool.pop("cache_control", None)  # No cache entry may end before the marker.
        if not marker.rendering.keeps_order:  # SGLang prints only the tool that is chosen.
            for tool in tools[len(_ahead_of_marker(tools)) + 1 :]:
                if _is_custom(tool) and [tool.get("name")] == forms.strings_in(_choice(request).get("name")):
                    describe(tool, marker.line)
        for shape in _formats(request):
            if shape["schema"]:
                mark_format(shape, marker, named=False)

    def form(self, request: Json, rendering: Rendering, *, has_media: bool) -> Form:
        tools, block_types = request.get("tools") or [], _block_types(request["messages"])
        layout, uncovered = forms.layout_of(
            request["messages"], rendering, system_leads=True, has_media=has_media, defines_tools=bool(tools)
        )
        if isinstance(system := request.get("system"), list) and any(block["type"] != "text" for block in system):
            uncovered = forms.SYSTEM_PARTS
        if ahead := _ahead_of_marker(tools):
            settings = forms.strings_in([tool for tool in ahead if not _is_custom(tool)])
            is_short = len(settings) <= _MAX_SETTINGS_AHEAD and all(map(forms.is_identifier, settings))
            if not (rendering.caches_at_breakpoints and is_short):
                uncovered = forms.BUILT_IN_TOOL
        if "tool_addition" in block_types and not rendering.keeps_order:
            uncovered = forms.LATE_TOOL
        if not uncovered and not rendering.keeps_order:
            built_in = [tool for tool in tools if not _is_custom(tool)]
            uncovered = forms.uncovered_tool_settings(built_in, own=list(filter(_is_custom, tools)))
        uncovered = (
            uncovered
            or forms.uncovered_names([tool.get("name") for tool in tools])
            or forms.uncovered_settings(request)
        )
        has_calls = not block_types.isdisjoint(["tool_use", "tool_result"])
        shapes = forms.shapes_of(tools=tools or has_calls, schema=_formats(request), media=has_media)
        return Form(shapes, layout, uncovered)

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


def _mark_system(request: Json, line: str, *, after_billing: bool) -> None:
    """Anthropic reads a billing block only if it is first and unaltered, and vLLM discards that block whole."""
    system = request.get("system") or ""
    if isinstance(system, str):
        request["system"] = line + system
    elif after_billing and _has_billing_block(system):
        system[0].pop("cache_control", None)
        system.insert(1, {"type": "text", "text": line})
    else:
        system.insert(0, {"type": "text", "text": line})


def _has_billing_block(system: object) -> bool:
    return isinstance(system, list) and _BILLING_BLOCK.fullmatch(text_of(system[:1])) is not None


def _is_custom(tool: Json) -> bool:
    return (tool.get("type") or "custom") == "custom"


def _ahead_of_marker(tools: list[Json]) -> list[Json]:
    """The leading tools that cannot cover the rest: a built-in one has no description, and a deferred one no place."""
    return list(takewhile(lambda tool: not _is_custom(tool) or tool.get("defer_loading"), tools))


def _choice(request: Json) -> Json:
    choice = request.get("tool_choice")
    return choice if isinstance(choice, dict) else {}


def _formats(request: Json) -> list[Json]:
    given = (request.get("output_config") or {}).get("format"), request.get("output_format")
    return [shape for shape in given if shape]


def _block_types(messages: list[Json]) -> set[str]:
    contents = (message.get("content") for message in messages)
    return {block["type"] for content in contents if isinstance(content, list) for block in content}
