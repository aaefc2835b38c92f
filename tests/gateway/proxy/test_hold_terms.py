"""Nothing that a tenant asks for makes a hit's schedule differ from a miss's. Real streams, on a virtual clock."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from cachewall.calls.outbound import Walls, build_call
from cachewall.calls.relay import Relay, builder_for
from cachewall.calls.size import PromptSize
from cachewall.dialects.responses.request import Compaction
from cachewall.proxy.hold import Holds
from cachewall.proxy.hold_terms import Gather, HoldTerms, terms_for
from cachewall.telemetry.request_log import Attempt
from cachewall.walls.curve_fitting import fit
from cachewall.walls.door import Door
from tests.support.provider import Provider, message_events, response_events
from tests.support.rebuilding import KEYRING, OWN, build, route_of
from tests.support.requests import plain
from tests.support.standin import chunk, completion, frame
from tests.support.stopwatch import TimedClient, VirtualLoop

HIT_S, MISS_S, TOKEN_S = 0.05, 0.9, 0.02
CURVE = fit((2000, 2000, seconds) for seconds in (0.88, 0.9, 0.92))
ROLE = {"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]}
PROVIDER = Provider()
REASONING = {
    "responses": {"reasoning": {"effort": "high"}, "store": False},
    "messages": {"thinking": {"type": "adaptive"}},
}


def ending(output_tokens):
    usage = {"prompt_tokens": 2000, "completion_tokens": output_tokens}
    return [(0, {"choices": [], "usage": usage}), (0, "[DONE]")]


def piece(index, text, finish=None):
    return {"choices": [{"index": index, "text": text, "finish_reason": finish}]}


def two_prompts(prefill_s):
    return [(0.01, piece(0, "a", "stop")), (prefill_s, piece(1, "b", "stop")), *ending(2)]


def two_choices(prefill_s):
    second = {"choices": [{"index": 1, "delta": {"content": "b"}, "finish_reason": "stop"}]}
    return [(0.01, chunk("a", "stop")), (prefill_s, second), *ending(2)]


def text_kept_back(prefill_s):
    return [(0, ROLE), (prefill_s + 40 * TOKEN_S, chunk("a")), (TOKEN_S, chunk("b", "stop")), *ending(42)]


def empty_chunks_and_then_text(prefill_s):
    return [(0, ROLE), (prefill_s, chunk("")), *[(TOKEN_S, chunk(""))] * 40, (0, chunk("a", "stop")), *ending(41)]


def only_a_role_before_the_prefill(prefill_s):
    return [(0, ROLE), (prefill_s, chunk("a")), (TOKEN_S, chunk("b", "stop")), *ending(2)]


def times_seen(dialect, request, script, *, naive, curve=CURVE):
    """When each piece and the end leave. A naive hold goes by the first text alone."""
    loop = VirtualLoop()
    call = build(dialect, request, force_stream=True)
    terms = terms_for(call, PromptSize(*[2000] * 4), Door(), curve, proven=False)
    builder = builder_for(call, request, "replica", "id", 1, gather=terms.gather is Gather.ALWAYS and not naive)
    encoder = call.dialect.encoder(request, builder.context)
    if naive:
        terms = HoldTerms(terms.deadline / call.dialect.generation_options(call.request).choices)

    async def next_chunk():
        wait_s, event = script.pop(0) if script else (0, b"")
        await asyncio.sleep(wait_s)
        return frame(event)

    headers = {"content-type": "text/event-stream"}
    response = SimpleNamespace(
        status=200,
        headers=headers,
        chunk=next_chunk,
        made_progress=int,
        report_backlog=bool,
        read_trailer=lambda: asyncio.sleep(0),
    )
    client = TimedClient(loop)

    async def run():
        writer = Holds(loop.time, lambda: 0).new_writer(client, "a", "chat", terms, bool)
        writer.start_attempt(builder, encoder)
        relay = Relay(
            call, builder, encoder, Attempt("", "", "", "", ""), writer.resources, writer.wait_until_end_is_due
        )
        await writer.deliver(lambda: relay.run(response, writer.write))

    loop.run_until_complete(run())
    loop.close()
    return [*client.writes, loop.time()]


def check_only_a_naive_hold_leaks(dialect, request, script):
    for naive in (False, True):
        hit, miss = (times_seen(dialect, request, script(seconds), naive=naive) for seconds in (HIT_S, MISS_S))
        assert (hit == pytest.approx(miss, abs=0.002)) != naive


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("dialect", "asked", "script"),
    [
        ("completions", {"prompt": ["hi", "long"]}, two_prompts),
        ("chat", {"n": 2}, two_choices),
        ("chat", {"stop": "x" * 200}, text_kept_back),
        ("chat", {"reasoning_effort": "high"}, text_kept_back),
    ],
    ids=["a list of prompts", "n", "a long stop", "hidden reasoning"],
)
def test_a_hit_and_a_miss_leave_together_where_the_first_text_would_part_them(dialect, asked, script, stream):
    request = plain(dialect, stream=stream, **asked)
    check_only_a_naive_hold_leaks(dialect, request, script)


@pytest.mark.parametrize("script", [empty_chunks_and_then_text, only_a_role_before_the_prefill])
def test_an_empty_chunk_counts_as_a_token_and_an_early_role_does_not(script):
    request = plain("chat", stream=True)
    hit, miss = (times_seen("chat", request, script(seconds), naive=False) for seconds in (HIT_S, MISS_S))
    assert hit == pytest.approx(miss, abs=0.002) and hit[0] >= CURVE.deadline(2000)


@pytest.mark.parametrize(("dialect", "asked"), REASONING.items())
def test_reasoning_that_is_never_announced_is_waited_out_in_every_dialect(dialect, asked):
    def script(prefill_s):
        whole, _ = getattr(PROVIDER, "_" + dialect)(plain(dialect), 2000, 0, [])
        field, encode = ("output", response_events) if dialect == "responses" else ("content", message_events)
        whole |= {field: whole[field][1:], "usage": whole["usage"] | {"output_tokens": 45}}
        opening, *events = encode(whole)
        return [(0, opening), (prefill_s + 40 * TOKEN_S, events[0]), *((0, event) for event in events[1:])]

    request = plain(dialect, stream=True, **asked)
    check_only_a_naive_hold_leaks(dialect, request, script)


@pytest.mark.parametrize("store", [True, False])
def test_the_id_of_a_stored_response_leaves_only_once_the_upstream_has_finished(store):
    _, events = PROVIDER._responses(plain("responses"), 2000, 0, [])
    script = [(0.2, event) for event in events]
    seen = times_seen("responses", plain("responses", stream=True, store=store), script, naive=False)
    assert (seen[0] >= 0.2 * len(events)) == store


@pytest.mark.parametrize("usage", [{"completion_tokens": 41}, {"completion_tokens": 1, "total_tokens": 2041}])
def test_reasoning_is_waited_out_on_an_upstream_that_is_silent_until_its_first_text(usage):
    def script(prefill_s):
        last = {"choices": [], "usage": {"prompt_tokens": 2000, **usage}}
        return [(prefill_s + 40 * TOKEN_S, chunk("a", "stop")), (0, last), (0, "[DONE]")]

    request, curve = plain("chat", stream=True, reasoning_effort="high"), CURVE._replace(opens_late_on="chat")
    hit, miss = (times_seen("chat", request, script(one), naive=False, curve=curve) for one in (HIT_S, MISS_S))
    assert hit == pytest.approx(miss, abs=0.002)


def end_of_a_large_reply(prefill_s, *, own_backlog_s, shares_account):
    """When a large reply ends, if each turn on its tenant's first account waits behind that tenant's other work."""
    loop = VirtualLoop()
    request = {"model": "chat", "input": "text"}
    call = build("embeddings", request)
    builder = builder_for(call, request, "replica", "id", 1)
    client = TimedClient(loop)

    async def run_behind_backlog(work, **_):
        await asyncio.sleep(own_backlog_s)
        return work()

    async def body(**_):
        await asyncio.sleep(prefill_s)
        return b'{"data":[{"embedding":"%b"}]}' % (b"A" * 100_000)

    async def run():
        client.resources.run = run_behind_backlog
        writer = Holds(loop.time, lambda: 0).new_writer(client, "a", "chat", HoldTerms(1.0), bool)
        how = (client.resources, None) if shares_account else (writer.resources, writer.wait_until_end_is_due)
        relay = Relay(call, builder, call.dialect.encoder(request, builder.context), Attempt("", "", "", "", ""), *how)
        response = SimpleNamespace(status=200, body=body, report_backlog=bool)
        return await writer.deliver(lambda: relay.run(response, writer.write))

    assert len(loop.run_until_complete(run()).body) > 100_000
    loop.close()
    return loop.time()


@pytest.mark.parametrize("shares_account", [False, True], ids=["as built", "control"])
def test_a_tenant_cannot_make_only_a_miss_overrun_by_keeping_its_own_turns_busy(shares_account):
    hit, miss = (end_of_a_large_reply(s, own_backlog_s=0.5, shares_account=shares_account) for s in (HIT_S, MISS_S))
    assert (hit == pytest.approx(miss, abs=0.002)) != shares_account


@pytest.mark.parametrize("size", [1000, 100_000])
def test_a_compaction_is_allowed_its_time_for_generation_whatever_its_size(size):
    def end_of(prefill_s):
        loop = VirtualLoop()
        request = {"model": "chat", "input": "text"}
        call = build_call(Compaction(), request, route_of("vllm"), Walls(KEYRING, OWN, salt=True, marker=False))
        builder = builder_for(call, request, "replica", "id", 1)
        output = [{"type": "compaction", "encrypted_content": "x" * size}]

        async def run_inline(work, **_):
            return work()

        async def body(**_):
            await asyncio.sleep(prefill_s + 16 * TOKEN_S)
            return json.dumps({"id": "r", "output": output, "usage": {"input_tokens": 9, "output_tokens": 16}}).encode()

        async def run():
            terms = HoldTerms(1.0, token_seconds=TOKEN_S, gather=Gather.ALWAYS)
            writer = Holds(loop.time, lambda: 0).new_writer(TimedClient(loop), "a", "chat", terms, bool)
            writer.resources.run = run_inline
            encoder = call.dialect.encoder(request, builder.context)
            writer.start_attempt(builder, encoder)
            attempt = Attempt("", "", "", "", "")
            relay = Relay(call, builder, encoder, attempt, writer.resources, writer.wait_until_end_is_due)
            await writer.deliver(lambda: relay.run(SimpleNamespace(status=200, body=body, report_backlog=bool), None))

        loop.run_until_complete(run())
        loop.close()
        return loop.time()

    assert [end_of(HIT_S), end_of(MISS_S)] == pytest.approx([1.0 + 16 * TOKEN_S] * 2, abs=0.002)


def whole_reply_times(prefills_s, *, asks_for_stream):
    """When each of one tenant's whole replies leaves. Its tokens put a hit before the deadline, a miss after."""
    loop = VirtualLoop()
    holds = Holds(loop.time, lambda: 0)
    call = build("chat", plain("chat"), force_stream=asks_for_stream)
    terms = terms_for(call, PromptSize(*[2000] * 4), Door(), CURVE, proven=False)

    async def run(prefill_s):
        started = loop.time()
        writer = holds.new_writer(TimedClient(loop), "a", "chat", terms, bool)
        builder = builder_for(call, plain("chat"), "replica", "id", 1)
        writer.start_attempt(builder, None)

        async def attempt():
            await asyncio.sleep(prefill_s + 40 * TOKEN_S)
            builder.whole(json.dumps(completion(usage={"prompt_tokens": 2000, "completion_tokens": 40})).encode())
            writer.note_whole_reply(1)

        await writer.deliver(attempt)
        return loop.time() - started

    times = [loop.run_until_complete(run(seconds)) for seconds in prefills_s]
    loop.close()
    return times


def test_a_request_that_goes_whole_is_held_by_its_end():
    hit, miss = whole_reply_times([HIT_S, MISS_S], asks_for_stream=False)
    assert hit == pytest.approx(miss, abs=0.002)


def test_an_upstream_that_ignores_the_stream_is_held_by_its_end_once_a_reply_was_late():
    first_hit, first_miss, hit, miss = whole_reply_times([HIT_S, MISS_S] * 2, asks_for_stream=True)
    assert first_hit < first_miss  # the control: held as if it were a first token, the reply shows its hit
    assert hit == pytest.approx(miss, abs=0.002)
