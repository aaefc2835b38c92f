"""`cachewall tenant` and `cachewall key`."""

import json

import pytest

from cachewall.tenants.keys import hash_key
from tests.support.deployment import key_of
from tests.support.managed import WITH_API, call, command
from tests.support.servers import eventually


def new_key(deployment, tenant, name="ci"):
    return command(deployment, "key", "add", tenant, name, "--json")["key"]


def test_the_commands_reach_a_running_gateway_even_beside_a_broken_file(deploy, upstream, state):
    gateway = deploy(upstream.url, settings=WITH_API | state)
    deployment = gateway.deployment
    command(deployment, "tenant", "add", "acme", "--model", "chat", "--cost-per-day", "0.50")
    assert "--replace" in command(deployment, "tenant", "add", "acme", status=2)
    key = new_key(deployment, "acme")
    assert list(command(deployment, "check", "--tenant", "acme", "--json")["tenants"]) == ["acme"]
    assert "did you mean 'acme'" in command(deployment, "check", "--tenant", "acm", status=2)
    eventually(lambda: call(gateway, key).status_code == 200)

    deployment.write_policy("b", timing="sometimes")
    for arguments, status in [
        (["tenant", "disable", "acme"], 403),
        (["tenant", "enable", "acme"], 200),
        (["key", "revoke", "acme", "--name", "ci"], 401),
    ]:
        assert "b.yaml" in command(deployment, *arguments)
        eventually(lambda status=status: call(gateway, key).status_code == status)
    assert "policy file" in command(deployment, "tenant", "disable", "a", status=2)
    command(deployment, "tenant", "add", "globex")
    command(deployment, "tenant", "disable", "globex")
    assert "cost_per_day: 5" in command(deployment, "tenant", "add", "globex", "--replace", "--cost-per-day", "5")
    assert "enabled: false" in command(deployment, "tenant", "show", "globex")
    command(deployment, "tenant", "remove", "acme")
    changes = command(deployment, "tenant", "log", "acme", "--json")["changes"]
    assert [change["action"] for change in changes] == [
        "added",
        "key added",
        "disabled",
        "enabled",
        "key revoked",
        "removed",
    ]
    assert all("(command on " in change["who"] for change in changes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_show_prints_can_be_edited_and_given_back(write, encoding):
    deployment = write("http://127.0.0.1:9/v1", settings=WITH_API)
    path = deployment.folder / "acme.yaml"
    path.write_text("timing: off\nredact: {patterns: ['é+']}\ncredentials: {pool: {api_key: own-key}}\n", encoding)
    command(deployment, "tenant", "add", "acme", "--policy", path)
    before = command(deployment, "tenant", "show", "acme", "--json")
    path.write_text(
        command(deployment, "tenant", "show", "acme") + "limits: {cost_per_month: 1e2}\n", encoding, newline="\r\n"
    )
    command(deployment, "tenant", "add", "acme", "--policy", path, "--replace")
    assert command(deployment, "tenant", "show", "acme", "--json") == before | {"limits": {"cost_per_month": 100}}

    path.write_text("timing: off\nlimits: {cost_per_day: 1.000}\n", encoding)
    assert "acme.yaml:2: limits.cost_per_day: 1.000 could be" in command(
        deployment, "tenant", "add", "x", "--policy", path, status=2
    )


def test_an_export_moves_tenants_to_redis_with_their_keys_and_caches(write, upstream, redis):
    deployment = write(upstream.url, settings=WITH_API)
    export = deployment.folder / "all.json"
    for tenant in ("acme", "gone"):
        command(deployment, "tenant", "add", tenant, "--cost-per-month", "12.5")
    command(deployment, "tenant", "remove", "gone")
    key = new_key(deployment, "acme")
    command(deployment, "tenant", "export", export)
    assert export.stat().st_mode & 0o077 == 0
    with deployment.running() as gateway:
        call(gateway, key)

    deployment.write_settings(state=redis.url)
    assert "imported: 1" in command(deployment, "tenant", "import", export)
    assert "imported: 0" in command(deployment, "tenant", "import", export)
    assert command(deployment, "tenant", "export") == export.read_text()
    with deployment.running() as gateway:
        assert call(gateway, key).status_code == 200
    before, after = upstream.seen
    assert before.body["cache_salt"] == after.body["cache_salt"]

    command(deployment, "key", "revoke", "acme", "ci")
    assert "may bring revoked keys back" in command(deployment, "tenant", "import", export, status=2)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"tenant": "a"}, "policy file"),
        ({"tenant": "first"}, "twice"),
        ({"tenant": "x#y"}, "is not a name"),
        ({"incarnation": ""}, "incarnation"),
        ({"policy": {"models": ["chta"]}}, "did you mean 'chat'"),
        ({"policy": {"credentials": 5}}, "credentials"),
        ({"keys": [{"hash": hash_key(key_of("a")), "name": "ci", "created": 1}]}, "also a key of a"),
        ({"keys": [{"hash": "cw_plain", "name": "ci", "created": 1}]}, "never the key itself"),
        ({"created": "today"}, "$.tenants[1].created"),
    ],
)
def test_an_import_with_one_wrong_tenant_adds_none(write, change, said):
    deployment = write("http://127.0.0.1:9/v1")
    sound = {"tenant": "first", "incarnation": "0" * 16, "created": 1, "changed": 1}
    path = deployment.folder / "all.json"
    path.write_text(json.dumps({"version": 1, "tenants": [sound, sound | {"tenant": "second"} | change]}))
    assert said in command(deployment, "tenant", "import", path, status=2)
    assert [row["tenant"] for row in command(deployment, "tenant", "list", "--json")["tenants"]] == ["a", "b"]
