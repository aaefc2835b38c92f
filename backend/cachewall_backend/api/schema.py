"""The schemas of the request bodies. A field that is not declared here is refused, never ignored."""

import codecs
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from cachewall_backend.api.messages import Message
from cachewall_wire.errors import invalid

MAX_CHOICES = 128

Penalty = Annotated[float, Meta(ge=-2, le=2)]
AlternativeCount = Annotated[int, Meta(ge=0, le=20)]
Positive = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Effort = Annotated[str, Meta(max_length=64)] | float | bool
Label = Annotated[str, Meta(max_length=1024)]
StopString = Annotated[str, Meta(min_length=1, max_length=256)]

# Parameters that are not implemented, with the values at which they ask for nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "functions": ([],),
    "echo": (False,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tools": ([],),
}

# What the server itself gives a chat template.
_RESERVED_VARIABLES = re.compile(
    r"messages|tools|add_generation_prompt|chat_template|self|raise_exception|strftime_now|(bos|eos|pad|unk)_token"
)


class StrictStruct(Struct, forbid_unknown_fields=True, kw_only=True):
    """A struct that refuses unknown fields."""


class Function(StrictStruct, omit_defaults=True):
    """The definition of a function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(StrictStruct):
    """An entry of `tools`."""

    type: Literal["function"]
    function: Function


class AllowedTools(StrictStruct):
    """Those of the tools that a reply may call."""

    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolChoice(StrictStruct):
    """A `tool_choice` that names one tool, or several."""

    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    def __post_init__(self) -> None:
        if getattr(self, self.type) is None:
            raise ValueError(f"it needs `{self.type}`")


class Reasoning(StrictStruct):
    """OpenRouter's settings for reasoning."""

    effort: Effort | None = None
    enabled: bool | None = None
    exclude: bool | None = None  # The reply leaves the reasoning out.
    max_tokens: int | None = None  # a hint, for the templates that take one
    summary: str | None = None  # These three choose among kinds of reasoning, and there is only one here.
    context: str | None = None
    mode: str | None = None


class StructuredOutputs(StrictStruct):
    """vLLM's ways to give the reply a form."""

    json: dict[str, Any] | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None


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
    schema: dict[str, Any] | None = None  # where llama.cpp and others have it


class StreamOptions(StrictStruct):
    """The options of a streamed reply."""

    include_usage: bool | None = None


class PublicPrefix(StrictStruct):
    """The part of a chat that other partitions may share: its tools, and the start of its first message."""

    salt: Annotated[str, Meta(min_length=1, max_length=1024)]
    characters: Annotated[int, Meta(ge=0)]  # of the first message's text


class GenerationRequest(StrictStruct, kw_only=True):
    """The parameters that chat completions and legacy completions share. A sampling setting of None is the model's."""

    model: str
    max_tokens: Positive | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Share | None = None
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=16)] = []
    stop_token_ids: list[int] = []
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)] = {}
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Meta(min_length=1)] | None = None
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
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: Annotated[list[Function], Meta(max_length=512)] = []  # the older form of `tools`
    function_call: Literal["none", "auto"] | Function | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    reasoning: Reasoning | None = None
    cache_public: PublicPrefix | None = None

    def __post_init__(self) -> None:
        if self.functions and self.tools:
            raise ValueError("Give either `tools` or the field `functions`")
        if self.functions:
            self.tools = [Tool(type="function", function=function) for function in self.functions]
            self.parallel_tool_calls = False
        if isinstance(self.function_call, Function):
            self.tool_choice = ToolChoice(type="function", function=self.function_call)
        elif self.function_call is not None:
            self.tool_choice = self.function_call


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
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    reasoning: Reasoning | None = None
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
    try:
        return msgspec.convert(fields, schema, str_keys=True)
    except RecursionError:
        raise invalid("The request is nested too deeply.") from None
    except msgspec.ValidationError as error:
        detail = str(error)[:300].replace("`$.", "`")
        detail = detail.replace("Object contains unknown field", "This server does not support the parameter")
        raise invalid(f"{detail}.", _blamed_parameter(detail)) from None


def template_variables(body: ChatRequest | TokenizeRequest) -> dict[str, object]:
    """Return what a request tells the chat template beside its messages and tools, or raise a 400."""
    for name in body.chat_template_kwargs:
        if _RESERVED_VARIABLES.fullmatch(name):
            raise invalid(f"`chat_template_kwargs` may not set `{name}`.", "chat_template_kwargs")
    variables: dict[str, object] = {}
    reasoning = body.reasoning or Reasoning()
    effort = reasoning.effort if body.reasoning_effort is None else body.reasoning_effort
    if effort is not None:
        variables["reasoning_effort"] = effort
        variables["enable_thinking"] = effort not in ("none", 0)
    if reasoning.max_tokens is not None:
        variables["thinking_budget"] = reasoning.max_tokens
    if reasoning.enabled is not None:
        variables["enable_thinking"] = reasoning.enabled
    return variables | body.chat_template_kwargs


def _is_neutral(key: str, value: object) -> bool:
    return value is None or value in _NEUTRAL_VALUES.get(key, ())


def _blamed_parameter(detail: str) -> str | None:
    """Return the top-level parameter that one of msgspec's messages names, if it names one."""
    for pattern in (r"at `(\w+)", r"(?:parameter|field) `(\w+)"):
        if match := re.search(pattern, detail):
            return match[1]
    return None
