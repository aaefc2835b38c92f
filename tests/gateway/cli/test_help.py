"""What `--help` shows a new user."""

import re
from importlib.metadata import version

import pytest

from tests.support.in_process import cachewall_in_process
from tests.support.servers import cachewall

OPTIONS = {
    "init": "",
    "up": "--dir --port",
    "serve": "--config --workers --log-level",
    "usage": "--config --since --until --tenant --model --by --requests --json --csv",
    "exposure": "--config --since --until --json",
    "check": "--config --tenant --json",
    "probe": "--config --json --intrusive",
    "incidents": "--config --since --until --state --json --csv",
    "acknowledge": "--config --note",
    "resolve": "--config --note",
    "served": "--config --since --until --json --csv",
    "quarantine": "--config --reason --json",
    "release": "--config --lift-cap --force",
    "erase": "--config --removed --json",
    "audit": "--base-url --model --api-key --other-api-key --other-base-url --other-model --api --api-version --n "
    "--workers --trials --samples --alpha --prompt-tokens --warm-sends --context-tokens --system --tools --from "
    "--budget-tokens --yes --json --report",
    "evidence": "--config --since --until --html --json",
    "import": "--dir",
    "tenant add": "--config --profile --model --cost-per-day --cost-per-month --policy --replace",
    "tenant list": "--config --json --csv",
    "tenant show": "--config --json",
    "tenant enable": "--config",
    "tenant disable": "--config",
    "tenant remove": "--config",
    "tenant log": "--config --json --csv",
    "tenant export": "--config",
    "tenant import": "--config --replace",
    "key add": "--config --name --expires --json",
    "key list": "--config --json --csv",
    "key revoke": "--config --name",
}


def options_in(help_text):
    """Return the long options that a help lists, and check that each is described and shows no Python type."""
    _, _, section = help_text.partition("\nOptions:\n")
    assert not re.search(r"<(bool|str|path|int|float)\b", section)
    entries = re.split(r"^  (?:-\w, )?(?=--)", section, flags=re.MULTILINE)[1:]
    assert all(re.search(r"\s\s[A-Z].*\.", entry, re.DOTALL) for entry in entries)
    return [entry.split()[0] for entry in entries]


def test_every_command_is_listed_with_a_whole_sentence(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    done = cachewall_in_process("--help")
    _, _, commands = done.stdout.partition("\nCommands:\n")
    listed = re.findall(r"^  ([a-z]+) +[A-Z].*[^.]\.$", commands, re.MULTILINE)
    assert set(listed) == {"backend", *(command.split()[0] for command in OPTIONS)}


@pytest.mark.parametrize("command", OPTIONS)
def test_a_commands_help_describes_each_of_its_options(command):
    done = cachewall_in_process(*command.split(), "--help")
    assert done.returncode == 0
    assert options_in(done.stdout) == [*OPTIONS[command].split(), "--help"]


def test_the_version_is_that_of_the_installed_package():
    assert cachewall("--version").stdout == f"cachewall {version('cachewall')}\n"


def test_the_backends_help_reads_the_same_way():
    done = cachewall("backend", "--help")
    assert done.stdout.startswith("Usage: cachewall backend ")
    assert {"--model", "--port", "--kv-tokens"} < set(options_in(done.stdout))


def test_the_help_loads_nothing_slow(monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imported = set(re.findall(r"\| +(\w+)$", cachewall("--help").stderr, re.MULTILINE))
    assert "typer" in imported
    assert imported.isdisjoint({"httpx", "scipy", "uvicorn", "opentelemetry", "redis"})
