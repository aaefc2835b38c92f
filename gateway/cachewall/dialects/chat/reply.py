"""Rebuilding a chat reply: whole, streamed, or assembled from a stream."""

from collections.abc import Hashable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from cachewall.dialects.chat.structs import ChunkChoice, Delta, Message, WholeChoice
from cachewall.dialects.choices.reply import ChoicesBuilder, join_logprobs, last_finish_reason
from cachewall.dialects.choices.structs import Choice, SparseStruct, UpstreamReply
from cachewall.dialects.json_values import Json
from cachewall_wire.long_job import checkpoint

_TOP_LEVEL_TEXTS = ("content", "refusal", "reasoning", "reasoning_content")
_LABEL_KEYS = ("role", "type", "id", "format")  # strings that a stream may repeat, and that are not joined
_AUDIO_LIFETIME_S = 3600

# The scanner's channel for one text: the choice's index, and then the section, position and name of its `_TextField`.
_Channel = tuple[int, str, int, str]


class _TextField(NamedTuple):
    """Where one generated text stands in a message or a delta."""

    section: str  # the delta's field that it is inside, such as `tool_calls`; empty at the top level
    position: int  # its index in that section, if the section is a list
    struct: SparseStruct
    name: str  # of the field in `struct`

    @property
    def may_be_signed(self) -> bool:
        """Whether a signature may cover the text, so that it must not change."""
        return self.section == "reasoning_details"


class ChatBuilder(ChoicesBuilder):
    """Rebuilds a chat completion, whose text may be content, reasoning, a refusal, a transcript or a tool's input."""

    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    whole_decoder = msgspec.json.Decoder(UpstreamReply[WholeChoice])
    chunk_decoder = msgspec.json.Decoder(UpstreamReply[ChunkChoice])

    def _scan_whole(self, choice: WholeChoice) -> None:
        self._watch_logprobs(choice)
        if _has_structured_fields(choice.message):
            self._scan_structured_fields(choice.message)
        for field in _text_fields(choice.message):
            text = getattr(field.struct, field.name)
            self._count_output(text)
            setattr(field.struct, field.name, self.scanner.whole(text, signed=field.may_be_signed))

    def _scan_chunk(self, choice: ChunkChoice) -> list[Hashable] | None:
        if choice.delta is None:
            choice.delta = Delta()
        delta = choice.delta
        self._watch_logprobs(choice)

        content = delta.content
        if content and delta == Delta(role=delta.role, content=content):  # A short cut for nearly all chunks.
            channel = (choice.index, "", 0, "content")
            self._count_output(content)
            delta.content = self.scanner.feed(channel, content)
            return [channel]

        if not self.has_first_token and (delta.reasoning or delta.reasoning_content or delta.reasoning_details):
            self.began_with_reasoning = True
        has_structured_fields = _has_structured_fields(delta)
        if has_structured_fields:
            self._scan_structured_fields(delta)
        channels: list[Hashable] = []
        for field in _text_fields(delta):
            channel = (choice.index, field.section, field.position, field.name)
            text = getattr(field.struct, field.name)
            self._count_output(text)
            setattr(field.struct, field.name, self.scanner.feed(channel, text, signed=field.may_be_signed))
            channels.append(channel)
        if channels or has_structured_fields or choice.logprobs:
            return channels
        return None

    def _may_precede_prefill(self, choice: ChunkChoice) -> bool:
        return bool(choice.delta and choice.delta.role)

    def _watch_logprobs(self, choice: WholeChoice | ChunkChoice) -> None:
        """Look for a canary in the log probabilities, whose tokens spell the reply out again as text and as bytes."""
        if not choice.logprobs:
            return
        entries = chain(choice.logprobs.content or (), choice.logprobs.refusal or ())
        tokens = []
        ascii_codes = bytearray()
        for entry in entries:
            checkpoint()
            tokens.append(entry.token)
            ascii_codes.extend(code for code in entry.bytes or () if 0 <= code < 128)
        self.scanner.watch((choice.index, "tokens"), "".join(tokens))
        self.scanner.watch((choice.index, "bytes"), ascii_codes.decode())

    def _scan_structured_fields(self, delta: Delta) -> None:
        """Handle what does not come in pieces: the names of tools, and the id and expiry of audio."""
        self.has_first_token = True
        tool_calls = [tool_call.function or tool_call.custom for tool_call in delta.tool_calls or ()]
        for call in (delta.function_call, *tool_calls):
            if call and call.name:
                call.name = self.scanner.whole(call.name)
        if delta.audio and delta.audio.id:
            delta.audio.id = self.context.visitor().stored_id(delta.audio.id)
        if delta.audio and delta.audio.expires_at:  # The upstream's own would show when it finished.
            delta.audio.expires_at = self.context.created + _AUDIO_LIFETIME_S

    def _chunk_with_text(self, channel: _Channel, text: str) -> Choice:
        index, section, position, name = channel
        delta: Json
        if not section:
            delta = {name: text}
        elif section == "tool_calls":
            call_type = "function" if name == "arguments" else "custom"
            delta = {section: [{"index": position, call_type: {name: text}}]}
        elif section == "reasoning_details":
            delta = {section: [{"index": position, "type": f"reasoning.{name}", name: text}]}
        else:
            delta = {section: {name: text}}
        return ChunkChoice(index=index, delta=msgspec.convert(delta, Delta))

    def _join_chunks(self, chunks: list[ChunkChoice]) -> Choice:
        deltas = [msgspec.to_builtins(chunk.delta) for chunk in chunks]
        message = msgspec.convert(_accumulate(deltas), Message)
        for tool_call in message.tool_calls or ():
            tool_call.index = None  # Only a stream has it.
        if not message.content and (message.tool_calls or message.function_call or message.refusal):
            message.content = None
        return WholeChoice(
            index=chunks[0].index,
            finish_reason=last_finish_reason(chunks),
            message=message,
            logprobs=join_logprobs([chunk.logprobs for chunk in chunks]),
        )


def _has_structured_fields(delta: Delta) -> bool:
    """Return whether a delta holds anything but its role and its top-level texts."""
    return bool(
        delta.tool_calls
        or delta.function_call
        or delta.audio
        or delta.annotations
        or delta.reasoning_details
        or delta.extra_content
    )


def _text_fields(delta: Delta) -> Iterator[_TextField]:
    """Yield each generated text that is not empty."""
    for name in _TOP_LEVEL_TEXTS:
        if getattr(delta, name):
            yield _TextField("", 0, delta, name)
    for call in delta.tool_calls or ():
        if call.function and call.function.arguments:
            yield _TextField("tool_calls", call.index or 0, call.function, "arguments")
        if call.custom and call.custom.input:
            yield _TextField("tool_calls", call.index or 0, call.custom, "input")
    if delta.function_call and delta.function_call.arguments:
        yield _TextField("function_call", 0, delta.function_call, "arguments")
    if delta.audio and delta.audio.transcript:
        yield _TextField("audio", 0, delta.audio, "transcript")
    for detail in delta.reasoning_details or ():
        for name in ("text", "summary"):
            if getattr(detail, name):
                yield _TextField("reasoning_details", detail.index or 0, detail, name)


def _accumulate(pieces: list[Any], key: str = "") -> Any:
    """Merge the values that a stream's deltas gave for `key`, as OpenAI's SDK does.

    Text is joined, objects and lists are merged, and of anything else the first value that is not empty stands.
    """
    first = pieces[0]
    if isinstance(first, dict):
        return _accumulate_objects(pieces)
    if isinstance(first, list):
        return _accumulate_lists(pieces, key)
    if isinstance(first, str) and key not in _LABEL_KEYS:
        return "".join(pieces)
    return next(filter(None, pieces), first)


def _accumulate_objects(objects: list[Json]) -> Json:
    pieces_by_key: dict[str, list[Any]] = {}
    for piece in objects:
        checkpoint()
        for key, value in piece.items():
            pieces_by_key.setdefault(key, []).append(value)
    return {key: _accumulate(pieces, key) for key, pieces in pieces_by_key.items()}


def _accumulate_lists(lists: list[list[Json]], key: str) -> list[Json]:
    """Merge the entries that have the same `index`. An entry without one stands alone."""
    pieces_by_entry: dict[Hashable, list[Json]] = {}
    for position, entry in enumerate(chain.from_iterable(lists)):
        identity: Hashable
        if "index" not in entry:
            identity = position
        elif key == "reasoning_details":  # Details of different types may share an index.
            identity = (entry["index"], entry.get("type"))
        else:
            identity = (entry["index"],)
        pieces_by_entry.setdefault(identity, []).append(entry)
    return [_accumulate_objects(pieces) for pieces in pieces_by_entry.values()]
