"""Putting a whole message together from the rebuilt events of its stream."""

from collections import defaultdict
from contextlib import suppress
from sys import getsizeof

import msgspec

from cachewall.dialects.json_values import Json, object_at, without
from cachewall.dialects.upstream_errors import malformed_reply
from cachewall_wire.large_json.decode import decode_json
from cachewall_wire.large_json.footprint import footprint_of

# The types of delta that bring the next piece of a text, each with the field that holds the piece.
TEXT_FIELD_BY_DELTA_TYPE = {"text_delta": "text", "input_json_delta": "partial_json", "thinking_delta": "thinking"}

_TEXT_PIECE_BYTES = 128  # for its place, which may be in a new list


class MessageAssembler:
    """Adds events to the message that `message_start` gave. It works on copies, and never changes an event."""

    def __init__(self, started_message: Json) -> None:
        self._blocks: list[Json] = [dict(block) for block in started_message["content"]]
        self._message = started_message | {"content": self._blocks}
        self._text_pieces: dict[tuple[int, str], list[str]] = defaultdict(list)  # by the block's index and the field
        self._citations: dict[int, list[Json]] = {}  # by the block's index

    def add(self, event: Json) -> int:
        """Apply one event that follows `message_start`, and return the memory that it adds to the message."""
        text_field = None
        if event["type"] == "content_block_delta":
            text_field = TEXT_FIELD_BY_DELTA_TYPE.get(event["delta"]["type"])
        if text_field:
            text = event["delta"][text_field]
            self._text_pieces[event["index"], text_field].append(text)
            return getsizeof(text) + _TEXT_PIECE_BYTES

        if event["type"] == "content_block_start":
            self._blocks.append(dict(object_at(event, "content_block")))
        elif event["type"] == "content_block_delta":
            self._add_delta(event["index"], event["delta"])
        elif event["type"] == "message_delta":
            self._message |= event["delta"]
            for key in ("usage", "context_management"):
                if key in event:
                    self._message[key] = event[key]
        return footprint_of(event).memory_bytes

    def message(self) -> Json:
        """Return the whole message. Call it once, after the last event."""
        for (index, field), pieces in self._text_pieces.items():
            block = self._block(index)
            text = "".join(pieces)
            if field != "partial_json":
                block[field] = (block.get(field) or "") + text
            elif text:
                with suppress(msgspec.DecodeError, RecursionError):  # `max_tokens` may have cut it off.
                    block["input"] = decode_json(text.encode())
        return self._message

    def _add_delta(self, index: int, delta: Json) -> None:
        if "citation" in delta:
            block = self._block(index)
            if index not in self._citations:
                self._citations[index] = block["citations"] = list(block.get("citations") or ())
            self._citations[index].append(delta["citation"])
        else:
            self._block(index).update(without(delta, "type"))

    def _block(self, index: int) -> Json:
        if not 0 <= index < len(self._blocks):
            raise malformed_reply()
        return self._blocks[index]
