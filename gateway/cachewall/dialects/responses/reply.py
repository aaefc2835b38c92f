"""Rebuilding a reply of the Responses API, whole or as a stream of events."""

import re
from collections.abc import Hashable
from typing import Any

from cachewall.dialects import sse
from cachewall.dialects.decoding import convert, decode_object
from cachewall.dialects.events import ReplyEvent, ResponsesEvent, WholeReply
from cachewall.dialects.json_values import Json, UnknownObject, object_at, without
from cachewall.dialects.rebuilders import (
    BOOLEAN,
    FREE_OBJECT,
    INTEGER,
    ITEM_ID,
    PROVIDER_TEXT,
    STRING,
    TEXT,
    TOOL_ARGUMENTS,
    array_of,
    by_json_type,
    fields_of,
    object_of,
    tree_of,
    unchanged,
)
from cachewall.dialects.replies import ReplyBuilder, ReplyContext
from cachewall.dialects.responses.fields import ECHOED_FIELDS, ECHOED_KEYS
from cachewall.dialects.responses.items import ANNOTATION, CONTENT_PART, LOGPROBS, TOOL_DATA, rebuild_item
from cachewall.dialects.responses.usage import ResponseUsage
from cachewall.dialects.unknown_types import has_plain_type, rebuild_unknown
from cachewall.dialects.upstream_errors import RawUpstreamError, incomplete_stream, malformed_reply
from cachewall.dialects.usage import BYTES_PER_TOKEN
from cachewall_wire.large_json.encode import encode_json
from cachewall_wire.large_json.footprint import footprint_of

ECHOED_SETTINGS = object_of(ECHOED_FIELDS)

_MAX_OUTPUT_TOKENS = 2**31
DEFAULT_SETTINGS: Json = {"instructions": None, "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
_SETTINGS_FROM_UPSTREAM = ("temperature", "top_p", "reasoning", "store")  # plain ones, whose defaults only it knows
_MODERATION = tree_of(
    "input output type flagged model code",
    message=PROVIDER_TEXT,
    categories=FREE_OBJECT,
    category_scores=FREE_OBJECT,
    category_applied_input_types=FREE_OBJECT,
)
_TOOL_USAGE = tree_of(
    """web_search num_requests image_gen input_tokens output_tokens total_tokens input_tokens_details
    output_tokens_details image_tokens text_tokens"""
)
_RESULT = object_of(
    {
        "status": STRING,
        "incomplete_details": tree_of("reason"),
        "output": array_of(rebuild_item),
        "end_turn": BOOLEAN,
        "moderation": _MODERATION,
        "tool_usage": _TOOL_USAGE,
        "input_transformations": tree_of("type action reason", id=ITEM_ID),
    }
)

# The events that carry the whole response.
_OPENING_EVENT_TYPES = ("response.created", "response.queued", "response.in_progress")
CLOSING_EVENT_TYPES = ("response.completed", "response.incomplete", "response.done")

# The events that carry a part of its output.
_CONTENT_EVENT_TYPE = re.compile(
    r"""
    response\.
    ( output_item | content_part | output_text(\.annotation)? | refusal | reasoning(_summary)?_(part|text)
    | (function|mcp)_call_arguments | custom_tool_call_input | code_interpreter_call_code
    | shell_call_(command|output_content) | audio(\.transcript)?
    ) \. (added|delta|done)
    |
    response\.compaction\.compacting
    |
    response\.
    ( (code_interpreter|file_search|web_search|image_generation|mcp)_call | mcp_list_tools
    ) \. (in_progress|interpreting|searching|generating|partial_image|completed|failed)
    """,
    re.VERBOSE,
)
_POSITION_KEYS = ("item_id", "output_index", "content_index", "summary_index", "command_index")
_CONTENT_EVENT = object_of(
    {
        "item_id": ITEM_ID,
        **fields_of(INTEGER, "output_index content_index summary_index command_index"),
        **fields_of(INTEGER, "annotation_index partial_image_index"),
        **fields_of(TEXT, "text input refusal code command name"),
        "arguments": TOOL_ARGUMENTS,
        "delta": by_json_type({str: unchanged, dict: TOOL_DATA}),  # The builder scans text with the pieces before it.
        "item": rebuild_item,
        "part": CONTENT_PART,
        "annotation": ANNOTATION,
        "logprobs": LOGPROBS,
        "output": TOOL_DATA,
        **fields_of(STRING, "partial_image_b64 background output_format quality size status"),
        "agent": tree_of("agent_name"),
    }
)

# All of such an item may come before the prefill has ended, as may all of an unknown one.
_UNSURE_ITEM_TYPES = ("mcp_list_tools", "current_time_reminder", "reasoning_deadline")


class ResponseBuilder(ReplyBuilder):
    """Rebuilds a response. A text's channel in the scanner is the type of its events and their position."""

    def __init__(self, request: Json, context: ReplyContext) -> None:
        super().__init__(request, context)
        self._visitor = context.visitor()
        self._opening_types_sent: set[str] = set()
        self._closing_event: ResponsesEvent | None = None  # kept back until `finish`
        self._latest_delta: ResponsesEvent | None = None  # Only its channel can have text held back.
        self._is_in_unsure_item = False
        self._done_items: list[Json] = []  # for assembly

    def whole(self, body: bytes) -> WholeReply:
        response = decode_object(body)
        if response.get("status") == "failed" or response.get("error"):
            self._record_usage(response)
            raise RawUpstreamError(body)
        rebuilt = self._rebuild_response(response)
        if self.request.get("background"):  # It may yet spend all that it asked for.
            requested_tokens = self.request.get("max_output_tokens") or 0
            self.output_tokens = min(max(0, requested_tokens), _MAX_OUTPUT_TOKENS)
        else:
            self.output_tokens = len(encode_json(rebuilt["output"])) // BYTES_PER_TOKEN
        return WholeReply(rebuilt)

    def feed(self, sse_event: sse.Event) -> list[ReplyEvent]:
        if sse_event.data.strip() in (b"", b"[DONE]"):
            return []
        upstream_event = decode_object(sse_event.data)
        if not has_plain_type(upstream_event):
            return []
        event_type = upstream_event["type"]
        if _CONTENT_EVENT_TYPE.fullmatch(event_type):
            event = ResponsesEvent(event_type, _CONTENT_EVENT(upstream_event, self._visitor))
            if isinstance(event.fields.get("delta"), str):
                return self._feed_text_delta(event)
            return self._feed_other_content(event)

        response = upstream_event.get("response")
        if event_type == "response.failed" and isinstance(response, dict):
            self._record_usage(response)
            raise RawUpstreamError(encode_json({"error": response.get("error")}))
        if event_type in CLOSING_EVENT_TYPES:
            self._closing_event = ResponsesEvent(event_type, {"response": self._rebuild_response(response)})
            self.done = True
        elif event_type in _OPENING_EVENT_TYPES and event_type not in self._opening_types_sent:
            self._opening_types_sent.add(event_type)
            return [ResponsesEvent(event_type, {"response": self._rebuild_response(response)})]
        elif response is None:
            return self._feed_unknown(upstream_event)
        return []

    def finish(self) -> list[ReplyEvent]:
        if self._closing_event is None:
            raise incomplete_stream()
        return [*self._release_held_text(), self._closing_event]

    def assembled(self) -> list[ReplyEvent]:
        if self._closing_event is None:
            raise incomplete_stream()
        response = self._closing_event.fields["response"]
        if not response["output"]:  # Some upstreams do not repeat what they have streamed.
            response["output"] = self._done_items
        return [WholeReply(response)]

    def _feed_unknown(self, upstream_event: Json) -> list[ReplyEvent]:
        """Pass on an unknown event that belongs to an item. Any other may be about the cache, and needs allowing."""
        event_type = upstream_event["type"]
        has_begun = self.has_first_token or self.has_textless_token
        is_about_output = has_begun and not upstream_event.keys().isdisjoint(_POSITION_KEYS)
        if not is_about_output and event_type not in self.context.allowed_types:
            return []
        position = _CONTENT_EVENT({key: upstream_event.get(key) for key in _POSITION_KEYS}, self._visitor)
        position = {key: value for key, value in position.items() if value is not None}
        other_fields = without(upstream_event, "sequence_number", *_POSITION_KEYS)
        fields = without(rebuild_unknown(other_fields, self._visitor), "type")
        self._watch_unknown_fields((event_type, *position.values()), fields)
        return [*self._release_held_text(), ResponsesEvent(event_type, position | fields)]

    def _feed_text_delta(self, event: ResponsesEvent) -> list[ReplyEvent]:
        channel = (event.type, *map(event.fields.get, _POSITION_KEYS))
        released = self._release_held_text(except_channel=channel)
        self._watch_logprobs(channel, event.fields)
        text = event.fields["delta"]
        if text:
            self._count_output(text)
        event.fields["delta"] = self.scanner.feed(channel, text)
        self._latest_delta = event
        return [*released, event]

    def _feed_other_content(self, event: ResponsesEvent) -> list[ReplyEvent]:
        """Return the events for one that announces or completes a part of the output."""
        item = object_at(event.fields, "item")
        if not self.has_first_token:
            self._note_opening(event.type, item)
        if self.context.assemble and event.type == "response.output_item.done":
            self._done_items.append(item)
            self.kept_bytes += footprint_of(item).memory_bytes
        self._watch_item_logprobs(item)
        self._watch_part_logprobs(event.fields.get("part"))
        self._watch_part_logprobs(event.fields)
        return [*self._release_held_text(), event]

    def _note_opening(self, event_type: str, item: Json) -> None:
        """Note whether an event shows that the prefill has ended. Hidden reasoning is announced too."""
        item_type = item.get("type", "message")
        if item:
            self._is_in_unsure_item = isinstance(item, UnknownObject) or item_type in _UNSURE_ITEM_TYPES
        if self._is_in_unsure_item:
            self.has_textless_token = True
        else:
            self.began_with_reasoning = item_type == "reasoning"
            self.has_first_token = item_type != "message" or event_type.endswith(".done")

    def _release_held_text(self, except_channel: Hashable = None) -> list[ReplyEvent]:
        """Return the text that the scanner holds back, as one more delta for each channel."""
        latest = self._latest_delta
        if latest is None or not self.scanner.holding:
            return []
        events: list[ReplyEvent] = []
        for _, text in self.scanner.flush(lambda channel: channel != except_channel):
            fields = latest.fields | {"delta": text}
            if "logprobs" in fields:
                fields["logprobs"] = []
            events.append(ResponsesEvent(latest.type, fields))
        return events

    def _watch_logprobs(self, channel: Hashable, fields: Json) -> None:
        """Look for a canary in the `logprobs` of a part or an event, whose tokens spell the reply out again."""
        entries = fields.get("logprobs")
        if entries and isinstance(entries, list):
            tokens = [str(entry.get("token")) for entry in entries if isinstance(entry, dict)]
            self.scanner.watch(channel, "".join(tokens))

    def _watch_part_logprobs(self, part: Json | None) -> None:
        """Look at the `logprobs` of a complete part, on a channel of its own."""
        if part:
            self._watch_logprobs(id(part), part)

    def _watch_item_logprobs(self, item: Json) -> None:
        content = item.get("content")
        if isinstance(content, list) and not isinstance(item, UnknownObject):
            for part in content:
                self._watch_part_logprobs(part)

    def _rebuild_response(self, response: Any) -> Json:
        if not isinstance(response, dict) or not isinstance(response.get("id"), str):
            raise malformed_reply()
        result = _RESULT(response, self._visitor)
        for item in result.get("output") or ():
            self._watch_item_logprobs(item)
        return {
            "id": self.context.seal(response["id"], self.context.created),
            "object": "response",
            "created_at": self.context.created,
            "model": self.context.model,
            "error": None,
            "incomplete_details": None,
            "output": [],
            **result,
            **DEFAULT_SETTINGS,
            **self._echoed_settings(response),
            "usage": self._record_usage(response),
        }

    def _echoed_settings(self, response: Json) -> Json:
        """Return the settings that a response repeats. They are the tenant's own, in which nothing was planted."""
        upstream_defaults = {key: response[key] for key in _SETTINGS_FROM_UPSTREAM if response.get(key) is not None}
        settings: Json = ECHOED_SETTINGS(upstream_defaults, self._visitor)
        for key in ECHOED_KEYS:
            if self.request.get(key) is not None:
                settings[key] = self.request[key]
        if isinstance(settings.get("conversation"), str):
            settings["conversation"] = {"id": settings["conversation"]}
        return settings

    def _record_usage(self, response: Json) -> Json | None:
        """Take in a response's counts, if it has any yet, and return the `usage` that the tenant may see."""
        if not response.get("usage"):
            return None
        upstream_usage = convert(response["usage"], ResponseUsage)
        self.usage = upstream_usage.true_counts(self.context)
        return upstream_usage.for_tenant(self.context)
