"""What needs no body is checked before the body is read, on both stores."""

import socket
import urllib.error
import urllib.request

import httpx
import pytest

from tests.support.deployment import key_of
from tests.support.servers import eventually

PATHS = ["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/messages"]


def status_without_a_body(gateway, path=PATHS[0]):
    """Announce a body, send none of it, and return the first status."""
    url = httpx.URL(gateway.url)
    head = f"POST {path} HTTP/1.1\r\nx-api-key: {key_of('a')}\r\nexpect: 100-continue\r\ncontent-length: 99\r\n\r\n"
    with socket.create_connection((url.host, url.port), timeout=30) as connection:
        connection.sendall(head.encode())
        return int(connection.recv(12).split()[1])


@pytest.fixture
def limited(deploy, upstream, state):
    return lambda **limits: deploy(upstream.url, tenants={"a": {"limits": limits}}, settings=state)


def test_a_tenant_over_its_rate_is_refused_before_its_body_on_every_path(limited):
    gateway = limited(requests_per_minute=1)
    assert status_without_a_body(gateway) == 100
    assert [status_without_a_body(gateway, path) for path in PATHS] == [429] * len(PATHS)


def test_a_body_that_is_still_arriving_has_its_slot(limited):
    gateway = limited(concurrency=1)
    url = httpx.URL(gateway.url)
    with socket.create_connection((url.host, url.port), timeout=30) as slow:
        head = f"POST {PATHS[0]} HTTP/1.1\r\nx-api-key: {key_of('a')}\r\nexpect: 100-continue\r\ncontent-length: 99"
        slow.sendall(f"{head}\r\n\r\n".encode())
        assert slow.recv(12) == b"HTTP/1.1 100"
        assert status_without_a_body(gateway) == 429
    eventually(lambda: gateway.chat().status_code == 200)


def test_an_overspent_budget_refuses_before_the_body(limited):
    gateway = limited(tokens_per_day=100)
    assert gateway.chat().status_code == 200  # It uses 102.
    assert status_without_a_body(gateway) == 429


def test_a_request_that_is_wrong_counts_but_keeps_no_slot_and_is_not_in_the_ledger(limited):
    gateway = limited(requests_per_minute=5, concurrency=1, tokens_per_minute=10_000)
    replies = [
        gateway.post(PATHS[0], content=b"{"),
        gateway.chat(model="none"),
        gateway.chat(messages=3),
        gateway.http.get("/v1/responses/resp_none", headers=gateway.auth("a")),
        gateway.chat(),
        gateway.chat(),
    ]
    assert [reply.status_code for reply in replies] == [400, 404, 400, 404, 200, 429]
    assert [reply.headers["x-ratelimit-remaining-requests"] for reply in replies] == list("432100")
    assert gateway.deployment.counts(1).requests == 1 and list(gateway.deployment.usage()) == [("a", "chat")]


def test_a_request_that_its_tokens_refuse_counts_and_leaves_none_reserved(limited):
    gateway = limited(requests_per_minute=3, concurrency=1, tokens_per_day=1000)
    large = [{"role": "user", "content": "word " * 1000}]
    replies = [gateway.chat(messages=large), gateway.chat(max_tokens=900), gateway.chat(), gateway.chat()]
    assert [reply.status_code for reply in replies] == [429, 200, 200, 429]
    assert "tokens a day" in replies[0].text and "requests a minute" in replies[3].text


def test_a_client_that_sends_its_whole_body_and_closes_still_sees_the_refusal(deploy, upstream):
    gateway = deploy(upstream.url, tenants={"a": {"limits": {"requests_per_minute": 1}}})
    gateway.chat()
    request = urllib.request.Request(gateway.url + PATHS[0], b" " * 2**24, gateway.auth("a"))
    with pytest.raises(urllib.error.HTTPError, match="429") as refusal:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30)
    with refusal.value:
        assert refusal.value.headers["retry-after"] and b"1 requests a minute" in refusal.value.read()
