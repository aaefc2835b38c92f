"""Authenticating with JWTs, against issuers on real sockets."""

import base64
import hmac
import json
import logging
import time
from functools import partial

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from cachewall.config import settings
from cachewall.state.exposure import OpeningRecord, read_openings
from cachewall.tenants import authenticator, jwks
from cachewall.tenants.claims import ClaimError, tenant_of
from tests.support.managed import WITH_API, api, command
from tests.support.servers import eventually
from tests.support.standin import StandIn, chunk, events_of

RSA_KEY = rsa.generate_private_key(65537, 2048)
NEXT_KEY = rsa.generate_private_key(65537, 2048)
EC_KEY = ec.generate_private_key(ec.SECP256R1())
CLAIM = "https://example.org/org"


class Issuer(StandIn):
    """An identity provider. Its private keys are given by key id."""

    def __init__(self, **keys):
        super().__init__()
        self.pages["/.well-known/openid-configuration"] = {"issuer": self.root, "jwks_uri": self.root + "/keys"}
        self.publish(**keys)

    def publish(self, **keys):
        self.keys = keys
        self.pages["/keys"] = {"keys": [public_jwk(key) | {"kid": kid} for kid, key in keys.items()]}

    def claims(self, tenant="a", **more):
        claims = {
            "iss": self.root,
            "aud": "cachewall",
            "exp": time.time() + 600,
            "sub": "ann",
            CLAIM: {"id": tenant},
            **more,
        }
        return {name: value for name, value in claims.items() if value is not None}

    def token(self, tenant="a", kid="one", key=None, **more):
        key = key or self.keys[kid]
        return jwt.encode(self.claims(tenant, **more), key, algorithm_of(key), {"kid": kid})


def algorithm_of(key):
    return "ES256" if key is EC_KEY else "RS256"


def public_jwk(key):
    return jwt.get_algorithm_by_name(algorithm_of(key)).to_jwk(key.public_key(), as_dict=True)


def base64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def bearer(token):
    return {"authorization": f"Bearer {token}"}


@pytest.fixture
def issuer(cleanup):
    return cleanup.enter_context(Issuer(one=RSA_KEY))


@pytest.fixture
def partner(cleanup):
    return cleanup.enter_context(Issuer(one=EC_KEY, two=RSA_KEY))


@pytest.fixture
def gateway(deploy, upstream, issuer, partner):
    common = {"audience": "cachewall", "tenant_claim": [CLAIM, "id"]}
    issuers = [
        {"issuer": issuer.root, "tenants": ["a", "eu-*"], **common},
        {
            "issuer": partner.root,
            "tenants": ["a", "b"],
            "algorithms": "ES256",
            "jwks_url": partner.root + "/keys?v=2",
            **common,
        },
    ]
    gateway = deploy(
        upstream.url, tenants={"a": {"cache": {"scope": "user"}}, "b": {}, "eu-1": {}}, settings={"issuers": issuers}
    )
    gateway.status_with = lambda token: gateway.chat(headers=bearer(token)).status_code
    return gateway


def test_each_issuer_is_bound_to_its_keys_algorithms_and_tenants(gateway, issuer, partner):
    for tenant in ("a", "eu-1"):
        assert gateway.status_with(issuer.token(tenant)) == 200
    for tenant in ("b", "eu-2", ["a", "b"]):
        assert gateway.status_with(issuer.token(tenant)) == 403

    assert gateway.status_with(partner.token("b", kid="one")) == 200
    assert gateway.status_with(partner.token("b", kid="two")) == 401  # an RSA key, where only ES256 is allowed

    for unpublished_key in (EC_KEY, NEXT_KEY):
        assert gateway.status_with(issuer.token(key=unpublished_key)) == 401


def test_the_audience_issuer_and_times_are_checked_with_leeway(gateway, issuer):
    now = time.time()
    for claims in ({"aud": ["other", "cachewall"]}, {"exp": now - 2}, {"nbf": now + 20}):
        assert gateway.status_with(issuer.token(**claims)) == 200
    for claims in (
        {"aud": "other"},
        {"aud": None},
        {"exp": None},
        {"exp": now - 60},
        {"nbf": now + 600},
        {"iss": "x"},
        {"exp": "soon"},
    ):
        assert gateway.status_with(issuer.token(**claims)) == 401
    assert "expired" in gateway.chat(headers=bearer(issuer.token(exp=1))).text


def test_the_client_stands_for_the_audience_only_where_there_is_no_aud(deploy, upstream, issuer):
    entry = {"issuer": issuer.root, "audience": ["app-7", 42], "tenants": "*", "tenant_claim": [CLAIM, "id"]}
    gateway = deploy(upstream.url, settings={"issuers": [entry | {"audience": "another"}, entry]})
    for claims, expected in (
        ({"aud": None, "client_id": "app-7", "token_use": "access"}, 200),  # Cognito
        ({"aud": None, "azp": "app-7"}, 200),  # Clerk, and Keycloak with no audience mapper
        ({"aud": 42, "sub": 7, "jti": 1}, 200),
        ({"aud": ["other", 42]}, 200),
        ({"aud": "account", "azp": "app-7", "client_id": "app-7"}, 401),
        ({"aud": [], "client_id": "app-7"}, 401),
        ({"aud": None, "client_id": "app-8", "azp": "app-7"}, 401),
        ({"aud": "app-77"}, 401),
        ({"aud": {"app-7": {}}}, 401),
        ({"aud": "app-7", "sub": ["ann"]}, 401),
    ):
        assert gateway.chat(headers=bearer(issuer.token(**claims))).status_code == expected, claims


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        (["org"], 42, "42"),
        (["org"], ["acme"], "acme"),
        (["org"], ["/acme"], "acme"),
        (["org"], {"acme": {"id": "f8d3"}}, "acme"),
        (["org"], ["acme", {"acme": {"id": "f8d3"}}], "acme"),
        (["org"], ["Everyone", "acme"], "acme"),
        (["org", "id"], [{"id": "acme"}], "acme"),
        (["org"], ["acme", "42"], None),
        (["org"], ["acme", "globex"], None),  # a tenant, though not one of this issuer's
        (["org"], ["acme", "eu-1"], None),  # one of this issuer's, though it has no policy
        (["org"], {"acme": {}, "42": {}}, None),
        (["org"], {"acme": False}, None),
        (["org"], {"id": "acme"}, None),
        (["org"], ["/globex/acme"], None),
        (["org"], ["acme", None], None),
        (["org"], [["acme"]], None),
        (["org"], [], None),
        (["org"], True, None),
        (["org", "id"], [{"id": "acme"}, {"name": "Globex"}], None),
        (["org", "id"], {"parent": {"id": "acme"}}, None),
    ],
)
def test_a_claim_in_any_shape_must_name_exactly_one_tenant(path, value, expected):
    entry = settings.Issuer("https://issuer", ("cachewall",), ("acme", "42", "id", "True", "eu-*"), tuple(path))
    try:
        tenant = tenant_of({"org": value}, entry, {"acme", "42", "id", "True", "globex"})
    except ClaimError:
        tenant = None
    assert tenant == expected


def test_the_requests_own_line_names_the_failed_check_and_holds_nothing_of_the_token(gateway, issuer, partner, caplog):
    caplog.set_level(logging.INFO, "cachewall")
    written = "WRITTEN-BY-A-STRANGER"
    cases = [
        (f"{written}.b.c", "cannot be read"),
        (f"{written}.b." + "c" * 20_000, "longer than"),
        (written, "no policy has its hash"),
        (issuer.token(iss=written), "`iss` is not among"),
        (issuer.token(iss=issuer.root + "/"), "slash"),
        (partner.token("b", kid="two"), "`alg` is not among"),
        (issuer.token(kid=written, key=RSA_KEY), "`kid` is unknown"),
        (issuer.token(key=EC_KEY), "`alg` is not the algorithm"),
        (issuer.token(key=NEXT_KEY), "signature"),
        (issuer.token(exp=1), "expired"),
        (issuer.token(exp=None), "no `exp`"),
        (issuer.token(exp=written), "not a number"),
        (issuer.token(nbf=time.time() + 600), "not valid yet"),
        (issuer.token(aud=written), "`aud` has no value"),
        (issuer.token(aud=None, client_id=written), "`client_id` is not"),
        (issuer.token(**{CLAIM: None}), "no claim at"),
        (issuer.token(written), "no tenant that"),
        (issuer.token("eu-" + written), "has no policy"),
        (issuer.token(["a", "b"]), "more than one"),
    ]

    def lines_of(request_id):
        lines = [getattr(record, "fields", {}) for record in caplog.records]
        return [line for line in lines if line.get("request_id") == request_id]

    for token, expected in cases:
        request_id = gateway.chat(headers=bearer(token)).headers["x-request-id"]
        (line,) = eventually(partial(lines_of, request_id))
        assert expected in line["cause"]
        assert written not in str(line) and "eyJ" not in str(line)


def test_no_none_no_algorithm_confusion_and_no_key_from_the_token(gateway, issuer, partner):
    def forged(header, secret=None):
        encoded_header = base64url(json.dumps(header).encode())
        encoded_claims = base64url(json.dumps(issuer.claims()).encode())
        body = f"{encoded_header}.{encoded_claims}"
        signature = b""
        if secret:
            signature = hmac.digest(secret, body.encode(), "sha256")
        return f"{body}.{base64url(signature)}"

    public = RSA_KEY.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    header_with_key = {"jwk": partner.pages["/keys"]["keys"][0], "jku": partner.root + "/keys", "kid": "one"}
    tokens = [
        forged({"alg": "none"}),
        forged({"alg": "HS256", "kid": "one"}, public),
        forged({"alg": ["RS256"]}),
        "a.b.c",
        forged({"alg": "RS256", "kid": {}}),
        jwt.encode(issuer.claims(), EC_KEY, "ES256", header_with_key),
    ]
    assert {gateway.status_with(token) for token in tokens} == {401}
    assert not partner.fetched


def test_keys_rotate_with_a_cooldown_and_outlast_an_outage(gateway, issuer):
    assert gateway.status_with(issuer.token()) == 200
    issuer.publish(one=RSA_KEY, two=NEXT_KEY)
    assert gateway.status_with(issuer.token(kid="two")) == 200
    assert {gateway.status_with(issuer.token(kid=f"made-up-{i}", key=RSA_KEY)) for i in range(5)} == {401}
    assert issuer.fetched.count("/keys") == 2


def test_the_last_good_keys_stay_and_a_withdrawn_key_goes(gateway, issuer, monkeypatch):
    monkeypatch.setattr(jwks, "REFRESH_S", 0)
    monkeypatch.setattr(authenticator, "_TOKEN_CACHE_S", 0)
    token = issuer.token()
    assert gateway.status_with(token) == 200
    issuer.pages["/keys"] = 500
    eventually(lambda: issuer.fetched.count("/keys") > 1)
    assert gateway.status_with(token) == 200
    issuer.publish(two=NEXT_KEY)
    eventually(lambda: gateway.status_with(token) == 401)


def test_an_issuer_that_was_never_reached_lets_nobody_in(gateway, issuer):
    issuer.stop()
    assert gateway.status_with(issuer.token()) == 503


@pytest.mark.without("hold")
def test_a_cached_token_expires_and_a_running_stream_outlives_it(gateway, issuer, upstream):
    token = issuer.token(exp=int(time.time()) - 26)  # The leeway of 30 seconds leaves it four.
    gate = upstream.waits(chunk("a"))
    with gateway.http.stream(
        "POST", "/v1/completions", headers=bearer(token), json={"model": "chat", "prompt": "x", "stream": True}
    ) as stream:
        eventually(lambda: gateway.http.get("/v1/models", headers=bearer(token)).status_code == 401)
        gate.set()
        assert events_of(stream.read().decode())[-1] == "[DONE]"


def test_a_cached_token_follows_a_reload(gateway, issuer):
    token = issuer.token("eu-1")
    assert gateway.status_with(token) == 200
    (gateway.deployment.folder / "policies/eu-1.yaml").unlink()
    eventually(lambda: gateway.status_with(token) == 403)


def test_the_subject_and_its_issuer_partition_whatever_user_the_body_names(gateway, issuer, partner, upstream):
    for token, user in (
        (issuer.token(), "x"),
        (issuer.token(), "y"),
        (issuer.token(sub="bob"), "x"),
        (partner.token(), "x"),
    ):
        gateway.chat(headers=bearer(token), user=user)
    gateway.chat(user="ann")
    salts = [seen.body["cache_salt"] for seen in upstream.seen]
    assert salts[0] == salts[1]
    assert len(set(salts)) == 4
    assert not any("eyJ" in str(seen) for seen in upstream.seen)


def test_the_daily_clean_up_keeps_the_openings_of_tenants_with_a_default_profile(deploy, upstream, issuer, monkeypatch):
    monkeypatch.setattr("cachewall.service.background._TRIM_EVERY_S", 0.05)
    entry = {"issuer": issuer.root, "audience": "cachewall", "tenant_claim": [CLAIM, "id"], "tenants": ["eu*"]}
    gateway = deploy(
        upstream.url, settings={"issuers": [entry | {"default_profile": "trial"}], "profiles": {"trial": {}}}
    )
    state = gateway.gateway.state

    async def store_openings():
        for tenant, days_ago in (("a", 0), ("eu-1", 0), ("eu-2", 500), ("gone", 0)):
            opening = OpeningRecord(time.time() - days_ago * 86400, "system", 200, 50, has_tools=False, digests=["ab"])
            state.exposure.put_opening("chat", tenant, 0, opening)
        await state.exposure.flush()
        state.exposure._forgot_on = "yesterday"

    def tenants_with_openings():
        return {tenant for tenant, _ in gateway.run(read_openings(state.store, "2000-01-01"))["chat"]}

    gateway.run(store_openings())
    eventually(lambda: "gone" not in tenants_with_openings())
    assert tenants_with_openings() == {"a", "eu-1"}


def test_a_default_profile_serves_named_tenants_apart_until_they_have_a_policy(deploy, upstream, issuer):
    entry = {
        "issuer": issuer.root,
        "audience": "cachewall",
        "tenant_claim": [CLAIM, "id"],
        "tenants": ["a", "eu*", "d*"],
    }
    profiles = {"trial": {"limits": {"requests_per_minute": 1}}}
    settings = WITH_API | {"issuers": [entry | {"default_profile": "trial"}], "profiles": profiles}
    gateway = deploy(upstream.url, settings=settings)

    def status_of(tenant):
        return gateway.chat(headers=bearer(issuer.token(tenant))).status_code

    assert [status_of(tenant) for tenant in ("eu-1", "eu-2", "eu-1", "a", "a")] == [200, 200, 429, 200, 200]
    assert len({each.body["cache_salt"] for each in upstream.seen}) == 3
    assert {status_of(tenant) for tenant in ("us-1", "b", "eu#1", "eu 1", "default profile trial")} == {403}
    assert "default profile trial" in [row["tenant"] for row in api(gateway, "GET", "/status").json()["tenants"]]
    eventually(lambda: api(gateway, "GET", "/tenants/eu-2/evidence").json()["requests"]["held"] == 1)
    assert api(gateway, "GET", "/usage?by=user&tenant=eu-2").json()["usage"][0]["user"] == "ann"

    assert api(gateway, "PUT", "/tenants/eu-2", {"enabled": False}).status_code == 201
    assert status_of("eu-2") == 403
    assert (api(gateway, "DELETE", "/tenants/eu-2").status_code, status_of("eu-2")) == (204, 403)
    gateway.deployment.write_settings(profiles={"trial": {"cache": {"scope": "group", "group": "all"}}})
    assert "cannot have a `group`" in command(gateway.deployment, "check", status=2)
    gateway.deployment.write_settings(profiles={"trail": {}})
    assert "did you mean 'trail'" in command(gateway.deployment, "check", status=2)
