"""Random replies, each both whole and as a stream's events.

Each function takes a `random.Random`, the request as it arrived, and one of its dialect's `QUIRKS`. A quirk is a
liberty that some real upstream takes in a stream. It never changes the whole reply.
"""

import json
from typing import NamedTuple

from tests.gateway.transparency.generated_requests import arguments, text

_CALL_QUIRKS = [
    "calls without indexes",
    "every call has index 0",
    "indexes start at 1",
    "ids and names in every fragment",
    "empty ids and names in later fragments",
    "interleaved calls",
]
_CHUNK_QUIRKS = ["empty chunks", "usage in the last choice's chunk", "no [DONE]"]

TIDY = "tidy"
QUIRKS = {
    "chat": [*_CALL_QUIRKS, "no role", *_CHUNK_QUIRKS],
    "completions": _CHUNK_QUIRKS,
    "responses": [
        "no opening",
        "no in_progress",
        "no indexes",
        "no deltas",
        "no parts",
        "no sequence numbers",
        "unknown events",
        "[DONE]",
    ],
    "messages": [
        "no opening",
        "indexes start at 1",
        "every block has index 0",
        "no block stops",
        "no deltas",
        "unknown events",
    ],
}
UNKNOWN_FIELD = {"x_unknown": {"took_ms": 3}}


class Reply(NamedTuple):
    whole: dict
    events: list


def _pieces(rng, whole_text):
    cuts = sorted(rng.choices(range(len(whole_text) + 1), k=2))
    return [whole_text[: cuts[0]], whole_text[cuts[0] : cuts[1]], whole_text[cuts[1] :]]


def _choices_reply(request, quirk, head, whole_choice, chunk_choices, chunk_object):
    usage = {"prompt_tokens": 100, "completion_tokens": 2, "total_tokens": 102}
    usage["prompt_tokens_details"] = {"cached_tokens": 64}
    head |= {"id": "up-1", "created": 1, "model": "chat", "system_fingerprint": "fp_1", **UNKNOWN_FIELD}
    chunk = head | {"object": chunk_object}
    events = [chunk | {"choices": [{"index": 0, **choice}]} for choice in chunk_choices]
    if quirk == "empty chunks":
        events = [event for full in events for event in (chunk | {"choices": []}, full)]
    if (request.get("stream_options") or {}).get("include_usage"):
        if quirk == "usage in the last choice's chunk":
            events[-1]["usage"] = usage
        else:
            events.append(chunk | {"choices": [], "usage": usage})
    if quirk != "no [DONE]":
        events.append("[DONE]")
    return Reply(head | {"choices": [{"index": 0, **whole_choice}], "usage": usage}, events)


def completions(rng, request, quirk):
    answer = text(rng)
    finish = {"finish_reason": rng.choice(["stop", "length"])}
    chunks = [{"text": piece} for piece in _pieces(rng, answer)]
    chunks[-1] |= finish
    head = {"object": "text_completion"}
    return _choices_reply(request, quirk, head, {"text": answer, **finish}, chunks, "text_completion")


def chat(rng, request, quirk):
    message = {"role": "assistant", "content": None}
    deltas = [] if quirk == "no role" else [{"role": "assistant"}]
    for field in rng.choice([["content"], ["reasoning_content", "content"], ["refusal"], []]):
        message[field] = text(rng)
        deltas += [{field: piece} for piece in _pieces(rng, message[field])]
    calls = [
        {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments(rng))}}
        for index, name in enumerate(rng.choices(["weather", "clock"], k=rng.randint(2, 3)))
    ]
    if message["content"] and quirk not in _CALL_QUIRKS:
        calls = calls[: rng.randint(0, 1)]
    fragments = [_call_fragments(rng, index, call, quirk) for index, call in enumerate(calls)]
    if quirk == "interleaved calls":
        fragments = zip(*fragments, strict=True)
    deltas += [{"tool_calls": [fragment]} for group in fragments for fragment in group]
    finish = {"finish_reason": "tool_calls" if calls else rng.choice(["stop", "length"])}
    chunks = [*({"delta": delta} for delta in deltas), {"delta": {}, **finish}]
    whole_choice = {"message": message | {"tool_calls": calls or None}, **finish}
    return _choices_reply(request, quirk, {"object": "chat.completion"}, whole_choice, chunks, "chat.completion.chunk")


def _call_fragments(rng, index, call, quirk):
    positions = {
        "calls without indexes": {},
        "every call has index 0": {"index": 0},
        "indexes start at 1": {"index": index + 1},
    }
    fragments = []
    for piece in _pieces(rng, call["function"]["arguments"]):
        if not fragments or quirk == "ids and names in every fragment":
            fragment = call | {"function": call["function"] | {"arguments": piece}}
        elif quirk == "empty ids and names in later fragments":
            fragment = {"id": "", "type": "function", "function": {"name": "", "arguments": piece}}
        else:
            fragment = {"function": {"arguments": piece}}
        fragments.append(positions.get(quirk, {"index": index}) | fragment)
    return fragments


def responses(rng, request, quirk):
    citation = {"type": "url_citation", "url": "https://example.com", "title": "A", "start_index": 0, "end_index": 2}
    part = {"type": "output_text", "text": text(rng), "annotations": rng.choice([[], [citation]])}
    call = {"call_id": "call_1", "name": "weather", "status": "completed"}
    items = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": text(rng)}], "encrypted_content": "gA"},
        {"type": "message", "role": "assistant", "status": "completed", "content": [part]},
        {"type": "function_call", **call, "arguments": json.dumps(arguments(rng))},
        {"type": "custom_tool_call", **call, "input": text(rng)},
        {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": text(rng)}},
        {"type": "future_note", "note": text(rng)},
    ]
    output = [{"id": f"item_{index}", **item} for index, item in enumerate(rng.sample(items, k=rng.randint(1, 4)))]
    opening = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    opening |= {key: value for key, value in request.items() if key not in ("input", "stream", "include", "cache_salt")}
    opening |= {"id": "resp_1", "object": "response", "created_at": 1, "status": "in_progress", "output": []}
    usage = {"input_tokens": 100, "output_tokens": 2, "total_tokens": 102}
    usage |= {"input_tokens_details": {"cached_tokens": 64}, "output_tokens_details": {"reasoning_tokens": 1}}
    cut_short = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    whole = opening | {"output": output, "usage": usage, **UNKNOWN_FIELD}
    whole |= rng.choice([{"status": "completed"}, cut_short])

    events = [{"type": "response.created", "response": opening}, {"type": "response.in_progress", "response": opening}]
    if quirk == "no opening":
        events = []
    for index, item in enumerate(output):
        events += _item_events(rng, index, item)
    if quirk == "unknown events":
        events.append({"type": "response.future_note.done", "output_index": 0, "note": text(rng)})
    events.append({"type": "response." + whole["status"], "response": whole})
    left_out = {"no in_progress": ".in_progress", "no deltas": ".delta", "no parts": "_part."}.get(quirk)
    events = [event for event in events if not left_out or left_out not in event["type"]]
    if quirk == "no indexes":
        events = [{key: value for key, value in event.items() if not key.endswith("_index")} for event in events]
    if quirk != "no sequence numbers":
        events = [event | {"sequence_number": number} for number, event in enumerate(events)]
    return Reply(whole, [*events, "[DONE]"] if quirk == "[DONE]" else events)


def _item_events(rng, index, item):
    def text_events(name, key, whole_text, **position):
        deltas = [{"type": f"response.{name}.delta", "delta": piece} for piece in _pieces(rng, whole_text)]
        return [event | position for event in (*deltas, {"type": f"response.{name}.done", key: whole_text})]

    def part_events(name, text_name, part, **position):
        return [
            {"type": f"response.{name}.added", "part": part | {"text": ""}, **position},
            *text_events(text_name, "text", part["text"], **position),
            {"type": f"response.{name}.done", "part": part, **position},
        ]

    inner = []
    if item["type"] == "message":
        inner = part_events("content_part", "output_text", item["content"][0], content_index=0)
    elif item["type"] == "reasoning":
        inner = part_events("reasoning_summary_part", "reasoning_summary_text", item["summary"][0], summary_index=0)
    elif item["type"] == "function_call":
        inner = text_events("function_call_arguments", "arguments", item["arguments"])
    elif item["type"] == "custom_tool_call":
        inner = text_events("custom_tool_call_input", "input", item["input"])
    empty = item | {key: type(item[key])() for key in ("content", "summary", "arguments", "input") if key in item}
    return [
        {"type": "response.output_item.added", "output_index": index, "item": empty},
        *(event | {"item_id": item["id"], "output_index": index} for event in inner),
        {"type": "response.output_item.done", "output_index": index, "item": item},
    ]


def messages(rng, request, quirk):
    citation = {"type": "char_location", "cited_text": text(rng), "document_index": 0, "start_char_index": 0}
    blocks = [
        {"type": "thinking", "thinking": text(rng), "signature": "c2lnbmVk"},
        {"type": "redacted_thinking", "data": "c2VjcmV0"},
        {"type": "text", "text": text(rng)},
        {"type": "text", "text": text(rng), "citations": [citation]},
        {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": arguments(rng)},
        {"type": "tool_use", "id": "toolu_2", "name": "clock", "input": arguments(rng)},
        {"type": "future_note", "note": text(rng)},
    ]
    content = rng.sample(blocks, k=rng.randint(2, 4))
    usage = {"input_tokens": 36, "cache_read_input_tokens": 64, "cache_creation_input_tokens": 0, "output_tokens": 1}
    opening = {"id": "msg_1", "type": "message", "role": "assistant", "model": "chat", "content": [], "usage": usage}
    opening |= UNKNOWN_FIELD
    outcome = rng.choice([{"stop_reason": "tool_use"}, {"stop_reason": "stop_sequence", "stop_sequence": "."}])

    events = [{"type": "message_start", "message": opening}, {"type": "ping"}]
    final_usage = {"output_tokens": 2}
    if quirk == "no opening":
        events, final_usage = [], usage | final_usage
    for position, block in enumerate(content):
        index = {"indexes start at 1": position + 1, "every block has index 0": 0}.get(quirk, position)
        start, deltas = (block, []) if quirk == "no deltas" else _block_start_and_deltas(rng, block)
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        if quirk != "no block stops":
            events.append({"type": "content_block_stop", "index": index})
        if quirk == "unknown events":
            events.append({"type": "future_note", "note": text(rng)})
    events += [{"type": "message_delta", "delta": outcome, "usage": final_usage}, {"type": "message_stop"}]
    return Reply(opening | {"content": content, "usage": usage | {"output_tokens": 2}, **outcome}, events)


def _block_start_and_deltas(rng, block):
    deltas = [{"type": "citations_delta", "citation": citation} for citation in block.get("citations", ())]
    for key in ("text", "thinking"):
        if key in block:
            deltas += [{"type": f"{key}_delta", key: piece} for piece in _pieces(rng, block[key])]
    if "signature" in block:
        deltas.append({"type": "signature_delta", "signature": block["signature"]})
    if "input" in block:
        pieces = _pieces(rng, json.dumps(block["input"])) if block["input"] else [""]
        deltas += [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
    streamed_keys = ("text", "thinking", "signature", "input", "citations")
    return block | {key: type(block[key])() for key in streamed_keys if key in block}, deltas
