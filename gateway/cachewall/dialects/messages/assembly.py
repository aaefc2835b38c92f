"""Putting a whole message together from the rebuilt events of its stream."""

from collections import defaultdict
from contextlib import suppress

import msgspec

from cachewall.dialects.json_values import Json, object_at, without
from cachewall.dialects.upstream_errors import malformed_reply

# The types of delta that bring the next piece of a text, each with the field that holds the piece.
TEXT_FIELD_BY_DELTA_TYPE = {"text_delta": "text", "input_json_delta": "partial_json", "thinking_delta": "thinking"}


class MessageAssembler:
    """Adds events to the message that `message_start` gave. It works on copies, and never changes an event."""

    def __init__(self, started_message: Json) -> None:
        self._blocks: list[Json] = [dict(block) for block in started_message["content"]]
        self._message = started_message | {"content": self._blocks}
        self._text_pieces: dict[tuple[int, str], list[str]] = defaultdict(list)  # by the block's index and the field

    def add(self, event: Json) -> None:
        """Apply one event that follows `message_start`."""
        if event["type"] == "content_block_start":
            self._blocks.append(dict(object_at(event, "content_block")))
        elif event["type"] == "content_block_delta":
            self._add_delta(event["index"], event["delta"])
        elif event["type"] == "message_delta":
            self._message |= event["delta"]
            for key in ("usage", "context_management"):
                if key in event:
                    self._message[key] = event[key]

    def message(self) -> Json:
        """Return the whole message. Call it once, after the last event."""
        for (index, field), pieces in self._text_pieces.items():
            block = self._block(index)
            text = "".join(pieces)
            if field != "partial_json":
                block[field] = (block.get(field) or "") + text
            elif text:
                with suppress(msgspec.DecodeError):  # `max_tokens` may have cut it off.
                    block["input"] = msgspec.json.decode(text)
        return self._message

    def _add_delta(self, index: int, delta: Json) -> None:
        text_field = TEXT_FIELD_BY_DELTA_TYPE.get(delta["type"])
        if text_field:
            self._text_pieces[index, text_field].append(delta[text_field])
        elif "citation" in delta:
            block = self._block(index)
            earlier_citations = block.get("citations") or ()
            block["citations"] = [*earlier_citations, delta["citation"]]
        else:
            self._block(index).update(without(delta, "type"))

    def _block(self, index: int) -> Json:
        if not 0 <= index < len(self._blocks):
            raise malformed_reply()
        return self._blocks[index]
