"""Writing a reply of the Messages API."""

from cachewall.dialects.events import MessagesEvent
from cachewall.dialects.json_values import Json
from cachewall.dialects.usage import Usage
from cachewall.translate.arguments import as_object
from cachewall.translate.replies.parts import Outcome, Part, Writer, has_call
from cachewall.translate.tool_names import id_for_messages_client


class MessagesWriter(Writer):
    """Writes a message. A seal is a thinking block's signature, or a redacted block if the reasoning has no text."""

    def whole(self, parts: list[Part], outcome: Outcome) -> Json:
        content = [_block(part, is_filled=True) for part in parts]
        return self._message(content, _stop_fields(parts, outcome), outcome.usage)

    def begin(self) -> None:
        # The upstream's count comes last, and a client that saw none here would take its context for empty.
        no_stop = {"stop_reason": None, "stop_sequence": None}
        self._write("message_start", message=self._message([], no_stop, Usage(uncached=self.prompt_tokens)))

    def open(self, part: Part) -> None:
        self._write("content_block_start", index=part.number, content_block=_block(part, is_filled=False))

    def add(self, part: Part, text: str) -> None:
        if part.kind == "call":
            delta = {"type": "input_json_delta", "partial_json": text}
        elif part.kind == "reasoning":
            delta = {"type": "thinking_delta", "thinking": text}
        else:
            delta = {"type": "text_delta", "text": text}
        self.events.append(MessagesEvent({"type": "content_block_delta", "index": part.number, "delta": delta}))

    def close(self, part: Part) -> None:
        if part.kind == "reasoning" and part.pieces:
            delta = {"type": "signature_delta", "signature": part.seal}
            self._write("content_block_delta", index=part.number, delta=delta)
        self._write("content_block_stop", index=part.number)

    def end(self, parts: list[Part], outcome: Outcome) -> None:
        self._write("message_delta", delta=_stop_fields(parts, outcome), usage=_usage(outcome.usage))
        self._write("message_stop")

    def _write(self, event_type: str, **fields: object) -> None:
        self.events.append(MessagesEvent({"type": event_type, **fields}))

    def _message(self, content: list[Json], stop_fields: Json, usage: Usage) -> Json:
        heading = {"id": "msg_" + self.context.id, "type": "message", "role": "assistant", "model": self.context.model}
        return {**heading, "content": content, **stop_fields, "usage": _usage(usage)}


def _block(part: Part, *, is_filled: bool) -> Json:
    """Return a part as a block: whole, or as a stream starts it."""
    text = part.text if is_filled else ""
    if part.kind == "call":
        call_id = id_for_messages_client(part.call_id)
        return {"type": "tool_use", "id": call_id, "name": part.tool.name, "input": as_object(text)}
    if part.kind != "reasoning":
        return {"type": "text", "text": text}
    if not part.pieces:
        return {"type": "redacted_thinking", "data": part.seal}
    return {"type": "thinking", "thinking": text, "signature": part.seal if is_filled else ""}


def _stop_fields(parts: list[Part], outcome: Outcome) -> Json:
    if outcome.ending == "cut off":
        reason = "max_tokens"
    elif outcome.ending == "refused" or any(part.kind == "refusal" for part in parts):
        reason = "refusal"
    elif has_call(parts):
        reason = "tool_use"
    elif outcome.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": outcome.stop_string}
    else:
        reason = "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(counts: Usage) -> Json:
    return {
        "input_tokens": counts.uncached,
        "cache_creation_input_tokens": counts.written,
        "cache_read_input_tokens": counts.cache_read,
        "output_tokens": counts.output,
    }
