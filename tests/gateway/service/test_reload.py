import logging
import re

from cachewall.tenants.keys import hash_key
from tests.support.deployment import ADMIN, key_of
from tests.support.servers import eventually
from tests.support.standin import chunk, events_of


def test_a_key_is_revoked_and_its_open_stream_runs_to_the_end(gateway, upstream):
    gate = upstream.waits(chunk("a"))
    with gateway.stream() as stream:
        (gateway.deployment.folder / "policies/a.yaml").unlink()
        eventually(lambda: gateway.http.get("/v1/models", headers=gateway.auth("a")).status_code == 401)
        gate.set()
        assert events_of(stream.read().decode())[-1] == "[DONE]"


def test_a_broken_file_affects_only_its_tenant_says_why_and_is_taken_once_mended(deploy, upstream, caplog):
    gateway = deploy(upstream.url, settings={"admin": ADMIN})
    gateway.deployment.write_policy("b", timing="sometimes", api_keys=[])
    gateway.deployment.write_policy("a", api_keys=[])
    gateway.deployment.write_policy("c")
    eventually(lambda: [gateway.chat(tenant).status_code for tenant in "abc"] == [401, 200, 200])
    record = next(record for record in caplog.records if record.levelno == logging.ERROR)
    assert "b.yaml:3: timing" in record.fields["problems"][0]
    [problem] = gateway.admin("/api/status").json()["config_problems"]
    assert (problem["tenant"], problem["line"]) == ("b", 3)
    assert "b.yaml:3: timing" in gateway.admin("/").text
    assert re.search(r'cachewall_policy_broken{.*tenant="b".*} 1', gateway.admin("/metrics").text)

    gateway.deployment.write_policy("b", api_keys=[])
    eventually(lambda: gateway.chat("b").status_code == 401)
    assert gateway.admin("/api/status").json()["config_problems"] == []
    assert "cachewall_policy_broken{" not in gateway.admin("/metrics").text


def test_models_and_secret_files_are_reloaded_too(gateway, upstream, caplog):
    (gateway.deployment.folder / "upstream.key").write_text("rotated")
    eventually(lambda: gateway.chat() and upstream.seen[-1].headers["authorization"] == "Bearer rotated")
    gateway.deployment.write_settings(models={"new": {"upstream": "pool"}}, listen="127.0.0.1:1")
    eventually(lambda: gateway.chat(model="new").status_code == 200)
    assert "the change to `listen` needs a restart" in caplog.messages


def test_the_symlink_swap_of_a_config_map(write, upstream):
    deployment = write(upstream.url, tenants={})
    folder = deployment.folder / "policies"

    def publish(version, key):
        (folder / version).mkdir()
        (folder / version / "a.yaml").write_text(f"tenant: a\napi_keys: {hash_key(key_of(key))}\n")
        (folder / "..data_tmp").symlink_to(version)
        (folder / "..data_tmp").replace(folder / "..data")

    publish("..2026_1", "x")
    (folder / "a.yaml").symlink_to("..data/a.yaml")
    with deployment.running() as gateway:
        for version, old, new in (("..2026_2", "x", "y"), ("..2026_3", "y", "z")):
            assert gateway.chat(old).status_code == 200
            publish(version, new)
            eventually(lambda new=new: gateway.chat(new).status_code == 200)
            assert gateway.chat(old).status_code == 401
