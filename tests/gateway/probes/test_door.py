import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from aiohttp import web
from huggingface_hub import snapshot_download

from cachewall.dialects.token_estimates import estimate_tokens
from cachewall.isolation import engines
from tests.support.engine import TEMPLATE, words
from tests.support.model import MODEL
from tests.support.requests import IMAGE, PATHS, plain
from tests.support.servers import eventually
from tests.support.standin import chunk, events_of, json_route, passed, refuse_probe

pytestmark = pytest.mark.slow

OUTPUT = {"chat": "max_tokens", "completions": "max_tokens", "responses": "max_output_tokens", "messages": "max_tokens"}
MARKERS = {"chat": 1, "responses": 2, "messages": 2}  # The last two get a system text that holds one.


def of_length(dialect, tokens, output=16):
    """A request that the engine counts at `tokens`, with its template and the marker."""
    text = words(tokens - (len(TEMPLATE) + MARKERS[dialect] if dialect in MARKERS else 0))
    return plain(dialect, text, **({OUTPUT[dialect]: output} if dialect in OUTPUT else {}))


def kinds(deployment):
    return sorted(incident["kind"] for incident in deployment.command("incidents", "--json")["incidents"])


@pytest.mark.parametrize("dialect", PATHS)
def test_a_prompt_at_the_limit_passes_and_one_token_more_never_reaches_the_model(deploy, engine, dialect):
    gateway, room = deploy(engine.url), 4096 - (dialect in OUTPUT)
    passed, refused = (gateway.post(PATHS[dialect], json=of_length(dialect, room + more, 1)) for more in (0, 1))
    assert (passed.status_code, refused.status_code, len(engine.seen)) == (200, 400, 1)
    assert refused.json()["error"]["code"] == "context_length_exceeded"
    assert str(room + 1) in refused.text and "4096" in refused.text


def test_the_least_of_policy_configuration_and_replicas_counts_and_so_does_the_marker(deploy, engine, start_engine):
    tenants = {"a": {}, "b": {"limits": {"max_prompt_tokens": 100}}, "c": {"cache": {"partition": "none"}}}
    models = {"chat": {"upstream": "pool"}, "short": {"upstream": "pool", "context_tokens": 500}}
    gateway = deploy([engine.url, start_engine(2048).url], tenants=tenants, settings={"models": models})
    for tenant, model, most in (("a", "chat", 2047), ("a", "short", 499), ("b", "chat", 100), ("c", "chat", 2048)):
        statuses = [
            gateway.chat(tenant, **of_length("chat", most + more) | {"model": model}).status_code for more in (0, 1)
        ]
        assert statuses == [200, 400]


@pytest.mark.without("hold", "probes")  # Both count prompts too.
def test_counting_is_skipped_only_where_the_size_proves_the_fit(deploy, engine):
    gateway = deploy(engine.url)
    gateway.chat()
    assert engine.counted == 0
    gateway.chat(messages=[{"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}]}])
    assert engine.counted == 1


def test_a_count_that_fails_closes_the_door_and_a_reading_that_fails_keeps_it(deploy, engine, monkeypatch):
    monkeypatch.setattr(engines, "READ_EVERY_S", 0)
    gateway, reads = deploy(engine.url), engine.fetched.count("/metrics")
    engine.pages |= {"/metrics": 404, "/v1/models": 404}
    eventually(lambda: engine.fetched.count("/metrics") > reads + 1)
    assert gateway.chat(**of_length("chat", 5000)).status_code == 400
    engine.side_routes["/tokenize"] = json_route({}, 500)
    assert (gateway.chat(**of_length("chat", 1000)).status_code, gateway.chat().status_code, len(engine.seen)) == (
        502,
        200,
        1,
    )


def test_one_page_that_fails_does_not_remove_the_door(deploy, engine):
    engine.pages["/metrics"] = 500
    assert deploy(engine.url).chat(**of_length("chat", 5000)).status_code == 400


@pytest.mark.without("hold")  # A held stream is counted too, so it would wait at the same gate.
def test_the_cloudflare_gap_never_reaches_the_engine_and_counting_stalls_no_stream(deploy, start_engine):
    router, prefill, decode = (
        start_engine(1_048_576, pool, version="0.5.23", disaggregation_mode=mode)
        for pool, mode in ((None, "null"), (681_280, "prefill"), (None, "decode"))
    )
    gateway = deploy({"url": router.url, "workers": [prefill.root, decode.root]}, kind="sglang")
    counting, count = prefill.side_gate("/v1/tokenize")
    with ThreadPoolExecutor(1) as thread:
        long = thread.submit(gateway.chat, **of_length("chat", 700_000))
        assert counting.wait(60) and events_of(gateway.chat("b", stream=True).text)[-1] == "[DONE]"
        count.set()
        assert long.result().status_code == 400
    statuses = [gateway.chat(**of_length("chat", tokens, output=1)).status_code for tokens in (681_273, 681_274)]
    assert statuses == [200, 400] and max(router.lengths) == 681_273
    findings = gateway.deployment.command("probe", "--json", status=1)["findings"]
    assert [finding["kind"] for finding in findings] == kinds(gateway.deployment) == ["short_pool"]
    assert b"the-engines-key" not in b"".join(path.read_bytes() for path in gateway.deployment.folder.glob("state/c*"))


@pytest.mark.parametrize(
    ("version", "info", "expected"),
    [
        ("0.5.22", {"disaggregation_mode": "prefill"}, ["known_fault"]),
        ("0.5.22", {"disaggregation_mode": "null"}, []),
        ("1.0.1", {"disaggregation_mode": "decode"}, []),
        ("1.0.1", {"allow_auto_truncate": True}, ["silent_truncation"]),
    ],
)
def test_what_sglang_says_of_itself(write, start_engine, version, info, expected):
    deployment = write(start_engine(version=version, **info).url, kind="sglang")
    assert [
        finding["kind"] for finding in deployment.command("probe", "--json", status=1 if expected else 0)["findings"]
    ] == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("mode", ["prefill", "null"])
def test_disaggregated_sglang_is_cancelled_only_after_the_first_token(deploy, start_engine, stream, mode):
    engine = start_engine(version="1.0.1", disaggregation_mode=mode)
    gateway, first_token = deploy(engine.url, kind="sglang"), engine.hangs(then=chunk("a"))
    with gateway.abandoned(stream=stream):
        eventually(lambda: engine.seen)
    if mode == "prefill":
        gateway.chat(**of_length("chat", 5000))  # by whose answer the gateway has seen the client leave
        assert not engine.cancelled
        first_token.set()
    assert eventually(lambda: engine.cancelled)


@pytest.mark.held_and_unheld
def test_a_fallback_does_not_run_on_for_a_client_that_left_during_the_prefill(deploy, start_engine, upstream):
    engine = start_engine(version="1.0.1", disaggregation_mode="prefill")
    may_fail = threading.Event()

    async def fail_late(request, body):
        await passed(may_fail)
        return web.json_response({}, status=503)

    engine.handler = fail_late
    upstream.hangs()
    settings = {
        "upstreams": {
            "pool": {"kind": "sglang", "urls": engine.url, "retries": 0},
            "spare": {"kind": "generic", "urls": upstream.url},
        },
        "models": {
            "chat": {"upstream": "pool", "name": "served", "fallbacks": ["other"]},
            "other": {"upstream": "spare"},
        },
    }
    gateway = deploy(None, settings=settings)
    with gateway.abandoned():
        eventually(lambda: engine.seen)
    gateway.chat(model="unknown")  # by whose answer the gateway has seen the client leave
    may_fail.set()
    assert eventually(lambda: any(row.partial_requests for row in gateway.deployment.usage().values()))


def test_ollama_is_held_to_the_context_that_it_has_loaded(deploy, upstream):
    upstream.pages |= {
        "/api/version": {"version": "0.33.0"},
        "/api/ps": {"models": [{"name": "served:latest", "context_length": 512}]},
    }
    upstream.side_routes["/api/show"] = json_route({"model_info": {"llama.context_length": 131072}})
    gateway = deploy(upstream.root, kind="ollama")
    assert (
        "about" in gateway.chat(**of_length("chat", 600)).json()["error"]["message"]
        and gateway.chat().status_code == 200
    )
    assert eventually(lambda: kinds(gateway.deployment)) == ["short_pool"]


def test_a_configured_tokenizer_counts_exactly_and_the_estimates_lie_on_each_side(deploy, upstream, loaded):
    folder = snapshot_download(MODEL, allow_patterns=["tokenizer*.json"])
    messages = [{"role": "user", "content": "The door admits only what the engine can hold. " * 5}]
    tokens = len(loaded.tokenizer.encode(loaded.tokenizer.render_chat(messages), add_special=False))
    models = {"chat": {"upstream": "pool", "tokenizer": folder, "context_tokens": tokens + 1}}
    gateway = deploy(upstream.url, tenants={"a": {"cache": {"partition": "none"}}}, settings={"models": models})
    replies = [gateway.chat(messages=messages, max_tokens=output) for output in (1, 2)]
    assert [reply.headers.get("x-cachewall-max-tokens") for reply in replies] == [None, "1"]
    for text in (messages[0]["content"], Path(__file__).read_text(), "12345 67890 " * 50):
        estimates = estimate_tokens(text)
        assert estimates.low <= len(loaded.tokenizer.encode(text, add_special=False)) <= estimates.high


def test_a_configured_tokenizer_counts_what_the_template_is_given_beside_the_turns(deploy, upstream):
    folder = snapshot_download(MODEL, allow_patterns=["tokenizer*.json"])
    models = {"chat": {"upstream": "pool", "tokenizer": folder, "context_tokens": 300}}
    gateway = deploy(upstream.url, upstream={"allow_fields": ["documents"]}, settings={"models": models})
    statuses = [gateway.chat(documents=[{"text": "word " * count}]).status_code for count in (10, 400)]
    assert statuses == [200, 400]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.without("hold", "probes")  # A probe would find the short pool first, and the door would refuse the prompt.
def test_a_reply_from_much_less_than_the_prompt_fails(deploy, start_engine, stream):
    engine = start_engine(4096, 1024, shows_pool=False)
    engine.truncates = True
    gateway = deploy(engine.url)
    assert "error" not in gateway.chat(stream=stream, **of_length("chat", 1000)).text
    assert "did not read the whole prompt" in gateway.chat(stream=stream, **of_length("chat", 2000)).text
    assert eventually(lambda: kinds(gateway.deployment)) == ["short_prompt_count"]


def test_a_held_reply_from_much_less_than_the_prompt_passes_and_raises_an_incident(deploy, start_engine):
    """Until a probe has seen steady counts, a short count may mean a hit, and an error would show that."""
    engine = start_engine(4096, 1024, shows_pool=False)
    engine.truncates = True
    engine.probe_handler = refuse_probe
    gateway = deploy(engine.url)
    assert gateway.chat(**of_length("chat", 2000)).json()["usage"]["prompt_tokens"] == 2000
    assert eventually(lambda: kinds(gateway.deployment)) == ["short_prompt_count"]


@pytest.mark.parametrize("fault", ["stale pages", "truncation", "collapse"])
def test_a_hidden_pool_is_found_by_the_boundary_probe_and_the_door_is_capped(write, start_engine, fault):
    engine = start_engine(16384, 5000, shows_pool=False)
    engine.truncates = fault == "truncation"
    if fault == "collapse":
        engine.token_s, reply = 5e-5, engine._reply
        engine._reply = lambda path, text, length, cached: reply(path, "Hm." if length > 5000 else text, length, cached)
    deployment = write(engine.url, upstream={"probe_tokens_per_day": 10**6})
    (boundary,) = deployment.command("probe", "--json", status=1)["boundary"]
    assert boundary["result"] == "failed" and 2500 < boundary["cap_tokens"] <= 5000 and max(engine.lengths) <= 16384
    assert kinds(deployment) == ["boundary"]
    with deployment.running() as gateway:
        assert [gateway.chat(**of_length("chat", tokens)).status_code for tokens in (2000, 6000)] == [200, 400]
    assert deployment.command("probe", "--json", status=1)["boundary"][0]["cap_tokens"] == boundary["cap_tokens"]
    assert "is lifted" in deployment.command("release", "pool", "--lift-cap")


def test_only_an_intrusive_probe_goes_past_the_limit(write, engine):
    engine.overflows = True
    deployment = write(engine.url, upstream={"probe_tokens_per_day": 10**6})
    assert "past the limit" in deployment.command("probe", "--intrusive", status=1) and max(engine.lengths) > 4096
