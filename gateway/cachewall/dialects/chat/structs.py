"""The structs that a chat reply's choices are decoded into. They declare only the safe fields."""

import msgspec

from cachewall.dialects.choices.structs import Choice, Index, SparseStruct


class _FunctionCall(SparseStruct):
    name: str | None = None
    arguments: str | None = None


class _CustomCall(SparseStruct):
    name: str | None = None
    input: str | None = None


class _GoogleExtra(SparseStruct):
    thought_signature: str | None = None


class _ExtraContent(SparseStruct):
    google: _GoogleExtra | None = None


class _ToolCall(SparseStruct):
    index: Index | None = None
    id: str | None = None
    type: str | None = None
    function: _FunctionCall | None = None
    custom: _CustomCall | None = None
    extra_content: _ExtraContent | None = None


class _Citation(SparseStruct):
    start_index: int | None = None
    end_index: int | None = None
    title: str | None = None
    url: str | None = None


class _Annotation(SparseStruct):
    type: str
    url_citation: _Citation | None = None


class _Audio(SparseStruct):
    id: str | None = None
    data: str | None = None
    transcript: str | None = None
    expires_at: int | None = None


class _ReasoningDetail(SparseStruct):
    """One piece of reasoning as OpenRouter gives it, which may be signed."""

    type: str | None = None
    id: str | None = None
    format: str | None = None
    index: Index | None = None
    text: str | None = None
    summary: str | None = None
    data: str | None = None
    signature: str | None = None


class Delta(SparseStruct):
    """What one chunk adds to a message."""

    role: str | None = None
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[_ReasoningDetail] | None = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _FunctionCall | None = None
    annotations: list[_Annotation] | None = None
    audio: _Audio | None = None
    extra_content: _ExtraContent | None = None


class Message(Delta):
    """A whole message. It always has a role and a `content`, and never an empty list of tool calls."""

    content: str | None = msgspec.field(default_factory=lambda: None)  # a factory, so that null is written

    def __post_init__(self) -> None:
        if not self.role:
            self.role = "assistant"
        if not self.tool_calls:
            self.tool_calls = None


class _TopLogprob(msgspec.Struct, gc=False):
    token: str
    logprob: float | None = None
    bytes: tuple[int, ...] | None = None  # The collector does not track a tuple of numbers.


class _TokenLogprob(_TopLogprob):
    top_logprobs: list[_TopLogprob] | None = []


class _Logprobs(msgspec.Struct, gc=False):
    content: list[_TokenLogprob] | None = None
    refusal: list[_TokenLogprob] | None = None


class WholeChoice(Choice, kw_only=True):
    """One choice of a reply that is not streamed."""

    message: Message
    logprobs: _Logprobs | None = None


class ChunkChoice(Choice, kw_only=True):
    """One choice of a chunk."""

    delta: Delta | None = None
    logprobs: _Logprobs | None = None
