"""The schemas of the request bodies. A field that is not declared here is refused, never ignored."""

import codecs
import re
from typing import Annotated, Any, Literal, TypeVar, cast

import msgspec
from msgspec import Meta, Struct

from cachewall_backend.api.messages import Message
from cachewall_backend.api.refused_fields import REASONS, is_neutral
from cachewall_backend.api.tools import CUSTOM_ARGUMENT
from cachewall_wire.errors import invalid

MAX_CHOICES = 128

Penalty = Annotated[float, Meta(ge=-2, le=2)]
AlternativeCount = Annotated[int, Meta(ge=0, le=20)]
Positive = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Effort = Annotated[str, Meta(max_length=64)] | float | bool
Label = Annotated[str, Meta(max_length=1024)]
StopString = Annotated[str, Meta(min_length=1, max_length=256)]
ChoiceCount = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]
Schema = dict[str, Any] | str  # or its JSON
Texts = Annotated[list[str], Meta(min_length=1)]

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
    defer_loading: bool | None = None  # There is no search for tools, so the model is shown them all.


class InputGrammar(StrictStruct):
    """The grammar of a custom tool's input."""

    syntax: Literal["regex", "lark"]
    definition: str


class InputFormat(StrictStruct):
    """The format of a custom tool's input."""

    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None


class CustomTool(StrictStruct):
    """The definition of a tool that takes free text."""

    name: str
    description: str | None = None
    format: InputFormat | None = None

    def as_function(self) -> Function:
        """Return a function whose one argument is that text, since templates know no other kind of tool.

        The text is written as a JSON string. A pattern can bind that, but a Lark grammar can only be described.
        """
        text = {"type": "string"}
        strict = None
        grammar = self.format.grammar if self.format else None
        if grammar is not None and grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
            strict = True
        elif grammar is not None:
            text["description"] = f"It must follow this Lark grammar:\n{grammar.definition}"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_ARGUMENT: text},
            "required": [CUSTOM_ARGUMENT],
            "additionalProperties": False,
        }
        return Function(name=self.name, description=self.description, parameters=parameters, strict=strict)


class Tool(StrictStruct):
    """An entry of `tools`."""

    type: str
    function: Function | None = None
    custom: CustomTool | None = None
    defer_loading: bool | None = None

    def __post_init__(self) -> None:
        if self.type not in ("function", "custom"):
            raise ValueError(f"This server has no tools of its own, such as `{self.type[:40]}`")
        if getattr(self, self.type) is None:
            raise ValueError(f"it needs `{self.type}`")

    def as_function(self) -> Function:
        """Return the function that the model is shown for it."""
        if self.type == "custom":
            return cast(CustomTool, self.custom).as_function()
        return msgspec.structs.replace(cast(Function, self.function), defer_loading=None)


class AllowedTools(StrictStruct):
    """Those of the tools that a reply may call."""

    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolChoice(StrictStruct):
    """A `tool_choice` that names one tool, or several."""

    type: Literal["function", "custom", "allowed_tools"]
    function: Function | None = None
    custom: CustomTool | None = None
    allowed_tools: AllowedTools | None = None

    def __post_init__(self) -> None:
        if getattr(self, self.type) is None:
            raise ValueError(f"it needs `{self.type}`")


class Reasoning(StrictStruct):
    """OpenRouter's settings for reasoning."""

    effort: Effort | None = None
    enabled: bool | None = None
    exclude: bool | None = None  # The reply leaves the reasoning out.
    max_tokens: int | None = None
    summary: str | None = None  # These three choose among kinds of reasoning, and there is only one here.
    context: str | None = None
    mode: str | None = None


class StructuredOutputs(StrictStruct):
    """vLLM's ways to give the reply a form."""

    json: Schema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Texts | None = None
    grammar: str | None = None


class GuidedForms(StrictStruct, kw_only=True):
    """vLLM's older ways to give the reply a form, which NVIDIA's servers take in `nvext`."""

    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    guided_grammar: str | None = None


class JsonSchema(StrictStruct):
    """The `json_schema` of a `response_format`."""

    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] = {}
    strict: bool | None = None


class ResponseFormat(StrictStruct):
    """The format that the reply must have."""

    type: Literal["text", "json_object", "json_schema", "regex", "grammar"]
    json_schema: JsonSchema | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp and others have it
    pattern: str | None = None
    grammar: str | None = None


class StreamOptions(StrictStruct):
    """The options of a streamed reply."""

    include_usage: bool | None = None


class PublicPrefix(StrictStruct):
    """The part of a chat that other partitions may share: its tools, and the start of its first message."""

    salt: Annotated[str, Meta(min_length=1, max_length=1024)]
    characters: Annotated[int, Meta(ge=0)]  # of the first message's text


class GenerationRequest(GuidedForms, kw_only=True):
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
    stop_regex: StopString | Annotated[list[StopString], Meta(max_length=16)] = []
    allowed_token_ids: Annotated[list[int], Meta(min_length=1)] | None = None
    bad_words: StopString | Annotated[list[StopString], Meta(max_length=1024)] = []
    n: ChoiceCount = 1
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
    nvext: GuidedForms | None = None
    json_schema: Schema | None = None  # These four are llama.cpp's and SGLang's.
    regex: str | None = None
    grammar: str | None = None
    ebnf: str | None = None
    guided_decoding_backend: Label | None = None  # A form means the same, whichever library is named.
    cache_salt: Label | None = None
    cache_owner: Label = ""
    user: str | None = None  # a label for the caller's own use; it partitions nothing


class ChatRequest(GenerationRequest, kw_only=True):
    """The body of `/v1/chat/completions`."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Positive | None = None
    logprobs: bool | AlternativeCount = False
    top_logprobs: AlternativeCount | None = None
    tools: Annotated[list[Tool], Meta(max_length=512)] = []
    tool_choice: Literal["none", "auto", "required", "any"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: Annotated[list[Function], Meta(max_length=512)] = []  # the older form of `tools`
    function_call: Literal["none", "auto"] | Function | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    reasoning: Reasoning | None = None
    thinking_token_budget: int | None = None
    cache_public: PublicPrefix | None = None

    def __post_init__(self) -> None:
        self.tools = _either(self.tools, self.functions)
        if self.functions:
            self.parallel_tool_calls = False
        if isinstance(self.function_call, Function):
            self.tool_choice = ToolChoice(type="function", function=self.function_call)
        elif self.function_call is not None:
            self.tool_choice = self.function_call


class CompletionRequest(GenerationRequest, kw_only=True):
    """The body of `/v1/completions`."""

    prompt: str | list[int | str | list[int]]
    suffix: str = ""
    echo: bool = False
    best_of: ChoiceCount | None = None
    logprobs: AlternativeCount | None = None

    @property
    def candidates(self) -> int:
        """How many choices are generated for each prompt. The reply has `n` of them."""
        return self.best_of or self.n


class TokenizeRequest(StrictStruct):
    """The body of `/tokenize`."""

    model: str | None = None
    prompt: str | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    tools: list[Tool] = []
    functions: list[Function] = []
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    reasoning: Reasoning | None = None
    add_generation_prompt: bool = True
    add_special_tokens: bool | None = None
    cache_owner: Label = ""

    def __post_init__(self) -> None:
        self.tools = _either(self.tools, self.functions)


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
    fields = {key: value for key, value in body.items() if not is_neutral(key, value)}
    for name in fields:
        if name in REASONS and name not in schema.__struct_fields__:
            raise invalid(f"This server does not support `{name}`: {REASONS[name]}.", name)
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


def as_list(texts: str | list[str]) -> list[str]:
    """Return the value of a parameter that takes one text or several."""
    return [texts] if isinstance(texts, str) else texts


def _either(tools: list[Tool], functions: list[Function]) -> list[Tool]:
    """Return a request's tools, which it may have given in their older form."""
    if tools and functions:
        raise ValueError("Give either `tools` or the field `functions`")
    return tools or [Tool(type="function", function=function) for function in functions]


def _blamed_parameter(detail: str) -> str | None:
    """Return the top-level parameter that one of msgspec's messages names, if it names one."""
    for pattern in (r"at `(\w+)", r"(?:parameter|field) `(\w+)"):
        if match := re.search(pattern, detail):
            return match[1]
    return None
