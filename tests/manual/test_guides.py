"""The tutorial and the guides work when their steps are followed in order. Stand-ins replace vLLM and the providers."""

import json
import re
import shutil
import subprocess
import sys
import tomllib

import anthropic
import httpx
import openai
import pytest
import yaml

from cachewall.tenants.keys import hash_key
from tests.support.manual import EXAMPLE_KEY, ROOT, Walkthrough, run_example
from tests.support.provider import ANSWER
from tests.support.public import DECLARED, with_system
from tests.support.servers import cachewall, eventually, free_port, program

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
PROVIDER_KEYS = dict.fromkeys(["OPENAI_API_KEY", "AZURE_OPENAI_API_KEY", "ANTHROPIC_API_KEY"], "a-key-for-the-stand-in")


def in_place_of_vllm(engine):
    return {"http://127.0.0.1:8000/v1": engine.url, "meta-llama/Llama-3.1-8B-Instruct": "served"}


def in_place_of_providers(provider):
    return {
        "https://api.openai.com/v1": provider.url,
        "https://NAME.openai.azure.com": provider.root,
        "https://api.anthropic.com": provider.root,
    }


def test_the_tutorial(tmp_path):
    tutorial = Walkthrough("docs/tutorial.md", tmp_path, {"127.0.0.1:8000": f"127.0.0.1:{free_port()}"})
    # `cachewall up` would write these files itself, but with the usual ports.
    cachewall("init", tmp_path)
    config = tmp_path / "cachewall.yaml"
    admin = "admin: {listen: '127.0.0.1:8081', token: {file: secrets/admin.token}}\n"
    config.write_text(tutorial.localize(config.read_text() + admin))

    with tutorial.serving("cachewall up"):
        answer = tutorial.run("capital of France")
        assert "Paris" in answer
        assert "cached_tokens" not in answer
        eventually(lambda: "apart (salt, proven)" in tutorial.run("cachewall check"), timeout=240)

        tutorial.run("signals: show")
        counts = re.findall(r'"cached_tokens":(\d+)', tutorial.run("This is confidential"))
        acme_first, acme_again, globex_first, globex_again = map(int, counts)
        assert acme_first < acme_again == globex_again
        assert globex_first == 0

        assert tutorial.step("text", '"summary"').strip() in tutorial.run("/api/status")
        assert "globex" in tutorial.run("cachewall usage")

        assert "\nsha256:" in tutorial.run("cachewall key")
        tutorial.write("policies/initech.yaml")
        eventually(lambda: httpx.get(f"{tutorial.url}/v1/models", headers={"x-api-key": EXAMPLE_KEY}).is_success)


def test_the_guide_to_vllm(engine, tmp_path):
    guide = Walkthrough("docs/guides/vllm.md", tmp_path, in_place_of_vllm(engine))
    guide.run("cachewall init")
    guide.write("cachewall.yaml")
    assert "the owner hit 10 times, and a stranger never" in guide.run("cachewall probe")
    with guide.serving("cachewall serve"):
        assert '"choices"' in guide.run("curl")
        eventually(lambda: guide.has_logged("the salt is proven"))


def test_the_guide_to_hosted_apis(provider, tmp_path):
    guide = Walkthrough("docs/guides/hosted-apis.md", tmp_path, in_place_of_providers(provider))
    guide.run("cachewall init", **PROVIDER_KEYS)
    guide.write("cachewall.yaml")
    assert guide.run("cachewall check").count("probes may spend") == 3
    assert not provider.seen

    def call_with_each_sdk():
        script = guide.step("python", "AzureOpenAI")
        answers = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True, timeout=120)
        assert answers.splitlines() == [ANSWER] * 3

    with guide.serving("cachewall serve"):
        call_with_each_sdk()
        eventually(lambda: guide.has_logged("no probe has tried"))
        eventually(lambda: guide.run("cachewall check").count("apart (marker, proven)") == 3, timeout=120)
        call_with_each_sdk()
        eventually(lambda: guide.has_logged("the marker is proven"))


def test_the_guide_to_measuring_first(engine, tmp_path):
    guide = Walkthrough("docs/guides/measure-first.md", tmp_path, in_place_of_vllm(engine))
    cachewall("init", tmp_path)
    guide.write("cachewall.yaml")
    guide.write("policies/initech.yaml")
    keys = {"initech": EXAMPLE_KEY, "hooli": "cw_of-hooli", "umbrella": "cw_of-umbrella"}
    policy = (tmp_path / "policies/initech.yaml").read_text()
    for tenant, key in keys.items():
        own_policy = policy.replace("initech", tenant).replace(hash_key(EXAMPLE_KEY), hash_key(key))
        (tmp_path / f"policies/{tenant}.yaml").write_text(own_policy)
    guide.run("rm policies/acme.yaml")

    def send_as_each_tenant():
        for tenant, key in keys.items():
            request = with_system("chat", f"{DECLARED}\nThe customer is {tenant}.")
            httpx.post(f"{guide.url}/v1/chat/completions", json=request, headers={"x-api-key": key}).raise_for_status()

    with guide.serving("cachewall serve"):
        send_as_each_tenant()
        before_digest, after_digest = re.split(r"\b[0-9a-f]{12}\b", guide.step("text", "model chat"))
        eventually(lambda: guide.run("cachewall exposure").startswith(before_digest))
        assert after_digest in guide.run("cachewall exposure")

        (tmp_path / "prompts").mkdir()
        (tmp_path / "prompts/support.txt").write_text(DECLARED + "\n")
        settings = yaml.safe_load((tmp_path / "cachewall.yaml").read_text())
        (tmp_path / "cachewall.yaml").write_text(
            yaml.safe_dump(settings | yaml.safe_load(guide.step("yaml", "public_")))
        )
        assert "beyond the public part" in guide.run("cachewall probe")
        guide.run("sed -i")
        eventually(lambda: send_as_each_tenant() or guide.has_logged("public_prefix"))


def test_the_guide_to_coding_agents(provider, tmp_path):
    """The official SDKs stand in for the agents, with the addresses and models that the guide gives to the agents."""
    Walkthrough("docs/guides/hosted-apis.md", tmp_path).run("cachewall init", **PROVIDER_KEYS)
    guide = Walkthrough("docs/guides/coding-agents.md", tmp_path, in_place_of_providers(provider))
    guide.write("cachewall.yaml")
    guide.write("policies/alice.yaml")
    claude = dict(re.findall(r"export (\w+)=(.*)", guide.step("sh", "claude -p")))
    codex = tomllib.loads(guide.step("toml", "model_provider"))
    codex_url = codex["model_providers"][codex["model_provider"]]["base_url"]

    with guide.serving("cachewall serve"):
        with anthropic.Anthropic(base_url=claude["ANTHROPIC_BASE_URL"], auth_token=EXAMPLE_KEY) as client:
            offered = {model.id for model in client.models.list()}
            assert {claude["ANTHROPIC_MODEL"], claude["ANTHROPIC_DEFAULT_HAIKU_MODEL"]} <= offered
            reply = client.messages.create(model=claude["ANTHROPIC_MODEL"], max_tokens=10, messages=HELLO)
            assert reply.content[-1].text == ANSWER
        with openai.OpenAI(base_url=codex_url, api_key=EXAMPLE_KEY) as client:
            assert client.responses.create(model=codex["model"], input="Hello").output_text == ANSWER


def test_the_guide_to_agents_on_any_model(engine, provider, tmp_path):
    Walkthrough("docs/guides/hosted-apis.md", tmp_path).run("cachewall init", **PROVIDER_KEYS)
    replacements = in_place_of_vllm(engine) | in_place_of_providers(provider)
    guide = Walkthrough("docs/guides/agents-on-any-model.md", tmp_path, replacements)
    guide.write("cachewall.yaml")
    key = (tmp_path / "secrets/acme.key").read_text().strip()
    with guide.serving("cachewall serve"), openai.OpenAI(base_url=f"{guide.url}/v1", api_key=key) as client:
        assert guide.step("text", "translated").strip() in guide.run("curl", CACHEWALL_KEY=key)
        assert client.responses.create(model="claude-sonnet-5-6", input="Hello").output_text == ANSWER
        provider.stop()
        assert client.responses.create(model="claude-sonnet-5-6", input="Hello").model == "coder"


def test_the_production_guide_with_redis_and_two_workers(engine, redis, tmp_path):
    replacements = in_place_of_vllm(engine) | {"redis://127.0.0.1:6379": redis.url}
    guide = Walkthrough("docs/guides/production.md", tmp_path, replacements)
    cachewall("init", tmp_path)
    guide.write("cachewall.yaml")
    assert "warning" not in guide.run("cachewall check")
    with guide.serving("cachewall serve"):
        eventually(lambda: 'worker="1"' in guide.run("/metrics"))
        guide.run("/readyz")


def test_the_production_guides_alerts_are_valid_without_helm(tmp_path):
    promtool = program("promtool", "apt install prometheus")
    shutil.copy(ROOT / "charts/cachewall/alerts.yaml", tmp_path)
    Walkthrough("docs/guides/production.md", tmp_path).run("cachewall-alerts.yaml")
    subprocess.run([promtool, "check", "rules", tmp_path / "cachewall-alerts.yaml"], check=True)


def test_the_production_guides_values_render(tmp_path):
    program("helm", "brew install helm, or micromamba install -c conda-forge kubernetes-helm")
    guide = Walkthrough("docs/guides/production.md", tmp_path)
    guide.write("values.yaml")
    replaced = {"upgrade --install": "template", "values.yaml": tmp_path / "values.yaml"}
    rendered = run_example(guide.step("sh", "helm upgrade"), replaced, cwd=ROOT)
    kinds = {resource["kind"] for resource in yaml.safe_load_all(rendered) if resource}
    assert {"Deployment", "StatefulSet", "PrometheusRule"} <= kinds


def test_the_guide_to_running_tenants_with_two_workers(engine, redis, tmp_path):
    replacements = in_place_of_vllm(engine) | {"redis://127.0.0.1:6379": redis.url}
    guide = Walkthrough("docs/guides/saas.md", tmp_path, replacements)
    cachewall("init", tmp_path)
    guide.write("cachewall.yaml")
    with guide.serving("cachewall serve"):
        guide.run("cachewall probe")
        lines = guide.run("signs a tenant up").splitlines()
        assert re.fullmatch(r"\d+ requests were served, and then: 429", lines[0])
        assert lines[1:3] == ["after revocation: 401", "wrote initech.html"]
        served = int(lines[0].split()[0])
        assert "initech,chat,demo," + str(served) in guide.run("--by tag")
    evidence = json.loads(cachewall("evidence", "initech", "--json", "-c", tmp_path / "cachewall.yaml").stdout)
    assert evidence["requests"]["proven"] == served > 1
    assert f"Your {served} requests" in (tmp_path / "initech.html").read_text()
