"""Keeping each upstream's reasoning to that upstream, in a request that is not translated.

A signature that the model which was asked for issued passes as it is, both ways. Any other is sealed: that of a
fallback on another account, and that of a translated reply. So a bare signature is known to be the first model's.
"""

from collections.abc import Sequence
from typing import Any

from cachewall.dialects.events import MessagesEvent, ReplyEvent, ResponsesEvent, WholeReply
from cachewall.dialects.json_values import Json, object_at
from cachewall.dialects.replies import ReplyEncoder
from cachewall.translate.open_tool_turn import THINKING_TYPES, lacks_its_thinking
from cachewall.translate.reasoning_seal import ReasoningSeal, is_sealed
from cachewall_wire.errors import ApiError
from cachewall_wire.long_job import checkpoint

_FORM = "signature"  # A state in this form has the upstream's own value, and no more.

# The field that holds the signature, by the type of the block, the item, the delta or the detail.
_SIGNATURE_KEYS = {
    "thinking": "signature",
    "signature_delta": "signature",
    "redacted_thinking": "data",
    "reasoning": "encrypted_content",
    "reasoning.encrypted": "data",
}


class ReasoningFilter:
    """Copies a request with only the reasoning that one upstream made. The request need not be valid."""

    def __init__(self, seal: ReasoningSeal, *, is_first_model: bool) -> None:
        self._seal = seal
        self._is_first_model = is_first_model
        self.dropped: dict[str, None] = {}  # an ordered set of dotted names

    def apply(self, dialect_name: str, request: Json) -> Json:
        """Return the request without other upstreams' reasoning, and with its own unsealed."""
        if dialect_name == "responses":
            return self._with_own(request, "input", "input")
        messages = request.get("messages")
        if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
            return request
        if dialect_name == "chat":
            return request | {"messages": [self._with_own(one, "reasoning_details", "messages") for one in messages]}

        kept = []
        for message in messages:
            copy = self._with_own(message, "content", "messages.content")
            if copy.get("content") or not message.get("content"):
                kept.append(copy)
        return self._without_unmet_thinking(request | {"messages": kept})

    def _with_own(self, holder: Json, key: str, place: str) -> Json:
        """Copy an object, and filter its list under `key`. What is dropped is named as being in `place`."""
        checkpoint()
        entries = holder.get(key)
        if not isinstance(entries, list):
            return holder
        kept = []
        for entry in entries:
            checkpoint()
            own_entry = self._own(entry)
            if own_entry is None and entry is not None:
                self.dropped[f"{place}.{entry['type']}"] = None
            else:
                kept.append(own_entry)
        return holder | {key: kept}

    def _own(self, entry: Any) -> Any:
        """Return an entry as this upstream takes it, or None if it is another's reasoning."""
        key = _signature_key(entry)
        if key is None:
            return entry
        if not is_sealed(entry[key]):
            is_chat = entry["type"] == "reasoning.encrypted"  # whose signatures are never sealed
            return entry if self._is_first_model or is_chat else None
        state = self._seal.open(entry[key], _FORM)
        if state is None:
            return None
        return entry | {key: state["value"]}

    def _without_unmet_thinking(self, request: Json) -> Json:
        """Turn thinking off if another model made the calls that are being answered."""
        thinking_type = object_at(request, "thinking").get("type")
        has_lost_some = any(name.endswith(THINKING_TYPES) for name in self.dropped)
        must_have_it = thinking_type == "enabled" or (thinking_type == "adaptive" and has_lost_some)
        if not must_have_it or not lacks_its_thinking(request["messages"], has_lost_some=has_lost_some):
            return request
        del request["thinking"]
        self.dropped["thinking"] = None
        edits = object_at(request, "context_management").get("edits")
        if isinstance(edits, list):  # One that clears thinking is refused without it.
            other_edits = [edit for edit in edits if not _clears_thinking(edit)]
            request["context_management"] = request["context_management"] | {"edits": other_edits}
        return request


class SealingEncoder(ReplyEncoder):
    """Seals the signatures in a Messages or Responses reply, and has the dialect's own encoder write it."""

    def __init__(self, encoder: ReplyEncoder, seal: ReasoningSeal) -> None:
        self._encoder = encoder
        self._seal = seal
        self.is_slow = encoder.is_slow

    def encode(self, events: Sequence[ReplyEvent]) -> bytes:
        return self._encoder.encode([self._sealed_event(event) for event in events])

    def encode_error(self, error: ApiError) -> bytes:
        return self._encoder.encode_error(error)

    def _sealed_event(self, event: ReplyEvent) -> ReplyEvent:
        if isinstance(event, MessagesEvent):
            return MessagesEvent(self._sealed(event.body))
        if isinstance(event, ResponsesEvent):
            return ResponsesEvent(event.type, self._sealed(event.fields))
        if isinstance(event, WholeReply):
            return WholeReply(self._sealed(event.body))
        return event

    def _sealed(self, value: Any) -> Any:
        """Return a copy with every signature sealed. The builder may still be using the original."""
        checkpoint()
        if isinstance(value, list):
            return list(map(self._sealed, value))
        if not isinstance(value, dict):
            return value
        key = _signature_key(value)
        if key is not None:
            return value | {key: self._seal.seal(_FORM, {"value": value[key]})}
        holders = value.keys() & {"message", "content", "content_block", "delta", "response", "output", "item"}
        return value | {holder: self._sealed(value[holder]) for holder in holders}


def _signature_key(entry: Any) -> str | None:
    """Return the key of an entry's signature, if it is reasoning that has one."""
    if not isinstance(entry, dict) or not isinstance(entry.get("type"), str):
        return None
    key = _SIGNATURE_KEYS.get(entry["type"])
    if key and entry.get(key):
        return key
    return None


def _clears_thinking(edit: object) -> bool:
    return isinstance(edit, dict) and str(edit.get("type")).startswith("clear_thinking")
