"""Split serving over real sockets and Gloo, with the workers on threads."""

import asyncio
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from cachewall_backend.kv_transfer import messages, piece_budget, receiver, sender
from cachewall_backend.kv_transfer.channel import Channel
from tests.support.model import serve_engine
from tests.support.servers import eventually
from tests.support.split import serve_split
from tests.support.tiny import complete, text_of_reference

pytestmark = pytest.mark.slow

PROMPT = list(range(100, 170))


@pytest.fixture
def serve_tiny(tiny, cleanup):
    return lambda engine, **settings: cleanup.enter_context(serve_engine(engine, folder=tiny[0], **settings))


@pytest.fixture
def split(tiny, tiny_engine, cleanup, monkeypatch):
    monkeypatch.setattr(messages, "PIECE_BYTES", 24 * 1024)  # a page and a half, so that a prompt has several pieces

    def start(*prefill_tokens, **settings):
        engines = [tiny_engine(role="prefill", kv_tokens=tokens) for tokens in prefill_tokens or [256]]
        return cleanup.enter_context(serve_split(tiny_engine(role="decode", **settings), *engines, folder=tiny[0]))

    return start


def test_the_real_model_gives_the_same_logprobs_and_hits_as_one_process(new_engine, start_backend):
    story = "The lighthouse keeper counted the ships that passed in the night. " * 12
    asked = [
        (story + "Then", "a"),
        (story + "At dawn", "a"),
        (story + "Then", "b"),
        (story, None),
        (story, None),
        ("A", "a"),
    ]

    def answers(backend):
        replies = [complete(backend, prompt, 12, salt, logprobs=5).json() for prompt, salt in asked]
        return [(one["choices"], one["usage"]["prompt_tokens_details"]["cached_tokens"]) for one in replies]

    with serve_split(new_engine(), new_engine(), new_engine()) as (decode, *prefills):
        assert (together := answers(decode)) == answers(start_backend())
        assert [hit > 100 for _, hit in together] == [False, True, False, False, False, False]
        assert (
            decode.stats()["transferred_tokens"] > 500 and sum(one.stats()["prompt_tokens"] for one in prefills) > 600
        )


def test_a_hit_on_the_prefill_worker_serves_a_second_decode_worker(split, tiny_engine, serve_tiny):
    first, prefill = split()
    second = serve_tiny(tiny_engine(role="decode"), role="decode", prefill=(prefill.url[:-3],))
    eventually(lambda: second.stats()["prefill_workers"])
    usages = [
        complete(*one).json()["usage"] for one in ((first, PROMPT, 2), (second, PROMPT, 2), (second, PROMPT, 2, "b"))
    ]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 64, 0]


def test_a_prompt_between_the_two_pools_gets_400_and_reaches_neither(split):
    decode, small, large = split(96, 512)
    assert decode.http.get("/v1/models").json()["data"][0]["max_model_len"] == 96
    refused = complete(decode, range(96), 1)
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert not any(one.stats()["prompt_tokens"] for one in (decode, small, large))
    assert complete(decode, range(95), 1).status_code == 200


@pytest.mark.parametrize("wrong", ["checksum", "owner", "partition", "transfer", "start", "length"])
def test_a_piece_that_does_not_match_fails_its_request_and_the_next_is_served(split, tiny, monkeypatch, wrong):
    decode, prefill = split()
    manifest, send = sender.Manifest, Channel.send

    def misdescribed(**fields):
        said = manifest(**fields)
        changes = {"owner": "x", "partition": bytes(32), "transfer": "x", "start": said.start + 1, "end": said.end + 1}
        keys = {"start": ["start", "end"], "length": ["end"]}.get(wrong, [wrong])
        return said._replace(**{key: changes[key] for key in keys})

    def flipped(self, values):
        values[-1, -1, -1] += 1e-3
        return send(self, values)

    with monkeypatch.context() as patch:
        patch.setattr(*(Channel, "send", flipped) if wrong == "checksum" else (sender, "Manifest", misdescribed))
        error = complete(decode, PROMPT, 4).json()["error"]
    assert error["code"] == "kv_transfer_failed" and f"wrong {wrong}" in error["message"]
    eventually(lambda: decode.is_idle() and prefill.is_idle() and decode.stats()["prefill_workers"])
    assert not decode.engine.store.data.any() and decode.stats()["generated_tokens"] == 0
    reply = complete(decode, PROMPT, 4)
    assert reply.status_code == 200, reply.text
    assert reply.json()["choices"][0]["text"] == text_of_reference(tiny, PROMPT, 4)


def test_a_timeout_fails_the_request_and_frees_nothing_until_the_write_has_ended(split, monkeypatch):
    (decode, _), copy_in, go_on = split(), receiver.copy_in, threading.Event()
    monkeypatch.setattr(receiver, "TRANSFER_TIMEOUT_S", 2)
    monkeypatch.setattr(receiver, "copy_in", lambda *args: go_on.wait(60) and copy_in(*args))
    assert complete(decode, PROMPT, 4).json()["error"]["code"] == "kv_transfer_failed"
    assert (decode.stats()["running"], decode.stats()["pages"]["held"]) == (0, 5)
    go_on.set()
    eventually(decode.is_idle)
    assert not decode.engine.store.data.any()


@pytest.mark.parametrize(("places", "arrived_early"), [(8, 2), (1, 1)])
def test_a_piece_travels_while_the_last_is_written_if_there_is_a_place_for_it(
    split, tiny, monkeypatch, places, arrived_early
):
    monkeypatch.setattr(piece_budget, "MAX_PIECES_HELD", places)
    decode, prefill = split()
    decode.engine.overlaps = prefill.engine.overlaps = True
    receive, copy_in = Channel.receive, receiver.copy_in
    events = []

    def recorded_receive(channel, buffer):
        events.append("receive")
        return receive(channel, buffer)

    def late_copy_in(*arguments):
        eventually(lambda: len(events) >= arrived_early)
        copy_in(*arguments)
        events.append("written")

    monkeypatch.setattr(Channel, "receive", recorded_receive)
    monkeypatch.setattr(receiver, "copy_in", late_copy_in)
    assert complete(decode, PROMPT, 4).json()["choices"][0]["text"] == text_of_reference(tiny, PROMPT, 4)
    assert (events.index("written"), events.count("written")) == (arrived_early, 5)


def test_a_prefill_worker_that_hears_late_of_its_sent_pieces_refuses_no_pull(split, tiny, monkeypatch):
    """The first two sends end, and the third pull arrives, while the worker's event loop is held up."""
    decode, _ = split()
    send, sends, is_held_up = Channel.send, [], threading.Event()

    def hold_up_the_loop():
        is_held_up.set()
        time.sleep(0.3)

    def late_send(channel, values):
        sends.append(values)
        if len(sends) == 1:
            communicate = channel._communicate
            channel._communicate = lambda *arguments: (communicate(*arguments), is_held_up.wait(30))
        elif len(sends) == 2:
            asyncio.get_running_loop().call_later(0.05, hold_up_the_loop)
        return send(channel, values)

    monkeypatch.setattr(Channel, "send", late_send)
    reply = complete(decode, PROMPT, 4)
    assert reply.status_code == 200, reply.text
    assert reply.json()["choices"][0]["text"] == text_of_reference(tiny, PROMPT, 4)


def test_a_third_piece_is_refused_while_two_have_not_been_sent(split, monkeypatch):
    monkeypatch.setattr(sender, "_PLACE_WAIT_S", 0.1)
    decode, _ = split()
    send, never_sent = Channel.send, []

    def send_that_never_ends(channel, values):
        send(channel, values)
        never_sent.append(asyncio.get_running_loop().create_future())
        return never_sent[-1]

    monkeypatch.setattr(Channel, "send", send_that_never_ends)
    assert "refused it" in complete(decode, PROMPT, 4).json()["error"]["message"]
    assert len(never_sent) == 2


def test_a_worker_of_the_last_protocol_is_refused(tiny_engine, serve_tiny):
    prefill = serve_tiny(tiny_engine(role="prefill"), role="prefill")
    refused = prefill.http.post(
        "/handoff/join", json={"layout": messages.kv_layout(prefill.engine) | {"protocol": "2"}}
    )
    assert "differ in their protocol: 3 here, 2 there" in refused.json()["error"]["message"]


def test_1000_random_cancellations_give_no_wrong_token_and_lose_no_page(split, tiny):
    (decode, *prefills), rng = split(256, 320, max_running=6, kv_tokens=320), random.Random(0)
    prompts = [[rng.randrange(512) for _ in range(rng.randint(30, 120))] for _ in range(12)]
    expected = [text_of_reference(tiny, prompt, 6) for prompt in prompts]

    def one(number):
        at, body = number % len(prompts), {"model": "served", "max_tokens": 6, "temperature": 0, "ignore_eos": True}
        body |= {"prompt": prompts[at], "cache_salt": f"salt {number % 40}", "cache_owner": f"owner {number % 4}"}
        try:
            reply = decode.http.post(
                "/v1/completions", json=body, timeout=60 if number % 6 == 0 else rng.uniform(0.001, 0.06)
            )
        except httpx.TimeoutException:
            return "cancelled"
        return "right" if reply.json()["choices"][0]["text"] == expected[at] else "wrong"

    results = []
    with ThreadPoolExecutor(8) as callers:
        while results.count("cancelled") < 1000 and len(results) < 20_000:
            results += callers.map(one, range(len(results), len(results) + 120))
    assert results.count("cancelled") >= 1000 and results.count("right") >= 200 and "wrong" not in results
    for worker in (decode, *prefills):
        eventually(worker.is_idle)
        stats = worker.stats()
        assert stats["ownership_violations"] == stats["failed_transfers"] == 0
        assert int(worker.engine.store.data.any(dim=(0, 2, 3)).sum()) == stats["pages"]["cached"]


def test_workers_that_differ_do_not_pair(tiny_engine, serve_tiny, caplog):
    (other := tiny_engine(role="prefill")).fingerprint = "a fine-tune"
    prefill = serve_tiny(other, role="prefill")
    decode = serve_tiny(tiny_engine(role="decode"), role="decode", prefill=(prefill.url[:-3],))
    eventually(lambda: "differ in their model" in caplog.text)
    assert decode.http.get("/readyz").status_code == complete(decode, PROMPT, 1).status_code == 503


def test_the_control_routes_need_the_key_and_the_channel_binds_only_its_address(split):
    _, prefill = split()
    for route in ("/erase", "/handoff/join", "/handoff/order", "/handoff/pull", "/handoff/ping"):
        assert prefill.http.post(route, headers={"authorization": "Bearer wrong"}, json={}).status_code == 401
        assert prefill.http.post(route, json={}).status_code == 400
    assert complete(prefill, PROMPT, 1).status_code == 404
    listening = [one.laddr.ip for one in psutil.Process().net_connections() if one.status == psutil.CONN_LISTEN]
    assert len(listening) >= 4 and set(listening) == {"127.0.0.1"}


def test_an_erasure_reaches_the_prefill_workers(split):
    decode, prefill = split()
    complete(decode, PROMPT, 1, cache_owner="gone")
    eventually(prefill.is_idle)
    assert decode.engine.store.data.any() and prefill.engine.store.data.any()
    assert decode.http.post("/erase", json={"cache_owner": "gone"}).json() == {"erased_pages": 8}
    assert not decode.engine.store.data.any() and not prefill.engine.store.data.any()
