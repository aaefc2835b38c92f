import openai
import pytest

from tests.support.deployment import HELLO, key_of

BODY = {"model": "chat", "messages": HELLO}


@pytest.mark.parametrize(
    "headers",
    [
        {"authorization": f"bearer {key_of('a')}"},
        {"x-api-key": key_of("a")},
        {"api-key": key_of("a"), "authorization": "Bearer placeholder"},
    ],
)
def test_a_key_is_taken_from_any_of_the_three_headers(gateway, headers):
    assert gateway.http.post("/v1/chat/completions", headers=headers, json=BODY).status_code == 200


@pytest.mark.isolation
def test_no_tenant_no_request(gateway, upstream):
    stored_hash = (gateway.deployment.folder / "policies/a.yaml").read_text().split()[-1]
    for headers in (
        {},
        {"authorization": "Bearer"},
        {"authorization": "Bearer cw_wrong"},
        {"authorization": f"Bearer {stored_hash}"},
        {"authorization": f"Basic {key_of('a')}"},
        {"x-api-key": b"\xff\xfe"},
        {"x-api-key": key_of("a"), "api-key": key_of("b")},
    ):
        for reply in (
            gateway.http.post("/v1/chat/completions", headers=headers, json=BODY),
            gateway.http.get("/v1/models", headers=headers),
        ):
            assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_credential")
    assert upstream.seen == []


@pytest.mark.isolation
def test_another_tenants_model_looks_like_none_at_all(deploy, upstream):
    models = {"chat": {"upstream": "pool"}, "org/private": {"upstream": "pool"}}
    gateway = deploy(upstream.url, tenants={"a": {"models": ["chat"]}, "b": {}}, settings={"models": models})
    assert [model.id for model in gateway.sdk("a").models.list()] == ["chat"]
    assert [model.id for model in gateway.sdk("b").models.list()] == ["chat", "org/private"]
    assert gateway.sdk("b").models.retrieve("org/private").id == "org/private"
    with pytest.raises(openai.NotFoundError):
        gateway.sdk("a").models.retrieve("org/private")
    hidden, absent = gateway.chat(model="org/private"), gateway.chat(model="absent")
    assert (hidden.status_code, hidden.content) == (404, absent.content)
    assert hidden.json()["error"]["code"] == "model_not_found"


def test_other_routes_are_refused_and_health_needs_no_key(gateway, upstream):
    for path in ("/metrics", "/v1/vector_stores", "/tokenize", "/generate", "/v1/chat/completions/%2e%2e/x", "/"):
        reply = gateway.post(path, json=BODY)
        assert (reply.status_code, reply.json()["error"]["code"]) == (404, "not_found")
    assert gateway.http.get("/v1/chat/completions", headers=gateway.auth("a")).status_code == 405
    assert [gateway.http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
    assert upstream.seen == []
