"""Managed tenants while the store is down, and after it has lost writes."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from cachewall.state import tenant_copy
from cachewall.state.sqlite_file import FILE_NAME
from tests.support.managed import WITH_API, add_key, api, call, command, sign_up
from tests.support.redis import RedisServer
from tests.support.servers import eventually


def actions(gateway):
    return [change["action"] for change in api(gateway, "GET", "/changes").json().get("changes", [])]


def test_while_redis_is_down_writes_get_503_and_known_keys_work(deploy, upstream, cleanup, tmp_path):
    redis = cleanup.enter_context(RedisServer(tmp_path, "--appendonly", "yes", "--appendfsync", "always"))
    gateway = deploy(upstream.url, settings=WITH_API | {"state": redis.url})
    key = sign_up(gateway, "acme", "ci")
    redis.kill()

    writes = [("PUT", "", {}), ("DELETE", "", None), ("POST", "/keys", {"name": "x"}), ("DELETE", "/keys/ci", None)]
    assert {api(gateway, method, "/tenants/acme" + path, body).status_code for method, path, body in writes} == {503}
    assert call(gateway, key).status_code == 200
    assert api(gateway, "GET", "/tenants/acme/keys").json()["keys"][0]["name"] == "ci"
    assert "cannot be used" in command(gateway.deployment, "key", "revoke", "acme", "ci", status=2)
    late = cleanup.enter_context(gateway.deployment.running())
    assert [call(late, key).status_code, api(late, "GET", "/tenants").status_code] == [503, 503]

    redis.start()
    eventually(lambda: call(late, key).status_code == 200)
    eventually(lambda: api(gateway, "DELETE", "/tenants/acme/keys/ci").status_code == 204)
    eventually(lambda: call(late, key).status_code == 401)


@pytest.mark.parametrize("remembers", [True, False], ids=["", "control: the gateway only follows the store"])
def test_a_redis_that_goes_back_reopens_nothing_and_is_given_no_copy(deploy, upstream, redis, monkeypatch, remembers):
    if not remembers:
        monkeypatch.setattr(tenant_copy, "closed_again", lambda stored, known: stored)
    gateway = deploy(upstream.url, settings=WITH_API | {"state": redis.url})
    keys = {name: sign_up(gateway, name) for name in ("kept", "revoked", "disabled", "removed")}
    redis.call("SAVE")
    api(gateway, "DELETE", "/tenants/revoked/keys/first")
    api(gateway, "PUT", "/tenants/disabled", {"enabled": False})
    api(gateway, "DELETE", "/tenants/removed")
    keys["later"] = add_key(gateway, "kept", "later")
    redis.kill()
    redis.start()

    eventually(lambda: call(gateway, keys["later"]).status_code == 401)
    expected = [200, 401, 403, 401, 401] if remembers else [200, 200, 200, 200, 401]
    assert [call(gateway, key).status_code for key in keys.values()] == expected
    eventually(lambda: actions(gateway)[8:] == ["closed again"] * 3 * remembers)
    with gateway.deployment.running() as new_gateway:
        assert [call(new_gateway, key).status_code for key in keys.values()] == expected


def test_an_old_export_into_an_emptied_redis_does_not_bring_a_revoked_key_back(deploy, upstream, redis):
    gateway = deploy(upstream.url, settings=WITH_API | {"state": redis.url})
    export = gateway.deployment.folder / "all.json"
    revoked, kept = sign_up(gateway, "acme"), add_key(gateway, "acme", "kept")
    command(gateway.deployment, "tenant", "export", export)
    api(gateway, "DELETE", "/tenants/acme/keys/first")
    redis.call("FLUSHALL")
    eventually(lambda: call(gateway, kept).status_code == 401)
    assert not redis.call("EXISTS", "cachewall:documents:tenants")

    assert "appendonly no" in command(gateway.deployment, "tenant", "import", export)
    eventually(lambda: call(gateway, kept).status_code == 200)
    assert call(gateway, revoked).status_code == 401


def test_a_revocation_outlasts_the_wrong_backup_and_then_the_right_one(deploy, upstream, redis):
    gateway = deploy(upstream.url, settings=WITH_API | {"state": redis.url})
    names = ["cachewall:documents:tenants", "cachewall:changes"]
    api(gateway, "PUT", "/tenants/acme", {})
    backups = [[redis.call("DUMP", name) for name in names]]
    revoked, kept = add_key(gateway, "acme", "revoked"), add_key(gateway, "acme", "kept")
    backups.append([redis.call("DUMP", name) for name in names])
    api(gateway, "DELETE", "/tenants/acme/keys/revoked")
    for backup, status in zip(backups, [401, 200], strict=True):
        for name, dump in zip(names, backup, strict=True):
            redis.call("RESTORE", name, 0, dump, "REPLACE")
        eventually(lambda status=status: call(gateway, kept).status_code == status)
        assert call(gateway, revoked).status_code == 401


def test_a_revocation_in_a_file_that_is_moved_into_place_is_not_written_over(deploy, upstream, write):
    gateway = deploy(upstream.url, settings=WITH_API)
    key = sign_up(gateway, "acme")
    export = gateway.deployment.folder / "all.json"
    command(gateway.deployment, "tenant", "export", export)
    other = write(upstream.url)
    command(other, "tenant", "import", export)
    command(other, "key", "revoke", "acme", "first")
    (other.folder / "state" / FILE_NAME).replace(gateway.deployment.folder / "state" / FILE_NAME)
    eventually(lambda: call(gateway, key).status_code == 401)


@pytest.mark.parametrize("fault", ["removed", "replaced by a backup"])
def test_a_lost_file_keeps_its_tenants_and_their_log(deploy, upstream, fault, caplog):
    gateway = deploy(upstream.url, settings=WITH_API)
    folder = gateway.deployment.folder
    revoked = sign_up(gateway, "acme")
    with (
        closing(sqlite3.connect(folder / "state" / FILE_NAME)) as db,
        closing(sqlite3.connect(folder / "backup")) as copy,
    ):
        db.backup(copy)
    kept = add_key(gateway, "acme", "kept")
    api(gateway, "DELETE", "/tenants/acme/keys/first")
    if fault == "removed":
        shutil.rmtree(folder / "state")
    else:
        (folder / "backup").replace(folder / "state" / FILE_NAME)

    eventually(lambda: "has been written again" in caplog.text)
    assert actions(gateway) == ["added", "key added", "key added", "key revoked"]
    assert [row["name"] for row in command(gateway.deployment, "key", "list", "acme", "--json")["keys"]] == ["kept"]
    assert [call(gateway, key).status_code for key in (revoked, kept)] == [401, 200]


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda record: record[:-5], "cannot be read"),
        (lambda record: record.replace(b'"policy":{', b'"policy":{"later_wall":"on",'), "later release"),
        (lambda record: record.replace(b'"policy":{', b'"policy":{"timing":"later",'), "timing"),
    ],
)
def test_a_record_that_is_not_understood_refuses_only_its_tenant(deploy, upstream, redis, damage, said):
    gateway = deploy(upstream.url, settings=WITH_API | {"state": redis.url})
    damaged, sound = sign_up(gateway, "damaged"), sign_up(gateway, "sound")
    name = "cachewall:documents:tenants"
    redis.call("HSET", name, "damaged", damage(redis.call("HGET", name, "damaged")))
    with gateway.deployment.running() as new_gateway:
        assert call(new_gateway, damaged).status_code in (401, 403)
        assert call(new_gateway, sound).status_code == 200
        assert said in api(new_gateway, "GET", "/status").json()["config_problems"][0]["message"]
        assert api(new_gateway, "DELETE", "/tenants/damaged").status_code == 204
        assert api(new_gateway, "GET", "/status").json()["config_problems"] == []


def test_an_acknowledged_change_outlasts_a_killed_gateway(write, upstream):
    deployment = write(upstream.url, settings=WITH_API)
    with deployment.serving() as gateway:
        revoked, kept = sign_up(gateway, "acme"), add_key(gateway, "acme", "kept")
        api(gateway, "DELETE", "/tenants/acme/keys/first")
        gateway.process.kill()
    with deployment.running() as gateway:
        assert [call(gateway, key).status_code for key in (revoked, kept)] == [401, 200]
