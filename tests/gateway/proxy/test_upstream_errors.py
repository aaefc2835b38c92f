"""An upstream's errors, however they are framed, and replies that are not what was asked for."""

import json
import re

import httpx
import pytest
from aiohttp import web

from cachewall.walls.canary import canary_of
from cachewall.walls.partition import Partition
from tests.support.deployment import HELLO, UPSTREAM_KEY, key_of
from tests.support.provider import CALLS
from tests.support.requests import GENERATIVE, PATHS, SCHEMA, plain
from tests.support.servers import free_port
from tests.support.standin import USAGE, answer, chunk, completion, events_of, frame

pytestmark = pytest.mark.held_and_unheld

WHY = "the value of top_p is wrong"
OPENINGS = {
    "chat": {"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]},
    "completions": {"choices": []},
    "responses": {"type": "response.created", "response": {"id": "resp_1"}},
    "messages": {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 3}}},
}


def framings(error):
    nested = json.dumps({"error": error})
    in_choice = {"choices": [{"index": 0, "delta": {}, "text": "", "finish_reason": "error", "error": error}]}
    return [
        frame(nested) + frame("[DONE]"),
        frame(error),
        frame(in_choice),
        frame([{"error": error}]),
        f"event: error\ndata: {json.dumps(error)}\n\n".encode(),
        f"error: {json.dumps(error)}\n\n".encode(),
        f"{nested}\n".encode(),
        json.dumps([{"error": error}], indent=2).encode(),
        f"data: {nested}".encode(),
    ]


def generic(deploy, upstream, **options):
    return deploy(upstream.url, kind="generic", **options)


@pytest.fixture(autouse=True)
def patient_opening(monkeypatch):
    monkeypatch.setattr("cachewall.calls.relay.OPENING_WAIT_S", 60)


@pytest.mark.parametrize("dialect", GENERATIVE)
def test_a_clients_error_in_a_stream_is_tried_once_and_keeps_its_status(deploy, upstream, dialect):
    gateway = generic(deploy, upstream)
    for number, framed in enumerate(framings({"code": 400, "message": WHY})):
        for events in ([framed], [OPENINGS[dialect], framed]):
            upstream.seen.clear()
            upstream.streams(*events)
            reply = gateway.post(PATHS[dialect], json=plain(dialect, stream=True))
            assert (reply.status_code, len(upstream.seen)) == (400, 1), number
            assert reply.json()["error"]["message"] == WHY


@pytest.mark.parametrize("dialect", PATHS)
def test_a_200_whose_whole_body_is_an_error_means_that_error(deploy, upstream, dialect):
    gateway = generic(deploy, upstream)
    error = {"code": 400, "message": WHY}
    for body in ({"error": error}, error, [{"error": error}], frame({"error": error})):
        upstream.replies(body)
        reply = gateway.post(PATHS[dialect], json=plain(dialect))
        assert (reply.status_code, reply.json()["error"]["message"]) == (400, WHY)
    assert len(upstream.seen) == 4


@pytest.mark.parametrize("dialect", GENERATIVE)
def test_a_servers_error_after_the_opening_is_retried_and_the_client_sees_one_opening(deploy, provider, dialect):
    serve = provider.handler

    async def fail_once(request, body):
        provider.handler = serve
        events = frame(OPENINGS[dialect]) + frame({"type": "error", "error": {"type": "api_error", "message": "x"}})
        return web.Response(body=events, content_type="text/event-stream")

    gateway = generic(deploy, provider)
    expected = events_of(gateway.post(PATHS[dialect], json=plain(dialect, stream=True)).text)
    provider.handler = fail_once
    events = events_of(gateway.post(PATHS[dialect], json=plain(dialect, stream=True)).text)
    assert (len(events), len(provider.seen)) == (len(expected), 3)


@pytest.mark.without("hold")
def test_an_opening_does_not_wait_long_for_the_first_token(gateway, upstream, monkeypatch):
    monkeypatch.setattr("cachewall.calls.relay.OPENING_WAIT_S", 0.01)
    gate = upstream.waits(OPENINGS["chat"])
    with gateway.stream() as stream:
        lines = stream.iter_lines()
        assert "assistant" in next(lines)
        gate.set()
        assert "data: [DONE]" in list(lines)


def failure_in(reply):
    assert reply.status_code == 200
    events = [event for event in events_of(reply.text) if event["type"].startswith("response.")]
    assert events[0]["type"] == "response.created" and events[-1]["type"] == "response.failed"
    return events[-1]["response"]["error"]["code"]


def test_codex_reads_that_its_context_is_full_from_a_failed_response(deploy, upstream):
    gateway, request = generic(deploy, upstream), plain("responses", stream=True)
    error = {"code": "context_length_exceeded", "message": "Too long."}
    upstream.streams(OPENINGS["responses"], {"type": "response.failed", "response": {"error": error}})
    assert failure_in(gateway.post("/v1/responses", json=request)) == error["code"]
    upstream.replies({"error": error}, 400)
    assert gateway.post("/v1/responses", json=request).status_code == 400
    as_codex = {"originator": "codex_cli_rs"}
    assert failure_in(gateway.post("/v1/responses", headers=as_codex, json=request)) == error["code"]


def test_a_response_fails_as_a_response_after_heartbeats_too(deploy, upstream):
    gate = upstream.hangs(then={"type": "error", "code": "context_length_exceeded", "message": "Too long."})
    gateway = generic(deploy, upstream, settings={"heartbeat_seconds": 0.05})
    with gateway.sdk("a").responses.stream(model="chat", input="Hello") as stream:  # It returns at the first heartbeat.
        gate.set()
        failed = next(event for event in stream if event.type == "response.failed")
    assert failed.response.error.code == "context_length_exceeded"


def test_the_reason_arrives_wherever_the_upstream_puts_it(gateway, upstream):
    def error_for(body, status=400):
        upstream.replies(body, status)
        reply = gateway.chat()
        assert reply.status_code == status
        return reply.json()["error"]

    result = {"violence": {"filtered": True, "severity": "medium"}}
    inner = {"code": "ResponsibleAIPolicyViolation", "content_filter_result": result}
    error = error_for({"error": {"message": "Filtered.", "code": "content_filter", "innererror": inner}})
    assert (error["code"], error["innererror"]) == ("content_filter", inner)

    raw = json.dumps({"error": {"message": "prompt is too long"}})
    error = error_for({"error": {"message": "Provider returned error", "code": 400, "metadata": {"raw": raw}}})
    assert error["message"] == "Provider returned error: prompt is too long"
    assert (error["code"], json.loads(error["metadata"]["raw"])) == ("context_length_exceeded", json.loads(raw))

    problem = {"type": "less_than_equal", "loc": ["body", "top_p"], "msg": "Too high", "ctx": {"le": 1}}
    for body in ({"detail": [problem]}, {"object": "error", "message": {"detail": [problem]}}):
        error = error_for(body, 422)
        assert (error["message"], error["param"], error["detail"]) == ("top_p: Too high", "top_p", [problem])
    assert error_for({"detail": [problem | {"input": "x" * 2**21}]}, 422)["message"] == "Too high"

    assert error_for(b"1 validation error\ntop_p\n  Too high")["message"] == "1 validation error\ntop_p\n  Too high"

    details = [{"@type": "google.rpc.BadRequest", "fieldViolations": [{"field": "tools", "description": WHY}]}]
    error = error_for([{"error": {"code": 400, "message": "Invalid argument.", "details": details}}])
    assert (error["details"], error["param"]) == (details, "tools")

    error = error_for({"error": {"message": WHY, "code": "invalid_image", "type": "image_error"}})
    assert (error["code"], error["type"]) == ("invalid_image", "image_error")
    error = error_for({"error": {"message": WHY, "code": "model_not_found"}}, 404)
    assert (error["code"], error["upstream_code"]) == ("not_found", "model_not_found")
    assert error_for({"error": {"message": WHY, "code": "cross_tenant_leak"}})["code"] == "invalid_request"

    moderated = {"reasons": ["violence"], "flagged_input": "Hello"}
    assert error_for({"error": {"message": "Flagged.", "metadata": moderated}}, 403)["metadata"] == moderated


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
def test_the_details_hold_no_secret_no_account_and_no_cache_signal(deploy, upstream, dialect):
    sent = []

    async def tell_all(request, body):
        private = {
            "input": body,
            "said": f"{body} {UPSTREAM_KEY}",
            body.get("cache_salt", ""): "a key",
            "consumer": "consumer-77",
            "note": "Not allowed for organization org-abc.",
            "cached_tokens": 4242,
            "cacheHit": True,
            "prefill": 4242,
            "words": "It has 4242 cached tokens, and cache_read_input_tokens=4242.",
            "why": WHY,
        }
        raw = json.dumps({"error": {"message": "No.", **private}})
        error = {"message": f"Bad: {json.dumps(private)}", "innererror": private, "metadata": {"raw": raw}}
        sent.append(json.dumps(error))
        return web.json_response({"error": error, "user_id": "consumer-77"}, status=400)

    upstream.handler = tell_all
    reply = deploy(upstream.url).post(PATHS[dialect], json=plain(dialect))
    assert reply.json()["error"]["innererror"]["why"] == WHY
    for private in (
        upstream.seen[-1].body["cache_salt"][:8],
        "zqx",
        UPSTREAM_KEY,
        "consumer-77",
        "org-abc",
        "cacheHit",
    ):
        assert private in sent[-1] and private not in reply.text
    assert not re.search(r"\b4242\b", reply.text)


def test_details_are_bounded(gateway, upstream):
    deep = "x"
    for _ in range(40):
        deep = {"inner": deep}
    upstream.replies({"error": {"message": WHY, "cause": deep, "details": [{"why": "word " * 500}] * 200}}, 400)
    reply = gateway.chat()
    assert reply.status_code == 400 and len(reply.content) < 12_000


def test_a_foreign_canary_in_the_details_stops_the_error(gateway, upstream):
    canary = canary_of(Partition("b", ("tenant", "b")), gateway.gateway.snapshot.keyring)
    escaped = "".join(f"\\u{ord(letter):04x}" for letter in canary)
    raw = f'{{"error": {{"why": "{escaped}"}}}}'
    upstream.replies({"error": {"message": WHY, "metadata": {"raw": raw}}}, 400)
    assert gateway.chat().json()["error"]["code"] == "cross_tenant_leak"


def test_a_stream_is_read_whatever_its_content_type_and_without_its_last_blank_line(gateway, upstream):
    body = b"\n" + frame(chunk("Ready.")) + frame(chunk(finish="stop")).rstrip()
    for content_type in ("application/json", "text/plain", "text/event-stream"):
        upstream.replies(body, headers={"content-type": content_type})
        assert events_of(gateway.chat(stream=True).text)[-2]["choices"][0]["finish_reason"] == "stop"
    upstream.replies(json.dumps(completion(), indent=1).encode(), headers={"content-type": "text/event-stream"})
    assert all("Ready." in gateway.chat(stream=stream).text for stream in (False, True))


def test_the_sdks_read_a_whole_reply_to_a_streamed_request(deploy, provider):
    serve = provider.handler
    provider.handler = lambda request, body: serve(request, {k: v for k, v in body.items() if "stream" not in k})
    gateway = generic(deploy, provider)
    sdk, arguments = gateway.sdk("a"), [call[1] for call in CALLS]

    tools = [{"type": "function", "function": {"name": "weather"}}]
    with sdk.chat.completions.stream(model="chat", messages=HELLO, tools=tools) as stream:
        calls = stream.get_final_completion().choices[0].message.tool_calls
    assert [json.loads(call.function.arguments) for call in calls] == arguments
    chunks = sdk.completions.create(model="chat", prompt="Hello", stream=True)
    assert "".join(one.choices[0].text for one in chunks) == provider.text
    with sdk.responses.stream(model="chat", input="Hello") as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == provider.text
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    with gateway.anthropic("a").messages.stream(model="chat", max_tokens=9, messages=HELLO, tools=tools) as stream:
        message = stream.get_final_message()
    assert [block.input for block in message.content[1:]] == arguments
    assert message.content[0].signature and message.stop_reason == "tool_use"


@pytest.fixture
def priced(deploy, upstream):
    spare = {"upstream": "pool", "prices": {"input": 1, "output": 10}}
    return deploy(upstream.url, settings={"models": {"chat": spare | {"fallbacks": "spare"}, "spare": spare}})


def test_an_unreadable_reply_is_tried_once_and_charged_by_its_count(priced, upstream):
    upstream.replies({"choices": "none", "usage": USAGE})
    reply = priced.chat()
    assert (reply.status_code, reply.headers["x-should-retry"], len(upstream.seen)) == (502, "false", 1)
    counts = priced.deployment.counts(1)
    assert (counts.failed_requests, counts.quota_tokens, counts.estimated_tokens) == (1, 102, 0)
    assert counts.cost_nanos == 120_000


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_too_large_is_tried_once_and_charged_an_estimate(priced, upstream, monkeypatch, stream):
    monkeypatch.setattr("cachewall.dialects.sse.MAX_EVENT_BYTES", 1000)
    monkeypatch.setattr("cachewall.upstreams.transport.Response.body.__defaults__", (1000, None, b""))
    upstream.handler = lambda request, body: answer(request, body, "word " * 4000)
    assert "too large" in priced.chat(stream=stream, max_tokens=5000).text
    counts = priced.deployment.counts(1)
    assert len(upstream.seen) == 1 and counts.quota_tokens == counts.estimated_tokens > 5000
    assert counts.estimated_cost_nanos > 5000 * 10_000


def test_the_log_says_why_each_attempt_failed(deploy, gateway, upstream, log_line):
    async def reset(request, body):
        upstream.replies({"error": {"message": "a private word"}}, 500)
        failing = upstream.handler

        async def fail(request, body):
            upstream.handler = answer
            return await failing(request, body)

        upstream.handler = fail
        request.transport.abort()
        return web.Response()

    upstream.handler = reset
    line = log_line(gateway.chat())
    assert line["status"] == 200 and "private" not in str(line)
    assert "reset" in line["failure_causes"][0] and line["failure_causes"][1:] == ["it answered 500"]
    line = log_line(deploy(f"http://127.0.0.1:{free_port()}/v1", kind="generic").chat())
    assert line["failure_causes"] == [line["cause"]] == ["it refused the connection"]


def test_the_clients_own_ids_are_logged_bounded_and_as_text(gateway, log_line):
    traceparent = f"00-{'ab' * 16}-{'cd' * 8}-01"
    headers = {"x-request-id": b"a\tb\xff", "x-client-request-id": "x" * 5000, "traceparent": traceparent}
    line = log_line(gateway.chat(headers=headers))
    assert (line["x_request_id"], line["x_client_request_id"], line["traceparent"]) == ("a?b?", "x" * 128, traceparent)


def test_the_values_of_a_repeated_id_are_all_logged(gateway, log_line):
    headers = [("x-api-key", key_of("a")), ("x-request-id", "first"), ("x-request-id", "second")]
    assert log_line(httpx.get(f"{gateway.url}/v1/models", headers=headers))["x_request_id"] == "first,second"
