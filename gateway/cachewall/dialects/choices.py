"""What chat completions and legacy completions share: sampling fields, and replies made of choices.

A reply is decoded into structs that declare the safe fields, so whatever else it holds is never read.
"""

from typing import Annotated, Any, ClassVar, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct

from cachewall.dialects.base import Dialect, ReplyBuilder, UpstreamSaidError, Usage, decode, garbled
from cachewall.dialects.shapes import (
    BOOLEAN,
    INTEGER,
    NUMBER,
    STRING,
    Json,
    Shape,
    array,
    data,
    either,
    fields,
    reference,
    values,
)
from cachewall.dialects.sse import Event
from cachewall_wire.errors import ApiError
from cachewall_wire.reply import DONE, event

COMMON: dict[str, Shape] = {
    "model": STRING,
    "stream": BOOLEAN,
    "stream_options": fields({"include_usage": BOOLEAN}),
    "max_tokens": INTEGER,
    "n": INTEGER,
    "temperature": NUMBER,
    "top_p": NUMBER,
    "seed": INTEGER,
    "stop": either({str: data, list: array(STRING)}),
    "presence_penalty": NUMBER,
    "frequency_penalty": NUMBER,
    "logit_bias": values(NUMBER),
    "user": STRING,
    **dict.fromkeys(["previous_response_id", "conversation", "session_params"], reference),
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

Tokens = Annotated[int, Meta(ge=0, le=2**40)]


class Part(Struct, omit_defaults=True, kw_only=True, gc=False):
    """A piece of a reply. A field that was null or absent is left out, so the two look the same."""


class Choice(Struct, kw_only=True, gc=False):
    index: Annotated[int, Meta(ge=0, lt=65536)] = 0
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
    prompt_tokens_details: _PromptDetails | None = None
    completion_tokens_details: _OutputDetails | None = None

    def truth(self) -> Usage:
        details = self.prompt_tokens_details or _PromptDetails()
        read = min(details.cached_tokens or 0, self.prompt_tokens)
        written = min(details.cache_write_tokens or details.created_cache_tokens or 0, self.prompt_tokens - read)
        return Usage(self.prompt_tokens - read - written, read, written, 0, self.completion_tokens or 0)

    def shown(self) -> Json:
        output = self.completion_tokens or 0
        shown: Json = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": output,
            "total_tokens": self.prompt_tokens + output,
        }
        if self.completion_tokens_details:
            shown["completion_tokens_details"] = self.completion_tokens_details
        return shown


ChoiceType = TypeVar("ChoiceType", bound=Choice)


class WireReply(Struct, Generic[ChoiceType], gc=False):
    choices: list[ChoiceType] | None = None
    usage: WireUsage | None = None
    error: Any = None
    object: Any = None


class ChoicesBuilder(ReplyBuilder):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_decoder: ClassVar[msgspec.json.Decoder[WireReply[Any]]]
    chunk_decoder: ClassVar[msgspec.json.Decoder[WireReply[Any]]]

    _wire_usage: WireUsage | None = None
    _open: frozenset[int] | None = None  # choices that have begun and not finished

    def whole(self, body: bytes) -> object:
        choices = self._read(self.whole_decoder, body)
        if not choices:
            raise garbled()
        return self._wrap(self.whole_object, choices, self._wire_usage)

    def feed(self, upstream: Event) -> bytes:
        if upstream.data.strip() == b"[DONE]":
            self.done = True
            return b""
        if upstream.name == b"error":
            raise UpstreamSaidError(upstream.data)
        if upstream.name not in (b"", b"message") or not upstream.data.strip():
            return b""
        choices = self._read(self.chunk_decoder, upstream.data)
        if not choices:  # Such a chunk carries usage, or an extension whose very presence may tell of a hit.
            return b""
        self.output_tokens += len(choices)
        for choice in choices:
            if choice.finish_reason:
                self._open = (self._open or frozenset()) - {choice.index}
            elif self._open is None or choice.index not in self._open:
                self._open = (self._open or frozenset()) | {choice.index}
        return event(self._wrap(self.chunk_object, choices, None))

    def finish(self) -> bytes:
        if self._open is None or (self._open and not self.done):
            raise ApiError("upstream_error", "The upstream ended its stream before the reply was complete.")
        if self._wire_usage and (self.request.get("stream_options") or {}).get("include_usage"):
            return event(self._wrap(self.chunk_object, [], self._wire_usage)) + DONE
        return DONE

    def _read(self, decoder: msgspec.json.Decoder[WireReply[Any]], body: bytes) -> list[Any] | None:
        reply = decode(decoder, body)
        if reply.error or reply.object == "error":
            raise UpstreamSaidError(body)
        if reply.usage:
            self._wire_usage, self.usage = reply.usage, reply.usage.truth()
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
        return reply | {"usage": usage.shown()} if usage else reply


class ChoicesDialect(Dialect):
    def output_tokens(self, request: Json) -> int:
        return int(request.get("max_completion_tokens") or request.get("max_tokens") or 0)

    def complete(self, request: Json) -> None:
        if request.get("stream"):
            request["stream_options"] = {"include_usage": True}
        else:
            request.pop("stream_options", None)
