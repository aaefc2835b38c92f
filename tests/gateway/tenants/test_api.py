"""The admin API for managed tenants, on both stores."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from cachewall.admin.incident_api import IncidentApi
from cachewall.admin.tenant_api import TenantApi
from cachewall.probes.prober import Prober
from cachewall.tenants.keys import hash_key
from tests.support.deployment import ADMIN_TOKEN, key_of
from tests.support.engine import words
from tests.support.managed import PRICED, WITH_API, add_key, api, call, command, sign_up
from tests.support.servers import eventually

OWN_KEY = "the-tenants-own-key-1b2c3d"


@pytest.fixture
def gateway(deploy, upstream):
    models = PRICED | {"free": {"upstream": "pool"}}
    return deploy(upstream.url, settings=WITH_API | {"models": models, "profiles": {"gold": {"models": ["chat"]}}})


@pytest.fixture
def on_each_store(deploy, upstream, state):
    return deploy(upstream.url, settings=WITH_API | state)


def test_a_tenant_from_sign_up_to_removal(on_each_store):
    gateway = on_each_store
    added = api(gateway, "PUT", "/tenants/acme", {"limits": {"cost_per_day": 2.5}}, {"x-cachewall-actor": "billing"})
    policy = {"tenant": "acme", "enabled": True, "profile": "standard", "limits": {"cost_per_day": 2.5}}
    assert (added.status_code, added.json()) == (201, policy)
    issued = api(gateway, "POST", "/tenants/acme/keys", {"name": "ci", "expires": "2999-06-30"}).json()
    key = issued["key"]
    assert issued == {"key": key, "name": "ci", "expires": "2999-06-30"}
    assert call(gateway, key).status_code == 200

    listed = eventually(
        lambda: [row for row in api(gateway, "GET", "/tenants/acme/keys").json()["keys"] if row["last_used"]]
    )
    assert [(row["name"], row["expires"], row["expired"]) for row in listed] == [("ci", "2999-06-30", False)]
    rows = api(gateway, "GET", "/tenants").json()["tenants"]
    assert [(row["tenant"], row["source"]) for row in rows] == [("a", "file"), ("acme", "managed"), ("b", "file")]

    assert api(gateway, "PUT", "/tenants/acme", policy | {"enabled": False}).status_code == 200
    refused = call(gateway, key)
    assert (refused.status_code, refused.json()["error"]["code"]) == (403, "forbidden")
    api(gateway, "PUT", "/tenants/acme", policy)
    other_key = add_key(gateway, "acme", "other")
    assert api(gateway, "DELETE", "/tenants/acme/keys/ci").status_code == 204
    assert [call(gateway, each).status_code for each in (key, other_key)] == [401, 200]
    assert api(gateway, "DELETE", "/tenants/acme").status_code == 204
    assert (call(gateway, other_key).status_code, api(gateway, "GET", "/tenants/acme").status_code) == (401, 404)

    log = api(gateway, "GET", "/changes")
    changes = log.json()["changes"]
    assert [(change["action"], change["detail"]) for change in changes] == [
        ("added", 'profile: "standard"; limits.cost_per_day: 2.5'),
        ("key added", "ci, until 2999-06-30"),
        ("changed", "enabled: false"),
        ("changed", "enabled removed"),
        ("key added", "other"),
        ("key revoked", "ci"),
        ("removed", ""),
    ]
    assert changes[0]["who"] == "billing (api at 127.0.0.1)"
    assert api(gateway, "GET", "/changes?after=5&limit=1").json()["changes"] == changes[5:6]
    assert key not in log.text and hash_key(key) not in log.text


@pytest.mark.parametrize(
    ("body", "place", "said"),
    [
        ('{"limits": {"cost_per_dya": 5}}', "limits.cost_per_dya", "did you mean 'cost_per_day'?"),
        ('{"cache": {"scope": "usr"}}', "cache.scope", "did you mean 'user'?"),
        ('{"models": ["chta"]}', "models[0]", "did you mean 'chat'?"),
        ('{"profile": "glod"}', "profile", "did you mean 'gold'?"),
        ('{"limits": {"cost_per_month": 5}}', "limits.cost_per_month", "'free' has no prices"),
        ('{"limits": {"cost_per_day": -1}}', "limits.cost_per_day", "not a plain amount"),
        ('{"limits": {"cost_per_day": NaN}}', "limits.cost_per_day", "not a plain amount"),
        ('{"limits": {"concurrency": 1.5}}', "limits.concurrency", "not a whole number"),
        ('{"limits": [1]}', "limits", "found a list"),
        ('{"enabled": "maybe"}', "enabled", "neither true nor false"),
        ('{"tenant": "other"}', "tenant", "must be 'acme'"),
        ('{"api_keys": []}', "api_keys", "add a key with"),
        ('{"redact": {"patterns": ["("]}}', "redact.patterns[0]", "RE2"),
        ('{"credentials": {"pool": {"api_key": {"file": "secret"}}}}', "credentials.pool.api_key", "no {file}"),
        ('{"credentials": {"pool": {"api_key": {"env": "PATH"}}}}', "credentials.pool.api_key", "no {file}"),
        ('{"credentials": {"pool": {"api_key": "(stored)"}}}', "credentials.pool.api_key", "no key is stored"),
        ('{"credentials": {"pol": {"api_key": "k"}}}', "credentials.pol", "did you mean 'pool'?"),
        ('{"timing": "auto", "timing": "off"}', None, "twice"),
        ('{"profile": "\\ud800"}', None, "not valid JSON"),
        ("[]", None, "must be a JSON object"),
        ("", None, "not valid JSON"),
        pytest.param("[" * 100_000, None, "not valid JSON", id="deep"),
    ],
)
def test_a_wrong_policy_says_where_and_changes_nothing(gateway, body, place, said):
    before = api(gateway, "PUT", "/tenants/acme", {"profile": "gold"})
    reply = api(gateway, "PUT", "/tenants/acme", content=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, place)
    assert said in reply.json()["error"]["message"]
    assert api(gateway, "GET", "/tenants/acme").headers["etag"] == before.headers["etag"]


def test_wrong_keys_names_and_queries(gateway):
    sign_up(gateway, "acme", "ci")
    for method, path, body, status, said in [
        ("POST", "/tenants/acme/keys", {"name": "ci"}, 409, "already has"),
        ("POST", "/tenants/acme/keys", {}, 400, "'name' is required"),
        ("POST", "/tenants/acme/keys", {"name": "a/b"}, 400, "is not a name"),
        ("POST", "/tenants/acme/keys", {"name": "x", "expirs": "2999-01-01"}, 400, "did you mean 'expires'?"),
        ("POST", "/tenants/acme/keys", {"name": "x", "expires": "2001-01-01"}, 400, "in the past"),
        ("POST", "/tenants/acme/keys", {"name": "x", "expires": "30/06/2999"}, 400, "is not a day"),
        ("POST", "/tenants/nobody/keys", {"name": "x"}, 404, "no tenant"),
        ("DELETE", "/tenants/acme/keys/cii", None, 404, "did you mean 'ci'?"),
        ("PUT", "/tenants/two words", {}, 400, "is not a name"),
        ("GET", "/usage?by=keys", None, 400, "did you mean 'key'?"),
        ("GET", "/usage?tennant=acme", None, 400, "did you mean 'tenant'?"),
        ("GET", "/tenants/acme/evidence?since=2999-01", None, 400, "in the future"),
        ("GET", "/usage?since=yesterday", None, 400, "is not a time"),
        ("GET", "/tenants?limit=-1", None, 400, "whole number"),
        ("GET", "/tenants/nobody/evidence", None, 404, "no tenant"),
    ]:
        reply = api(gateway, method, path, body)
        assert (reply.status_code, said in reply.json()["error"]["message"]) == (status, True), reply.text
    assert len(api(gateway, "GET", "/changes").json()["changes"]) == 2


def test_a_files_tenant_can_only_be_read(gateway):
    writes = [("PUT", "", {}), ("DELETE", "", None), ("POST", "/keys", {"name": "x"}), ("DELETE", "/keys/x", None)]
    assert {api(gateway, method, "/tenants/a" + path, body).status_code for method, path, body in writes} == {409}
    assert api(gateway, "GET", "/tenants/a").json()["limits"]["concurrency"] == 256
    assert [row["name"] for row in api(gateway, "GET", "/tenants/a/keys").json()["keys"]] == [
        hash_key(key_of("a"))[:15]
    ]


def test_a_stale_etag_is_refused_and_a_new_key_does_not_make_it_stale(gateway):
    assert api(gateway, "PUT", "/tenants/acme", {}, {"if-match": "*"}).status_code == 412
    first = api(gateway, "PUT", "/tenants/acme", {}, {"if-none-match": "*"}).headers["etag"]
    assert api(gateway, "PUT", "/tenants/acme", {}, {"if-none-match": "*"}).status_code == 412
    add_key(gateway, "acme", "ci")
    second = api(gateway, "PUT", "/tenants/acme", {"profile": "gold"}, {"if-match": first}).headers["etag"]
    assert api(gateway, "PUT", "/tenants/acme", {}, {"if-match": first}).status_code == 412
    assert api(gateway, "DELETE", "/tenants/acme", None, {"if-match": first}).status_code == 412
    assert api(gateway, "DELETE", "/tenants/acme", None, {"if-match": f"{first}, {second}"}).status_code == 204


def test_every_route_needs_the_token_and_is_described_and_a_cookie_only_reads(gateway):
    described = api(gateway, "GET", "/openapi.json").json()["paths"]
    routes = [
        (method, path) for path, by_method in TenantApi(gateway.gateway).handlers().items() for method in by_method
    ]
    others = IncidentApi(Prober(gateway.gateway)).handlers()
    assert {(method.upper(), path) for path in described for method in described[path]} == {
        *routes,
        *((method, path.replace(":path", "")) for path, by_method in others.items() for method in by_method),
        ("GET", "/api/status"),
    }

    def statuses(base_url, wanted):
        urls = [(method, base_url + path.format(tenant="a", key="k")) for method, path in routes if wanted(method)]
        return {gateway.http.request(method, url, json={}).status_code for method, url in urls}

    assert statuses(gateway.admin_url, bool) == {401}
    assert statuses(gateway.url, bool) == {404}
    gateway.http.post(gateway.admin_url + "/login", data={"token": ADMIN_TOKEN})
    assert statuses(gateway.admin_url, lambda method: method == "GET") == {200}
    assert statuses(gateway.admin_url, lambda method: method != "GET") == {401}


def test_a_key_stops_when_it_expires(gateway):
    api(gateway, "PUT", "/tenants/acme", {})
    key = add_key(gateway, "acme", "brief", expires=datetime.fromtimestamp(time.time() + 5, UTC).isoformat())
    eventually(lambda: "has expired" in call(gateway, key).text)

    today = datetime.fromtimestamp(time.time() + 60, UTC).date().isoformat()
    keys = [
        {"hash": hash_key("old"), "name": "old", "expires": "2020-01-01"},
        {"hash": hash_key("new"), "expires": today},
    ]
    gateway.deployment.write_policy("a", api_keys=[*keys, hash_key("plain")])
    eventually(lambda: [call(gateway, key).status_code for key in ("old", "new", "plain")] == [401, 200, 200])
    gateway.deployment.write_policy("a", api_keys=hash_key("plain"), enabled=False)
    eventually(lambda: call(gateway, "plain").status_code == 403)


def test_a_credential_is_used_but_never_stored_plain_or_returned(gateway, upstream, caplog):
    key = sign_up(gateway, "acme", credentials={"pool": {"api_key": OWN_KEY}})
    shown = api(gateway, "GET", "/tenants/acme").json()
    assert shown["credentials"] == {"pool": {"api_key": "(stored)", "urls": [], "dedicated": False}}
    assert api(gateway, "PUT", "/tenants/acme", shown | {"canaries": "scan"}).status_code == 200
    assert call(gateway, key).status_code == 200
    assert upstream.seen[-1].headers["authorization"] == f"Bearer {OWN_KEY}"

    shown["credentials"]["pool"]["urls"] = ["http://127.0.0.1:9/v1"]
    assert "give the key itself again" in api(gateway, "PUT", "/tenants/acme", shown).text
    deployment = gateway.deployment
    said = [api(gateway, "GET", "/changes").text, command(deployment, "tenant", "export"), caplog.text]
    said += [path.read_bytes().decode("latin-1") for path in deployment.folder.glob("state/cachewall*")]
    assert not [text for text in said if OWN_KEY in text or key in text]


def test_a_credential_outlasts_a_rotation_and_is_never_replaced_by_the_operators(gateway, upstream):
    key = sign_up(gateway, "acme", credentials={"pool": {"api_key": OWN_KEY}})
    deployment = gateway.deployment
    (deployment.folder / "new").write_text("another-secret-for-tests-0123456789abcdef")
    deployment.write_settings(secret={"file": "new"})
    eventually(lambda: call(gateway, key).status_code == 403)
    assert "previous_secrets" in command(deployment, "check", status=2)

    deployment.write_settings(previous_secrets=[{"file": "secret"}])
    command(deployment, "tenant", "export", deployment.folder / "all.json")
    command(deployment, "tenant", "import", deployment.folder / "all.json", "--replace")
    deployment.write_settings(previous_secrets=[])
    eventually(lambda: call(gateway, key).status_code == 200)
    assert upstream.seen[-1].headers["authorization"] == f"Bearer {OWN_KEY}"


def test_a_managed_tenant_follows_its_profile_and_closes_if_that_is_gone(gateway):
    key = sign_up(gateway, "acme", profile="gold", limits={"cost_per_day": 5})
    assert call(gateway, key, model="free").status_code == 404
    gateway.deployment.write_settings(profiles={"gold": {}})
    eventually(lambda: call(gateway, key, model="free").status_code == 403)  # It has no prices.
    assert call(gateway, key).status_code == 200
    gateway.deployment.write_settings(profiles={})
    eventually(lambda: call(gateway, key).status_code == 403)
    [problem] = api(gateway, "GET", "/status").json()["config_problems"]
    assert (problem["tenant"], "no profile 'gold'" in problem["message"]) == ("acme", True)
    assert gateway.chat("a").status_code == 200


def test_a_file_hides_a_managed_tenant_of_its_name_and_a_key_in_both_works_for_neither(gateway):
    hidden_key, doubled_key = sign_up(gateway, "acme"), sign_up(gateway, "globex")
    gateway.deployment.write_policy("acme")
    gateway.deployment.write_policy("a", api_keys=[hash_key(doubled_key)])
    eventually(lambda: {call(gateway, key).status_code for key in (hidden_key, doubled_key)} == {401})
    assert gateway.chat("acme").status_code == 200
    assert {each["tenant"] for each in api(gateway, "GET", "/status").json()["config_problems"]} == {"acme", "globex"}
    assert [api(gateway, "DELETE", "/tenants/acme").status_code for _ in range(2)] == [204, 409]


def test_a_tenant_that_would_undo_a_neighbours_hold_is_refused(gateway):
    sign_up(gateway, "careful", profile="strict")
    assert "careful" in api(gateway, "PUT", "/tenants/hasty", {"timing": "off"}).json()["error"]["message"]
    api(gateway, "DELETE", "/tenants/careful")
    sign_up(gateway, "hasty", timing="off")
    assert "hasty" in api(gateway, "PUT", "/tenants/careful", {"timing": "always"}).json()["error"]["message"]


@pytest.mark.isolation
@pytest.mark.parametrize("is_removed", [True, False], ids=["added again", "control: only changed"])
def test_a_name_that_is_added_again_inherits_no_cache_id_or_key(deploy, engine, is_removed):
    gateway = deploy(engine.url, settings=WITH_API)
    messages = [{"role": "user", "content": words(100)}]

    def respond(key, **more):
        headers = {"authorization": f"Bearer {key}"}
        return gateway.http.post("/v1/responses", headers=headers, json={"model": "chat", "input": "Hi", **more})

    old_key = sign_up(gateway, "acme")
    call(gateway, old_key, messages=messages)
    old_id = respond(old_key).json()["id"]
    if is_removed:
        api(gateway, "DELETE", "/tenants/acme")
    api(gateway, "PUT", "/tenants/acme", {"limits": {"concurrency": 5}})
    new_key = add_key(gateway, "acme", "second")

    call(gateway, new_key, messages=messages)
    has_hit = engine.hits[-1] > 50
    outcome = (has_hit, respond(new_key, previous_response_id=old_id).status_code, call(gateway, old_key).status_code)
    assert outcome == ((False, 404, 401) if is_removed else (True, 200, 200))


def test_changes_from_two_gateways_at_once_lose_no_key_and_bring_none_back(on_each_store, cleanup):
    gateways = [on_each_store, cleanup.enter_context(on_each_store.deployment.running())]
    api(gateways[0], "PUT", "/tenants/acme", {})

    def add_and_maybe_revoke(number):
        one, other = gateways[number % 2], gateways[1 - number % 2]
        key = add_key(one, "acme", f"key-{number}")
        assert api(one, "PUT", "/tenants/acme", {"limits": {"concurrency": 100 + number}}).status_code == 200
        if number % 3 == 0:
            assert api(other, "DELETE", f"/tenants/acme/keys/key-{number}").status_code == 204
        return key

    with ThreadPoolExecutor(8) as pool:
        keys = list(pool.map(add_and_maybe_revoke, range(24)))
    expected = [401 if number % 3 == 0 else 200 for number in range(24)]
    for gateway in gateways:
        gateway.run(gateway.gateway.state.sync_tenants())
        assert [call(gateway, key).status_code for key in keys] == expected


def test_a_patch_changes_only_the_keys_that_it_has(gateway):
    api(gateway, "PUT", "/tenants/acme", {"timing": "always", "limits": {"concurrency": 5, "tokens_per_day": 9}})
    patch = {"limits": {"tokens_per_day": None, "tokens_per_month": "1000"}, "enabled": False}
    assert api(gateway, "PATCH", "/tenants/acme", patch).json() == {
        "tenant": "acme",
        "enabled": False,
        "profile": "standard",
        "timing": "always",
        "limits": {"concurrency": 5, "tokens_per_month": 1000},
    }
    replies = [api(gateway, "PATCH", f"/tenants/{name}", {"timing": "soon"}) for name in ("acme", "nobody", "a")]
    assert [reply.status_code for reply in replies] == [400, 404, 409]
