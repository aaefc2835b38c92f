"""What chat completions and legacy completions share: sampling fields, and replies made of choices.

A reply is decoded into structs that declare the safe fields, so whatever else it holds is never read.
"""

from abc import abstractmethod
from collections.abc import Collection, Hashable
from typing import Annotated, Any, ClassVar, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct

from cachewall.dialects.base import (
    Dialect,
    Envelope,
    Pacing,
    ReplyBuilder,
    Tokens,
    UpstreamSaidError,
    Usage,
    decode,
    longest_bytes,
    stopped_short,
)
from cachewall.dialects.shapes import (
    BOOLEAN,
    HINT,
    INTEGER,
    NUMBER,
    OPAQUE,
    STRING,
    Json,
    Shape,
    array,
    either,
    fields,
    forbidden,
    values,
)
from cachewall.dialects.sse import Event
from cachewall.dialects.walk import garbled
from cachewall_wire.reply import DONE, event

ENGINE_STATE: dict[str, Shape] = dict.fromkeys(["session_params", "cached_content", "cachedContent"], forbidden)

COMMON: dict[str, Shape] = {
    "model": OPAQUE,
    "stream": BOOLEAN,
    "stream_options": fields({"include_usage": BOOLEAN}),
    "max_tokens": INTEGER,
    "n": INTEGER,
    "temperature": NUMBER,
    "top_p": NUMBER,
    "seed": INTEGER,
    "stop": either({str: STRING, list: array(STRING)}),
    "presence_penalty": NUMBER,
    "frequency_penalty": NUMBER,
    "logit_bias": values(NUMBER),
    "user": HINT,
    **ENGINE_STATE,
    **dict.fromkeys(["previous_response_id", "conversation", "data_sources"], forbidden),
}

ENGINE_SAMPLING: dict[str, Shape] = {
    "top_k": INTEGER,
    "min_p": NUMBER,
    "repetition_penalty": NUMBER,
    "min_tokens": INTEGER,
    "ignore_eos": BOOLEAN,
    "stop_token_ids": array(INTEGER),
    "skip_special_tokens": BOOLEAN,
}

Index = Annotated[int, Meta(ge=0, lt=65536)]


class Part(Struct, omit_defaults=True, kw_only=True, gc=False):
    """A piece of a reply. A field that was null or absent is left out, so the two look the same."""


class Choice(Struct, kw_only=True, gc=False):
    index: Index = 0
    finish_reason: str | None = None


class _PromptDetails(Part):
    cached_tokens: Tokens | None = None
    cache_write_tokens: Tokens | None = None
    created_cache_tokens: Tokens | None = None


class _OutputDetails(Part):
    reasoning_tokens: Tokens | None = None
    audio_tokens: Tokens | None = None
    accepted_prediction_tokens: Tokens | None = None
    rejected_prediction_tokens: Tokens | None = None


class WireUsage(Part):
    prompt_tokens: Tokens = 0
    completion_tokens: Tokens | None = None
    total_tokens: Tokens | None = None
    prompt_tokens_details: _PromptDetails | None = None
    completion_tokens_details: _OutputDetails | None = None
    prompt_cache_hit_tokens: Tokens | None = None  # DeepSeek
    cached_tokens: Tokens | None = None  # Together

    def truth(self) -> Usage:
        details = self.prompt_tokens_details or _PromptDetails()
        read = details.cached_tokens or self.prompt_cache_hit_tokens or self.cached_tokens or 0
        written = details.cache_write_tokens or details.created_cache_tokens or 0
        return Usage.within(self.prompt_tokens, read, written, 0, self.completion_tokens or 0)

    def shown(self, envelope: Envelope) -> Json:
        prompt, output = envelope.shown_prompt(self.truth().prompt), self.completion_tokens or 0
        shown: Json = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        if envelope.show_cache:
            shown["prompt_tokens_details"] = {"cached_tokens": self.truth().cache_read}
        if self.completion_tokens_details:
            shown["completion_tokens_details"] = self.completion_tokens_details
        return shown


class _Groq(Part):
    usage: WireUsage | None = None


ChoiceType = TypeVar("ChoiceType", bound=Choice)


class WireReply(Struct, Generic[ChoiceType], gc=False):
    choices: list[ChoiceType] | None = None
    usage: WireUsage | None = None
    x_groq: _Groq | None = None
    error: Any = None
    object: Any = None


class ChoicesBuilder(ReplyBuilder):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_decoder: ClassVar[msgspec.json.Decoder[WireReply[Any]]]
    chunk_decoder: ClassVar[msgspec.json.Decoder[WireReply[Any]]]

    def __init__(self, request: Json, envelope: Envelope) -> None:
        super().__init__(request, envelope)
        self._wire_usage: WireUsage | None = None
        self._finished: dict[int, bool] = {}  # each choice that has begun
        self._chunks: dict[int, list[Any]] = {}  # by choice, for assembly
        self._chunk_start = b""  # of each event, up to its choices

    @abstractmethod
    def _screen_whole(self, choice: Any) -> None: ...

    @abstractmethod
    def _screen_chunk(self, choice: Any) -> list[Hashable] | None:
        """Screen a chunk's text in place. Returns the channels that it wrote to, or None if it says nothing."""

    @abstractmethod
    def _chunk_of(self, channel: Any, text: str) -> Choice:
        """A chunk that carries a channel's held-back text. A channel starts with its choice's index."""

    @abstractmethod
    def _join(self, chunks: list[Any]) -> Choice: ...

    def _is_opening(self, choice: Any) -> bool:
        """Whether an empty chunk is of the kind that an upstream may send before its prefill has ended."""
        return False

    @property
    def longest_choice_tokens(self) -> int:
        most_chunks = max(map(len, self._chunks.values()), default=0)
        tokens, usage = super().longest_choice_tokens, self._wire_usage
        if (
            usage and usage.total_tokens and self.envelope.prompt_tokens is None
        ):  # Only Gemini's total has its thinking.
            tokens = max(tokens, usage.total_tokens - usage.prompt_tokens)
        return max(most_chunks, tokens // max(1, len(self._finished)))

    @property
    def only_usage_left(self) -> bool:
        return bool(self._finished) and all(self._finished.values())

    def whole(self, body: bytes) -> object:
        choices = self._read(self.whole_decoder, body)
        if not choices:
            raise garbled()
        for choice in choices:
            self._screen_whole(choice)
        return self._wrap(self.whole_object, choices, self._wire_usage)

    def feed(self, upstream: Event) -> bytes:
        if (body := upstream.data.strip()) == b"[DONE]":
            self.done = True
            return b""
        if upstream.name not in (b"", b"message") or not body:
            if upstream.name == b"error":
                raise UpstreamSaidError(body)
            return b""
        before, kept, after = [], [], []
        for choice in self._read(self.chunk_decoder, body) or ():
            channels, index = self._screen_chunk(choice), choice.index
            if channels is None and not choice.finish_reason and index in self._finished:
                if not self.generated and not self._is_opening(choice):
                    self.generated_unseen = True
                continue  # How many empty chunks come may tell of a hit.
            self._finished[index] = bool(choice.finish_reason) or self._finished.get(index, False)
            kept.append(choice)
            if self.screen.holding:  # A client may take a text as whole once another begins, or the choice ends.
                before += self._tails(index, channels or ())
                if choice.finish_reason and (tails := self._tails(index, ())):
                    tails[-1].finish_reason, choice.finish_reason = choice.finish_reason, None
                    after += tails
        if before or after:
            return b"".join(self._emit([choice]) for choice in (*before, *kept, *after))
        return self._emit(kept) if kept else b""

    def finish(self) -> bytes:
        if not self._finished or not (self.done or all(self._finished.values())):
            raise stopped_short()
        tails = b"".join(self._emit([tail]) for index in self._finished for tail in self._tails(index, ()))
        return tails + self._stream_ending()

    def assembled(self) -> object:
        """For a stream, its events: one choice after another, since their interleaving shows when each began."""
        by_choice = [chunks for _, chunks in sorted(self._chunks.items())]
        if self.request.get("stream"):
            return b"".join(self._event([chunk]) for chunks in by_choice for chunk in chunks) + self._stream_ending()
        return self._wrap(self.whole_object, list(map(self._join, by_choice)), self._wire_usage)

    def _stream_ending(self) -> bytes:
        if self._wire_usage and (self.request.get("stream_options") or {}).get("include_usage"):
            return event(self._wrap(self.chunk_object, [], self._wire_usage)) + DONE
        return DONE

    def _tails(self, index: int, but: Collection[Hashable]) -> list[Choice]:
        tails = self.screen.flush(lambda channel: channel[0] == index and channel not in but)
        return [self._chunk_of(channel, text) for channel, text in tails]

    def _emit(self, choices: list[Any]) -> bytes:
        if self.envelope.assemble:
            for choice in choices:
                self._chunks.setdefault(choice.index, []).append(choice)
        return self._event(choices)

    def _event(self, choices: list[Any]) -> bytes:
        if not self._chunk_start:
            self._chunk_start = event(self._wrap(self.chunk_object, [], None)).removesuffix(b"[]}\n\n")
        return b"%b%b}\n\n" % (self._chunk_start, msgspec.json.encode(choices))

    def _read(self, decoder: msgspec.json.Decoder[WireReply[Any]], body: bytes) -> list[Any] | None:
        reply = decode(decoder, body)
        if reply.error or reply.object == "error":
            raise UpstreamSaidError(body)
        if usage := reply.usage or (self._wire_usage is None and reply.x_groq and reply.x_groq.usage):
            self._wire_usage, self.usage = usage, usage.truth()
        return reply.choices

    def _wrap(self, kind: str, choices: list[Any], usage: WireUsage | None) -> Json:
        envelope = self.envelope
        reply = {
            "id": self.id_prefix + envelope.id,
            "object": kind,
            "created": envelope.created,
            "model": envelope.model,
            "choices": choices,
        }
        return reply | {"usage": usage.shown(envelope)} if usage else reply


def join_lists(parts: list[Any]) -> Any:
    """One struct from several whose fields are lists, as logprobs are."""
    if not (parts := [part for part in parts if part]):
        return None
    columns = zip(*map(msgspec.structs.astuple, parts), strict=True)
    return type(parts[0])(
        *(
            [x for one in column for x in one or ()] if any(one is not None for one in column) else None
            for column in columns
        )
    )


def last(chunks: list[Any], name: str) -> Any:
    return next((value for chunk in reversed(chunks) if (value := getattr(chunk, name))), None)


class ChoicesDialect(Dialect):
    def output_tokens(self, request: Json) -> int:
        return int(request.get("max_completion_tokens") or request.get("max_tokens") or 0)

    def pacing(self, request: Json) -> Pacing:
        choices = max(1, request.get("n") or 1, request.get("best_of") or 1)
        return Pacing(choices=choices, stop_bytes=longest_bytes(request.get("stop")))

    def complete(self, request: Json) -> None:
        if request.get("stream"):
            request["stream_options"] = {"include_usage": True}
        else:
            request.pop("stream_options", None)
