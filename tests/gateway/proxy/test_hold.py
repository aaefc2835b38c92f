"""Held replies over real sockets. What is checked is order and content; times are for the benchmarks."""

import pytest

from cachewall.cli.init import initialize
from cachewall.config.load import load_config
from tests.support.deployment import ADMIN, HELLO
from tests.support.engine import Engine
from tests.support.provider import Provider
from tests.support.requests import GENERATIVE, PATHS, SCHEMA, plain
from tests.support.servers import eventually
from tests.support.standin import USAGE, chunk

TENANTS = {"a": {"timing": "auto"}, "free": {"timing": "off"}}


def deadline(seconds, **more):
    return {"models": {"chat": {"upstream": "pool", "deadlines": {"tokens": 10**6, "seconds": seconds}}}, **more}


@pytest.fixture
def held(log_line):
    return lambda reply: log_line(reply)["held"]


@pytest.mark.parametrize("dialect", PATHS)
def test_every_dialect_is_held_and_gives_what_it_gives_unheld(deploy, cleanup, held, dialect):
    def content(reply):
        body = reply.json()
        for item in body.get("output", ()):
            item.pop("id"), item.pop("encrypted_content", None)
        return {key: value for key, value in body.items() if key not in ("id", "created", "created_at")}

    provider, bare = cleanup.enter_context(Provider()), {"cache": {"partition": "none"}}
    gateway = deploy(
        provider.url,
        kind="generic",
        tenants={name: bare | own for name, own in TENANTS.items()},
        settings=deadline(0.05),
    )
    tools = {
        "chat": {"type": "function", "function": {"name": "weather"}},
        "messages": {"name": "weather", "input_schema": SCHEMA},
    }
    for more in ({}, {"tools": [tools[dialect]]} if dialect in tools else {}):
        slow, fast = (gateway.post(PATHS[dialect], tenant, json=plain(dialect, **more)) for tenant in TENANTS)
        assert (held(slow), held(fast)) == (True, False) and content(slow) == content(fast)
        assert [bool(seen.body.get("stream")) for seen in provider.seen[-2:]] == [dialect in GENERATIVE, False]
    if dialect in GENERATIVE:
        assert held(gateway.post(PATHS[dialect], json=plain(dialect, stream=True)))


def test_an_assembled_reply_equals_the_sdks_own_with_logprobs_tools_and_two_choices(deploy, upstream):
    def piece(index, delta, finish=None, token=None):
        logprobs = token and {"content": [{"token": token, "logprob": -0.5, "bytes": [1], "top_logprobs": []}]}
        return {"choices": [{"index": index, "delta": delta, "finish_reason": finish, "logprobs": logprobs}]}

    def call(index, arguments, **head):
        return {
            "tool_calls": [
                {"index": index, **head, "function": {"arguments": arguments} | ({"name": "f"} if head else {})}
            ]
        }

    upstream.streams(
        *(piece(index, {"role": "assistant"}) for index in (0, 1)),
        piece(0, {"content": "A qui"}, token="A"),
        piece(1, call(0, '{"a":', id="one", type="function")),
        piece(0, {"content": "z"}, token="z"),
        piece(1, call(0, '"z"}')),
        piece(1, call(1, "{}", id="two", type="function")),
        piece(0, {}, "stop"),
        piece(1, {}, "tool_calls"),
        {"choices": [], "usage": USAGE},
        "[DONE]",
    )
    gateway, options = (
        deploy(upstream.url, tenants=TENANTS, settings=deadline(0.01)),
        {"model": "chat", "messages": HELLO, "n": 2},
    )
    with gateway.sdk("free").chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        theirs = stream.get_final_completion()
    ours = gateway.sdk("a").chat.completions.create(**options)
    unparsed = {"__all__": {"message": {"tool_calls": {"__all__": {"index"}}}}}
    dumps = [
        reply.model_dump(include={"choices", "usage"}, exclude={"choices": unparsed}, exclude_none=True)
        for reply in (ours, theirs)
    ]
    assert dumps[0] == dumps[1] and ours.choices[0].message.content == "A quiz"


@pytest.mark.parametrize("tenant", TENANTS)
def test_a_slot_stays_taken_until_the_held_reply_leaves_or_its_client_does(deploy, upstream, tenant):
    tenants = {name: own | {"limits": {"concurrency": 1, "tokens_per_day": 1000}} for name, own in TENANTS.items()}
    gateway = deploy(upstream.url, tenants=tenants, settings=deadline(600))
    with gateway.abandoned(tenant):
        eventually(lambda: upstream.seen and not any(replica.open_requests for replica in gateway.gateway.replica_pool))
        assert gateway.post("/v1/responses/input_tokens", tenant, json=plain("responses")).status_code == (
            429 if tenant == "a" else 502
        )
    counts = gateway.deployment.counts(1, tenant)
    assert counts.output_tokens == 2
    assert (counts.quota_tokens < USAGE["prompt_tokens"]) == (tenant == "a")  # only what was released


def test_only_fixed_ticks_come_before_the_first_token(deploy, upstream):
    upstream.streams(b": the upstream's own\n\n", chunk(""), chunk("a", finish="stop"))
    with deploy(upstream.url, tenants=TENANTS, settings=deadline(600, heartbeat_seconds=0.05)).stream() as stream:
        lines = stream.iter_lines()
        assert [next(lines) for _ in range(6)] == [": keep-alive", ""] * 3


def test_an_upstreams_overload_gets_our_wording_and_a_rounded_wait(deploy, upstream, held):
    upstream.replies({"error": {"message": "Used 412 uncached tokens."}}, 429, {"retry-after": "7"})
    gateway = deploy(upstream.url, tenants=TENANTS, settings=deadline(0.01))
    slow, fast = (gateway.chat(tenant) for tenant in TENANTS)
    assert held(slow) and (slow.status_code, slow.headers["retry-after"], "412" in slow.text) == (429, "20", False)
    assert (fast.headers["retry-after"], "412" in fast.text) == ("7", False)


def test_background_is_refused_where_replies_are_held(deploy, provider):
    gateway = deploy(provider.url, kind="openai", tenants=TENANTS)
    assert [
        gateway.post("/v1/responses", name, json=plain("responses", background=True)).status_code for name in TENANTS
    ] == [400, 200]


def test_a_fallback_onto_an_unproven_route_is_held(deploy, upstream, cleanup, held):
    spare = cleanup.enter_context(Engine())
    upstreams = {
        "pool": {"kind": "vllm", "urls": upstream.url, "retries": 0},
        "spare": {"kind": "vllm", "urls": spare.url},
    }
    models = {
        "chat": {"upstream": "pool", "fallbacks": "other"},
        "other": deadline(0.01)["models"]["chat"] | {"upstream": "spare"},
    }
    own = {"api_key": {"file": "../admin.token"}}
    tenants = {"a": {"timing": "auto", "credentials": {"pool": own | {"dedicated": True}, "spare": own}}}
    gateway = deploy(upstream.url, tenants=tenants, settings={"upstreams": upstreams, "models": models})
    assert not held(gateway.chat())
    upstream.replies({}, 500)
    assert held(gateway.chat()) and spare.seen


def test_auto_is_let_go_by_a_proof_and_always_is_held_by_a_stored_calibration(write, cleanup, held):
    engine = cleanup.enter_context(Engine())
    engine.token_s = 2e-5
    deployment = write(
        engine.url,
        tenants={"a": {}, "b": {"profile": "strict"}},
        upstream={"probe_tokens_per_day": 0},
        quick_hold=False,
    )
    with deployment.running() as gateway:
        assert held(gateway.chat("a")) and "generous fixed curve" in deployment.command("check")
    del deployment.settings["upstreams"]["pool"]["probe_tokens_per_day"]
    deployment.write_settings()
    (curve,) = deployment.command("probe", "--json")["calibration"]
    assert len(curve["points"]) == 5 and all(
        point["deadline_seconds"] > point["cold_seconds"] for point in curve["points"]
    )
    with deployment.running() as gateway:
        assert (held(gateway.chat("a")), held(gateway.chat("b"))) == (False, True)
    assert "by calibration" in deployment.command("check")


@pytest.mark.parametrize("timing", ["always", "off"])
def test_only_a_route_with_a_held_tenant_is_calibrated_unasked(deploy, cleanup, timing):
    gateway = deploy(cleanup.enter_context(Engine()).url, tenants={"a": {"timing": timing}}, quick_hold=False)
    probe_results, route = gateway.gateway.probe_results, gateway.gateway.snapshot.all_routes[0]
    eventually(lambda: len(probe_results.proofs) == 10)
    if timing == "always":
        eventually(lambda: gateway.gateway.isolation.deadlines.calibrated(route, "generation", counted=True))
    else:
        assert not probe_results.calibrations
    assert (gateway.deployment.command("probe", "--json")["calibration"] != []) == (timing == "always")


def test_the_operator_sees_the_delay_and_the_overruns(deploy, upstream):
    gateway = deploy(upstream.url, tenants=TENANTS, settings=deadline(1e-6, admin=ADMIN))
    for _ in range(50):
        gateway.chat()
    page = gateway.admin("/metrics").text
    assert (
        'cachewall_hold_requests_total{model="chat",overran="true"} 50' in page
        and "cachewall_hold_delay_seconds_sum" in page
    )
    assert [one.kind for one in gateway.gateway.probe_results.incidents.newest_first()] == ["overruns"]


def test_init_writes_one_strict_tenant(tmp_path):
    initialize(tmp_path)
    assert sorted(policy.timing for policy in load_config(tmp_path / "cachewall.yaml").policies.values()) == [
        "always",
        "auto",
    ]
