"""The tenants' port, spoken to in exact bytes."""

import json
import re
import socket

import httpx
import pytest

from tests.support.deployment import HELLO, key_of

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
