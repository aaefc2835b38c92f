"""Translation in a running gateway: the SDKs, the walls, fallbacks, errors and counting."""

import json
import re

import pytest
from aiohttp import web

from cachewall.walls.canary import canary_of
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition
from tests.support.deployment import SECRET
from tests.support.provider import ANSWER, CALLS, Provider
from tests.support.requests import PATHS, plain
from tests.support.standin import chunk, completion, events_of, frame
from tests.support.translating import DIRECTIONS, answered, meaning_of, read_by_sdk, tool_in

CARD = "4111 1111 1111 1111"
STREAM = {"content-type": "text/event-stream"}
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 2048}


def only(dialect, **model):
    return {"models": {"chat": {"upstream": "pool", "name": "served", "dialects": [dialect], **model}}}


def serving(deploy, provider, dialect, **options):
    if dialect == "messages":
        return deploy(provider.root, kind="anthropic", **options)
    return deploy(provider.url, kind="openai", settings=only(dialect), **options)


def by_sdk(gateway, dialect, request, *, stream):
    """The whole reply, from the SDK's own helper if it is streamed."""
    if dialect == "messages":
        api, final = gateway.anthropic("a").messages, "get_final_message"
    elif dialect == "chat":
        api, final = gateway.sdk("a").chat.completions, "get_final_completion"
    else:
        api, final = gateway.sdk("a").responses, "get_final_response"
    if not stream:
        return api.create(**request).to_dict()
    with api.stream(**request) as events:
        return getattr(events, final)().to_dict(warnings=False)


@pytest.mark.held_and_unheld
@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_an_sdk_finishes_a_task_with_tools_and_hits_the_cache(deploy, provider, source, target):
    gateway = serving(deploy, provider, target)
    for stream in (False, True):
        request = plain(source, f"Weather? {stream}", tools=[tool_in(source)])
        reply = by_sdk(gateway, source, request, stream=stream)
        assert meaning_of(source, reply)[2] == [(call_id, "weather", arguments) for call_id, arguments in CALLS]
        reply = by_sdk(gateway, source, answered(source, request, reply, ["Mild.", "Mild."]), stream=stream)
        assert meaning_of(source, reply)[1:] == (ANSWER, [])
        assert f"Weather? {stream}" in provider.reused[-1]
    assert all(seen.path.endswith((PATHS[target], "tokens")) for seen in provider.seen)
    assert gateway.deployment.counts(4).output_tokens == 20


def test_a_served_dialect_is_not_translated_and_the_header_names_one_that_is(deploy, provider):
    gateway = deploy(provider.url, kind="openai")
    requests = [("chat", {}), ("messages", {}), ("messages", {"stop_sequences": ["END"]})]
    replies = [gateway.post(PATHS[dialect], json=plain(dialect, **more)) for dialect, more in requests]
    assert [reply.headers.get("x-cachewall-translated") for reply in replies] == [None, "responses", "chat"]


def test_each_dialect_gets_its_own_headers_and_none_of_the_clients(deploy, upstream):
    deploy(upstream.root, kind="anthropic").post(PATHS["responses"], "a", {"openai-beta": "x"}, json=plain("responses"))
    headers = upstream.seen[-1].headers
    assert (headers.get("anthropic-version"), headers.get("openai-beta")) == ("2023-06-01", None)


@pytest.mark.isolation
@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_tenants_share_no_prefix_and_a_hit_looks_like_a_miss(deploy, provider, source, target):
    unwalled = {"cache": {"partition": "none"}}
    gateway = serving(deploy, provider, target, tenants={"a": {}, "b": {}, "c": unwalled, "d": unwalled})

    def ask(tenant):
        provider._numbers = iter([1] * 1000)
        reply = gateway.post(PATHS[source], tenant, json=plain(source, "A secret question.", stream=True))
        return re.sub(r'"created(_at)?":\d+', "", reply.text.replace(reply.headers["x-request-id"], ""))

    miss, hit, *_ = map(ask, "aabcd")
    assert ["secret question" in reused for reused in provider.reused] == [False, True, False, False, True]
    assert miss == hit


@pytest.mark.parametrize("source", ["messages", "responses"])
def test_a_translated_request_is_proven_by_the_proofs_of_the_upstreams_dialect(deploy, engine, log_line, source):
    gateway = deploy(engine.url, settings=only("chat"))
    gateway.wait_for_proofs()
    reply = gateway.post(PATHS[source], json=plain(source, tools=[tool_in(source)]))
    assert (reply.status_code, log_line(reply)["held"]) == (200, False)
    assert "cache_salt" in engine.seen[-1].body
    assert list(gateway.status()["partition"]) == ["chat"]


def test_sealed_reasoning_is_redacted_and_counted_once_it_is_opened(deploy, upstream):
    message = {"content": "Hi", "reasoning_content": f"Use {CARD}. " + "one more word " * 400}
    upstream.replies(completion(choices=[{"message": message, "finish_reason": "stop"}]))
    policies = {"a": {"redact": {"detect": ["cards"]}}}
    gateway = deploy(upstream.url, kind="generic", settings=only("chat"), tenants=policies)
    reply = gateway.post(PATHS["responses"], json=plain("responses")).json()
    reply["output"][0]["summary"] = []
    request = answered("responses", plain("responses"), reply, [])
    gateway.post(PATHS["responses"], json=request)
    assert upstream.seen[-1].body["messages"][1]["reasoning_content"].startswith("Use [REDACTED card].")
    assert gateway.post("/v1/responses/input_tokens", json=request).json()["input_tokens"] > 1000


@pytest.mark.isolation
@pytest.mark.parametrize("source", ["messages", "responses"])
def test_a_foreign_canary_stops_a_translated_stream(deploy, upstream, source):
    canary = canary_of(Partition("a", ("tenant", "a")), Keyring(SECRET))
    events = [chunk("Well, "), chunk(canary[:9]), chunk(canary[9:]), chunk(finish="stop"), "[DONE]"]
    upstream.replies(b"".join(map(frame, events)), headers=STREAM)
    gateway = deploy(upstream.url, kind="generic", settings=only("chat"), tenants={"b": {}, "c": {"canaries": "off"}})
    stopped, unscanned = (gateway.post(PATHS[source], tenant, json=plain(source, stream=True)).text for tenant in "bc")
    assert "cross_tenant_leak" in stopped and "zqx" not in stopped and canary[9:] in unscanned


@pytest.mark.held_and_unheld
def test_an_overflow_has_the_callers_shape_and_wording(deploy, upstream):
    words = "This model's maximum context length is 1000 tokens. However, your messages resulted in 1200 tokens."
    upstream.replies({"error": {"message": words, "code": "context_length_exceeded"}}, 400)
    gateway = deploy(upstream.url, kind="generic", settings=only("chat"))
    reply = gateway.post(PATHS["messages"], json=plain("messages", stream=True))
    assert (reply.status_code, reply.json()["type"]) == (400, "error")
    assert reply.json()["error"]["message"] == "prompt is too long: 1200 tokens > 1000 maximum"

    upstream.replies(frame(chunk("Hi")) + frame({"error": {"message": words, "code": 400}}), headers=STREAM)
    *_, failed, _ = events_of(gateway.post(PATHS["responses"], json=plain("responses", stream=True)).text)
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


@pytest.mark.parametrize(("source", "path"), [("messages", "count_tokens"), ("responses", "input_tokens")])
def test_tokens_are_counted_by_the_engines_tokenizer_and_no_model_runs(deploy, engine, source, path):
    gateway = deploy(
        engine.url, settings=only("chat"), tenants={"a": {"cache": {"partition": "none"}, "timing": "off"}}
    )
    request = plain(source, "one two three " * 50)
    count = gateway.post(f"{PATHS[source]}/{path}", json=request)
    assert not engine.lengths and count.headers["x-cachewall-translated"] == "chat"
    assert count.json()["input_tokens"] == gateway.post(PATHS[source], json=request).json()["usage"]["input_tokens"]


def test_a_models_output_limit_shortens_what_an_agent_asks_for(deploy, upstream):
    gateway = deploy(upstream.url, kind="generic", settings=only("chat", max_output_tokens=4096))
    reply = gateway.post(PATHS["messages"], json=plain("messages", max_tokens=128000))
    assert (upstream.seen[-1].body["max_tokens"], reply.headers["x-cachewall-max-tokens"]) == (4096, "4096")


def test_an_output_that_does_not_fit_is_shortened_even_where_the_upstream_would_refuse_it(deploy, provider):
    gateway = deploy(provider.root, kind="anthropic", settings=only("messages", context_tokens=8192))
    assert gateway.post(PATHS["messages"], json=plain("messages", max_tokens=32000)).status_code == 400
    reply = gateway.post(PATHS["responses"], json=plain("responses", max_output_tokens=32000))
    assert reply.status_code == 200
    assert 7000 < provider.seen[-1].body["max_tokens"] == int(reply.headers["x-cachewall-max-tokens"]) < 8192


class Outage:
    """Two providers, of which the first can be taken down. Each refuses reasoning that it did not sign."""

    def __init__(self, deploy, cleanup, first_dialect, second_dialect):
        self.is_down = False
        self.first, self.second = (cleanup.enter_context(Provider()) for _ in range(2))
        serve = self.first.handler

        async def unless_down(request, body):
            return web.Response(status=503) if self.is_down else await serve(request, body)

        self.first.handler = unless_down
        upstreams, models = {}, {}
        for name, provider, dialect in (("chat", self.first, first_dialect), ("spare", self.second, second_dialect)):
            kind, url = ("anthropic", provider.root) if dialect == "messages" else ("openai", provider.url)
            upstreams[name] = {"kind": kind, "urls": url, "api_key": {"file": "upstream.key"}}
            models[name] = {"upstream": name, "dialects": [dialect]}
        models["chat"]["fallbacks"] = ["spare"]
        self.gateway = deploy(self.first.url, settings={"upstreams": upstreams, "models": models})

    def ask(self, dialect, request, *, stream):
        reply = self.gateway.post(PATHS[dialect], json=request | {"stream": stream})
        assert reply.status_code == 200, reply.text
        if not stream:
            return reply.json()
        events = events_of(reply.text)
        return events[-1]["response"] if dialect == "responses" else read_by_sdk(dialect, events)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("source", "first", "second"),
    [
        ("messages", "messages", "responses"),
        ("messages", "messages", "chat"),
        ("messages", "messages", "messages"),
        ("responses", "responses", "messages"),
        ("responses", "responses", "responses"),
        ("chat", "messages", "responses"),
    ],
)
def test_a_conversation_survives_its_upstream_going_down_and_coming_back(
    deploy, cleanup, source, first, second, stream
):
    outage = Outage(deploy, cleanup, first, second)
    request = plain(source, tools=[tool_in(source)]) | (THINKING if source == "messages" else {})
    served_by = []
    for is_down in (False, True, True, False):
        outage.is_down = is_down
        reply = outage.ask(source, request, stream=stream)
        served_by.append(reply["model"])
        request = answered(source, request, reply, ["Mild.", "Mild."])
    assert served_by == ["chat", "spare", "spare", "chat"]

    def signatures(provider):
        return re.findall(r'"(?:signature|encrypted_content)": "(.*?)"', json.dumps(provider.seen[-1].body))

    assert (len(signatures(outage.first)), len(signatures(outage.second))) == (1, int(second != "chat"))
    assert not set(signatures(outage.first)) & set(signatures(outage.second))


def test_anthropic_comes_back_in_the_middle_of_another_models_calls(deploy, cleanup):
    outage = Outage(deploy, cleanup, "messages", "chat")
    edits = [{"type": "clear_thinking_20251015"}, {"type": "clear_tool_uses_20250919"}]
    request = plain("messages", tools=[tool_in("messages")], context_management={"edits": edits}) | THINKING
    outage.is_down = True
    request = answered("messages", request, outage.ask("messages", request, stream=False), ["Mild.", "Mild."])
    outage.is_down = False
    outage.ask("messages", request, stream=False)
    sent = outage.first.seen[-1].body
    assert "thinking" not in sent and sent["context_management"]["edits"] == edits[1:]


def test_a_compaction_keeps_a_request_from_its_fallback(deploy, cleanup):
    outage = Outage(deploy, cleanup, "responses", "responses")
    outage.is_down = True
    request = plain("responses", input=[{"type": "compaction", "encrypted_content": "gAAAA"}])
    assert outage.gateway.post(PATHS["responses"], json=request).status_code == 503
    assert not outage.second.seen
