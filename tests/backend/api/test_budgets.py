"""No request can take the backend from the other owners. The model is tiny, and the helper processes are real."""

import asyncio
import gzip
import json
import select
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlsplit

import psutil
import pytest

from cachewall_backend.api import budgets, outbox
from cachewall_backend.api.memory_budget import MemoryBudget
from cachewall_backend.engine.capacity import Capacity
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.loading import load_engine
from cachewall_backend.helpers import pool
from cachewall_backend.settings import Settings
from cachewall_wire.chat_template import ChatTemplate
from cachewall_wire.errors import ApiError
from tests.stress.backend_abuse import CHAT, HELLO, chain, is_alive, pattern, required, tools, with_schema
from tests.support.deployment import UPSTREAM_KEY
from tests.support.model import serve_engine, shared_fork_server
from tests.support.servers import eventually
from tests.support.tiny import write_tiny_chat_model

SLOW_TO_COMPILE = with_schema(required(100_000))
SLOW_SECOND_MASK = with_schema(pattern("^[ab]((a{1000}){1000}){1000}$"), temperature=0, logit_bias={"18": 100})
SLOW_PARAMETERS = {"properties": {"a": pattern("(?i)" + r"\pL" * 2000)}}
SMALL = with_schema({"enum": ["yes", "no"]})

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on a process's memory")


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    write_tiny_chat_model(folder)
    return folder, load_engine(Settings(str(folder), kv_tokens=16, device="cpu"))


def serve(chat_model):
    folder, loaded = chat_model
    return serve_engine(Engine(loaded.model, loaded.tokenizer, Capacity(8192, 8192, 8, 32, 256)), folder=folder)


@pytest.fixture(scope="module")
def backend(chat_model):
    with serve(chat_model) as running:
        yield running


def fork_server_of(backend):
    return psutil.Process(shared_fork_server(backend.folder, backend.engine.model.config).pid)


def busy_helpers(backend):
    """The helpers that have worked for a while."""
    busy = []
    for helper in fork_server_of(backend).children():
        with suppress(psutil.NoSuchProcess):
            if helper.status() == psutil.STATUS_RUNNING and helper.cpu_times().user >= 0.05:
                busy.append(helper)
    return busy


def post(backend, fields, owner="quiet", path=CHAT):
    return backend.http.post(path, json={"model": "served", "cache_owner": owner, **fields})


@contextmanager
def left_open(backend, fields, owner, path=CHAT, missing_bytes=0):
    """A request whose client reads nothing, and leaves when the block ends."""
    body = json.dumps({"model": "served", "cache_owner": owner, **fields}).encode()
    head = f"authorization: Bearer {UPSTREAM_KEY}\r\nhost: x\r\ncontent-length: {len(body) + missing_bytes}"
    with closing(socket.create_connection(("127.0.0.1", urlsplit(backend.url).port), timeout=60)) as client:
        client.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n".encode() + body)
        yield client


def holds_nothing(backend):
    return backend.is_idle() and backend.stats()["request_bytes"] == 0


@pytest.mark.parametrize(
    ("path", "fields", "activity", "param"),
    [
        (CHAT, with_schema(required(20_000)), "Compiling the schema", "response_format"),
        (
            CHAT,
            {"messages": HELLO, "tool_choice": "required", "tools": tools(1, SLOW_PARAMETERS)},
            "Compiling the schema",
            "tools",
        ),
        (
            CHAT,
            {"messages": HELLO, "tool_choice": "required", "tools": tools(1, pattern("^(a{1000}){9999}$"))},
            "Finding the tokens",
            "tools",
        ),
        (CHAT, SLOW_SECOND_MASK, "Finding the tokens", "response_format"),
        ("/tokenize", {"prompt": "1" * 600_000}, "tokenizing", None),
    ],
    ids=["compiling", "a forced call", "following a forced call", "following", "tokenizing"],
)
def test_too_much_cpu_time_is_a_400_that_says_for_what(backend, monkeypatch, path, fields, activity, param):
    monkeypatch.setattr(budgets, "JOB_SECONDS", 0.1)
    monkeypatch.setattr(budgets, "MAX_SAVED_TOKEN_SECONDS", 0.05)
    refused_before = backend.stats()["refused_over_budget"]
    reply = post(backend, fields, path=path)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert activity in error["message"] and "CPU time" in error["message"]
    assert backend.stats()["refused_over_budget"] == refused_before + 1
    eventually(lambda: holds_nothing(backend))


@linux_only
@pytest.mark.parametrize(
    ("path", "fields"),
    [(CHAT, with_schema(pattern("^(a{1000}){9999}$"))), (CHAT, {"messages": HELLO * 100_000})],
    ids=["in native code", "in Python"],
)
def test_too_much_memory_is_a_400(backend, monkeypatch, path, fields):
    monkeypatch.setattr(budgets, "JOB_BYTES", 8 * 2**20)
    reply = post(backend, fields, path=path)
    assert reply.status_code == 400 and "MiB of memory" in reply.json()["error"]["message"]
    assert post(backend, SMALL).status_code == 200


@pytest.mark.parametrize("padding_bytes", [0, 2**21])
def test_tokenize_takes_its_turn_as_the_owner_that_a_compressed_body_names(backend, monkeypatch, padding_bytes):
    owners = []
    run = pool.HelperPool.run

    def recording(self, owner, job):
        owners.append(owner)
        return run(self, owner, job)

    monkeypatch.setattr(pool.HelperPool, "run", recording)
    body = gzip.compress(b'{"prompt": "Hello",' + b" " * padding_bytes + b'"cache_owner": "a"}')
    reply = backend.http.post("/tokenize", content=body, headers={"content-encoding": "gzip"})
    assert (reply.json()["count"], owners[-1]) == (1, "a")


def test_a_long_chain_of_references_fits_the_stack(backend):
    reply = post(backend, with_schema(chain(4900, lambda item: item)))
    assert reply.json()["choices"][0]["message"]["content"] == "1"


def test_arguments_too_deep_for_the_template_are_a_400():
    arguments = []
    for _ in range(100_000):
        arguments = [arguments]
    with pytest.raises(ApiError, match="nested too deeply"):
        ChatTemplate("{{ messages | tojson }}", {}).render([{"arguments": arguments}])


@pytest.mark.parametrize("owners", [1, pool.FULL_TURNS + 1])
def test_costly_requests_hold_up_only_their_owners_and_end_with_their_clients(backend, monkeypatch, cleanup, owners):
    monkeypatch.setattr(budgets, "JOB_SECONDS", 600)  # Only its client's leaving can end one.
    expected_busy = min(pool.FULL_TURNS, owners * pool.TURNS_PER_OWNER)
    for number in range(5):
        cleanup.enter_context(left_open(backend, SLOW_TO_COMPILE, f"hostile-{number % owners}"))
    eventually(lambda: len(busy_helpers(backend)) == expected_busy)
    eventually(lambda: all(helper.nice() > psutil.Process().nice() for helper in busy_helpers(backend)))
    assert post(backend, SMALL).status_code == 200
    assert post(backend, {"prompt": "Hello"}, path="/tokenize").json()["count"] == 1
    assert backend.http.get("/readyz").status_code == 200
    cleanup.close()
    eventually(lambda: holds_nothing(backend) and not busy_helpers(backend))


def test_others_decode_while_a_mask_is_being_computed(backend, monkeypatch):
    monkeypatch.setattr(budgets, "MAX_SAVED_TOKEN_SECONDS", 600)
    with left_open(backend, SLOW_SECOND_MASK, "hostile"):
        eventually(lambda: backend.stats()["running"])
        helpers = eventually(lambda: busy_helpers(backend))
        for helper in helpers:
            helper.suspend()
        assert post(backend, SMALL).json()["choices"][0]["message"]["content"] in ('"yes"', '"no"')
        assert backend.stats()["running"] == 1
    eventually(lambda: holds_nothing(backend) and not any(map(is_alive, helpers)))


def test_each_grammar_has_a_process_of_its_own_that_ends_with_it(backend):
    def grammar_helpers():
        return set(fork_server_of(backend).children()) - before

    assert post(backend, SMALL).status_code == 200
    before = set(fork_server_of(backend).children())
    endless = with_schema({"type": "string", "minLength": 10**6}, max_tokens=4000)
    with left_open(backend, endless, "a"), left_open(backend, endless, "b"):
        eventually(lambda: backend.stats()["running"] == 2)
        assert len(grammar_helpers()) >= 2
    eventually(lambda: holds_nothing(backend) and len(grammar_helpers()) <= 1)  # One may be idle, for the next body.


def test_a_whole_reply_has_a_largest_size_which_a_stream_may_pass(backend, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_UNSENT_BYTES", 40_000)
    verbose = {"messages": HELLO, "max_tokens": 40, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    whole = post(backend, verbose)
    assert whole.status_code == 400 and "The reply is larger than" in whole.json()["error"]["message"]
    streamed = post(backend, verbose | {"stream": True})
    assert len(streamed.content) > 40_000 and streamed.text.endswith("data: [DONE]\n\n")
    eventually(lambda: holds_nothing(backend))


def test_a_stream_that_is_not_read_is_ended():
    class Formatter:
        is_complete = False

        def chunk(self, output):
            return "x" * 2**20

    class StuckReply:
        async def events(self, data):
            await asyncio.Future()

    async def scenario():
        budget = MemoryBudget(2**30, Counter())
        with pytest.raises(ApiError, match="of the stream unread"), budget.hold() as holding:
            box = outbox.Outbox(Formatter(), holding, stream=True, include_usage=False)
            for _ in range(outbox.MAX_UNSENT_BYTES // 2**20):
                asyncio.get_running_loop().call_soon(box.put, object())
            await box.send(StuckReply())
        assert budget.held_bytes == 0

    asyncio.run(scenario())


def test_bodies_that_stop_short_give_way_to_a_small_one(chat_model, monkeypatch, cleanup):
    monkeypatch.setattr(budgets, "for_open_requests", lambda _: 2**20)
    backend = cleanup.enter_context(serve(chat_model))
    fields = {"prompt": "x" * 440_000}
    hoarders = [cleanup.enter_context(left_open(backend, fields, "", "/tokenize", missing_bytes=1)) for _ in range(2)]
    eventually(lambda: backend.stats()["request_bytes"] > 1_000_000)
    assert post(backend, {"messages": HELLO, "max_tokens": 1}).status_code == 200
    assert backend.stats()["refused_memory_full"] == 1
    assert select.select(hoarders, [], [], 60)[0][0].recv(12) == b"HTTP/1.1 503"


def test_the_owner_with_the_most_memory_gives_way_though_another_has_the_largest_request():
    async def hold(budget, owner, size_bytes):
        with budget.hold() as holding:
            holding.assign_to(owner)
            holding.add(size_bytes)
            await asyncio.sleep(0.01)

    async def scenario():
        budget = MemoryBudget(100, Counter())
        requests = [("many", 20), ("many", 30), ("many", 20), ("one", 50)]
        endings = await asyncio.gather(*(hold(budget, *request) for request in requests), return_exceptions=True)
        assert [ending and ending.status for ending in endings] == [None, 503, None, None]
        assert budget.held_bytes == 0

    asyncio.run(scenario())


def test_it_is_not_ready_while_the_engine_is_stuck_in_a_step(backend, monkeypatch):
    monkeypatch.setattr("cachewall_backend.engine.engine.STALLED_AFTER_S", 0.05)
    unstuck = threading.Event()
    backend.engine.call_between_steps(lambda: unstuck.wait(60))
    eventually(lambda: "stalled" in backend.http.get("/readyz").text)
    assert backend.http.get("/readyz").status_code == 503
    unstuck.set()
    eventually(lambda: backend.http.get("/readyz").status_code == 200)


def test_it_is_not_ready_until_a_dead_fork_server_is_replaced(backend, monkeypatch, caplog):
    monkeypatch.setattr(pool, "CHECK_EVERY_S", 0.02)
    fork_server_of(backend).kill()
    eventually(lambda: backend.http.get("/readyz").status_code == 503)
    eventually(lambda: backend.http.get("/readyz").status_code == 200)
    assert post(backend, SMALL).status_code == 200
    assert "the fork server has died" in caplog.text


_BUSY_BACKEND = """
import asyncio
from functools import partial
from itertools import repeat
from cachewall_backend.helpers.fork_server import ForkServer
from cachewall_backend.helpers.helper import Budget, Helper, Job

async def main():
    helper = await Helper.start(ForkServer(partial(repeat, 0)))
    await helper.call(Job(sum, (), Budget(600, 2**20, "Counting for ever")))

asyncio.run(main())
"""


def test_no_helper_outlives_a_backend_that_is_killed():
    with subprocess.Popen([sys.executable, "-c", _BUSY_BACKEND]) as child:
        try:
            eventually(lambda: len(psutil.Process(child.pid).children(recursive=True)) == 2)
            descendants = psutil.Process(child.pid).children(recursive=True)
            eventually(lambda: descendants[1].cpu_times().user > 0.02)
        finally:
            child.send_signal(signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, descendants)))
