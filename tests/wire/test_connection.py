"""The tenants' port, spoken to in exact bytes."""

import json
import re
import select
import socket
import threading

import httpx
import pytest

from cachewall_wire import spare_connections
from cachewall_wire.connection import Connection
from tests.support.deployment import HELLO, key_of
from tests.support.servers import eventually

BODY = json.dumps({"model": "chat", "messages": HELLO}).encode()
AUTH = f"x-api-key: {key_of('a')}\r\n".encode()


def post(more=b""):
    return b"POST /v1/chat/completions HTTP/1.1\r\n%b%bcontent-length: %d\r\n\r\n" % (AUTH, more, len(BODY))


@pytest.fixture
def client(gateway, cleanup):
    return cleanup.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(gateway.url).port), timeout=30))


def test_pipelined_requests_get_their_own_replies_in_order(client):
    head = b"HEAD /v1/models HTTP/1.1\r\n%b\r\n" % AUTH
    client.sendall(post() + BODY + head + post() + b" " * len(BODY) + post(b"connection: close\r\n") + BODY)
    said = client.makefile("rb").read()
    assert re.findall(rb"HTTP/1.1 (\d+)", said) == [b"200", b"405", b"400", b"200"]
    assert len(set(re.findall(rb"x-request-id: (\w+)", said))) == 4


def test_a_client_that_expects_100_continue_gets_it(client):
    client.sendall(post(b"expect: 100-continue\r\nconnection: close\r\n"))
    assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.sendall(BODY)
    head, _, body = client.makefile("rb").read().partition(b"\r\n\r\n")
    assert b"cache-control: no-store" in head and json.loads(body)["choices"]


H2C = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAEAAEAAAAIAAAAB\r\n"
CHUNKED = b"POST /v1/chat/completions HTTP/1.1\r\n%b%btransfer-encoding: chunked\r\n\r\n" % (AUTH, H2C)


@pytest.mark.parametrize("piece_bytes", [1, 100, 10_000])
def test_a_request_that_asks_for_h2c_keeps_its_body(client, upstream, piece_bytes):
    chunked = CHUNKED + b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)
    last = post(b"connection: upgrade, close\r\nupgrade: h2c\r\n") + BODY
    requests = post(H2C) + BODY + chunked + post() + BODY + last
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for start in range(0, len(requests), piece_bytes):
        client.sendall(requests[start : start + piece_bytes])
    assert re.findall(rb"HTTP/1.1 (\d+)", client.makefile("rb").read()) == [b"200"] * 4
    assert [seen.body["messages"][0]["content"].endswith("Hello") for seen in upstream.seen] == [True] * 4


def test_a_body_is_never_read_as_a_request_after_an_upgrade(client, upstream):
    inner = post() + BODY
    outer = b"POST /v1/chat/completions HTTP/1.1\r\n%b%bcontent-length: %d\r\n\r\n" % (AUTH, H2C, len(inner))
    client.sendall(outer + inner + b"GET /healthz HTTP/1.1\r\nconnection: close\r\n\r\n")
    assert re.findall(rb"HTTP/1.1 (\d+)", client.makefile("rb").read()) == [b"400", b"200"]
    assert not upstream.seen


def test_a_client_that_leaves_cancels_its_request_though_another_is_pipelined(client, upstream):
    upstream.hangs()
    client.sendall(post() + BODY + post() + BODY)
    eventually(lambda: upstream.seen)
    client.close()
    eventually(lambda: upstream.cancelled)
    assert len(upstream.seen) == 1


HEALTH = b"GET /healthz HTTP/1.1\r\nhost: a\r\n\r\n"


def test_requests_are_parsed_only_a_little_ahead_and_all_are_answered(client, upstream, monkeypatch):
    depths, parse = [], Connection.on_headers_complete

    def on_headers_complete(self):
        parse(self)
        depths.append(len(self.pipeline))

    gate = upstream.waits()
    monkeypatch.setattr(Connection, "on_headers_complete", on_headers_complete)
    with socket.create_connection(client.getpeername(), timeout=30) as eager:
        requests = post() + BODY + HEALTH * 3000 + post(b"connection: close\r\n") + BODY
        sending = threading.Thread(target=eager.sendall, args=(requests,))
        sending.start()
        eventually(lambda: upstream.seen)
        gate.set()
        said = eager.makefile("rb").read()
        sending.join()
    assert said.count(b"HTTP/1.1 200") == len(depths) == 3002 and max(depths) <= 32


def test_a_body_in_tiny_chunks_arrives_whole(client, upstream):
    body = json.dumps({"model": "chat", "messages": [{"role": "user", "content": "ab" * 10_000}]}).encode()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body)
    client.sendall(CHUNKED + chunks + b"0\r\n\r\n" + post(b"connection: close\r\n") + BODY)
    assert re.findall(rb"HTTP/1.1 (\d+)", client.makefile("rb").read()) == [b"200", b"200"]
    assert upstream.seen[0].body["messages"][0]["content"].endswith("ab" * 10_000)


@pytest.mark.parametrize(("headers", "status"), [(990, b"200"), (1001, b"431")])
def test_the_number_of_headers_is_bounded(client, headers, status):
    client.sendall(post(b"a: b\r\n" * headers) + BODY)
    assert client.recv(12) == b"HTTP/1.1 " + status


def test_unfinished_heads_push_out_each_other_and_no_other_connection(client, upstream, cleanup, monkeypatch):
    def connect(data):
        connection = cleanup.enter_context(socket.create_connection(client.getpeername(), timeout=30))
        connection.sendall(data)
        return connection

    monkeypatch.setattr(spare_connections, "MAX_TOTAL_BYTES", 500_000)
    gate = upstream.waits()
    running, uploading = connect(post() + BODY), connect(post() + BODY[:10])
    client.sendall(HEALTH)
    assert client.recv(4096).startswith(b"HTTP/1.1 200")
    silent, begun = connect(b""), connect(HEALTH[:10])
    unfinished = [connect(b"GET /healthz HTTP/1.1\r\na: " + b"x" * 100_000) for _ in range(20)]
    eventually(lambda: len(select.select(unfinished, [], [], 0)[0]) >= 16, timeout=10)  # They have been dropped.

    gate.set()
    uploading.sendall(BODY[10:])
    client.sendall(post(b"connection: close\r\n") + BODY)
    assert running.recv(12) == uploading.recv(12) == b"HTTP/1.1 200" and b"Ready." in client.makefile("rb").read()
    silent.sendall(HEALTH)
    begun.sendall(HEALTH[10:])
    assert silent.recv(12) == begun.recv(12) == b"HTTP/1.1 200"


def test_a_content_length_may_have_any_number_of_leading_zeros(client):
    client.sendall(post().replace(b"content-length: ", b"content-length: " + b"0" * 5000) + BODY)
    assert client.recv(12) == b"HTTP/1.1 200"


def test_a_body_that_stalls_gets_a_408_and_loses_its_connection(client, monkeypatch):
    monkeypatch.setattr("cachewall_wire.body.BODY_TIMEOUT_S", 0.05)
    client.sendall(post() + BODY[:10])
    said = client.makefile("rb").read()
    assert said.startswith(b"HTTP/1.1 408") and b"did not arrive within 0.05 seconds" in said
