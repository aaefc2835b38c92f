"""The manual's examples are run. The README's are in `test_up.py` and the chart's in `test_chart.py`."""

import os
import re
import signal

import httpx
import pytest
import yaml

from cachewall.auth.keys import hash_key
from cachewall.config.load import load_config
from tests.support.auditing import KEYS, Hosted
from tests.support.engine import Engine
from tests.support.manual import PAGES, ROOT, examples, run_example, shell
from tests.support.servers import cachewall, eventually, free_port, process, status_of

YAML = [pytest.param(text, id=page.stem) for page in PAGES for text in examples(page, "yaml")]


@pytest.mark.parametrize("text", YAML)
def test_each_yaml_example_loads_in_its_place(text, tmp_path, monkeypatch):
    for name in ("CACHEWALL_SECRET", "POOL_KEY", "WEBHOOK_SECRET"):
        monkeypatch.setenv(name, name * 4)
    monkeypatch.setenv("REDIS_URL", "redis://127.0.0.1:9")
    settings, policy = yaml.safe_load(examples("docs/configuration.md", "yaml")[0]), {"tenant": "acme"}
    given = yaml.safe_load(text.replace("sha256:9f2c...", hash_key("a key")))
    (policy if "tenant" in given else settings["models"]["chat"] if "deadlines" in given else settings).update(given)
    (tmp_path / "policies").mkdir()
    (tmp_path / "policies/acme.yaml").write_text(yaml.safe_dump(policy))
    (tmp_path / "cachewall.yaml").write_text(yaml.safe_dump(settings))
    assert list(load_config(tmp_path / "cachewall.yaml").policies) == ["acme"]


def test_the_commands_for_usage_and_for_a_canary(deploy, cleanup):
    replica = [{"url": cleanup.enter_context(Engine()).url, "name": "vllm-0:8000"}]
    gateway = deploy(replica, tenants={"acme": {}}, upstream={"probe_tokens_per_day": 10**6})
    request_id = gateway.chat("acme").headers["x-request-id"]
    gateway.deployment.counts(1, "acme")
    usage, canary = (
        run_example(examples(f"docs/{page}.md", "sh")[0], cwd=gateway.deployment.folder)
        for page in ("usage", "incidents")
    )
    assert request_id in usage and "acme" in canary and "proven" in canary


def test_the_audit(cleanup, tmp_path):
    (endpoint := cleanup.enter_context(Hosted())).shares = True
    small = "--prompt-tokens 100 --samples 20 --n 20 --report"
    replaced = {"https://llm.example.com/v1": endpoint.url, "--model chat": "--model served", "--report": small}
    keys = os.environ | {"KEY_OF_ONE_TENANT": KEYS[0], "KEY_OF_ANOTHER": KEYS[1]}
    script = examples("docs/audit.md", "sh")[0].rstrip() + " || echo status $?"
    assert "status 1" in run_example(script, replaced, cwd=tmp_path, env=keys, input="y\n")
    assert "leak" in (tmp_path / "audit.html").read_text()


@pytest.mark.parametrize("page", ["backend", "split-serving"])
def test_the_backend_starts_and_answers(page, tmp_path):
    script = examples(f"docs/{page}.md", "sh")[0]
    ports = {port: free_port() for port in set(re.findall(r"\b800\d\b", script))}
    url, key = f"http://127.0.0.1:{ports['8000']}", {"authorization": "Bearer a-long-random-key"}
    command = shell(re.sub(r"\b800\d\b", lambda port: str(ports[port[0]]), script))
    with process(command, tmp_path / "log", start_new_session=True) as servers:
        try:
            eventually(lambda: status_of(f"{url}/readyz") == 200, timeout=240)
            model = httpx.get(f"{url}/v1/models", headers=key).json()["data"][0]["id"]
            ask = {"model": model, "prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}
            assert "Paris" in httpx.post(f"{url}/v1/completions", json=ask, headers=key, timeout=120).text
        finally:
            os.killpg(servers.pid, signal.SIGKILL)


def test_every_command_and_option_in_the_text_exists():
    text, named = "\n".join(page.read_text() for page in PAGES), {}
    for command, rest in re.findall(r"`cachewall ((?:audit (?=[a-z]))?[a-z]+)([^`]*)`", text):
        named.setdefault(command, set()).update(re.findall(r"--[a-z-]+", rest))
    assert len(named) > 8
    for command, options in named.items():
        done = cachewall(*command.split(), "--help", env=os.environ | {"COLUMNS": "200"})
        assert done.returncode == 0 and options <= set(re.findall(r"--[a-z-]+", done.stdout)), command
    assert set(re.findall(r"`make (\w+)", text)) <= set(re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.M))
    for module in re.findall(r"python -m ((?:benchmarks|tests)[\w.]+)", text):
        assert list(ROOT.glob(module.replace(".", "/") + "*")), module


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
