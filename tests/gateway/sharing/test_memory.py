"""Every byte of a request and of its reply counts against its tenant's share until it has left the process."""

import asyncio
import bisect
import gc
import gzip
import json
import socket
from contextlib import contextmanager, suppress

import httpx
import pytest

from cachewall.proxy import stalled_client
from cachewall.sharing.collector import FullCollections
from cachewall.sharing.memory import MemoryBudget, MemoryFullError
from cachewall.sharing.resources import Resources, Sharing, Use
from cachewall.upstreams.counting import TokenCounter
from tests.support.deployment import key_of
from tests.support.servers import eventually
from tests.support.standin import answer, chunk, completion, frame, open_stream

MIB = 2**20
# One tenant may have 28 MiB of each, and 21 of those for requests.
SMALL_BUDGET = {"memory": {"total_bytes": 64 * MIB}, "hold": {"total_bytes": 64 * MIB}}


def fill(budget, tenant, *, for_reply=False):
    """Take all that a tenant can, and return how many MiB that is."""
    taken = 0
    with suppress(MemoryFullError):
        while True:
            budget.take(tenant, MIB, request_bytes=0, for_reply=for_reply)
            taken += 1
    return taken


@pytest.fixture
def budget():
    thresholds = gc.get_threshold()
    yield MemoryBudget(FullCollections())
    gc.set_threshold(*thresholds)


def test_each_tenant_gets_half_of_what_the_others_leave_and_keeps_a_quarter_for_replies(budget):
    assert [fill(budget, "a"), fill(budget, "a", for_reply=True), fill(budget, "b", for_reply=True)] == [336, 112, 256]


def test_a_small_request_fits_after_a_dozen_tenants_have_taken_all_that_they_can(budget):
    taken = [fill(budget, f"greedy{number}", for_reply=True) for number in range(12)]
    assert fill(budget, "quiet") == 6 and sum(taken) + 6 < 1024


def test_the_total_holds_for_any_number_of_tenants_and_is_then_named_as_the_gateways_own_trouble(budget):
    assert sum(fill(budget, f"t{number}", for_reply=True) for number in range(100)) == 1024
    with pytest.raises(MemoryFullError, match="gateway has no memory left") as refusal:
        budget.take("late", MIB, request_bytes=0, for_reply=False)
    assert refusal.value.status == 503


def test_full_collections_are_postponed_only_while_much_is_in_memory(budget):
    usual = gc.get_threshold()
    budget.take("a", 100 * MIB, request_bytes=0, for_reply=False)
    assert gc.get_threshold()[:2] == usual[:2] and gc.get_threshold()[2] > 10**6
    budget.give_back("a", 100 * MIB)
    assert gc.get_threshold() == usual


def used_bytes(gateway):
    return gateway.gateway.sharing.memory.used_bytes + gateway.gateway.sharing.held_memory.used_bytes


def asking(text):
    return {"messages": [{"role": "user", "content": text}]}


@contextmanager
def unread(gateway, **body):
    """Send a request, and read no more than its status."""
    data, url = json.dumps({"model": "chat", **asking("Hello"), **body}), httpx.URL(gateway.url)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nx-api-key: {key_of('a')}\r\ncontent-length: {len(data)}"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect((url.host, url.port))
        connection.sendall(f"{head}\r\n\r\n{data}".encode())
        yield int(connection.recv(12).split()[1])


@pytest.mark.without("hold", "probes")
@pytest.mark.parametrize(("second_name", "copies"), [("b", 1), ("a", 2)])
def test_the_values_of_a_repeated_header_count_again_once_they_are_joined(gateway, cleanup, second_name, copies):
    head = f"POST /v1/chat/completions HTTP/1.1\r\nx-api-key: {key_of('a')}\r\nexpect: 100-continue\r\n"
    head += f"a: {'x' * 50_000}\r\n{second_name}: {'x' * 50_000}\r\ncontent-length: 99\r\n\r\n"
    connection = cleanup.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(gateway.url).port), timeout=30))
    connection.sendall(head.encode())
    assert connection.recv(12) == b"HTTP/1.1 100"
    assert used_bytes(gateway) // 100_000 == copies


@pytest.mark.held_and_unheld
def test_a_body_counts_while_it_waits_for_the_upstream(deploy, upstream, cleanup, log_line):
    gateway, gate = deploy(upstream.url, settings=SMALL_BUDGET), upstream.waits()
    large = asking("x" * 3 * MIB)
    for count in (1, 2):
        cleanup.enter_context(gateway.abandoned(**large))
        eventually(lambda count=count: len(upstream.seen) == count)
    refused = gateway.chat(**large)
    assert (refused.status_code, refused.headers["retry-after"], log_line(refused)["limit"]) == (429, "1", "memory")
    cleanup.enter_context(gateway.abandoned("b", **large))
    eventually(lambda: len(upstream.seen) == 3)
    gate.set()
    eventually(lambda: gateway.chat(**large).status_code == 200)
    eventually(lambda: used_bytes(gateway) == 0)


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_a_body_counts_at_its_parsed_size(deploy, upstream, encoding):
    gateway = deploy(upstream.url, settings=SMALL_BUDGET)
    statuses = []
    for schema in ({"description": "x" * MIB}, {"enum": [{"a": 1.5}] * 100_000}):
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        body = json.dumps({"model": "chat", **asking("Hello"), "tools": tools}, separators=(",", ":")).encode()
        assert len(body) < 1.1 * MIB
        content = gzip.compress(body) if encoding == "gzip" else body
        reply = gateway.post("/v1/chat/completions", headers={"content-encoding": encoding}, content=content)
        statuses.append(reply.status_code)
    assert statuses == [200, 413] and "more memory" in reply.text
    eventually(lambda: used_bytes(gateway) == 0)


@pytest.mark.held_and_unheld
def test_an_unread_reply_keeps_its_slot(deploy, upstream):
    gateway = deploy(upstream.url, tenants={"a": {"limits": {"concurrency": 1}}})
    upstream.replies(completion("x" * 12 * MIB))
    with unread(gateway) as status:
        assert status == 200 and "1 requests at once" in gateway.chat().text
        assert used_bytes(gateway) > 12 * MIB
    eventually(lambda: gateway.chat().status_code == 200)
    eventually(lambda: used_bytes(gateway) == 0)


@pytest.mark.without("hold")
def test_unread_replies_fill_only_their_own_tenants_share(deploy, upstream, cleanup):
    gateway = deploy(upstream.url, settings={"memory": {"total_bytes": 128 * MIB}})
    upstream.replies(completion("x" * 8 * MIB))
    statuses = [cleanup.enter_context(unread(gateway)) for _ in range(6)]
    assert statuses[:2] == [200, 200] and statuses[-1] == 429 and len(upstream.seen) <= 6
    assert used_bytes(gateway) < 56 * MIB
    upstream.replies(completion("x" * MIB))
    assert gateway.chat("b").status_code == 200


@pytest.mark.without("hold")
def test_a_stream_that_nobody_reads_counts_what_has_piled_up(gateway, upstream):
    async def endless(request, body):
        response = await open_stream(request)
        for _ in range(10_000):
            await response.write(frame(chunk("x" * 8000)) * 8)
        return response

    upstream.handler = endless
    with unread(gateway, stream=True) as status:
        assert status == 200
        eventually(lambda: 400_000 < used_bytes(gateway) < 3 * MIB)
    eventually(lambda: used_bytes(gateway) == 0)


@pytest.mark.held_and_unheld
@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_counts_at_its_parsed_size_and_is_not_asked_for_again(deploy, upstream, streamed):
    gateway = deploy(upstream.url, settings=SMALL_BUDGET)
    calls = b'"tool_calls":[%b{}]' % (b"{}," * 500_000)
    if streamed:
        upstream.streams(b'data: {"choices":[{"delta":{%b}}]}\n\n' % calls, "[DONE]")
    else:
        upstream.replies(b'{"choices":[{"message":{%b}}]}' % calls)
    refused = gateway.chat(stream=streamed)
    assert refused.status_code in (413, 429) and "memory" in refused.text and len(upstream.seen) == 1
    eventually(lambda: used_bytes(gateway) == 0)


def test_an_assembled_reply_counts_the_chunks_that_are_kept(deploy, upstream):
    gateway = deploy(upstream.url, settings=SMALL_BUDGET)
    upstream.streams(*[b'data: {"choices":[{"delta":{"tool_calls":[%b{}]}}]}\n\n' % (b"{}," * 5000)] * 100, "[DONE]")
    assert gateway.chat().status_code == 413


@pytest.mark.held_and_unheld
@pytest.mark.parametrize("streamed", [False, True])
def test_a_large_request_and_a_large_reply_arrive_whole(gateway, upstream, streamed):
    text = 'A "quoted" line, with é, 中 and 😀.\n' * 30_000
    if streamed:
        upstream.streams(chunk(text), chunk(text, "stop"), "[DONE]")
    else:
        upstream.replies(completion(text * 2))
    reply = gateway.sdk("a").chat.completions.create(model="chat", **asking(text), stream=streamed)
    if streamed:
        assert "".join(event.choices[0].delta.content for event in reply) == text * 2
    else:
        assert reply.choices[0].message.content == text * 2
    assert upstream.seen[0].body["messages"][0]["content"].endswith(text)


def test_a_larger_body_limit_raises_the_default_budget_on_reload(gateway):
    assert gateway.gateway.sharing.memory.total_bytes == 1024 * MIB
    gateway.deployment.write_settings(max_body_bytes=128 * MIB)
    eventually(lambda: gateway.gateway.sharing.memory.total_bytes == 4096 * MIB)


def largest_body(sharing, tenant):
    """Bisect for the edge of a tenant's share, as a tenant could with the lengths that it declares."""

    def is_refused(size_bytes):
        with suppress(MemoryFullError), Resources(sharing, tenant) as resources:
            resources.set_memory(Use.BODY, size_bytes)
            return False
        return True

    return bisect.bisect_left(range(2**30), True, key=is_refused)


def test_a_share_shows_neither_a_held_reply_nor_another_tenants_request():
    sharing = Sharing()
    with Resources(sharing, "b") as accomplice, Resources(sharing, "c") as victim:
        alone = largest_body(sharing, "a")
        victim.set_memory(Use.BODY, 20 * MIB)
        assert largest_body(sharing, "a") == alone

        accomplice.set_memory(Use.BODY, 107 * MIB)  # One more MiB would begin the next eighth.
        with accomplice.for_held_reply() as held:
            held.set_memory(Use.HELD, 2 * MIB)
            assert largest_body(sharing, "a") == alone
        accomplice.set_memory(Use.REPLY, 2 * MIB)  # the control: the same reply, counted with all the rest
        assert largest_body(sharing, "a") < alone


@pytest.mark.without("hold")
def test_a_tenants_own_lack_of_memory_is_not_taken_for_the_upstreams_429(deploy, upstream):
    gateway = deploy(upstream.url, settings=SMALL_BUDGET)
    for _ in range(5):
        gateway.chat("b", **asking("word " * 10_000))
    upstream.seen.clear()
    upstream.replies(completion("x" * 8 * MIB))
    with Resources(gateway.gateway.sharing, "a") as other_requests:
        other_requests.set_memory(Use.UNSENT, 20 * MIB)
        assert gateway.chat().status_code == 429 and len(upstream.seen) == 1


def test_a_prompt_is_not_estimated_because_its_tenant_has_no_room_to_count_it(deploy, upstream, monkeypatch):
    async def no_room(*_, **__):
        raise MemoryFullError("rate_limit_exceeded", "No memory.")

    gateway = deploy(upstream.url)
    monkeypatch.setattr(TokenCounter, "tokenize", no_room)
    assert gateway.chat().status_code == 429 and not upstream.seen


@pytest.mark.held_and_unheld
def test_an_unread_stream_gives_its_slot_at_the_upstream_to_a_tenant_that_waits(deploy, upstream, monkeypatch):
    async def endless_for_a_stream(request, body):
        if "endless" not in str(body):
            return await answer(request, body)
        response = await open_stream(request)
        await response.write(frame(chunk("x" * 8000)) * 1500)
        await asyncio.sleep(120)
        return response

    monkeypatch.setattr(stalled_client, "CHECK_EVERY_S", 0.02)
    gateway = deploy(upstream.url, upstream={"concurrency": 1})
    upstream.handler = endless_for_a_stream
    with unread(gateway, stream=True, **asking("endless")) as status:
        assert (status, gateway.chat("b").status_code) == (200, 200)


@pytest.mark.without("hold")
def test_five_thousand_ordinary_streams_fit_in_one_tenants_default_share(gateway, upstream):
    upstream.hangs(chunk("Hello"))
    with gateway.stream(**asking("word " * 200)) as reply:
        assert reply.status_code == 200
        assert 5000 * used_bytes(gateway) < largest_body(Sharing(), "a")
