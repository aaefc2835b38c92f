"""Putting a whole message together from the rebuilt events of its stream."""

from collections import defaultdict
from contextlib import suppress
from sys import getsizeof

import msgspec

from cachewall.dialects.json_values import Json, list_at, object_at, without
from cachewall_wire.large_json.decode import decode_json
from cachewall_wire.large_json.footprint import footprint_of
from cachewall_wire.long_job import checkpoint

# The types of delta that bring the next piece of a text, each with the field that holds the piece.
TEXT_FIELD_BY_DELTA_TYPE = {"text_delta": "text", "input_json_delta": "partial_json", "thinking_delta": "thinking"}

# The kind of block that each type of delta belongs in. Every type of tool call is of the kind `tool_use`.
_KIND_BY_DELTA_TYPE = {
    "text_delta": "text",
    "citations_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "thinking",
    "input_json_delta": "tool_use",
}
_TEXT_PIECE_BYTES = 128  # for its place, which may be in a new list


class _Block:
    """One content block, and the pieces that its deltas have brought."""

    def __init__(self, started: Json) -> None:
        self.fields = dict(started)
        self.text_pieces: dict[str, list[str]] = defaultdict(list)  # by field
        self.citations: list[Json] = []
        self.is_open = True
        self.is_incomplete = False  # The reply stopped inside it, so a whole message leaves it out of `content`.

    @property
    def kind(self) -> str:
        block_type = str(self.fields.get("type"))
        return "tool_use" if block_type.endswith("tool_use") else block_type

    def is_started_again_by(self, started: Json) -> bool:
        """Return whether a `content_block_start` at this block's index only repeats its own."""
        return self.is_open and all(started.get(key) == self.fields.get(key) for key in ("type", "id", "name"))

    def add(self, delta: Json) -> None:
        text_field = TEXT_FIELD_BY_DELTA_TYPE.get(delta["type"])
        if text_field:
            self.text_pieces[text_field].append(delta[text_field])
        elif "citation" in delta:
            self.citations.append(delta["citation"])
        elif delta["type"] in ("signature_delta", "compaction_delta"):
            self.fields |= without(delta, "type")
        else:
            self._add_unknown(delta)

    def whole(self) -> Json:
        block = self._with_texts()
        partial_json = "".join(self.text_pieces["partial_json"])
        if partial_json:
            with suppress(msgspec.DecodeError, RecursionError):  # `max_tokens` may have cut it off.
                block["input"] = decode_json(partial_json.encode())
        return block

    def as_incomplete_content(self) -> list[Json]:
        """Return the message's `incomplete_content`, which shows only texts, thinking and calls."""
        if self.kind not in ("text", "thinking", "tool_use"):
            return []
        block = without(self._with_texts(), "signature", "input", "id")
        block["type"] = "incomplete_" + block["type"]
        if self.kind == "tool_use":
            block["tool_use_id"] = self.fields.get("id")
            block["partial_json"] = "".join(self.text_pieces["partial_json"])
        return [block]

    def _add_unknown(self, delta: Json) -> None:
        """Take a delta's strings as the next pieces of the fields that have their names."""
        for field, value in without(delta, "type").items():
            checkpoint()
            if isinstance(value, str):
                self.text_pieces[field].append(value)
            else:
                self.fields[field] = value

    def _with_texts(self) -> Json:
        block = dict(self.fields)
        for field, pieces in self.text_pieces.items():
            checkpoint()
            if field != "partial_json":
                start = block.get(field)
                block[field] = (start if isinstance(start, str) else "") + "".join(pieces)
        if self.citations:
            block["citations"] = list_at(block, "citations") + self.citations
        return block


class MessageAssembler:
    """Adds events to the message that `message_start` gave. It works on copies, and never changes an event.

    Engines skip indexes, use one again, and leave out the start of a block. So an index is only a hint of where a delta
    belongs.
    """

    def __init__(self, started_message: Json) -> None:
        self._message = dict(started_message)
        self._blocks: list[_Block] = []
        self._by_index: dict[int, _Block] = {}  # the latest at each index
        self._by_kind: dict[str, _Block] = {}  # the latest of each kind
        for index, block in enumerate(started_message["content"]):
            checkpoint()
            self._start(index, block)

    def add(self, event: Json) -> int:
        """Apply one event that follows `message_start`, and return the memory that it adds to the message."""
        if event["type"] == "content_block_start":
            self._start(event["index"], object_at(event, "content_block"))
        elif event["type"] == "content_block_delta":
            delta = event["delta"]
            block = self._block_for(event["index"], delta["type"])
            if block:
                block.add(delta)
            text_field = TEXT_FIELD_BY_DELTA_TYPE.get(delta["type"])
            if text_field:
                return getsizeof(delta[text_field]) + _TEXT_PIECE_BYTES
        elif event["type"] == "content_block_stop" and event["index"] in self._by_index:
            block = self._by_index[event["index"]]
            block.is_open = False
            block.is_incomplete = bool(event.get("incomplete"))
        elif event["type"] == "message_delta":
            self._message |= event["delta"]
            for key in ("usage", "context_management", "input_transformations"):
                if event.get(key) is not None:
                    self._message[key] = event[key]
        return footprint_of(event).memory_bytes

    def message(self) -> Json:
        """Return the whole message. Call it once, after the last event."""
        content = []
        for block in self._blocks:
            checkpoint()
            if not block.is_incomplete:
                content.append(block.whole())
        if self._blocks and self._blocks[-1].is_incomplete:
            self._message["incomplete_content"] = self._blocks[-1].as_incomplete_content()
        return self._message | {"content": content}

    def _start(self, index: int, started: Json) -> _Block:
        block = self._by_index.get(index)
        if block is None or not block.is_started_again_by(started):
            block = _Block(started)
            self._blocks.append(block)
            self._by_index[index] = self._by_kind[block.kind] = block
        return block

    def _block_for(self, index: int, delta_type: str) -> _Block | None:
        """Return the block at a delta's index, unless the delta cannot be meant for that one."""
        block = self._by_index.get(index)
        kind = _KIND_BY_DELTA_TYPE.get(delta_type)
        if kind is None or (block and (block.kind == kind or block.kind not in _KIND_BY_DELTA_TYPE.values())):
            return block
        latest = self._by_kind.get(kind)
        if kind == "tool_use" or (latest and (latest.is_open or delta_type not in TEXT_FIELD_BY_DELTA_TYPE)):
            return latest
        return self._start(index, {"type": kind, kind: ""})
