"""`make agents`: Claude Code and Codex finish a task on a model that is served in another dialect than theirs."""

import json
import re

import pytest
from aiohttp import web

from tests.agents.model import ScriptedModel
from tests.agents.task import SUMMARY
from tests.agents.translated_scripts import (
    THOUGHT,
    StepByStepClaudeCode,
    TranslatedClaudeCode,
    TranslatedCodex,
    turns_of,
)
from tests.agents.trial import finish_task, only_loopback  # noqa: F401 (a fixture)
from tests.support.requests import PATHS
from tests.support.standin import json_route

CLAUDE = "claude-sonnet-5-6"
CASES = {
    "ClaudeCode-chat": (TranslatedClaudeCode("vllm"), CLAUDE, "chat"),
    "ClaudeCode-responses": (TranslatedClaudeCode("openai"), CLAUDE, "responses"),
    "Codex-chat": (TranslatedCodex("vllm", "local"), "gpt-6.3-astra", "chat"),
    "Codex-gpt-5.5-chat": (TranslatedCodex("vllm", "local", "gpt-5.5"), "gpt-5.5", "chat"),
    "Codex-other-model-chat": (TranslatedCodex("vllm", "local", "qwen3"), "qwen3", "chat"),
    "Codex-messages": (TranslatedCodex("anthropic", "local"), "gpt-6.3-astra", "messages"),
}


def scripted_model(client):
    """It counts no tokens, so all that it sees are turns."""
    model = ScriptedModel(client.script)
    model.side_routes = dict.fromkeys(["/v1/messages/count_tokens", "/v1/responses/input_tokens"], json_route({}, 404))
    return model


def asked_for(client, model_name):
    """The same client, which names its model."""

    class Naming(type(client)):
        def command(self, installed, url, key):
            command, environment = super().command(installed, url, key)
            return [*command, "--model", model_name], environment

    return Naming(*client)


def prompt_of(body):
    """All that an upstream renders of a request, as JSON which a later turn continues."""
    parts = [body.get(key) for key in ("tools", "system", "instructions")]
    return json.dumps([*parts, *(body.get("messages") or body["input"])]).removesuffix("]")


def check_that_turns_extend(bodies):
    """Each request that holds a reply of the model's must begin with the whole of an earlier one.

    A compaction is exempt: its request has the client's own layout, and its summary starts the conversation anew.
    """
    prompts = list(map(prompt_of, bodies))
    checked = 0
    for number, body in enumerate(bodies):
        turns = json.dumps(turns_of(body))
        is_compaction = SUMMARY in turns or "CONTEXT CHECKPOINT COMPACTION" in turns or "<summary>" in turns
        if re.search('"role": "assistant"|"type": "function_call"', turns) and not is_compaction:
            assert any(map(prompts[number].startswith, prompts[:number])), f"request {number} extends none before it"
            checked += 1
    assert checked >= 2


@pytest.mark.parametrize(("client", "model_name", "dialect"), CASES.values(), ids=CASES)
def test_translated_task(client, model_name, dialect, deploy, cleanup, tmp_path):
    model = cleanup.enter_context(scripted_model(client))
    served = {"upstream": "pool", "name": "served", "dialects": [dialect], "max_output_tokens": 16384}
    url = model.root if client.kind == "anthropic" else model.url
    gateway = deploy(url, kind=client.kind, settings={"models": {model_name: served}})

    finish_task(asked_for(client, model_name), model, gateway.url, tmp_path)

    bodies = [seen.body for seen in model.seen]
    assert {seen.path for seen in model.seen} == {PATHS[dialect]}
    assert SUMMARY in json.dumps(bodies[-1])
    check_that_turns_extend(bodies)
    if dialect != "responses":
        assert any(THOUGHT in json.dumps(body) for body in bodies), "the reasoning did not come back"
    if model_name == "gpt-5.5":
        assert (tmp_path / "work/plan").read_text() == 'Read "both" files.\n'


def test_claude_code_outlasts_an_outage_of_anthropic(deploy, cleanup, tmp_path):
    client = StepByStepClaudeCode("anthropic")
    anthropic, spare = (cleanup.enter_context(scripted_model(client)) for _ in range(2))
    serve, served = anthropic.handler, []

    async def unless_down(request, body):
        if client.step_of(body) in (1, 2):
            return web.json_response({"type": "error", "error": {"type": "overloaded_error"}}, status=529)
        served.append(body)
        return await serve(request, body)

    anthropic.handler = unless_down
    key = {"file": "upstream.key"}
    upstreams = {
        "anthropic": {"kind": "anthropic", "urls": anthropic.root, "api_key": key},
        "pool": {"kind": "vllm", "urls": spare.url, "api_key": key},
    }
    models = {
        CLAUDE: {"upstream": "anthropic", "fallbacks": ["spare"]},
        "spare": {"upstream": "pool", "dialects": ["chat"], "max_output_tokens": 16384},
    }
    gateway = deploy(spare.url, settings={"upstreams": upstreams, "models": models})

    finish_task(asked_for(client, CLAUDE), anthropic, gateway.url, tmp_path)

    on_spare = [seen.body for seen in spare.seen]
    assert [client.step_of(body) for body in served] == [0, 3, 4, 5]
    assert [(client.step_of(body), body["max_tokens"]) for body in on_spare] == [(1, 16384), (2, 16384)]
    # Each upstream gets its own reasoning back, and none of the other's.
    assert [json.dumps(body).count(THOUGHT) for body in on_spare] == [0, 1]
    assert prompt_of(on_spare[1]).startswith(prompt_of(on_spare[0]))
    assert re.findall(r'"signature": "(.*?)"', json.dumps(served[-1])) == ["signed0", "signed1", "signed2"]
    # Anthropic refuses thinking while it answers calls that came with none.
    assert ["thinking" in body for body in served[:2]] == [True, False]
