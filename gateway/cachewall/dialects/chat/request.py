"""What a chat request may hold."""

from cachewall.dialects.chat.reply import ChatBuilder
from cachewall.dialects.choices import COMMON, ENGINE_SAMPLING, ChoicesDialect
from cachewall.dialects.marking import SYSTEM_ROLES, describe, mark_format, marked, opening_messages
from cachewall.dialects.shapes import (
    ARGUMENTS,
    BOOLEAN,
    DOCUMENT,
    HINT,
    INTEGER,
    MEDIA_DATA,
    MEDIA_URL,
    SIGNED,
    STORED,
    STRING,
    TEXT,
    Json,
    array,
    data,
    either,
    fields,
    nested,
    signed_by,
    tagged,
    text_of,
)

_MEDIA = fields({"url": MEDIA_URL, "detail": STRING}, ["url"])
_PART = tagged(
    {
        "text": {"text": TEXT},
        "refusal": {"refusal": TEXT},
        "image_url": {"image_url": either({str: MEDIA_URL, dict: _MEDIA})},
        "video_url": {"video_url": _MEDIA},
        "audio_url": {"audio_url": _MEDIA},
        "input_audio": {"input_audio": fields({"data": MEDIA_DATA, "format": STRING})},
        "file": {"file": fields({"file_data": MEDIA_DATA, "filename": TEXT, "file_id": STORED})},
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
_MESSAGE = fields(
    {
        "role": STRING,
        "content": _CONTENT,
        "name": STRING,
        "refusal": TEXT,
        "reasoning": TEXT,
        "reasoning_content": TEXT,
        "reasoning_details": array(
            signed_by("signature", nested("type id format index text data signature", "summary"), "text")
        ),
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
    "verbosity": STRING,
    "modalities": array(STRING),
    "prediction": fields({"type": STRING, "content": _CONTENT}),
    "audio": fields({"format": STRING, "voice": either({str: data, dict: fields({"id": STORED})})}),
    "web_search_options": nested("search_context_size user_location type approximate city country region timezone"),
    "reasoning": nested("effort max_tokens exclude enabled summary"),
    "thinking": nested("type budget_tokens"),
    "reasoning_format": STRING,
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
    shapes = {
        **COMMON,
        **_OPTIONAL,
        "messages": array(_MESSAGE, least=1),
        "max_completion_tokens": INTEGER,
        "logprobs": BOOLEAN,
        "top_logprobs": INTEGER,
        "tools": array(tagged({"function": {"function": _FUNCTION}, "custom": {"custom": _CUSTOM}})),
        "tool_choice": either({str: data, dict: nested("type function custom name allowed_tools mode tools")}),
        "parallel_tool_calls": BOOLEAN,
        "functions": array(_FUNCTION),
        "function_call": either({str: data, dict: nested("name")}),
        "response_format": tagged({"text json_object": {}, "json_schema": {"json_schema": _SCHEMA}}),
        "reasoning_effort": STRING,
    }

    def opening(self, request: Json) -> tuple[str, str]:
        messages = request["messages"]
        turn = next((message for message in messages if message["role"] not in SYSTEM_ROLES), None)
        return "" if turn is messages[0] else text_of(messages[0].get("content")), text_of(turn and turn.get("content"))

    def plant(self, request: Json, line: str) -> None:
        """A message of its own would be refused or lost by many chat templates."""
        first = request["messages"][0]
        first["content"] = marked(first.get("content"), line)

    def mark(self, request: Json, line: str) -> None:
        for message in opening_messages(request["messages"])[1:]:
            message["content"] = marked(message.get("content"), line)
        tools = [definition for tool in request.get("tools") or () if (definition := tool.get(tool["type"]))]
        for definition in (*tools[:1], *(request.get("functions") or ())[:1]):
            describe(definition, line, "parameters", "format")
        if schema := (request.get("response_format") or {}).get("json_schema"):
            mark_format(schema, line)
