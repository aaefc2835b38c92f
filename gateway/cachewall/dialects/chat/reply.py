"""Rebuilding a chat reply: whole, streamed, or assembled from a stream."""

from collections.abc import Hashable, Iterator
from typing import Any

import msgspec

from cachewall.dialects.choices import Choice, ChoicesBuilder, Index, Part, WireReply, join_lists, last

_TEXTS = ("content", "refusal", "reasoning", "reasoning_content")


class _Function(Part):
    name: str | None = None
    arguments: str | None = None


class _Custom(Part):
    name: str | None = None
    input: str | None = None


class _Signature(Part):
    thought_signature: str | None = None


class _Extra(Part):
    google: _Signature | None = None


class _ToolCall(Part):
    index: Index | None = None
    id: str | None = None
    type: str | None = None
    function: _Function | None = None
    custom: _Custom | None = None
    extra_content: _Extra | None = None


class _Citation(Part):
    start_index: int | None = None
    end_index: int | None = None
    title: str | None = None
    url: str | None = None


class _Annotation(Part):
    type: str
    url_citation: _Citation | None = None


class _Audio(Part):
    id: str | None = None
    data: str | None = None
    transcript: str | None = None
    expires_at: int | None = None


class _Reasoning(Part):
    """OpenRouter's, which may be signed."""

    type: str | None = None
    id: str | None = None
    format: str | None = None
    index: Index | None = None
    text: str | None = None
    summary: str | None = None
    data: str | None = None
    signature: str | None = None


class _Delta(Part):
    role: str | None = None
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[_Reasoning] | None = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _Function | None = None
    annotations: list[_Annotation] | None = None
    audio: _Audio | None = None
    extra_content: _Extra | None = None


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


class ChatBuilder(ChoicesBuilder):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    whole_decoder = msgspec.json.Decoder(WireReply[_WholeChoice])
    chunk_decoder = msgspec.json.Decoder(WireReply[_ChunkChoice])

    def _screen_whole(self, choice: _WholeChoice) -> None:
        self._watch_logprobs(choice)
        self._screen_fixed(choice.message)
        for place, holder, name in _texts(choice.message):
            self._count(text := getattr(holder, name))
            setattr(holder, name, self.screen.whole(text, signed=place[0] == "reasoning_details"))

    def _screen_chunk(self, choice: _ChunkChoice) -> list[Hashable] | None:
        delta = choice.delta = choice.delta or _Delta()
        self._watch_logprobs(choice)
        if (text := delta.content) and delta == _Delta(role=delta.role, content=text):  # as nearly all chunks are
            self._count(text)
            delta.content = self.screen.feed(channel := (choice.index, "", 0, "content"), text)
            return [channel]
        if not self.generated and (delta.reasoning or delta.reasoning_content or delta.reasoning_details):
            self.reasoned = True
        more = self._screen_fixed(delta)
        channels: list[Hashable] = []
        for place, holder, name in _texts(delta):
            self._count(text := getattr(holder, name))
            channels.append((choice.index, *place, name))
            setattr(holder, name, self.screen.feed(channels[-1], text, signed=place[0] == "reasoning_details"))
        return channels if channels or more or choice.logprobs else None

    def _is_opening(self, choice: _ChunkChoice) -> bool:
        return bool(choice.delta and choice.delta.role)

    def _watch_logprobs(self, choice: _WholeChoice | _ChunkChoice) -> None:
        """Their tokens spell the reply out once more, as text and as bytes."""
        if choice.logprobs:
            entries = [*(choice.logprobs.content or ()), *(choice.logprobs.refusal or ())]
            codes = [code for entry in entries for code in entry.bytes or () if 0 <= code < 128]
            self.screen.watch((choice.index, "tokens"), "".join(entry.token for entry in entries))
            self.screen.watch((choice.index, "bytes"), bytes(codes).decode())

    def _screen_fixed(self, delta: _Delta) -> bool:
        """What does not come in pieces. Returns whether there is any."""
        if not (
            delta.tool_calls
            or delta.function_call
            or delta.audio
            or delta.annotations
            or delta.reasoning_details
            or delta.extra_content
        ):
            return False
        self.generated = True
        for call in (delta.function_call, *(call.function or call.custom for call in delta.tool_calls or ())):
            if call and call.name:
                call.name = self.screen.whole(call.name)
        if delta.audio and delta.audio.id:
            delta.audio.id = self._walk().stored(delta.audio.id)
        if delta.audio and delta.audio.expires_at:  # an hour after the upstream finished
            delta.audio.expires_at = self.envelope.created + 3600
        return True

    def _chunk_of(self, channel: tuple[int, str, int, str], text: str) -> Choice:
        index, part, number, name = channel
        piece = {name: text}
        delta = {
            "": piece,
            "tool_calls": {part: [{"index": number, "function" if name == "arguments" else "custom": piece}]},
            "reasoning_details": {part: [{"index": number, "type": f"reasoning.{name}", **piece}]},
        }.get(part, {part: piece})
        return _ChunkChoice(index=index, delta=msgspec.convert(delta, _Delta))

    def _join(self, chunks: list[_ChunkChoice]) -> Choice:
        message = msgspec.convert(_joined([msgspec.to_builtins(chunk.delta) for chunk in chunks]), _Message)
        for call in message.tool_calls or ():
            call.index = None
        if not message.content and (message.tool_calls or message.function_call or message.refusal):
            message.content = None
        logprobs = join_lists([chunk.logprobs for chunk in chunks])
        return _WholeChoice(
            index=chunks[0].index, finish_reason=last(chunks, "finish_reason"), message=message, logprobs=logprobs
        )


def _texts(delta: _Delta) -> Iterator[tuple[tuple[str, int], Part, str]]:
    """Each generated text that is not empty: where it stands, the struct that holds it, and its field."""
    for name in _TEXTS:
        if getattr(delta, name):
            yield ("", 0), delta, name
    for call in delta.tool_calls or ():
        if call.function and call.function.arguments:
            yield ("tool_calls", call.index or 0), call.function, "arguments"
        if call.custom and call.custom.input:
            yield ("tool_calls", call.index or 0), call.custom, "input"
    if delta.function_call and delta.function_call.arguments:
        yield ("function_call", 0), delta.function_call, "arguments"
    if delta.audio and delta.audio.transcript:
        yield ("audio", 0), delta.audio, "transcript"
    for detail in delta.reasoning_details or ():
        for name in ("text", "summary"):
            if getattr(detail, name):
                yield ("reasoning_details", detail.index or 0), detail, name


def _joined(pieces: list[Any], key: str = "") -> Any:
    """As the SDK accumulates deltas: text is joined, entries of a list are matched by `index`, and labels stand."""
    if isinstance(pieces[0], dict):
        names = dict.fromkeys(name for piece in pieces for name in piece)
        return {name: _joined([piece[name] for piece in pieces if name in piece], name) for name in names}
    if isinstance(pieces[0], list):
        entries: dict[object, list[Any]] = {}
        for position, entry in enumerate(entry for piece in pieces for entry in piece):
            slot = (entry["index"], key == "reasoning_details" and entry.get("type")) if "index" in entry else position
            entries.setdefault(slot, []).append(entry)
        return [_joined(entry) for entry in entries.values()]
    if isinstance(pieces[0], str) and key not in ("role", "type", "id", "format"):
        return "".join(pieces)
    return next((piece for piece in pieces if piece), pieces[0])
