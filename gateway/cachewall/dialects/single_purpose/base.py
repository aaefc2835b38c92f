"""What the single-purpose routes have in common. A marker would change their results, so none has one."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from msgspec import Struct

from cachewall.dialects import sse
from cachewall.dialects.base import Dialect, Opening
from cachewall.dialects.decoding import convert, decode_object
from cachewall.dialects.events import JsonEvent, ReplyEvent, StreamEnd
from cachewall.dialects.json_values import Json
from cachewall.dialects.replies import ReplyBuilder, ReplyContext, ReplyEncoder
from cachewall.dialects.upstream_errors import incomplete_stream
from cachewall.dialects.usage import BYTES_PER_TOKEN, Tokens, Usage
from cachewall_wire.large_json.encode import encode_json
from cachewall_wire.reply import DONE, event

_OPENING_CHARACTERS = 1024


class SinglePurpose(Dialect):
    """A route that is salted where the upstream takes a salt, and otherwise only held."""

    streams = False  # The gateway never asks for a stream by itself.
    is_single_purpose = True
    is_counted = False
    names_events: ClassVar[bool] = False

    def opening(self, request: Json) -> Opening:
        return Opening(system_text="", first_turn=str(self.prompts(request)[0][:_OPENING_CHARACTERS]))

    def rough_tokens(self, request: Json) -> int:
        return 1 + sum(map(len, self.prompts(request))) // BYTES_PER_TOKEN

    def encoder(self, request: Json, context: ReplyContext) -> ReplyEncoder:
        return _Encoder(self)


class _Encoder(ReplyEncoder):
    def __init__(self, dialect: SinglePurpose) -> None:
        super().__init__(dialect.error_event)
        self._encode_json_event = sse.named_event if dialect.names_events else event

    def _encode_event(self, reply_event: ReplyEvent) -> bytes:
        if isinstance(reply_event, JsonEvent):
            return self._encode_json_event(reply_event.body)
        if isinstance(reply_event, StreamEnd):
            return DONE
        return super()._encode_event(reply_event)


class _CachedTokens(Struct):
    cached_tokens: Tokens | None = None


class _ReportedTokens(Struct):
    input_tokens: Tokens | None = None
    prompt_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    total_tokens: Tokens | None = None
    input_tokens_details: _CachedTokens | None = None
    prompt_tokens_details: _CachedTokens | None = None


class SinglePurposeBuilder(ReplyBuilder):
    """Rebuilds the reply of such a route. It never shows cached tokens."""

    def __init__(self, request: Json, context: ReplyContext) -> None:
        super().__init__(request, context)
        self._visitor = context.visitor()

    @property
    def longest_choice_tokens(self) -> int:
        """Always 0, since the deadline covers all of the model's work."""
        return 0

    def _take_tokens(self, reported: object) -> Json | None:
        """Note the tokens that a reply reports, and return those that the tenant may see. None if it has none."""
        if not isinstance(reported, dict):
            return None
        counts = convert(reported, _ReportedTokens)
        output_tokens = counts.output_tokens or counts.completion_tokens or 0
        stated_prompt_tokens = counts.input_tokens or counts.prompt_tokens or 0
        total_tokens = counts.total_tokens or 0
        prompt_tokens = max(stated_prompt_tokens, total_tokens - output_tokens)
        if not prompt_tokens:
            return None
        details = counts.input_tokens_details or counts.prompt_tokens_details or _CachedTokens()
        self.usage = Usage.from_totals(
            prompt=prompt_tokens, read=details.cached_tokens or 0, written=0, output=output_tokens
        )
        shown_tokens = self.context.shown_prompt_tokens(self.usage.prompt)
        return {
            "input_tokens": shown_tokens,
            "output_tokens": output_tokens,
            "total_tokens": shown_tokens + output_tokens,
        }


class StreamingBuilder(SinglePurposeBuilder):
    """Rebuilds a reply that may be a stream of JSON events."""

    def __init__(self, request: Json, context: ReplyContext) -> None:
        super().__init__(request, context)
        self._is_complete = False  # An event has come that may be the last.
        self._closing: list[ReplyEvent] = []

    def feed(self, sse_event: sse.Event) -> list[ReplyEvent]:
        data = sse_event.data.strip()
        if data == b"[DONE]":
            self.done = True
            self._closing = [StreamEnd()]
        if not data or self.done:
            return []
        events = self._rebuild_event(decode_object(data))
        self.has_first_token |= bool(events)
        return [JsonEvent(body) for body in events]

    def finish(self) -> list[ReplyEvent]:
        if not self._is_complete:
            raise incomplete_stream()
        return self._closing

    def as_stream(self, body: bytes) -> Iterator[sse.Event]:
        for upstream_event in self._events_of_whole(body):
            yield sse.Event(b"", encode_json(upstream_event))

    @abstractmethod
    def _rebuild_event(self, upstream_event: Json) -> list[Json]:
        """Return the events to send for one of the upstream's."""

    @abstractmethod
    def _events_of_whole(self, body: bytes) -> list[Json]:
        """Return the events that the upstream should have sent in place of a whole reply."""
