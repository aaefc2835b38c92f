"""A strict stand-in for OpenAI, Azure and Anthropic, with one cache that all callers share.

It rejects any field that the provider's SDK does not declare, renders a prompt in the provider's order (output
schema, tools, system text, turns), and counts a character as a token. With tools on offer it calls two of them at
once; given their results it answers, and it checks that its own signed reasoning came back unchanged.
"""

import collections.abc
import hashlib
import itertools
import json
import os
import types
import typing
from functools import cache

import typing_extensions
from aiohttp import web
from anthropic.types.beta import message_count_tokens_params, message_create_params
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import input_token_count_params, response_compact_params, response_create_params

from tests.support.standin import PROBE_HEADER, StandIn, open_stream

ANSWER = "It is mild in both."
CALLS = [("call_one", {"city": "Graz"}), ("call_two", {"city": "Kōbe"})]

_PARAMS = {
    "/chat/completions": chat_params.CompletionCreateParamsStreaming,
    "/completions": completion_create_params.CompletionCreateParamsStreaming,
    "/embeddings": embedding_create_params.EmbeddingCreateParams,
    "/responses": response_create_params.ResponseCreateParamsStreaming,
    "/responses/compact": response_compact_params.ResponseCompactParams,
    "/responses/input_tokens": input_token_count_params.InputTokenCountParams,
    "/messages": message_create_params.MessageCreateParamsStreaming,
    "/messages/count_tokens": message_count_tokens_params.MessageCountTokensParams,
}


def declared_type_of(path):
    """The SDK's type for the body of a request to a path."""
    return _PARAMS[path]


@cache
def _hints(shape):
    return typing_extensions.get_type_hints(shape)


def _options(hint):
    union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return [option for part in typing.get_args(hint) for option in _options(part)] if union else [hint]


def undeclared(value, hint):
    """The paths of fields that the type does not declare, by the member of a union that fits best."""
    found = []
    for option in _options(hint):
        origin = typing.get_origin(option)
        if isinstance(value, dict) and typing_extensions.is_typeddict(option):
            hints = _hints(option)
            tags = [tag for part in _options(hints.get("type")) for tag in typing.get_args(part)]
            if not tags or value.get("type") in (None, *tags):
                inner = [f"{key}.{path}" for key in value.keys() & hints for path in undeclared(value[key], hints[key])]
                found.append([*value.keys() - hints, *inner])
        elif isinstance(value, list) and origin in (list, collections.abc.Iterable, collections.abc.Sequence):
            found.append([path for item in value for path in undeclared(item, typing.get_args(option)[0])])
        elif origin is dict or option is object:
            found.append([])
    return min(found, key=len, default=[])


def named(events):
    return [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events]


def pieces(text):
    return [text[at : at + 5] for at in range(0, len(text), 5)]


def refusal(message, status=400):
    return web.json_response(
        {"type": "error", "error": {"type": "invalid_request_error", "message": message}}, status=status
    )


class Provider(StandIn):
    def __init__(self):
        super().__init__(self._serve_api, probe_handler=lambda *args: self.handler(*args))
        self.prompts = []
        self.reused = []  # for each prompt, the prefix that was cached
        self.stored = {}
        self.text = ANSWER
        self._numbers = itertools.count()

    async def _serve_api(self, request, body):
        if "/responses/resp_" in request.path:
            return await self._recall(request)
        path = max((path for path in _PARAMS if request.path.endswith(path)), key=len)
        whole, events = self.answer_to(path, body, is_probe=PROBE_HEADER in request.headers)
        if isinstance(whole, web.Response):
            return whole
        return await open_stream(request, *events) if events and body.get("stream") else web.json_response(whole)

    def answer_to(self, path, body, is_probe=False):
        """The whole reply, or a refusal, and the events of the same reply as a stream."""
        if unknown := undeclared(body, _PARAMS[path]):
            return refusal(f"Unknown parameter: {unknown}"), []
        if path.endswith("tokens"):
            return {"input_tokens": len(render(body)), "took_ms": 3}, []
        if body.get("previous_response_id") not in (None, *self.stored):
            return refusal(f"No response {body['previous_response_id']}", 404), []
        prompt = render(body)
        reused = max((shared_prefix(prompt, old) for old in self.prompts), key=len, default="")
        self.prompts.append(prompt)
        if not is_probe:
            self.reused.append(reused)
        calls = CALLS if body.get("tools") and "call_one" not in json.dumps(body) else []
        reply = getattr(self, "_" + path.rpartition("/")[2] if path != "/chat/completions" else "_chat")
        return reply(body, len(prompt), len(reused), calls)

    def _chat(self, body, prompt, cached, calls):
        usage = {"prompt_tokens": prompt, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": cached}}
        message, deltas = {"role": "assistant", "content": None if calls else self.text}, [{"role": "assistant"}]
        for index, (call, arguments) in enumerate(calls):
            function = {"name": "weather", "arguments": json.dumps(arguments)}
            message.setdefault("tool_calls", []).append({"id": call, "type": "function", "function": function})
            deltas.append(
                {
                    "tool_calls": [
                        {"index": index, "id": call, "type": "function", "function": function | {"arguments": ""}}
                    ]
                }
            )
            deltas += [
                {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}
                for piece in pieces(function["arguments"])
            ]
        deltas += [{"content": piece} for piece in pieces(message["content"] or "")]
        finish = "tool_calls" if calls else "stop"
        events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        events += [
            {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
            {"choices": [], "usage": usage},
            "[DONE]",
        ]
        return {"choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": usage}, events

    def _completions(self, body, prompt, cached, calls):
        usage = {"prompt_tokens": prompt, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": cached}}
        whole = {"choices": [{"text": self.text, "finish_reason": "stop"}], "usage": usage}
        events = [{"choices": [{"text": piece}]} for piece in pieces(self.text)]
        return whole, [*events, whole | {"choices": [{"text": "", "finish_reason": "stop"}]}, "[DONE]"]

    def _embeddings(self, body, prompt, cached, calls):
        return {"data": [{"index": 0, "embedding": [0.25, -1.0]}], "usage": {"prompt_tokens": prompt}}, []

    def _responses(self, body, prompt, cached, calls):
        for item in body["input"] if isinstance(body["input"], list) else ():
            if item.get("type") == "reasoning" and not self._has_signed(item):
                return refusal("The encrypted content does not match its item."), []
        number = f"{self.port}x{next(self._numbers):04}"
        output = [
            {"id": f"rs_{number}", "type": "reasoning", "summary": [], "encrypted_content": f"sealed:rs_{number}"}
        ]
        for call, arguments in calls:
            function = {"call_id": call, "name": "weather", "arguments": json.dumps(arguments)}
            output.append({"id": f"fc_{number}{call}", "type": "function_call", "status": "completed", **function})
        if not calls:
            content = [{"type": "output_text", "text": self.text, "annotations": []}]
            output.append(
                {
                    "id": f"msg_{number}",
                    "type": "message",
                    "role": "assistant",
                    "status": "completed",
                    "content": content,
                }
            )
        usage = {"input_tokens": prompt, "output_tokens": 5, "input_tokens_details": {"cached_tokens": cached}}
        echo = {key: value for key, value in body.items() if key not in ("input", "stream")}
        whole = echo | {
            "id": f"resp_{number}",
            "object": "response",
            "status": "completed",
            "output": output,
            "usage": usage,
        }
        self.stored[whole["id"]] = whole, body["input"]
        return whole, response_events(whole)

    _compact = _responses

    def _has_signed(self, item):
        """Whether reasoning is this provider's own, and belongs to its item. It may come without an id."""
        content = item["encrypted_content"]
        return content.startswith(f"sealed:rs_{self.port}x") and content.endswith(item.get("id", ""))

    async def _recall(self, request):
        name, _, action = request.path.partition("/responses/")[2].partition("/")
        if name not in self.stored:
            return refusal(f"No response {name}", 404)
        whole, given = self.stored[name]
        if request.method == "DELETE":
            return web.json_response({"id": self.stored.pop(name)[0]["id"], "deleted": True})
        if action == "input_items":
            items = [item | {"id": f"msg_in{i}", "type": "message"} for i, item in enumerate(given)]
            return web.json_response({"object": "list", "data": items, "first_id": "msg_in0", "has_more": False})
        if request.query.get("stream"):
            return await open_stream(request, *response_events(whole))
        return web.json_response(whole | {"status": "cancelled"} if action == "cancel" else whole)

    def _messages(self, body, prompt, cached, calls):
        for at, message in enumerate(body["messages"]):
            for block in message["content"] if isinstance(message["content"], list) else ():
                if block["type"] == "thinking" and block["signature"] != signature(body, at, block["thinking"]):
                    return refusal("The thinking block does not match what came before it."), []
        thought = "Ask about 4111 1111 1111 1111."
        content = [
            {"type": "thinking", "thinking": thought, "signature": signature(body, len(body["messages"]), thought)}
        ]
        content += [
            {"type": "tool_use", "id": call, "name": "weather", "input": arguments} for call, arguments in calls
        ]
        content += [] if calls else [{"type": "text", "text": self.text}]
        usage = {"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "output_tokens": 5}
        whole = {"id": "msg_up", "type": "message", "role": "assistant", "content": content, "usage": usage}
        whole["stop_reason"] = "tool_use" if calls else "end_turn"
        return whole, message_events(whole)


def shared_prefix(one, other):
    return os.path.commonprefix([one, other])  # noqa: RUF071 (characters are what is meant)


def render(body):
    schema = body.get("response_format") or body.get("text") or body.get("output_config")
    parts = [
        schema,
        body.get("tools"),
        *(body.get(key) for key in ("system", "instructions", "messages", "input", "prompt")),
    ]
    return "".join(json.dumps(part) for part in parts if part)


def signature(body, turns, thought):
    return hashlib.sha256((render(body | {"messages": body["messages"][:turns]}) + thought).encode()).hexdigest()


def response_events(whole):
    opening = whole | {"status": "in_progress", "output": [], "usage": None}
    events = [{"type": "response.created", "response": opening}, {"type": "response.in_progress", "response": opening}]
    for index, item in enumerate(whole["output"]):
        at = {"item_id": item["id"], "output_index": index}
        empty = item | {key: type(item[key])() for key in ("arguments", "content") if key in item}
        events.append({"type": "response.output_item.added", "output_index": index, "item": empty})
        if "arguments" in item:
            events += [
                {"type": "response.function_call_arguments.delta", **at, "delta": piece}
                for piece in pieces(item["arguments"])
            ]
            events.append({"type": "response.function_call_arguments.done", **at, "arguments": item["arguments"]})
        for part in item.get("content", ()):
            at["content_index"] = 0
            events.append({"type": "response.content_part.added", **at, "part": part | {"text": ""}})
            events += [
                {"type": "response.output_text.delta", **at, "delta": piece, "logprobs": []}
                for piece in pieces(part["text"])
            ]
            events.append({"type": "response.output_text.done", **at, "text": part["text"], "logprobs": []})
            events.append({"type": "response.content_part.done", **at, "part": part})
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": "response.completed", "response": whole})
    return named(event | {"sequence_number": number} for number, event in enumerate(events))


def message_events(whole):
    events = [{"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}, {"type": "ping"}]
    for index, block in enumerate(whole["content"]):
        empty = block | {key: type(block[key])() for key in ("text", "thinking", "signature", "input") if key in block}
        deltas = [
            {"type": f"{key}_delta", key: piece} for key in ("text", "thinking") for piece in pieces(block.get(key, ""))
        ]
        if "input" in block:
            deltas += [
                {"type": "input_json_delta", "partial_json": piece} for piece in pieces(json.dumps(block["input"]))
            ]
        if "signature" in block:
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        events.append({"type": "content_block_start", "index": index, "content_block": empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    ending = {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": whole["usage"]}
    return named([*events, ending, {"type": "message_stop"}])
