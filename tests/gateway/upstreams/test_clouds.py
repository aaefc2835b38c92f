"""Bedrock and Vertex AI: every dialect, every wall, their errors, and signing in with their own libraries."""

import base64
import json
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, urlsplit

import anthropic
import jwt
import pytest
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from msgspec import structs

from cachewall.config.load import load_config
from cachewall.config.problems import ConfigError
from cachewall.providers.kinds import kind_serving
from cachewall.upstreams.clouds import credentials
from tests.support.clouds import (
    AWS_KEYS,
    CLAUDE_ON_BEDROCK,
    CLAUDE_ON_VERTEX,
    FRAMES,
    REGION,
    Bedrock,
    Vertex,
    assumed_role,
    aws_error,
    chunk_frame,
    exception_frame,
    frame,
)
from tests.support.deployment import HELLO, UPSTREAM_KEY
from tests.support.provider import ANSWER
from tests.support.requests import MARKABLE, PATHS, plain, with_part
from tests.support.servers import eventually
from tests.support.standin import StandIn, events_of, passed

PRIVATE = "The merger closes on the ninth."
BARE = {"cache": {"partition": "none"}}
MODELS = {
    "Claude on Bedrock": ("bedrock", CLAUDE_ON_BEDROCK),
    "another on Bedrock": ("bedrock", "openai.gpt-oss-120b-1:0"),
    "Claude on Vertex": ("vertex", CLAUDE_ON_VERTEX),
    "Gemini on Vertex": ("vertex", "gemini-2.5-flash"),
}
START = {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 9}}}
TEXT = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hi"}}


@pytest.fixture
def bedrock(cleanup):
    return cleanup.enter_context(Bedrock())


@pytest.fixture
def vertex(cleanup):
    return cleanup.enter_context(Vertex())


@pytest.fixture(params=MODELS)
def cloud(request, deploy):
    """A stand-in, whose `deploy` starts a gateway in front of one of its models."""
    kind, model = MODELS[request.param]
    stand_in = request.getfixturevalue(kind)
    url = stand_in.root if kind == "bedrock" else stand_in.url
    stand_in.deploy = lambda **options: deploy(url, kind=kind, model=model, **options)
    return stand_in


@pytest.fixture
def on_bedrock(deploy, bedrock):
    return lambda model=CLAUDE_ON_BEDROCK, **options: deploy(bedrock.root, kind="bedrock", model=model, **options)


@pytest.fixture
def aws_keys(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDFORTESTS")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", AWS_KEYS["AKIDFORTESTS"])
    return {"api_key": None, "aws": "environment", "region": REGION}


def test_both_sdks_get_answers_in_every_dialect_whole_and_streamed_and_the_marker_is_proven(cloud):
    gateway = cloud.deploy()
    openai, claude = gateway.sdk("a"), gateway.anthropic("a")
    request = {"model": "chat", "messages": HELLO, "max_tokens": 50}
    assert openai.chat.completions.create(**request).choices[0].message.content == ANSWER
    assert eventually(lambda: gateway.status()["label"] == "marker, proven", timeout=90)
    chunks = openai.chat.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == ANSWER
    assert openai.responses.create(model="chat", input="Hello").output_text == ANSWER
    with openai.responses.stream(model="chat", input="Hello") as stream:
        assert stream.get_final_response().output_text == ANSWER
    assert claude.messages.create(**request).content[-1].text == ANSWER
    with claude.messages.stream(**request) as stream:
        assert stream.get_final_text() == ANSWER
    assert claude.messages.count_tokens(model="chat", messages=HELLO).input_tokens > 0


@pytest.mark.isolation
def test_a_second_tenant_gets_no_hit_and_no_reply_tells_of_one(cloud):
    gateway = cloud.deploy(tenants={"a": {}, "b": {"canaries": "off"}, "c": BARE, "d": BARE})
    for dialect in MARKABLE:
        cloud.prompts.clear()
        for tenant, stream in zip("aabcd", (False, True, False, True, False), strict=True):
            body = with_part(dialect, "system", PRIVATE) | {"stream": stream}
            reply = gateway.post(PATHS[dialect], tenant, json=body)
            assert reply.status_code == 200
            shown = f"{reply.text} {dict(reply.headers)}".lower()
            assert not any(sign in shown for sign in ("amz", "latency", "zqx"))
            assert shown.count("cache_read_input_tokens") == shown.count('"cache_read_input_tokens":0')
            assert shown.count("cached_tokens") == shown.count('"cached_tokens":0')
        _, own, stranger, _, unwalled = cloud.reused[-5:]
        assert PRIVATE in own
        assert PRIVATE in unwalled
        assert "merger" not in stranger
    assert gateway.deployment.counts(6).cache_read_tokens > 0


@pytest.mark.without("probes", "hold", "planting")
def test_our_requests_are_those_of_the_official_clients(deploy, bedrock, vertex, aws_keys):
    """With no wall to add, each cloud gets the same path and body from the gateway as from Anthropic's own client."""
    arn = f"arn:aws:bedrock:{REGION}:123456789012:application-inference-profile/a1b2"
    keys = {"aws_access_key": "AKIDFORTESTS", "aws_secret_key": AWS_KEYS["AKIDFORTESTS"], "aws_region": REGION}
    on_aws = anthropic.AnthropicBedrock(**keys, base_url=bedrock.root)
    on_google = anthropic.AnthropicVertex(
        region="europe-west1", project_id="acme-prod", access_token=UPSTREAM_KEY, base_url=vertex.root + "/v1"
    )
    for stand_in, official, url, kind, model, settings in (
        (bedrock, on_aws, bedrock.root, "bedrock", CLAUDE_ON_BEDROCK, aws_keys),
        (bedrock, on_aws, bedrock.root, "bedrock", arn, aws_keys),
        (vertex, on_google, vertex.url, "vertex", CLAUDE_ON_VERTEX, {}),
    ):
        gateway = deploy(url, kind=kind, model=model, upstream=settings, tenants={"a": BARE})
        for client, name in ((official, model), (gateway.anthropic("a"), "chat")):
            request = {"model": name, "messages": HELLO, "betas": ["context-management-2025-06-27"]}
            assert client.beta.messages.create(**request, max_tokens=9).content[-1].text == ANSWER
            with client.beta.messages.stream(**request, max_tokens=9) as stream:
                assert stream.get_final_text() == ANSWER
            thinking = {"type": "enabled", "budget_tokens": 2000}
            assert client.beta.messages.count_tokens(**request, thinking=thinking).input_tokens == len(
                json.dumps(HELLO)
            )
        sent = [
            (seen.path.replace("%3A", ":"), _decoded(seen.body), seen.headers.get("anthropic-beta"))
            for seen in stand_in.seen[-6:]
        ]
        assert sent[:3] == sent[3:]


def _decoded(body):
    return json.loads(base64.b64decode(body["input"]["invokeModel"]["body"])) if "input" in body else body


@pytest.mark.without("probes")
def test_a_beta_that_the_cloud_would_refuse_is_dropped_and_named(on_bedrock, bedrock):
    betas = {"anthropic-beta": "claude-code-20250219, interleaved-thinking-2025-05-14,effort-2025-11-24"}
    reply = on_bedrock().post("/v1/messages?beta=true", headers=betas, json=plain("messages"))
    assert (reply.status_code, reply.headers["x-cachewall-dropped"]) == (200, "anthropic-beta.claude-code-20250219")
    assert bedrock.seen[-1].body["anthropic_beta"] == ["interleaved-thinking-2025-05-14", "effort-2025-11-24"]
    assert bedrock.seen[-1].body["anthropic_version"] == "bedrock-2023-05-31"
    on_bedrock(upstream={"betas": "effort-*"}).post("/v1/messages", headers=betas, json=plain("messages"))
    assert bedrock.seen[-1].body["anthropic_beta"] == ["effort-2025-11-24"]


@pytest.mark.without("probes")
def test_a_model_that_bedrock_will_not_count_gets_an_estimate(on_bedrock, bedrock):
    bedrock.counts = False
    client = on_bedrock().anthropic("a")
    assert 0 < client.messages.count_tokens(model="chat", messages=HELLO).input_tokens < 30
    assert client.messages.create(model="chat", messages=HELLO, max_tokens=9).content[-1].text == ANSWER


@pytest.mark.without("probes")
def test_the_query_of_a_request_about_a_stored_response_reaches_bedrock(on_bedrock, bedrock, aws_keys):
    models = {"chat": {"upstream": "pool", "name": "openai.gpt-oss-120b", "dialects": ["responses"]}}
    responses = on_bedrock(upstream=aws_keys, settings={"models": models}).sdk("a").responses
    name = responses.create(model="chat", input=HELLO).id

    responses.input_items.list(name, limit=1, order="asc")
    assert parse_qs(urlsplit(bedrock.seen[-1].path).query) == {"limit": ["1"], "order": ["asc"]}
    responses.retrieve(name, include=["a b+c"])
    assert bedrock.seen[-1].path.endswith("=a%20b%2Bc")
    assert list(responses.retrieve(name, stream=True))[-1].response.output_text == ANSWER
    assert bedrock.seen[-1].path.endswith("?stream=true")


@pytest.mark.without("probes")
def test_what_a_cloud_would_read_with_the_operators_rights_is_refused(cloud):
    gateway = cloud.deploy()
    for part in (
        {"type": "image_url", "image_url": {"url": "gs://bucket/theirs.png"}},
        {"type": "image_url", "image_url": {"url": "https://storage.googleapis.com/bucket/theirs.png"}},
        {"type": "input_audio", "input_audio": {"data": "gs://bucket/theirs.wav", "format": "wav"}},
        {"type": "file", "file": {"file_data": " s3://bucket/theirs.pdf"}},
    ):
        assert gateway.chat(messages=[{"role": "user", "content": [part]}]).status_code == 400
    assert gateway.chat(extra_body={"google": {"cached_content": "cachedContents/1"}}).status_code == 403
    assert not cloud.seen
    gateway.chat(guardrailConfig={"guardrailIdentifier": "g"}, headers={"x-amzn-bedrock-guardrailidentifier": "g"})
    assert "guardrail" not in str(cloud.seen).lower()


@pytest.mark.without("probes", "hold")
def test_bedrocks_errors_put_the_fault_in_the_right_place_under_a_status_or_in_a_frame(on_bedrock, bedrock):
    gateway = on_bedrock(upstream={"retries": 0, "timeouts": {"queue_seconds": 0.01}})
    words = f"Not for arn:aws:bedrock:{REGION}:123456789012:inference-profile/x"
    for name, given, expected in (
        ("ValidationException", 400, 400),
        ("AccessDeniedException", 403, 502),
        ("ResourceNotFoundException", 404, 404),
        ("ModelTimeoutException", 408, 502),
        ("ModelErrorException", 424, 502),
        ("ModelStreamErrorException", 424, 502),
        ("ModelNotReadyException", 429, 503),
        ("InternalServerException", 500, 502),
        ("ServiceUnavailableException", 503, 503),
    ):

        async def fail(request, body, name=name, given=given):
            return aws_error(name, given, words)

        bedrock.handler = fail
        whole = gateway.post("/v1/messages", json=plain("messages"))
        bedrock.streams(exception_frame(name[0].lower() + name[1:], words), headers={"content-type": FRAMES})
        framed = gateway.post("/v1/messages", json=plain("messages", stream=True))
        assert (name, whole.status_code, framed.status_code) == (name, expected, expected)
        assert "123456789012" not in whole.text + framed.text

    async def over_quota(request, body):
        return aws_error("ServiceQuotaExceededException", 400, words)

    bedrock.handler = over_quota
    assert gateway.post("/v1/messages", json=plain("messages")).status_code == 429


@pytest.mark.without("probes", "hold")
def test_frames_are_read_however_they_are_split_and_a_damaged_one_ends_the_stream(on_bedrock, bedrock, log_line):
    gateway = on_bedrock(upstream={"retries": 0})
    large = TEXT | {"delta": {"type": "text_delta", "text": "é" * 300_000}}
    other = frame(b"{}", message_type="event", event_type="later")
    good = b"".join([chunk_frame(START), other, chunk_frame(TEXT), chunk_frame(large)])
    ending = chunk_frame({"type": "message_stop"})

    def stream(*pieces):
        bedrock.streams(*pieces, headers={"content-type": FRAMES})
        reply = gateway.post("/v1/messages", json=plain("messages", stream=True))
        events = events_of(reply.text)
        assert "".join(event["delta"]["text"] for event in events if "delta" in event) == "Hi" + "é" * 300_000
        return events[-1], reply

    assert stream(*(good[at : at + 1] for at in range(400)), good[400:] + ending)[0]["type"] == "message_stop"
    assert stream(good + ending[:-1])[0]["type"] == "error"
    last, reply = stream(good + ending[:-1] + bytes([ending[-1] ^ 1]))
    assert (last["type"], log_line(reply)["cause"]) == ("error", "a frame of its stream is damaged")
    last, _ = stream(good + exception_frame("throttlingException", "Too many tokens."))
    assert last["error"]["type"] == "rate_limit_error"


@pytest.mark.without("probes")
def test_the_mantle_endpoint_takes_messages_as_they_are(deploy, bedrock, aws_keys):
    bedrock.service = "bedrock-mantle"
    gateway = deploy(bedrock.root, kind="bedrock", model="anthropic.claude-opus-4-7", upstream=aws_keys)

    async def rename_host():
        (replica,) = gateway.gateway.replica_pool
        replica.endpoint = structs.replace(replica.endpoint, host=f"bedrock-mantle.{REGION}.api.aws")

    gateway.run(rename_host())
    assert gateway.post("/v1/messages", json=plain("messages")).status_code == 200
    assert (bedrock.seen[-1].path, bedrock.seen[-1].body["model"]) == (
        "/anthropic/v1/messages",
        "anthropic.claude-opus-4-7",
    )


@pytest.mark.parametrize(
    ("kind", "model", "named", "dialects"),
    [
        ("bedrock", "global.anthropic.claude-opus-4-5-20251101-v1:0", [], ["messages"]),
        ("bedrock", "arn:aws:bedrock:us-east-1:1:application-inference-profile/x", [], ["messages"]),
        ("bedrock", "arn:aws:bedrock:us-east-1:1:application-inference-profile/x", ["chat"], ["chat"]),
        ("bedrock", "qwen.qwen3-32b-v1:0", [], ["chat"]),
        ("bedrock", "openai.gpt-oss-120b", ["responses", "chat"], ["chat", "responses"]),
        ("vertex", "claude-haiku-4-5@20251001", [], ["messages"]),
        ("vertex", "google/gemini-2.5-pro", [], ["chat"]),
        ("vertex", "meta/llama-3.3-70b-instruct-maas", [], ["chat"]),
    ],
)
def test_a_models_name_or_its_dialects_say_how_a_cloud_serves_it(kind, model, named, dialects):
    assert list(kind_serving(kind, model, frozenset(named)).dialects) == dialects


@pytest.mark.without("probes")
class TestSigningIn:
    @pytest.fixture
    def issuer(self, cleanup):
        return cleanup.enter_context(StandIn())

    @pytest.fixture
    def role(self):
        expiry = (datetime.now(UTC) + timedelta(hours=1)).strftime("%Y-%m-%dT%H:%M:%SZ")
        return {"AccessKeyId": "ASIDFORTESTS", "SecretAccessKey": AWS_KEYS["ASIDFORTESTS"], "Expiration": expiry}

    def assert_signed_by_the_role(self, gateway, bedrock):
        assert [gateway.chat().status_code for _ in range(2)] == [200, 200]
        assert "ASIDFORTESTS" in bedrock.seen[-1].headers["authorization"]
        assert bedrock.seen[-1].headers["x-amz-security-token"] == "session"

    def test_a_large_body_is_signed_and_a_tenants_own_account_never_gets_the_operators_identity(
        self, on_bedrock, bedrock, aws_keys
    ):
        own = {"credentials": {"pool": {"urls": bedrock.root + "/"}}}
        gateway = on_bedrock(upstream=aws_keys, tenants={"a": {}, "b": own})
        assert gateway.chat(messages=[{"role": "user", "content": "Hello " * 200_000}]).status_code == 200
        assert gateway.chat("b").status_code == 502
        assert "authorization" not in bedrock.seen[-1].headers

    def test_a_wrong_secret_is_the_operators_fault(self, on_bedrock, aws_keys, monkeypatch):
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        reply = on_bedrock(upstream=aws_keys).chat()
        assert (reply.status_code, reply.json()["error"]["message"]) == (
            502,
            "The upstream refused the gateway's own account.",
        )

    def test_web_identity(self, on_bedrock, bedrock, issuer, monkeypatch, tmp_path, aws_keys):
        issuer.replies(assumed_role())
        (tmp_path / "token").write_text("token-of-the-pod")
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", issuer.root)
        monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/gateway")
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
        gateway = on_bedrock(upstream=aws_keys | {"aws": "web_identity"})
        assert eventually(lambda: issuer.seen)  # before any request
        self.assert_signed_by_the_role(gateway, bedrock)
        assert [parse_qs(seen.raw.decode())["WebIdentityToken"] for seen in issuer.seen] == [["token-of-the-pod"]]

    def test_a_containers_endpoint(self, on_bedrock, bedrock, issuer, role, monkeypatch, aws_keys):
        issuer.pages["/credentials"] = role | {"Token": "session"}
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", issuer.root + "/credentials")
        self.assert_signed_by_the_role(on_bedrock(upstream=aws_keys | {"aws": "container"}), bedrock)

    def test_an_instances_role(self, on_bedrock, bedrock, issuer, role, monkeypatch, aws_keys):
        issuer.replies(b"token-for-the-metadata")
        issuer.pages["/latest/meta-data/iam/security-credentials/"] = "gateway"
        issuer.pages["/latest/meta-data/iam/security-credentials/gateway"] = role | {"Token": "session"}
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", issuer.root + "/")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        self.assert_signed_by_the_role(on_bedrock(upstream=aws_keys | {"aws": "instance"}), bedrock)

    def test_a_profile_and_never_another_source_in_its_place(
        self, on_bedrock, bedrock, monkeypatch, tmp_path, aws_keys
    ):
        keys = f"aws_access_key_id=ASIDFORTESTS\naws_secret_access_key={AWS_KEYS['ASIDFORTESTS']}"
        (tmp_path / "credentials").write_text(f"[empty]\n[prod]\n{keys}\naws_session_token=session\n")
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        self.assert_signed_by_the_role(on_bedrock(upstream=aws_keys | {"aws": {"profile": "prod"}}), bedrock)
        reply = on_bedrock(upstream=aws_keys | {"aws": {"profile": "empty"}}).chat()
        assert reply.json()["error"]["message"] == "The gateway has no token for its own account."

    def on_vertex(self, deploy, vertex, google):
        vertex.tokens = {"ya29.first", "ya29.second"}
        return deploy(vertex.url, kind="vertex", model=CLAUDE_ON_VERTEX, upstream={"api_key": None, "google": google})

    def test_a_service_accounts_token_is_renewed_while_requests_go_on(
        self, deploy, vertex, issuer, tmp_path, monkeypatch
    ):
        key = rsa.generate_private_key(65537, 2048)
        pem = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        account = {"client_email": "gateway@acme-prod.iam.gserviceaccount.com", "private_key": pem.decode()}
        (tmp_path / "key.json").write_text(json.dumps({"type": "service_account", "token_uri": issuer.root, **account}))
        gate = issuer.waits()

        async def issue(request, body):
            if len(issuer.seen) == 1:
                return web.json_response({"access_token": "ya29.first", "expires_in": 200})
            await passed(gate)
            return web.json_response({"access_token": "ya29.second", "expires_in": 3600})

        issuer.handler = issue
        monkeypatch.setattr(credentials, "_RETRY_S", 0)
        gateway = self.on_vertex(deploy, vertex, {"file": str(tmp_path / "key.json")})

        def token_in_use():
            assert gateway.chat().status_code == 200
            return vertex.seen[-1].headers["authorization"]

        assert eventually(lambda: token_in_use() == "Bearer ya29.first" and len(issuer.seen) == 2)
        assert token_in_use() == "Bearer ya29.first"
        gate.set()
        assert eventually(lambda: token_in_use() == "Bearer ya29.second")
        assertion = parse_qs(issuer.seen[0].raw.decode())["assertion"][0]
        claims = jwt.decode(assertion, key.public_key(), ["RS256"], options={"verify_aud": False})
        assert (claims["scope"], claims["exp"] > time.time()) == (
            "https://www.googleapis.com/auth/cloud-platform",
            True,
        )

    def test_workload_identity_federation(self, deploy, vertex, issuer, tmp_path):
        (tmp_path / "token").write_text("token-of-the-pod")
        federation = {
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p/providers/k8s",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": issuer.root,
            "credential_source": {"file": str(tmp_path / "token")},
        }
        (tmp_path / "federation.json").write_text(json.dumps(federation))
        issuer.replies({"access_token": "ya29.first", "expires_in": 3600})
        assert self.on_vertex(deploy, vertex, {"file": str(tmp_path / "federation.json")}).chat().status_code == 200
        assert parse_qs(issuer.seen[0].raw.decode())["subject_token"] == ["token-of-the-pod"]

    def test_googles_metadata_server(self, write, vertex, issuer):
        account = "/computeMetadata/v1/instance/service-accounts"
        issuer.pages[f"{account}/default/"] = {"email": "gateway@acme", "scopes": []}
        for name in ("default", "gateway@acme"):
            issuer.pages[f"{account}/{name}/token"] = {"access_token": UPSTREAM_KEY, "expires_in": 3600}
        deployment = write(
            vertex.url, kind="vertex", model=CLAUDE_ON_VERTEX, upstream={"api_key": None, "google": "metadata"}
        )
        address = f"127.0.0.1:{issuer.port}"  # The library reads these when it is imported.
        with deployment.serving(env=dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP"], address)) as gateway:
            assert gateway.chat().status_code == 200

    @pytest.mark.parametrize(
        ("kind", "settings", "problem"),
        [
            ("bedrock", {"aws": "container"}, "give api_key or aws, not both"),
            ("bedrock", {"api_key": None, "aws": "container"}, "aws needs region"),
            ("bedrock", {"api_key": None, "aws": "environment", "region": REGION}, "needs AWS_ACCESS_KEY_ID"),
            ("bedrock", {"api_key": None, "aws": "profile", "region": REGION}, "{profile: NAME}"),
            ("openai", {"region": REGION}, "are for the kind bedrock"),
            ("vertex", {"api_key": None, "google": {"file": "secret"}}, "must be JSON whose type is service_account"),
        ],
    )
    def test_a_wrong_setting_is_named(self, write, kind, settings, problem):
        with pytest.raises(ConfigError) as refusal:
            load_config(write("https://127.0.0.1:1", kind=kind, upstream=settings).path)
        assert problem in str(refusal.value)


def test_a_gateway_with_no_cloud_imports_no_clouds_library():
    script = "import sys, cachewall.cli.main, cachewall.cli.serve; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "cachewall.upstreams.client" in modules
    assert not [name for name in modules if name.startswith(("botocore", "google.auth", "google.oauth2", "azure"))]
    assert not {"rich", "pygments", "jinja2"} & set(modules)
