"""Real engines with one cache for all, audited bare and then behind the gateway."""

import subprocess
import sys

import pytest

from tests.support.auditing import audit
from tests.support.deployment import key_of

pytestmark = pytest.mark.slow


@pytest.mark.timeout(800)
def test_the_demo_finds_the_bare_backends_leak_and_none_behind_the_gateway(tmp_path):
    command = [sys.executable, "-m", "cachewall.cli.demo", tmp_path / "demo.html"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=790)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Verdict: leak" in done.stdout and "rests on timing" in done.stdout
    assert (tmp_path / "demo.html").read_text().count("data:image/svg+xml") == 3


@pytest.mark.without("probes")  # `test_default_walls.py` audits it again once they have run.
def test_llama_server_leaks_and_behind_the_gateway_does_not(shallow_llama, deploy):
    def verdicts(*target):
        return [audit(check, *target, trials=5, prompt_tokens=64)["verdict"] for check in ("neighbour", "signals")]

    assert verdicts(shallow_llama) == ["leak", "leak"]
    gateway = deploy(shallow_llama, kind="llamacpp")
    assert verdicts(gateway.url, [key_of("a"), key_of("b")], "chat") == ["inconclusive", "no evidence"]
