"""Writing a reply of Chat Completions."""

from cachewall.dialects.choices.reply import reply_heading
from cachewall.dialects.events import ChoicesChunk, StreamEnd, UsageChunk
from cachewall.dialects.json_values import Json, object_at
from cachewall.translate.replies.parts import Outcome, Part, Writer, has_call
from cachewall_wire.long_job import checkpoint

_FIELD_BY_KIND = {"text": "content", "refusal": "refusal", "reasoning": "reasoning_content"}


class ChatWriter(Writer):
    """Writes one choice. A seal goes in `reasoning_details`, which a client may send back with the message."""

    _calls = 0  # that have been closed
    _seals = 0

    def whole(self, parts: list[Part], outcome: Outcome) -> Json:
        message: Json = {"role": "assistant", "content": None if parts else ""}
        for kind, field in _FIELD_BY_KIND.items():
            text = "".join(part.text for part in parts if part.kind == kind)
            if text:
                message[field] = text
        seals = [part.seal for part in parts if part.kind == "reasoning"]
        if seals:
            message["reasoning_details"] = [_detail(seal, index) for index, seal in enumerate(seals)]
        if annotations := _annotations(parts):
            message["annotations"] = annotations
        if has_call(parts):
            message["tool_calls"] = [_call(part, part.text) for part in parts if part.kind == "call"]
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(parts, outcome)}
        heading = reply_heading(self.context, "chatcmpl-", "chat.completion")
        return heading | {"choices": [choice], "usage": self._usage(outcome)}

    def begin(self) -> None:
        self._write({"role": "assistant"})

    def open(self, part: Part) -> None:
        if part.kind == "call":
            self._write({"tool_calls": [{"index": self._calls, **_call(part, "")}]})

    def add(self, part: Part, text: str) -> None:
        if part.kind != "call":
            self._write({_FIELD_BY_KIND[part.kind]: text})
        elif part.is_freeform:
            self._write({"tool_calls": [{"index": self._calls, "custom": {"input": text}}]})
        else:
            self._write({"tool_calls": [{"index": self._calls, "function": {"arguments": text}}]})

    def close(self, part: Part) -> None:
        if part.kind == "call":
            self._calls += 1
        elif part.kind == "reasoning":
            self._write({"reasoning_details": [_detail(part.seal, self._seals)]})
            self._seals += 1

    def end(self, parts: list[Part], outcome: Outcome) -> None:
        if annotations := _annotations(parts):  # in one delta, since OpenAI's SDK cannot join two such lists
            self._write({"annotations": annotations})
        self._write({}, _finish_reason(parts, outcome))
        if object_at(self.request, "stream_options").get("include_usage"):
            self.events.append(UsageChunk(self._usage(outcome)))
        self.events.append(StreamEnd())

    def _write(self, delta: Json, finish_reason: str | None = None) -> None:
        self.events.append(ChoicesChunk([{"index": 0, "delta": delta, "finish_reason": finish_reason}]))

    def _usage(self, outcome: Outcome) -> Json:
        counts = outcome.usage
        usage: Json = {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.output,
            "total_tokens": counts.prompt + counts.output,
        }
        if self.context.show_cache:
            usage["prompt_tokens_details"] = {"cached_tokens": counts.cache_read}
        if outcome.reasoning_tokens:
            usage["completion_tokens_details"] = {"reasoning_tokens": outcome.reasoning_tokens}
        return usage


def _annotations(parts: list[Part]) -> list[Json]:
    """Return the citations, with their positions in the one text that the parts are joined to."""
    annotations = []
    offset = 0
    for part in parts:
        for citation in part.citations:
            checkpoint()
            position = {"start_index": offset + citation.start_index, "end_index": offset + citation.end_index}
            annotations.append({"type": "url_citation", "url_citation": citation._asdict() | position})
        if part.kind == "text":
            offset += sum(map(len, part.pieces))
    return annotations


def _detail(seal: str, index: int) -> Json:
    return {"type": "reasoning.encrypted", "index": index, "data": seal}


def _call(part: Part, text: str) -> Json:
    if part.is_freeform:
        return {"id": part.call_id, "type": "custom", "custom": {"name": part.tool.name, "input": text}}
    return {"id": part.call_id, "type": "function", "function": {"name": part.tool.name, "arguments": text}}


def _finish_reason(parts: list[Part], outcome: Outcome) -> str:
    if outcome.ending == "cut off":
        return "length"
    if outcome.ending == "refused":
        return "content_filter"
    return "tool_calls" if has_call(parts) else "stop"
