"""Upstreams that refuse a field which the gateway added for its own purposes."""

import asyncio

import pytest
from aiohttp import web

from cachewall.calls.additions import refused_additions
from cachewall.dialects.error_bodies import error_text
from cachewall.probes.prober import Prober
from cachewall.upstreams.refused_fields import REMEMBER_S, RefusedFields
from cachewall_wire.large_json.encode import encode_json
from tests.support.rebuilding import build, route_of
from tests.support.requests import GENERATIVE, PATHS, SCHEMA, plain
from tests.support.servers import eventually
from tests.support.standin import USAGE, answer

ADDED = frozenset(["stream", "stream_options", "prompt_cache_key"])
ECHO = {"model": "m", "stream": True, "stream_options": {"include_usage": True}, "prompt_cache_key": "0f"}
WITH_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": SCHEMA}}}


def shapes_of_refusal(field):
    problem = {"type": "extra_forbidden", "loc": ["body", field], "msg": "Extra inputs are not permitted"}
    unknown_name = f'Invalid JSON payload received. Unknown name "{field}": Cannot find field.'
    return [
        {"error": {"message": "Your organization must be verified.", "param": field, "code": "unsupported_value"}},
        {"detail": [problem | {"input": ECHO}]},
        {"object": "error", "message": {"detail": [problem]}, "type": "invalid_request_error", "code": None},
        {"object": "error", "message": str([problem | {"loc": ("body", field)}]), "code": 400},
        [{"error": {"code": 400, "message": unknown_name, "status": "INVALID_ARGUMENT"}}],
        {"error": {"message": f"Unrecognized request argument supplied: {field}"}},
        {"detail": f"Extra parameters ['{field}'] are not allowed"},
        {"error": {"message": "Provider returned error", "metadata": {"raw": f'{{"error": "unknown field {field}"}}'}}},
        {field: ["Unknown field."]},
        f"Failed to deserialize the JSON body: unknown field `{field}`".encode(),
    ]


def blamed(body, status=400):
    return refused_additions(error_text(body if isinstance(body, bytes) else encode_json(body)), status, ADDED)


def refusing(handler, *fields):
    """The handler, behind a validator that names the first of these fields that a request has."""

    async def strict(request, body):
        for field in fields:
            if body.get(field):
                return web.json_response(shapes_of_refusal(field)[1], status=422)
        return await handler(request, body)

    return strict


@pytest.mark.parametrize("field", sorted(ADDED))
def test_a_refusal_is_recognised_in_each_shape(field):
    for body in shapes_of_refusal(field):
        assert blamed(body) == blamed(body, 422) == {field}, body


def test_a_refusal_in_plain_words_is_recognised():
    assert blamed({"error": {"message": "response_format` does not support streaming"}}) == {"stream"}
    assert blamed({"error": {"message": "Cannot use tools with stream"}}, 500) == {"stream"}


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, {"error": {"message": f"Invalid temperature in {ECHO}"}}),
        (422, {"detail": [{"loc": ["body", "messages"], "msg": "Field required", "input": ECHO}]}),
        (400, {"error": {"message": "Invalid answer from the upstream; expected text/event-stream"}}),
        (500, {"error": {"message": "The stream ended with an invalid token."}}),
        (429, {"error": {"message": "Only 5 stream requests are allowed."}}),
    ],
)
def test_an_error_that_only_mentions_an_addition_is_the_tenants(status, body):
    assert not blamed(body, status)


@pytest.mark.parametrize("dialect", GENERATIVE)
def test_a_held_request_goes_again_whole_with_its_walls_and_no_retries(deploy, provider, log_line, dialect):
    provider.handler = refusing(provider.handler, "stream")
    gateway = deploy(provider.url, kind="generic", upstream={"retries": 0}, tenants={"a": {"timing": "always"}})
    reply = gateway.post(PATHS[dialect], json=plain(dialect))
    assert reply.status_code == 200 and provider.text in reply.text
    refused, served = (seen.body for seen in provider.seen)
    assert served == {key: value for key, value in refused.items() if not key.startswith("stream")}
    line = log_line(reply)
    assert line["held"] and line["failure_causes"] == ["it answered 422 to stream, which the gateway had added"]


def test_a_refusal_is_remembered_only_for_its_tenant_and_its_sort_of_request(gateway, upstream):
    def streams_asked_for(tenant, **more):
        upstream.seen.clear()
        assert gateway.chat(tenant, **more).json()["usage"]["prompt_tokens"] == USAGE["prompt_tokens"]
        assert all(seen.body["cache_salt"] for seen in upstream.seen)
        return [bool(seen.body.get("stream")) for seen in upstream.seen]

    upstream.handler = refusing(answer, "stream_options")
    assert streams_asked_for("a", **WITH_SCHEMA) == [True, False]
    assert streams_asked_for("a", **WITH_SCHEMA) == [False]
    upstream.handler = answer
    assert streams_asked_for("a") == streams_asked_for("b", **WITH_SCHEMA) == [True]


def test_a_refusal_is_not_remembered_if_the_request_fails_without_the_field_too(gateway, upstream):
    upstream.replies({"error": {"message": "The tool `stream` is invalid."}}, 400)
    assert "The tool `stream` is invalid." in gateway.chat().text
    assert len(upstream.seen) == 2
    upstream.handler = answer
    gateway.chat()
    assert upstream.seen[-1].body["stream"]


def test_a_refusal_is_forgotten_after_a_while():
    now_s = 0
    memory, route = RefusedFields(lambda: now_s), route_of("vllm")
    memory.remember("a", route, "chat", {}, frozenset(["stream"]))
    assert memory.recall("a", route, "chat", {}) == {"stream"}
    now_s = REMEMBER_S
    assert not memory.recall("a", route, "chat", {})


@pytest.mark.held_and_unheld
def test_a_tenants_stream_loses_only_what_the_gateway_added(deploy, upstream):
    upstream.handler = refusing(answer, "stream_options", "prompt_cache_key")
    gateway = deploy(upstream.url, kind="openai")
    assert "Ready." in gateway.chat(stream=True).text
    first, _, last = (seen.body for seen in upstream.seen)
    assert first.keys() - last.keys() == {"stream_options", "prompt_cache_key"}
    assert last["stream"] and "zqx" in str(last["messages"])
    for own in ({"stream_options": {"include_usage": True}}, {"prompt_cache_key": "mine"}):
        assert gateway.chat(stream=True, **own).status_code == 422


@pytest.mark.isolation
def test_a_salt_that_is_refused_is_never_left_out(gateway, upstream):
    upstream.handler = refusing(answer, "cache_salt")
    assert gateway.chat().status_code == 422
    assert [bool(seen.body["cache_salt"]) for seen in upstream.seen] == [True]


@pytest.mark.parametrize(
    ("kind", "dialect", "more", "is_streamed"),
    [
        ("openai", "chat", {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}, False),
        ("openai", "chat", {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}, True),
        ("groq", "chat", WITH_SCHEMA, False),
        ("groq", "chat", {}, True),
        ("openai", "chat", WITH_SCHEMA, True),
        ("openai", "completions", {"best_of": 2}, False),
    ],
)
def test_what_is_known_not_to_stream_goes_whole_from_the_start(kind, dialect, more, is_streamed):
    request = build(dialect, plain(dialect, **more), kind, force_stream=True).request
    assert ("stream" in request, "stream_options" in request) == (is_streamed, is_streamed)


@pytest.mark.parametrize(("asked", "sent"), [("2024-02-01", "2024-10-21"), ("2024-10-01-preview",) * 2])
def test_an_azure_version_without_stream_options_is_raised(deploy, upstream, asked, sent):
    gateway = deploy(upstream.root, kind="azure")
    gateway.post(f"/openai/deployments/chat/chat/completions?api-version={asked}", json=plain("chat"))
    assert upstream.seen[0].path.endswith(f"?api-version={sent}")


@pytest.mark.parametrize("field", ["stream", "stream_options"])
def test_an_engine_that_refuses_an_addition_is_proven_all_the_same(deploy, engine, log_line, field):
    engine.handler = refusing(engine.handler, field)
    gateway = deploy(engine.url)
    gateway.wait_for_proofs()
    assert not log_line(gateway.chat())["held"]


def test_calibration_finds_a_tokens_time_from_whole_replies(deploy, upstream):
    async def generate(request, body):
        await asyncio.sleep(0.01 * body["max_tokens"])
        return await answer(request, body, usage=USAGE | {"completion_tokens": body["max_tokens"], "total_tokens": 0})

    upstream.probe_handler = refusing(generate, "stream")
    caller = deploy(upstream.url)

    async def sample():
        route = caller.gateway.snapshot.all_routes[0]
        return await Prober(caller.gateway).calibrator.take_sample(route, "generation", 256, "asked")

    taken = eventually(lambda: [one for one in [caller.run(sample())] if one.token_seconds])[0]
    assert (taken.exact_tokens, taken.opened_seconds) == (USAGE["prompt_tokens"], 0)
