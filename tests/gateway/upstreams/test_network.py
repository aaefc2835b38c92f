"""A corporate network: a real proxy, a private authority, client certificates, fixed headers and weights."""

import asyncio
import gzip
import json
import os
import ssl
import zlib
from collections import Counter
from contextlib import asynccontextmanager

import httpx
import pytest
from aiohttp import web

from cachewall.config.load import load_config
from cachewall.config.network import parse_proxy
from cachewall.config.problems import ConfigError
from cachewall.upstreams.proxies import proxy_for
from tests.support.deployment import ADMIN, ADMIN_TOKEN, HELLO, key_of
from tests.support.network import Authority, tinyproxy
from tests.support.servers import eventually, free_port, on_thread
from tests.support.standin import USAGE, StandIn, chunk, completion, frame

pytestmark = pytest.mark.without("probes")

PASSWORD = "Tr0ub4dor"


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
def secure(authority, cleanup):
    """An upstream whose certificate is of the private authority."""
    upstream = cleanup.enter_context(StandIn(certificate=authority.ca.issue_cert("127.0.0.1")))
    upstream.url = upstream.url.replace("http:", "https:")
    return upstream


@pytest.fixture
def proxy(tmp_path, cleanup):
    return cleanup.enter_context(tinyproxy(tmp_path, f"BasicAuth gateway {PASSWORD}"))


@pytest.fixture
def environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return monkeypatch.setenv


def with_password(url, password=PASSWORD):
    return url.replace("://", f"://gateway:{password}@")


def cause_of(gateway, log_line):
    reply = gateway.chat()
    assert reply.status_code >= 500
    assert PASSWORD not in reply.text + str(log_line(reply))
    return log_line(reply)["cause"]


def test_a_private_authority_is_trusted_only_where_it_is_named(deploy, secure, authority, log_line):
    assert deploy(secure.url, upstream={"tls": {"ca": str(authority.path)}}).chat().status_code == 200
    assert eventually(lambda: "/health" in secure.fetched)
    assert "its certificate is not trusted" in cause_of(deploy(secure.url), log_line)
    own_urls = {"a": {"credentials": {"pool": {"urls": secure.url + "/"}}}}
    gateway = deploy(secure.url, upstream={"tls": {"ca": str(authority.path)}}, tenants=own_urls)
    assert "its certificate is not trusted" in cause_of(gateway, log_line)


def test_a_client_certificate_is_shown_on_model_calls_and_on_health_checks(deploy, secure, authority, log_line):
    secure._tls.verify_mode = ssl.CERT_REQUIRED
    authority.ca.configure_trust(secure._tls)
    trusting = {"ca": {"file": str(authority.path)}}
    assert deploy(secure.url, kind="openai", upstream={"tls": trusting}).chat().status_code >= 502
    assert not secure.seen
    assert deploy(secure.url, upstream={"tls": trusting | authority.issue("client")}).chat().status_code == 200
    assert eventually(lambda: "/health" in secure.fetched)


def test_model_calls_and_all_others_go_through_the_environments_proxy(deploy, secure, authority, proxy, environment):
    environment("HTTPS_PROXY", with_password(proxy.url))
    gateway = deploy(secure.url, upstream={"tls": {"ca": str(authority.path)}})
    long_chat = [{"role": "user", "content": "Hello " * 200_000}]
    assert [gateway.chat(tenant, messages=long_chat).status_code for tenant in "aab"] == [200] * 3
    assert "[DONE]" in gateway.chat(stream=True).text
    assert eventually(lambda: "/health" in secure.fetched)
    first, _, other, _ = (seen.peer for seen in secure.seen)
    assert first != other
    assert len(proxy.requests()) >= len({seen.peer for seen in secure.seen}) + len(secure.fetched) - 1
    assert set(proxy.requests()) == {f"CONNECT 127.0.0.1:{secure.port} HTTP/1.1"}
    assert "proxy-authorization" not in secure.seen[0].headers


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_direct"),
    [
        ("", "api.example.com", False),
        ("*", "api.example.com", True),
        ("localhost, .example.com", "api.example.com", True),
        ("*.example.com", "api.example.com", True),
        ("EXAMPLE.com", "example.com", True),
        ("example.com", "notexample.com", False),
        ("example.com:443", "example.com", True),
        ("example.com:8443", "example.com", False),
        ("10.0.0.0/8", "10.2.3.4", True),
        ("10.0.0.0/8", "11.2.3.4", False),
        ("::1", "::1", True),
    ],
)
def test_no_proxy(environment, no_proxy, host, is_direct):
    environment("https_proxy", "proxy.corp:3128")
    environment("NO_PROXY", no_proxy)
    assert proxy_for(None, host, 443, is_tls=True) == (None if is_direct else ("proxy.corp", 3128, False, None))
    assert proxy_for(None, host, 80, is_tls=False) is None
    assert proxy_for(parse_proxy("none"), host, 443, is_tls=True) is None
    assert proxy_for(parse_proxy("https://a:p%40ss@other"), host, 80, is_tls=False) == (
        "other",
        443,
        True,
        "Basic YTpwQHNz",
    )


def test_plain_http_goes_through_a_proxy_that_is_named_for_it(deploy, upstream, proxy, monkeypatch):
    monkeypatch.setenv("CORPORATE_PROXY", with_password(proxy.url))
    assert deploy(upstream.url, upstream={"proxy": {"env": "CORPORATE_PROXY"}}).chat().status_code == 200
    assert f"POST {upstream.url}/chat/completions HTTP/1.1" in proxy.requests()
    assert eventually(lambda: f"GET {upstream.root}/health HTTP/1.1" in proxy.requests())


def test_a_proxy_that_itself_has_tls(deploy, secure, authority, proxy, cleanup):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.ca.issue_cert("127.0.0.1").configure_cert(context)

    async def copy(reader, writer):
        try:
            while data := await reader.read(65536):
                writer.write(data)
        except OSError:
            pass
        writer.close()

    async def relay(reader, writer):
        proxy_reader, proxy_writer = await asyncio.open_connection("127.0.0.1", proxy.port)
        await asyncio.gather(copy(reader, proxy_writer), copy(proxy_reader, writer))

    @asynccontextmanager
    async def tls_in_front():
        server = await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)
        yield server.sockets[0].getsockname()[1]
        server.close()

    port = cleanup.enter_context(on_thread(tls_in_front()))
    settings = {"proxy": with_password(f"https://127.0.0.1:{port}"), "tls": {"ca": str(authority.path)}}
    reply = deploy(secure.url, upstream=settings).chat(messages=[{"role": "user", "content": "Hello " * 200_000}])
    assert reply.status_code == 200
    assert eventually(lambda: "/health" in secure.fetched)


@pytest.mark.parametrize("kind", ["openai", "vllm"], ids=["a model call", "a health check"])
def test_the_log_says_when_the_proxy_is_at_fault(deploy, secure, proxy, log_line, caplog, kind):
    for url, cause in (
        (proxy.url, "its proxy answered 407; check its user and password"),
        (with_password(f"http://127.0.0.1:{free_port()}"), "its proxy cannot be reached: it refused the connection"),
    ):
        gateway = deploy(secure.url, kind=kind, upstream={"proxy": url})
        if kind == "openai":
            assert cause_of(gateway, log_line) == cause
        else:
            assert eventually(lambda: any(getattr(one, "fields", {}).get("cause") == cause for one in caplog.records))  # noqa: B023
    assert not secure.seen


def test_the_webhook_and_an_issuers_keys_have_the_same_settings(deploy, upstream, secure, authority, proxy):
    network = {"proxy": with_password(proxy.url), "tls": {"ca": str(authority.path)}, "headers": {"X-Team": "ml"}}
    teams = []
    secure.pages["/v1/keys"] = lambda request: teams.append(request.headers.get("x-team")) or {"keys": []}
    issuer = {"issuer": "idp", "audience": "llm", "tenants": "*", "jwks_url": f"{secure.url}/keys", **network}
    webhook = {"url": f"{secure.url}/hook", "secret": {"file": "secret"}, **network}
    gateway = deploy(upstream.url, settings={"issuers": [issuer], "webhook": webhook})

    async def act():
        gateway.gateway.probe_results.incidents.record("overruns", "pool", "chat", "late", "wait")
        await gateway.gateway.key_sets.keys(gateway.gateway.snapshot.settings.issuers[0], "one")

    with pytest.raises(Exception, match="cannot be fetched"):
        gateway.run(act())
    assert teams == ["ml"]
    assert eventually(lambda: secure.seen)[0].headers["x-team"] == "ml"
    assert len(proxy.requests()) == 2


def test_fixed_headers_reach_the_operators_servers_alone_and_no_error_shows_a_secret_one(deploy, upstream, cleanup):
    own = cleanup.enter_context(StandIn())
    headers = {"X-Team": "ml", "User-Agent": "acme", "Ocp-Apim-Subscription-Key": {"file": "admin.token"}}
    tenants = {"a": {}, "b": {"credentials": {"pool": {"urls": own.url}}}}
    health = []
    upstream.pages["/health"] = lambda request: health.append(request.headers.getall("user-agent")) or 200
    upstream.replies({"error": {"message": f"Bad request with {ADMIN_TOKEN} from ml"}}, 400)
    gateway = deploy(upstream.url, upstream={"headers": headers}, tenants=tenants)
    assert gateway.chat(headers={"x-team": "mine"}).json()["error"]["message"] == "Bad request with [hidden] from ml"
    sent = upstream.seen[0].headers
    assert (sent["x-team"], sent["user-agent"], sent["ocp-apim-subscription-key"]) == ("ml", "acme", ADMIN_TOKEN)
    assert eventually(lambda: health)[0] == ["acme"]
    assert gateway.chat("b").status_code == 200
    assert ADMIN_TOKEN not in str(own.seen[0].headers)


def test_a_tenants_own_key_goes_without_the_headers_that_name_the_operators_account(deploy, upstream):
    tenants = {"a": {}, "b": {"credentials": {"pool": {"api_key": {"file": "../admin.token"}}}}}
    gateway = deploy(upstream.url, upstream={"headers": {"OpenAI-Project": "ours", "x-team": "ml"}}, tenants=tenants)
    assert [gateway.chat(tenant).status_code for tenant in "ab"] == [200, 200]
    sent = [(seen.headers.get("openai-project"), seen.headers["x-team"]) for seen in upstream.seen]
    assert sent == [("ours", "ml"), (None, "ml")]


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"headers": {"Host": "x"}}, "the gateway sets Host itself"),
        ({"headers": {"X Team": "x"}}, "is not the name of a header"),
        ({"headers": {"x-a": "1", "X-A": "2"}}, "one name twice"),
        ({"headers": {"x-a": "a\nb: c"}}, "one line of ASCII"),
        ({"proxy": f"socks5://me:{PASSWORD}@proxy"}, "expected `none`, or http"),
        ({"proxy": "proxy:3128", "discover": "dns"}, "cannot have a proxy"),
        ({"tls": {"ca": "secret"}}, "holds no certificate"),
        ({"tls": {"ca": "missing.pem"}}, "cannot be read"),
        ({"tls": {"key": "secret"}}, "key needs cert"),
        ({"tls": {"cert": "secret"}}, "must hold a certificate"),
        ({"tls": {"cert": f"-----BEGIN\n{PASSWORD}"}}, "expected the path of a file"),
        ({"urls": [{"url": "http://127.0.0.1:1", "weight": 0}]}, "a weight above 0"),
    ],
)
def test_a_wrong_setting_is_named_and_no_password_is_repeated(write, settings, problem):
    with pytest.raises(ConfigError) as refusal:
        load_config(write("http://127.0.0.1:1", upstream=settings).path)
    assert problem in str(refusal.value)
    assert PASSWORD not in str(refusal.value)


def test_a_key_of_another_certificate_is_named(write, authority):
    mixed = authority.issue("one") | {"key": authority.issue("two")["key"]}
    with pytest.raises(ConfigError, match="is not that of the certificate"):
        load_config(write("http://127.0.0.1:1", settings={"tls": mixed}).path)


@pytest.mark.held_and_unheld
@pytest.mark.parametrize("encoding", ["gzip", "deflate"])
def test_a_compressed_reply_is_read_whole_streamed_and_as_an_error(deploy, upstream, encoding):
    async def compressed(request, body):
        status = 400 if body["messages"][-1]["content"].endswith("wrong") else 200
        events = [chunk("Rea"), chunk("dy." * 30_000, "stop"), {"choices": [], "usage": USAGE}, "[DONE]"]
        pieces = (
            list(map(frame, events))
            if body.get("stream")
            else [json.dumps(completion("Rea" + "dy." * 30_000)).encode()]
        )
        if status == 400:
            pieces = [b'{"error": {"message": "That is wrong."}}']
        response = web.StreamResponse(status=status, headers={"content-encoding": encoding})
        await response.prepare(request)
        compressor = zlib.compressobj(wbits=31 if encoding == "gzip" else 15)
        for piece in pieces:
            await response.write(compressor.compress(piece) + compressor.flush(zlib.Z_SYNC_FLUSH))
        await response.write(compressor.flush())
        return response

    upstream.handler = compressed
    gateway = deploy(upstream.url)
    assert gateway.chat().json()["choices"][0]["message"]["content"] == "Rea" + "dy." * 30_000
    stream = gateway.sdk("a").chat.completions.create(model="chat", messages=HELLO, stream=True)
    assert "".join(each.choices[0].delta.content or "" for each in stream) == "Rea" + "dy." * 30_000
    refusal = gateway.chat(messages=[{"role": "user", "content": "wrong"}])
    assert (refusal.status_code, refusal.json()["error"]["message"]) == (400, "That is wrong.")


@pytest.mark.without("hold")
@pytest.mark.parametrize(
    ("encoding", "body", "cause"),
    [
        ("gzip", gzip.compress(b" " * 2**20) * 80, "it sent a reply that is too large"),
        ("gzip", gzip.compress(json.dumps(completion()).encode())[:-4], "before its reply was complete"),
        ("gzip", b'{"choices": []}', "not compressed as its header says"),
        ("br", b"\x1b", "other than gzip or deflate"),
    ],
    ids=["a bomb", "cut short", "mislabelled", "unknown"],
)
def test_a_reply_that_cannot_be_expanded(deploy, upstream, log_line, encoding, body, cause):
    upstream.replies(body, headers={"content-encoding": encoding})
    assert cause in cause_of(deploy(upstream.url, upstream={"retries": 0}), log_line)


@pytest.mark.without("hold")
def test_new_prompts_follow_the_weights_and_a_standby_serves_only_when_it_must(deploy, cleanup):
    large, small, standby = (cleanup.enter_context(StandIn()) for _ in range(3))
    urls = [
        {"url": large.url, "name": "large", "weight": 3},
        {"url": small.url, "name": "small"},
        {"url": standby.url, "name": "standby", "weight": 0},
    ]
    gateway = deploy(urls, kind="openai")
    statuses = Counter(gateway.chat(messages=[{"role": "user", "content": f"{n}?"}]).status_code for n in range(200))
    assert statuses == {200: 200}
    assert 135 <= len(large.seen) <= 165
    assert (len(small.seen), standby.seen) == (200 - len(large.seen), [])
    large.stop()
    small.stop()
    assert eventually(lambda: gateway.chat().status_code == 200)
    assert standby.seen


def test_the_gateways_own_ports_have_tls_and_take_a_new_certificate_without_a_restart(deploy, upstream, tmp_path):
    first, second = Authority(tmp_path, "first"), Authority(tmp_path, "second")
    gateway = deploy(upstream.url, settings={"tls": first.issue("own"), "admin": ADMIN})
    url, admin_url = (each.replace("http:", "https:") for each in (gateway.url, gateway.admin_url))

    def client(authority):
        context = ssl.create_default_context(cafile=authority.path)
        return httpx.Client(verify=context, headers={"authorization": f"Bearer {key_of('a')}"}, timeout=60)

    def is_trusted_by(authority):
        try:
            with client(authority) as http:
                return http.get(f"{url}/readyz").is_success and http.get(f"{admin_url}/healthz").is_success
        except httpx.ConnectError:
            return False

    with client(first) as http:
        body = {"model": "chat", "messages": [{"role": "user", "content": "Hello " * 200_000}], "stream": True}
        assert "[DONE]" in http.post(f"{url}/v1/chat/completions", json=body).text
        assert "Secure" in http.post(f"{admin_url}/login", data={"token": ADMIN_TOKEN}).headers["set-cookie"]
    with pytest.raises(httpx.TransportError):
        gateway.chat()
    assert not is_trusted_by(second)
    second.issue("own")
    assert eventually(lambda: is_trusted_by(second))
