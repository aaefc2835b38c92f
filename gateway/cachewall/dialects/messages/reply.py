"""Rebuilding a message: whole, streamed, or assembled from a stream."""

from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct

from cachewall.dialects.base import (
    Envelope,
    ReplyBuilder,
    Tokens,
    Usage,
    convert,
    decode_object,
    named_event,
    stopped_short,
)
from cachewall.dialects.messages.blocks import CITATION, block
from cachewall.dialects.shapes import INTEGER, SIGNED, STORED, STRING, Json, array, fields, nested, tagged
from cachewall.dialects.sse import Event
from cachewall.dialects.walk import garbled

_OUTCOME = {
    "stop_reason": STRING,
    "stop_sequence": STRING,
    "stop_details": nested("type category", "explanation"),
    "container": fields({"id": STORED}),
}
_EDITS = {
    "context_management": nested("applied_edits type cleared_input_tokens cleared_tool_uses cleared_thinking_turns")
}
_MESSAGE = fields({"content": array(block), **_OUTCOME, **_EDITS})
_PIECES = {"text_delta": "text", "input_json_delta": "partial_json", "thinking_delta": "thinking"}
_DELTAS = {
    **{kind: {name: STRING} for kind, name in _PIECES.items()},
    "signature_delta": {"signature": STRING},
    "citations_delta": {"citation": CITATION},
    "compaction_delta": {"content": SIGNED, "encrypted_content": STRING},
}
_EVENTS = {
    "content_block_start": fields({"type": STRING, "index": INTEGER, "content_block": block}),
    "content_block_delta": fields({"type": STRING, "index": INTEGER, "delta": tagged(_DELTAS)}),
    "content_block_stop": fields({"type": STRING, "index": INTEGER}),
    "message_delta": fields({"type": STRING, "delta": fields(_OUTCOME), **_EDITS}),
}


class _Lifetimes(Struct):
    ephemeral_1h_input_tokens: Tokens | None = None


class _Thinking(Struct):
    thinking_tokens: Tokens = 0


class _ServerTools(Struct):
    web_search_requests: Tokens = 0
    web_fetch_requests: Tokens = 0


class _Usage(Struct):
    input_tokens: Tokens | None = None  # without reads and writes
    cache_read_input_tokens: Tokens | None = None
    cache_creation_input_tokens: Tokens | None = None
    cache_creation: _Lifetimes | None = None
    output_tokens: Tokens | None = None
    output_tokens_details: _Thinking | None = None
    server_tool_use: _ServerTools | None = None
    iterations: "list[_Usage] | None" = None
    type: str | None = None

    def counts(self) -> Usage:
        read, written = self.cache_read_input_tokens or 0, self.cache_creation_input_tokens or 0
        long = (self.cache_creation or _Lifetimes()).ephemeral_1h_input_tokens or 0
        return Usage.within((self.input_tokens or 0) + read + written, read, written, long, self.output_tokens or 0)


class MessageBuilder(ReplyBuilder):
    def __init__(self, request: Json, envelope: Envelope) -> None:
        super().__init__(request, envelope)
        self._walker = self._walk()
        self._wire = _Usage()
        self._message: Json | None = None
        self._stopped = False
        self._pieces: dict[tuple[int, str], list[str]] = defaultdict(list)  # for assembly

    def whole(self, body: bytes) -> Json:
        value = decode_object(body)
        if not isinstance(value.get("content"), list):
            raise garbled()
        self.output_tokens = len(msgspec.json.encode(value["content"])) // 4
        return self._rebuilt(value)

    def feed(self, upstream: Event) -> bytes:
        if upstream.data.strip() in (b"", b"[DONE]"):
            return b""
        value = decode_object(upstream.data)
        kind = value.get("type")
        if kind == "message_start" and self._message is None:
            self._message = self._rebuilt(value.get("message"))
            return named_event({"type": kind, "message": self._message})
        self.done = kind == "message_stop"
        if not isinstance(kind, str) or kind not in _EVENTS:
            return b""
        event = _EVENTS[kind](value, self._walker)
        if kind == "message_delta":
            self._stopped = True
            event |= {"delta": self._dated(event.get("delta") or {}), "usage": self._usage(value.get("usage"))}
        elif not isinstance(event.get("index"), int):
            raise garbled()
        elif kind == "content_block_delta":
            return self._delta(event)
        return self._release(None) + self._emit(event)

    def finish(self) -> bytes:
        if self._message is None or not (self.done or self._stopped):
            raise stopped_short()
        return self._release(None) + named_event({"type": "message_stop"})

    def assembled(self) -> object:
        for (index, name), pieces in self._pieces.items():
            target, text = self._block(index), "".join(pieces)
            if name != "partial_json":
                target[name] = (target.get(name) or "") + text
            elif text:
                with suppress(msgspec.DecodeError):  # cut off by max_tokens
                    target["input"] = msgspec.json.decode(text)
        return self._message

    def _delta(self, event: Json) -> bytes:
        delta = event.get("delta") or {}
        if delta.get("type") not in _DELTAS:
            return b""
        if (name := _PIECES.get(delta["type"])) is None:
            return self._release(None) + self._emit(event)
        channel, text = (event["index"], delta["type"]), delta.get(name) or ""
        earlier = self._release(channel)
        if text:
            self._count(text)
        delta[name] = self.screen.feed(channel, text, signed=name == "thinking")
        return earlier + self._emit(event)

    def _release(self, but: object) -> bytes:
        if not self.screen.holding:
            return b""
        return b"".join(
            self._emit({"type": "content_block_delta", "index": index, "delta": {"type": kind, _PIECES[kind]: text}})
            for (index, kind), text in self.screen.flush(lambda channel: channel != but)
        )

    def _emit(self, event: Json) -> bytes:
        # Only a text block can start before the prefill has ended. Thinking that is left out starts one too.
        block_type = (event.get("content_block") or {}).get("type", "text")
        self.reasoned = self.reasoned or (block_type in ("thinking", "redacted_thinking") and not self.generated)
        self.generated = self.generated or event["type"] == "content_block_stop" or block_type != "text"
        encoded = named_event(event)
        if self.envelope.assemble:
            self._gather(event)
        return encoded

    def _gather(self, event: Json) -> None:
        if self._message is None:
            raise garbled()
        delta = event.get("delta") or {}
        if event["type"] == "content_block_start":
            self._message["content"].append(event.get("content_block") or {})
        elif event["type"] == "message_delta":
            self._message |= delta | {key: event[key] for key in ("usage", *_EDITS) if key in event}
        elif name := _PIECES.get(delta.get("type", "")):
            self._pieces[event["index"], name].append(delta[name])
        elif "citation" in delta:
            target = self._block(event["index"])
            target["citations"] = [*(target.get("citations") or ()), delta["citation"]]
        elif delta:
            self._block(event["index"]).update({key: value for key, value in delta.items() if key != "type"})

    def _block(self, index: int) -> Json:
        blocks: list[Json] = self._message["content"] if self._message else []
        if not 0 <= index < len(blocks):
            raise garbled()
        return blocks[index]

    def _rebuilt(self, message: Any) -> Json:
        rebuilt = self._dated(_MESSAGE(message, self._walker))
        return {
            "id": "msg_" + self.envelope.id,
            "type": "message",
            "role": "assistant",
            "model": self.envelope.model,
            "stop_reason": None,
            "stop_sequence": None,
            **rebuilt,
            "content": rebuilt.get("content") or [],
            "usage": self._usage(message.get("usage")),
        }

    def _dated(self, outcome: Json) -> Json:
        """A container's own expiry counts from when the upstream finished."""
        if outcome.get("container"):
            outcome["container"]["expires_at"] = datetime.fromtimestamp(self.envelope.created + 3600, UTC).isoformat()
        return outcome

    def _usage(self, reported: object) -> Json:
        """Later counts replace earlier ones, field by field. Compaction is billed beside the totals."""
        if reported:
            latest = msgspec.structs.asdict(convert(reported, _Usage))
            self._wire = msgspec.structs.replace(self._wire, **{key: n for key, n in latest.items() if n is not None})
            extra = [step.counts() for step in self._wire.iterations or () if step.type == "compaction"]
            self.usage = Usage(*map(sum, zip(self._wire.counts(), *extra, strict=True)))
        counts = self._wire.counts()
        shown = counts if self.envelope.show_cache else Usage(self.envelope.shown_prompt(counts.prompt))
        more = {
            "output_tokens_details": self._wire.output_tokens_details,
            "server_tool_use": self._wire.server_tool_use,
        }
        return {
            "input_tokens": shown.uncached,
            "cache_creation_input_tokens": shown.written,
            "cache_read_input_tokens": shown.cache_read,
            "output_tokens": counts.output,
            **{key: value for key, value in more.items() if value},
        }
