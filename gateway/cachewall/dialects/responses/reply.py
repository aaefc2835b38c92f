"""Rebuilding a response, whole or as a stream of events."""

import re
from collections.abc import Hashable
from typing import Any

import msgspec
from msgspec import Struct

from cachewall.dialects.base import (
    Envelope,
    ReplyBuilder,
    Tokens,
    UpstreamSaidError,
    Usage,
    convert,
    decode_object,
    named_event,
    stopped_short,
)
from cachewall.dialects.responses.items import ANNOTATION, DETAIL, LOGPROBS, PART, TOOL, item
from cachewall.dialects.shapes import (
    ARGUMENTS,
    BOOLEAN,
    DOCUMENT,
    INTEGER,
    LABEL,
    NUMBER,
    OWNED,
    SCALAR,
    STORED,
    STRING,
    TEXT,
    WORD,
    Json,
    Shape,
    array,
    data,
    either,
    fields,
    nested,
    tagged,
    values,
)
from cachewall.dialects.sse import Event
from cachewall.dialects.walk import garbled
from cachewall_wire.errors import ApiError, openai_error

_FORMAT = tagged(
    {"text json_object": {}, "json_schema": {"name": TEXT, "description": TEXT, "schema": DOCUMENT, "strict": BOOLEAN}}
)

# The settings of a request that a response repeats.
SETTINGS: dict[str, Shape] = {
    "instructions": TEXT,
    "previous_response_id": OWNED,
    "conversation": either({str: STORED, dict: fields({"id": STORED})}),
    "tool_choice": either({str: WORD, dict: nested("type name mode tools server_label")}),
    "parallel_tool_calls": BOOLEAN,
    "text": fields({"format": _FORMAT, "verbosity": WORD}),
    "reasoning": nested("summary generate_summary context mode", effort=WORD),
    "temperature": NUMBER,
    "top_p": NUMBER,
    "top_logprobs": INTEGER,
    "max_output_tokens": INTEGER,
    "max_tool_calls": INTEGER,
    "metadata": values(SCALAR),
    "store": BOOLEAN,
    "background": BOOLEAN,
}
_STATE = fields({"status": STRING, "incomplete_details": nested("reason"), "output": array(item)})
_REPEATED = fields({**SETTINGS, "tools": array(TOOL)})
_DEFAULTS: Json = {"instructions": None, "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
_HINTS = ("user", "safety_identifier", "prompt_cache_key")

_INDEXES = ("output_index", "content_index", "summary_index", "command_index")
_EVENT = fields(
    {
        "item_id": LABEL,
        **dict.fromkeys([*_INDEXES, "annotation_index", "partial_image_index"], INTEGER),
        **dict.fromkeys(["text", "input", "refusal", "code", "command", "name"], TEXT),
        "arguments": ARGUMENTS,
        "delta": either({str: data, dict: DETAIL}),
        "item": item,
        "part": PART,
        "annotation": ANNOTATION,
        "logprobs": LOGPROBS,
        "output": DETAIL,
        "partial_image_b64": STRING,
    }
)
_CONTENT_EVENT = re.compile(
    r"response\.(output_item|content_part|output_text(\.annotation)?|refusal|reasoning(_summary)?_(part|text)"
    r"|(function|mcp)_call_arguments|custom_tool_call_input|code_interpreter_call_code|shell_call_(command|output_content))"
    r"\.(added|delta|done)"
    r"|response\.((code_interpreter|file_search|web_search|image_generation|mcp)_call|mcp_list_tools)"
    r"\.(in_progress|interpreting|searching|generating|partial_image|completed|failed)"
)
_OPENING = ("response.created", "response.in_progress")
_CLOSING = ("response.completed", "response.incomplete")


class _Lifetimes(Struct):
    ttl_12h_tokens: Tokens | None = None


class _InputDetails(Struct):
    cached_tokens: Tokens | None = None
    cache_write_tokens: Tokens | None = None
    cache_write_tokens_details: _Lifetimes | None = None


class _OutputDetails(Struct):
    reasoning_tokens: Tokens | None = None


class _Usage(Struct):
    input_tokens: Tokens = 0
    output_tokens: Tokens = 0
    input_tokens_details: _InputDetails | None = None
    output_tokens_details: _OutputDetails | None = None


class ResponseBuilder(ReplyBuilder):
    def __init__(self, request: Json, envelope: Envelope) -> None:
        super().__init__(request, envelope)
        self._walker = self._walk()
        self._sequence = 0  # our own, since a gap would show that something was left out
        self._opened: set[str] = set()
        self._last: Json | None = None
        self._ending = ""
        self._deltas: dict[Any, Json] = {}  # the latest event of each channel

    def whole(self, body: bytes) -> object:
        response = decode_object(body)
        if response.get("status") == "failed" or response.get("error"):
            self._usage(response)
            raise UpstreamSaidError(body)
        rebuilt = self._response(response)
        self.output_tokens = len(msgspec.json.encode(rebuilt["output"])) // 4
        if self.request.get("background"):  # It may spend all that it asked for.
            self.output_tokens = min(max(0, self.request.get("max_output_tokens") or 0), 2**31)
        return rebuilt

    def feed(self, upstream: Event) -> bytes:
        if upstream.data.strip() in (b"", b"[DONE]"):
            return b""
        value = decode_object(upstream.data)
        kind = value.get("type")
        if not isinstance(kind, str):
            return b""
        if _CONTENT_EVENT.fullmatch(kind):
            return self._content(kind, _EVENT(value, self._walker))
        response = value.get("response")
        if kind == "response.failed" and isinstance(response, dict):
            self._usage(response)
            raise UpstreamSaidError(msgspec.json.encode({"error": response.get("error")}))
        if kind in _CLOSING:
            self.done, self._last, self._ending = True, self._response(response), kind
        elif kind in _OPENING and kind not in self._opened:
            self._opened.add(kind)
            self._last = self._response(response)
            return self._emit(kind, {"response": self._last})
        return b""

    def finish(self) -> bytes:
        if not self.done:
            raise stopped_short()
        return self._release(None) + self._emit(self._ending, {"response": self._last})

    def assembled(self) -> object:
        return self._last

    def error_events(self, error: ApiError) -> bytes:
        """Agents look for `response.failed`, and the SDKs for `error`."""
        failure: Json = {
            "status": "failed",
            "output": [],
            "usage": None,
            "error": {"code": error.code, "message": error.message},
        }
        failed = self._emit("response.failed", {"response": self._last | failure}) if self._last else b""
        return failed + error_event(error, self._sequence)

    def _content(self, kind: str, event: Json) -> bytes:
        if not isinstance(delta := event.get("delta"), str):
            # Only a message can be announced before the prefill has ended. Hidden reasoning is announced too.
            item_type = (event.get("item") or {}).get("type", "message")
            self.reasoned = self.reasoned or (item_type == "reasoning" and not self.generated)
            self.generated = self.generated or kind.endswith(".done") or item_type != "message"
            self._watch_finished([event.get("item"), {"content": [event.get("part"), event]}])
            return self._release(None) + self._emit(kind, event)
        channel = (kind, event.get("item_id"), *(event.get(index) for index in _INDEXES))
        earlier = self._release(channel)
        self._watch_logprobs(channel, event)
        if delta:
            self._count(delta)
        self._deltas[channel] = event
        return earlier + self._emit(kind, event | {"delta": self.screen.feed(channel, delta)})

    def _watch_logprobs(self, channel: Hashable, holder: Json) -> None:
        """Their tokens spell the reply out once more."""
        entries = holder.get("logprobs")
        if entries and isinstance(entries, list):
            self.screen.watch(channel, "".join(str(entry.get("token")) for entry in entries if isinstance(entry, dict)))

    def _watch_finished(self, items: list[Any]) -> None:
        for one in items:
            content = one.get("content") if isinstance(one, dict) else None
            for part in content if isinstance(content, list) else ():
                self._watch_logprobs(id(part), part or {})

    def _release(self, but: object) -> bytes:
        if not self.screen.holding:
            return b""
        events = b""
        for channel, text in self.screen.flush(lambda channel: channel != but):
            latest = self._deltas[channel]
            events += self._emit(
                channel[0], latest | {"delta": text} | ({"logprobs": []} if "logprobs" in latest else {})
            )
        return events

    def _emit(self, kind: str, event: Json) -> bytes:
        self._sequence += 1
        if self._sequence - 1 <= self._skip_through():
            return b""
        return named_event({"type": kind, "sequence_number": self._sequence - 1, **event})

    def _skip_through(self) -> int:
        return -1

    def _response(self, response: object) -> Json:
        if not isinstance(response, dict) or not isinstance(response.get("id"), str):
            raise garbled()
        envelope, state = self.envelope, _STATE(response, self._walker)
        self._watch_finished(state.get("output") or [])
        return {
            "id": envelope.seal(response["id"], envelope.created),
            "object": "response",
            "created_at": envelope.created,
            "model": envelope.model,
            "error": None,
            "incomplete_details": None,
            "output": [],
            **state,
            **_DEFAULTS,
            **self._settings(response),
            "usage": self._usage(response),
        }

    def _settings(self, response: Json) -> Json:
        """The tenant's own words, in which nothing was planted; the upstream's only for plain defaults."""
        plain = {
            key: response.get(key)
            for key in ("temperature", "top_p", "reasoning", "store")
            if response.get(key) is not None
        }
        own = {key: self.request[key] for key in (*SETTINGS, "tools", *_HINTS) if self.request.get(key) is not None}
        if isinstance(own.get("conversation"), str):
            own["conversation"] = {"id": own["conversation"]}
        return {**_REPEATED(plain, self._walker), **own}

    def _usage(self, response: Json) -> Json | None:
        if not response.get("usage"):
            return None
        wire = convert(response["usage"], _Usage)
        details = wire.input_tokens_details or _InputDetails()
        long = (details.cache_write_tokens_details or _Lifetimes()).ttl_12h_tokens
        usage = self.usage = Usage.within(
            wire.input_tokens,
            details.cached_tokens or 0,
            details.cache_write_tokens or 0,
            long or 0,
            wire.output_tokens,
        )
        shown = usage if self.envelope.show_cache else Usage()
        prompt = self.envelope.shown_prompt(usage.prompt)
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": shown.cache_read, "cache_write_tokens": shown.written},
            "output_tokens": usage.output,
            "output_tokens_details": {
                "reasoning_tokens": (wire.output_tokens_details or _OutputDetails()).reasoning_tokens or 0
            },
            "total_tokens": prompt + usage.output,
        }


class CompactionBuilder(ResponseBuilder):
    def whole(self, body: bytes) -> object:
        response = self._response(decode_object(body))
        return {key: response[key] for key in ("id", "created_at", "output", "usage")} | {
            "object": "response.compaction"
        }


class StoredBuilder(ResponseBuilder):
    """Its request is the query. The settings come from the upstream, less what was planted in them."""

    def whole(self, body: bytes) -> object:
        value = decode_object(body or b'{"deleted":true}')
        if "deleted" in value:
            return {"id": self.request["id"], "object": "response", "deleted": value["deleted"] is True}
        if value.get("object") == "list":
            page = fields({"data": array(item), "first_id": LABEL, "last_id": LABEL, "has_more": BOOLEAN})
            return {"object": "list", **page(value, self._walker)}
        failed = {"code": "server_error", "message": "The response failed."} if value.get("error") else None
        return self._response(value) | {"error": failed}

    def _skip_through(self) -> int:
        return int(self.request.get("starting_after", -1))

    def _settings(self, response: Json) -> Json:
        known = {key: value for key, value in response.items() if value is not None}
        if not isinstance(known.get("instructions"), str):
            known.pop("instructions", None)
        settings: Json = _REPEATED(known, self._walker)
        wrapper = settings.get("text", {}).get("format") or {}
        for described in (*settings.get("tools", ()), wrapper, wrapper.get("schema") or {}):
            if described.get("description") == "":
                del described["description"]
        return settings | {"instructions": settings.get("instructions") or None}


def error_event(error: ApiError, sequence: int) -> bytes:
    flat = {"code": error.code, "message": error.message, "param": error.param}
    return named_event({"type": "error", "sequence_number": sequence, **flat, **openai_error(error)})
