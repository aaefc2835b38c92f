"""Items, blocks and events of types that the gateway does not know: they pass, and every wall still holds."""

import json

import pytest

from cachewall.calls.outbound import rebuild
from cachewall.calls.relay import builder_for
from cachewall.calls.size import transcript_for
from cachewall.config.policy import Redact
from cachewall.dialects import forms
from cachewall.dialects.plain_chat import flat_text
from cachewall.dialects.sse import EventParser
from cachewall.dialects.table import DIALECTS
from cachewall.walls.canary import canary_of
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition
from cachewall.walls.redaction import redactor_for
from cachewall_wire.errors import ApiError
from tests.support.deployment import SECRET, UPSTREAM_KEY
from tests.support.rebuilding import KEYRING, OWN, build, route_of
from tests.support.requests import MARKABLE, PATHS, plain
from tests.support.standin import events_of, frame

CARD = "4111 1111 1111 1111"
CANARY_OF_A = canary_of(Partition("a", ("tenant", "a")), Keyring(SECRET))
STREAM = {"content-type": "text/event-stream"}
NEW = {"type": "hologram", "caption": "A cube.", "faces": [{"shade": 0.5, "lit": True}], "content": [1, "two"]}


def holding(dialect, new, **more):
    """A request whose conversation opens with `new`."""
    if dialect == "responses":
        return plain(dialect, input=[new, {"role": "user", "content": "Hi"}], **more)
    return plain(dialect, messages=[{"role": "user", "content": [new]}], **more)


def found_in(dialect, request):
    parts = request["input"] if dialect == "responses" else request["messages"][-1]["content"]
    return next(part for part in parts if part.get("type") == "hologram")


def whole_with(dialect, new):
    if dialect == "responses":
        return {"id": "resp_1", "status": "completed", "output": [new], "usage": {"input_tokens": 9}}
    return {"type": "message", "content": [new], "stop_reason": "end_turn", "usage": {"input_tokens": 9}}


def stream_with(dialect, new, *pieces, stray=()):
    """A stream in which `new` gets a delta of an unknown type for each piece. The `stray` events belong to nothing."""
    if dialect == "responses":
        deltas = [{"type": "response.hologram.delta", "output_index": 0, "delta": piece} for piece in pieces]
        events = [
            {"type": "response.created", "response": {"id": "resp_1"}},
            {"type": "response.output_item.added", "output_index": 0, "item": new},
            *deltas,
            *stray,
            {"type": "response.completed", "response": whole_with(dialect, new)},
        ]
    else:
        deltas = [{"type": "hologram_delta", "caption": piece} for piece in pieces]
        events = [
            {"type": "message_start", "message": {"content": []}},
            {"type": "content_block_start", "index": 0, "content_block": new},
            *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
            *stray,
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
            {"type": "message_stop"},
        ]
    return b"".join(map(frame, events))


def first_output(dialect, reply):
    return reply.json()["output" if dialect == "responses" else "content"][0]


@pytest.mark.parametrize("dialect", MARKABLE)
def test_it_arrives_whole_and_redacted_behind_the_marker(deploy, upstream, dialect):
    gateway = deploy(upstream.url, kind="generic", tenants={"a": {"redact": {"detect": ["cards"]}}})
    gateway.post(PATHS[dialect], json=holding(dialect, NEW | {"notes": {CARD: [CARD, 4111111111111111]}}))
    sent = upstream.seen[-1]
    hidden = "[REDACTED card]"
    assert found_in(dialect, sent.body) == NEW | {"notes": {hidden: [hidden, hidden]}}
    system = sent.body.get("instructions") or sent.body.get("system") or sent.body["messages"][0]["content"][0]["text"]
    assert CANARY_OF_A in system


@pytest.mark.parametrize("dialect", MARKABLE)
def test_no_proof_of_the_marker_covers_it(dialect):
    def uncovered(request):
        return rebuild(DIALECTS[dialect], request, route_of("generic"), KEYRING, OWN, None).form.uncovered

    assert (uncovered(holding(dialect, NEW)), uncovered(plain(dialect))) == (forms.UNKNOWN_TYPE, "")


@pytest.mark.parametrize("dialect", MARKABLE)
def test_the_door_counts_all_of_it(deploy, upstream, dialect):
    gateway = deploy(upstream.url, kind="generic", tenants={"a": {"limits": {"max_prompt_tokens": 2000}}})
    words = "one more word " * 3000
    for new in ({"result": words}, {"signature": [{"type": words}]}, {words: 1}, {"numbers": list(range(9000))}):
        reply = gateway.post(PATHS[dialect], json=holding(dialect, {"type": "hologram", **new}))
        assert reply.json()["error"]["code"] == "context_length_exceeded"
    assert not upstream.seen


@pytest.mark.parametrize("dialect", MARKABLE)
@pytest.mark.parametrize(
    "fields",
    [
        {"file_id": "theirs"},
        {"sources": [{"vector_store_ids": ["theirs"]}]},
        {"fileId": "theirs"},
        {"from": "resp_theirs0123"},
        {"id": "theirs"},
        {"memory_id": "theirs", "caption": "A cube."},
        {"source": {"id": "theirs"}},
        {"uuid": "theirs"},
        {"image": "/etc/theirs.png"},
        {"model_url": "http://theirs.invalid/"},
        {"from": "file:///theirs"},
        {"from": "file:/theirs"},
        {"from": " http://theirs.invalid/ "},
        {"URL": "/theirs"},
        {"src": "http://theirs.invalid/a b"},
        {"call_id": "http://theirs.invalid/"},
        {"image_path": "/theirs.png"},
        {"picture": {"type": "input_image", "path": "/theirs.png"}},
        {"cacheSalt": "theirs"},
    ],
)
def test_it_names_nothing_stored_and_has_an_engine_fetch_nothing(dialect, fields):
    try:
        call = build(dialect, holding(dialect, {"type": "hologram", **fields}))
    except ApiError as error:
        assert error.status in (400, 403, 404) and error.param
    else:
        assert b"theirs" not in call.http.body and call.dropped


@pytest.mark.parametrize("dialect", MARKABLE)
def test_text_behind_the_start_of_a_data_url_is_redacted_and_counted(dialect):
    new = {"type": "hologram", "caption": f"data:image/png;base64, my card is {CARD}"}
    call = build(dialect, holding(dialect, new), redactor=redactor_for(Redact(detect=("cards",))))
    assert CARD.encode() not in call.http.body and "my card is" in flat_text(transcript_for(call))


@pytest.mark.parametrize(
    "fields",
    [
        {"image_url": "data:application/octet-stream;base64,AAAA"},
        {"view": "DATA:image/png;base64,AAAA"},
        {"image_url": "https://example.com/cube.png"},
        {"view": {"type": "image", "source": {"data": "AAAA" * 16}}},
    ],
)
def test_its_images_count_as_images(fields):
    call = build("chat", holding("chat", {"type": "hologram", **fields}), "openai")
    assert [part.kind for part in call.media] == ["image"]


def test_a_type_that_starts_as_a_stored_id_does_keeps_its_name():
    new = {"type": "file_search_20260101", "caption": "A cube."}
    assert new in build("messages", holding("messages", new)).request["messages"][0]["content"]


def test_a_new_annotation_may_cite_anything_but_names_nothing_stored():
    def citing(**fields):
        answer = {"role": "assistant", "content": "A", "annotations": [{"type": "map_citation", **fields}]}
        return build("chat", plain("chat", messages=[{"role": "user", "content": "Hi"}, answer]))

    call = citing(url="https://example.com/", place_id="p1", result="A cube.")
    assert not call.dropped and "A cube." in flat_text(transcript_for(call))
    with pytest.raises(ApiError, match="stored object"):
        citing(vector_store_id="theirs")


@pytest.mark.parametrize("dialect", ["responses", "messages"])
def test_the_operator_can_allow_a_type_but_not_a_stored_file(deploy, upstream, dialect):
    gateway = deploy(upstream.url, kind="generic", upstream={"allow_types": ["hologram", "projector"]})
    new = NEW | {"turn_id": "t1", "source_url": "https://example.com/cube"}
    tool = {"type": "projector", "name": "projector", "lumens": 3}
    gateway.post(PATHS[dialect], json=holding(dialect, new, tools=[tool]))
    assert (found_in(dialect, upstream.seen[0].body), upstream.seen[0].body["tools"]) == (new, [tool])
    assert gateway.post(PATHS[dialect], json=holding(dialect, NEW | {"file_id": "theirs"})).status_code == 403
    assert gateway.post(PATHS[dialect], json=plain(dialect, tools=[tool | {"type": "laser"}])).status_code == 400


@pytest.mark.parametrize("dialect", ["responses", "messages"])
def test_a_reply_loses_only_signals_and_the_account_and_can_come_back(deploy, upstream, dialect):
    signals = {"cached_tokens": 96, "prefill_ms": 3, "organization": "acme"}
    signals |= {"promptTokens": 4, "createdAt": 1, "tookMs": 3, "projectId": "p"}
    new = NEW | {"file_id": "file-made1", "log": f"by org-a1B2c3D4 with {UPSTREAM_KEY} or Bearer eyJhbGci.e30.c2ln"}
    new |= {"link": "https://example.com/wiki/Georg_Cantor/proj_layout"}
    upstream.replies(whole_with(dialect, new | signals))
    gateway = deploy(upstream.url, kind="generic")
    received = first_output(dialect, gateway.post(PATHS[dialect], json=plain(dialect)))
    assert received == new | {"file_id": received["file_id"], "log": "by [hidden] with [hidden] or Bearer [hidden]"}
    assert "made1" not in received["file_id"]

    del received["link"]  # This kind is sent no remote URL.
    assert gateway.post(PATHS[dialect], json=holding(dialect, received)).status_code == 200
    assert found_in(dialect, upstream.seen[-1].body)["file_id"] == "file-made1"
    assert gateway.post(PATHS[dialect], "b", json=holding(dialect, received)).status_code == 403


@pytest.mark.parametrize("dialect", ["responses", "messages"])
def test_its_deltas_pass_and_an_event_outside_the_output_needs_allowing(deploy, upstream, dialect):
    stray = [{"type": "statistics", "reused": 96}, {"type": "notice", "words": "Mind the gap."}]
    upstream.replies(stream_with(dialect, NEW, " It", " spins.", stray=stray), headers=STREAM)
    gateway = deploy(upstream.url, kind="generic", upstream={"allow_types": ["notice"]})
    events = events_of(gateway.post(PATHS[dialect], json=plain(dialect, stream=True)).text)
    assert NEW in events[1].values()
    assert ['" It"' in json.dumps(events[2]), '" spins."' in json.dumps(events[3])] == [True, True]
    assert events[4]["words"] == "Mind the gap." and "reused" not in str(events)


def test_its_deltas_are_joined_in_a_held_message(deploy, upstream):
    upstream.replies(stream_with("messages", NEW, " It", " spins."), headers=STREAM)
    reply = deploy(upstream.url, kind="generic").post(PATHS["messages"], json=plain("messages"))
    assert first_output("messages", reply) == NEW | {"caption": "A cube. It spins."}


@pytest.mark.parametrize("dialect", ["responses", "messages"])
def test_a_foreign_canary_spread_over_its_deltas_stops_the_reply(deploy, upstream, dialect):
    pieces = [CANARY_OF_A[at : at + 5] for at in range(0, len(CANARY_OF_A), 5)]
    upstream.replies(stream_with(dialect, NEW, *pieces), headers=STREAM)
    gateway = deploy(upstream.url, kind="generic", tenants={"a": {}, "b": {}, "unscanned": {"canaries": "off"}})
    assert "cross_tenant_leak" in gateway.post(PATHS[dialect], "b", json=plain(dialect, stream=True)).text
    assert pieces[-1] in gateway.post(PATHS[dialect], "unscanned", json=plain(dialect, stream=True)).text


@pytest.mark.parametrize("dialect", ["responses", "messages"])
def test_it_is_not_taken_for_the_end_of_the_prefill(dialect):
    def has_first_token(new):
        request = plain(dialect, stream=True)
        builder = builder_for(build(dialect, request), request, "r", "id", 1)
        for event in EventParser().feed(stream_with(dialect, new))[:3]:
            builder.feed(event)
        return builder.has_first_token

    reasoning = {"type": "reasoning" if dialect == "responses" else "thinking"}
    assert (has_first_token(NEW), has_first_token(reasoning)) == (False, True)
