"""Loading a configuration: what is accepted, and how mistakes are reported."""

import shutil
from pathlib import Path

import pytest

from cachewall.config.load import load_config
from cachewall.config.problems import ConfigError
from tests.support.deployment import Deployment

HASH = "sha256:" + "ab" * 32
POLICY = f"""\
tenant: acme
api_keys: ["{HASH}"]
models: [chat]
timing: always
limits:
  tokens_per_minute: 1000000
"""


@pytest.fixture
def deployment(tmp_path):
    return Deployment(tmp_path, "http://127.0.0.1:9/v1", tenants={})


def load_with_policy(deployment, text, name="acme.yaml"):
    """Add a file, given as text or as bytes, to the policies, and load the whole configuration."""
    if isinstance(text, str):
        text = text.encode()
    (deployment.folder / "policies" / name).write_bytes(text)
    return load_config(deployment.path)


def policy_of(deployment, text):
    [policy] = load_with_policy(deployment, text).policies.values()
    return policy


SAME_POLICY = {
    "bom": b"\xef\xbb\xbf" + POLICY.encode(),
    "crlf": POLICY.replace("\n", "\r\n"),
    "utf-16": POLICY.encode("utf-16"),
    "utf-16 without a bom": POLICY.encode("utf-16-be"),
    "document markers": f"---\n{POLICY}...\n---\n",
    "anchors": POLICY.replace("  tokens_per_minute: 1000000", "  <<: &big {tokens_per_minute: 1000000}"),
    "exponent": POLICY.replace("1000000", "1e+06"),
    "underscores": POLICY.replace("1000000", "1_000_000"),
    "quoted number": POLICY.replace("1000000", '"1000000"'),
    "capitals": POLICY.replace("always", "Always").replace("abab", "ABAB"),
    "one string for a list": POLICY.replace("[chat]", "chat"),
    "empty sections": POLICY + "cache:\nredact: null\n",
}


@pytest.mark.parametrize("form", SAME_POLICY)
def test_a_file_reads_the_same_however_it_was_saved(deployment, form):
    expected = policy_of(deployment, POLICY)
    assert (expected.timing, expected.limits.tokens_per_minute) == ("always", 1_000_000)
    assert policy_of(deployment, SAME_POLICY[form]) == expected


def test_yml_files_are_read_hidden_ones_skipped_and_strays_named(deployment):
    load_with_policy(deployment, "not: [yaml", ".acme.yaml.swp")
    load_with_policy(deployment, "tenant: lost", "lost.yaml.txt")
    config = load_with_policy(deployment, POLICY, "acme.YML")
    assert list(config.policies) == ["acme"]
    assert any("lost.yaml.txt is not read" in warning for warning in config.warnings)


@pytest.mark.parametrize("name", ["off", "no", "0123", "2024-10-21", "1e3"])
def test_text_stays_as_typed(deployment, name):
    assert policy_of(deployment, f"tenant: {name}").tenant == name


def test_a_name_in_full_width_letters_gets_a_warning(deployment):
    (deployment.folder / "policies/wide.yaml").write_text("tenant: \uff41\uff43\uff4d\uff45\n")
    assert any("not the tenant acme" in warning for warning in load_config(deployment.path).warnings)


def test_false_means_off(deployment):
    policy = policy_of(deployment, "tenant: a\ntiming: false\ncanaries: off")
    assert (policy.timing, policy.canaries) == ("off", "off")


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 40))
MISTAKES = [
    ("tenant: a\ntimming: always", "acme.yaml:2: timming: unknown key; did you mean 'timing'?"),
    ("tenant: a\ncache:\n  scope: tennant", ":3: cache.scope: 'tennant' is not a valid value; did you mean 'tenant'?"),
    ("tenant: a\ntiming: auto\ntiming: off", ":3: duplicate key 'timing', first on line 2"),
    ("tenant: a\nmodels:\n  - chat\n  - chatt", ":4: models[1]: there is no model 'chatt'; did you mean 'chat'?"),
    ("tenant: a\nmodels:\n#  - chat", ":2: models: has no value"),
    ("tenant: a\nmodels: chat, other", "write a list as [a, b]"),
    ("tenant: a\nprofile: strikt", "did you mean 'strict'?"),
    ("timing: auto", "'tenant' is required"),
    ("tenant:a", "is a space missing after a colon?"),
    ("tenant: a\nlimits: {concurrency: 0}", "not a whole number from 1"),
    ("tenant: a\nlimits: {concurrency: 1.5}", "not a whole number"),
    ("tenant: a\nlimits: {concurrency: 1.000}", "a fraction or thousands"),
    ("tenant: a\nlimits:\n  concurrency: 1,000", "not a plain number"),
    ("tenant: a\ncache: {scope: group}", "go together"),
    ("tenant: a\ncache: {group: friends}", "go together"),
    ("tenant: a\nredact: {patterns: ['(?<=a)b']}", "not an RE2 pattern"),
    ("tenant: a\ncredentials: {pool: {dedicated: true}}", "own api_key, urls or both"),
    ("version: 2\ntenant: a", "this release reads version 1"),
    ("tenant: a\n---\ntenant: b", ":3: a second YAML document"),
    ("tenant: a\ncache:\n\tscope: user", "a tab"),
    ("```yaml\ntenant: a\n```\n", "code fence"),
    ("tenant: a\nlimits: {concurrency: 1,200}", "a comma ends a value"),
    ("tenant: \u201ca\u201d", "typographic quote"),
    ("tenant: caf\xe9".encode("latin-1"), "save it as UTF-8"),
    ("tenant: !!python/object/apply:os.getcwd []", "expected a single value"),
    ("tenant: &a [*a]", "no anchor"),
    ("tenant: " + "[" * 40 + "]" * 40, "nested more than"),
    (ALIAS_BOMB, "once its aliases are written out"),
    ("# nothing", "is empty"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_is_named_with_its_place(deployment, text, message):
    with pytest.raises(ConfigError) as error:
        load_with_policy(deployment, text)
    assert message in str(error.value)


@pytest.mark.parametrize("line", ["api_keys: [cw_sEcReT]", "credentials: {pool: {api_key: sEcReT}}"])
def test_a_credential_in_the_wrong_place_is_not_repeated(deployment, line):
    with pytest.raises(ConfigError) as error:
        load_with_policy(deployment, f"tenant: a\n{line}")
    assert "sEcReT" not in str(error.value)


def test_one_key_in_two_tenants_and_one_tenant_in_two_files_are_errors(deployment):
    load_with_policy(deployment, POLICY)
    with pytest.raises(ConfigError, match=r"b.yaml:2: api_keys\[0\]: the same key is in .*acme.yaml"):
        load_with_policy(deployment, POLICY.replace("acme", "b"), "b.yaml")
    with pytest.raises(ConfigError, match="already has a policy"):
        load_with_policy(deployment, "tenant: acme", "b.yaml")


def test_a_policy_overrides_its_profile_key_by_key(deployment):
    deployment.write_settings(
        profiles={"gold": {"profile": "strict", "limits": {"concurrency": 9, "tokens_per_minute": 5}}}
    )
    policy = policy_of(
        deployment, "tenant: a\nprofile: gold\nredact: {action: refuse}\nlimits: {tokens_per_minute: null}"
    )
    assert (policy.timing, policy.redact.detect, policy.redact.action) == ("always", ("secrets", "cards"), "refuse")
    assert (policy.limits.concurrency, policy.limits.tokens_per_minute) == (9, None)


def test_timing_off_is_refused_beside_a_strict_tenant_unless_the_account_is_dedicated(deployment):
    deployment.write_policy("wary", profile="strict", timing="always")
    template = "tenant: a\ntiming: off\ncredentials: {pool: {api_key: {file: ../upstream.key}, dedicated: %s}}"
    with pytest.raises(ConfigError, match="cannot be off: the upstream pool is shared with wary"):
        load_with_policy(deployment, template % "false")
    assert any("timing: off" in warning for warning in load_with_policy(deployment, template % "true").warnings)


POOL = {"kind": "vllm", "urls": ["http://127.0.0.1:9/v1"]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"secret": {"env": "CACHEWALL_TEST_UNSET"}}, "'CACHEWALL_TEST_UNSET' is not set"),
        ({"secret": {"file": "upstream.key"}}, "needs 32 or more"),
        ({"secret": {"file": "absent"}}, "No such file"),
        ({"policies": "absent"}, "cannot list the folder"),
        ({"listen": "http://localhost:80"}, "is not HOST:PORT"),
        ({"models": {"chat": {"upstream": "pol"}}}, "did you mean 'pool'?"),
        ({"models": {"chat": {"upstream": "pool", "fallbacks": "chat"}}}, "no other model 'chat'"),
        ({"upstreams": {"pool": POOL | {"kind": "vlm"}}}, "did you mean 'vllm'?"),
        ({"upstreams": {"pool": POOL | {"urls": "localhost:8000"}}}, "starts with http://"),
        ({"upstreams": {"pool": POOL | {"allow_fields": ["cache_salt"]}}}, "sets the cache partition"),
        ({"upstreams": {"pool": POOL | {"allow_fields": ["return_meta_info"]}}}, "switches on cache signals"),
        ({"profiles": {"strict": {}}}, "cannot be redefined"),
        ({"profiles": {"x": {"profile": "y"}, "y": {"profile": "x"}}}, "in a circle"),
        ({"issuers": [{"issuer": "https://id.example", "audience": "x"}]}, "'tenants' is required"),
    ],
)
def test_a_mistake_in_the_settings_is_named(deployment, change, message):
    deployment.write_settings(**change)
    with pytest.raises(ConfigError) as error:
        load_config(deployment.path)
    assert message in str(error.value)


def test_the_example_policies_load(deployment):
    examples = Path(__file__).parents[3] / "policies"
    shutil.copytree(examples, deployment.folder / "policies", dirs_exist_ok=True)
    example_count = len(list(examples.glob("*.yaml")))
    assert example_count > 0
    assert len(load_config(deployment.path).policies) == example_count
