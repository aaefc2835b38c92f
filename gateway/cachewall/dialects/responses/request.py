"""The Responses dialect and its side routes: where the marker goes in a request, and what form the request has."""

from collections.abc import Hashable, Iterator
from itertools import takewhile
from typing import ClassVar

from msgspec.structs import replace

from cachewall.dialects import forms
from cachewall.dialects.base import KEEP_ALIVE_COMMENT, Dialect, GenerationOptions, Opening, SystemText
from cachewall.dialects.conversations import SYSTEM_ROLES, is_message, layout_of
from cachewall.dialects.forms import Form
from cachewall.dialects.json_values import Json, object_at, text_of, without
from cachewall.dialects.marker_coverage import (
    has_only_words,
    uncovered_settings,
    uncovered_tool_names,
    uncovered_tool_settings,
)
from cachewall.dialects.marking import (
    CategorizedTool,
    Marker,
    mark_content,
    mark_description,
    mark_output_format,
    messages_to_mark,
    tools_to_mark,
)
from cachewall.dialects.reasoning_state import is_packed
from cachewall.dialects.replies import ReplyBuilder, ReplyContext, ReplyEncoder
from cachewall.dialects.responses.encoder import ResponsesEncoder, numbered_error_event
from cachewall.dialects.responses.failure import open_and_fail
from cachewall.dialects.responses.fields import COMPACTION_FIELDS, COUNT_FIELDS, REQUEST_FIELDS
from cachewall.dialects.responses.reply import ResponseBuilder
from cachewall.dialects.responses.side_replies import CompactionBuilder, InputTokensBuilder, StoredResponseBuilder
from cachewall.dialects.sse import named_event
from cachewall.providers.kinds import Rendering
from cachewall_wire.errors import ApiError

_CUSTOM_TOOL_TYPES = ("function", "custom", "namespace")  # the tools that a tenant defines


class Responses(Dialect):
    """The dialect of `/v1/responses`."""

    name = "responses"
    title = "the Responses API"
    operation = "chat"
    path = "/responses"
    request_fields = REQUEST_FIELDS
    required = ("model",)
    optional = frozenset(
        ["prompt_cache_key", "safety_identifier", "background", "top_k", "chat_template_kwargs", "plugins"]
    )
    binding = frozenset(["plugins"])
    optional_inside = frozenset(["prompt_cache_breakpoint"])
    builder: ClassVar[type[ReplyBuilder]] = ResponseBuilder
    headers = dict.fromkeys(["openai-beta", "x-codex-beta-features", "x-openai-internal-codex-responses-lite"])
    markable = True
    translates = True
    layouts = forms.LAYOUTS_WITH_SYSTEM

    def has_compressed_text(self, request: Json) -> bool:
        items = request.get("input")
        if not isinstance(items, list):
            return False
        return any(isinstance(item, dict) and is_packed(item.get("encrypted_content")) for item in items)

    def opening(self, request: Json) -> Opening:
        system_text = request.get("instructions") or ""
        turns = request.get("input") or ""
        if isinstance(turns, str):
            return Opening(system_text, first_turn=turns)
        if not system_text:
            system_text = text_of(turns[0].get("content"))
        for turn in turns:
            if turn.get("role") == "user":
                return Opening(system_text, first_turn=text_of(turn.get("content")))
        return Opening(system_text, first_turn="")

    def system_text(self, request: Json, rendering: Rendering) -> SystemText | None:
        if _leading_tool_items(request):  # They may be printed first.
            return None
        if _marks_instructions(request, rendering):
            return SystemText(request, "instructions", part_type="")
        return SystemText(request["input"][0], "content", "input_text")

    def turns(self, request: Json) -> list[Json]:
        return [{"role": "system", "content": request.get("instructions")}, *_turns(request)]

    def output_tokens(self, request: Json) -> int:
        return int(request.get("max_output_tokens") or 0)

    def generation_options(self, request: Json) -> GenerationOptions:
        reasoning = request.get("reasoning")
        return GenerationOptions(
            may_reason_unseen=isinstance(reasoning, dict) and reasoning.get("effort") != "none",
            stores=request.get("store") is not False,
        )

    def logprobs_field(self, request: Json) -> str | None:
        if any("logprobs" in name for name in request.get("include") or ()):
            return "include"
        if request.get("top_logprobs"):
            return "top_logprobs"
        return None

    def plant(self, request: Json, line: str) -> None:
        if _marks_instructions(request, Rendering()):
            _mark_instructions(request, line)
        else:
            mark_content(request["input"][0], line, part_type="input_text")

    def mark(self, request: Json, marker: Marker) -> None:
        marks_instructions = _marks_instructions(request, marker.rendering)
        if marks_instructions:
            _mark_instructions(request, marker.line)
        _mark_input(request, marker, has_instructions=marks_instructions)
        for holder in (request, *_leading_tool_items(request)):
            _mark_tools(holder, request.get("tool_choice"), marker)
        schema_format = _schema_format(request)
        if schema_format:
            mark_output_format(schema_format, marker)

    def form(self, request: Json, rendering: Rendering, *, has_media: bool) -> Form:
        turns = _turns(request)
        tools = list(request.get("tools") or ())
        for item in _leading_tool_items(request):
            tools += item.get("tools") or ()
        custom_tools = [tool.definition for tool in _custom_tools(tools)]
        layout = layout_of(
            turns,
            rendering,
            has_separate_system=_marks_instructions(request, rendering),
            has_media=has_media,
            defines_tools=bool(tools),
            continues_stored=_continues_stored(request),
        )

        if object_at(request, "multi_agent").get("enabled"):
            uncovered = forms.SUBAGENTS
        elif not rendering.keeps_order and any(turn.get("tools") for turn in turns):
            uncovered = forms.LATE_TOOL
        elif not rendering.keeps_order and not all(map(_changes_only_words, turns)):
            uncovered = forms.FREE_SETTING
        elif tools and not any(map(_can_carry_marker, tools)):
            uncovered = forms.BUILT_IN_TOOL
        else:
            uncovered = layout.uncovered
        if not uncovered and not rendering.keeps_order:
            built_in_tools = [tool for tool in tools if tool["type"] not in _CUSTOM_TOOL_TYPES]
            uncovered = uncovered_tool_settings(built_in_tools=built_in_tools, custom_tools=custom_tools)
        if not uncovered:
            uncovered = uncovered_tool_names(custom_tools)
        if not uncovered:
            uncovered = uncovered_settings(request)

        shapes = forms.shapes_of(
            has_tools=bool(tools) or any(turn.get("call_id") for turn in turns),
            has_schema=_schema_format(request) is not None,
            has_media=has_media,
        )
        return Form(shapes, layout.name, uncovered)

    def encoder(self, request: Json, context: ReplyContext) -> ReplyEncoder:
        return ResponsesEncoder(self.error_event, request)

    def heartbeat(self, sdk_language: str, *, has_output: bool) -> bytes:
        """Return an event, since Codex gives up on a stream that has only comments.

        A comment is enough for OpenAI's SDKs. Their helpers refuse any event ahead of `response.created`, and some
        releases for JavaScript refuse this one anywhere.
        """
        if sdk_language == "js" or (sdk_language and not has_output):
            return KEEP_ALIVE_COMMENT
        return named_event({"type": "keepalive"})

    def error_event(self, error: ApiError) -> bytes:
        return numbered_error_event(error, sequence_number=0)

    def failed_stream(self, error: ApiError, request_id: str, created: int, model: str) -> bytes:
        return open_and_fail(ResponsesEncoder(self.error_event, {}), error, "resp_" + request_id, created, model)


class Compaction(Responses):
    """The route that compacts a conversation. It runs the model, and has proofs of its own."""

    path = "/responses/compact"
    request_fields = COMPACTION_FIELDS
    builder = CompactionBuilder
    translates = False
    streams = False

    @property
    def proof_path(self) -> str:
        return "compaction"


class ResponsesCount(Responses):
    """The route that counts the tokens of a Responses request."""

    path = "/responses/input_tokens"
    request_fields = COUNT_FIELDS
    builder = InputTokensBuilder
    streams = False
    runs_model = False


class StoredResponse(Responses):
    """The routes that read, cancel or delete a stored response, or list its input."""

    builder = StoredResponseBuilder
    runs_model = False

    def encoder(self, request: Json, context: ReplyContext) -> ReplyEncoder:
        return ResponsesEncoder(self.error_event, request, starting_after=int(request.get("starting_after", -1)))

    def heartbeat(self, sdk_language: str, *, has_output: bool) -> bytes:
        """Return a comment, since a client that resumes a stream expects a number on every event."""
        return KEEP_ALIVE_COMMENT


def _turns(request: Json) -> list[Json]:
    """Return the input as a list of items. A string becomes a new message of the user's."""
    turns = request.get("input")
    if isinstance(turns, str):
        return [{"role": "user", "content": turns}]
    return turns or []


def _changes_only_words(turn: Json) -> bool:
    """Return whether an item, if it changes the settings, holds no free text. An engine may print those first."""
    return turn.get("type") != "configuration_update" or has_only_words(without(turn, "type", "id"))


def _continues_stored(request: Json) -> bool:
    """Return whether something that the upstream has stored comes ahead of the input."""
    return any(request.get(key) for key in ("previous_response_id", "conversation", "prompt"))


def _marks_instructions(request: Json, rendering: Rendering) -> bool:
    """Return whether the canary goes in `instructions`, rather than in a system message that opens the input.

    Instructions come before stored history. Beside a leading system message they would make a second one.
    """
    turns = _turns(request)
    if request.get("instructions") or _continues_stored(request) or not turns or not is_message(turns[0]):
        return True
    if "content" not in turns[0]:
        return True
    if rendering.drops_turns:
        return turns[0].get("role") != "system"
    return turns[0].get("role") not in SYSTEM_ROLES


def _mark_instructions(request: Json, line: str) -> None:
    instructions = request.get("instructions") or ""
    request["instructions"] = line + instructions


def _mark_input(request: Json, marker: Marker, *, has_instructions: bool) -> None:
    if _continues_stored(request):  # The user's turns do not open this conversation.
        marker = replace(marker, system_only=True)
    turns = _turns(request)
    for message in messages_to_mark(turns, marker, has_separate_system=has_instructions):
        mark_content(message, marker.line, part_type="input_text")
    if isinstance(request.get("input"), str):
        request["input"] = turns[0]["content"]


def _leading_tool_items(request: Json) -> list[Json]:
    """Return the items of tools that open the input. Codex sends its tools there, and they may be printed first."""
    return list(takewhile(lambda turn: turn.get("type") == "additional_tools", _turns(request)))


def _mark_tools(holder: Json, tool_choice: object, marker: Marker) -> None:
    """Move the first tool that can carry the marker to the front, and mark what an engine may print in its place.

    `holder` is the request, or an item of tools.
    """
    tools = holder.get("tools") or []
    first_tool = next(filter(_can_carry_marker, tools), None)
    if first_tool is None:
        return
    other_tools = [tool for tool in tools if tool is not first_tool]
    holder["tools"] = [first_tool, *other_tools]
    if marker.rendering.keeps_order:
        to_mark = [first_tool]
    else:
        to_mark = tools_to_mark(_custom_tools(holder["tools"]), tool_choice)
    for tool in to_mark:
        mark_description(tool, marker.line)


def _can_carry_marker(tool: Json) -> bool:
    """Return whether a tool can lead the rest. A built-in one has no description, and a deferred one may come late."""
    return tool["type"] in _CUSTOM_TOOL_TYPES and not tool.get("defer_loading")


def _custom_tools(tools: list[Json], parent_category: Hashable = None) -> Iterator[CategorizedTool]:
    """Yield the tenant's tools, and those in its namespaces. A category is all that an engine may leave one out for."""
    for tool in tools:
        if tool["type"] in _CUSTOM_TOOL_TYPES:
            category = (parent_category, tool["type"], bool(tool.get("defer_loading")))
            yield CategorizedTool(category, tool)
            yield from _custom_tools(tool.get("tools") or [], parent_category=category)


def _schema_format(request: Json) -> Json | None:
    """Return the request's output format, if that is a JSON schema."""
    output_format = object_at(object_at(request, "text"), "format")
    if output_format.get("type") == "json_schema":
        return output_format
    return None
