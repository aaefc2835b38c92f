"""Rebuilding and encoding a reply of the Messages API: whole, streamed, or assembled from a stream."""

from collections.abc import Hashable
from datetime import UTC, datetime
from typing import Any

from cachewall.dialects import sse
from cachewall.dialects.decoding import convert, decode_object
from cachewall.dialects.events import MessagesEvent, ReplyEvent, WholeReply
from cachewall.dialects.json_values import Json, UnknownObject, object_at, without
from cachewall.dialects.messages.assembly import TEXT_FIELD_BY_DELTA_TYPE, MessageAssembler
from cachewall.dialects.messages.blocks import BLOCK, CITATION, CONTAINER, INCOMPLETE_BLOCK
from cachewall.dialects.messages.usage import MessageUsage
from cachewall.dialects.rebuilders import (
    BOOLEAN,
    FREE_OBJECT,
    INTEGER,
    SIGNED_TEXT,
    STRING,
    array_of,
    object_of,
    tagged_union,
    tree_of,
)
from cachewall.dialects.replies import ReplyBuilder, ReplyContext, ReplyEncoder
from cachewall.dialects.unknown_types import has_plain_type, rebuild_unknown
from cachewall.dialects.upstream_errors import incomplete_stream, malformed_reply
from cachewall.dialects.usage import BYTES_PER_TOKEN
from cachewall_wire.large_json.encode import encode_json

_CONTAINER_LIFETIME_S = 3600

# The fields of a message that a stream gives at its end.
_OUTCOME_FIELDS = {
    "stop_reason": STRING,
    "stop_sequence": STRING,
    "stop_details": tree_of("type category", text_keys="explanation"),
    "container": CONTAINER,
    "safeguard_results": array_of(FREE_OBJECT),
}
_CONTEXT_EDITS = tree_of("applied_edits type cleared_input_tokens cleared_tool_uses cleared_thinking_turns")
_INPUT_CHANGES = {"context_management": _CONTEXT_EDITS, "input_transformations": tree_of("type path reason")}
_MESSAGE = object_of(
    {"content": array_of(BLOCK), "incomplete_content": INCOMPLETE_BLOCK, **_OUTCOME_FIELDS, **_INPUT_CHANGES}
)

# A piece of text is declared as a mere string, since the builder scans it together with the pieces before it.
_DELTA_TYPES = {
    "text_delta": {"text": STRING},
    "input_json_delta": {"partial_json": STRING},
    "thinking_delta": {"thinking": STRING, "estimated_tokens": INTEGER},
    "signature_delta": {"signature": STRING},
    "citations_delta": {"citation": CITATION},
    "compaction_delta": {"content": SIGNED_TEXT, "encrypted_content": STRING},
}
_EVENT_TYPES = {
    "content_block_start": object_of({"type": STRING, "index": INTEGER, "content_block": BLOCK}),
    "content_block_delta": object_of(
        {"type": STRING, "index": INTEGER, "delta": tagged_union(_DELTA_TYPES), "replayed": BOOLEAN}
    ),
    "content_block_stop": object_of({"type": STRING, "index": INTEGER, "incomplete": BOOLEAN}),
    "message_delta": object_of({"type": STRING, "delta": object_of(_OUTCOME_FIELDS), **_INPUT_CHANGES}),
}
_OTHER_EVENT_TYPES = ("message_start", "message_stop", "ping")

# All of such a block may come before the prefill has ended, as may all of an unknown one.
_UNSURE_BLOCK_TYPES = ("mcp_tool_listing", "fallback")


class MessageBuilder(ReplyBuilder):
    """Rebuilds a message. A text's channel in the scanner is its block's index and the type of its deltas."""

    def __init__(self, request: Json, context: ReplyContext) -> None:
        super().__init__(request, context)
        self._visitor = context.visitor()
        self._upstream_usage = MessageUsage()
        self._assembler: MessageAssembler | None = None  # from `message_start` on
        self._has_outcome = False  # `message_delta` has come.
        self._shows_estimate = False  # of the prompt, since the upstream has given no count yet
        self._latest_index = -1  # of a block
        self._is_in_unsure_block = False

    def whole(self, body: bytes) -> WholeReply:
        message = decode_object(body)
        if not isinstance(message.get("content"), list):
            raise malformed_reply()
        self.output_tokens = len(encode_json(message["content"])) // BYTES_PER_TOKEN
        return WholeReply(self._rebuild_message(message))

    def feed(self, sse_event: sse.Event) -> list[ReplyEvent]:
        if sse_event.data.strip() in (b"", b"[DONE]"):
            return []
        upstream_event = decode_object(sse_event.data)
        event_type = upstream_event.get("type")
        if event_type == "message_start" and self._assembler is None:
            return [self._start_message(upstream_event.get("message"))]
        self.done = event_type == "message_stop"
        if not has_plain_type(upstream_event) or event_type in _OTHER_EVENT_TYPES:
            return []
        if event_type not in _EVENT_TYPES:
            return self._feed_unknown(upstream_event)
        if self._assembler is None:
            return [self._start_unannounced_message(), *self._feed_known(upstream_event)]
        return self._feed_known(upstream_event)

    def finish(self) -> list[ReplyEvent]:
        if self._assembler is None or not (self.done or self._has_outcome):
            raise incomplete_stream()
        return [*self._release_held_text(), MessagesEvent({"type": "message_stop"})]

    def assembled(self) -> list[ReplyEvent]:
        if self._assembler is None:
            raise incomplete_stream()
        return [WholeReply(self._assembler.message())]

    def _start_message(self, upstream_message: Any) -> ReplyEvent:
        message = self._rebuild_message(upstream_message)
        self._assembler = MessageAssembler(message)
        return MessagesEvent({"type": "message_start", "message": message})

    def _start_unannounced_message(self) -> ReplyEvent:
        """Make up a `message_start`. llama.cpp sends none, and so no count, if its first token is half a character."""
        if self.context.prompt_tokens is None:
            self.context.prompt_tokens = self.context.estimated_prompt_tokens
            self._shows_estimate = True
        return self._start_message({"content": []})

    def _feed_known(self, upstream_event: Json) -> list[ReplyEvent]:
        event_type = upstream_event["type"]
        event = _EVENT_TYPES[event_type](upstream_event, self._visitor)
        if event_type == "message_delta":
            self._has_outcome = True
            event["delta"] = object_at(event, "delta")
            self._set_container_expiry(event["delta"])
            event["usage"] = self._update_usage(upstream_event.get("usage"))
        else:
            self._set_index(event)
        if event_type == "content_block_delta":
            return self._feed_delta(event)
        return [*self._release_held_text(), self._emit(event)]

    def _set_index(self, event: Json) -> None:
        """Give a block's event the index that it lacks: the next if it starts a block, and else the latest."""
        if event.get("index") is None:
            event["index"] = self._latest_index
            if event["type"] == "content_block_start" or self._latest_index < 0:
                event["index"] += 1
        self._latest_index = event["index"]

    def _feed_unknown(self, upstream_event: Json) -> list[ReplyEvent]:
        """Pass on an unknown event that belongs to a block. Any other may be about the cache, and needs allowing."""
        is_about_output = self.has_first_token and isinstance(upstream_event.get("index"), int)
        if not is_about_output and upstream_event["type"] not in self.context.allowed_types:
            return []
        event = rebuild_unknown(upstream_event, self._visitor)
        self._watch_unknown(event.get("index"), event)
        return [*self._release_held_text(), MessagesEvent(event)]

    def _watch_unknown(self, index: object, piece: Json) -> None:
        """Look for a canary that is spread over the unknown deltas or events of one block."""
        self._watch_unknown_fields((str(index), piece["type"]), without(piece, "type"))

    def _feed_delta(self, event: Json) -> list[ReplyEvent]:
        """Return the events for a rebuilt `content_block_delta`."""
        delta = object_at(event, "delta")
        if isinstance(delta, UnknownObject):
            self._watch_unknown(event["index"], delta)
        elif delta.get("type") not in _DELTA_TYPES:
            return []
        text_field = TEXT_FIELD_BY_DELTA_TYPE.get(delta["type"])
        if text_field is None:
            return [*self._release_held_text(), self._emit(event)]
        channel = (event["index"], delta["type"])
        released = self._release_held_text(except_channel=channel)
        text = delta.get(text_field) or ""
        if text:
            self._count_output(text)
        delta[text_field] = self.scanner.feed(channel, text, signed=text_field == "thinking")
        return [*released, self._emit(event)]

    def _release_held_text(self, except_channel: Hashable = None) -> list[ReplyEvent]:
        """Return the text that the scanner holds back, as a delta for each channel."""
        if not self.scanner.holding:
            return []
        events = []
        for (index, delta_type), text in self.scanner.flush(lambda channel: channel != except_channel):
            delta = {"type": delta_type, TEXT_FIELD_BY_DELTA_TYPE[delta_type]: text}
            events.append(self._emit({"type": "content_block_delta", "index": index, "delta": delta}))
        return events

    def _emit(self, event: Json) -> ReplyEvent:
        """Return the typed event, note what it shows of generation, and keep it if the reply is being assembled."""
        if not self.has_first_token:
            self._note_opening(event)
        if self.context.assemble:
            if self._assembler is None:
                raise malformed_reply()
            self.kept_bytes += self._assembler.add(event)
        return MessagesEvent(event)

    def _note_opening(self, event: Json) -> None:
        """Note whether an event shows that the prefill has ended. Thinking that is left out starts a block too."""
        block = object_at(event, "content_block")
        block_type = block.get("type", "text")
        if event["type"] == "content_block_start":
            self._is_in_unsure_block = isinstance(block, UnknownObject) or block_type in _UNSURE_BLOCK_TYPES
        if self._is_in_unsure_block:
            self.has_textless_token = True
        else:
            self.began_with_reasoning = block_type in ("thinking", "redacted_thinking")
            self.has_first_token = block_type != "text" or event["type"] == "content_block_stop"

    def _rebuild_message(self, upstream_message: Any) -> Json:
        rebuilt = _MESSAGE(upstream_message, self._visitor)
        self._set_container_expiry(rebuilt)
        return {
            "id": "msg_" + self.context.id,
            "type": "message",
            "role": "assistant",
            "model": self.context.model,
            "stop_reason": None,
            "stop_sequence": None,
            **rebuilt,
            "content": rebuilt.get("content") or [],
            "usage": self._update_usage(upstream_message.get("usage")),
        }

    def _set_container_expiry(self, outcome: Json) -> None:
        """Date a container from the request's arrival. Its own expiry would show when the upstream finished."""
        if object_at(outcome, "container"):
            expiry = datetime.fromtimestamp(self.context.created + _CONTAINER_LIFETIME_S, UTC)
            outcome["container"]["expires_at"] = expiry.isoformat()

    def _update_usage(self, reported: object) -> Json:
        """Take in the counts that a message or an event reports, and return the `usage` that the tenant may see."""
        if reported:
            self._upstream_usage = self._upstream_usage.updated_by(convert(reported, MessageUsage))
            self.usage = self._upstream_usage.true_counts(self.context)
            if self._shows_estimate and self.usage.prompt:
                self.context.prompt_tokens = None
        return self._upstream_usage.for_tenant(self.context)


class MessagesEncoder(ReplyEncoder):
    """Encodes a Messages stream, in which each event is named after its type."""

    def _encode_event(self, reply_event: ReplyEvent) -> bytes:
        if isinstance(reply_event, MessagesEvent):
            return sse.named_event(reply_event.body)
        return super()._encode_event(reply_event)
