"""The structs that a chat reply's choices are decoded into. They declare only the safe fields."""

from typing import Any

from cachewall.dialects.choices.structs import Choice, Logprobs, SparseStruct, TokenLogprob, written_if_null

TOP_LEVEL_TEXTS = ("content", "refusal", "reasoning", "reasoning_content", "reasoning_text")


class _FunctionCall(SparseStruct):
    name: str | None = None
    arguments: str | dict[str, Any] | list[Any] | None = None


class _CustomCall(SparseStruct):
    name: str | None = None
    input: str | None = None


class _ToolCall(SparseStruct):
    index: int | None = None
    id: str | None = None
    type: str | None = None
    function: _FunctionCall | None = None
    custom: _CustomCall | None = None
    extra_content: Any = None
    provider_specific_fields: Any = None


class _Audio(SparseStruct):
    id: str | None = None
    data: str | None = None
    transcript: str | None = None
    format: str | None = None
    expires_at: int | None = None


class Delta(SparseStruct):
    """What one chunk adds to a message. `parts.py` declares what is inside the fields of type `Any`."""

    role: str | None = None
    content: str | list[Any] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_text: str | None = None
    reasoning_opaque: str | None = None
    reasoning_details: Any = None
    thinking_blocks: Any = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _FunctionCall | None = None
    executed_tools: Any = None
    annotations: Any = None
    images: Any = None
    audio: _Audio | None = None
    extra_content: Any = None
    provider_specific_fields: Any = None


def only_arguments(delta: Delta) -> tuple[int | None, _FunctionCall] | None:
    """Return the index and the function of a delta's one tool call, if that has no id or name and is all there is."""
    if not delta.tool_calls or len(delta.tool_calls) > 1:
        return None
    index, function = delta.tool_calls[0].index, delta.tool_calls[0].function
    if function is None or function.name or delta != Delta(tool_calls=[_ToolCall(index=index, function=function)]):
        return None
    return index, function


class Message(Delta):
    """A whole message. It always has a role and a `content`, and never an empty list of tool calls."""

    content: str | list[Any] | None = written_if_null()

    def __post_init__(self) -> None:
        if not self.role:
            self.role = "assistant"
        if not self.tool_calls:
            self.tool_calls = None


class _Logprobs(Logprobs):
    content: list[TokenLogprob] | None = written_if_null()
    refusal: list[TokenLogprob] | None = written_if_null()


class WholeChoice(Choice, kw_only=True):
    """One choice of a reply that is not streamed."""

    message: Message
    logprobs: _Logprobs | None = written_if_null()


class ChunkChoice(Choice, kw_only=True):
    """One choice of a chunk."""

    delta: Delta | None = None
    logprobs: _Logprobs | None = written_if_null()
