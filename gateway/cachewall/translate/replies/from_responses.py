"""Reading a reply of the Responses API."""

from sys import getsizeof
from typing import Any

from cachewall.dialects.events import ReplyEvent, ResponsesEvent
from cachewall.dialects.json_values import Json, object_at, text_of
from cachewall.dialects.responses.reply import CLOSING_EVENT_TYPES
from cachewall.dialects.usage import Usage
from cachewall.translate.arguments import as_text
from cachewall.translate.replies.parts import Part, PartKind
from cachewall.translate.replies.reader import Reader, count_at, untranslatable_output
from cachewall.translate.replies.response_items import Item, ItemKind, Items, Labels
from cachewall.translate.replies.sequencer import Sequencer
from cachewall_wire.long_job import checkpoint

_KIND_BY_ITEM_TYPE: dict[str, ItemKind] = {
    "message": "message",
    "reasoning": "reasoning",
    "function_call": "call",
    "custom_tool_call": "call",
}
_KINDS_BY_DELTA_EVENT: dict[str, tuple[ItemKind, PartKind]] = {
    "response.output_text.delta": ("message", "text"),
    "response.refusal.delta": ("message", "refusal"),
    "response.reasoning_summary_text.delta": ("reasoning", "reasoning"),
    "response.reasoning_text.delta": ("reasoning", "reasoning"),
    "response.function_call_arguments.delta": ("call", "call"),
    "response.custom_tool_call_input.delta": ("call", "call"),
}
_SUMMARY_SEPARATOR = "\n\n"


class ResponsesReader(Reader):
    """Reads a response. What its deltas left out is taken from the events that repeat a text or an item whole."""

    def __init__(self, sequencer: Sequencer, request: Json) -> None:
        super().__init__(sequencer, request)
        self._items = Items()
        self._announced_bytes = 0

    @property
    def kept_bytes(self) -> int:
        return self._items.memory_bytes + self._announced_bytes

    def read_whole(self, body: Any) -> None:
        output = [(labels, entry) for entry in body["output"] or () if (labels := _labels_of(entry))]
        items = self._items.match_output([labels for labels, _ in output])
        for item, (_, entry) in zip(items, output, strict=True):
            checkpoint()
            self._read_item(item, entry)
        for item in self._items.all:
            checkpoint()
            if item.call and not item.is_done:
                self._add_rest_of_call(item.call, item.announced_arguments)
        self._read_outcome(body)

    def read_event(self, event: ReplyEvent) -> bool:
        if not isinstance(event, ResponsesEvent):
            return False
        fields = event.fields
        if event.type in _KINDS_BY_DELTA_EVENT and isinstance(fields.get("delta"), str):
            self._read_delta(event.type, fields)
        elif event.type == "response.output_item.added":
            self._read_announcement(object_at(fields, "item"), fields.get("output_index"))
        elif event.type == "response.output_item.done":
            entry = object_at(fields, "item")
            if labels := _labels_of(entry, fields.get("output_index")):
                self._read_item(self._items.find(labels), entry)
        elif event.type == "response.output_text.done":
            self._add_rest_of_message(self._item_of("message", fields), [("text", fields.get("text") or "")])
        elif event.type == "response.function_call_arguments.done":
            call = self._call_of(self._item_of("call", fields))
            self._add_rest_of_call(call, as_text(fields.get("arguments") or ""))
        elif event.type in CLOSING_EVENT_TYPES:
            self.read_whole(fields["response"])
            return True
        return False

    def _item_of(self, kind: ItemKind, fields: Json) -> Item:
        return self._items.find(Labels(kind, fields.get("item_id"), None, fields.get("output_index")))

    def _read_announcement(self, entry: Json, position: int | None) -> None:
        labels = _labels_of(entry, position)
        if labels is None:
            return
        item = self._items.find(labels, is_announcement=True)
        if item.kind == "call":
            self._name_call(self._call_of(item), entry)
            item.announced_arguments = _arguments_of(entry)
            self._announced_bytes += getsizeof(item.announced_arguments)

    def _read_delta(self, event_type: str, fields: Json) -> None:
        item_kind, part_kind = _KINDS_BY_DELTA_EVENT[event_type]
        text = fields["delta"]
        if not text:
            return
        item = self._item_of(item_kind, fields)
        if item_kind == "call":
            self.sequencer.add_to(self._call_of(item), text)
            return
        summary_index = fields.get("summary_index") or 0
        if item.pieces and summary_index != item.summary_index:
            self.sequencer.add_text(part_kind, _SUMMARY_SEPARATOR)
        item.summary_index = summary_index
        item.pieces.append(text)
        self.sequencer.add_text(part_kind, text)

    def _read_item(self, item: Item, entry: Json) -> None:
        """Read a whole item, but for what has been read of it."""
        if item.is_done:
            return
        item.is_done = True
        if item.kind == "call":
            call = self._call_of(item)
            self._name_call(call, entry)
            self._add_rest_of_call(call, _arguments_of(entry) or item.announced_arguments)
            self.sequencer.end(call)
        elif item.kind == "reasoning":
            self._read_reasoning(entry, has_text=bool(item.pieces))
        else:
            self._read_message(item, entry.get("content") or [])

    def _call_of(self, item: Item) -> Part:
        if item.call is None:
            item.call = self.sequencer.begin_call()
        return item.call

    def _name_call(self, call: Part, entry: Json) -> None:
        if not call.is_opened:
            call.call_id = entry.get("call_id") or call.call_id
            call.upstream_name = entry.get("name") or call.upstream_name
            call.has_plain_input = entry["type"] == "custom_tool_call"

    def _add_rest_of_call(self, call: Part, arguments: str) -> None:
        streamed = call.text
        if not call.is_opened and arguments:  # The client has had none of it, so the whole can stand for the pieces.
            call.pieces = []
            self.sequencer.add_to(call, arguments)
        elif arguments.startswith(streamed) and not call.is_closed:
            self.sequencer.add_to(call, arguments[len(streamed) :])

    def _read_message(self, item: Item, content: str | list[Json]) -> None:
        if isinstance(content, str):
            content = [{"text": content}]
        texts: list[tuple[PartKind, str]] = []
        for part in content:
            checkpoint()
            if part.get("type") == "refusal":
                texts.append(("refusal", part.get("refusal") or ""))
            else:
                texts.append(("text", text_of([part])))
                self.read_annotations(part.get("annotations"))
        self._add_rest_of_message(item, texts)
        self.sequencer.end_text()

    def _add_rest_of_message(self, item: Item, texts: list[tuple[PartKind, str]]) -> None:
        """Add what a message's whole texts have beyond its deltas."""
        streamed = "".join(item.pieces)
        if not "".join(text for _, text in texts).startswith(streamed):
            return
        characters_to_skip = len(streamed)
        for kind, text in texts:
            checkpoint()
            rest = text[characters_to_skip:]
            characters_to_skip = max(0, characters_to_skip - len(text))
            if rest:
                item.pieces.append(rest)
                self.sequencer.add_text(kind, rest)

    def _read_reasoning(self, entry: Json, *, has_text: bool) -> None:
        if not has_text:
            summaries = [text_of([part]) for part in entry.get("summary") or ()]
            text = _SUMMARY_SEPARATOR.join(filter(None, summaries)) or text_of(entry.get("content"))
            self.sequencer.add_text("reasoning", text)
        # It goes back without its id, since nothing is stored. A summary alone would mean nothing to the upstream.
        state = {key: entry[key] for key in ("content", "encrypted_content", "signature", "format") if entry.get(key)}
        if state:
            state = {"type": "reasoning", "summary": entry.get("summary") or [], **state}
        self.sequencer.end_reasoning(state)

    def _read_outcome(self, response: Json) -> None:
        if response.get("status") == "incomplete":
            is_filtered = object_at(response, "incomplete_details").get("reason") == "content_filter"
            self.outcome.ending = "refused" if is_filtered else "cut off"
        usage = object_at(response, "usage")
        cache_counts = object_at(usage, "input_tokens_details")
        self.outcome.usage = Usage.from_totals(
            prompt=count_at(usage, "input_tokens"),
            read=count_at(cache_counts, "cached_tokens"),
            written=count_at(cache_counts, "cache_write_tokens"),
            output=count_at(usage, "output_tokens"),
        )
        self.outcome.reasoning_tokens = count_at(object_at(usage, "output_tokens_details"), "reasoning_tokens")


def _labels_of(entry: Json, position: int | None = None) -> Labels | None:
    """Return the labels of an output item, or None if it only records what the provider did by itself."""
    checkpoint()
    item_type = entry.get("type") or "message"
    if item_type == "image_generation_call":
        raise untranslatable_output("an image")
    if item_type not in _KIND_BY_ITEM_TYPE:
        return None
    return Labels(_KIND_BY_ITEM_TYPE[item_type], entry.get("id"), entry.get("call_id"), position)


def _arguments_of(entry: Json) -> str:
    return as_text(entry.get("arguments") or entry.get("input") or "")
