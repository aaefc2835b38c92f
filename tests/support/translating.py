"""Translating requests and replies without a gateway, and reading the result as the official SDKs do."""

import json

import anthropic
import openai
from anthropic.lib.streaming._messages import accumulate_event
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses import ResponseStreamState
from pydantic import TypeAdapter

from cachewall.calls.relay import builder_for
from cachewall.dialects.sse import EventParser
from cachewall.dialects.table import DIALECTS
from cachewall.providers.kinds import KINDS
from cachewall.translate.reasoning_seal import ReasoningSeal
from cachewall.translate.target import Target
from cachewall.translate.translation import translate
from tests.support.rebuilding import KEYRING, build
from tests.support.requests import MARKABLE, plain
from tests.support.standin import events_of, frame

DIRECTIONS = [(source, target) for source in MARKABLE for target in MARKABLE if source != target]
HOME_KINDS = {"chat": "generic", "responses": "openai", "messages": "anthropic"}

# These validate strictly, where the SDKs' clients would let a missing field pass.
_WHOLE_TYPES = {
    "chat": openai.types.chat.ChatCompletion,
    "responses": openai.types.responses.Response,
    "messages": anthropic.types.Message,
}
_EVENT_TYPES = {
    "chat": TypeAdapter(openai.types.chat.ChatCompletionChunk),
    "responses": TypeAdapter(openai.types.responses.ResponseStreamEvent),
    "messages": TypeAdapter(anthropic.types.RawMessageStreamEvent),
}


def translation_of(source, request, target, *, kind=None, model="served", tenant="a", account=b"pool"):
    seal = ReasoningSeal(KEYRING, tenant, account)
    return translate(
        DIALECTS[source], request, [Target(DIALECTS[target], KINDS[kind or HOME_KINDS[target]], model, seal)]
    )


def translated(source, request, target, **options):
    """The body that goes upstream, with no wall added."""
    fields = translation_of(source, request, target, **options).fields
    call = build(target, fields, options.get("kind") or HOME_KINDS[target], salt=False)
    assert not call.dropped
    return json.loads(call.http.body)


def reply_in(source, target, reply, *, held=False, **settings):
    """What a client of `source` gets. `reply` is the upstream's body, or a list of its events."""
    is_stream = isinstance(reply, list)
    request = plain(source, stream=is_stream and not held, **settings)
    if source == "chat":
        request["stream_options"] = {"include_usage": True}
    translation = translation_of(source, request, target)
    call = build(target, translation.fields, HOME_KINDS[target], force_stream=held)
    builder = builder_for(call, translation.fields, "replica", "id", 1)
    encoder = translation.encoder(request, builder.context, 7)
    if not is_stream:
        return json.loads(encoder.encode([builder.whole(json.dumps(reply).encode())]))
    upstream_events = EventParser().feed(b"".join(map(frame, reply)))
    encoded = b"".join(encoder.encode(builder.feed(event)) for event in upstream_events)
    encoded += encoder.encode(builder.finish())
    if held:
        return json.loads(encoder.encode(builder.assembled()))
    return events_of(encoded.decode())


def read_by_sdk(dialect, reply):
    """The reply as the SDK has it in the end: a whole one validated, or a stream's events accumulated."""
    if isinstance(reply, dict):
        return _WHOLE_TYPES[dialect].model_validate(reply).to_dict()
    events = [_EVENT_TYPES[dialect].validate_python(event) for event in reply if event != "[DONE]"]
    if dialect == "chat":
        state = ChatCompletionStreamState()
        for event in events:
            list(state.handle_chunk(event))
        return state.current_completion_snapshot.to_dict()
    if dialect == "responses":
        state = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
        *_, last = [handled for event in events for handled in state.handle_event(event)]
        return last.response.to_dict(warnings=False)
    message, buffers = None, {}
    for event in events:
        message = accumulate_event(event=event, current_snapshot=message, json_bufs=buffers)
    return message.to_dict(warnings=False)


def meaning_of(dialect, reply):
    """A whole reply's reasoning, text and calls."""
    if dialect == "chat":
        message = reply["choices"][0]["message"]
        functions = [(call["id"], call["function"]) for call in message.get("tool_calls") or ()]
        calls = [(call_id, one["name"], json.loads(one["arguments"])) for call_id, one in functions]
        return message.get("reasoning_content") or "", message.get("content") or "", calls
    if dialect == "messages":
        blocks = reply["content"]
        calls = [(block["id"], block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
        return "".join(one.get("thinking", "") for one in blocks), "".join(one.get("text", "") for one in blocks), calls
    items = reply["output"]
    calls = [(item["call_id"], item["name"], json.loads(item["arguments"])) for item in items if "arguments" in item]
    texts = ["".join(part["text"] for item in items for part in item.get(key) or ()) for key in ("summary", "content")]
    return *texts, calls


def answered(dialect, request, reply, results):
    """The request that follows a whole reply, with a result for each of its calls or else a new question."""
    call_ids = [call_id for call_id, _, _ in meaning_of(dialect, reply)[2]]
    outputs = list(zip(call_ids, results, strict=False))
    question = [] if outputs else [{"role": "user", "content": "And then?"}]
    if dialect == "responses":
        turns = request["input"]
        if isinstance(turns, str):
            turns = [{"role": "user", "content": turns}]
        items = [{"type": "function_call_output", "call_id": call_id, "output": text} for call_id, text in outputs]
        return request | {"input": [*turns, *reply["output"], *items, *question]}
    if dialect == "chat":
        messages = [{"role": "tool", "tool_call_id": call_id, "content": text} for call_id, text in outputs]
        return request | {"messages": [*request["messages"], reply["choices"][0]["message"], *messages, *question]}
    blocks = [{"type": "tool_result", "tool_use_id": call_id, "content": text} for call_id, text in outputs]
    turns = [{"role": "assistant", "content": reply["content"]}, *(question or [{"role": "user", "content": blocks}])]
    return request | {"messages": [*request["messages"], *turns]}


def tool_in(dialect, name="weather", schema=None):
    schema = schema or {"type": "object", "properties": {"zone": {"type": "string"}, "city": {"type": "string"}}}
    if dialect == "messages":
        return {"name": name, "description": "A tool.", "input_schema": schema}
    function = {"name": name, "description": "A tool.", "parameters": schema}
    return {"type": "function", "function": function} if dialect == "chat" else {"type": "function", **function}
