"""What a chat request may hold."""

from cachewall.dialects import forms
from cachewall.dialects.base import Pacing
from cachewall.dialects.chat.reply import ChatBuilder
from cachewall.dialects.choices import COMMON, ENGINE_SAMPLING, ChoicesDialect
from cachewall.dialects.forms import SYSTEM_ROLES, Form, Rendering
from cachewall.dialects.marking import Marker, describe, mark_format, mark_name, marked, messages_to_mark, tools_to_mark
from cachewall.dialects.media import MediaKind
from cachewall.dialects.shapes import (
    ARGUMENTS,
    BOOLEAN,
    DOCUMENT,
    HINT,
    INTEGER,
    OPAQUE,
    SIGNED,
    STORED,
    STRING,
    TEXT,
    WORD,
    Json,
    Shape,
    array,
    either,
    fields,
    media_data,
    media_url,
    nested,
    one_of,
    signed_by,
    tagged,
    text_of,
)


def _media(kind: MediaKind) -> Shape:
    return fields({"url": media_url(kind), "detail": STRING}, ["url"])


_PART = tagged(
    {
        "text": {"text": TEXT},
        "refusal": {"refusal": TEXT},
        "image_url": {"image_url": either({str: media_url("image"), dict: _media("image")})},
        "video_url": {"video_url": _media("video")},
        "audio_url": {"audio_url": _media("audio")},
        "input_audio": {"input_audio": fields({"data": media_data("audio"), "format": STRING})},
        "file": {"file": fields({"file_data": media_data("file"), "filename": TEXT, "file_id": STORED})},
    },
    cache_control=nested("type ttl"),
    prompt_cache_breakpoint=nested("mode"),
)
_CONTENT = either({str: TEXT, list: array(_PART)})
_CALL = fields({"name": STRING, "arguments": ARGUMENTS})
_THOUGHT = nested("google", thought_signature=SIGNED)  # Gemini refuses a tool call that comes back without it
_TOOL_CALL = tagged(
    {"function": {"function": _CALL}, "custom": {"custom": fields({"name": STRING, "input": TEXT})}},
    "function",
    id=STRING,
    extra_content=_THOUGHT,
)
_REASONING = fields(
    {**dict.fromkeys(["type", "id", "format"], STRING), "index": INTEGER, "summary": TEXT, "text": SIGNED}
    | dict.fromkeys(["data", "signature"], OPAQUE)
)
_MESSAGE = fields(
    {
        "role": one_of("system", "developer", "user", "assistant", "tool", "function"),
        "content": _CONTENT,
        "name": STRING,
        "refusal": TEXT,
        "reasoning": TEXT,
        "reasoning_content": TEXT,
        "reasoning_details": array(signed_by("signature", _REASONING, "text")),
        "tool_call_id": STRING,
        "tool_calls": array(_TOOL_CALL),
        "function_call": _CALL,
        "audio": fields({"id": STORED}),
        "extra_content": _THOUGHT,
    },
    ["role"],
)
_FUNCTION = fields({"name": STRING, "description": TEXT, "parameters": DOCUMENT, "strict": BOOLEAN}, ["name"])
_CUSTOM = fields({"name": STRING, "description": TEXT, "format": nested("type grammar syntax", "definition")}, ["name"])
_SCHEMA = fields({"name": STRING, "description": TEXT, "schema": DOCUMENT, "strict": BOOLEAN})

_OPTIONAL = {
    **ENGINE_SAMPLING,
    "prompt_cache_key": HINT,
    "safety_identifier": HINT,
    "prompt_cache_options": nested("mode"),
    "verbosity": WORD,
    "modalities": array(STRING),
    "prediction": fields({"type": STRING, "content": _CONTENT}),
    "audio": fields({"format": STRING, "voice": either({str: STRING, dict: fields({"id": STORED})})}),
    "web_search_options": nested("search_context_size user_location type approximate city country region timezone"),
    "reasoning": nested("max_tokens exclude enabled", effort=WORD, summary=WORD),
    "thinking": nested("type budget_tokens"),
    "reasoning_format": WORD,
}
_OPTIONAL_INSIDE = [
    "cache_control",
    "prompt_cache_breakpoint",
    "reasoning",
    "reasoning_content",
    "reasoning_details",
    "extra_content",
]


class Chat(ChoicesDialect):
    name = operation = "chat"
    path = "/chat/completions"
    required = ("model", "messages")
    optional = frozenset(_OPTIONAL)
    optional_inside = frozenset(_OPTIONAL_INSIDE)
    builder = ChatBuilder
    markable = True
    layouts = (forms.USER_FIRST, *forms.LAYOUTS_WITH_SYSTEM)
    shapes = {
        **COMMON,
        **_OPTIONAL,
        "messages": array(_MESSAGE, least=1),
        "max_completion_tokens": INTEGER,
        "logprobs": BOOLEAN,
        "top_logprobs": INTEGER,
        "tools": array(tagged({"function": {"function": _FUNCTION}, "custom": {"custom": _CUSTOM}})),
        "tool_choice": either({str: WORD, dict: nested("type function custom name allowed_tools mode tools")}),
        "parallel_tool_calls": BOOLEAN,
        "functions": array(_FUNCTION),
        "function_call": either({str: WORD, dict: nested("name")}),
        "response_format": tagged({"text json_object": {}, "json_schema": {"json_schema": _SCHEMA}}),
        "reasoning_effort": WORD,
    }

    def opening(self, request: Json) -> tuple[str, str]:
        messages = request["messages"]
        turn = next((message for message in messages if message["role"] not in SYSTEM_ROLES), None)
        return "" if turn is messages[0] else text_of(messages[0].get("content")), text_of(turn and turn.get("content"))

    def plant(self, request: Json, line: str) -> None:
        """A message of its own would be refused or lost by many chat templates."""
        first = request["messages"][0]
        first["content"] = marked(first.get("content"), line)

    def mark(self, request: Json, marker: Marker) -> None:
        messages = request["messages"]
        if _needs_system(request, marker.rendering):
            messages.insert(0, {"role": "system", "content": ""})
        chosen = messages_to_mark(messages, marker, system_leads=False)
        if not any(message is messages[0] for message in chosen):
            chosen.append(messages[0])
        for message in chosen:
            message["content"] = marked(message.get("content"), marker.line)
            if message["role"] not in ("tool", "function"):  # whose name is the tool's
                mark_name(message, marker.canary + "_")
        for definition in _tools_to_mark(request, marker.rendering):
            describe(definition, marker.line)
        if schema := (request.get("response_format") or {}).get("json_schema"):
            mark_format(schema, marker)

    def form(self, request: Json, rendering: Rendering, *, has_media: bool) -> Form:
        messages = request["messages"]
        definitions = [*_definitions(request), *(request.get("functions") or ())]
        has_calls = any(map(forms.is_call_or_result, messages))
        schema = (request.get("response_format") or {}).get("type") == "json_schema"
        gets_system = _needs_system(request, rendering)
        layout, uncovered = forms.layout_of(
            messages, rendering, system_leads=gets_system, has_media=has_media, defines_tools=bool(definitions)
        )
        opens_with_system = messages[0]["role"] == "system" or gets_system
        if rendering.takes_system and definitions and not opens_with_system:  # No probe sends tools in that way.
            uncovered = uncovered or forms.UNLED_TOOLS
        uncovered = (
            uncovered
            or forms.uncovered_names([definition["name"] for definition in definitions])
            or forms.uncovered_settings(request)
        )
        return Form(forms.shapes_of(tools=definitions or has_calls, schema=schema, media=has_media), layout, uncovered)

    def pacing(self, request: Json) -> Pacing:
        asks_to_reason = (
            request.get("reasoning_effort") not in (None, "none")
            or request.get("reasoning_format") == "hidden"
            or bool(request.get("reasoning") or request.get("thinking"))
        )
        return super().pacing(request)._replace(may_reason_unseen=asks_to_reason)

    def logprobs_field(self, request: Json) -> str | None:
        return next((name for name in ("logprobs", "top_logprobs", "n_probs") if request.get(name)), None)


def _needs_system(request: Json, rendering: Rendering) -> bool:
    """Whether the marker needs a system message of its own. Most templates print tools just after the system text."""
    roles = [message["role"] for message in request["messages"]]
    if rendering.takes_system and (request.get("tools") or request.get("functions")):
        return not any(role in SYSTEM_ROLES for role in roles)
    return rendering.drops_turns and roles[0] != "system"


def _definitions(request: Json) -> list[Json]:
    return [definition for tool in request.get("tools") or () if (definition := tool.get(tool["type"]))]


def _tools_to_mark(request: Json, rendering: Rendering) -> list[Json]:
    functions = request.get("functions") or []
    if rendering.keeps_order:
        return _definitions(request)[:1] + functions[:1]
    typed = [(tool["type"], tool[tool["type"]]) for tool in request.get("tools") or () if tool.get(tool["type"])]
    typed += [("legacy", function) for function in functions]
    return tools_to_mark(typed, [request.get("tool_choice"), request.get("function_call")])
