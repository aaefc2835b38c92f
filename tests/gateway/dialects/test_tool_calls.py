"""Each fragment of a streamed tool call reaches its call, however loosely the provider frames it."""

import json
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachewall.dialects.chat.json_progress import JsonProgress
from cachewall.walls.canary import LeakError, canary_of
from tests.support.call_fragments import (
    CALLS,
    IDS,
    INDEXES,
    LIMA,
    NAMES,
    ODD_STREAMS,
    OSLO,
    TWO,
    call,
    fragment,
    fragments_of,
    stream_of,
)
from tests.support.chat_replies import assembled, chunks_of, deltas_in, reply_of, streamed, whole
from tests.support.rebuilding import KEYRING, OTHER, OWN

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "clock")]


def calls_in(reply):
    return reply["choices"][0]["message"]["tool_calls"]


def test_calls_one_after_another_under_every_framing():
    expected = whole(reply_of({"tool_calls": CALLS}, "tool_calls"))
    for indexes, ids, names, has_header in product(INDEXES, IDS, NAMES, (False, True)):
        if (ids, names) == ("fresh", "repeated") and (has_header or indexes == "for each fragment"):
            continue  # Every label is new or says nothing, so each of these is a valid stream of more calls.
        fragments = []
        for number, one in enumerate(CALLS):
            fragments += fragments_of(number, one, indexes, ids, names, has_header=has_header)
        assert assembled(stream_of(fragments)) == expected, (indexes, ids, names, has_header)
        assert assembled(chunks_of({"tool_calls": fragments})) == expected, (indexes, ids, names, has_header)


@pytest.mark.parametrize(
    ("indexes", "ids"),
    [*product(["own", "from one", "sparse"], IDS), ("always zero", "repeated"), ("none", "repeated")],
)
@pytest.mark.parametrize("has_header", [False, True])
def test_interleaved_calls(indexes, ids, has_header):
    calls = [call("c1", "weather", '{"city": "La Paz", "days": 2}'), call("c2", "weather", '{"city": "Lima", "z": 3}')]
    each = [fragments_of(n, one, indexes, ids, "once", has_header=has_header) for n, one in enumerate(calls)]
    assert calls_in(assembled(stream_of([one for pair in zip(*each, strict=True) for one in pair]))) == calls


@pytest.mark.parametrize("name", ODD_STREAMS)
def test_odd_streams(name):
    fragments, calls = ODD_STREAMS[name]
    assert assembled(stream_of(fragments), tools=TOOLS) == whole(reply_of({"tool_calls": calls}, "tool_calls"))
    if name != "custom tools":  # whose last letter waits for the next chunk
        assert deltas_in(streamed(stream_of(fragments))) == deltas_in(stream_of(fragments))


def test_a_legacy_function_call_with_its_name_repeated():
    deltas = [{"function_call": {"name": "weather", "arguments": piece}} for piece in ('{"city": "Paz', '"}')]
    message = assembled(chunks_of(*deltas, finish="function_call"))["choices"][0]["message"]
    assert message["function_call"] == {"name": "weather", "arguments": '{"city": "Paz"}'}


@pytest.mark.parametrize(
    ("kind", "tool_choice", "streamed_reason", "reason"),
    [
        ("generic", "auto", "stop", "tool_calls"),
        ("generic", "auto", "length", "length"),
        ("openai", TOOLS[0], "stop", "stop"),
        ("gemini", TOOLS[0], "stop", "tool_calls"),
    ],
)
def test_the_finish_reason_is_the_whole_replys(kind, tool_choice, streamed_reason, reason):
    chunks = stream_of([fragment(None, "c1", "weather", OSLO)], streamed_reason)
    assert assembled(chunks, kind, tool_choice=tool_choice)["choices"][0]["finish_reason"] == reason


def test_text_that_might_begin_a_canary_stays_with_its_own_call():
    fragments = [fragment(0, "c1", "weather", '{"city": "La Paz'), fragment(0, "c2", "clock", '{"unit": "Hz"}')]
    assert deltas_in(streamed(chunks_of({"tool_calls": fragments}))) == [{"tool_calls": fragments}]
    assert [delta["tool_calls"] for delta in deltas_in(streamed(stream_of(fragments)))] == [
        [fragment(0, "c1", "weather", '{"city": "La Pa')],
        [fragment(0, arguments="z")],
        fragments[1:],
    ]


@pytest.mark.parametrize("indexes", INDEXES)
@pytest.mark.parametrize("rebuild", [streamed, assembled])
def test_a_canary_is_followed_through_the_fragments_of_its_call(indexes, rebuild):
    def stream_with(canary):
        calls = [call(f"c{number}", "clock", json.dumps({"n": text})) for number, text in enumerate([canary, "z" * 20])]
        each = [fragments_of(n, one, indexes, "repeated", "once", has_header=False) for n, one in enumerate(calls)]
        return stream_of([one for pair in zip(*each, strict=True) for one in pair]), stream_of(each[0])

    for stream in stream_with(canary_of(OTHER, KEYRING)):
        with pytest.raises(LeakError):
            rebuild(stream)
    assert "zqx" not in json.dumps(rebuild(stream_with(canary_of(OWN, KEYRING))[1]))


@given(st.dictionaries(st.text('{}[]"\\a', max_size=4), st.lists(st.text('{}[]"\\a', max_size=4), max_size=2)))
def test_json_is_complete_at_its_last_character_and_no_sooner(value):
    progress, seen = JsonProgress(), []
    for character in json.dumps(value):
        progress.add(character)
        seen.append(progress.is_complete)
    assert seen[-1] and not any(seen[:-1])


def test_a_held_reply_has_the_calls_that_the_upstream_made(gateway, upstream):
    upstream.streams(*stream_of([fragment(0, "c1", "weather", OSLO), fragment(0, "c2", "clock", LIMA)]), "[DONE]")
    assert calls_in(gateway.chat().json()) == TWO and upstream.seen[0].body["stream"]
