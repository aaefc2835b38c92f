"""Writing a reply of the Messages API."""

from cachewall.dialects.events import MessagesEvent
from cachewall.dialects.json_values import Json
from cachewall.dialects.usage import Usage
from cachewall.translate.arguments import as_object, as_text
from cachewall.translate.reasoning_seal import EMPTY_SEAL
from cachewall.translate.replies.parts import Outcome, Part, Writer, has_call
from cachewall.translate.tool_names import id_for_messages_client

_MAX_CITED_CHARACTERS = 150  # as Anthropic has it


class MessagesWriter(Writer):
    """Writes a message. A seal is a thinking block's signature, or a redacted block if the reasoning has no text."""

    # Whether the open call's arguments start as an object, or None while they are blank. The SDKs take nothing else, so
    # any other arguments wait for the call's end.
    _has_object: bool | None = None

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
            if self._has_object is None and not text.isspace():
                self._has_object = text.lstrip().startswith("{")
            if not self._has_object:
                return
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
        elif part.kind == "call" and not self._has_object:
            delta = {"type": "input_json_delta", "partial_json": as_text(as_object(part.text))}
            self._write("content_block_delta", index=part.number, delta=delta)
        self._has_object = None
        for citation in _citations(part):
            self._write(
                "content_block_delta", index=part.number, delta={"type": "citations_delta", "citation": citation}
            )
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
    if part.citations:
        return {"type": "text", "text": text, "citations": _citations(part)}
    if part.kind != "reasoning":
        return {"type": "text", "text": text}
    if not part.pieces:
        return {"type": "redacted_thinking", "data": part.seal}
    return {"type": "thinking", "thinking": text, "signature": part.seal if is_filled else ""}


def _citations(part: Part) -> list[Json]:
    """Return a text's citations. The seal in each keeps it from being sent back to Anthropic, which would refuse it."""
    text = part.text if part.citations else ""
    return [
        {
            "type": "web_search_result_location",
            "url": url,
            "title": title or None,
            "cited_text": text[start : min(end, start + _MAX_CITED_CHARACTERS)],
            "encrypted_index": EMPTY_SEAL,
        }
        for url, title, start, end in part.citations
    ]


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
