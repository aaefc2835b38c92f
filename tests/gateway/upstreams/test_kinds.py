"""What each kind is sent, and whether that keeps tenants apart on a shared cache."""

import json
import re

import pytest
import trustme
from aiohttp import web

from cachewall.providers.kinds import KINDS
from tests.support.deployment import UPSTREAM_KEY, key_of
from tests.support.in_process import cachewall_in_process
from tests.support.provider import undeclared
from tests.support.requests import IMAGE, MARKABLE, PATHS, plain, rich, with_part
from tests.support.servers import eventually
from tests.support.standin import StandIn, chunk, events_of, json_route

pytestmark = pytest.mark.held_and_unheld

PRIVATE = "The merger closes on the ninth."
BARE = {"cache": {"partition": "none"}}


@pytest.mark.parametrize("dialect", MARKABLE)
@pytest.mark.isolation
def test_a_second_tenant_gets_no_hit_on_tools_schema_or_system_text(deploy, provider, dialect):
    kind, url = ("anthropic", provider.root) if dialect == "messages" else ("openai", provider.url)
    gateway = deploy(url, kind=kind, tenants={"a": {}, "b": {"canaries": "off"}, "c": BARE, "d": BARE})
    for part in ("system", "tools", "schema"):
        provider.prompts.clear()
        for tenant in "aabcd":
            assert gateway.post(PATHS[dialect], tenant, json=with_part(dialect, part, PRIVATE)).status_code == 200
        _, own, stranger, _, unwalled = provider.reused[-5:]
        assert PRIVATE in own
        assert PRIVATE in unwalled
        assert "merger" not in stranger
        assert "properties" not in stranger
    assert gateway.post(PATHS[dialect], json=rich(dialect)).status_code == 200


def test_the_stand_in_is_strict():
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Params

    assert undeclared({"cache_salt": "x", "messages": [{"role": "user", "uuid": 1}]}, Params) == [
        "cache_salt",
        "messages.uuid",
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.isolation
def test_every_kind_and_dialect_is_partitioned_by_a_salt_or_the_marker_and_by_nothing_of_the_tenants(
    deploy, upstream, kind
):
    gateway = deploy(
        upstream.url, kind=kind, tenants={tenant: {"canaries": "off"} for tenant in "ab"}, upstream={"retries": 0}
    )
    upstream.replies({}, 400)
    upstream.side_routes = dict.fromkeys(
        ["/v1/messages/count_tokens", "/v1/responses/input_tokens"], json_route({}, 404)
    )
    for dialect, field in KINDS[kind].dialects.items():
        if dialect not in PATHS:  # The routes with a single purpose have a test of their own.
            continue
        mine = dict.fromkeys(
            ["cache_salt", "user_id", "prompt_cache_key", "user", "prompt_cache_isolation_key"], "mine"
        )
        mine |= {
            "extra_body": {"cache_salt": "mine"},
            "metadata": {"user_id": "mine"} if dialect == "messages" else None,
        }
        for tenant in "aab":
            gateway.post(PATHS[dialect], tenant, {"x-prompt-cache-isolation-key": "mine"}, json=plain(dialect, **mine))
        first, again, other = [seen for seen in upstream.seen if "count-tokens" not in seen.path][-3:]
        assert first.raw == again.raw
        assert "mine" not in f"{first.raw}{first.headers}"
        assert key_of("a") not in str(first)
        assert (b"zqx" in first.raw) == (dialect in MARKABLE)  # No salt is proven here.
        assert not set(re.findall(rb"[0-9a-f]{64}|zqx\w+", first.raw)) & set(
            re.findall(rb"[0-9a-f]{64}|zqx\w+", other.raw)
        )
        if field:
            assert re.search(rf'"{field.rpartition(".")[2]}":"[0-9a-f]{{64}}"', first.raw.decode())
        assert (b"prompt_cache_key" in first.raw) <= (kind in ("openai", "azure", "fireworks", "openrouter"))


@pytest.mark.parametrize(
    ("kind", "base", "options", "dialect", "query", "path", "header"),
    [
        ("azure", "", {}, "chat", "", "/openai/v1/chat/completions", "api-key"),
        (
            "azure",
            "/",
            {"api_version": "2024-10-21"},
            "embeddings",
            "",
            "/openai/deployments/served/embeddings?api-version=2024-10-21",
            "api-key",
        ),
        (
            "azure",
            "",
            {},
            "responses",
            "?api-version=2025-04-01-preview",
            "/openai/responses?api-version=2025-04-01-preview",
            "api-key",
        ),
        ("azure", "/openai/v1/", {}, "chat", "?api-version=2024-10-21", "/openai/v1/chat/completions", "api-key"),
        ("anthropic", "/v1", {}, "messages", "?x=1", "/v1/messages", "x-api-key"),
        ("deepseek", "", {}, "messages", "", "/anthropic/v1/messages", "authorization"),
        ("gemini", "/v1beta/openai/", {}, "chat", "", "/v1beta/openai/chat/completions", "authorization"),
        ("ollama", "", {}, "chat", "", "/v1/chat/completions", "authorization"),
    ],
)
@pytest.mark.without("hold")
def test_addresses_and_credentials(deploy, upstream, kind, base, options, dialect, query, path, header):
    deploy(upstream.root + base, kind=kind, upstream=options).post(PATHS[dialect] + query, json=plain(dialect))
    assert upstream.seen[0].path == path
    assert upstream.seen[0].headers[header].endswith(UPSTREAM_KEY)


def test_a_kind_is_not_sent_what_it_rejects_and_gemini_gets_its_signatures_back(deploy, upstream):
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "f", "arguments": "{}"},
        "extra_content": {"google": {"thought_signature": "c2ln"}},
    }
    upstream.replies({"choices": [{"message": {"tool_calls": [call]}}]})
    gateway = deploy(upstream.url, kind="gemini")
    reply = gateway.chat(seed=1, prompt_cache_key="k", top_k=3, store=True)
    assert reply.headers["x-cachewall-dropped"] == "seed, prompt_cache_key, top_k, store"
    gateway.chat(messages=[{"role": "user", "content": "Hi"}, reply.json()["choices"][0]["message"]])
    assert upstream.seen[1].body["messages"][1]["tool_calls"] == [call]


def test_the_billing_block_stays_first_and_no_cache_entry_ends_before_the_marker(deploy, provider):
    billing = {"type": "text", "text": "x-anthropic-billing-header: cc=1"}
    cached = {"cache_control": {"type": "ephemeral"}}
    tools = [
        {"type": "bash_20250124", "name": "bash", **cached},
        {"name": "late", "input_schema": {}, "defer_loading": True},
    ]
    body = plain(
        "messages",
        system=[billing, {"type": "text", "text": "Hi"}],
        tools=[*tools, {"name": "f", "input_schema": {}, **cached}],
    )
    deploy(provider.root, kind="anthropic").post("/v1/messages", json=body)
    sent = provider.seen[0].body
    assert sent["system"][0] == billing
    assert "zqx" in sent["system"][1]["text"]
    assert sent["system"][2]["text"] == "Hi"
    assert [("cache_control" in tool, "description" in tool) for tool in sent["tools"]] == [
        (False, False),
        (False, True),
        (True, True),
    ]


@pytest.mark.parametrize("dialect", MARKABLE)
def test_remote_media_reaches_an_engine_only_if_the_operator_allows(deploy, upstream, dialect):
    source = '{"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}'
    body = (
        json.dumps(rich(dialect))
        .replace(IMAGE, "http://127.0.0.1:1/x")
        .replace(source, '{"type": "url", "url": "http://127.0.0.1:1/x"}')
    )
    assert deploy(upstream.url).post(PATHS[dialect], content=body).status_code == 400
    assert not upstream.seen
    deploy(upstream.url, upstream={"remote_media": True}).post(PATHS[dialect], content=body)
    assert b"127.0.0.1:1/x" in upstream.seen[0].raw


@pytest.mark.parametrize("dialect", MARKABLE)
@pytest.mark.isolation
def test_error_text_comes_back_without_what_was_injected(deploy, upstream, dialect):
    async def quote(request, body):
        return web.json_response({"error": {"message": f"Bad: {body}"}}, status=422, headers={"retry-after-ms": "1500"})

    upstream.handler = quote
    reply = deploy(upstream.url, kind="generic").post(PATHS[dialect], json=rich(dialect) | {"user": "me"})
    assert (reply.status_code, reply.headers["retry-after"]) == (422, "2")
    assert "Some text." in reply.text
    assert not re.search(r"zqx|[0-9a-f]{12}", reply.json()["error"]["message"])


@pytest.mark.isolation
def test_an_error_that_echoes_a_guess_does_not_confirm_a_piece_of_the_key(gateway, upstream):
    upstream.replies({"error": {"message": f"Bad role {UPSTREAM_KEY[:12]}; key {UPSTREAM_KEY}"}}, 400)
    assert gateway.chat().json()["error"]["message"] == f"Bad role {UPSTREAM_KEY[:12]}; key [hidden]"


def test_anthropic_cache_writes_are_counted_by_lifetime(deploy, upstream):
    lifetimes = {"ephemeral_5m_input_tokens": 10, "ephemeral_1h_input_tokens": 30}
    usage = {"input_tokens": 12, "cache_creation_input_tokens": 40, "cache_read_input_tokens": 2048, "output_tokens": 1}
    start = {"type": "message_start", "message": {"content": [], "usage": usage | {"cache_creation": lifetimes}}}
    upstream.streams(
        start, {"type": "message_delta", "delta": {}, "usage": usage | {"output_tokens": 9}}, {"type": "message_stop"}
    )
    gateway = deploy(upstream.root, kind="anthropic")
    events = events_of(gateway.post("/v1/messages", json=plain("messages", stream=True)).text)
    assert events[0]["message"]["usage"]["input_tokens"] == events[1]["usage"]["input_tokens"] == 2100
    assert gateway.deployment.counts(1)[3:8] == (12, 2048, 10, 30, 9)


@pytest.mark.without("hold")
def test_a_responses_stream_that_fails_ends_as_agents_and_sdks_expect(deploy, upstream):
    failed = {
        "type": "response.failed",
        "response": {"error": {"code": "context_length_exceeded", "message": "Too long."}},
    }
    upstream.streams({"type": "response.created", "response": {"id": "resp_1"}}, failed)
    _, ending, error = events_of(deploy(upstream.url).post("/v1/responses", json=plain("responses", stream=True)).text)
    assert ending["response"]["error"]["code"] == error["code"] == error["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("first", [(), (chunk("a"),)])
def test_a_silent_stream_gets_heartbeats(deploy, upstream, first):
    gate = upstream.waits(*first)
    with deploy(upstream.url, settings={"heartbeat_seconds": 0.05}).stream() as stream:
        lines = stream.iter_lines()
        assert eventually(lambda: next(lines) == ": keep-alive")
        gate.set()
        assert "data: [DONE]" in list(lines)


def test_a_websocket_upgrade_gets_426(gateway):
    upgrade = {"connection": "Upgrade", "upgrade": "websocket", "sec-websocket-key": "x", "sec-websocket-version": "13"}
    assert gateway.http.get("/v1/responses", headers=gateway.auth("a") | upgrade).status_code == 426


@pytest.mark.without("probes")
def test_azure_by_entra_workload_identity(write, upstream, tmp_path, cleanup):
    async def issue(request, body):
        return web.json_response({"access_token": "entra-token", "expires_in": 3600, "token_type": "Bearer"})

    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    (tmp_path / "assertion").write_text("federated-assertion")
    entra = cleanup.enter_context(StandIn(issue, certificate=authority.issue_cert("127.0.0.1")))
    tenants = {"a": {}, "b": {"credentials": {"pool": {"urls": upstream.root}}}}
    deployment = write(upstream.root, kind="azure", upstream={"api_key": None, "entra": True}, tenants=tenants)
    refused = cachewall_in_process("check", "-c", deployment.path)
    assert refused.returncode == 2
    assert "AZURE_CLIENT_ID" in refused.stderr
    env = {
        "AZURE_AUTHORITY_HOST": f"https://127.0.0.1:{entra.port}",
        "AZURE_TENANT_ID": "directory",
        "AZURE_CLIENT_ID": "client",
        "AZURE_FEDERATED_TOKEN_FILE": str(tmp_path / "assertion"),
        "SSL_CERT_FILE": str(tmp_path / "ca.pem"),
    }
    with deployment.serving(env=env) as gateway:
        assert [gateway.chat(tenant).status_code for tenant in "aab"] == [200] * 3
    assert [seen.headers.get("authorization") for seen in upstream.seen] == ["Bearer entra-token"] * 2 + [None]
    assert len(entra.seen) == 1
    assert b"federated-assertion" in entra.seen[0].raw


def test_check_does_not_call_a_shared_subscription_isolated(write):
    tenants = {"a": {"credentials": {"pool": {"api_key": {"file": "../admin.token"}}}}}
    tenants["b"] = {"credentials": {"pool": {"api_key": {"file": "../secret"}, "dedicated": True}}}
    deployment = write("https://127.0.0.1:1", kind="azure", tenants=tenants)
    checked = cachewall_in_process("check", "--json", "-c", deployment.path)
    assert checked.returncode == 0
    shown = json.loads(checked.stdout)["tenants"]
    own_key, dedicated = (shown[tenant]["models"]["chat"]["partition"] for tenant in "ab")
    assert [own_key[dialect]["state"] for dialect in ("chat", "embeddings")] == ["marker", "none"]
    assert "Azure subscription" in own_key["chat"]["detail"]
    assert "operator's word" in dedicated["chat"]["detail"]
