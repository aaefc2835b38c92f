"""Turning a whole reply into the stream that its upstream should have sent.

Some servers ignore `stream`. An SDK that asked for a stream finds no events in their JSON, and ends with no text and no
error. The events made here are the upstream's, so they pass through a builder like any others.
"""

from collections.abc import Callable, Iterator
from typing import Any

from cachewall.dialects import sse
from cachewall.dialects.decoding import decode_object
from cachewall.dialects.json_values import Json, without
from cachewall.dialects.upstream_errors import malformed_reply
from cachewall_wire.large_json.encode import encode_json
from cachewall_wire.long_job import checkpoint

_MESSAGE_HEADING_KEYS = ("id", "type", "role", "model", "content", "usage")
_LAST_EVENT_BY_STATUS = {
    "completed": "response.completed",
    "incomplete": "response.incomplete",
    "failed": "response.failed",
}


def as_stream(dialect_name: str, body: bytes) -> Iterator[sse.Event]:
    """Yield the events that add up to a whole reply in this dialect. Raises if the body is not such a reply."""
    for upstream_event in _EVENTS_BY_DIALECT[dialect_name](decode_object(body)):
        checkpoint()
        yield sse.Event(b"", encode_json(upstream_event))
    yield sse.Event(b"", b"[DONE]")


def _objects(values: Any) -> list[Json]:
    """Return a list of objects, and raise if it is anything else."""
    if not isinstance(values, list):
        raise malformed_reply()
    for value in values:
        checkpoint()
        if not isinstance(value, dict):
            raise malformed_reply()
    return values


def _completion_chunks(reply: Json) -> Iterator[Json]:
    if not _objects(reply.get("choices")):
        raise malformed_reply()
    yield reply


def _chat_chunks(reply: Json) -> Iterator[Json]:
    choices = []
    for choice in _objects(reply.get("choices")):
        checkpoint()
        if not isinstance(choice.get("message"), dict):
            raise malformed_reply()
        delta = {"role": "assistant", **choice["message"]}
        for index, call in enumerate(_objects(delta.get("tool_calls") or [])):
            call["index"] = index
        choices.append(without(choice, "message") | {"delta": delta})
    yield from _completion_chunks(reply | {"choices": choices})


def _message_events(message: Json) -> Iterator[Json]:
    blocks = _objects(message.get("content"))
    yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None, "stop_sequence": None}}
    for index, block in enumerate(blocks):
        empty_block, deltas = _split_block(block)
        yield {"type": "content_block_start", "index": index, "content_block": empty_block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    outcome = without(message, *_MESSAGE_HEADING_KEYS)
    yield {"type": "message_delta", "delta": outcome, "usage": message.get("usage")}
    yield {"type": "message_stop"}


def _split_block(block: Json) -> tuple[Json, list[Json]]:
    """Return a block as it is at its start, and the deltas that fill it. Clients read text only from deltas."""
    if block.get("type") == "text":
        return block | {"text": ""}, [{"type": "text_delta", "text": block.get("text")}]
    if block.get("type") == "thinking":
        thinking = {"type": "thinking_delta", "thinking": block.get("thinking")}
        signature = {"type": "signature_delta", "signature": block.get("signature") or ""}
        return block | {"thinking": "", "signature": ""}, [thinking, signature]
    if isinstance(block.get("input"), dict):
        arguments = {"type": "input_json_delta", "partial_json": encode_json(block["input"]).decode()}
        return block | {"input": {}}, [arguments]
    return block, []


def _response_events(response: Json) -> Iterator[Json]:
    last_event_type = _LAST_EVENT_BY_STATUS.get(str(response.get("status") or "completed"))
    if last_event_type is None:
        raise malformed_reply()
    opening: Json = response | {"status": "in_progress", "output": [], "usage": None, "error": None}
    yield {"type": "response.created", "response": opening}
    for index, item in enumerate(_objects(response.get("output") or [])):
        yield from _item_events(item, index)
    yield {"type": last_event_type, "response": response}


def _item_events(item: Json, index: int) -> Iterator[Json]:
    position = {"item_id": item.get("id"), "output_index": index}
    added = {"type": "response.output_item.added", "output_index": index}
    if item.get("type") == "message":
        yield added | {"item": item | {"content": []}}
        for content_index, part in enumerate(_objects(item.get("content") or [])):
            yield from _part_events(part, position | {"content_index": content_index})
    elif item.get("type") == "function_call":
        yield added | {"item": item | {"arguments": ""}}
        yield {"type": "response.function_call_arguments.delta", **position, "delta": item.get("arguments") or ""}
        yield {"type": "response.function_call_arguments.done", **position, "arguments": item.get("arguments") or ""}
    else:
        yield added | {"item": item}
    yield {"type": "response.output_item.done", "output_index": index, "item": item}


def _part_events(part: Json, position: Json) -> Iterator[Json]:
    if part.get("type") == "output_text":
        text = part.get("text") or ""
        yield {"type": "response.content_part.added", **position, "part": part | {"text": ""}}
        yield {"type": "response.output_text.delta", **position, "delta": text, "logprobs": []}
        yield {"type": "response.output_text.done", **position, "text": text, "logprobs": []}
    else:
        yield {"type": "response.content_part.added", **position, "part": part}
    yield {"type": "response.content_part.done", **position, "part": part}


_EVENTS_BY_DIALECT: dict[str, Callable[[Json], Iterator[Json]]] = {
    "chat": _chat_chunks,
    "completions": _completion_chunks,
    "messages": _message_events,
    "responses": _response_events,
}
