"""What comes back."""

import asyncio
import json
import logging
import re
import socket
import threading

import httpx
import openai
import pytest
from aiohttp import web

from tests.support.deployment import HELLO, UPSTREAM_KEY, key_of
from tests.support.servers import eventually, free_port
from tests.support.standin import USAGE, chunk, completion, events_of, frame, json_route, open_stream

pytestmark = pytest.mark.held_and_unheld

MISS_USAGE = USAGE | {"prompt_tokens_details": None}
HIT_HEADERS = {"openai-processing-ms": "7", "server-timing": "x;dur=7", "x-ratelimit-remaining-tokens": "9"}


def visible(reply):
    """All that a tenant gets, less the fresh id and the arrival time."""
    text = re.sub(r'"created":\d+', "", reply.text.replace(reply.headers.get("x-request-id", "-"), ""))
    return text, {k: v for k, v in reply.headers.items() if k not in ("date", "x-request-id")}


def with_timings(value):
    """The same reply with a field that nobody has heard of in every object."""
    if isinstance(value, dict):
        return {key: with_timings(item) for key, item in value.items()} | {"novel_ms": 7}
    return [with_timings(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.isolation
def test_a_hit_and_a_miss_give_the_same_bytes(gateway, upstream, stream):
    through, direct = [], []
    body = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    for hit in (False, True):
        if stream and hit:
            events = [chunk("Hi", usage=USAGE), chunk(finish="stop"), {"choices": [], "sglext": {"device": 64}}]
            upstream.streams(b": ping\n\n", *with_timings(events), "[DONE]", headers=HIT_HEADERS)
        elif stream:
            upstream.streams(chunk("Hi"), chunk(finish="stop"), {"choices": [], "usage": MISS_USAGE}, "[DONE]")
        elif hit:
            upstream.replies(with_timings(completion(id="up-2", created=2)), headers=HIT_HEADERS)
        else:
            upstream.replies(completion(usage=MISS_USAGE))
        through.append(visible(gateway.chat(**body)))
        direct.append(visible(httpx.post(f"{upstream.url}/chat/completions", json=body)))
    assert through[0] == through[1]
    assert '"prompt_tokens":100' in through[0][0]
    assert "cached_tokens" in direct[1][0]  # the control: without the gateway the hit shows
    assert "cached_tokens" not in direct[0][0] + through[1][0]


def test_content_passes_unchanged(gateway, upstream):
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"cached_tokens": 1}'}}
    message = {"role": "assistant", "content": None, "reasoning_content": "é\u2028😀", "tool_calls": [call]}
    token = {"token": "x", "logprob": -0.25, "bytes": [120]}
    logprobs = {"content": [token | {"top_logprobs": [token]}], "refusal": None}
    choice = {"index": 0, "message": message, "logprobs": logprobs, "finish_reason": "tool_calls"}
    upstream.replies(completion(choices=[choice]))
    reply = gateway.chat().json()
    assert (reply["choices"], reply["model"]) == ([choice], "chat")
    openai.types.chat.ChatCompletion.model_validate(reply)


def test_usage_is_always_asked_for_and_shown_only_on_request(gateway, upstream):
    assert "usage" not in gateway.chat(stream=True).text
    assert upstream.seen[0].body["stream_options"] == {"include_usage": True}
    *_, usage, done = events_of(gateway.chat(stream=True, stream_options={"include_usage": True}).text)
    assert (usage["choices"], usage["usage"]["total_tokens"], done) == ([], 102, "[DONE]")


def test_a_stream_is_relayed_as_it_comes_and_its_connection_is_reused(gateway, upstream):
    first_arrived = threading.Event()

    async def wait_for_the_client(request, body):
        response = await open_stream(request, chunk("first"))
        await asyncio.to_thread(first_arrived.wait, 60)
        await response.write_eof(frame(chunk("second" if first_arrived.is_set() else "late", "stop")) + frame("[DONE]"))
        return response

    upstream.handler = wait_for_the_client
    upstream.side_routes["/tokenize"] = json_route({"count": 9})  # A 404 there would end the connection.
    for _ in range(2):
        texts = []
        for event in gateway.sdk("a").chat.completions.create(model="chat", messages=HELLO, stream=True):
            texts.append(event.choices[0].delta.content)
            first_arrived.set()
        assert texts == ["first", "second"]
    assert upstream.seen[0].peer == upstream.seen[1].peer


@pytest.mark.parametrize(("stream", "begun"), [(False, False), (True, False), (True, True)])
def test_a_client_that_leaves_cancels_the_upstream(gateway, upstream, stream, begun):
    upstream.hangs(*[chunk("a")] * begun)
    body = json.dumps({"model": "chat", "messages": HELLO, "stream": stream})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nx-api-key: {key_of('a')}\r\ncontent-length: {len(body)}"
    with socket.create_connection(("127.0.0.1", httpx.URL(gateway.url).port), 30) as client:
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: upstream.seen)
        if begun:
            assert client.recv(4096).startswith(b"HTTP/1.1 200")
        assert upstream.cancelled == []
    assert eventually(lambda: upstream.cancelled) == upstream.seen


@pytest.mark.parametrize(
    ("status", "body", "expected", "code", "words"),
    [
        (400, {"error": {"message": "bad top_p", "code": 400}}, 400, "invalid_request", "bad top_p"),
        (400, {"object": "error", "message": "over the context length"}, 400, "context_length_exceeded", "over the"),
        (429, [{"error": {"message": "slow down"}}], 429, "rate_limit_exceeded", "rate limit"),
        (401, {"error": {"message": "wrong key"}}, 502, "upstream_error", "gateway's own account"),
        (500, b"<html>oops", 502, "upstream_error", "status 500"),
        (503, {"error": "busy"}, 503, "upstream_unavailable", "busy"),
        (200, {"error": {"message": "late failure"}}, 502, "upstream_error", "late failure"),
        (200, b"\xff\xfe", 502, "upstream_error", "could not be read"),
        (200, b"[" * 100_000, 502, "upstream_error", "could not be read"),
        (200, {"choices": "none"}, 502, "upstream_error", "could not be read"),
        (200, {}, 502, "upstream_error", "could not be read"),
    ],
    ids=lambda value: str(value)[:24],
)
@pytest.mark.without("hold")
def test_upstream_failures_take_the_dialects_shape(gateway, upstream, status, body, expected, code, words):
    upstream.replies(body, status, {"retry-after": "7"})
    for stream in (False, True):
        reply = gateway.chat(stream=stream)
        assert (reply.status_code, reply.json()["error"]["code"]) == (expected, code)
        assert words in reply.json()["error"]["message"]
        assert status != 429 or reply.headers["retry-after"] == "7"


@pytest.mark.isolation
def test_an_error_that_quotes_the_request_gives_no_secret_away(deploy, upstream):
    async def quote(request, body):
        return web.json_response({"error": {"message": f"{body} {request.headers['authorization']}"}}, status=400)

    upstream.handler = quote
    text = deploy(upstream.url, kind="cachewall").chat().text
    sent = upstream.seen[0].body
    assert "Hello" in text
    assert not [secret for secret in (sent["cache_salt"], sent["cache_owner"], UPSTREAM_KEY) if secret[:8] in text]


@pytest.mark.parametrize("ending", [[], [b"data: {broken\n\n"], [b"data: {"], [{"error": {"message": "x"}}, "[DONE]"]])
def test_a_stream_that_breaks_ends_in_an_error_event(gateway, upstream, ending):
    upstream.streams(b"".join(map(frame, [chunk("Hi"), *ending])))
    first, last = events_of(gateway.chat(stream=True).text)
    assert (first["choices"][0]["delta"], last["error"]["code"]) == ({"content": "Hi"}, "upstream_error")


@pytest.mark.parametrize("sent", [b"", b"not http\r\n\r\n", b"HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{"])
def test_a_garbled_upstream_is_a_502(gateway, upstream, sent):
    async def garble(request, body):
        request.transport.write(sent)
        request.transport.close()
        return web.Response()

    upstream.handler = garble
    assert gateway.chat().status_code == 502


def test_a_dead_upstream_is_a_503(deploy):
    reply = deploy(f"http://127.0.0.1:{free_port()}/v1").chat()
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "upstream_unavailable")


@pytest.mark.parametrize("events", [[], [b": ping\n\n"], [chunk("a")]])
def test_a_silent_upstream_times_out(deploy, upstream, events):
    upstream.hangs(*events)
    gateway = deploy(upstream.url, upstream={"timeouts": {"first_byte_seconds": 0.3, "idle_seconds": 0.3}})
    assert "did not answer in time" in gateway.chat(stream=True).text


def test_a_redirect_is_not_followed(gateway, upstream):
    upstream.replies(b"", 307, {"location": f"{upstream.url}/elsewhere"})
    assert gateway.chat().status_code == 502
    assert not any("elsewhere" in seen.path for seen in upstream.seen)


def test_the_log_has_the_request_id_and_nothing_private(gateway, upstream, caplog):
    caplog.set_level(logging.INFO, "cachewall")
    request_id = gateway.chat().headers["x-request-id"]
    [record] = eventually(lambda: [r for r in caplog.records if request_id in str(vars(r))])
    assert record.fields["tenant"] == "a"
    assert not re.search(f"Hello|Ready|{key_of('a')}|{upstream.seen[0].body['cache_salt']}", str(vars(record)))
