"""The request bodies. A field that is not declared here is refused, never ignored."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from cachewall_wire.errors import invalid

MAX_CHOICES = 128

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Positive = Annotated[int, Meta(ge=1)]
Label = Annotated[str, Meta(max_length=1024)]
Stop = Annotated[str, Meta(min_length=1, max_length=256)]

# Parameters that are not implemented, with the values at which they ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tools": ([],),
}


class Strict(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Call(Struct):
    name: str
    arguments: str


class ToolCall(Struct):
    id: str
    function: Call

    def for_template(self) -> dict[str, Any]:
        try:
            arguments = msgspec.json.decode(self.function.arguments or "{}")
        except (msgspec.DecodeError, RecursionError):
            raise invalid("The arguments of a tool call must be JSON.", "messages") from None
        return {"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}}


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None

    def __post_init__(self) -> None:
        if self.content is None and not self.tool_calls:
            raise ValueError("a message needs `content`")

    def for_template(self) -> dict[str, Any]:
        text = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""
        calls = [call.for_template() for call in self.tool_calls]
        more = {"name": self.name, "tool_calls": calls, "tool_call_id": self.tool_call_id}
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text} | {key: value for key, value in more.items() if value}


class Function(Strict, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class Schema(Strict):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] = {}
    strict: bool | None = None


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class StreamOptions(Strict):
    include_usage: bool | None = None


class Generation(Strict, kw_only=True):
    model: str
    max_tokens: Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] = []
    stop_token_ids: list[int] = []
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)] = {}
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    cache_salt: Label | None = None
    cache_owner: Label = ""
    user: str | None = None  # a label for the caller's own use; it partitions nothing


class ChatRequest(Generation, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    tools: Annotated[list[Tool], Meta(max_length=512)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True


class CompletionRequest(Generation, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: Alternatives | None = None


class TokenizeRequest(Strict):
    model: str | None = None
    prompt: str | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    tools: list[Tool] = []
    add_generation_prompt: bool = True
    add_special_tokens: bool | None = None


Body = TypeVar("Body", bound=Strict)


def parse(body: dict[str, Any], schema: type[Body]) -> Body:
    """Null stands for the default, as in OpenAI's API."""
    fields = {key: value for key, value in body.items() if not _asks_nothing(key, value)}
    if isinstance(messages := fields.get("messages"), list):
        # Clients send an earlier reply back as it came, with its empty fields.
        fields["messages"] = [
            {k: v for k, v in message.items() if v not in (None, [])} if isinstance(message, dict) else message
            for message in messages
        ]
    try:
        return msgspec.convert(fields, schema, str_keys=True)
    except msgspec.ValidationError as error:
        detail = str(error)[:300].replace("`$.", "`")
        detail = detail.replace("Object contains unknown field", "This server does not support the parameter")
        named = re.search(r"at `(\w+)", detail) or re.search(r"(?:parameter|field) `(\w+)", detail)
        raise invalid(f"{detail}.", named[1] if named else None) from None


def _asks_nothing(key: str, value: object) -> bool:
    return value is None or value in _NEUTRAL.get(key, ())
