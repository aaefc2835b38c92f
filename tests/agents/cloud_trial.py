"""`make agents`: Claude Code finishes a task on Claude at Bedrock and at Vertex AI, behind a proven marker."""

import itertools

import pytest

from tests.agents.claude_code import ClaudeCode
from tests.agents.model import WRITERS
from tests.agents.translated_trial import CLAUDE, asked_for
from tests.agents.trial import finish_task, only_loopback  # noqa: F401 (a fixture)
from tests.support.clouds import CLAUDE_ON_BEDROCK, CLAUDE_ON_VERTEX, Bedrock, Vertex

CLOUDS = {"bedrock": (Bedrock, CLAUDE_ON_BEDROCK), "vertex": (Vertex, CLAUDE_ON_VERTEX)}


def follow_script(cloud, script):
    """Let a stand-in answer tenants by a script. Probes and counts still get their answers from its cache."""
    usual_answer, numbers = cloud.answer_to, itertools.count()

    def answer_to(path, body, is_probe=False):
        if is_probe or path != "/messages":
            return usual_answer(path, body, is_probe)
        return WRITERS["/v1/messages"](script(body), next(numbers), body)

    cloud.answer_to = answer_to


@pytest.mark.parametrize("kind", CLOUDS)
def test_claude_code_on_a_cloud(kind, deploy, cleanup, tmp_path, caplog):
    caplog.set_level("INFO", "cachewall")
    stand_in, name = CLOUDS[kind]
    cloud, client = cleanup.enter_context(stand_in()), ClaudeCode(kind)
    cloud.betas = None  # Claude Code's are newer than any list.
    follow_script(cloud, client.script)
    url = cloud.root if kind == "bedrock" else cloud.url
    gateway = deploy(url, kind=kind, settings={"models": {CLAUDE: {"upstream": "pool", "name": name}}})

    finish_task(asked_for(client, CLAUDE), cloud, gateway.url, tmp_path / "first")
    gateway.wait_for_proofs(timeout=200)  # which a hosted model's first use has started
    exchanges = finish_task(asked_for(client, CLAUDE), cloud, gateway.url, tmp_path / "second")

    assert gateway.status(model=CLAUDE)["label"] == "marker, proven"
    request_ids = {exchange.request_id for exchange in exchanges}
    logged = [getattr(record, "fields", {}) for record in caplog.records]
    assert {line["held"] for line in logged if line.get("request_id") in request_ids} == {False}
