"""Each check of the audit, against endpoints that are healthy and that have a known fault."""

import itertools
import random

import pytest
from aiohttp import web

from cachewall.audit import client
from tests.support.auditing import KEYS, audit
from tests.support.deployment import UPSTREAM_KEY, key_of
from tests.support.servers import on_thread
from tests.support.silent_closer import silent_closer
from tests.support.standin import USAGE, answer, completion

pytestmark = pytest.mark.slow


def verdicts(result):
    return {name: check["verdict"] for name, check in result["checks"].items()}


@pytest.mark.parametrize("seed", range(20))
def test_a_healthy_endpoint_raises_nothing(hosted, seed):
    random.seed(seed)
    found = verdicts(audit("all", hosted().url, samples=14))
    assert found.pop("timing") != "leak"
    assert found == dict.fromkeys(["signals", "neighbour", "canary", "boundary"], "no evidence")


def test_the_neighbour_check_ends_on_a_server_that_closes_without_saying_so(hosted, cleanup):
    url = cleanup.enter_context(on_thread(silent_closer(hosted().port)))
    assert verdicts(audit("neighbour", url)) == {"neighbour": "no evidence"}


@pytest.mark.parametrize("api", ["openai", "azure", "anthropic"])
def test_a_shared_cache_is_found_on_each_api(hosted, api):
    endpoint = hosted()
    endpoint.shares = True
    endpoint.token_s = 0
    result = audit("neighbour", endpoint.root, api=api)
    assert (result["verdict"], result["hits"], result["control_hits"], result["trials"]) == ("leak", 8, 0, 8)
    path, header = {
        "openai": ("/v1/chat/completions", "authorization"),
        "azure": ("/openai/deployments/served/chat/completions?api-version=2024-10-21", "api-key"),
        "anthropic": ("/v1/messages", "x-api-key"),
    }[api]
    assert {seen.path for seen in endpoint.seen} == {path}
    assert {seen.headers[header].removeprefix("Bearer ") for seen in endpoint.seen} == set(KEYS)


def test_timing_finds_a_shared_cache_whose_counts_are_hidden(hosted):
    endpoint = hosted()
    endpoint.token_s = 4e-4
    endpoint.reports_cache = False
    clean = audit("timing", endpoint.url)
    endpoint.shares = True
    assert (clean["verdict"], verdicts(audit("all", endpoint.url))) == (
        "no evidence",
        {"signals": "no evidence", "neighbour": "inconclusive", "timing": "leak"}
        | dict.fromkeys(["canary", "boundary"], "no evidence"),
    )


def test_timing_reads_a_servers_own_header_and_needs_its_control(upstream):
    seen = set()

    async def handler(request, body):
        prefix = body["messages"][0]["content"][:80]
        spent = 5 if prefix in seen and leaks else 90
        seen.add(prefix)
        return web.json_response(completion(), headers={"openai-processing-ms": str(spent + random.random())})

    upstream.handler = handler
    leaks = False
    assert "No control" in audit("timing", upstream.url)["summary"]
    leaks = True
    result = audit("timing", upstream.url)
    assert (result["verdict"], result["ks_statistic"]) == ("leak", 1)
    assert "openai-processing-ms" in result["summary"]
    assert audit("timing", upstream.url, KEYS[:1])["verdict"] == "inconclusive"


def test_timing_takes_more_rounds_only_while_its_control_does_not_show(upstream):
    seen = set()

    async def handler(request, body):
        prefix = (request.headers["authorization"], body["messages"][0]["content"][:100])
        spent = 5 if prefix in seen and caches else 90
        seen.add(prefix)
        return web.json_response(completion(), headers={"openai-processing-ms": str(spent + random.random())})

    def verdict_and_samples(max_rounds):
        result = audit("timing", upstream.url, samples=8, max_rounds=max_rounds)
        return result["verdict"], result["tests"][0]["hits"]

    upstream.handler = handler
    caches = True
    assert verdict_and_samples(max_rounds=1) == ("inconclusive", 8)
    assert verdict_and_samples(max_rounds=3) == ("no evidence", 16)
    caches = False
    assert verdict_and_samples(max_rounds=3) == ("inconclusive", 24)


def test_canary_finds_mixed_replies_and_needs_an_echo(hosted, upstream):
    endpoint = hosted()
    healthy = audit("canary", endpoint.url)
    assert [healthy[name] for name in ("requests", "answered", "echoed_own_canary", "cancelled")] == [30, 24, 24, 6]
    assert healthy["answers_with_cache_hits"] >= 20
    endpoint.mixes = True
    mixed = audit("canary", endpoint.url)
    assert mixed["verdict"] == "leak"
    assert mixed["answers_with_foreign_canary"] > 10
    assert audit("canary", upstream.url)["verdict"] == "inconclusive"


@pytest.mark.parametrize("fault", ["a short pool", "truncation", "no refusal"])
def test_boundary_finds_a_prompt_that_was_not_read(hosted, fault):
    endpoint = hosted(2048, 2048 if fault == "no refusal" else 1200)
    endpoint.truncates = fault != "a short pool"
    endpoint.token_s = 0
    endpoint.advertised *= 2 if fault == "no refusal" else 1
    result = audit("boundary", endpoint.url)
    assert (result["verdict"], result["advertised_tokens"]) == ("leak", 2048)
    assert ("past the limit" in result["summary"]) == (fault == "no refusal")


def test_signals_names_what_differs_and_not_what_merely_changes(upstream):
    seen = set()
    numbers = itertools.count()

    async def handler(request, body):
        hit = body["messages"][0]["content"] in seen
        number = next(numbers)
        seen.add(body["messages"][0]["content"])
        usage = USAGE | {"prompt_tokens_details": {"cached_tokens": 64 * hit}, "effort": random.random() + 5 * hit}
        headers = {"x-cache": "HIT" if hit else "MISS", "x-ratelimit-remaining-tokens": str(10**6 - number)}
        reply = completion(f"Text {number}", id=f"id-{number}", usage=usage, timings={"prompt_ms": random.random()})
        return web.json_response(reply, headers=headers | {"server-timing": "total;dur=12.5"})

    assert audit("signals", upstream.url, KEYS[:1])["verdict"] == "no evidence"
    upstream.handler = handler
    result = audit("signals", upstream.url, KEYS[:1])
    assert result["verdict"] == "leak"
    assert {one["name"] for one in result["signals"]} - {"header content-length"} == {
        "usage.prompt_tokens_details.cached_tokens",
        "usage.effort",
        "timings.prompt_ms",
        "header x-cache",
        "header server-timing total",
    }


@pytest.mark.parametrize("shared", [True, False])
def test_signals_sets_the_other_keys_noisy_field_against_its_own_misses(upstream, shared):
    seen = set()

    async def handler(request, body):
        entry = body["messages"][0]["content"], shared or request.headers["authorization"]
        reply = completion(timings={"prompt_ms": random.uniform(10, 12) + 50 * (entry not in seen)})
        seen.add(entry)
        return web.json_response(reply)

    upstream.handler = handler
    assert audit("signals", upstream.url)["verdict"] == ("leak" if shared else "no evidence")


@pytest.mark.parametrize("truncates", [False, True])
def test_boundary_allows_for_a_long_template_that_it_cannot_count(hosted, monkeypatch, truncates):
    monkeypatch.setattr("tests.support.engine.TEMPLATE", ["<template>"] * 600)
    endpoint = hosted(8192, 5000 if truncates else 8192)
    endpoint.side_routes = {}
    endpoint.token_s = 0
    endpoint.truncates = truncates
    assert audit("boundary", endpoint.url)["verdict"] == ("leak" if truncates else "no evidence")
    assert audit("boundary", hosted(512).url, context_tokens=32000)["verdict"] == "inconclusive"


def test_an_endpoint_that_refuses_streams_is_audited_without(hosted):
    endpoint = hosted()
    generate = endpoint.handler

    async def whole_only(request, body):
        return web.Response(status=400) if body.get("stream") else await generate(request, body)

    endpoint.handler = whole_only
    endpoint.shares = True
    assert audit("neighbour", endpoint.url)["verdict"] == "leak"


def test_failed_calls_are_counted_apart_and_never_make_a_clean_result(hosted):
    endpoint = hosted()
    endpoint.token_s = 0
    generate = endpoint.handler
    calls = itertools.count()

    def failing_when(fails):
        async def handler(request, body):
            if fails(next(calls)):
                return web.Response(status=500)
            return await generate(request, body)

        return handler

    endpoint.shares = True
    endpoint.handler = failing_when(lambda number: number % 13 == 12)
    result = audit("neighbour", endpoint.url, trials=17)
    assert result["verdict"] == "leak"
    assert result["failed_calls"]
    assert result["hits"] == result["trials"] < 17

    endpoint.shares = False
    endpoint.handler = failing_when(lambda number: number % 4)
    result = audit("all", endpoint.url)
    assert {result["verdict"], *verdicts(result).values()} == {"inconclusive"}


def test_a_429_is_waited_out(upstream, monkeypatch):
    monkeypatch.setattr(client, "_FIRST_BACKOFF_S", 0)

    async def limited(request, body):
        return await answer(request, body) if len(upstream.seen) % 3 == 0 else web.Response(status=429)

    upstream.handler = limited
    result = audit("signals", upstream.url)
    assert (result["verdict"], result["failed_calls"], 3 * result["calls"]) == ("no evidence", 0, len(upstream.seen))


def test_the_budget_caps_the_run(hosted):
    endpoint = hosted()
    result = audit("all", endpoint.url, budget=3000)
    assert 2000 < sum(endpoint.lengths) <= result["tokens_used"] <= 3000
    assert result["verdict"] == "inconclusive"
    assert "budget" in result["checks"]["signals"]["summary"]
    later = audit("all", endpoint.url, budget=14_000)
    assert (verdicts(later)["neighbour"], later["verdict"]) == ("no evidence", "inconclusive")


def test_behind_the_gateway_all_rests_on_timing(hosted, write):
    endpoint = hosted()
    endpoint.token_s = 4e-4
    endpoint.shares = True
    assert audit("neighbour", endpoint.url, (UPSTREAM_KEY, UPSTREAM_KEY + "2"))["verdict"] == "leak"
    deployment = write(endpoint.url, kind="generic", tenants={name: {"canaries": "plant"} for name in "ab"})
    with deployment.running() as gateway:
        result = audit("all", gateway.url, [key_of("a"), key_of("b")], "chat", context_tokens=1024)
    assert result["verdict"] == "no evidence"
    assert verdicts(result)["neighbour"] == "inconclusive"
    assert "Neighbour had no working control" in result["summary"]
    assert "rests on timing" in result["summary"]
