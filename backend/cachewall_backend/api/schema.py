"""The schemas of the request bodies. A field that is not declared here is refused, never ignored."""

import codecs
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from cachewall_wire.errors import invalid

MAX_CHOICES = 128

Penalty = Annotated[float, Meta(ge=-2, le=2)]
AlternativeCount = Annotated[int, Meta(ge=0, le=20)]
Positive = Annotated[int, Meta(ge=1)]
Label = Annotated[str, Meta(max_length=1024)]
StopString = Annotated[str, Meta(min_length=1, max_length=256)]

# Parameters that are not implemented, with the values at which they ask for nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tools": ([],),
}


class StrictStruct(Struct, forbid_unknown_fields=True, kw_only=True):
    """A struct that refuses unknown fields."""


class TextPart(StrictStruct):
    """One part of a message's content. Only text is supported."""

    type: Literal["text"]
    text: str


class FunctionCall(Struct):
    """The function that a tool call names, with its arguments as JSON text."""

    name: str
    arguments: str


class ToolCall(Struct):
    """A tool call in an earlier assistant message."""

    id: str
    function: FunctionCall

    def for_template(self) -> dict[str, Any]:
        """Return the call as chat templates expect it, with its arguments decoded."""
        try:
            arguments = msgspec.json.decode(self.function.arguments or "{}")
        except (msgspec.DecodeError, RecursionError):
            raise invalid("The arguments of a tool call must be JSON.", "messages") from None
        return {"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}}


class Message(StrictStruct):
    """One message of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None

    def __post_init__(self) -> None:
        if self.content is None and not self.tool_calls:
            raise ValueError("a message needs `content`")

    def for_template(self) -> dict[str, Any]:
        """Return the message as chat templates expect it."""
        turn: dict[str, Any] = {"role": self.role, "content": self.text()}
        if self.role == "developer":
            turn["role"] = "system"
        if self.name:
            turn["name"] = self.name
        if self.tool_calls:
            turn["tool_calls"] = [call.for_template() for call in self.tool_calls]
        if self.tool_call_id:
            turn["tool_call_id"] = self.tool_call_id
        return turn

    def text(self) -> str:
        """Return the message's content as one text."""
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content)
        return self.content or ""


class Function(StrictStruct, omit_defaults=True):
    """The definition of a function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(StrictStruct):
    """An entry of `tools`, or a `tool_choice` that names one."""

    type: Literal["function"]
    function: Function


class JsonSchema(StrictStruct):
    """The `json_schema` of a `response_format`."""

    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] = {}
    strict: bool | None = None


class ResponseFormat(StrictStruct):
    """The format that the reply must have."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(StrictStruct):
    """The options of a streamed reply."""

    include_usage: bool | None = None


class PublicPrefix(StrictStruct):
    """The part of a chat that other partitions may share: its tools, and the start of its first message."""

    salt: Annotated[str, Meta(min_length=1, max_length=1024)]
    characters: Annotated[int, Meta(ge=0)]  # of the first message's text


class GenerationRequest(StrictStruct, kw_only=True):
    """The parameters that chat completions and legacy completions share."""

    model: str
    max_tokens: Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=16)] = []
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


class ChatRequest(GenerationRequest, kw_only=True):
    """The body of `/v1/chat/completions`."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: AlternativeCount | None = None
    tools: Annotated[list[Tool], Meta(max_length=512)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    cache_public: PublicPrefix | None = None


class CompletionRequest(GenerationRequest, kw_only=True):
    """The body of `/v1/completions`."""

    prompt: str | list[int | str | list[int]]
    logprobs: AlternativeCount | None = None


class TokenizeRequest(StrictStruct):
    """The body of `/tokenize`."""

    model: str | None = None
    prompt: str | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    tools: list[Tool] = []
    add_generation_prompt: bool = True
    add_special_tokens: bool | None = None
    cache_owner: Label = ""


class _Owned(Struct):
    cache_owner: Label | None = None


Body = TypeVar("Body", bound=StrictStruct)


def owner_of(data: bytes) -> str:
    """Return a body's `cache_owner`, without building any other value. A malformed body has none."""
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=_Owned).cache_owner or ""
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return ""


def validate(body: dict[str, Any], schema: type[Body]) -> Body:
    """Convert a JSON body to its schema, or raise a 400. Null stands for the default, as in OpenAI's API."""
    fields = {key: value for key, value in body.items() if not _is_neutral(key, value)}
    if isinstance(fields.get("messages"), list):
        fields["messages"] = [_without_empty_fields(message) for message in fields["messages"]]
    try:
        return msgspec.convert(fields, schema, str_keys=True)
    except msgspec.ValidationError as error:
        detail = str(error)[:300].replace("`$.", "`")
        detail = detail.replace("Object contains unknown field", "This server does not support the parameter")
        raise invalid(f"{detail}.", _blamed_parameter(detail)) from None


def _is_neutral(key: str, value: object) -> bool:
    return value is None or value in _NEUTRAL_VALUES.get(key, ())


def _without_empty_fields(message: object) -> object:
    """Drop a message's empty fields, since clients send an earlier reply back just as it came."""
    if not isinstance(message, dict):
        return message
    return {key: value for key, value in message.items() if value not in (None, [])}


def _blamed_parameter(detail: str) -> str | None:
    """Return the top-level parameter that one of msgspec's messages names, if it names one."""
    for pattern in (r"at `(\w+)", r"(?:parameter|field) `(\w+)"):
        if match := re.search(pattern, detail):
            return match[1]
    return None
