"""A scripted model, which speaks chat, Responses and Messages."""

import itertools
import json
from typing import NamedTuple

from aiohttp import web

from tests.support.provider import message_events, named, pieces, response_events
from tests.support.standin import StandIn, open_stream

MOST_REQUESTS = 60  # so that a client that goes in circles is stopped


class Call(NamedTuple):
    name: str
    arguments: dict | str  # A string is the input of a custom tool.
    fields: dict | None = None  # more of the item's, in Responses


class Turn(NamedTuple):
    """What the model answers to one request."""

    text: str = ""
    calls: tuple[Call, ...] = ()
    fills_context: bool = False  # It reports so many tokens that the client will compact.
    compaction: str = ""  # the content of a compaction item
    thought: str = ""  # the text of its reasoning, in chat and Messages

    @property
    def prompt_tokens(self):
        return 990_000 if self.fills_context else 1000


class ScriptedModel(StandIn):
    """Answers each request with the `Turn` that `script(body)` returns."""

    def __init__(self, script):
        super().__init__(self._answer)
        self.pages["/v1/responses"] = 426  # to a WebSocket, as the gateway answers. Codex then uses HTTP at once.
        self._script = script
        self._numbers = itertools.count()

    async def _answer(self, request, body):
        write = WRITERS.get(request.path)
        number = next(self._numbers)
        if write is None or number >= MOST_REQUESTS:
            return web.json_response({"error": {"message": "The script has no answer."}}, status=400)
        whole, events = write(self._script(body), number, body)
        return await open_stream(request, *events) if body.get("stream") else web.json_response(whole)


def _chat(turn, number, request):
    calls = []
    deltas = [{"role": "assistant"}, *({"reasoning_content": piece} for piece in pieces(turn.thought))]
    deltas += [{"content": piece} for piece in pieces(turn.text)]
    for index, call in enumerate(turn.calls):
        arguments = json.dumps(call.arguments)
        opening = {"id": f"call_{number}_{index}", "type": "function"}
        calls.append(opening | {"function": {"name": call.name, "arguments": arguments}})
        deltas.append({"tool_calls": [{"index": index, **opening, "function": {"name": call.name, "arguments": ""}}]})
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": piece}}]} for piece in pieces(arguments)]
    head = {"id": f"chatcmpl-{number}", "created": 1, "model": request["model"]}
    usage = {"prompt_tokens": turn.prompt_tokens, "completion_tokens": 5, "total_tokens": turn.prompt_tokens + 5}
    ending = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    message = {"role": "assistant", "content": turn.text or None, "tool_calls": calls or None}
    if turn.thought:
        message["reasoning_content"] = turn.thought
    events = [head | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events += [head | {"choices": [ending | {"delta": {}}]}, head | {"choices": [], "usage": usage}, "[DONE]"]
    return head | {"choices": [ending | {"message": message}], "usage": usage}, events


def _responses(turn, number, request):
    output = [{"id": f"rs_{number}", "type": "reasoning", "summary": [], "encrypted_content": f"gAAAA{number}"}]
    if turn.compaction:
        output = [{"id": f"cmp_{number}", "type": "compaction", "encrypted_content": turn.compaction}]
    if turn.text:
        content = [{"type": "output_text", "text": turn.text, "annotations": []}]
        output.append({"id": f"msg_{number}", "type": "message", "role": "assistant", "content": content})
    for index, call in enumerate(turn.calls):
        if isinstance(call.arguments, str):
            item = {"id": f"ctc_{number}_{index}", "type": "custom_tool_call", "input": call.arguments}
        else:
            item = {"id": f"fc_{number}_{index}", "type": "function_call", "arguments": json.dumps(call.arguments)}
        item |= {"call_id": f"call_{number}_{index}", "name": call.name, "status": "completed"}
        output.append(item | (call.fields or {}))
    usage = {"input_tokens": turn.prompt_tokens, "output_tokens": 5, "total_tokens": turn.prompt_tokens + 5}
    whole = {
        "id": f"resp_{number}",
        "object": "response",
        "created_at": 1,
        "model": request["model"],
        "status": "completed",
    }
    whole |= {"output": output, "usage": usage}
    return whole, response_events(whole)


def _messages(turn, number, request):
    content = [{"type": "thinking", "thinking": turn.thought, "signature": f"signed{number}"}]
    if turn.text:
        content.append({"type": "text", "text": turn.text})
    for index, call in enumerate(turn.calls):
        content.append(
            {"type": "tool_use", "id": f"toolu_{number}_{index}", "name": call.name, "input": call.arguments}
        )
    whole = {
        "id": f"msg_{number}",
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "content": content,
    }
    whole["stop_reason"] = "tool_use" if turn.calls else "end_turn"
    whole["usage"] = {"input_tokens": turn.prompt_tokens, "output_tokens": 5}
    events = message_events(whole)
    if request.get("safeguards"):
        calls = [block["id"] for block in content if block["type"] == "tool_use"]
        verdicts = {call: {"type": "evaluated", "outcome": "not_flagged"} for call in calls}
        status = {"type": "available", "tool_uses": verdicts}
        whole["safeguard_results"] = [{"type": "dangerous_tool_use", "status": status}]
        delta = {key: whole[key] for key in ("stop_reason", "safeguard_results")}
        events[-2:-1] = named([{"type": "message_delta", "delta": delta, "usage": whole["usage"]}])
    return whole, events


WRITERS = {"/v1/chat/completions": _chat, "/v1/responses": _responses, "/v1/messages": _messages}
