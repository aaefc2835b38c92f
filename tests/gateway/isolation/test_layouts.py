"""The marker over real sockets, with the default walls, on an engine that ignores salts and rearranges prompts."""

import pytest

from tests.support.engine import Engine, words
from tests.support.requests import PATHS
from tests.support.servers import eventually
from tests.support.templates import TEMPLATES, chat_of

pytestmark = pytest.mark.slow

TEXT = words(200, "confidential")
UNPARTITIONED = {"cache": {"partition": "none"}, "timing": "off"}
TENANTS = {"a": {}, "b": {}, "bare-a": UNPARTITIONED, "bare-b": UNPARTITIONED}


class TemplatedEngine(Engine):
    def __init__(self, template):
        super().__init__()
        self.template = template
        self.ignores_salt_on = tuple(PATHS.values())
        self.hits_on_text = []  # of the tenants' requests alone, since probes come in between

    async def _generate(self, request, body):
        if "prompt" not in body:
            body = {"prompt": self.template.render(chat_of(body)), "stream": body.get("stream")}
        return await super()._generate(request, body)

    def _cached(self, tokens, salt):
        cached = super()._cached(tokens, salt)
        if any("confidential" in token for token in tokens):
            self.hits_on_text.append(cached)
        return cached


@pytest.fixture
def start(cleanup, write):
    """An engine with this template, and a gateway that has finished its proofs there."""

    def start(template):
        engine = cleanup.enter_context(TemplatedEngine(TEMPLATES[template]))
        deployment = write(engine.url, tenants=TENANTS, quick_hold=False)
        deployment.command("probe", "--json", status=1)  # It finds the salt broken.
        return engine, cleanup.enter_context(deployment.running())

    return start


def say(role, content="Hello", **more):
    return {"role": role, "content": content, **more}


def hits(engine, gateway, dialect, body, owner, stranger):
    """The cached tokens of the owner's second request and then of the stranger's, and the reply to the stranger."""
    for tenant in (owner, owner, stranger):
        reply = gateway.post(PATHS[dialect], tenant, json={"model": "chat", **body})
        assert reply.status_code == 200, reply.text
    return *engine.hits_on_text[-2:], reply


@pytest.mark.parametrize(
    ("template", "dialect", "body"),
    [
        ("keeps the last system", "chat", {"messages": [say("system"), say("user"), say("system", TEXT), say("user")]}),
        ("keeps the last system", "responses", {"instructions": "Help.", "input": [say("system", TEXT), say("user")]}),
        ("in order", "chat", {"messages": [say("user", name=TEXT)]}),
    ],
    ids=["a late system message", "instructions and a system item", "the first speaker's name"],
)
def test_a_stranger_misses_what_a_template_puts_first_and_is_not_held(start, log_line, template, dialect, body):
    engine, gateway = start(template)
    own, strangers, reply = hits(engine, gateway, dialect, body, "a", "b")
    assert own > 150 and strangers == 0
    assert (log_line(reply)["held"], log_line(reply)["held_reason"]) == (False, "the marker is proven")
    _, unpartitioned, _ = hits(engine, gateway, dialect, body, "bare-a", "bare-b")
    assert unpartitioned > 150


@pytest.mark.parametrize(
    ("template", "messages", "reason"),
    [
        ("newest first", [say("user"), say("assistant"), say("user", TEXT)], "the marker is broken for plain"),
        ("drops system", [say("system"), say("assistant", TEXT), say("user")], "the layout `behind system`"),
        ("drops system", [say("system"), say("tool", TEXT), say("user")], "may come ahead of the marker"),
    ],
    ids=["in every layout", "in one layout", "where no probe can tell"],
)
def test_what_the_marker_cannot_cover_is_held_and_the_status_says_so(start, log_line, template, messages, reason):
    engine, gateway = start(template)
    _, strangers, reply = hits(engine, gateway, "chat", {"messages": messages}, "a", "b")
    assert strangers > 150  # The template has defeated the marker, so only the hold hides this.
    assert log_line(reply)["held"] and reason in log_line(reply)["held_reason"]
    eventually(lambda: gateway.status("b")["level"] == "held")
    assert reason in gateway.status("b")["reason"]
    assert "cached_tokens" not in reply.text
    _, unpartitioned, _ = hits(engine, gateway, "chat", {"messages": messages}, "bare-a", "bare-b")
    assert unpartitioned > 150
