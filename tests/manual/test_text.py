"""What the manual's text shows or names is real: its YAML, commands, messages and links."""

import ast
import os
import re

import pytest
import yaml

from cachewall.config.load import load_config
from tests.support.manual import PAGES, ROOT, examples, with_example_hash
from tests.support.network import Authority
from tests.support.servers import cachewall


def name_of(page):
    return str(page.relative_to(ROOT))


def gateway_yaml_examples():
    """Yield every YAML example but the chart's values, which `test_guides.py` renders."""
    for page in PAGES:
        for text in examples(page, "yaml"):
            if not text.startswith("# values.yaml"):
                yield pytest.param(text, id=name_of(page))


def anchors_of(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose.lower(), re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def strings_in_the_gateway():
    strings = []
    for path in (ROOT / "gateway").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                strings.append(node.value)
    return strings


@pytest.mark.parametrize("text", list(gateway_yaml_examples()))
def test_each_yaml_example_loads_in_its_place(text, tmp_path, monkeypatch):
    for name in ("CACHEWALL_SECRET", "POOL_KEY", "WEBHOOK_SECRET"):
        monkeypatch.setenv(name, name * 4)
    monkeypatch.setenv("REDIS_URL", "redis://127.0.0.1:9")
    (tmp_path / "secrets").mkdir()
    for name in re.findall(r"\{file: (secrets/[\w.]+)\}", text):
        (tmp_path / name).write_text(name * 4)
    (tmp_path / "certs").mkdir()
    Authority(tmp_path / "certs", "corp").issue("gateway")
    (tmp_path / "prompts").mkdir()
    for name in re.findall(r"\{file: (prompts/[\w.-]+)\}", text):
        (tmp_path / name).write_text("[]")  # It does as a text, and as a list of tools.

    settings = yaml.safe_load(examples("docs/configuration.md", "yaml")[0])
    policy = {"tenant": "acme"}
    example = yaml.safe_load(with_example_hash(text))
    if text.startswith("# cachewall.yaml"):
        settings = example
    elif "tenant" in example:
        policy = example
    elif "deadlines" in example:
        settings["models"]["chat"].update(example)
    else:
        settings.update(example)

    (tmp_path / "policies").mkdir()
    (tmp_path / "policies/tenant.yaml").write_text(yaml.safe_dump(policy))
    (tmp_path / "cachewall.yaml").write_text(yaml.safe_dump(settings))
    assert list(load_config(tmp_path / "cachewall.yaml").policies) == [policy["tenant"]]


def test_every_command_and_option_in_the_text_exists():
    text = "\n".join(page.read_text() for page in PAGES)
    options_by_command = {}
    for command, rest in re.findall(r"`cachewall ((?:(?:audit|tenant|key) (?=[a-z]))?[a-z]+)([^`]*)`", text):
        options_by_command.setdefault(command, set()).update(re.findall(r"--[a-z-]+", rest))
    assert len(options_by_command) > 8
    for command, options in options_by_command.items():
        done = cachewall(*command.split(), "--help", env=os.environ | {"COLUMNS": "200"})
        assert done.returncode == 0, command
        assert options <= set(re.findall(r"--[a-z-]+", done.stdout)), command


def test_every_make_target_and_module_in_the_text_exists():
    text = "\n".join(page.read_text() for page in PAGES)
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"`make ([\w-]+)", text)) <= set(targets)
    for module in re.findall(r"python -m ((?:benchmarks|tests)[\w.]+)", text):
        assert list(ROOT.glob(module.replace(".", "/") + "*")), module


def test_the_reasons_that_troubleshooting_explains_are_the_gateways_own_words():
    """A word in capitals stands for a part that varies, so the text on each side of it is looked up alone."""
    page = (ROOT / "docs/troubleshooting.md").read_text()
    sections = page.partition("## Why is this route broken?")[0]
    messages = re.findall(r"^\| ``?([a-zA-Z].*? .*?) ?``? \|", sections, re.M)
    assert len(messages) > 30
    source = "\n".join(strings_in_the_gateway())
    for message in messages:
        for part in re.split(r"\b(?:MECHANISM|SHAPE|EVIDENCE|LAYOUT|PART|CAUSE|DETAIL|STATUS|404|429)\b", message):
            assert part.strip(" ;") in source, message


def test_the_production_guide_explains_every_alert():
    alerts = re.findall(r"alert: (\w+)", (ROOT / "charts/cachewall/alerts.yaml").read_text())
    explained = re.findall(r"^\| `(Cachewall\w+)`", (ROOT / "docs/guides/production.md").read_text(), re.M)
    assert sorted(explained) == sorted(alerts)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in anchors_of(target)


def test_the_index_links_to_every_page():
    docs = ROOT / "docs"
    linked = set(re.findall(r"\]\(([^)#]*\.md)", (docs / "README.md").read_text()))
    pages = {str(page.relative_to(docs)) for page in docs.rglob("*.md")}
    assert pages - linked == {"README.md"}
