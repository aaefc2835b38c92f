import shutil
from pathlib import Path

import pytest

from cachewall.config.load import load_config
from cachewall.config.problems import ConfigError
from tests.support.deployment import Deployment

HASH = "sha256:" + "ab" * 32
PLAIN = f"""\
tenant: acme
api_keys: ["{HASH}"]
models: [chat]
timing: always
limits:
  tokens_per_minute: 1000000
"""


@pytest.fixture
def site(tmp_path):
    return Deployment(tmp_path, "http://127.0.0.1:9/v1", tenants={})


def load(site, text, name="acme.yaml"):
    (site.folder / "policies" / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(site.path)


def policy_of(site, text):
    [policy] = load(site, text).policies.values()
    return policy


SAVED = {
    "bom": b"\xef\xbb\xbf" + PLAIN.encode(),
    "crlf": PLAIN.replace("\n", "\r\n"),
    "utf-16": PLAIN.encode("utf-16"),
    "utf-16 without a bom": PLAIN.encode("utf-16-be"),
    "document markers": f"---\n{PLAIN}...\n---\n",
    "anchors": PLAIN.replace("  tokens_per_minute: 1000000", "  <<: &big {tokens_per_minute: 1000000}"),
    "exponent": PLAIN.replace("1000000", "1e+06"),
    "underscores": PLAIN.replace("1000000", "1_000_000"),
    "quoted number": PLAIN.replace("1000000", '"1000000"'),
    "capitals": PLAIN.replace("always", "Always").replace("abab", "ABAB"),
    "one string for a list": PLAIN.replace("[chat]", "chat"),
    "empty sections": PLAIN + "cache:\nredact: null\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(site, form):
    expected = policy_of(site, PLAIN)
    assert (expected.timing, expected.limits.tokens_per_minute) == ("always", 1_000_000)
    assert policy_of(site, SAVED[form]) == expected


def test_yml_files_are_read_hidden_ones_skipped_and_strays_named(site):
    load(site, "not: [yaml", ".acme.yaml.swp")
    load(site, "tenant: lost", "lost.yaml.txt")
    config = load(site, PLAIN, "acme.YML")
    assert list(config.policies) == ["acme"]
    assert any("lost.yaml.txt is not read" in warning for warning in config.warnings)


@pytest.mark.parametrize("name", ["off", "no", "0123", "2024-10-21", "1e3"])
def test_text_stays_as_typed(site, name):
    assert policy_of(site, f"tenant: {name}").tenant == name


def test_false_means_off(site):
    policy = policy_of(site, "tenant: a\ntiming: false\ncanaries: off")
    assert (policy.timing, policy.canaries) == ("off", "off")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 40))
WRONG = [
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
    ("tenant: \u201ca\u201d", "typographic quote"),
    ("tenant: caf\xe9".encode("latin-1"), "save it as UTF-8"),
    ("tenant: !!python/object/apply:os.getcwd []", "expected a single value"),
    ("tenant: &a [*a]", "no anchor"),
    ("tenant: " + "[" * 40 + "]" * 40, "nested more than"),
    (BOMB, "once its aliases are written out"),
    ("# nothing", "is empty"),
]


@pytest.mark.parametrize(("text", "message"), WRONG, ids=[message for _, message in WRONG])
def test_a_mistake_is_named_with_its_place(site, text, message):
    with pytest.raises(ConfigError) as error:
        load(site, text)
    assert message in str(error.value)


@pytest.mark.parametrize("line", ["api_keys: [cw_sEcReT]", "credentials: {pool: {api_key: sEcReT}}"])
def test_a_credential_in_the_wrong_place_is_not_repeated(site, line):
    with pytest.raises(ConfigError) as error:
        load(site, f"tenant: a\n{line}")
    assert "sEcReT" not in str(error.value)


def test_one_key_in_two_tenants_and_one_tenant_in_two_files_are_errors(site):
    load(site, PLAIN)
    with pytest.raises(ConfigError, match=r"b.yaml:2: api_keys\[0\]: the same key is in .*acme.yaml"):
        load(site, PLAIN.replace("acme", "b"), "b.yaml")
    with pytest.raises(ConfigError, match="already has a policy"):
        load(site, "tenant: acme", "b.yaml")


def test_a_policy_overrides_its_profile_key_by_key(site):
    site.write_settings(profiles={"gold": {"profile": "strict", "limits": {"concurrency": 9, "tokens_per_minute": 5}}})
    policy = policy_of(site, "tenant: a\nprofile: gold\nredact: {action: refuse}\nlimits: {tokens_per_minute: null}")
    assert (policy.timing, policy.redact.detect, policy.redact.action) == ("always", ("secrets", "cards"), "refuse")
    assert (policy.limits.concurrency, policy.limits.tokens_per_minute) == (9, None)


def test_timing_off_is_refused_beside_a_strict_tenant_unless_the_account_is_dedicated(site):
    site.write_policy("wary", profile="strict", timing="always")
    own = "tenant: a\ntiming: off\ncredentials: {pool: {api_key: {file: ../upstream.key}, dedicated: %s}}"
    with pytest.raises(ConfigError, match="cannot be off: the upstream pool is shared with wary"):
        load(site, own % "false")
    assert any("timing: off" in warning for warning in load(site, own % "true").warnings)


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
def test_a_mistake_in_the_settings_is_named(site, change, message):
    site.write_settings(**change)
    with pytest.raises(ConfigError) as error:
        load_config(site.path)
    assert message in str(error.value)


def test_the_example_policies_load(site):
    examples = Path(__file__).parents[3] / "policies"
    shutil.copytree(examples, site.folder / "policies", dirs_exist_ok=True)
    assert len(load_config(site.path).policies) == len(list(examples.glob("*.yaml"))) > 0
