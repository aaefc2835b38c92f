"""Reading a reply of the Messages API."""

from typing import Any, NamedTuple

from cachewall.dialects.events import MessagesEvent, ReplyEvent
from cachewall.dialects.json_values import Json, object_at
from cachewall.dialects.usage import Usage
from cachewall.translate.arguments import as_text
from cachewall.translate.replies.parts import Part
from cachewall.translate.replies.reader import Reader, count_at
from cachewall.translate.replies.sequencer import Sequencer
from cachewall_wire.long_job import checkpoint


class _OpenCall(NamedTuple):
    """A call that has not ended."""

    part: Part
    opening_input: Json  # of its block's start, which counts only if no delta follows


class MessagesReader(Reader):
    """Reads a message. Its indexes are taken as hints, as `MessageAssembler` takes them."""

    def __init__(self, sequencer: Sequencer, request: Json) -> None:
        super().__init__(sequencer, request)
        self._calls: dict[int, _OpenCall] = {}  # by index
        self._thinking: list[str] | None = None  # the pieces of the thinking block that has not stopped
        self._signature = ""
        self._latest_call: Part | None = None
        self._stopped_index: int | None = None  # of a call that has stopped, and whose arguments may yet come

    def read_whole(self, body: Any) -> None:
        self._read_message(body)
        self._finish()

    def read_event(self, event: ReplyEvent) -> bool:
        if not isinstance(event, MessagesEvent):
            return False
        body = event.body
        if body["type"] == "content_block_delta":
            self._read_delta(body["index"], object_at(body, "delta"))
        elif body["type"] == "content_block_start":
            self._start(body["index"], object_at(body, "content_block"))
        elif body["type"] == "content_block_stop":
            self._stop(body["index"])
        elif body["type"] == "message_start":
            self._read_message(body["message"])
        elif body["type"] == "message_delta":
            self._read_outcome(body["delta"], body["usage"])
        elif body["type"] == "message_stop":
            self._finish()
            return True
        return False

    def _read_message(self, message: Json) -> None:
        for index, block in enumerate(message["content"]):
            checkpoint()
            self._start(index, block)
            self._stop(index)
        self._read_outcome(message, message["usage"])

    def _start(self, index: int, block: Json) -> None:
        self._end_thinking()
        if self._stopped_index is not None:
            self._end_call(self._stopped_index)
            self._stopped_index = None
        block_type = block.get("type")
        if block_type == "text":
            self.sequencer.add_text("text", block.get("text") or "")
        elif block_type == "thinking":
            self._signature = block.get("signature") or ""
            self._add_thinking(block.get("thinking") or "")
        elif block_type == "redacted_thinking":
            self.sequencer.end_reasoning({"type": block_type, "data": block.get("data")})
        elif block_type == "tool_use":
            if index in self._calls and self._calls[index].part.call_id == block.get("id"):
                return  # Its start is repeated.
            self._end_call(index)
            self._latest_call = self.sequencer.begin_call(block.get("id") or "", block.get("name") or "")
            self._calls[index] = _OpenCall(self._latest_call, block.get("input") or {})

    def _read_delta(self, index: int, delta: Json) -> None:
        delta_type = delta.get("type")
        if delta_type == "text_delta":
            self._end_thinking()
            self.sequencer.add_text("text", delta["text"])
        elif delta_type == "thinking_delta":
            self._add_thinking(delta["thinking"])
        elif delta_type == "signature_delta":
            self._signature = delta.get("signature") or ""
        elif delta_type == "input_json_delta" and self._latest_call:
            part = self._calls[index].part if index in self._calls else self._latest_call
            self.sequencer.add_to(part, delta["partial_json"])

    def _stop(self, index: int) -> None:
        self._end_thinking()
        if index in self._calls and not self._calls[index].part.pieces:
            self._stopped_index = index
        else:
            self._end_call(index)

    def _finish(self) -> None:
        self._end_thinking()
        for index in list(self._calls):
            checkpoint()
            self._end_call(index)

    def _end_call(self, index: int) -> None:
        if index in self._calls:
            part, opening_input = self._calls.pop(index)
            if not part.pieces:
                self.sequencer.add_to(part, as_text(opening_input))
            self.sequencer.end(part)

    def _add_thinking(self, text: str) -> None:
        if self._thinking is None:
            self._thinking = []
        self._thinking.append(text)
        self.sequencer.add_text("reasoning", text)

    def _end_thinking(self) -> None:
        if self._thinking is None:
            return
        block = {"type": "thinking", "thinking": "".join(self._thinking), "signature": self._signature}
        self.sequencer.end_reasoning(block)
        self._thinking = None
        self._signature = ""

    def _read_outcome(self, outcome: Json, usage: Json) -> None:
        stop_reason = outcome.get("stop_reason")
        if stop_reason in ("max_tokens", "model_context_window_exceeded"):
            self.outcome.ending = "cut off"
        elif stop_reason == "refusal":
            self.outcome.ending = "refused"
        self.outcome.usage = Usage(
            uncached=count_at(usage, "input_tokens"),
            cache_read=count_at(usage, "cache_read_input_tokens"),
            cache_write=count_at(usage, "cache_creation_input_tokens"),
            output=count_at(usage, "output_tokens"),
        )
        self.outcome.reasoning_tokens = getattr(usage.get("output_tokens_details"), "thinking_tokens", 0)
