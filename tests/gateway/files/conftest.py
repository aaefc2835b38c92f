import pytest

from tests.support.storing import Storing

PRICES = {"input": 2, "output": 10, "cache_read": 1}


@pytest.fixture
def account(cleanup):
    return cleanup.enter_context(Storing())


@pytest.fixture
def on_account(deploy, account):
    """A gateway whose `chat` is on OpenAI, and whose `claude` and `haiku` are on Anthropic: all on one stand-in."""

    def start(kind="openai", settings=None, **options):
        key = {"file": "upstream.key"}
        upstreams = {
            "pool": {"kind": kind, "urls": account.root if kind == "azure" else account.url, "api_key": key},
            "anthropic": {"kind": "anthropic", "urls": account.root, "api_key": key},
        }
        models = {
            "chat": {"upstream": "pool", "name": "served", "prices": PRICES, "context_tokens": 2000},
            "other": {"upstream": "pool", "prices": PRICES},
            "claude": {"upstream": "anthropic", "prices": PRICES},
            "haiku": {"upstream": "anthropic", "prices": {"input": 1, "batch_percent": 100}},
        }
        return deploy(account.url, settings={"upstreams": upstreams, "models": models, **(settings or {})}, **options)

    return start
