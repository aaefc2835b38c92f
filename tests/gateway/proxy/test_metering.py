"""Limits and the ledger, on each store."""

from contextlib import ExitStack
from functools import partial

import openai
import pytest

from cachewall.state.records import Counts
from tests.support.deployment import HELLO
from tests.support.servers import eventually
from tests.support.standin import USAGE, answer, chunk, completion

pytestmark = pytest.mark.held_and_unheld


@pytest.fixture
def limited(deploy, upstream, state):
    return lambda **limits: deploy(upstream.url, tenants={"a": {"limits": limits}, "b": {}}, settings=state)


def test_requests_a_minute(limited, upstream):
    gateway = limited(requests_per_minute=3)
    assert [gateway.chat().headers["x-ratelimit-remaining-requests"] for _ in range(3)] == ["2", "1", "0"]
    with pytest.raises(openai.RateLimitError) as refused:
        gateway.sdk("a").chat.completions.create(model="chat", messages=HELLO)
    assert refused.value.code == "rate_limit_exceeded"
    assert 1 <= int(refused.value.response.headers["retry-after"]) <= 20
    assert refused.value.response.headers["x-ratelimit-limit-requests"] == "3"
    assert len(upstream.seen) == 3
    other = gateway.chat("b")
    assert other.status_code == 200 and "x-ratelimit-limit-requests" not in other.headers


def test_tokens_are_set_aside_and_then_settled_at_the_real_count(limited, upstream):
    gateway = limited(tokens_per_minute=1000)
    upstream.hangs(chunk("a"))
    with gateway.stream(max_tokens=900):
        assert gateway.chat(max_tokens=900).status_code == 429
    upstream.replies(completion(usage={"prompt_tokens": 5000, "completion_tokens": 1}))
    eventually(lambda: upstream.cancelled)
    eventually(lambda: gateway.chat(max_tokens=900).status_code == 200, timeout=10)
    assert int(gateway.chat().headers["retry-after"]) > 200


def test_a_slot_is_free_as_soon_as_its_reply_is_whole_or_its_client_has_left(limited, upstream):
    gateway = limited(concurrency=2)
    upstream.hangs(chunk("a"))
    with ExitStack() as streams:
        assert [streams.enter_context(gateway.stream()).status_code for _ in range(3)] == [200, 200, 429]
    upstream.handler = answer
    gateway.deployment.counts(2)
    assert {gateway.chat(stream=bool(i % 2)).status_code for i in range(20)} == {200}


@pytest.mark.parametrize("budget", ["tokens_per_day", "tokens_per_month"])
def test_a_budget_outlasts_a_restart(write, upstream, state, budget):
    deployment = write(upstream.url, tenants={"a": {"limits": {budget: 300}}}, settings=state)
    for expected in ([200, 200], [200, 429]):
        with deployment.running() as gateway:
            assert [gateway.chat().status_code for _ in range(2)] == expected


def test_quota_is_blind_to_the_cache_and_the_ledger_is_not(deploy, upstream, state):
    limits = {"limits": {"tokens_per_day": 400}}
    gateway = deploy(upstream.url, tenants={"a": limits, "b": limits}, settings=state)
    statuses = {}
    for tenant, cached in (("a", 96), ("b", 0)):
        upstream.replies(completion(usage=USAGE | {"prompt_tokens_details": {"cached_tokens": cached}}))
        statuses[tenant] = [gateway.chat(tenant).status_code for _ in range(6)]
    assert statuses["a"] == statuses["b"] == [200] * 4 + [429] * 2
    hits, misses = gateway.deployment.counts(4, "a"), gateway.deployment.counts(4, "b")
    assert hits.quota_tokens == misses.quota_tokens == 408
    assert (hits.uncached_tokens, misses.uncached_tokens) == (16, 400)


def test_each_token_is_counted_once_and_priced(deploy, upstream, state):
    prices = {"input": 2, "cache_read": 0.2, "cache_write": 2.5, "output": 8}
    gateway = deploy(upstream.url, settings=state | {"models": {"chat": {"upstream": "pool", "prices": prices}}})
    usage = USAGE | {"prompt_tokens_details": {"cached_tokens": 64, "cache_write_tokens": 30}}
    upstream.streams(
        chunk("a", usage=usage), chunk(finish="stop", usage=usage), {"choices": [], "usage": usage}, "[DONE]"
    )
    gateway.chat(stream=True)
    cost = round((6 * 2 + 64 * 0.2 + 30 * 2.5 + 2 * 8) * 1000)
    assert gateway.deployment.counts(1) == Counts(1, 0, 0, 6, 64, 30, 0, 2, 0, 102, cost, 0)


@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 0, "completion_tokens": 0}])
def test_a_reply_without_a_count_is_charged_an_estimate(gateway, upstream, usage):
    upstream.handler = partial(answer, text="word " * 400, usage=usage)
    gateway.chat()
    counts = gateway.deployment.counts(1)
    assert counts.quota_tokens == counts.estimated_tokens > 500


def test_every_attempt_that_was_billed_is_in_the_ledger(gateway, upstream):
    upstream.streams({"choices": [], "usage": USAGE})
    assert gateway.chat(stream=True).status_code == 502
    assert gateway.deployment.counts(1).output_tokens == 2 * len(upstream.seen) == 6


def test_a_disconnect_leaves_a_partial_row_and_a_failure_costs_no_tokens(gateway, upstream):
    upstream.hangs(chunk("one"), chunk("two"))
    with gateway.stream():
        pass
    partial = gateway.deployment.counts(1)
    assert partial.partial_requests == 1 and partial.quota_tokens == partial.estimated_tokens > 2
    upstream.replies({"error": {"message": "No."}}, 400)
    gateway.chat()
    assert gateway.deployment.counts(2) == partial._replace(requests=2, failed_requests=1)
