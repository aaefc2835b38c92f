"""The probes against real engines."""

import re

import pytest

from tests.support.requests import PATHS, plain

pytestmark = pytest.mark.slow


def verdicts(results, dialect):
    return {
        (p["mechanism"], p["verdict"]) for p in results["proofs"] if (p["dialect"], p["shape"]) == (dialect, "plain")
    }


def test_the_bundled_backend_is_proven(write, start_backend):
    results = write(start_backend(max_model_len=640).url, kind="cachewall", quick_hold=False).command("probe", "--json")
    assert verdicts(results, "chat") == verdicts(results, "completions") == {("salt", "proven")}
    assert results["capacity"][0]["door_tokens"] == 640 and results["canary"][0]["result"] == "clean"


@pytest.mark.timeout(900)
def test_llama_server_declared_as_vllm_has_a_broken_salt_and_a_proven_marker(write, shallow_llama):
    results = write(shallow_llama, kind="vllm", quick_hold=False, upstream={"probe_tokens_per_day": 30_000}).command(
        "probe", "--json", status=1
    )
    assert verdicts(results, "chat") == {("salt", "broken"), ("marker", "proven")}


def test_the_door_of_llama_server_is_exact(deploy, llama):
    gateway = deploy(llama, kind="llamacpp", tenants={"a": {}, "b": {"limits": {"max_prompt_tokens": 1}}})
    assert "2047" in gateway.chat(**plain("chat", "word " * 2048)).json()["error"]["message"]
    for dialect in ("chat", "completions", "messages", "responses"):
        body = plain(
            dialect,
            "Count these words, please.",
            **{"max_output_tokens" if dialect == "responses" else "max_tokens": 1},
        )
        usage = gateway.post(PATHS[dialect], json=body).json()["usage"]
        counted = int(re.search(r"too long: (\d+) tokens", gateway.post(PATHS[dialect], "b", json=body).text)[1])
        assert (
            abs(counted - (usage.get("prompt_tokens") or usage["input_tokens"])) <= (dialect != "completions") * 8
        )  # another marker
