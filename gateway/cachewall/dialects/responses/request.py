"""What a request to the Responses API, or to one of its side routes, may hold."""

from typing import ClassVar

from cachewall.dialects.base import Dialect, ReplyBuilder
from cachewall.dialects.choices import ENGINE_STATE
from cachewall.dialects.counting import count_builder
from cachewall.dialects.marking import SYSTEM_ROLES, describe, mark_format, marked
from cachewall.dialects.responses.items import TOOL, item
from cachewall.dialects.responses.reply import SETTINGS, CompactionBuilder, ResponseBuilder, StoredBuilder, error_event
from cachewall.dialects.shapes import (
    BOOLEAN,
    DOCUMENT,
    HINT,
    INTEGER,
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
    shapes = {
        **ENGINE_STATE,
        **SETTINGS,
        "model": STRING,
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

    def plant(self, request: Json, line: str) -> None:
        """Instructions come before stored history. Beside a system message they would make a second one."""
        given = request.get("input")
        stored = any(request.get(key) for key in ("instructions", "previous_response_id", "conversation", "prompt"))
        if (
            not stored
            and isinstance(given, list)
            and given
            and given[0].get("role") in SYSTEM_ROLES
            and "content" in given[0]
        ):
            given[0]["content"] = marked(given[0]["content"], line, "input_text")
        else:
            request["instructions"] = marked(request.get("instructions"), line)

    def mark(self, request: Json, line: str) -> None:
        """A built-in tool has no description, and a deferred one may not be part of the prefix."""
        for tool in request.get("tools") or ():
            if tool["type"] in ("function", "custom", "namespace") or tool.get("description"):
                describe(tool, line, "parameters", "format", "tools")
                if not tool.get("defer_loading"):
                    break
        if (shape := (request.get("text") or {}).get("format")) and shape["type"] == "json_schema":
            mark_format(shape, line)

    def error_event(self, error: ApiError) -> bytes:
        return error_event(error, 0)


class Compaction(Responses):
    path = "/responses/compact"
    builder = CompactionBuilder
    streams = False
    shapes = {name: Responses.shapes[name] for name in _COMPACTED.split()}


class ResponsesCount(Responses):
    path = "/responses/input_tokens"
    builder = count_builder({"object": "response.input_tokens"})
    streams = runs_model = False
    shapes = {name: Responses.shapes[name] for name in _COUNTED.split()}


class StoredResponse(Responses):
    """Reading, cancelling or deleting one, and listing its input."""

    builder = StoredBuilder
    runs_model = False
