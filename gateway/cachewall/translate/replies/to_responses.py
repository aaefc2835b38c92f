"""Writing a reply of the Responses API."""

from cachewall.dialects.events import ResponsesEvent
from cachewall.dialects.json_values import Json
from cachewall.dialects.responses.fields import ECHOED_KEYS
from cachewall.dialects.responses.reply import DEFAULT_SETTINGS
from cachewall.translate.replies.parts import Outcome, Part, Writer

_INCOMPLETE_REASONS = {"cut off": "max_output_tokens", "refused": "content_filter"}
_ID_PREFIXES = {"text": "msg", "refusal": "msg", "reasoning": "rs", "call": "fc"}


class ResponsesWriter(Writer):
    """Writes a response in which each part is an item. A seal is a reasoning item's `encrypted_content`."""

    _delta_type = ""  # of the open part's events
    _delta_fields: Json

    def whole(self, parts: list[Part], outcome: Outcome) -> Json:
        response = self._response([self._item(part, is_filled=True) for part in parts])
        counts = outcome.usage
        response["usage"] = {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cache_read, "cache_write_tokens": counts.written},
            "output_tokens": counts.output,
            "output_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
            "total_tokens": counts.prompt + counts.output,
        }
        if outcome.ending == "finished":
            return response | {"status": "completed"}
        return response | {
            "status": "incomplete",
            "incomplete_details": {"reason": _INCOMPLETE_REASONS[outcome.ending]},
        }

    def begin(self) -> None:
        response = self._response([])
        self._write("created", response=response)
        self._write("in_progress", response=response)

    def open(self, part: Part) -> None:
        self._write("output_item.added", output_index=part.number, item=self._item(part, is_filled=False))
        position = self._position(part)
        if part.kind in ("text", "refusal"):
            self._write("content_part.added", **position, part=_content_part(part, ""))
        elif part.kind == "reasoning" and part.pieces:
            self._write("reasoning_summary_part.added", **position, part=_content_part(part, ""))
        event_name, _ = _streamed_field(part)
        self._delta_type = f"response.{event_name}.delta"
        self._delta_fields = position
        if part.kind == "text":
            self._delta_fields = position | {"logprobs": []}

    def add(self, part: Part, text: str) -> None:
        self.events.append(ResponsesEvent(self._delta_type, {**self._delta_fields, "delta": text}))

    def close(self, part: Part) -> None:
        text = part.text
        for index, annotation in enumerate(_annotations(part)):
            fields = {"annotation_index": index, "annotation": annotation}
            self._write("output_text.annotation.added", **self._position(part), **fields)
        if part.kind != "reasoning" or part.pieces:
            event_name, field = _streamed_field(part)
            named = {"name": part.tool.name} if field == "arguments" else {}
            self._write(f"{event_name}.done", **self._delta_fields, **named, **{field: text})
        if part.kind in ("text", "refusal"):
            self._write("content_part.done", **self._position(part), part=_content_part(part, text))
        elif part.kind == "reasoning" and part.pieces:
            self._write("reasoning_summary_part.done", **self._position(part), part=_content_part(part, text))
        self._write("output_item.done", output_index=part.number, item=self._item(part, is_filled=True))

    def end(self, parts: list[Part], outcome: Outcome) -> None:
        response = self.whole(parts, outcome)
        self._write(response["status"], response=response)

    def _write(self, event_name: str, **fields: object) -> None:
        self.events.append(ResponsesEvent(f"response.{event_name}", fields))

    def _response(self, output: list[Json]) -> Json:
        request = self.request
        settings = {key: request[key] for key in ECHOED_KEYS if request.get(key) is not None}
        return {
            "id": "resp_" + self.context.id,
            "object": "response",
            "created_at": self.context.created,
            "model": self.context.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": output,
            **DEFAULT_SETTINGS,
            **settings,
            "store": False,
            "usage": None,
        }

    def _item_id(self, part: Part) -> str:
        prefix = "ctc" if part.is_freeform else _ID_PREFIXES[part.kind]
        return f"{prefix}_{self.context.id}_{part.number}"

    def _position(self, part: Part) -> Json:
        position: Json = {"item_id": self._item_id(part), "output_index": part.number}
        if part.kind == "reasoning":
            position["summary_index"] = 0
        elif part.kind != "call":
            position["content_index"] = 0
        return position

    def _item(self, part: Part, *, is_filled: bool) -> Json:
        """Return a part as an item: whole, or as a stream announces it."""
        text = part.text if is_filled else ""
        content = [_content_part(part, text)] if text else []
        item: Json = {"id": self._item_id(part)}
        if part.kind == "reasoning":
            item |= {"type": "reasoning", "summary": content}
            if is_filled:
                item["encrypted_content"] = part.seal
            return item

        item["status"] = "completed" if is_filled else "in_progress"
        if part.kind != "call":
            return item | {"type": "message", "role": "assistant", "content": content}
        item |= {"call_id": part.call_id, "name": part.tool.name}
        if part.tool.namespace:
            item["namespace"] = part.tool.namespace
        if part.is_freeform:
            return item | {"type": "custom_tool_call", "input": text}
        if part.tool.namespace:  # Without this, Codex takes a message to another agent for encrypted.
            item["encrypted_function_args"] = []
        return item | {"type": "function_call", "arguments": text}


def _streamed_field(part: Part) -> tuple[str, str]:
    """Return the name of the events that bring a part's text, and the field that has all of it in the last."""
    if part.kind == "call" and part.is_freeform:
        return "custom_tool_call_input", "input"
    if part.kind == "call":
        return "function_call_arguments", "arguments"
    if part.kind == "reasoning":
        return "reasoning_summary_text", "text"
    if part.kind == "refusal":
        return "refusal", "refusal"
    return "output_text", "text"


def _content_part(part: Part, text: str) -> Json:
    if part.kind == "reasoning":
        return {"type": "summary_text", "text": text}
    if part.kind == "refusal":
        return {"type": "refusal", "refusal": text}
    return {"type": "output_text", "text": text, "annotations": _annotations(part), "logprobs": []}


def _annotations(part: Part) -> list[Json]:
    return [{"type": "url_citation", **citation._asdict()} for citation in part.citations]
