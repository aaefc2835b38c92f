"""OpenAI chat completions."""

import msgspec

from cachewall.dialects.choices import COMMON, ENGINE_SAMPLING, Choice, ChoicesBuilder, ChoicesDialect, Part, WireReply
from cachewall.dialects.shapes import (
    BOOLEAN,
    INTEGER,
    OBJECT,
    STRING,
    Json,
    array,
    data,
    either,
    fields,
    media_url,
    reference,
    tagged,
    text_of,
)

_MEDIA = fields({"url": media_url, "detail": STRING}, ["url"])
_CONTENT = either(
    {
        str: data,
        list: array(
            tagged(
                {
                    "text": {"text": STRING},
                    "refusal": {"refusal": STRING},
                    "image_url": {"image_url": either({str: media_url, dict: _MEDIA})},
                    "video_url": {"video_url": _MEDIA},
                    "audio_url": {"audio_url": _MEDIA},
                    "input_audio": {"input_audio": fields({"data": STRING, "format": STRING})},
                    "file": {"file": fields({"file_data": STRING, "filename": STRING, "file_id": reference})},
                }
            )
        ),
    }
)
_CALL = fields({"name": STRING, "arguments": either({str: data, dict: data})})
_MESSAGE = fields(
    {
        "role": STRING,
        "content": _CONTENT,
        "name": STRING,
        "refusal": STRING,
        "reasoning": STRING,
        "reasoning_content": STRING,
        "tool_call_id": STRING,
        "tool_calls": array(tagged({"function": {"id": STRING, "function": _CALL}}, "function")),
        "function_call": _CALL,
        "audio": reference,
    },
    ["role"],
)
_FUNCTION = fields({"name": STRING, "description": STRING, "parameters": OBJECT, "strict": BOOLEAN}, ["name"])
_NAMED = fields({"name": STRING})
_SCHEMA = fields({"name": STRING, "description": STRING, "schema": OBJECT, "strict": BOOLEAN})


class _Function(Part):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(Part):
    index: int | None = None
    id: str | None = None
    type: str | None = None
    function: _Function | None = None


class _Delta(Part):
    role: str | None = None
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _Function | None = None


class _Message(_Delta):
    content: str | None = msgspec.field(default_factory=lambda: None)  # a factory, so that null is written

    def __post_init__(self) -> None:
        self.role = self.role or "assistant"
        self.tool_calls = self.tool_calls or None


class _Alternative(msgspec.Struct, gc=False):
    token: str
    logprob: float | None = None
    bytes: list[int] | None = None


class _Logprob(_Alternative):
    top_logprobs: list[_Alternative] | None = []


class _Logprobs(msgspec.Struct, gc=False):
    content: list[_Logprob] | None = None
    refusal: list[_Logprob] | None = None


class _WholeChoice(Choice, kw_only=True):
    message: _Message
    logprobs: _Logprobs | None = None


class _ChunkChoice(Choice, kw_only=True):
    delta: _Delta | None = None
    logprobs: _Logprobs | None = None

    def __post_init__(self) -> None:
        self.delta = self.delta or _Delta()


class _Builder(ChoicesBuilder):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    whole_decoder = msgspec.json.Decoder(WireReply[_WholeChoice])
    chunk_decoder = msgspec.json.Decoder(WireReply[_ChunkChoice])


class Chat(ChoicesDialect):
    name = operation = "chat"
    path = "/chat/completions"
    required = ("model", "messages")
    optional = frozenset(ENGINE_SAMPLING)
    builder = _Builder
    shapes = {
        **COMMON,
        **ENGINE_SAMPLING,
        "messages": array(_MESSAGE, least=1),
        "max_completion_tokens": INTEGER,
        "logprobs": BOOLEAN,
        "top_logprobs": INTEGER,
        "tools": array(tagged({"function": {"function": _FUNCTION}})),
        "tool_choice": either({str: data, dict: tagged({"function": {"function": _NAMED}})}),
        "parallel_tool_calls": BOOLEAN,
        "functions": array(_FUNCTION),
        "function_call": either({str: data, dict: _NAMED}),
        "response_format": tagged({"text": {}, "json_object": {}, "json_schema": {"json_schema": _SCHEMA}}),
        "reasoning_effort": STRING,
    }

    def opening(self, request: Json) -> tuple[str, str]:
        messages = request["messages"]
        turn = next((message for message in messages if message["role"] not in ("system", "developer")), None)
        return "" if turn is messages[0] else text_of(messages[0].get("content")), text_of(turn and turn.get("content"))
