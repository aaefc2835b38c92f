"""What a request to the Responses API, or to one of its side routes, may hold."""

from collections.abc import Hashable, Iterator
from typing import ClassVar

from cachewall.dialects import forms
from cachewall.dialects.base import Dialect, Pacing, ReplyBuilder
from cachewall.dialects.choices import ENGINE_STATE
from cachewall.dialects.counting import count_builder
from cachewall.dialects.forms import SYSTEM_ROLES, Form, Rendering
from cachewall.dialects.marking import Marker, describe, mark_format, marked, messages_to_mark, tools_to_mark
from cachewall.dialects.responses.items import TOOL, item
from cachewall.dialects.responses.reply import SETTINGS, CompactionBuilder, ResponseBuilder, StoredBuilder, error_event
from cachewall.dialects.shapes import (
    BOOLEAN,
    DOCUMENT,
    HINT,
    INTEGER,
    OPAQUE,
    OWNED,
    STORED,
    STRING,
    TEXT,
    Json,
    array,
    either,
    fields,
    forbidden,
    nested,
    text_of,
)
from cachewall_wire.errors import ApiError

_COUNTED = (
    "model input instructions previous_response_id conversation tools tool_choice parallel_tool_calls reasoning text"
)
_OWN_TYPES = ("function", "custom", "namespace")  # the tools that a tenant defines
_COMPACTED = f"{_COUNTED} prompt_cache_key safety_identifier"


class Responses(Dialect):
    name = "responses"
    operation = "chat"
    path = "/responses"
    required = ("model",)
    optional = frozenset(["prompt_cache_key", "safety_identifier", "background", "top_k"])
    optional_inside = frozenset(["prompt_cache_breakpoint"])
    builder: ClassVar[type[ReplyBuilder]] = ResponseBuilder
    markable = True
    layouts = forms.LAYOUTS_WITH_SYSTEM
    shapes = {
        **ENGINE_STATE,
        **SETTINGS,
        "model": OPAQUE,
        "input": either({str: TEXT, list: array(item)}),
        "tools": array(TOOL),
        "stream": BOOLEAN,
        "include": array(STRING),
        "top_k": INTEGER,
        "prompt_cache_options": fields({"mode": STRING, "comparison_response_id": forbidden}),
        "background_options": fields({"completion_window": STRING, "continuation_id": OWNED}),
        "context_management": nested("type compact_threshold"),
        "prompt": fields({"id": STORED, "version": STRING, "variables": DOCUMENT}, ["id"]),
        "user": HINT,
        "safety_identifier": HINT,
        "prompt_cache_key": HINT,
    }

    def opening(self, request: Json) -> tuple[str, str]:
        given, system = request.get("input") or "", request.get("instructions") or ""
        if isinstance(given, str):
            return system, given
        return system or text_of(given[0].get("content")), next(
            (text_of(one.get("content")) for one in given if one.get("role") == "user"), ""
        )

    def output_tokens(self, request: Json) -> int:
        return int(request.get("max_output_tokens") or 0)

    def pacing(self, request: Json) -> Pacing:
        reasoning = request.get("reasoning")
        reasons = isinstance(reasoning, dict) and reasoning.get("effort") != "none"
        return Pacing(may_reason_unseen=reasons, stores=request.get("store") is not False)

    def logprobs_field(self, request: Json) -> str | None:
        if any("logprobs" in name for name in request.get("include") or ()):
            return "include"
        return "top_logprobs" if request.get("top_logprobs") else None

    def plant(self, request: Json, line: str) -> None:
        if _uses_instructions(request, Rendering()):
            request["instructions"] = marked(request.get("instructions"), line)
        else:
            first = request["input"][0]
            first["content"] = marked(first["content"], line, "input_text")

    def mark(self, request: Json, marker: Marker) -> None:
        if system_leads := _uses_instructions(request, marker.rendering):
            request["instructions"] = marked(request.get("instructions"), marker.line)
        turns = _turns(request)
        for_turns = marker._replace(system_only=marker.system_only or _continues(request))
        for message in messages_to_mark(turns, for_turns, system_leads=system_leads):
            message["content"] = marked(message.get("content"), marker.line, "input_text")
        if isinstance(request.get("input"), str):
            request["input"] = turns[0]["content"]
        _mark_tools(request, marker)
        if schema := _schema(request):
            mark_format(schema, marker)

    def form(self, request: Json, rendering: Rendering, *, has_media: bool) -> Form:
        turns, tools = _turns(request), request.get("tools") or []
        layout, uncovered = forms.layout_of(
            turns,
            rendering,
            system_leads=_uses_instructions(request, rendering),
            has_media=has_media,
            defines_tools=bool(tools),
            continues=_continues(request),
        )
        if tools and not any(map(_can_lead, tools)):
            uncovered = forms.BUILT_IN_TOOL
        if not rendering.keeps_order and any(turn.get("tools") for turn in turns):
            uncovered = forms.LATE_TOOL
        own = [tool for _, tool in _own_tools(tools)]
        if not uncovered and not rendering.keeps_order:
            built_in = [tool for tool in tools if tool["type"] not in _OWN_TYPES]
            uncovered = forms.uncovered_tool_settings(built_in, own)
        uncovered = (
            uncovered or forms.uncovered_names([tool.get("name") for tool in own]) or forms.uncovered_settings(request)
        )
        has_calls = any(turn.get("call_id") for turn in turns)
        shapes = forms.shapes_of(tools=tools or has_calls, schema=_schema(request), media=has_media)
        return Form(shapes, layout, uncovered)

    def error_event(self, error: ApiError) -> bytes:
        return error_event(error, 0)


class Compaction(Responses):
    path = "/responses/compact"
    builder = CompactionBuilder
    streams = False
    shapes = {name: Responses.shapes[name] for name in _COMPACTED.split()}

    @property
    def proof_path(self) -> str:
        return "compaction"


class ResponsesCount(Responses):
    path = "/responses/input_tokens"
    builder = count_builder({"object": "response.input_tokens"})
    streams = runs_model = False
    shapes = {name: Responses.shapes[name] for name in _COUNTED.split()}


class StoredResponse(Responses):
    """Reading, cancelling or deleting one, and listing its input."""

    builder = StoredBuilder
    runs_model = False


def _turns(request: Json) -> list[Json]:
    given = request.get("input")
    return [{"role": "user", "content": given}] if isinstance(given, str) else given or []


def _continues(request: Json) -> bool:
    return any(request.get(key) for key in ("previous_response_id", "conversation", "prompt"))


def _uses_instructions(request: Json, rendering: Rendering) -> bool:
    """Instructions come before stored history. Beside a leading system message they would make a second one."""
    turns = _turns(request)
    if request.get("instructions") or _continues(request) or not turns or "content" not in turns[0]:
        return True
    return turns[0].get("role") not in (("system",) if rendering.drops_turns else SYSTEM_ROLES)


def _schema(request: Json) -> Json | None:
    shape = (request.get("text") or {}).get("format")
    return shape if shape and shape["type"] == "json_schema" else None


def _can_lead(tool: Json) -> bool:
    """A built-in tool has no description, and a deferred one may not be part of the prefix."""
    return tool["type"] in _OWN_TYPES and not tool.get("defer_loading")


def _own_tools(tools: list[Json], within: Hashable = None) -> Iterator[tuple[Hashable, Json]]:
    """The tenant's tools, and those in its namespaces. Each comes with all that an engine may leave it out for."""
    for tool in tools:
        if tool["type"] in _OWN_TYPES:
            sort = within, tool["type"], bool(tool.get("defer_loading"))
            yield sort, tool
            yield from _own_tools(tool.get("tools") or [], within=sort)


def _mark_tools(request: Json, marker: Marker) -> None:
    """Move the first tool that can carry the marker to the front, and mark what an engine may print in its place."""
    tools = request.get("tools") or []
    leader = next(filter(_can_lead, tools), None)
    if leader is None:
        return
    request["tools"] = [leader, *(tool for tool in tools if tool is not leader)]
    chosen = [leader]
    if not marker.rendering.keeps_order:
        chosen = tools_to_mark(_own_tools(request["tools"]), request.get("tool_choice"))
    for tool in chosen:
        describe(tool, marker.line)
