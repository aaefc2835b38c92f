"""A model that reasons, behind the gateway, in each dialect."""

import json

import pytest

pytestmark = pytest.mark.without("probes")  # A scripted model takes one request at a time.

ASK = [{"role": "user", "content": "Lima?"}]
REPLY = '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "weather", "arguments": {"city": "Lima"}}\n</tool_call>'
WEATHER = {"name": "weather", "parameters": {"type": "object"}}


@pytest.fixture
def gateway(deploy, qwen):
    qwen.will_say(REPLY)
    return deploy(qwen.backend.url, kind="cachewall")


def test_responses_has_the_reasoning_and_the_call_and_takes_them_back(gateway, qwen):
    sdk = gateway.sdk("a")
    request = {"model": "chat", "input": ASK, "tools": [{"type": "function", **WEATHER}], "temperature": 0}
    with sdk.responses.stream(**request) as stream:
        streamed = stream.get_final_response()
    for reply in (streamed, sdk.responses.create(**request)):
        reasoning, call = reply.output
        assert [part.text for part in reasoning.summary or reasoning.content] == ["Hm."]
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Lima"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "mild"}
    sdk.responses.create(**request | {"input": [*ASK, *reply.output, result], "reasoning": {"effort": "none"}})
    assert "<think>Hm.</think><tool_call>" in qwen.prompt
    assert qwen.prompt.endswith("mild<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")


def test_messages_has_the_reasoning_and_the_call_and_takes_them_back(gateway, qwen):
    sdk = gateway.anthropic("a")
    request = {
        "model": "chat",
        "messages": ASK,
        "tools": [{"name": "weather", "input_schema": {"type": "object"}}],
        "max_tokens": 4096,
        "thinking": {"type": "enabled", "budget_tokens": 2048},
    }
    with sdk.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for reply in (streamed, sdk.messages.create(**request)):
        thinking, call = reply.content
        assert (thinking.thinking, call.input, reply.stop_reason) == ("Hm.", {"city": "Lima"}, "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "mild"}
    turns = [*ASK, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    sdk.messages.create(**request | {"messages": turns})
    assert "<think>Hm.</think><tool_call>" in qwen.prompt
    sdk.messages.create(**request | {"thinking": {"type": "disabled"}})
    assert qwen.prompt.endswith("<think>\n\n</think>\n\n")


def test_the_door_counts_what_the_settings_add_to_a_prompt(gateway, qwen):
    limit = qwen.backend.engine.capacity.max_model_len
    counts = []
    for settings in ({}, {"reasoning_effort": "none"}, {"reasoning": {"enabled": False}}, {"functions": [WEATHER]}):
        reply = gateway.chat(max_tokens=32000, **settings)
        counts.append(reply.json()["usage"]["prompt_tokens"])
        prompt_tokens = len(qwen.backend.engine.tokenizer.encode(qwen.prompt, add_special=False))
        assert int(reply.headers["x-cachewall-max-tokens"]) == limit - prompt_tokens
    assert counts[0] < counts[1] == counts[2] < counts[3]
