"""`cachewall import litellm`."""

from decimal import Decimal

import pytest

from cachewall.config.load import load_config
from tests.support.deployment import Deployment
from tests.support.in_process import cachewall_in_process
from tests.support.managed import call

CONFIG = """\
model_list:
  - model_name: smart
    litellm_params:
      model: azure/my-deployment
      api_base: https://one.example.com/openai/deployments/my-deployment
      api_version: 2024-10-21
      api_key: os.environ/AZURE_KEY
      input_cost_per_token: 0.0000025
      output_cost_per_token: 1e-5
      temperature: 0.2
  - model_name: smart
    litellm_params: {model: gpt-4o, api_key: sk-written-in-the-file, timeout: 90}
    model_info: {input_cost_per_token: 2.5e-6, max_input_tokens: 128000}
  - model_name: local
    litellm_params: &local {model: hosted_vllm/org/small, api_base: "http://127.0.0.1:9/v1", input_cost_per_token: 0}
  - model_name: local
    litellm_params: {<<: *local, api_base: os.environ/SECOND_URL}
  - model_name: claude
    litellm_params: {model: anthropic/claude-sonnet-4-5, litellm_credential_name: main, input_cost_per_token: 3e-6}
  - model_name: titan
    litellm_params: {model: bedrock/amazon.titan, aws_secret_access_key: aws-secret-in-the-file}
  - model_name: "*"
    litellm_params: {model: "openai/*"}
credential_list:
  - credential_name: main
    credential_values: {api_key: os.environ/CLAUDE_KEY}
environment_variables:
  CLAUDE_KEY: sk-ant-defined-in-the-file
litellm_settings:
  num_retries: 3
  fallbacks: [{smart: [claude, titan]}]
  default_fallbacks: [local]
  default_key_generate_params: {max_budget: 25, budget_duration: 1mo, rpm_limit: 600}
  success_callback: [langfuse]
router_settings:
  model_group_alias: {gpt-4: smart}
general_settings:
  master_key: sk-master-in-the-file
"""


@pytest.fixture
def run_import(tmp_path, monkeypatch):
    monkeypatch.setenv("AZURE_KEY", "azure-key-in-the-environment")
    monkeypatch.setenv("SECOND_URL", "http://127.0.0.1:8/v1/")
    monkeypatch.chdir(tmp_path)

    def run(text, status=0, **saving):
        (tmp_path / "config.yaml").write_text(text, **saving)
        done = cachewall_in_process("import", "litellm", "config.yaml", "--dir", "out")
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize("saving", [{}, {"encoding": "utf-16", "newline": "\r\n"}], ids=["clean", "from Windows"])
def test_models_keys_fallbacks_limits_and_prices_carry_over(run_import, tmp_path, saving):
    run_import(CONFIG, **saving)
    assert cachewall_in_process("check", "-c", "out/cachewall.yaml").returncode == 0
    config = load_config(tmp_path / "out/cachewall.yaml")
    models, upstreams = config.settings.models, config.settings.upstreams
    assert {name: (model.upstream, model.name, model.fallbacks) for name, model in models.items()} == {
        "smart": ("azure", "my-deployment", ("smart-2", "claude")),
        "smart-2": ("openai", "gpt-4o", ()),
        "local": ("vllm", "org/small", ()),
        "claude": ("anthropic", "claude-sonnet-4-5", ("local",)),
        "gpt-4": ("azure", "my-deployment", ("smart-2", "claude")),
    }
    assert {
        name: ([each.url for each in one.urls], one.api_key and one.api_key.value) for name, one in upstreams.items()
    } == {
        "azure": (["https://one.example.com"], "azure-key-in-the-environment"),
        "openai": (["https://api.openai.com/v1"], "sk-written-in-the-file"),
        "vllm": (["http://127.0.0.1:9/v1", "http://127.0.0.1:8/v1"], None),
        "anthropic": (["https://api.anthropic.com"], "sk-ant-defined-in-the-file"),
    }
    assert (models["smart"].prices.input, models["smart"].prices.output) == (Decimal("2.5"), 10)
    assert (upstreams["azure"].api_version, upstreams["azure"].retries) == ("2024-10-21", 3)
    assert (upstreams["openai"].timeouts.total_seconds, models["smart-2"].context_tokens) == (90, 128000)
    limits = config.policies["default"].limits
    assert (limits.cost_per_month, limits.requests_per_minute) == (25, 600)


def test_what_is_left_is_listed_by_line_and_no_secret_is_shown_or_readable(run_import, tmp_path):
    said = run_import(CONFIG)
    left, _, changed = said.partition("Carried over with a difference:")
    assert [line.split(": ")[:2] for line in map(str.strip, left.splitlines()[1:])] == [
        ["config.yaml:10", "model_list[0].litellm_params.temperature"],
        ["config.yaml:20", "model_list[5]"],
        ["config.yaml:22", "model_list[6]"],
        ["config.yaml:31", "litellm_settings.fallbacks[0].smart[1]"],
        ["config.yaml:34", "litellm_settings.success_callback"],
        ["config.yaml:38", "general_settings.master_key"],
    ]
    assert "config.yaml:11: model_list[1].model_name: is now the model smart-2" in changed
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    readable = [path.read_text() for path in files if path.stat().st_mode & 0o077]
    assert readable and not [text for text in (said, *readable) if "in-the-file" in text]
    assert not [path for path in files if "in-the-environment" in path.read_text()]
    assert "nothing was written" in run_import(CONFIG, status=2)


@pytest.mark.parametrize(
    ("more", "limits", "said"),
    [
        ("    rpm: 60\n    tpm: 9000\n", {"requests_per_minute": 60, "tokens_per_minute": 9000}, "over all models"),
        ("    rpm: lots\n", {"requests_per_minute": None}, "config.yaml:4: model_list[0].rpm"),
        ("litellm_settings: {max_budget: 5, budget_duration: 1d}\n", {"cost_per_day": None}, "needs `prices`"),
        ("litellm_settings: {max_budget: 5, budget_duration: 7d}\n", {"cost_per_day": None}, "a day or a month"),
    ],
)
def test_a_limit_is_carried_or_named(run_import, tmp_path, more, limits, said):
    assert said in run_import("model_list:\n  - model_name: m\n    litellm_params: {model: ollama/llama3}\n" + more)
    assert vars(load_config(tmp_path / "out/cachewall.yaml").policies["default"].limits).items() >= limits.items()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "is empty"),
        ("- a\n", "expected `key: value`"),
        ("model_list: [", "not valid YAML"),
        ("model_list: [5, {model_name: [x]}]", "has no model"),
        ("include: [missing.yaml]", "missing.yaml: cannot be read"),
        (
            "model_list: [{model_name: m, litellm_params: {model: azure/m, api_base: os.environ/UNSET}}]",
            "UNSET is not set",
        ),
    ],
)
def test_a_file_with_nothing_to_import_writes_nothing(run_import, tmp_path, text, said):
    assert said in run_import(text, status=2)
    assert not (tmp_path / "out").exists()


def test_the_result_serves_a_request(run_import, tmp_path, upstream, labelled_probes):
    parameters = f"{{model: openai/served, api_base: '{upstream.url}', api_key: the-upstreams-key}}"
    (tmp_path / "models.yaml").write_text(f"model_list: [{{model_name: chat, litellm_params: {parameters}}}]")
    run_import("include: [models.yaml]")
    deployment = Deployment(tmp_path / "unused", upstream.url)
    deployment.path = tmp_path / "out/cachewall.yaml"
    deployment.path.write_text(
        deployment.path.read_text().replace(
            "name: served", "name: served\n    deadlines: {tokens: 99999, seconds: 0.01}"
        )
    )
    with deployment.running() as gateway:
        assert call(gateway, (tmp_path / "out/secrets/default.key").read_text().strip()).status_code == 200
    assert (upstream.seen[0].body["model"], upstream.seen[0].headers["authorization"]) == (
        "served",
        "Bearer the-upstreams-key",
    )


def test_models_on_the_clouds_carry_over_with_their_way_to_sign_in(run_import, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDFORTESTS")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    (tmp_path / "google.json").write_text('{"type": "service_account"}')
    said = run_import("""\
model_list:
  - model_name: profile
    litellm_params: {model: bedrock/converse/us.anthropic.claude-x, aws_region_name: us-west-2, aws_profile_name: prod}
  - model_name: keys
    litellm_params: {model: bedrock/anthropic.claude-x, aws_region_name: eu-west-1, aws_access_key_id: AKID-in-the-file}
  - model_name: file
    litellm_params:
      {model: vertex_ai/gemini-2.5-pro, vertex_project: acme, vertex_location: global, vertex_credentials: google.json}
  - model_name: pod
    litellm_params: {model: vertex_ai/claude-x@1, vertex_project: acme, vertex_location: us-east5}
  - model_name: nowhere
    litellm_params: {model: vertex_ai/gemini-2.5-pro, vertex_project: acme}
  - model_name: vectors
    litellm_params: {model: vertex_ai/text-embedding-005, vertex_project: acme, vertex_location: global}
    model_info: {mode: embedding}
  - model_name: ear
    litellm_params: {model: openai/whisper, api_base: "http://127.0.0.1:9/v1"}
    model_info: {mode: audio_transcription}
""")
    settings = load_config(tmp_path / "out/cachewall.yaml").settings
    upstreams = {name: settings.upstreams[model.upstream] for name, model in settings.models.items()}
    assert {name: upstream.urls[0].url for name, upstream in upstreams.items()} == {
        "profile": "https://bedrock-runtime.us-west-2.amazonaws.com",
        "keys": "https://bedrock-runtime.eu-west-1.amazonaws.com",
        "file": "https://aiplatform.googleapis.com/v1/projects/acme/locations/global",
        "pod": "https://us-east5-aiplatform.googleapis.com/v1/projects/acme/locations/us-east5",
        "ear": "http://127.0.0.1:9/v1",
    }
    assert (settings.models["profile"].name, upstreams["profile"].aws.profile) == ("us.anthropic.claude-x", "prod")
    assert (upstreams["keys"].aws.source, upstreams["pod"].google.source) == ("environment", "metadata")
    assert upstreams["file"].google.file.path == tmp_path / "google.json"
    assert settings.models["ear"].dialects == ("transcriptions",)
    for remark in ("the variable AWS_ACCESS_KEY_ID", "as the machine or pod", "`vertex_location`", "no embeddings"):
        assert remark in said
    assert "in-the-file" not in said
