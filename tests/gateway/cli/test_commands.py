import hashlib
import json
import re
import socket
import subprocess
import sys

from tests.support.deployment import SECRET, UPSTREAM_KEY, Deployment
from tests.support.in_process import cachewall_in_process
from tests.support.servers import cachewall


def test_key_prints_a_key_and_its_hash():
    key, line = cachewall_in_process("key").stdout.split()
    assert re.fullmatch(r"cw_[\w-]{43}", key)
    assert line == "sha256:" + hashlib.sha256(key.encode()).hexdigest()


def test_init_writes_a_valid_folder_whose_secrets_are_private_and_ignored(tmp_path):
    assert cachewall_in_process("init", tmp_path).returncode == 0
    report = json.loads(cachewall("check", "--json", cwd=tmp_path).stdout)
    assert list(report["tenants"]) == ["acme", "globex"]
    secrets = list((tmp_path / "secrets").iterdir())
    assert {path.stat().st_mode & 0o777 for path in secrets} == {0o600}
    subprocess.run("git init -q && git add -A", shell=True, cwd=tmp_path, check=True)
    tracked = subprocess.check_output(["git", "ls-files"], cwd=tmp_path, text=True).split()
    assert tracked == ["cachewall.yaml", "policies/acme.yaml", "policies/globex.yaml"]
    assert not any("cw_" in (tmp_path / name).read_text() for name in tracked)


def test_init_never_overwrites(tmp_path):
    cachewall_in_process("init", tmp_path)
    (tmp_path / "policies/acme.yaml").write_text("tenant: edited")
    (tmp_path / "cachewall.yaml").unlink()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for _ in range(2):
        assert cachewall_in_process("init", tmp_path).returncode == 0
        assert {path: path.read_bytes() for path in before} == before


def test_check_shows_effective_policies_and_no_secret(tmp_path):
    own = {"pool": {"api_key": {"file": "../upstream.key"}}}
    tenants = {"a": {"profile": "strict", "credentials": own}, "b": {"cache": {"partition": "none"}}}
    site = Deployment(tmp_path, "http://127.0.0.1:9/v1", tenants=tenants)
    text = cachewall_in_process("check", "-c", site.path)
    as_json = cachewall_in_process("check", "-c", site.path, "--json")
    assert text.returncode == as_json.returncode == 0
    assert "warning: b has `partition: none`" in text.stdout
    report = json.loads(as_json.stdout)["tenants"]
    assert report["a"]["policy"]["timing"] == "always"
    assert report["b"]["models"]["chat"]["partition"]["chat"]["state"] == "none"
    assert not re.search(f"{SECRET}|{UPSTREAM_KEY}", text.stdout + as_json.stdout)


def test_a_bad_configuration_is_status_2_with_the_place(tmp_path):
    site = Deployment(tmp_path, "http://127.0.0.1:9/v1", tenants={"a": {"timming": "off"}})
    for command in ("check", "serve"):
        result = cachewall(command, "-c", site.path)
        assert result.returncode == 2
        assert "a.yaml:4: timming: unknown key; did you mean 'timing'?" in result.stderr
    assert json.loads(cachewall_in_process("check", "-c", site.path, "--json").stdout)["errors"][0]["line"] == 4
    assert cachewall_in_process("check", "-c", tmp_path / "absent.yaml").returncode == 2


def test_a_port_in_use_is_status_2(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cachewall("up", "--dir", tmp_path, "--port", taken.getsockname()[1])
    assert result.returncode == 2
    assert "already in use; choose another with --port" in result.stderr


def test_the_gateway_loads_neither_torch_nor_the_backend():
    code = "import sys, cachewall.cli.up; print(sorted({'torch', 'cachewall_backend'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
