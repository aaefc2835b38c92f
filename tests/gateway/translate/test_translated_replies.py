"""What a reply becomes in each other dialect, however its stream is cut and ordered."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.requests import plain
from tests.support.translating import (
    DIRECTIONS,
    answered,
    meaning_of,
    read_by_sdk,
    reply_in,
    tool_in,
    translated,
    translation_of,
)

TEXT = st.text('ab Kō🙂\n"\\{}', max_size=12)
CALLS = st.lists(st.tuples(st.sampled_from(["weather", "clock"]), st.dictionaries(TEXT, TEXT, max_size=2)), max_size=3)
MEANINGS = st.tuples(TEXT, TEXT, CALLS.map(lambda calls: [(f"call_{n}", *call) for n, call in enumerate(calls)]))
USAGES = {
    "chat": {"prompt_tokens": 100, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 64}},
    "messages": {"input_tokens": 36, "cache_read_input_tokens": 64, "output_tokens": 5},
    "responses": {"input_tokens": 100, "output_tokens": 5, "input_tokens_details": {"cached_tokens": 64}},
}


def whole_of(dialect, meaning, **more):
    thought, text, calls = meaning
    functions = [(call_id, {"name": name, "arguments": json.dumps(given)}) for call_id, name, given in calls]
    if dialect == "chat":
        tool_calls = [{"id": call_id, "type": "function", "function": function} for call_id, function in functions]
        message = {"reasoning_content": thought, "content": text, "tool_calls": tool_calls}
        return {"choices": [{"message": message, "finish_reason": "stop", **more}], "usage": USAGES[dialect]}
    if dialect == "messages":
        content = [{"type": "thinking", "thinking": thought, "signature": "signed"}, {"type": "text", "text": text}]
        content += [{"type": "tool_use", "id": call_id, "name": name, "input": given} for call_id, name, given in calls]
        return {"content": content, "stop_reason": "end_turn", "usage": USAGES[dialect], **more}
    output = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": thought}], "encrypted_content": "signed"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]},
        *({"type": "function_call", "call_id": call_id, **function} for call_id, function in functions),
    ]
    return {"id": "resp_1", "status": "completed", "output": output, "usage": USAGES[dialect], **more}


def stream_of(dialect, meaning, random):
    """The events of a reply, with each text cut at random, and the pieces of its text and its calls interleaved."""
    thought, text, calls = meaning

    def cut(whole_text):
        cuts = sorted(random.sample(range(len(whole_text) + 1), min(len(whole_text), 3)))
        return [whole_text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]

    whole = whole_of(dialect, meaning)
    texts = [cut(thought), cut(text), *(cut(json.dumps(given)) for _, _, given in calls)]
    opening, parts, closing = {"chat": _chat, "messages": _messages, "responses": _responses}[dialect](whole, texts)
    events = opening + parts[0] + [part.pop(0) for part in parts[1:]]
    while waiting := [part for part in parts[1:] if part]:
        events.append(random.choice(waiting).pop(0))
    return events + closing


def chunk(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


def _chat(whole, texts):
    parts = [
        [chunk(**{key: piece}) for piece in pieces]
        for key, pieces in zip(["reasoning_content", "content"], texts, strict=False)
    ]
    for index, (call, pieces) in enumerate(zip(whole["choices"][0]["message"]["tool_calls"], texts[2:], strict=True)):
        first = call | {"function": {"name": call["function"]["name"]}}
        fragments = [first, *({"function": {"arguments": piece}} for piece in pieces)]
        parts.append([chunk(tool_calls=[{"index": index, **fragment}]) for fragment in fragments])
    return [chunk(role="assistant")], parts, [chunk("stop"), {"choices": [], "usage": whole["usage"]}, "[DONE]"]


def _messages(whole, texts):
    parts = []
    for index, (block, pieces) in enumerate(zip(whole["content"], texts, strict=True)):
        delta_type, key = {"thinking": ("thinking_delta", "thinking"), "text": ("text_delta", "text")}.get(
            block["type"], ("input_json_delta", "partial_json")
        )
        empty = block | ({"input": {}} if "input" in block else {key: ""})
        deltas = [
            {"type": "content_block_delta", "index": index, "delta": {"type": delta_type, key: piece}}
            for piece in pieces
        ]
        start = {"type": "content_block_start", "index": index, "content_block": empty}
        parts.append([start, *deltas, {"type": "content_block_stop", "index": index}])
    outcome = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": whole["usage"]}
    return [{"type": "message_start", "message": {"content": []}}], parts, [outcome, {"type": "message_stop"}]


def _responses(whole, texts):
    parts = []
    for index, (item, pieces) in enumerate(zip(whole["output"], texts, strict=True)):
        name = {"reasoning": "reasoning_summary_text", "message": "output_text"}.get(
            item["type"], "function_call_arguments"
        )
        announced = {key: item[key] for key in ("type", "call_id", "name") if key in item}
        events = [
            {"type": "response.output_item.added", "item": announced},
            *({"type": f"response.{name}.delta", "delta": piece} for piece in pieces),
            {"type": "response.output_item.done", "item": item},
        ]
        parts.append([event | {"output_index": index} for event in events])
    return (
        [{"type": "response.created", "response": {"id": "resp_1"}}],
        parts,
        [{"type": "response.completed", "response": whole}],
    )


def check_grammar(dialect, events):
    """Each block or item is opened, filled and closed before the next, and they are numbered from 0 without gaps."""
    key, opens, closes = (
        ("index", "_start", "_stop") if dialect == "messages" else ("output_index", "item.added", "item.done")
    )
    open_index, count = None, 0
    for event in (event for event in events if event != "[DONE]" and key in event):
        if event["type"].endswith(opens):
            assert (open_index, event[key]) == (None, count)
            open_index, count = count, count + 1
        assert event[key] == open_index
        if event["type"].endswith(closes):
            open_index = None
    assert open_index is None


@given(st.sampled_from(DIRECTIONS), MEANINGS, st.randoms(use_true_random=False))
def test_any_split_and_order_of_a_stream_gives_the_sdk_the_same_reply(direction, meaning, random):
    source, target = direction
    events = stream_of(target, meaning, random)
    whole, streamed = reply_in(source, target, whole_of(target, meaning)), reply_in(source, target, events)
    check_grammar(source, streamed)
    for reply in (whole, streamed, reply_in(source, target, events, held=True)):
        read = read_by_sdk(source, reply)
        assert meaning_of(source, read) == meaning
        assert read["usage"] == whole["usage"] and "64" not in str(read["usage"]) and "100" in str(read["usage"])
        if source != "responses":
            reason = read["stop_reason"] if source == "messages" else read["choices"][0]["finish_reason"]
            assert reason.startswith("tool_") == bool(meaning[2])


def test_text_is_passed_on_as_it_comes_and_a_delta_with_text_and_a_call_loses_neither():
    call = {"index": 0, "id": "c", "function": {"name": "weather", "arguments": "{}"}}
    events = reply_in("messages", "chat", [chunk(content="A"), chunk(content="B", tool_calls=[call]), chunk("stop")])
    assert [event["delta"]["text"] for event in events if "text" in event.get("delta", ())] == ["A", "B"]
    assert meaning_of("messages", read_by_sdk("messages", events)) == ("", "AB", [("c", "weather", {})])


def test_a_message_starts_with_the_gateways_count_and_ends_with_the_upstreams():
    first, *_, outcome, _ = reply_in("messages", "chat", [chunk("stop", content="A") | {"usage": USAGES["chat"]}])
    assert (first["message"]["usage"]["input_tokens"], outcome["usage"]["input_tokens"]) == (7, 100)


@pytest.mark.parametrize("source", ["chat", "messages", "responses"])
@pytest.mark.parametrize("is_filtered", [False, True])
def test_a_reply_that_was_cut_off_or_refused_says_so(source, is_filtered):
    reasons = {
        "chat": {"finish_reason": "content_filter" if is_filtered else "length"},
        "messages": {"stop_reason": "refusal" if is_filtered else "max_tokens"},
        "responses": {
            "status": "incomplete",
            "incomplete_details": {"reason": "content_filter" if is_filtered else "max_output_tokens"},
        },
    }
    for target in reasons.keys() - {source}:
        reply = reply_in(source, target, whole_of(target, ("", "Hal", []), **reasons[target]))
        assert reasons[source].items() <= (reply["choices"][0] if source == "chat" else reply).items()


def test_the_stop_string_is_named_if_the_engine_names_it():
    reply = reply_in("messages", "chat", whole_of("chat", ("", "A", []), stop_reason="END"), stop_sequences=["END"])
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "END")


@given(st.sampled_from(["chat", "messages"]), st.randoms(use_true_random=False))
def test_codex_gets_its_freeform_and_namespaced_calls_in_their_own_form(target, random):
    tools = [
        {"type": "custom", "name": "apply_patch"},
        {"type": "namespace", "name": "a__b", "description": "Files.", "tools": [tool_in("responses", "c__d")]},
    ]
    meaning = ("", "", [("c1", "apply_patch", {"input": '*** "Begin"\n'}), ("c2", "a__b__c__d", {"x": 1})])
    events = reply_in("responses", target, stream_of(target, meaning, random), tools=tools)
    *_, patch, namespaced = read_by_sdk("responses", events)["output"]
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "apply_patch", '*** "Begin"\n')
    assert (namespaced["type"], namespaced["namespace"], namespaced["name"]) == ("function_call", "a__b", "c__d")


def test_an_id_that_anthropic_would_refuse_reaches_the_client_plain_and_its_model_as_it_was():
    reply = reply_in("messages", "chat", whole_of("chat", ("", "", [("functions.Bash:0", "Bash", {})])))
    assert reply["content"][0]["id"].replace("-", "_").isidentifier()
    *_, assistant, result = translated("messages", answered("messages", plain("messages"), reply, ["Done."]), "chat")[
        "messages"
    ]
    assert assistant["tool_calls"][0]["id"] == result["tool_call_id"] == "functions.Bash:0"


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_reasoning_goes_back_only_to_its_upstream_and_only_for_its_tenant(source, target):
    reply = reply_in(source, target, whole_of(target, ("A private thought.", "", [("c", "weather", {})])))
    request = answered(source, plain(source), reply, ["Mild."])
    sent = json.dumps(translated(source, request, target))
    assert sent.count("A private thought.") == 1 and ("signed" in sent) == (target != "chat")
    assert "signed" not in json.dumps(reply)
    for stranger in ({"tenant": "b"}, {"account": b"other"}):
        translation = translation_of(source, request, target, **stranger)
        assert "private" not in str(translation.fields) and "cachewall-" not in str(translation.fields)
        assert translation.dropped


@pytest.mark.parametrize("source", ["messages", "responses"])
def test_geminis_signature_comes_back_on_its_call_although_it_came_late(source):
    signature = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    call = {"id": "c", "function": {"name": "weather", "arguments": '{"x":1}'}}
    events = reply_in(source, "chat", [chunk(tool_calls=[call]), chunk(tool_calls=[signature]), chunk("stop")])
    request = answered(source, plain(source), read_by_sdk(source, events), ["Mild."])
    assert translation_of(source, request, "chat").fields["messages"][1]["tool_calls"] == [
        call | {"type": "function"} | signature
    ]


def test_thinking_is_off_while_another_models_calls_are_being_answered():
    request = plain("responses", reasoning={"effort": "high"})
    own, foreign = (
        reply_in("responses", target, whole_of(target, ("Hm.", "", [("c", "f", {})])))
        for target in ("messages", "chat")
    )
    assert "thinking" in translated("responses", answered("responses", request, own, ["Mild."]), "messages")
    assert "thinking" not in translated("responses", answered("responses", request, foreign, ["Mild."]), "messages")
