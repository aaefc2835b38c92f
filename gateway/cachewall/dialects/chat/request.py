"""The chat dialect: where the marker goes in a request, and what form the request has."""

from msgspec.structs import replace

from cachewall.dialects import forms
from cachewall.dialects.base import GenerationOptions, Opening, SystemText
from cachewall.dialects.chat.fields import OPTIONAL_FIELDS, OPTIONAL_INNER_KEYS, REQUEST_FIELDS
from cachewall.dialects.chat.reply import ChatBuilder
from cachewall.dialects.choices.fields import BINDING_FIELDS, OUTPUT_FORM_FIELDS
from cachewall.dialects.choices.request import ChoicesDialect
from cachewall.dialects.conversations import SYSTEM_ROLES, is_call_or_result, layout_of
from cachewall.dialects.forms import Form
from cachewall.dialects.json_values import Json, object_at, text_of, without
from cachewall.dialects.marker_coverage import uncovered_settings, uncovered_tool_names
from cachewall.dialects.marking import (
    CategorizedTool,
    Marker,
    mark_content,
    mark_description,
    mark_name,
    mark_output_format,
    messages_to_mark,
    tools_to_mark,
)
from cachewall.providers.kinds import Rendering

_DEFINED_TOOL_TYPES = ("function", "custom")


class Chat(ChoicesDialect):
    """The dialect of `/v1/chat/completions`."""

    name = "chat"
    title = "Chat Completions"
    operation = "chat"
    path = "/chat/completions"
    request_fields = REQUEST_FIELDS
    required = ("model", "messages")
    optional = frozenset(OPTIONAL_FIELDS)
    binding = BINDING_FIELDS | {"documents", "plugins"}
    optional_inside = OPTIONAL_INNER_KEYS
    builder = ChatBuilder
    chunk_object = "chat.completion.chunk"
    markable = True
    translates = True
    layouts = (forms.USER_FIRST, *forms.LAYOUTS_WITH_SYSTEM)

    def opening(self, request: Json) -> Opening:
        messages = request["messages"]
        system_text = ""
        if messages[0]["role"] in SYSTEM_ROLES:
            system_text = text_of(messages[0].get("content"))
        for message in messages:
            if message["role"] not in SYSTEM_ROLES:
                return Opening(system_text, first_turn=text_of(message.get("content")))
        return Opening(system_text, first_turn="")

    def system_text(self, request: Json, rendering: Rendering) -> SystemText | None:
        first = request["messages"][0]
        if first["role"] not in SYSTEM_ROLES or _needs_system_message(request, rendering):
            return None
        return SystemText(first, "content", "text")

    def turns(self, request: Json) -> list[Json]:
        messages: list[Json] = request["messages"]
        return messages

    def plant(self, request: Json, line: str) -> None:
        """Put `line` into the first message. A message of its own would be refused or lost by many chat templates."""
        mark_content(request["messages"][0], line)

    def mark(self, request: Json, marker: Marker) -> None:
        if _needs_system_message(request, marker.rendering):
            request["messages"].insert(0, {"role": "system", "content": ""})
        _mark_messages(request["messages"], marker)
        for definition in _tools_to_mark(request, marker.rendering):
            mark_description(definition, marker.line)
        output_format = object_at(request, "response_format").get("json_schema")
        if output_format:
            mark_output_format(output_format, marker)

    def form(self, request: Json, rendering: Rendering, *, has_media: bool) -> Form:
        messages = request["messages"]
        definitions = [tool.definition for tool in _tools(request) + _legacy_functions(request)]
        gets_system_message = _needs_system_message(request, rendering)
        layout = layout_of(
            messages,
            rendering,
            has_separate_system=gets_system_message,
            has_media=has_media,
            defines_tools=bool(definitions),
        )

        uncovered = layout.uncovered
        opens_with_system = gets_system_message or messages[0]["role"] == "system"
        if not uncovered and rendering.takes_system and definitions and not opens_with_system:
            uncovered = forms.UNLED_TOOLS  # No probe sends tools in that way.
        if not uncovered and definitions:
            uncovered = uncovered_tool_names(definitions)
        if not uncovered:
            uncovered = _unmarked_parts(request) or uncovered_settings(request)

        shapes = forms.shapes_of(
            has_tools=bool(definitions or request.get("tools")) or any(map(is_call_or_result, messages)),
            has_schema=_has_output_form(request),
            has_media=has_media,
        )
        return Form(shapes, layout.name, uncovered)

    def generation_options(self, request: Json) -> GenerationOptions:
        asks_to_reason = (
            request.get("reasoning_effort") not in (None, "none")
            or request.get("reasoning_format") == "hidden"
            or request.get("include_reasoning") is False
            or bool(request.get("reasoning") or request.get("thinking"))
            or _has_google_thinking(request)
        )
        return replace(super().generation_options(request), may_reason_unseen=asks_to_reason)

    def logprobs_field(self, request: Json) -> str | None:
        for field in ("logprobs", "top_logprobs", "n_probs"):
            if request.get(field):
                return field
        return None


def _has_output_form(request: Json) -> bool:
    """Return whether a request gives its output a schema, a grammar or the like."""
    response_format = request.get("response_format")
    if response_format and (response_format["type"] == "json_schema" or len(response_format) > 1):
        return True
    return not OUTPUT_FORM_FIELDS.keys().isdisjoint(request)


def _unmarked_parts(request: Json) -> str:
    """Check for tools, formats and documents that have no place for the marker. Returns a reason from `forms`."""
    for tool in request.get("tools") or ():
        definition = object_at(tool, tool["type"])
        is_built_in = tool["type"] not in _DEFINED_TOOL_TYPES
        if is_built_in or tool.get("defer_loading") or definition.get("defer_loading"):
            return forms.BUILT_IN_TOOL
    if request.get("documents"):
        return forms.FREE_SETTING
    response_format = request.get("response_format")
    if response_format and any(without(response_format, "type", "json_schema").values()):
        return forms.FREE_SETTING
    return ""


def _has_google_thinking(request: Json) -> bool:
    if "google" not in request and "extra_body" not in request:
        return False
    google = object_at(request, "google") or object_at(object_at(request, "extra_body"), "google")
    return "thinking_config" in google or "thinkingConfig" in google


def _needs_system_message(request: Json, rendering: Rendering) -> bool:
    """Return whether the marker needs a system message of its own.

    Most templates print tools just after the system text, and an upstream that drops turns keeps its system messages.
    """
    messages = request["messages"]
    if rendering.takes_system and (request.get("tools") or request.get("functions")):
        return not any(message["role"] in SYSTEM_ROLES for message in messages)
    return rendering.drops_turns and messages[0]["role"] != "system"


def _mark_messages(messages: list[Json], marker: Marker) -> None:
    """Mark the content and the speaker's name of each message that may come first, and always of the very first."""
    to_mark = messages_to_mark(messages, marker, has_separate_system=False)
    if not any(message is messages[0] for message in to_mark):
        to_mark.append(messages[0])
    for message in to_mark:
        mark_content(message, marker.line)
        if message["role"] not in ("tool", "function"):  # whose name is the tool's
            mark_name(message, marker.canary + "_")


def _tools(request: Json) -> list[CategorizedTool]:
    """Return the definitions in `tools`, each with its type as its category."""
    tools = []
    for tool in request.get("tools") or ():
        definition = tool.get(tool["type"])
        if definition and tool["type"] in _DEFINED_TOOL_TYPES:
            tools.append(CategorizedTool(tool["type"], definition))
    return tools


def _legacy_functions(request: Json) -> list[CategorizedTool]:
    return [CategorizedTool("legacy", function) for function in request.get("functions") or ()]


def _tools_to_mark(request: Json, rendering: Rendering) -> list[Json]:
    tools = _tools(request)
    functions = _legacy_functions(request)
    if not tools and not functions:
        return []
    if rendering.keeps_order:
        return [tool.definition for tool in tools[:1] + functions[:1]]
    return tools_to_mark(tools + functions, tool_choice=[request.get("tool_choice"), request.get("function_call")])
