"""Compare the cache hit rate of an agent's ten turns on the real backend, untranslated and translated."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.machine import describe
from benchmarks.routing_hits import CAPACITY, prose
from cachewall.state.records import Counts
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.loading import load_engine
from cachewall_backend.settings import Settings
from tests.support.deployment import Deployment
from tests.support.model import MODEL, serve_engine
from tests.support.requests import PATHS
from tests.support.translating import answered, meaning_of, tool_in

TURNS = 10
OUTPUT_TOKENS = 64
SYSTEM = prose("system", 200)
TASK = [{"role": "user", "content": "Read the files, and sum up the complaints."}]
TOOL_NAMES = ("read", "search", "count")
SCHEMA = {
    "type": "object",
    "properties": {"file": {"enum": ["north", "south"]}},
    "required": ["file"],
    "additionalProperties": False,
}
LABELS = {"chat": "untranslated", "messages": "from Messages", "responses": "from Responses"}


def first_request(dialect: str) -> dict:
    """Return the same task in each dialect. A call is forced, since so small a model would seldom make one."""
    common = {"model": "chat", "temperature": 0, "tools": [tool_in(dialect, name, SCHEMA) for name in TOOL_NAMES]}
    if dialect == "messages":
        one_call = {"type": "any", "disable_parallel_tool_use": True}
        return common | {"messages": TASK, "tool_choice": one_call, "max_tokens": OUTPUT_TOKENS}
    common |= {"tool_choice": "required", "parallel_tool_calls": False}
    if dialect == "responses":
        return common | {"instructions": SYSTEM, "input": TASK, "max_output_tokens": OUTPUT_TOKENS}
    return common | {"messages": [{"role": "system", "content": SYSTEM}, *TASK], "max_tokens": OUTPUT_TOKENS}


def claude_codes_system(turn: int) -> list[dict]:
    """Return the system text as Claude Code sends it, after a billing block that is different in each request."""
    billing = f"x-anthropic-billing-header: cc_version=2.1.358; cc_entrypoint=cli; cch={turn:05x};"
    return [{"type": "text", "text": billing}, {"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}]


def converse(gateway, dialect: str) -> None:
    """Take the agent's turns. Each sends back the model's own call, with a result."""
    request = first_request(dialect)
    for turn in range(TURNS):
        if dialect == "messages":
            request["system"] = claude_codes_system(turn)
        reply = gateway.post(PATHS[dialect], json=request)
        assert reply.status_code == 200, reply.text
        assert ("x-cachewall-translated" in reply.headers) == (dialect != "chat")
        _, _, calls = meaning_of(dialect, reply.json())
        assert len(calls) == 1, reply.text
        request = answered(dialect, request, reply.json(), [prose(f"result {turn}", 60)])


def ledger_after(loaded: Engine, dialect: str) -> Counts:
    """Hold the conversation on a fresh engine, and return what the ledger has of it."""
    with ExitStack() as stack:
        backend = stack.enter_context(serve_engine(Engine(loaded.model, loaded.tokenizer, CAPACITY)))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        deployment = Deployment(folder, backend.url, kind="cachewall", without=("hold", "probes"))
        with deployment.running() as gateway:
            converse(gateway, dialect)
            return deployment.counts(TURNS)


def main() -> None:
    """Print the hit rate in each dialect."""
    loaded = load_engine(Settings(MODEL, kv_tokens=16, device="cpu"))
    print(describe())
    rates = {}
    for dialect, label in LABELS.items():
        counts = ledger_after(loaded, dialect)
        prompt_tokens = counts.cache_read_tokens + counts.uncached_tokens
        rates[dialect] = counts.cache_read_tokens / prompt_tokens
        points = 100 * (rates[dialect] - rates["chat"])
        print(f"{label:16}{rates[dialect]:6.1%} of {prompt_tokens:,} prompt tokens from cache, {points:+.1f} points")


if __name__ == "__main__":
    main()
