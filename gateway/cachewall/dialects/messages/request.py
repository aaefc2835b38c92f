"""The Messages dialect: where the marker goes in a request, what form the request has, and how errors look."""

from itertools import takewhile
from typing import Any, ClassVar

from cachewall.dialects import forms
from cachewall.dialects.base import Dialect, GenerationOptions, Opening, SystemText, longest_stop_bytes
from cachewall.dialects.conversations import layout_of
from cachewall.dialects.counting import CountBuilder
from cachewall.dialects.forms import Form
from cachewall.dialects.json_values import Json, object_at, strings_in, text_of
from cachewall.dialects.marker_coverage import (
    is_identifier,
    uncovered_settings,
    uncovered_tool_names,
    uncovered_tool_settings,
)
from cachewall.dialects.marking import Marker, mark_content, mark_description, mark_output_format, messages_to_mark
from cachewall.dialects.messages.billing_block import (
    remove_billing_block,
    starts_with_plain_billing_block,
    without_billing_line,
)
from cachewall.dialects.messages.fields import PROMPT_FIELDS, REQUEST_FIELDS
from cachewall.dialects.messages.reply import MessageBuilder, MessagesEncoder
from cachewall.dialects.replies import ReplyBuilder, ReplyContext, ReplyEncoder
from cachewall.dialects.sse import named_event
from cachewall.providers.kinds import Rendering
from cachewall_wire.errors import ApiError

_MAX_SETTINGS_AHEAD_OF_MARKER = 24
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
    """The dialect of `/v1/messages`."""

    name = "messages"
    title = "the Messages API"
    operation = "chat"
    path = "/messages"
    request_fields = REQUEST_FIELDS
    required = ("model", "messages")
    optional = frozenset(["inference_geo", "compaction", "chat_template_kwargs", "plugins"])
    binding = frozenset(["plugins"])
    builder: ClassVar[type[ReplyBuilder]] = MessageBuilder
    headers = {"anthropic-version": "2023-06-01", "anthropic-beta": None}
    markable = True
    translates = True
    layouts = forms.LAYOUTS_WITH_SYSTEM

    def user(self, request: Json) -> str | None:
        user = object_at(request, "metadata").get("user_id")
        if isinstance(user, str):
            return user
        return None

    def opening(self, request: Json) -> Opening:
        system_text = without_billing_line(text_of(request.get("system")))
        return Opening(system_text, first_turn=text_of(request["messages"][0].get("content")))

    def system_text(self, request: Json, rendering: Rendering) -> SystemText | None:
        has_billing_block = rendering.caches_at_breakpoints and starts_with_plain_billing_block(request.get("system"))
        return SystemText(request, "system", "text", lead=int(has_billing_block))

    def turns(self, request: Json) -> list[Json]:
        system = without_billing_line(text_of(request.get("system")))
        return [{"role": "system", "content": system}, *request["messages"]]

    def output_tokens(self, request: Json) -> int:
        return int(request.get("max_tokens") or 0)

    def generation_options(self, request: Json) -> GenerationOptions:
        thinking = request.get("thinking")
        return GenerationOptions(
            stop_bytes=longest_stop_bytes(request.get("stop_sequences")),
            may_reason_unseen=isinstance(thinking, dict) and thinking.get("type") != "disabled",
        )

    def remove_cache_breakers(self, request: Json, rendering: Rendering) -> None:
        if not rendering.caches_at_breakpoints:  # as Anthropic alone does
            remove_billing_block(request)

    def plant(self, request: Json, line: str) -> None:
        _mark_system(request, line, after_billing_block=True)

    def mark(self, request: Json, marker: Marker) -> None:
        _mark_system(request, marker.line, after_billing_block=marker.rendering.caches_at_breakpoints)
        for message in messages_to_mark(request["messages"], marker, has_separate_system=True):
            if "tool_result" not in _block_types([message]):  # A result must stay first in its message.
                mark_content(message, marker.line)
        _mark_tools(request, marker)
        for output_format in _output_formats(request):
            if output_format["schema"]:
                mark_output_format(output_format, marker, has_name_field=False)

    def form(self, request: Json, rendering: Rendering, *, has_media: bool) -> Form:
        tools = request.get("tools") or []
        block_types = _block_types(request["messages"])
        layout = layout_of(
            request["messages"], rendering, has_separate_system=True, has_media=has_media, defines_tools=bool(tools)
        )

        if not block_types.isdisjoint(["tool_addition", "mcp_tool_listing"]) and not rendering.keeps_order:
            uncovered = forms.LATE_TOOL
        elif not _leading_tools_are_harmless(tools, rendering):
            uncovered = forms.BUILT_IN_TOOL
        elif not _is_all_text(request.get("system")):
            uncovered = forms.SYSTEM_PARTS
        else:
            uncovered = layout.uncovered
        if not uncovered and not rendering.keeps_order:
            uncovered = uncovered_tool_settings(
                built_in_tools=[tool for tool in tools if not _is_custom(tool)],
                custom_tools=[tool for tool in tools if _is_custom(tool)],
            )
        if not uncovered:
            uncovered = uncovered_tool_names(tools)
        if not uncovered:
            uncovered = uncovered_settings(request)

        shapes = forms.shapes_of(
            has_tools=bool(tools) or "tool_use" in block_types or "tool_result" in block_types,
            has_schema=bool(_output_formats(request)),
            has_media=has_media,
        )
        return Form(shapes, layout.name, uncovered)

    def add_gateway_fields(self, request: Json) -> None:
        """Remove the two objects that are declared only so that their one field is refused."""
        request.pop("diagnostics", None)
        request.pop("resumption", None)

    def encoder(self, request: Json, context: ReplyContext) -> ReplyEncoder:
        return MessagesEncoder(self.error_event)

    def heartbeat(self, sdk_language: str, *, has_output: bool) -> bytes:
        return named_event({"type": "ping"})

    def error_body(self, error: ApiError) -> Json:
        if error.status in _ERROR_TYPES:
            error_type = _ERROR_TYPES[error.status]
        elif error.status >= 500:
            error_type = "api_error"
        else:
            error_type = "invalid_request_error"
        members = {"type": error_type, "message": error.message, "code": error.shown_code or error.code}
        return {"type": "error", "error": {**members, **error.details}}

    def error_event(self, error: ApiError) -> bytes:
        return named_event(self.error_body(error))


class MessagesCount(Messages):
    """The route that counts the tokens of a Messages request."""

    path = "/messages/count_tokens"
    request_fields = PROMPT_FIELDS
    builder = CountBuilder
    streams = False
    runs_model = False


def _mark_system(request: Json, line: str, *, after_billing_block: bool) -> None:
    """Start the system text with `line`. In a list of blocks, it gets a block of its own.

    Anthropic reads a billing block only if it is first and unaltered.
    """
    system = request.get("system") or ""
    if isinstance(system, str):
        request["system"] = line + system
    elif after_billing_block and starts_with_plain_billing_block(system):
        system[0].pop("cache_control", None)  # No cache entry may end before the marker.
        system.insert(1, {"type": "text", "text": line})
    else:
        system.insert(0, {"type": "text", "text": line})


def _mark_tools(request: Json, marker: Marker) -> None:
    """Mark the custom tools up to the first that can cover the rest, and the chosen one if it may be printed alone."""
    tools = request.get("tools") or []
    leading_tools = _tools_ahead_of_marker(tools)
    covering_index = len(leading_tools)
    for tool in tools[: covering_index + 1]:
        if _is_custom(tool):
            mark_description(tool, marker.line)
    for tool in leading_tools:
        tool.pop("cache_control", None)  # No cache entry may end before the marker.

    if marker.rendering.keeps_order:
        return
    chosen_names = strings_in(object_at(request, "tool_choice").get("name"))
    for tool in tools[covering_index + 1 :]:
        if _is_custom(tool) and chosen_names == [tool.get("name")]:  # SGLang prints only the tool that is chosen.
            mark_description(tool, marker.line)


def _tools_ahead_of_marker(tools: list[Json]) -> list[Json]:
    """Return the leading tools that cannot cover the rest.

    A built-in tool has no description to mark, and a deferred one has no place in the prefix.
    """
    return list(takewhile(lambda tool: not _is_custom(tool) or tool.get("defer_loading"), tools))


def _leading_tools_are_harmless(tools: list[Json], rendering: Rendering) -> bool:
    """Return whether no cache entry can end in the tools ahead of the marker, and they hold only a few plain words."""
    leading_tools = _tools_ahead_of_marker(tools)
    if not leading_tools:
        return True
    if not rendering.caches_at_breakpoints:
        return False
    settings = strings_in([tool for tool in leading_tools if not _is_custom(tool)])
    return len(settings) <= _MAX_SETTINGS_AHEAD_OF_MARKER and all(map(is_identifier, settings))


def _is_all_text(system: Any) -> bool:
    return not isinstance(system, list) or all(block["type"] == "text" for block in system)


def _is_custom(tool: Json) -> bool:
    """Return whether the tenant defines the tool, which is the default."""
    return not tool.get("type") or tool["type"] == "custom"


def _output_formats(request: Json) -> list[Json]:
    """Return the output formats of a request, which has two fields for them."""
    candidates = [object_at(request, "output_config").get("format"), request.get("output_format")]
    return [output_format for output_format in candidates if output_format]


def _block_types(messages: list[Json]) -> set[str]:
    block_types: set[str] = set()
    for message in messages:
        content = message.get("content")
        if isinstance(content, list):
            block_types.update(block["type"] for block in content)
    return block_types
