"""Adding up the deltas of a chat stream to the message that the upstream would have sent whole."""

from collections.abc import Callable, Hashable, Iterable
from itertools import chain
from typing import Any

from cachewall.dialects import long_base64
from cachewall.dialects.chat.fragments import TEXT_KEYS, is_streamed_part
from cachewall.dialects.chat.structs import TOP_LEVEL_TEXTS
from cachewall.dialects.chat.tool_calls import Call
from cachewall.dialects.choices.extras import extend_or_replace
from cachewall.dialects.json_values import Json, without
from cachewall.dialects.upstream_errors import malformed_reply
from cachewall.walls.slices import concatenate
from cachewall_wire.long_job import checkpoint

_SIGNATURE_KEYS = ("signature", "thought_signature", "data")


def assemble_message(deltas: list[Json], tool_calls: list[Call], function_calls: list[Call]) -> Json:
    """Return the whole message. Each entry of a delta's `tool_calls` has the number of its call as its `index`."""
    message: Json = {}
    for name, pieces in _by_key(deltas).items():
        if name == "content":
            message[name] = _join_content(pieces)
        elif name in TOP_LEVEL_TEXTS:
            message[name] = concatenate(pieces)
        elif name == "tool_calls":
            message[name] = _join_tool_calls(chain.from_iterable(pieces), tool_calls)
        elif name == "function_call" and function_calls:
            message[name] = _join_call_body(pieces, function_calls[0], "arguments")
        elif name in _LIST_JOINERS:
            message[name] = _LIST_JOINERS[name](pieces)
        elif name == "audio":
            message[name] = _join_audio(pieces)
        else:
            message[name] = _join_values(pieces, name)
    return message


def _by_key(objects: Iterable[Json]) -> dict[str, list[Any]]:
    """Return all the values that the objects have for each key."""
    values: dict[str, list[Any]] = {}
    for piece in objects:
        checkpoint()
        for key, value in piece.items():
            values.setdefault(key, []).append(value)
    return values


def _join_values(values: list[Any], key: str = "") -> Any:
    """Merge what a stream gave for a label, a signature, or an object of those. Any of them may be repeated."""
    given = [value for value in values if value]
    if not given:
        return next((value for value in values if value is not None), None)
    first = given[0]
    alike = [value for value in given if type(value) is type(first)]
    if isinstance(first, dict):
        return {inner_key: _join_values(inner, inner_key) for inner_key, inner in _by_key(alike).items()}
    if isinstance(first, list):
        return _join_lists(alike)
    if isinstance(first, str) and key in _SIGNATURE_KEYS and any(value != first for value in alike):
        return concatenate(alike)
    return first


def _join_lists(lists: list[list[Any]]) -> list[Any]:
    entries: list[Any] = []
    for later in lists:
        checkpoint()
        extend_or_replace(entries, later)
    return entries


def _join_tool_calls(fragments: Iterable[Json], calls: list[Call]) -> list[Json]:
    fragments_by_call: dict[int, list[Json]] = {}
    for fragment in fragments:
        checkpoint()
        fragments_by_call.setdefault(fragment["index"], []).append(fragment)

    whole_calls: dict[int, Json] = {}
    for call in calls:
        if not call.name and not call.arguments.has_text:
            continue
        whole_call = _join_tool_call(fragments_by_call[call.number], call)
        if call.may_repeat in whole_calls and _is_replaced(whole_calls[call.may_repeat], whole_call):
            whole_call = whole_calls.pop(call.may_repeat) | whole_call
        whole_calls[call.number] = whole_call

    # The calls go in the order of their indexes if each has its own, and otherwise stay in the order that they came.
    numbers = list(whole_calls)
    distinct_indexes = {calls[number].index for number in numbers} - {None}
    if len(distinct_indexes) == len(numbers):
        numbers.sort(key=lambda number: calls[number].index or 0)
    return [whole_calls[number] for number in numbers]


def _join_tool_call(fragments: list[Json], call: Call) -> Json:
    values = _by_key(fragments)
    is_custom = any(values.get("custom", ())) and not any(values.get("function", ()))
    body_key, text_key = ("custom", "input") if is_custom else ("function", "arguments")
    whole_call = {key: _join_values(pieces) for key, pieces in without(values, "index", "function", "custom").items()}
    if call.id:
        whole_call["id"] = call.id
    whole_call["type"] = whole_call.get("type") or body_key
    whole_call[body_key] = _join_call_body(values.get(body_key, []), call, text_key)
    return whole_call


def _join_call_body(bodies: list[Json], call: Call, text_key: str) -> Json:
    pieces = _by_key(bodies).get(text_key, [])
    text = concatenate(piece for piece in pieces if isinstance(piece, str))
    objects = [piece for piece in pieces if not isinstance(piece, str)]
    if objects and not text:
        return {"name": call.name, text_key: next(filter(None, reversed(objects)), objects[0])}
    if call.began_again:  # Some providers start with `{}` as a placeholder, and some end with the whole once more.
        half = text[: len(text) // 2]
        if text.startswith(half, len(half)):
            text = half
        elif text.startswith("{}"):
            text = text.removeprefix("{}")
    return {"name": call.name, text_key: text}


def _is_replaced(earlier: Json, later: Json) -> bool:
    """Return whether a call was only a placeholder for a later one with the same id and name, or a copy of it."""
    arguments = earlier.get("function", {}).get("arguments")
    return arguments in ("{}", {}, later.get("function", {}).get("arguments"))


def _join_content(pieces: list[Any]) -> Any:
    """Return a string if the stream had only strings, and otherwise a list of parts."""
    if not any(piece and isinstance(piece, list) for piece in pieces):
        return concatenate(piece for piece in pieces if piece)
    return _join_parts(pieces)


def _join_parts(pieces: list[Any]) -> list[Json]:
    """Join each run of parts that are fragments of one text. A piece is a list of parts, or a text part's string."""
    runs: list[list[Json]] = []
    for piece in filter(None, pieces):
        parts = [{"type": "text", "text": piece}] if isinstance(piece, str) else piece
        for position, part in enumerate(parts):
            checkpoint()
            if runs and position == 0 and _continues_part(runs[-1][-1], part):
                runs[-1].append(part)
            elif without(part, "type") != {"text": ""}:
                runs.append([part])
    return [_join_block(run) for run in runs]


def _continues_part(earlier: Json, part: Json) -> bool:
    if part.get("type") != earlier.get("type") or not is_streamed_part(part):
        return False
    return not _follows_signature(earlier, part)


def _follows_signature(earlier: Json, later: Json) -> bool:
    """Return whether a fragment brings more text after a signature, which closes a block."""
    has_text = any(later.get(key) for key in TEXT_KEYS)
    return has_text and bool(earlier.get("signature")) and later.get("signature") != earlier["signature"]


def _join_block(fragments: list[Json]) -> Json:
    if len(fragments) == 1:
        return fragments[0]
    block: Json = {}
    for key, values in _by_key(fragments).items():
        if key in TEXT_KEYS and any(values):
            block[key] = _join_content(values)
        elif key == "closed":
            block[key] = values[-1]
        else:
            block[key] = _join_values(values, key)
    return block


def _join_reasoning_details(lists: list[list[Json]]) -> list[Json]:
    """Join the fragments of each block. OpenRouter may give one index to all blocks, or none."""
    runs: list[list[Json]] = []
    open_runs: dict[Hashable, dict[Hashable, list[Json]]] = {}  # by index, and then by type
    for block in chain.from_iterable(lists):
        checkpoint()
        index, block_type = block.get("index"), block.get("type")
        at_index = open_runs.setdefault(index, {})
        run = at_index.get(block_type)
        if run is None and at_index and not block_type:
            run = list(at_index.values())[-1]
        if run and _continues_block(run, block):
            run.append(block)
            continue
        if index is None or block.get("data"):
            at_index.clear()
        at_index[block_type] = [block]
        runs.append(at_index[block_type])
    return [_join_block(run) for run in runs]


def _continues_block(run: list[Json], block: Json) -> bool:
    first_id = run[0].get("id")
    if first_id and block.get("id") not in (None, "", first_id):
        return False
    if block.get("tool_name") or (block.get("data") and run[0].get("data") and not first_id):  # These come whole.
        return False
    is_signed_first = len(run) == 1 and not any(run[0].get(key) for key in TEXT_KEYS)
    return is_signed_first or not _follows_signature(run[-1], block)


def _join_thinking_blocks(lists: list[list[Json]]) -> list[Json]:
    runs: list[list[Json]] = []
    for block in chain.from_iterable(lists):
        checkpoint()
        if runs and _continues_part(runs[-1][-1], block):
            runs[-1].append(block)
        else:
            runs.append([block])
    return [_join_thinking_block(run) for run in runs]


def _join_thinking_block(fragments: list[Json]) -> Json:
    """Join a block's fragments. The one with the signature may have the whole text once more."""
    *earlier, last = fragments
    if earlier and last.get("signature") and last.get("thinking") == _join_block(earlier).get("thinking"):
        return _join_block([*earlier, without(last, "thinking")])
    return _join_block(fragments)


def _join_executed_tools(lists: list[list[Any]]) -> list[Any]:
    """Merge the entries with one index. Groq sends a tool when it starts, and again with its results."""
    tools: dict[Hashable, Any] = {}
    for position, tool in enumerate(chain.from_iterable(lists)):
        checkpoint()
        if not isinstance(tool, dict) or type(tool.get("index")) is not int:
            tools["at", position] = tool
            continue
        merged = tools.setdefault(tool["index"], {})
        merged.update((key, value) for key, value in tool.items() if value or key not in merged)
    return list(tools.values())


def _join_audio(pieces: list[Json]) -> Json:
    audio: Json = {}
    for key, values in _by_key(pieces).items():
        if key == "transcript":
            audio[key] = concatenate(values)
        elif key == "data":
            try:
                audio[key] = long_base64.join(values)
            except ValueError:
                raise malformed_reply() from None
        else:
            audio[key] = _join_values(values)
    return audio


_LIST_JOINERS: dict[str, Callable[[list[list[Any]]], list[Any]]] = {
    "reasoning_details": _join_reasoning_details,
    "thinking_blocks": _join_thinking_blocks,
    "executed_tools": _join_executed_tools,
    "images": lambda lists: list(chain.from_iterable(lists)),
}
