"""A public prefix on the real backend, behind a gateway whose probes have proved it."""

import pytest

from cachewall_backend.engine.engine import Engine
from tests.support.auditing import audit
from tests.support.deployment import key_of
from tests.support.public import declaring, with_system

pytestmark = pytest.mark.slow

SYSTEM = "You are the help desk of a ferry company. Answer in one short line. " * 6


@pytest.mark.timeout(600)
def test_the_audit_finds_no_leak_until_the_backend_splits_a_page_late(
    deploy, start_backend, shallow_model, log_line, monkeypatch
):
    """No canary is planted, or that would fill the page behind the prefix."""
    tenants = {name: {"cache": {"signals": "show"}, "canaries": "scan"} for name in "ab"}
    settings = declaring(SYSTEM, dialects=["chat"])
    gateway = deploy(start_backend(model=shallow_model).url, kind="cachewall", settings=settings, tenants=tenants)
    gateway.wait_for_proofs(timeout=400)

    for tenant in "ab":
        reply = gateway.chat(tenant, **with_system("chat", SYSTEM, "What is the capital of France?"), max_tokens=12)
    assert log_line(reply)["public_prefix"] == "support"
    assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 96

    def verdict():
        keys = [key_of("a"), key_of("b")]
        return audit("neighbour", gateway.url, keys, "chat", trials=6, prompt_tokens=48, system=SYSTEM)["verdict"]

    assert verdict() == "no evidence"
    submit = Engine.submit

    def a_page_late(engine, request):
        public = request.partition.public
        request.partition = request.partition._replace(public=public._replace(pages=public.pages + 1))
        submit(engine, request)

    monkeypatch.setattr(Engine, "submit", a_page_late)
    assert verdict() == "leak"
