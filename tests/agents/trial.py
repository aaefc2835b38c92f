"""`make agents`: real clients finish a task with tools, directly and then through the gateway, unheld and held."""

import json
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from tests.agents.claude_code import ClaudeCode
from tests.agents.codex import Codex
from tests.agents.model import ScriptedModel
from tests.agents.recorder import Recorder
from tests.agents.task import write_files
from tests.agents.vercel import Vercel
from tests.support.deployment import key_of
from tests.support.transparency import request_differences, without_billing_block

VERCEL_KINDS = {"chat": "openai", "responses": "openai", "anthropic": "anthropic", "compatible": "vllm"}
CLIENTS = [
    ClaudeCode("anthropic"),
    ClaudeCode("anthropic", permissions="auto"),
    ClaudeCode("vllm"),
    Codex("openai", compaction="remote"),
    Codex("openai", compaction="local"),
    Codex("openai", compaction="remote", model="gpt-5.5"),  # Its tools are in `tools`, and not in the input.
    *(
        Vercel(kind, name, function)
        for name, kind in VERCEL_KINDS.items()
        for function in ("generateText", "streamText")
    ),
]

# What a client sends and can do without: its name in `x-cachewall-dropped`, and the reason.
NOT_NEEDED = {
    "input.id": "Codex makes up ids for its own items, and gives those in full.",
    "client_metadata": "Codex's telemetry, with ids of its installation and session.",
    "input.internal_chat_message_metadata_passthrough": "Codex sends it to no provider but OpenAI.",
}
# The headers that change how an upstream reads the body.
NEEDED_HEADERS = ("anthropic-version", "anthropic-beta", "x-openai-internal-codex-responses-lite")


@pytest.fixture(autouse=True)
def only_loopback():
    """The clients would otherwise call their makers."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("Run `make agents`, which leaves the clients no network but loopback.", returncode=2)


def finish_task(client, model, url, folder):
    """Run a client against `url`, check its answer, and return its exchanges. They are also written to `folder`."""
    for name in ("home", "temporary", "work"):
        (folder / name).mkdir(parents=True)
    answer = write_files(folder / "work")
    with Recorder(url, model) as recorder:
        command, environment = client.command(Path(os.environ["AGENTS"]).resolve(), recorder.root, key_of("a"))
        environment |= {"PATH": os.environ["PATH"], "HOME": folder / "home", "TMPDIR": folder / "temporary"}
        try:
            done = subprocess.run(
                command, cwd=folder / "work", env=environment, input="", capture_output=True, text=True, timeout=120
            )
        finally:
            recorded = [exchange._asdict() for exchange in recorder.exchanges]
            (folder / "exchanges.json").write_text(json.dumps(recorded, indent=1))
    assert [exchange.reply for exchange in recorder.exchanges if exchange.status != 200] == []
    assert (done.returncode, done.stdout.strip()) == (0, answer), done.stderr
    return recorder.exchanges


@pytest.fixture(
    scope="module", params=CLIENTS, ids=lambda client: "-".join([type(client).__name__, *filter(None, client)])
)
def client(request):
    return request.param


@pytest.fixture(scope="module")
def direct(client, tmp_path_factory):
    """The exchanges of a run without the gateway. If this fails, the client has outgrown its script."""
    with ScriptedModel(client.script) as model:
        return finish_task(client, model, model.root, tmp_path_factory.mktemp("direct"))


@pytest.mark.parametrize("timing", ["off", "always"])
def test_task(client, direct, timing, deploy, cleanup, tmp_path, caplog):
    caplog.set_level("INFO", "cachewall")
    model = cleanup.enter_context(ScriptedModel(client.script))
    models = {exchange.body["model"]: {"upstream": "pool"} for exchange in direct}
    url = model.root if client.kind == "anthropic" else model.url
    gateway = deploy(url, kind=client.kind, tenants={"a": {"timing": timing}}, settings={"models": models})

    exchanges = finish_task(client, model, gateway.url, tmp_path)

    unneeded_paths = [name.replace("input.", r"input\.\d+\.") for name in NOT_NEEDED]
    for exchange in exchanges:
        assert set(filter(None, exchange.dropped.split(", "))) <= set(NOT_NEEDED)
        sent = exchange.body if client.kind == "anthropic" else without_billing_block(exchange.body)
        assert request_differences(sent, exchange.upstream_body, unneeded_paths) == []
        for name in NEEDED_HEADERS:
            assert exchange.upstream_headers.get(name) == exchange.headers.get(name), name
    assert part_types(exchanges) == part_types(direct)
    logged = [getattr(record, "fields", {}) for record in caplog.records]
    request_ids = {exchange.request_id for exchange in exchanges}
    assert {line["held"] for line in logged if line.get("request_id") in request_ids} == {timing == "always"}


def part_types(exchanges):
    """Every `type` that a client has sent. A reply that the gateway had changed could make it send others."""
    return set(re.findall(r'"type": "(\w+)"', json.dumps([exchange.body for exchange in exchanges])))
