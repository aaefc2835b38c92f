"""Real engines that share one cache, behind a gateway with default settings."""

import pytest

from tests.support.auditing import audit
from tests.support.deployment import key_of
from tests.support.layouts import try_layouts

pytestmark = pytest.mark.slow

TOKENS = 100


def check(found):
    """Returns the names of the layouts that went unheld. In none of them did the stranger get the private text."""
    served = {name: lines for name, lines in found.items() if lines}
    for name, (owner, stranger) in served.items():
        # What a stranger may find cached is the template's opening and its own markers.
        missed = stranger["tokens"]["cache_read"] < TOKENS * 0.8 or stranger["tokens"]["uncached"] > TOKENS * 0.8
        assert stranger["held"] or missed, name
        assert owner["held"] == stranger["held"], name
    assert sum(owner["tokens"]["cache_read"] > TOKENS * 0.8 for owner, _ in served.values()) > len(served) * 0.7
    return {name for name, (_, stranger) in served.items() if not stranger["held"]}


@pytest.mark.timeout(900)
def test_llama_server(deploy, shallow_llama, log_line):
    gateway = deploy(shallow_llama, kind="llamacpp", quick_hold=False)
    gateway.wait_for_proofs(timeout=650)
    unheld = check(try_layouts(gateway, log_line, TOKENS))
    assert {"chat, a late system message", "responses, a system message", "messages, a system text"} <= unheld
    assert not {"chat, the assistant first", "completions, text"} & unheld
    keys = [key_of("a"), key_of("b")]
    assert audit("signals", gateway.url, keys, "chat", trials=5, prompt_tokens=64)["verdict"] == "no evidence"


@pytest.mark.timeout(600)
def test_the_bundled_backend(deploy, start_backend, shallow_model, log_line):
    gateway = deploy(start_backend(unsalted="shared", model=shallow_model).url, kind="cachewall", quick_hold=False)
    gateway.wait_for_proofs(timeout=400)
    found = try_layouts(gateway, log_line, TOKENS, dialects=("chat", "completions"))
    assert {"chat, the assistant first", "chat, a late system message", "completions, text"} <= check(found)
