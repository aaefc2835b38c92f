"""Requests and replies of every dialect, rebuilt without a socket."""

import copy
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachewall.calls.relay import builder_for
from cachewall.config.policy import Redact
from cachewall.dialects.sse import EventParser
from cachewall.dialects.table import DIALECTS
from cachewall.dialects.upstream_errors import RawUpstreamError
from cachewall.providers.unsafe_fields import UNSAFE_FIELDS
from cachewall.walls.canary import LeakError, canary_of
from cachewall.walls.redaction import Redactor
from cachewall_wire.errors import ApiError
from tests.support.provider import CALLS, Provider
from tests.support.rebuilding import KEYRING, OTHER, OWN, build
from tests.support.requests import GENERATIVE, MARKABLE, objects_in, plain, rich
from tests.support.standin import events_of, frame

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "id", "text"]), inner, max_size=2)
    ),
    max_leaves=4,
)
PROVIDER = Provider()


def provided(dialect, cached=0, calls=(), text="Ready, Kōbe 🙂 quiz"):
    """What a provider would answer: whole, and as the bytes of a stream."""
    PROVIDER.text, PROVIDER._numbers = text, iter([1])
    whole, events = getattr(PROVIDER, "_" + dialect)(plain(dialect), 100, cached, calls)
    return whole, b"".join(map(frame, events))


def rebuilt(dialect, reply, *, assemble=False, text="Hello"):
    """`reply` is an object, or the reads of a stream."""
    request = plain(
        dialect, text, stream=isinstance(reply, list) and not assemble, stream_options={"include_usage": True}
    )
    builder = builder_for(build(dialect, request, force_stream=assemble), request, "r", "id", 1)
    encoder = DIALECTS[dialect].encoder(request, builder.context)
    if isinstance(reply, dict):
        return encoder.encode([builder.whole(json.dumps(reply).encode())])
    parser, rebuilt.sent = EventParser(), b""
    for read in reply:
        for event in parser.feed(read):
            rebuilt.sent += encoder.encode(builder.feed(event))
    last = encoder.encode(builder.finish())
    return encoder.encode(builder.assembled()) if assemble else rebuilt.sent + last


def text_in(dialect, stream):
    events = [event for event in events_of(stream.decode()) if event != "[DONE]"]
    if dialect == "responses":
        return "".join(event.get("delta", "") for event in events)
    if dialect == "messages":
        return "".join(event.get("delta", {}).get("text", "") for event in events)
    return "".join(c.get("text") or c.get("delta", {}).get("content", "") for event in events for c in event["choices"])


@pytest.mark.parametrize("dialect", MARKABLE)
def test_a_rich_request_passes_intact_and_in_order(dialect):
    call = build(dialect, rich(dialect), salt=False)
    assert call.http.body == msgspec.json.encode(rich(dialect) | {"model": "served"}) and not call.dropped


@pytest.mark.parametrize("dialect", MARKABLE)
def test_marking_leaves_the_tenants_own_request_as_it_was(dialect):
    request = rich(dialect)
    assert build(dialect, request, marker=True).http.body.count(b"zqx") == (4 if dialect == "messages" else 5)
    assert request == rich(dialect)


@pytest.mark.parametrize("dialect", MARKABLE)
def test_no_hostile_field_at_any_depth_goes_upstream(dialect):
    for at in range(len(list(objects_in(rich(dialect))))):
        for name in (*sorted(UNSAFE_FIELDS.keys() - {"return_*", "context"}), "return_meta_info", "never_heard_of"):
            request = rich(dialect)
            target = list(objects_in(request))[at]
            target[name] = "hostile"
            try:
                call = build(dialect, request)
            except ApiError as error:
                assert error.status in (400, 403, 404) and name in error.param
            else:
                assert b"hostile" not in call.http.body and name in call.dropped


@given(st.sampled_from(MARKABLE), st.integers(0, 1000), st.integers(0, 1000), JSON)
def test_any_value_anywhere_is_rebuilt_or_refused_with_a_reason(dialect, at, which, value):
    request = rich(dialect)
    targets = list(objects_in(request))
    target = targets[at % len(targets)]
    target[list(target)[which % len(target)]] = value
    try:
        body = build(dialect, request, marker=True, redactor=Redactor(Redact(("cards",)))).http.body
        DIALECTS[dialect].opening(request)
        DIALECTS[dialect].generation_options(json.loads(body))
    except ApiError as error:
        assert error.status in (400, 403, 404) and error.param
    else:
        assert b"zqx" in body


@given(st.sampled_from(GENERATIVE), st.booleans(), st.integers(0, 1000), st.integers(0, 1000), JSON)
def test_any_value_anywhere_in_a_reply_is_rebuilt_or_an_upstream_error(dialect, stream, at, which, value):
    whole, events = provided(dialect, calls=CALLS)
    reply = events_of(events.decode()) if stream else whole
    targets = [target for target in objects_in(reply) if target]
    target = targets[at % len(targets)]
    target[list(target)[which % len(target)]] = value
    try:
        assert (
            rebuilt(dialect, [frame(event) for event in reply], assemble=bool(which % 2))
            if stream
            else rebuilt(dialect, reply)
        )
    except RawUpstreamError:
        pass
    except ApiError as error:
        assert error.status == 502


@pytest.mark.parametrize("dialect", MARKABLE)
def test_redaction_reaches_all_prompt_text(dialect):
    secret = "sk-proj-" + "a1B2" * 8
    redacted = build(dialect, rich(dialect, f"Use {secret}."), redactor=Redactor(Redact(("secrets",))), salt=False)
    expected = json.dumps(rich(dialect, "Use [REDACTED secret].") | {"model": "served"})
    assert json.dumps(json.loads(redacted.http.body)).replace(" ", "") == expected.replace(" ", "")
    assert secret.encode() in build(dialect, rich(dialect, secret)).http.body


@pytest.mark.parametrize("dialect", [*GENERATIVE, "embeddings"])
@pytest.mark.parametrize("calls", [(), CALLS])
def test_a_hit_with_unheard_of_timings_at_every_level_looks_like_a_miss(dialect, calls):
    def with_timings(reply):
        for target in list(objects_in(reply)):
            target["warp_ms"] = 17
        return reply

    (miss, miss_events), (hit, hit_events) = provided(dialect, 0, calls), provided(dialect, 96, calls)
    assert rebuilt(dialect, with_timings(copy.deepcopy(hit))) == rebuilt(dialect, miss)
    if miss_events:
        events = [frame(event) for event in with_timings(events_of(hit_events.decode()))]
        events.insert(2, frame({"type": "response.cache_warm", "choices": [], "warp_ms": 17}))
        assert hit_events != miss_events and rebuilt(dialect, events) == rebuilt(dialect, [miss_events])


@pytest.mark.parametrize("dialect", GENERATIVE)
def test_a_stream_split_at_any_byte_gives_the_same(dialect):
    stream = provided(dialect)[1].replace(b"\\u014d", "ō".encode()).replace(b"data: ", b"data:").replace(b"\n", b"\r\n")
    expected = rebuilt(dialect, [stream])
    assert text_in(dialect, expected) == "Ready, Kōbe 🙂 quiz"
    assert rebuilt(dialect, [bytes([byte]) for byte in stream]) == expected
    assert all(
        rebuilt(dialect, [stream[:at], stream[at:]]) == expected
        for at in range(0, len(stream), 1 + len(stream) // 1500)
    )


@pytest.mark.parametrize("dialect", GENERATIVE)
@pytest.mark.parametrize("calls", [(), CALLS])
def test_a_reply_assembled_from_a_stream_equals_the_whole_one(dialect, calls):
    whole, events = provided(dialect, calls=calls)
    assert json.loads(rebuilt(dialect, [events], assemble=True)) == json.loads(rebuilt(dialect, whole))


@pytest.mark.parametrize("dialect", GENERATIVE)
@pytest.mark.parametrize("offset", range(5))
def test_canaries_in_text(dialect, offset):
    own, foreign, pad = canary_of(OWN, KEYRING), canary_of(OTHER, KEYRING), "." * offset
    whole, events = provided(dialect, text=f"{pad}a {own} b")
    assert text_in(dialect, rebuilt(dialect, [events])) == f"{pad}a  b" and b"zqx" not in rebuilt(dialect, whole)
    whole, events = provided(dialect, text=f"{pad}a {foreign} b")
    for reply in (whole, [events]):
        with pytest.raises(LeakError):
            rebuilt(dialect, reply)
        assert rebuilt(dialect, reply, text=f"Repeat {foreign}")
    with pytest.raises(LeakError):
        rebuilt(dialect, [events])
    assert "zqx" not in text_in(dialect, rebuilt.sent)


@pytest.mark.parametrize("dialect", MARKABLE)
def test_a_foreign_canary_in_tool_arguments(dialect):
    foreign = canary_of(OTHER, KEYRING)
    whole, events = provided(dialect, calls=[("call_one", {"note": f"{foreign[:9].upper()}\n{foreign[9:]}"})])
    for reply in (whole, [events]):
        with pytest.raises(LeakError):
            rebuilt(dialect, reply)
