"""What Codex and Claude Code send and expect, on the Responses and Messages routes."""

import asyncio
import json
import threading

import httpx
import openai
import pytest

from cachewall.calls.relay import builder_for
from cachewall.dialects.sse import Event
from cachewall_wire.errors import ApiError
from tests.support.deployment import key_of
from tests.support.provider import response_events
from tests.support.rebuilding import build
from tests.support.requests import PATHS, plain
from tests.support.standin import frame, open_stream

HI = {"role": "user", "content": "Hi"}
FETCH = {"type": "web_fetch_20260309", "name": "web_fetch", "allowed_domains": ["example.com"], "max_uses": 1}
RESPONSE = {"id": "resp_1", "status": "completed", "output": [], "usage": {"input_tokens": 9, "output_tokens": 1}}


def sent(dialect, request, kind, **walls):
    return json.loads(build(dialect, request, kind, **walls).http.body)


def adding(tool):
    block = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}
    return {"messages": [HI, {"role": "system", "content": [block]}]}


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        ("responses", {"input": [HI, {"type": "configuration_update", "reasoning": {"effort": "high"}}]}),
        ("responses", {"input": [{"type": "function_call", "call_id": "c", "encrypted_function_args": []}]}),
        (
            "responses",
            {
                "input": [
                    {
                        "type": "agent_message",
                        "author": "/root",
                        "recipient": "/root/tests",
                        "content": [
                            {"type": "input_text", "text": "Go."},
                            {"type": "encrypted_content", "encrypted_content": "e30"},
                        ],
                    }
                ]
            },
        ),
        ("responses", {"tools": [{"type": "web_search", "filters": {"blocked_domains": ["example.com"]}}]}),
        ("responses", {"tools": [{"type": "web_search", "filters": {"no_news": True}, "strictness": 2}]}),
        ("responses", {"moderation": {"model": "omni-moderation-latest", "policy": {"input": {"mode": "block"}}}}),
        ("responses", {"prompt_cache_retention": "in_memory"}),
        ("messages", {"tools": [FETCH | {"url_sources": {"user_input": {"type": "none"}}, "use_cache": False}]}),
        ("messages", {"tools": [FETCH | {"blocked_ports": [22]}]}),
        ("messages", adding(FETCH | {"allowed_callers": ["direct"], "strict": True})),
        ("messages", {"safeguards": [{"type": "dangerous_tool_use", "classifier_context": {"rules": {"deny": []}}}]}),
    ],
)
def test_what_an_agent_needs_and_what_restricts_arrives(dialect, fields):
    call = build(dialect, plain(dialect) | fields, "openai" if dialect == "responses" else "anthropic")
    assert fields.items() <= json.loads(call.http.body).items() and not call.dropped


def test_a_tool_that_is_refused_in_tools_is_refused_in_a_block():
    with pytest.raises(ApiError, match=r"definition\.type"):
        build("messages", plain("messages") | adding({"type": "advisor_20260301", "name": "advisor"}), "anthropic")


def test_tools_that_open_the_input_carry_the_marker():
    namespace = {"type": "namespace", "name": "functions", "tools": [{"type": "function", "name": "run"}]}
    item = {"type": "additional_tools", "role": "developer", "tools": [namespace]}
    marked = sent("responses", plain("responses", input=[item, HI]), "openai", marker=True)
    assert "zqx" in marked["instructions"] and "zqx" in marked["input"][0]["tools"][0]["description"]


def test_the_headers_that_say_how_to_read_a_request_arrive(deploy, upstream):
    headers = {"openai-beta": "responses_multi_agent=v1", "x-openai-internal-codex-responses-lite": "true"}
    deploy(upstream.url, kind="openai").post(PATHS["responses"], "a", headers, json=plain("responses"))
    assert {name: upstream.seen[-1].headers.get(name) for name in headers} == headers


@pytest.mark.parametrize(
    "kind", ["vllm", "sglang", "llamacpp", "ollama", "deepseek", "openrouter", "generic", "anthropic"]
)
@pytest.mark.parametrize("marker", [False, True])
def test_the_billing_block_changes_the_prompt_only_for_anthropic(kind, marker):
    def systems(request_hash):
        line = f"x-anthropic-billing-header: cc_version=2.1.358.a77; cc_entrypoint=cli; cch={request_hash};"
        blocks = [{"type": "text", "text": line}, {"type": "text", "text": "Be brief."}]
        requests = [plain("messages", system=system) for system in (blocks, f"{line}\nBe brief.")]
        return [json.dumps(sent("messages", request, kind, marker=marker)["system"]) for request in requests]

    for first, second in zip(systems("0a1b2"), systems("3c4d5"), strict=True):
        assert "Be brief." in first
        assert (first != second) == ("billing" in first) == (kind == "anthropic")


def assembled(dialect, events):
    builder = builder_for(build(dialect, plain(dialect), force_stream=True), plain(dialect), "r", "id", 1)
    for event in events:
        builder.feed(Event(b"", json.dumps(event).encode()))
    builder.finish()
    return builder.assembled()[0].body


def call(name, **arguments):
    return {"type": "tool_use", "id": f"id_{name}", "name": name, "input": arguments}


def start(index, block):
    return {"type": "content_block_start", "index": index, "content_block": block}


def piece(index, partial_json):
    return {
        "type": "content_block_delta",
        "index": index,
        "delta": {"type": "input_json_delta", "partial_json": partial_json},
    }


def said(index, text):
    return {"type": "content_block_delta", "index": index, "delta": {"type": "text_delta", "text": text}}


def message_from(*events):
    opening = {"type": "message_start", "message": {"content": []}}
    return assembled("messages", [opening, *events, {"type": "message_stop"}])


TEXT, F, G = {"type": "text", "text": ""}, call("f"), call("g")
X, Y = '{"x": 1}', '{"y": 2}'


@pytest.mark.parametrize(
    "events",
    [
        pytest.param([start(1, TEXT), said(1, "Hi"), start(3, F), piece(3, X), start(7, G), piece(7, Y)], id="gaps"),
        pytest.param(
            [start(0, TEXT), said(0, "Hi"), start(0, F), piece(0, X), start(0, G), piece(0, Y)], id="one index"
        ),
        pytest.param(
            [start(None, TEXT), said(None, "Hi"), start(None, F), piece(None, X), start(None, G), piece(None, Y)],
            id="no index",
        ),
        pytest.param([said(0, "H"), said(0, "i"), start(1, F), piece(1, X), start(2, G), piece(2, Y)], id="no start"),
        pytest.param(
            [start(0, TEXT), start(1, F), start(2, G), piece(2, Y), said(0, "Hi"), piece(1, X)], id="interleaved"
        ),
        pytest.param(
            [start(0, TEXT), said(0, "Hi"), start(1, F), piece(0, X), start(2, G), piece(0, Y)], id="wrong index"
        ),
        pytest.param(
            [said(0, "Hi"), start(1, F), piece(1, X[:3]), start(1, F), piece(1, X[3:]), start(2, call("g", y=2))],
            id="started twice",
        ),
    ],
)
def test_each_piece_of_a_loose_stream_reaches_its_block(events):
    assert message_from(*events)["content"] == [TEXT | {"text": "Hi"}, call("f", x=1), call("g", y=2)]


def test_a_stream_without_message_start_is_a_message_with_a_count():
    outcome = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 5}}
    message = assembled("messages", [start(0, TEXT), said(0, "東京"), outcome])
    assert message["content"] == [TEXT | {"text": "東京"}]
    assert message["usage"]["input_tokens"] > 0 and message["usage"]["output_tokens"] == 5


def test_half_a_call_is_left_out_as_in_a_whole_message():
    stop = {"type": "content_block_stop", "index": 1, "incomplete": True}
    message = message_from(start(0, TEXT), said(0, "Hi"), start(1, F), piece(1, '{"x"'), stop)
    assert message["content"] == [TEXT | {"text": "Hi"}]
    assert message["incomplete_content"] == [
        {"type": "incomplete_tool_use", "name": "f", "tool_use_id": "id_f", "partial_json": '{"x"'}
    ]


def test_a_response_whose_last_event_has_no_output_is_assembled_from_its_items():
    item = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    events = [{"type": "response.output_item.done", "item": item}, {"type": "response.completed", "response": RESPONSE}]
    assert assembled("responses", events)["output"] == [item]


def falls_silent(upstream, events_before):
    """Have the upstream pause after so many events, until the event that is returned is set."""
    resume = threading.Event()

    async def handler(request, body):
        response = await open_stream(request)
        for number, event in enumerate(response_events(RESPONSE)):
            if number == events_before:
                await asyncio.to_thread(resume.wait, 30)
            await response.write(frame(event))
        return response

    upstream.handler = handler
    return resume


@pytest.mark.parametrize("timing", ["off", "always"])
@pytest.mark.parametrize("events_before", [0, 1])
def test_every_silence_on_responses_gets_events(deploy, upstream, timing, events_before):
    resume = falls_silent(upstream, events_before)
    gateway = deploy(
        upstream.url, kind="openai", tenants={"a": {"timing": timing}}, settings={"heartbeat_seconds": 0.02}
    )
    lines = []
    with httpx.stream(
        "POST",
        gateway.url + PATHS["responses"],
        json=plain("responses", stream=True),
        headers={"x-api-key": key_of("a")},
    ) as stream:
        for line in stream.iter_lines():
            lines.append(line)
            if lines.count('data: {"type":"keepalive"}') == 3:
                resume.set()
    assert resume.is_set() and "event: response.completed" in lines


@pytest.mark.parametrize("events_before", [0, 1])
def test_the_sdks_helper_reads_a_stream_with_heartbeats(deploy, upstream, events_before):
    resume = falls_silent(upstream, events_before)
    gateway = deploy(
        upstream.url, kind="openai", tenants={"a": {"timing": "off"}}, settings={"heartbeat_seconds": 0.02}
    )
    client = openai.OpenAI(base_url=gateway.url + "/v1", api_key=key_of("a"), max_retries=0)
    with client, client.responses.stream(model="chat", input="Hi") as stream:  # Only a heartbeat can send the head.
        if events_before:
            next(event for event in stream if event.type == "keepalive")
        resume.set()
        assert stream.get_final_response().status == "completed"
