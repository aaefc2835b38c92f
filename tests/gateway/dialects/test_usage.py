"""Each token is counted once, wherever a provider reports its reasoning and its cache hits."""

import json

import pytest

from cachewall.calls.relay import builder_for
from cachewall.dialects.table import DIALECTS
from cachewall.dialects.usage import Usage
from tests.support.rebuilding import build
from tests.support.requests import plain
from tests.support.standin import answer, completion


def counted(dialect, usage, kind="openrouter", own_prompt_tokens=None, text="Hello"):
    """The true counts, and the usage that the tenant is shown."""
    request = plain(dialect, text)
    builder = builder_for(build(dialect, request, kind), request, "r", "id", 1, own_prompt_tokens=own_prompt_tokens)
    reply = {
        "chat": completion(),
        "embeddings": {"data": []},
        "responses": {"id": "resp_1", "status": "completed", "output": []},
        "messages": {"type": "message", "role": "assistant", "content": []},
    }[dialect]
    whole = builder.whole(json.dumps(reply | {"usage": usage}).encode())
    return builder.usage, json.loads(DIALECTS[dialect].encoder(request, builder.context).encode([whole]))["usage"]


def chat_usage(prompt, output, total=None, reasoning=None, cached=None, **more):
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": total,
        "completion_tokens_details": {"reasoning_tokens": reasoning},
        "prompt_tokens_details": {"cached_tokens": cached},
        **more,
    }


@pytest.mark.parametrize(
    ("usage", "read", "written"),
    [
        (chat_usage(200, 100, 1100), 0, 0),
        (chat_usage(200, None, 1100), 0, 0),
        (chat_usage(200, 100, 1100, cached=64), 64, 0),
        (chat_usage(200, 100, 1100, reasoning=800), 0, 0),
        (chat_usage(200, 800, 1100, reasoning=100), 0, 0),
        (chat_usage(200, 800, 1100, reasoning=100, cached=100), 100, 0),
        (chat_usage(200, 100, 300, reasoning=800), 0, 0),
        (chat_usage(200, 100, reasoning=800), 0, 0),
        (chat_usage(200, 100, reasoning_tokens=800), 0, 0),
        (chat_usage(200, 900, 1100, reasoning=800), 0, 0),
        (chat_usage(200, 900, 1100, reasoning_tokens=900), 0, 0),
        (chat_usage(200, 900, 0), 0, 0),
        (chat_usage(None, 900, 1100), 0, 0),
        (chat_usage(136, 900, 1100, cached=64), 64, 0),
        (chat_usage(8, 900, 1100, cached=192), 192, 0),
        (chat_usage(8, 900, 908, cached=192), 192, 0),
        (chat_usage(136, 800, 1100, reasoning=100, cached=64), 64, 0),
        (chat_usage(130, 900, 1100, cache_read_input_tokens=64, cache_creation_input_tokens=6), 64, 6),
        (chat_usage(8, 900, 1100, cache_creation_input_tokens=192), 0, 192),
    ],
)
def test_200_tokens_of_prompt_and_900_of_output_however_they_are_reported(usage, read, written):
    counts, shown = counted("chat", usage)
    assert counts == Usage(uncached=200 - read - written, cache_read=read, cache_write=written, output=900)
    assert (shown["prompt_tokens"], shown["completion_tokens"], shown["total_tokens"]) == (200, 900, 1100)
    assert "cache" not in str(shown)


@pytest.mark.parametrize(
    ("dialect", "more"),
    [
        ("responses", {"total_tokens": 920}),
        ("responses", {"output_tokens_details": {"reasoning_tokens": 800}}),
        ("responses", {"output_tokens": 900, "total_tokens": 920, "output_tokens_details": {"reasoning_tokens": 800}}),
        ("messages", {"total_tokens": 920}),
        ("messages", {"output_tokens_details": {"thinking_tokens": 800}}),
        ("messages", {"input_tokens": 4, "cache_read_input_tokens": 16, "output_tokens": 900, "total_tokens": 920}),
    ],
)
def test_the_other_dialects_follow_the_same_rule(dialect, more):
    counts, shown = counted(dialect, {"input_tokens": 20, "output_tokens": 100, **more})
    assert (counts.prompt, counts.output) == (shown["input_tokens"], shown["output_tokens"]) == (20, 900)


def test_an_embedding_has_no_output():
    for usage in ({"total_tokens": 9}, {"prompt_tokens": 4, "total_tokens": 9}):
        assert counted("embeddings", usage)[0] == Usage(uncached=9)


def test_a_hit_that_only_the_total_has_does_not_show_as_output():
    miss, hit = chat_usage(500, 2, 502), chat_usage(52, 2, 502)
    doubted = {"kind": "generic", "own_prompt_tokens": 490, "text": "word " * 500}
    assert counted("chat", hit, **doubted) == counted("chat", miss, **doubted)
    assert counted("chat", hit)[1] != counted("chat", miss)[1]  # the control, where the counts are trusted
    assert counted("chat", chat_usage(500, 2, 9502), **doubted)[0].output == 9002  # more than any hit could be


def test_thinking_as_long_as_the_hit_is_still_thinking_on_gemini():
    miss, hit = chat_usage(200, 2, 266), chat_usage(200, 2, 266, cached=64)
    assert counted("chat", hit, "gemini")[1] == counted("chat", miss, "gemini")[1]


@pytest.mark.held_and_unheld
def test_reasoning_is_in_the_ledger_the_quota_and_the_cost(deploy, upstream):
    usage = {"prompt_tokens": 20, "completion_tokens": 100, "total_tokens": 920}
    upstream.handler = lambda request, body: answer(request, body, usage=usage)
    models = {"chat": {"upstream": "pool", "prices": {"input": 1, "output": 10}}}
    gateway = deploy(upstream.url, kind="gemini", settings={"models": models})
    assert gateway.chat().json()["usage"] == usage | {"completion_tokens": 900}
    counts = gateway.deployment.counts(1)
    assert (counts.output_tokens, counts.quota_tokens, counts.cost_nanos) == (900, 920, 9_020_000)
