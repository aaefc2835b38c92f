"""The reference pages' commands work. The README's are run in `test_up.py`, and the chart's in `test_chart.py`."""

import os
import re
import signal

import httpx
import pytest

from tests.support.auditing import KEYS, Hosted
from tests.support.engine import Engine
from tests.support.manual import examples, run_example, shell
from tests.support.servers import eventually, free_port, process, status_of

pytestmark = pytest.mark.slow


def test_the_commands_for_usage_and_for_a_canary(deploy, cleanup):
    replica = [{"url": cleanup.enter_context(Engine()).url, "name": "vllm-0:8000"}]
    gateway = deploy(replica, tenants={"acme": {}}, upstream={"probe_tokens_per_day": 10**6})
    request_id = gateway.chat("acme").headers["x-request-id"]
    gateway.deployment.counts(1, "acme")

    usage = run_example(examples("docs/usage.md", "sh")[0], cwd=gateway.deployment.folder)
    assert request_id in usage

    canary = run_example(examples("docs/incidents.md", "sh")[0], cwd=gateway.deployment.folder)
    assert "acme" in canary
    assert "Released pool/vllm-0:8000." in canary


def test_the_audit(cleanup, tmp_path):
    endpoint = cleanup.enter_context(Hosted())
    endpoint.shares = True
    replaced = {
        "https://llm.example.com/v1": endpoint.url,
        "--model chat": "--model served",
        "--report": "--prompt-tokens 100 --samples 20 --n 20 --report",
    }
    keys = os.environ | {"KEY_OF_ONE_TENANT": KEYS[0], "KEY_OF_ANOTHER": KEYS[1]}
    script = examples("docs/audit.md", "sh")[0].rstrip() + " || echo status $?"
    assert "status 1" in run_example(script, replaced, cwd=tmp_path, env=keys, input="y\n")
    assert "leak" in (tmp_path / "audit.html").read_text()


@pytest.mark.parametrize("page", ["backend", "split-serving"])
def test_the_backend_starts_and_answers(page, tmp_path):
    script = examples(f"docs/{page}.md", "sh")[0]
    ports = {port: free_port() for port in set(re.findall(r"\b800\d\b", script))}
    command = shell(re.sub(r"\b800\d\b", lambda port: str(ports[port[0]]), script))
    url = f"http://127.0.0.1:{ports['8000']}"
    headers = {"authorization": "Bearer a-long-random-key"}
    with process(command, tmp_path / "log", start_new_session=True) as servers:
        try:
            eventually(lambda: status_of(f"{url}/readyz") == 200, timeout=240)
            model = httpx.get(f"{url}/v1/models", headers=headers).json()["data"][0]["id"]
            body = {"model": model, "prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}
            assert "Paris" in httpx.post(f"{url}/v1/completions", json=body, headers=headers, timeout=120).text
        finally:
            os.killpg(servers.pid, signal.SIGKILL)
