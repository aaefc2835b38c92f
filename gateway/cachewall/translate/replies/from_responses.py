"""Reading a reply of the Responses API."""

from collections.abc import Hashable
from typing import Any

from msgspec import Struct

from cachewall.dialects.events import ReplyEvent, ResponsesEvent
from cachewall.dialects.json_values import Json, object_at, text_of
from cachewall.dialects.responses.reply import CLOSING_EVENT_TYPES
from cachewall.dialects.usage import Usage
from cachewall.translate.arguments import as_text
from cachewall.translate.replies.parts import Part, PartKind
from cachewall.translate.replies.reader import Reader, tokens_at
from cachewall.translate.replies.sequencer import Sequencer
from cachewall_wire.long_job import checkpoint

_CALL_TYPES = ("function_call", "custom_tool_call")
_KIND_BY_DELTA_EVENT: dict[str, PartKind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "refusal",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.function_call_arguments.delta": "call",
    "response.custom_tool_call_input.delta": "call",
}
_SUMMARY_SEPARATOR = "\n\n"
_ITEM_BYTES = 512  # of memory


class _Item(Struct):
    """How much has been read of one output item."""

    has_text: bool = False
    is_done: bool = False
    summary_index: int = 0
    call: Part | None = None


class ResponsesReader(Reader):
    """Reads a response. What its deltas left out is taken from the events that repeat an item whole."""

    def __init__(self, sequencer: Sequencer, request: Json) -> None:
        super().__init__(sequencer, request)
        self._items: dict[Hashable, _Item] = {}  # each by its id, and by its index
        self._latest = _Item()

    def read_whole(self, body: Any) -> None:
        for index, item in enumerate(body["output"] or ()):
            checkpoint()
            self._read_item(self._find(item.get("id"), index), item)
        self._read_outcome(body)

    def read_event(self, event: ReplyEvent) -> bool:
        if not isinstance(event, ResponsesEvent):
            return False
        fields = event.fields
        if event.type in _KIND_BY_DELTA_EVENT and isinstance(fields.get("delta"), str):
            self._read_delta(_KIND_BY_DELTA_EVENT[event.type], fields)
        elif event.type == "response.output_item.added":
            item = object_at(fields, "item")
            progress = self._find(item.get("id"), fields.get("output_index"), is_new=True)
            if item.get("type") in _CALL_TYPES:
                self._call_of(progress, item)
        elif event.type == "response.output_item.done":
            item = object_at(fields, "item")
            self._read_item(self._find(item.get("id"), fields.get("output_index")), item)
        elif event.type in CLOSING_EVENT_TYPES:
            self.read_whole(fields["response"])
            return True
        return False

    def _find(self, item_id: str | None, index: int | None, *, is_new: bool = False) -> _Item:
        """Return what is known of the item that has this id or, failing that, this index."""
        progress = self._items.get(item_id)
        if progress is None and not is_new:
            progress = self._items.get(index)
            if index is None and not self._latest.is_done:
                progress = self._latest
        if progress is None:
            progress = _Item()
            self.kept_bytes += _ITEM_BYTES
        for key in (item_id, index):
            if key is not None and (is_new or key not in self._items):
                self._items[key] = progress
        self._latest = progress
        return progress

    def _read_delta(self, kind: PartKind, fields: Json) -> None:
        progress = self._find(fields.get("item_id"), fields.get("output_index"))
        text = fields["delta"]
        if kind == "call":
            if progress.call:  # Else the event that ends the item will have its name and all of this.
                self.sequencer.add_to(progress.call, text)
            return
        summary_index = fields.get("summary_index") or 0
        if text and progress.has_text and summary_index != progress.summary_index:
            self.sequencer.add_text(kind, _SUMMARY_SEPARATOR)
        if text:
            progress.has_text = True
            progress.summary_index = summary_index
        self.sequencer.add_text(kind, text)

    def _call_of(self, progress: _Item, item: Json) -> Part:
        if progress.call is None:
            progress.call = self.sequencer.begin_call()
            progress.call.has_plain_input = item["type"] == "custom_tool_call"
        if not progress.call.tool.name:  # It has not been opened.
            progress.call.call_id = item.get("call_id") or ""
            progress.call.upstream_name = item.get("name") or ""
        return progress.call

    def _read_item(self, progress: _Item, item: Json) -> None:
        """Read a whole item, but for what has been read of it."""
        if progress.is_done:
            return
        progress.is_done = True
        if item.get("type") in _CALL_TYPES:
            call = self._call_of(progress, item)
            if not call.pieces:
                self.sequencer.add_to(call, as_text(item.get("arguments") or item.get("input") or ""))
            self.sequencer.end(call)
        elif item.get("type") == "reasoning":
            self._read_reasoning(item, has_text=progress.has_text)
        elif (item.get("type") or "message") == "message":
            if not progress.has_text:
                self._read_content(item.get("content") or [])
            self.sequencer.end_text()

    def _read_content(self, content: str | list[Json]) -> None:
        if isinstance(content, str):
            self.sequencer.add_text("text", content)
            return
        for part in content:
            checkpoint()
            if part.get("type") == "refusal":
                self.sequencer.add_text("refusal", part.get("refusal") or "")
            else:
                self.sequencer.add_text("text", text_of([part]))

    def _read_reasoning(self, item: Json, *, has_text: bool) -> None:
        if not has_text:
            summaries = [text_of([part]) for part in item.get("summary") or ()]
            text = _SUMMARY_SEPARATOR.join(filter(None, summaries)) or text_of(item.get("content"))
            self.sequencer.add_text("reasoning", text)
        # It goes back without its id, since nothing is stored. A summary alone would mean nothing to the upstream.
        state = {key: item[key] for key in ("content", "encrypted_content", "signature", "format") if item.get(key)}
        if state:
            state = {"type": "reasoning", "summary": item.get("summary") or [], **state}
        self.sequencer.end_reasoning(state)

    def _read_outcome(self, response: Json) -> None:
        if response.get("status") == "incomplete":
            is_filtered = object_at(response, "incomplete_details").get("reason") == "content_filter"
            self.outcome.ending = "refused" if is_filtered else "cut off"
        usage = object_at(response, "usage")
        cache_counts = object_at(usage, "input_tokens_details")
        self.outcome.usage = Usage.from_totals(
            prompt=tokens_at(usage, "input_tokens"),
            read=tokens_at(cache_counts, "cached_tokens"),
            written=tokens_at(cache_counts, "cache_write_tokens"),
            output=tokens_at(usage, "output_tokens"),
        )
        self.outcome.reasoning_tokens = tokens_at(object_at(usage, "output_tokens_details"), "reasoning_tokens")
