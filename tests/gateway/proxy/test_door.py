"""A prompt that fits with an output that does not, and a prompt whose size can only be estimated."""

import json
from contextlib import ExitStack

import pytest

from cachewall.calls.overflow import overflow_in
from cachewall.dialects.token_estimates import estimate_tokens
from tests.support.engine import TEMPLATE, words
from tests.support.requests import GENERATIVE, PATHS, plain
from tests.support.standin import chunk, json_route

HEADER = "x-cachewall-max-tokens"
LIMIT_FIELDS = [
    ("chat", "max_tokens"),
    ("chat", "max_completion_tokens"),
    ("completions", "max_tokens"),
    ("responses", "max_output_tokens"),
    ("messages", "max_tokens"),
]
# Each has 16 tokens or so by a real tokenizer.
PROSE = "Please summarize the following meeting notes and highlight every decision that affects the delivery schedule. "
CODE = "    if self.is_ready(request):\n        return self.send(request)\n"
JSON = json.dumps({"name": "Alice", "tags": ["new", "sale"]}) + ",\n"
RUSSIAN = "Пожалуйста, перечислите все решения, которые влияют на график поставок. "


def with_context(tokens, **more):
    return {"models": {"chat": {"upstream": "pool", "context_tokens": tokens, **more}}}


def message_of(reply):
    assert reply.status_code == 400
    return reply.json()["error"]["message"]


@pytest.mark.held_and_unheld
@pytest.mark.without("probes")  # A proof would take the marker out of the prompt halfway through.
def test_the_output_is_cut_to_what_is_left_and_the_reply_says_so(deploy, engine):
    gateway = deploy(engine.url)
    for dialect, field in LIMIT_FIELDS:
        for stream in (False, True):  # The second is a hit.
            reply = gateway.post(PATHS[dialect], json=plain(dialect, words(1000), stream=stream, **{field: 32000}))
            room = 4096 - engine.lengths[-1]
            assert reply.status_code == 200
            assert int(reply.headers[HEADER]) == engine.seen[-1].body[field] == room
            assert engine.seen[-1].body["cache_salt"]
        assert engine.hits[-1] > 0

        reply = gateway.post(PATHS[dialect], json=plain(dialect, words(1000), **{field: room}))
        assert HEADER not in reply.headers
        assert engine.seen[-1].body[field] == room


def test_every_field_that_limits_the_output_is_cut(deploy, engine):
    gateway = deploy(engine.url, upstream={"allow_fields": ["n_predict"]})
    for limits in ({"max_tokens": 32000, "max_completion_tokens": 100}, {"max_tokens": 100, "n_predict": 32000}):
        assert gateway.chat(**limits).status_code == 200
        sent = sorted(engine.seen[-1].body[field] for field in limits)
        assert sent == [100, 4096 - engine.lengths[-1]]


@pytest.mark.without("probes")  # A proof would change the prompt's length.
def test_a_thinking_budget_stays_below_the_output_and_min_tokens_is_kept(deploy, engine):
    gateway = deploy(engine.url)

    def think(prompt_tokens, budget):
        thinking = {"type": "enabled", "budget_tokens": budget}
        body = plain("messages", words(prompt_tokens), max_tokens=32000, thinking=thinking)
        return gateway.post(PATHS["messages"], json=body)

    for prompt_tokens, budget, expected in ((82, 2000, 2000), (82, 16000, 2000), (82, 31999, 3999), (2082, 4000, 1024)):
        assert think(prompt_tokens, budget).status_code == 200
        assert engine.seen[-1].body["thinking"] == {"type": "enabled", "budget_tokens": expected}
    assert message_of(think(3082, 4000)).endswith("3096 + 32000 > 4096")

    body = plain("completions", words(96), max_tokens=32000)
    statuses = [gateway.post(PATHS["completions"], json=body | {"min_tokens": n}).status_code for n in (4000, 4001)]
    assert statuses == [200, 400]


def test_an_upstream_that_would_refuse_the_output_is_answered_for_in_anthropics_words(deploy, upstream, engine):
    gateway = deploy(upstream.root, kind="anthropic", settings=with_context(200_000))
    for tokens, expected in (
        (180_000, "input length and `max_tokens` exceed context limit: 180000 + 32000 > 200000"),
        (200_001, "prompt is too long: 200001 tokens > 200000 maximum"),
    ):
        upstream.side_routes["/v1/messages/count_tokens"] = json_route({"input_tokens": tokens})
        reply = gateway.post(PATHS["messages"], json=plain("messages", words(40_000), max_tokens=32000))
        assert message_of(reply) == expected
    assert not upstream.seen


def test_sglang_is_refused_only_what_it_would_refuse_itself(deploy, start_engine):
    engine = start_engine(8192, 4096, version="1.0.1")
    gateway = deploy(engine.url, kind="sglang", tenants={"a": {"cache": {"partition": "none"}}})
    prompt = words(1000 - len(TEMPLATE))
    assert gateway.chat(**plain("chat", prompt, max_tokens=7192)).headers[HEADER] == "3096"
    assert "1000 tokens and 7193 for the output" in message_of(gateway.chat(**plain("chat", prompt, max_tokens=7193)))


@pytest.mark.held_and_unheld
def test_a_fallback_starts_from_the_output_that_was_asked_for(deploy, engine, start_engine):
    spare = start_engine(16384)
    settings = {
        "upstreams": {
            "pool": {"kind": "vllm", "urls": engine.url, "retries": 0},
            "spare": {"kind": "vllm", "urls": spare.url},
        },
        "models": {
            "chat": {"upstream": "pool", "name": "served", "fallbacks": ["other"]},
            "other": {"upstream": "spare", "name": "served"},
        },
    }
    engine.replies({}, 503)
    gateway = deploy(None, settings=settings)
    reply = gateway.chat(max_tokens=8000)
    assert engine.seen[-1].body["max_tokens"] < 4096
    assert (reply.status_code, reply.headers.get(HEADER), spare.seen[-1].body["max_tokens"]) == (200, None, 8000)
    assert int(gateway.chat(max_tokens=32000).headers[HEADER]) == 16384 - spare.lengths[-1]


@pytest.mark.parametrize("limit", ["tokens_per_minute", "tokens_per_day"])
def test_one_large_output_limit_does_not_lock_a_tenant_out(deploy, upstream, limit):
    gateway = deploy(upstream.url, tenants={"a": {"limits": {limit: 6000}}})
    upstream.hangs(chunk("a"))
    with ExitStack() as streams:
        for max_tokens in (128_000, 128_000, 5500, 100):
            assert streams.enter_context(gateway.stream(max_tokens=max_tokens)).status_code == 200


@pytest.mark.parametrize(
    ("message", "numbers"),
    [
        (
            "This model's maximum context length is 4096 tokens. However, you requested 5000 tokens (4000 in the "
            "messages, 1000 in the completion). Please reduce the length of the messages or completion.",
            (4000, 1000, 4096),
        ),
        (
            "'max_tokens' or 'max_completion_tokens' is too large: 1000. This model's maximum context length is 4096 "
            "tokens and your request has 4000 input tokens (1000 > 4096 - 4000).",
            (4000, 1000, 4096),
        ),
        (
            "This model's maximum context length is 4096 tokens. However, you requested 1000 output tokens and your "
            "prompt contains at least 3097 input tokens, for a total of at least 4097 tokens.",
            (3097, 1000, 4096),
        ),
        (
            "This model's maximum context length is 4096 tokens. However, your prompt contains 5000 input tokens, "
            "which exceeds this limit even without any output tokens.",
            (5000, 16, 4096),
        ),
        ("The decoder prompt (length 5000) is longer than the maximum model length of 4096.", (5000, 16, 4096)),
        (
            "Requested token count exceeds the model's maximum context length. This model's maximum context length is "
            "4096 tokens on this server. You requested a total of 5000 tokens: 4000 tokens from the input messages "
            "and 1000 tokens for the completion.",
            (4000, 1000, 4096),
        ),
        ("Input length (5000 tokens) exceeds the maximum allowed length (4090 tokens).", (5000, 16, 4090)),
        ("The input (5000 tokens) is longer than the model's context length (4096 tokens).", (5000, 16, 4096)),
        ("request (4096 tokens) exceeds the available context size (4096 tokens), try increasing it", (4096, 16, 4096)),
        (
            "This model's maximum context length is 4096 tokens, but the request has 4000 in the prompt and asks for "
            "1000 more.",
            (4000, 1000, 4096),
        ),
        (
            "This endpoint's maximum context length is 4096 tokens. However, you requested about 5000 tokens (3000 of "
            "text input, 1000 of tool input, 1000 in the output).",
            (4000, 1000, 4096),
        ),
        (
            "This model's maximum context length is 4096 tokens. However, your prompt contains 900000 characters "
            "(more than 524288 characters, which is the upper bound for 4096 input tokens).",
            None,
        ),
        ("The input (50 tokens) is longer than the model's context length (4096 tokens).", None),
        ("temperature must be at most 2", None),
    ],
)
def test_the_numbers_are_read_from_each_engines_words(message, numbers):
    assert overflow_in(message, {}, output_tokens=16) == numbers


@pytest.mark.held_and_unheld
def test_an_engines_refusal_is_reworded_only_on_messages(deploy, upstream):
    words_of_llamacpp = "the request exceeds the available context size, try increasing it"
    upstream.replies({"error": {"code": 400, "message": words_of_llamacpp, "n_prompt_tokens": 600, "n_ctx": 512}}, 400)
    gateway = deploy(upstream.url, kind="generic")
    messages = {dialect: message_of(gateway.post(PATHS[dialect], json=plain(dialect))) for dialect in GENERATIVE}
    assert messages.pop("messages") == "prompt is too long: 600 tokens > 512 maximum"
    assert set(messages.values()) == {words_of_llamacpp}


@pytest.mark.parametrize("kind", ["gemini", "generic"])
def test_an_estimate_lets_nearly_all_of_the_context_be_used(deploy, upstream, kind):
    gateway = deploy(upstream.url, kind=kind, settings=with_context(18_000))
    for line in (PROSE, CODE, JSON):
        assert gateway.chat(**plain("chat", line * 1000, max_tokens=8000)).status_code == 200
        assert upstream.seen[-1].body["max_tokens"] <= 2000
        assert "about" in message_of(gateway.chat(**plain("chat", line * 2000)))
    assert gateway.chat(**plain("chat", RUSSIAN * 1000)).status_code == (200 if kind == "gemini" else 400)

    assert HEADER not in gateway.chat(**plain("chat", PROSE * 500, max_tokens=4000)).headers


@pytest.mark.parametrize("character", "a 1.\nя漢")
def test_no_text_is_long_for_free(character):
    assert estimate_tokens(character * 12_800).low >= 100


@pytest.mark.parametrize("kind", ["ollama", "sglang"])
def test_an_engine_that_cannot_count_gets_no_benefit_of_the_doubt(deploy, upstream, kind):
    gateway = deploy(upstream.url, kind=kind, settings=with_context(18_000))
    assert gateway.chat(**plain("chat", PROSE * 1000)).status_code == 400
    assert int(gateway.chat(**plain("chat", PROSE * 100, max_tokens=32000)).headers[HEADER]) < 18_000 - 2 * 1600
