"""Declaring a public prefix, in files as editors save them, and the profile `observe`."""

import json

import pytest

from cachewall.config.load import load_config
from cachewall.config.problems import ConfigError
from cachewall.dialects.base import SystemText
from cachewall.dialects.public.declared import prefixes_of
from cachewall.dialects.public.matching import Match, find_prefix
from tests.support.public import DECLARED, declaring, tools_in
from tests.support.requests import MARKABLE

URL = "http://127.0.0.1:9/v1"
TEXT = DECLARED + "\nGrüße"


def load(write, system=None, tools=None, **options):
    settings = declaring({"file": "system.txt"})
    if tools is not None:
        settings["models"]["chat"]["public_prefixes"]["support"]["tools"] = {"file": "tools.json"}
    deployment = write(URL, settings=settings, **options)
    (deployment.folder / "system.txt").write_bytes(system or TEXT.encode())
    (deployment.folder / "tools.json").write_bytes(tools or b"")
    return load_config(deployment.path)


def prefixes(config):
    return prefixes_of(config.settings.models["chat"].public_prefixes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_files_give_the_same_prefix_however_they_are_saved(write, encoding, line_end):
    def saved(text):
        return (text + "\n\n").replace("\n", line_end).encode(encoding)

    tools = json.dumps(tools_in("chat"), indent=2)
    assert prefixes(load(write, saved(TEXT), saved(tools))) == prefixes(load(write, TEXT.encode(), tools.encode()))


@pytest.mark.parametrize("declared_in", MARKABLE)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_tools_of_any_dialect_match_in_every_dialect(write, declared_in, line_end):
    declared = prefixes(load(write, tools=json.dumps(tools_in(declared_in)).encode()))
    system = SystemText({"system": TEXT.replace("\n", line_end) + " Own."}, "system", "text")
    for dialect in MARKABLE:
        found = find_prefix(declared, system, tools_in(dialect))
        assert isinstance(found, Match) and found.rest == " Own."


@pytest.mark.parametrize(
    ("system", "tools", "message"),
    [
        (b" \n", None, "system.txt is empty"),
        ("Grüße".encode("latin-1"), None, "save it as UTF-8"),
        (b"Text", b'[{"name": "a"},]', "tools.json is not JSON: .* on line 1"),
        (b"Text", b'{"tools": []}', "must be a JSON list"),
        (b"Text", b'[{"description": "a"}]', "no `type` or `name` in its tool number 1"),
        (b"Text", b'[{"name": "a", "name": "b"}]', "twice"),
    ],
)
def test_a_wrong_file_is_named_with_the_cause(write, system, tools, message):
    with pytest.raises(ConfigError, match=message):
        load(write, system, tools)


def test_a_prefix_that_is_shorter_than_the_kind_caches_gets_a_warning(write):
    assert not load(write, kind="vllm").warnings
    [warning] = load(write, kind="openai").warnings
    assert "support of chat" in warning and "shorter than 1024" in warning


def test_an_operators_own_profile_named_observe_wins(write):
    tenants = {"a": {"profile": "observe"}}
    assert load_config(write(URL, tenants=tenants).path).policies["a"].is_observed
    own = {"profiles": {"observe": {"limits": {"concurrency": 3}}}}
    policy = load_config(write(URL, tenants=tenants, settings=own).path).policies["a"]
    assert (policy.is_observed, policy.cache.partition, policy.limits.concurrency) == (False, "auto", 3)
