"""What else in a reply could show a hit: counts, log probabilities and words about the account."""

import openai
import pytest
from aiohttp import web

from tests.support.engine import words
from tests.support.requests import GENERATIVE, PATHS, plain
from tests.support.servers import eventually
from tests.support.standin import answer

LOGPROBS = [
    ("chat", {"logprobs": True}),
    ("chat", {"top_logprobs": 2}),
    ("completions", {"logprobs": 0}),
    ("responses", {"top_logprobs": 2}),
    ("responses", {"include": ["message.output_text.logprobs"]}),
]


@pytest.mark.isolation
@pytest.mark.parametrize("kind", ["generic", "vllm"])
@pytest.mark.parametrize("dialect", GENERATIVE)
def test_a_count_that_leaves_out_the_hit_is_not_passed_on(deploy, engine, kind, dialect):
    reply = engine._reply
    engine._reply = lambda path, text, length, cached: reply(path, text, length - cached, 0)
    tenants = {name: {"cache": {"partition": "none"}, "timing": "auto"} for name in "ab"}
    gateway, seen = deploy(engine.url, kind=kind, tenants=tenants), []
    for first_word, sent_before in (("one", 0), ("two", 250), ("ten", 500)):
        if sent_before:
            gateway.post(PATHS[dialect], "a", json=plain(dialect, words(sent_before, first_word)))
        answered = gateway.post(PATHS[dialect], "b", json=plain(dialect, words(500, first_word)))
        assert answered.status_code == 200, answered.text
        seen.append((answered.status_code, answered.json()["usage"], engine.hits[-1]))
    assert {status for status, _, _ in seen} == {200} and seen[0][1] == seen[1][1] == seen[2][1]
    assert seen[0][2] < 20 < seen[1][2] < seen[2][2]  # The control: the upstream's own counts did differ.


@pytest.mark.isolation
def test_logprobs_are_refused_where_the_cache_may_be_shared(deploy, upstream):
    tenants = {"a": {"timing": "auto"}, "trusted": {"timing": "off"}}
    gateway = deploy(upstream.url, kind="generic", tenants=tenants, upstream={"retries": 0})
    for dialect, asked in LOGPROBS:
        refused = gateway.post(PATHS[dialect], json=plain(dialect, **asked))
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, *asked)
        gateway.post(PATHS[dialect], "trusted", json=plain(dialect, **asked))
    assert len(upstream.seen) == len(LOGPROBS)


def test_a_held_request_for_logprobs_runs_cold_on_a_proven_route(deploy, engine):
    gateway = deploy(engine.url, tenants={"a": {"timing": "always"}})
    gateway.wait_for_proofs()
    for asked, hits in (({}, True), ({"logprobs": True}, False)):
        for _ in range(2):
            assert gateway.post(PATHS["chat"], json=plain("chat", words(200), **asked)).status_code == 200
        assert (engine.hits[-1] > 100) == hits


@pytest.mark.parametrize("asked", [{"stop": "x" * 1025}, {"n": 129}, {"n": 2**62}])
def test_what_is_too_long_to_wait_for_is_refused_only_while_held(deploy, upstream, asked):
    gateway = deploy(upstream.url, tenants={"a": {}, "b": {"timing": "off"}})
    assert [gateway.chat(tenant, **asked).status_code for tenant in "ab"] == [400, 200]


@pytest.mark.isolation
@pytest.mark.parametrize(
    ("status", "words_said"),
    [
        (429, "Too much for organization org-abc: Limit 30000, Used 29000."),
        (400, "Your credit balance is down to 29000."),
        (404, "Project proj_29000 does not have access to this model."),
    ],
)
def test_words_about_an_account_reach_only_the_tenant_whose_own_it_is(deploy, upstream, status, words_said):
    async def refuse(request, body):
        if "Hello" not in str(body):
            return await answer(request, body)
        return web.json_response({"error": {"message": words_said}}, status=status)

    upstream.handler = refuse
    tenants = {"a": {}, "b": {"credentials": {"pool": {"api_key": {"file": "../admin.token"}, "dedicated": True}}}}
    gateway = deploy(upstream.url, kind="generic", tenants=tenants, upstream={"retries": 0})
    shared, own = (gateway.chat(tenant) for tenant in "ab")
    assert shared.status_code == own.status_code == status and "29000" not in shared.text
    assert "29000" in own.text


@pytest.mark.parametrize(("kind", "shows_count"), [("generic", False), ("openai", True)])
def test_a_stored_response_shows_no_more_than_its_held_reply_did(deploy, provider, kind, shows_count):
    gateway = deploy(provider.url, kind=kind, tenants={"a": {"timing": "auto"}})
    responses = gateway.sdk("a").responses
    made = responses.create(model="chat", input="Hello")
    assert (responses.retrieve(made.id).usage.input_tokens > 0) == shows_count
    with pytest.raises(openai.BadRequestError, match="Log probabilities"):
        responses.retrieve(made.id, include=["message.output_text.logprobs"])
    provider.seen.clear()
    responses.create(model="chat", input="More", previous_response_id=made.id)
    assert len(provider.seen) == 1 + shows_count  # An untrusted count is not fetched to size the hold.


def test_probes_that_never_hit_do_not_vouch_for_an_upstreams_counts(deploy, engine):
    engine.reports_cache = False
    gateway = deploy(engine.url, kind="generic")
    gateway.chat()
    [proof] = eventually(lambda: list(gateway.gateway.probe_results.proofs.values()))
    assert (proof.verdict, proof.steady_counts) == ("inconclusive", None)
