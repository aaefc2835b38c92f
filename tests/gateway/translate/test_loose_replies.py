"""Replies that upstreams frame loosely, or that hold more than text and calls."""

import json
from itertools import product

import pytest

from cachewall_wire.errors import ApiError
from tests.support.call_fragments import (
    CALLS,
    IDS,
    INDEXES,
    LIMA,
    NAMES,
    ODD_STREAMS,
    OSLO,
    fragment,
    fragments_of,
    stream_of,
)
from tests.support.chat_replies import chunks_of, reply_of
from tests.support.requests import IMAGE
from tests.support.translating import meaning_of, read_by_sdk, reply_in, tool_in

SOURCE = {"url": "https://example.com/oslo", "title": "Oslo", "start_index": 0, "end_index": 4}
IN_OSLO, IN_LIMA = ("weather", json.loads(OSLO)), ("weather", json.loads(LIMA))


def read(source, target, reply, **options):
    tools = [tool_in(source), tool_in(source, "clock")]
    return read_by_sdk(source, reply_in(source, target, reply, tools=tools, **options))


def said(source, target, reply, **options):
    """The text that the client's SDK ends up with, and each call's name and arguments."""
    _, text, calls = meaning_of(source, read(source, target, reply, **options))
    assert len({call_id for call_id, _, _ in calls if call_id}) == len(calls)
    return text, [call[1:] for call in calls]


def names_and_arguments(calls):
    pairs = [(call["function"]["name"], call["function"]["arguments"] or {}) for call in calls]
    return [(name, json.loads(given) if isinstance(given, str) else given) for name, given in pairs]


def test_chat_calls_under_every_framing():
    for indexes, ids, names, has_header in product(INDEXES, IDS, NAMES, (False, True)):
        if (ids, names) == ("fresh", "repeated") and (has_header or indexes == "for each fragment"):
            continue  # Each of these is a valid stream of more calls.
        each = [fragments_of(n, one, indexes, ids, names, has_header=has_header) for n, one in enumerate(CALLS)]
        stream = stream_of([one for fragments in each for one in fragments])
        assert said("messages", "chat", stream) == ("", names_and_arguments(CALLS)), (indexes, ids, names, has_header)


@pytest.mark.parametrize("name", [name for name in ODD_STREAMS if name != "custom tools"])
def test_odd_chat_streams(name):
    fragments, calls = ODD_STREAMS[name]
    expected = names_and_arguments(calls[::-1] if name == "out of order" else calls)
    for source in ("messages", "responses"):
        assert said(source, "chat", stream_of(fragments)) == ("", expected)


@pytest.mark.parametrize(
    ("fragments", "expected"),
    [
        ([fragment(0, "c", "weather", "{}"), fragment(0, "c", "weather", OSLO)], [IN_OSLO]),
        (
            [
                *(fragment(index, f"c{index}", "weather", "{}") for index in (0, 1)),
                *(fragment(index, arguments=text) for index, text in enumerate([OSLO, LIMA])),
            ],
            [IN_OSLO, IN_LIMA],
        ),
        ([fragment(0, "c", "weather", OSLO), fragment(0, arguments=OSLO)], [IN_OSLO]),
        ([fragment(0, "c", "weather", OSLO), fragment(1, "c2", "", "")], [IN_OSLO]),
        ([fragment(0, "c", "weather", " "), fragment(0, arguments=OSLO)], [IN_OSLO]),
        ([fragment(0, "c", "clock", " ")], [("clock", {})]),
        ([fragment(0, "c", "clock", "nu"), fragment(0, arguments="ll")], [("clock", {})]),
        ([fragment(0, "c", "weather", "Os"), fragment(0, arguments="lo")], [("weather", {"arguments": "Oslo"})]),
    ],
)
def test_placeholders_and_arguments_that_are_no_object(fragments, expected):
    assert said("messages", "chat", stream_of(fragments)) == ("", expected)
    assert said("messages", "chat", stream_of(fragments), held=True) == ("", expected)


def test_arguments_that_change_after_the_client_has_them_fail_the_reply():
    with pytest.raises(ApiError, match="could not be read"):
        said("messages", "chat", stream_of([fragment(0, "c", "weather", OSLO), fragment(0, arguments=LIMA)]))


def test_a_legacy_function_call_is_a_call():
    call = {"name": "weather", "arguments": OSLO}
    stream = chunks_of({"function_call": call | {"arguments": OSLO[:3]}}, {"function_call": {"arguments": OSLO[3:]}})
    for reply in (reply_of({"function_call": call}), stream):
        assert said("responses", "chat", reply) == ("", [IN_OSLO])


def test_content_in_parts():
    parts = [{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "No"}, {"type": "refusal", "refusal": "."}]
    assert meaning_of("messages", read("messages", "chat", reply_of({"content": parts}))) == ("Hm.", "No.", [])


@pytest.mark.parametrize(
    "message",
    [{"images": [{"image_url": {"url": IMAGE}}]}, {"content": [{"type": "image_url", "image_url": {"url": IMAGE}}]}],
)
def test_an_image_in_a_reply_is_refused_by_name(message):
    for reply in (reply_of(message), chunks_of(message)):
        with pytest.raises(ApiError, match="image"):
            said("messages", "chat", reply)


def test_a_reply_that_the_engine_gave_up_is_not_taken_for_finished():
    with pytest.raises(ApiError, match="before the reply was complete"):
        said("messages", "chat", chunks_of({"content": "Hal"}, finish="abort"))


@pytest.mark.parametrize("source", ["messages", "responses"])
def test_chats_citations_arrive(source):
    text, annotations = {"content": "Mild."}, {"annotations": [{"type": "url_citation", "url_citation": SOURCE}]}
    listed = {"citations": [SOURCE["url"]]}
    replies = [reply_of(text | annotations), chunks_of(text, annotations), chunks_of(annotations, text)]
    for reply in (*replies, reply_of(text) | listed, [one | listed for one in chunks_of(text, {"content": ""})]):
        result = read(source, "chat", reply)
        assert (meaning_of(source, result)[1], json.dumps(result).count(SOURCE["url"])) == ("Mild.", 1)


def event(name, **fields):
    return {"type": f"response.{name}", **fields}


def completed(*output):
    return event("completed", response={"id": "r", "status": "completed", "output": list(output)})


def message(text="Mild.", annotations=(), **more):
    content = [{"type": "output_text", "text": text, "annotations": list(annotations)}]
    return {"type": "message", "role": "assistant", "content": content, **more}


def call(call_id, arguments, **more):
    return {"type": "function_call", "call_id": call_id, "name": "weather", "arguments": arguments, **more}


def test_a_responses_citations_arrive():
    item = message(annotations=[{"type": "url_citation", **SOURCE}])
    stream = [event("output_text.delta", delta="Mild."), event("output_item.done", item=item), completed(item)]
    for reply in (completed(item)["response"], stream):
        annotations = read("chat", "responses", reply)["choices"][0]["message"]["annotations"]
        assert annotations == [{"type": "url_citation", "url_citation": SOURCE}]


WHOLE = [message(), call("c1", OSLO), call("c2", LIMA)]
THOUGHT = {"type": "reasoning", "summary": []}
RESPONSES_STREAMS = {
    "only the end": [completed(*WHOLE)],
    "only whole items": [*(event("output_item.done", item=item) for item in WHOLE), completed()],
    "no positions": [
        event("output_text.delta", delta="Mild."),
        *(event("output_item.done", item=item) for item in WHOLE),
        completed(*WHOLE),
    ],
    "one index for all": [
        *(event("output_item.done", output_index=0, item=item | {"id": f"i{n}"}) for n, item in enumerate(WHOLE)),
        completed(),
    ],
    "other ids and one more item at the end": [
        *(event("output_item.done", output_index=n, item=item | {"id": f"i{n}"}) for n, item in enumerate(WHOLE)),
        completed(THOUGHT, message(id="j"), call("d1", OSLO, id="j1"), call("d2", LIMA, id="j2")),
    ],
    "all items end last": [
        event("output_text.delta", item_id="m", delta="Mild."),
        event("output_item.added", item=call("c1", "")),
        event("function_call_arguments.delta", item_id="fc_c1", delta=OSLO),
        event("output_item.added", item=call("c2", "")),
        event("function_call_arguments.delta", item_id="fc_c2", delta=LIMA),
        *(event("output_item.done", item=item) for item in WHOLE),
        completed(*WHOLE),
    ],
    "the last deltas are missing": [
        event("output_text.delta", output_index=0, delta="Mi"),
        event("output_item.done", output_index=0, item=WHOLE[0]),
        event("output_item.added", output_index=1, item=call("c1", "")),
        event("function_call_arguments.delta", output_index=1, delta=OSLO[:5]),
        completed(*WHOLE),
    ],
    "no item ends": [
        event("output_text.done", output_index=0, text="Mild."),
        event("output_item.added", output_index=1, item=call("c1", "")),
        event("function_call_arguments.done", output_index=1, arguments=OSLO),
        event("output_item.added", output_index=2, item=call("c2", LIMA)),
        completed(),
    ],
}


@pytest.mark.parametrize("name", RESPONSES_STREAMS)
def test_odd_responses_streams(name):
    for source in ("chat", "messages"):
        assert said(source, "responses", RESPONSES_STREAMS[name]) == ("Mild.", [IN_OSLO, IN_LIMA])


def test_reasoning_with_nothing_in_it_makes_no_block():
    assert len(read("messages", "responses", completed(THOUGHT, message())["response"])["content"]) == 1


def test_arguments_that_follow_their_blocks_stop_are_not_lost():
    block = {"type": "tool_use", "id": "c", "name": "weather", "input": {}}
    stream = [
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_stop", "index": 0},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": OSLO}},
        {"type": "message_stop"},
    ]
    assert said("chat", "messages", stream) == said("chat", "messages", stream, held=True) == ("", [IN_OSLO])
