"""What goes upstream."""

import gzip
import json
import re

import pytest

from tests.support.deployment import HELLO, UPSTREAM_KEY, key_of
from tests.support.standin import StandIn, completion


def salt_sent(gateway, upstream, tenant, **body):
    assert gateway.chat(tenant, **body).status_code == 200
    return upstream.seen[-1].body.get("cache_salt")


@pytest.mark.parametrize("kind", ["cachewall", "vllm", "sglang"])
@pytest.mark.isolation
def test_each_tenant_has_its_own_stable_salt_on_both_routes(deploy, upstream, kind):
    gateway = deploy(upstream.url, kind=kind)
    a, again, b = (salt_sent(gateway, upstream, tenant) for tenant in "aab")
    assert re.fullmatch("[0-9a-f]{64}", a)
    assert a == again != b
    gateway.post("/v1/completions", json={"model": "chat", "prompt": [1, 2]})
    sent = upstream.seen[-1]
    assert (sent.path, sent.body["cache_salt"], sent.body["model"]) == ("/v1/completions", a, "served")
    assert ("cache_owner" in sent.body) == (kind == "cachewall")
    assert sent.headers.pop("x-cachewall-owner", None) == sent.body.get("cache_owner")


@pytest.mark.isolation
def test_the_four_scopes(deploy, upstream):
    group = {"cache": {"scope": "group", "group": "a"}}
    tenants = {"a": {}, "g1": group, "g2": group, "r": {"cache": {"scope": "request"}}}
    tenants |= {name: {"cache": {"scope": "user"}} for name in ("u1", "u2")}
    gateway = deploy(upstream.url, kind="cachewall", tenants=tenants)

    def salt(tenant, user="x"):
        return salt_sent(gateway, upstream, tenant, user=user)

    assert salt("a") == salt("a", "y")
    assert salt("g1") == salt("g2") != salt("a")
    assert salt("r") != salt("r")
    assert salt("u1") == salt("u1") != salt("u2")
    assert salt("u1") != salt("u1", "y")
    assert upstream.seen[-1].body["cache_owner"] == upstream.seen[-2].body["cache_owner"]
    refused = gateway.chat("u1")
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "user")


@pytest.mark.isolation
def test_a_salt_is_the_same_on_every_replica_and_differs_per_upstream(deploy, upstream):
    pool = {"kind": "vllm", "urls": upstream.url}
    models = {"chat": {"upstream": "pool"}, "other": {"upstream": "second"}}
    settings = {"upstreams": {"pool": pool, "second": pool}, "models": models}
    one, two = (deploy(upstream.url, settings=settings) for _ in range(2))
    assert (
        salt_sent(one, upstream, "a") == salt_sent(two, upstream, "a") != salt_sent(one, upstream, "a", model="other")
    )


@pytest.mark.isolation
def test_a_tenant_can_neither_replace_nor_remove_its_salt(deploy, upstream):
    gateway = deploy(upstream.url, tenants={"a": {}, "b": {}, "open": {"cache": {"partition": "none"}}})
    a, b = (salt_sent(gateway, upstream, tenant) for tenant in "ab")
    for body in ({"cache_salt": a}, {"cache_salt": None}, {"cache_salt": ""}, {"extra_body": {"cache_salt": a}}):
        assert salt_sent(gateway, upstream, "b", **body) == b
        assert a.encode() not in upstream.seen[-1].raw
    assert salt_sent(gateway, upstream, "open", cache_salt=a) is None


@pytest.mark.isolation
def test_unknown_fields_are_dropped_at_every_depth_and_named(gateway, upstream):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA==", "x": "EVIL"}, "uuid": "EVIL"}
    messages = [{"role": "user", "content": [image], "extra": "EVIL"}]
    hostile = dict.fromkeys(["kv_transfer_params", "input_ids", "rid", "cache_salt", "é\r\nset-cookie: x"], "EVIL")
    reply = gateway.chat(messages=messages, **hostile)
    assert b"EVIL" not in upstream.seen[0].raw
    assert reply.headers["x-cachewall-dropped"].split(", ") == [
        "messages.content.image_url.x",
        "messages.content.uuid",
        "messages.extra",
        "kv_transfer_params",
        "input_ids",
        "rid",
        "cache_salt",
        "%C3%A9%0D%0Aset-cookie%3A%20x",
    ]
    assert len(gateway.chat(**{f"é{i}" * 40: 1 for i in range(5000)}).headers["x-cachewall-dropped"]) < 1100


def test_a_tools_schema_is_data_and_keeps_its_order(gateway, upstream):
    schema = {"type": "object", "properties": {"z": {"const": 2**70}, "cache_salt": {}, "file_id": {}}}
    tools = [{"function": {"description": "d", "parameters": schema, "name": "f"}, "type": "function"}]
    reply = gateway.chat(tools=tools, top_k=5)
    assert "x-cachewall-dropped" not in reply.headers
    assert json.dumps(upstream.seen[0].body["tools"][0]["function"]["parameters"]) == json.dumps(schema)


@pytest.mark.without("hold")
def test_the_operator_can_allow_a_field(deploy, upstream):
    deploy(upstream.url, upstream={"allow_fields": ["length_penalty"]}).chat(length_penalty=2, other=1)
    assert upstream.seen[0].body.keys() == {"model", "messages", "length_penalty", "cache_salt"}


def part(value):
    return {"messages": [{"role": "user", "content": [value]}]}


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ({"previous_response_id": "resp_1"}, 403, "previous_response_id"),
        (part({"type": "file", "file": {"file_id": "file-1"}}), 403, "messages[0].content[0].file.file_id"),
        (part({"type": "image_embeds", "image_embeds": "AA=="}), 400, "messages[0].content[0].type"),
        (
            part({"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/"}}),
            400,
            "messages[0].content[0].image_url.url",
        ),
        (part({"type": ["text"]}), 400, "messages[0].content[0].type"),
        ({"messages": []}, 400, "messages"),
        ({"messages": None}, 400, "messages"),
        ({"messages": ["hi"]}, 400, "messages[0]"),
        ({"messages": [{"content": "hi"}]}, 400, "messages[0].role"),
        ({"model": ["chat"]}, 400, "model"),
        ({"stream": "yes"}, 400, "stream"),
        ({"max_tokens": True}, 400, "max_tokens"),
        ({"temperature": {"cache_salt": "x"}}, 400, "temperature"),
    ],
)
def test_what_cannot_be_rebuilt_is_refused_with_its_place(gateway, upstream, body, status, param):
    reply = gateway.chat(**body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)
    assert upstream.seen == []


def test_unreadable_bodies_get_a_clear_error_and_harm_nothing(deploy, upstream):
    gateway = deploy(upstream.url, settings={"max_body_bytes": 10_000})
    good = json.dumps({"model": "chat", "messages": HELLO}).encode()
    zipped = {"content-encoding": "gzip"}
    for content, headers, status, words in [
        (b"", {}, 400, "not valid JSON"),
        (good[:-1], {}, 400, "not valid JSON"),
        (b"[]", {}, 400, "JSON object"),
        (good.replace(b"Hello", b"\xff"), {}, 400, "UTF-8"),
        (good.replace(b"Hello", rb"\ud800"), {}, 400, "lone surrogate"),
        (b'{"x":' * 129 + b"1" + b"}" * 129, {}, 400, "nested"),
        (good.ljust(10_001), {}, 413, "10000 bytes"),
        (iter([b" " * 6000] * 2), {}, 413, "10000 bytes"),
        (gzip.compress(b" " * 5_000_000), zipped, 413, "10000 bytes"),
        (gzip.compress(good)[:-4], zipped, 400, "gzip"),
        (good, {"content-encoding": "br"}, 415, "content-encoding"),
    ]:
        reply = gateway.post("/v1/chat/completions", headers=headers, content=content)
        assert reply.status_code == status
        assert words in reply.json()["error"]["message"]
    assert upstream.seen == []
    assert gateway.post("/v1/chat/completions", content=good.ljust(10_000)).status_code == 200
    assert gateway.post("/v1/chat/completions", headers=zipped, content=gzip.compress(good)).status_code == 200


@pytest.mark.isolation
def test_upstream_headers_are_built_from_nothing(deploy, upstream):
    gateway = deploy(upstream.url.replace("127.0.0.1", "localhost"))  # cookie jars ignore bare addresses
    upstream.replies(completion(), headers={"set-cookie": "session=EVIL"})
    for tenant in "ab":
        gateway.chat(tenant, {"x-request-id": "EVIL", "x-data-parallel-rank": "EVIL", "cookie": "x=EVIL"})
    for seen in upstream.seen:
        assert seen.headers["authorization"] == f"Bearer {UPSTREAM_KEY}"
        assert not re.search(f"EVIL|{key_of('')}", str(seen))


@pytest.mark.isolation
def test_the_shared_key_never_goes_to_a_tenants_own_url(deploy, upstream, cleanup):
    own = cleanup.enter_context(StandIn())
    deploy(upstream.url, tenants={"a": {"credentials": {"pool": {"urls": own.url}}}}).chat()
    assert upstream.seen == []
    assert "authorization" not in own.seen[0].headers
