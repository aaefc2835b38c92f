"""Reading a reply of Chat Completions."""

from typing import Any

import msgspec

from cachewall.dialects.chat.structs import Delta
from cachewall.dialects.events import ChoicesChunk, ReplyEvent, StreamEnd, UsageChunk
from cachewall.dialects.json_values import Json, object_at, text_of
from cachewall.dialects.upstream_errors import incomplete_stream
from cachewall.dialects.usage import Usage
from cachewall.translate import chat_reasoning
from cachewall.translate.arguments import as_text
from cachewall.translate.replies.chat_calls import StreamedCalls
from cachewall.translate.replies.parts import Citation, Part
from cachewall.translate.replies.reader import Reader, count_at, untranslatable_output
from cachewall.translate.replies.sequencer import Sequencer
from cachewall_wire.large_json.footprint import footprint_of
from cachewall_wire.long_job import checkpoint

_CALL_SIGNATURE_FIELDS = ("extra_content", "provider_specific_fields")
_MEDIA_PARTS = {
    "image_url": "an image",
    "video_url": "a video",
    "audio_url": "audio",
    "document_url": "a file",
    "file": "a file",
}
_CUT_OFF_REASONS = ("length", "model_length", "max_tokens")
_REFUSED_REASONS = ("content_filter", "refusal", "safety", "sensitive", "recitation")
_FAILED_REASONS = ("error", "abort", "network_error", "insufficient_system_resource")
_DELTA_BYTES = 256  # of memory, beside its text


class ChatReader(Reader):
    """Reads a chat completion that has one choice."""

    def __init__(self, sequencer: Sequencer, request: Json) -> None:
        super().__init__(sequencer, request)
        self._calls = StreamedCalls(sequencer, {tool["function"]["name"] for tool in request.get("tools") or ()})
        self._reasoning: list[Json] = []  # the deltas since the last that had anything else
        self._signed_calls: list[tuple[Part, Json]] = []
        self._reasoning_bytes = 0

    @property
    def kept_bytes(self) -> int:
        return self._reasoning_bytes + self._calls.kept_bytes

    def read_whole(self, body: Any) -> None:
        self._read_sources(body)
        choice = body["choices"][0]
        message = msgspec.to_builtins(choice.message)
        self._read_message(message)
        for call in _calls_in(message):
            checkpoint()
            function = object_at(call, "function")
            part = self.sequencer.begin_call(call.get("id") or "", function.get("name") or "")
            self.sequencer.add_to(part, as_text(function.get("arguments") or ""))
            self.sequencer.end(part)
            self._note_signature(part, call)
        self._read_ending(choice)
        self._read_usage(body.get("usage") or {})
        self._finish()

    def read_event(self, event: ReplyEvent) -> bool:
        if isinstance(event, ChoicesChunk):
            if event.extras:
                self._read_sources(event.extras)
            for choice in event.choices:
                self._read_delta(choice.delta)
                if choice.finish_reason:
                    self._read_ending(choice)
        elif isinstance(event, UsageChunk):
            self._read_usage(event.usage)
        elif isinstance(event, StreamEnd):
            self._finish()
            return True
        return False

    def _read_delta(self, delta: Delta | Json | None) -> None:
        # The builder leaves a delta as a struct only if it has one plain text.
        if isinstance(delta, Delta) and isinstance(delta.content, str) and delta.content and not self._reasoning:
            self.sequencer.add_text("text", delta.content)
            return
        fields: Json = msgspec.to_builtins(delta) or {}
        self._read_message(fields)
        for fragment in _calls_in(fields):
            checkpoint()
            self._note_signature(self._calls.read(fragment), fragment)

    def _read_message(self, message: Json) -> None:
        """Read all of a message or a delta but its calls."""
        reasoning = {field: message[field] for field in chat_reasoning.FIELDS if message.get(field)}
        if reasoning:
            text = _reasoning_text(reasoning)
            self._reasoning.append(reasoning)
            self._reasoning_bytes += _DELTA_BYTES
            is_only_text = reasoning.keys() <= {*chat_reasoning.TEXT_FIELDS}
            if not is_only_text:
                self._reasoning_bytes += footprint_of(reasoning).memory_bytes
            self.sequencer.add_text("reasoning", text)
        if message.get("images"):
            raise untranslatable_output("an image")
        if message.get("audio"):
            raise untranslatable_output("audio")
        self.read_annotations(message.get("annotations"))
        content = message.get("content")
        if content or message.get("refusal") or _calls_in(message):
            self._end_reasoning()
        if isinstance(content, str):
            self.sequencer.add_text("text", content)
        else:
            self._read_content_parts(content or [])
        self.sequencer.add_text("refusal", message.get("refusal") or "")

    def _read_content_parts(self, parts: list[Json]) -> None:
        for part in parts:
            checkpoint()
            part_type = part.get("type") or "text"
            if part_type in ("thinking", "reasoning"):
                text = part.get("thinking") or part.get("text") or part.get("summary")
                self.sequencer.add_text("reasoning", text_of(text))
            elif part_type == "text":
                self.read_annotations(part.get("annotations"))
                self.sequencer.add_text("text", part.get("text") or "")
            elif part_type == "refusal":
                self.sequencer.add_text("refusal", part.get("refusal") or "")
            elif part_type in _MEDIA_PARTS:
                raise untranslatable_output(_MEDIA_PARTS[part_type])

    def _read_sources(self, fields: Json) -> None:
        """Read the pages that a search model lists beside its choices."""
        sources = fields.get("citations") or fields.get("search_results")
        if not isinstance(sources, list):
            return
        self.read_annotations(sources)
        for source in sources:
            checkpoint()
            if isinstance(source, str):
                self.sequencer.cite(Citation(source))

    def _note_signature(self, part: Part, call: Json) -> None:
        fields = {field: call[field] for field in _CALL_SIGNATURE_FIELDS if call.get(field)}
        if fields:
            self._signed_calls.append((part, fields))
            self._reasoning_bytes += footprint_of(fields).memory_bytes

    def _end_reasoning(self) -> None:
        if self._reasoning:
            self.sequencer.end_reasoning(chat_reasoning.join(self._reasoning))
            self._reasoning = []

    def _finish(self) -> None:
        """End the calls, and then give out their signatures, by the ids that the client knows."""
        self._end_reasoning()
        self._calls.finish()
        if self._signed_calls:
            self.sequencer.end_reasoning({"calls": {part.call_id: fields for part, fields in self._signed_calls}})

    def _read_ending(self, choice: Any) -> None:
        reason = (choice.finish_reason or "").lower()
        if reason in _FAILED_REASONS:  # The other dialects can say that only with an error.
            raise incomplete_stream()
        if reason in _CUT_OFF_REASONS:
            self.outcome.ending = "cut off"
        elif reason.startswith(_REFUSED_REASONS):  # Gemini adds its own reason after a colon.
            self.outcome.ending = "refused"
        for stop_string in (choice.stop_reason, choice.matched_stop):  # vLLM's name for it, and SGLang's
            if isinstance(stop_string, str) and stop_string in self.request.get("stop", ()):
                self.outcome.stop_string = stop_string

    def _read_usage(self, usage: Json) -> None:
        counts: Json = msgspec.to_builtins(usage)
        cache_counts = object_at(counts, "prompt_tokens_details")
        self.outcome.usage = Usage.from_totals(
            prompt=count_at(counts, "prompt_tokens"),
            read=count_at(cache_counts, "cached_tokens"),
            written=count_at(cache_counts, "cache_write_tokens"),
            output=count_at(counts, "completion_tokens"),
        )
        self.outcome.reasoning_tokens = count_at(object_at(counts, "completion_tokens_details"), "reasoning_tokens")


def _calls_in(message: Json) -> list[Json]:
    """Return the calls of a message or a delta. Some servers still answer with the legacy `function_call`."""
    if message.get("tool_calls") or not message.get("function_call"):
        return message.get("tool_calls") or []
    return [{"function": message["function_call"]}]


def _reasoning_text(reasoning: Json) -> str:
    """Return the text of some reasoning once, although a provider may give it in several fields."""
    for field in chat_reasoning.TEXT_FIELDS:
        if field in reasoning:
            return str(reasoning[field])
    for field in chat_reasoning.LIST_FIELDS:
        if field in reasoning:
            entries = reasoning[field]
            return "".join(one.get("text") or one.get("summary") or one.get("thinking") or "" for one in entries)
    return ""
