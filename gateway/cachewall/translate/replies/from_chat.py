"""Reading a reply of Chat Completions."""

from typing import Any

import msgspec

from cachewall.dialects.chat.structs import Delta
from cachewall.dialects.chat.tool_calls import ToolCalls
from cachewall.dialects.events import ChoicesChunk, ReplyEvent, StreamEnd, UsageChunk
from cachewall.dialects.json_values import Json, object_at, text_of
from cachewall.dialects.usage import Usage
from cachewall.translate import chat_reasoning
from cachewall.translate.arguments import as_text
from cachewall.translate.replies.parts import Part
from cachewall.translate.replies.reader import Reader, tokens_at
from cachewall.translate.replies.sequencer import Sequencer
from cachewall_wire.large_json.footprint import footprint_of
from cachewall_wire.long_job import checkpoint

_CALL_SIGNATURE_FIELDS = ("extra_content", "provider_specific_fields")
_DELTA_BYTES = 256  # of memory, beside its text


class ChatReader(Reader):
    """Reads a chat completion that has one choice."""

    def __init__(self, sequencer: Sequencer, request: Json) -> None:
        super().__init__(sequencer, request)
        self._calls = ToolCalls({tool["function"]["name"] for tool in request.get("tools") or ()})
        self._call_parts: list[Part] = []  # by the calls' numbers
        self._restarted: set[int] = set()  # the calls whose arguments were given a second time
        self._reasoning: list[Json] = []  # the deltas since the last that had anything else
        self._signed_calls: list[tuple[Part, Json]] = []

    def read_whole(self, body: Any) -> None:
        choice = body["choices"][0]
        message = msgspec.to_builtins(choice.message)
        self._read_message(message)
        for call in message.get("tool_calls") or ():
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
        for fragment in fields.get("tool_calls") or ():
            checkpoint()
            self._read_fragment(fragment)

    def _read_message(self, message: Json) -> None:
        """Read all of a message or a delta but its calls."""
        reasoning = {field: message[field] for field in chat_reasoning.FIELDS if message.get(field)}
        if reasoning:
            text = _reasoning_text(reasoning)
            self._reasoning.append(reasoning)
            is_only_text = reasoning.keys() <= {*chat_reasoning.TEXT_FIELDS}
            self.kept_bytes += _DELTA_BYTES + (0 if is_only_text else footprint_of(reasoning).memory_bytes)
            self.sequencer.add_text("reasoning", text)
        content = message.get("content")
        if content or message.get("refusal") or message.get("tool_calls"):
            self._end_reasoning()
        if isinstance(content, str):
            self.sequencer.add_text("text", content)
        else:
            self._read_content_parts(content or [])
        self.sequencer.add_text("refusal", message.get("refusal") or "")

    def _read_content_parts(self, parts: list[Json]) -> None:
        for part in parts:
            checkpoint()
            if part.get("type") == "thinking":
                self.sequencer.add_text("reasoning", text_of(part.get("thinking")))
            elif part.get("type") in (None, "text"):
                self.sequencer.add_text("text", part.get("text") or "")

    def _read_fragment(self, fragment: Json) -> None:
        call = self._calls.place(fragment)
        if call.number == len(self._call_parts):
            self._end_complete_call()
            self._call_parts.append(self.sequencer.begin_call())
        part = self._call_parts[call.number]
        if not part.tool.name:  # It has not been opened.
            part.call_id, part.upstream_name = call.id, call.name
        self._note_signature(part, fragment)

        if call.began_again and call.number not in self._restarted:
            if part.pieces != ["{}"]:
                return  # It only repeats them whole.
            self._restarted.add(call.number)
            part.pieces = []
        self.sequencer.add_to(part, as_text(object_at(fragment, "function").get("arguments") or ""))

    def _end_complete_call(self) -> None:
        """End the call before a new one, if its arguments are whole. Else more of them may yet come."""
        if self._call_parts and self._calls.calls[len(self._call_parts) - 1].arguments.is_complete:
            self.sequencer.end(self._call_parts[-1])

    def _note_signature(self, part: Part, call: Json) -> None:
        fields = {field: call[field] for field in _CALL_SIGNATURE_FIELDS if call.get(field)}
        if fields:
            self._signed_calls.append((part, fields))
            self.kept_bytes += footprint_of(fields).memory_bytes

    def _end_reasoning(self) -> None:
        if self._reasoning:
            self.sequencer.end_reasoning(chat_reasoning.join(self._reasoning))
            self._reasoning = []

    def _finish(self) -> None:
        """End the calls, and then give out their signatures, by the ids that the client knows."""
        self._end_reasoning()
        for part in self._call_parts:
            self.sequencer.end(part)
        if self._signed_calls:
            self.sequencer.end_reasoning({"calls": {part.call_id: fields for part, fields in self._signed_calls}})

    def _read_ending(self, choice: Any) -> None:
        if choice.finish_reason in ("length", "model_length"):
            self.outcome.ending = "cut off"
        elif choice.finish_reason == "content_filter":
            self.outcome.ending = "refused"
        for stop_string in (choice.stop_reason, choice.matched_stop):  # vLLM's name for it, and SGLang's
            if isinstance(stop_string, str) and stop_string in self.request.get("stop", ()):
                self.outcome.stop_string = stop_string

    def _read_usage(self, usage: Json) -> None:
        counts: Json = msgspec.to_builtins(usage)
        self.outcome.usage = Usage.from_totals(
            prompt=tokens_at(counts, "prompt_tokens"),
            read=tokens_at(object_at(counts, "prompt_tokens_details"), "cached_tokens"),
            written=0,
            output=tokens_at(counts, "completion_tokens"),
        )
        self.outcome.reasoning_tokens = tokens_at(object_at(counts, "completion_tokens_details"), "reasoning_tokens")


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
