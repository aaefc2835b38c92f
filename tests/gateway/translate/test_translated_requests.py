"""What a request becomes in each other dialect."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachewall.dialects.table import DIALECTS
from cachewall_wire.errors import ApiError
from tests.support.provider import declared_type_of, undeclared
from tests.support.rebuilding import build
from tests.support.requests import IMAGE, MARKABLE, SCHEMA, objects_in, plain, rich
from tests.support.translating import DIRECTIONS, HOME_KINDS, answered, tool_in, translated, translation_of

HI = {"role": "user", "content": "Hi"}
PDF = "data:application/pdf;base64,JVBERi0="
WORDS = st.text('abc Kō\n"', min_size=1, max_size=6).filter(str.strip)
CALLS = st.lists(
    st.tuples(st.sampled_from(["weather", "clock"]), st.dictionaries(WORDS, WORDS, max_size=2)), max_size=3
)
REPLIES = st.lists(st.tuples(WORDS | st.just(""), CALLS).filter(any), min_size=1, max_size=4)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "name", "text"]), inner, max_size=2)
    ),
    max_leaves=4,
)


def reply_of(dialect, text, calls):
    """A whole reply, from a text and calls that are each an id, a name and arguments."""
    if dialect == "messages":
        blocks = [{"type": "tool_use", "id": one, "name": name, "input": given} for one, name, given in calls]
        return {"content": ([{"type": "text", "text": text}] if text else []) + blocks}
    functions = [(one, {"name": name, "arguments": json.dumps(given)}) for one, name, given in calls]
    if dialect == "chat":
        tool_calls = [{"id": one, "type": "function", "function": function} for one, function in functions]
        return {"choices": [{"message": {"role": "assistant", "content": text or None, "tool_calls": tool_calls}}]}
    message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    items = [{"type": "function_call", "call_id": one, **function} for one, function in functions]
    return {"output": ([message] if text else []) + items}


def conversation(dialect, replies, call_id="call_{}_{}"):
    """Each request of an agent's conversation."""
    system = {
        "chat": {"messages": [{"role": "system", "content": "Be brief."}, HI]},
        "messages": {"system": "Be brief."},
    }
    opening = system.get(dialect, {"instructions": "Be brief."})
    requests = [plain(dialect, "Hi", tools=[tool_in(dialect), tool_in(dialect, "clock")]) | opening]
    for turn, (text, calls) in enumerate(replies):
        numbered = [(call_id.format(turn, number), *call) for number, call in enumerate(calls)]
        requests.append(answered(dialect, requests[-1], reply_of(dialect, text, numbered), "xyz"))
    return requests


def turns_of(body):
    return body.get("messages") or body["input"]


def with_arguments_decoded(value):
    if isinstance(value, list):
        return list(map(with_arguments_decoded, value))
    if not isinstance(value, dict):
        return value
    return {key: json.loads(one) if key == "arguments" else with_arguments_decoded(one) for key, one in value.items()}


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_a_rich_request_keeps_its_parts_and_has_only_fields_that_the_sdk_declares(source, target):
    body = translated(source, _without_shell(rich(source, "Some text.")), target, kind=_kind(target))
    sent = json.dumps(body)
    assert not undeclared(body, declared_type_of(DIALECTS[target].path))
    assert sent.count("Some text.") == json.dumps(_without_shell(rich(source, "Some text."))).count("Some text.")
    assert sent.count("iVBORw0KGgo=") == json.dumps(rich(source)).count("iVBORw0KGgo=")
    assert sent.count("call_one") >= 2
    assert sent.count('{"zone": {"type": "string"}, "city"') == 2  # The keys of both schemas keep their order.


def _kind(target):
    return "anthropic" if target == "messages" else "openai"


def _without_shell(request):
    if "input" not in request:
        return request
    return request | {"input": [item for item in request["input"] if "shell" not in item.get("type", "")]}


@given(
    st.sampled_from(DIRECTIONS), REPLIES, st.sampled_from(["call_{}_{}", "call_{1}", "functions.Bash:{}{}" + "x" * 70])
)
def test_each_turn_extends_the_one_before_byte_for_byte(direction, replies, call_id):
    source, target = direction
    bodies = [translated(source, request, target) for request in conversation(source, replies, call_id)]
    for earlier, later in zip(bodies, bodies[1:], strict=False):  # noqa: RUF007
        assert json.dumps(turns_of(later)).startswith(json.dumps(turns_of(earlier)).removesuffix("]"))
        assert json.dumps(later | {"messages": 0, "input": 0}) == json.dumps(earlier | {"messages": 0, "input": 0})


@given(st.sampled_from(DIRECTIONS), REPLIES)
def test_a_round_trip_keeps_the_meaning(direction, replies):
    source, target = direction
    third = next(dialect for dialect in MARKABLE if dialect not in direction)
    request = conversation(source, replies)[-1]
    there = translation_of(source, request, target, kind="generic").fields
    back = translation_of(target, there, source, kind="generic").fields
    before, after = (translation_of(source, one, third).fields for one in (request, back))
    for key in ("messages", "input", "system", "instructions", "tools"):
        assert with_arguments_decoded(before.get(key)) == with_arguments_decoded(after.get(key))


@given(st.sampled_from(DIRECTIONS), st.integers(0, 1000), st.integers(0, 1000), JSON)
def test_any_value_anywhere_is_translated_or_refused_with_a_reason(direction, at, which, value):
    source, target = direction
    request = _without_shell(rich(source))
    holders = list(objects_in(request))
    holder = holders[at % len(holders)]
    holder[list(holder)[which % len(holder)]] = value
    try:
        body = build(target, translation_of(source, request, target).fields, HOME_KINDS[target], marker=True).http.body
    except ApiError as error:
        assert error.status in (400, 403) and error.param
    else:
        assert b"zqx" in body


@pytest.mark.parametrize("target", ["chat", "responses"])
def test_the_billing_block_is_left_out(target):
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=0a1b2;"}, {"type": "text", "text": "Be brief."}]
    assert translated("messages", plain("messages", system=system), target) == translated(
        "messages", plain("messages", system="Be brief."), target
    )


def test_a_late_system_message_stays_in_place_after_the_results():
    request = conversation("messages", [("", [("weather", {}), ("clock", {})])])[-1]
    request["messages"].insert(2, {"role": "system", "content": "Hurry."})
    messages = translated("messages", request, "chat")["messages"]
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "tool", "tool", "user"]
    assert (messages[0]["content"], messages[-1]["content"]) == ("Be brief.", "Hurry.")


def test_arguments_in_a_string_are_not_encoded_again():
    arguments = '{ "zone":1.0,   "city": "K\\u014dbe" }'
    call = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": arguments}
    message = translated("responses", plain("responses", input=[HI, call]), "chat")["messages"][1]
    assert message["tool_calls"][0]["function"]["arguments"] == arguments


@pytest.mark.parametrize("source", ["chat", "responses"])
def test_anthropic_gets_breakpoints_and_an_engine_does_not(source):
    request = conversation(source, [])[0]
    body = translated(source, request, "messages")
    assert body["cache_control"] == body["system"][-1]["cache_control"] == {"type": "ephemeral"}
    assert "cache_control" not in str(translated(source, request, "messages", kind="generic"))


@pytest.mark.parametrize("target", ["chat", "messages"])
def test_freeform_and_namespaced_tools_become_functions_in_the_history_too(target):
    patch = {
        "type": "custom",
        "name": "apply_patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "a: /x/"},
    }
    tools = [patch, {"type": "namespace", "name": "mcp__files__", "tools": [tool_in("responses", "read")]}]
    history = [
        HI,
        {"type": "custom_tool_call", "call_id": "c1", "name": "apply_patch", "input": "*** Begin"},
        {"type": "function_call", "call_id": "c2", "namespace": "mcp__files__", "name": "read", "arguments": "{}"},
        {"type": "custom_tool_call_output", "call_id": "c1", "output": "Done."},
        {"type": "function_call_output", "call_id": "c2", "output": "Text."},
    ]
    body = translated("responses", plain("responses", tools=tools, input=history), target)
    assert re.findall(r'"name": "(\w+)"', json.dumps(body)) == ["apply_patch", "mcp__files__read"] * 2
    assert "a: /x/" in str(body["tools"][0])
    assistant = with_arguments_decoded(body["messages"][1])  # One message has both calls.
    assert "{'input': '*** Begin'}" in str(assistant) and "c2" in str(assistant)


@pytest.mark.parametrize(
    ("target", "model", "call_id", "allowed"),
    [
        ("chat", "served", "x" * 41, r"\w{1,40}"),
        ("chat", "served", "functions.Bash:0", r"functions\.Bash:0"),
        ("chat", "mistral-large", "toolu_01", r"[A-Za-z0-9]{9}"),
        ("messages", "served", "functions.Bash:0", r"[\w-]+"),
    ],
)
def test_an_id_changes_only_if_it_would_be_refused_and_alike_in_the_result(target, model, call_id, allowed):
    request = conversation("responses", [("", [("weather", {})])], call_id)[-1]
    sent = json.dumps(translated("responses", request, target, model=model))
    first, second = re.findall(r'"(?:id|tool_call_id|tool_use_id)": "(.*?)"', sent)
    assert first == second and re.fullmatch(allowed, first)


def test_ids_that_an_engine_used_twice_differ_for_anthropic():
    request = conversation("chat", [("", [("weather", {})])] * 2, "call_0")[-1]
    ids = re.findall(r'"(?:id|tool_use_id)": "(.*?)"', json.dumps(translated("chat", request, "messages")))
    assert ids[0] == ids[1] == "call_0" != ids[2] == ids[3]


def test_long_and_clashing_names_are_short_and_distinct():
    names = ["mcp__" + "x" * 70 + "a", "mcp__" + "x" * 70 + "b", "files__read", "has.dot"]
    tools = [tool_in("responses", name) for name in names]
    tools.append({"type": "namespace", "name": "files", "tools": [tool_in("responses", "read")]})
    sent = [
        tool["function"]["name"] for tool in translated("responses", plain("responses", tools=tools), "chat")["tools"]
    ]
    assert len(set(sent)) == 5 and all(re.fullmatch(r"[\w-]{1,64}", name) for name in sent)


@pytest.mark.parametrize("source", ["chat", "messages"])
def test_nothing_turns_strict_by_itself(source):
    formats = {
        "chat": {"response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": SCHEMA}}},
        "messages": {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    }
    body = translated(source, plain(source, tools=[tool_in(source)], **formats[source]), "responses")
    assert body["tools"][0]["strict"] is body["text"]["format"]["strict"] is False


def test_images_in_results_follow_all_of_the_turns_tool_messages():
    request = conversation("responses", [("", [("weather", {}), ("clock", {})])])[-1]
    request["input"][-2]["output"] = [{"type": "input_image", "image_url": IMAGE}]
    *_, first, second, last = translated("responses", request, "chat")["messages"]
    assert (first["role"], second["role"], last["role"]) == ("tool", "tool", "user")
    assert last["content"][-1] == {"type": "image_url", "image_url": {"url": IMAGE}}


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_a_document_arrives(source, target):
    parts = {
        "chat": {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF}},
        "responses": {"type": "input_file", "filename": "a.pdf", "file_data": PDF},
        "messages": {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="},
            "title": "a.pdf",
        },
    }
    turns = {"input" if source == "responses" else "messages": [{"role": "user", "content": [parts[source]]}]}
    assert turns_of(translated(source, plain(source) | turns, target))[0]["content"] == [parts[target]]


@pytest.mark.parametrize(
    ("source", "fields", "target", "model", "expected"),
    [
        (
            "chat",
            {"reasoning_effort": "high"},
            "messages",
            "claude-opus-5",
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}},
        ),
        (
            "chat",
            {"reasoning_effort": "high", "max_tokens": 4000},
            "messages",
            "claude-sonnet-4-5-20250929",
            {"thinking": {"type": "enabled", "budget_tokens": 2000}},
        ),
        (
            "chat",
            {"reasoning_effort": "low"},
            "messages",
            "claude-sonnet-4-20250514",
            {"thinking": {"type": "enabled", "budget_tokens": 2048}},
        ),
        ("chat", {"temperature": 1.5, "top_p": 0.5}, "messages", "claude-opus-4-6", {"temperature": 1, "top_p": None}),
        ("chat", {"temperature": 0.5}, "messages", "claude-opus-4-7", {"temperature": None}),
        ("chat", {"stop": "END"}, "messages", "served", {"stop_sequences": ["END"], "max_tokens": 32000}),
        (
            "chat",
            {"tools": [tool_in("chat")], "tool_choice": "required", "parallel_tool_calls": False},
            "messages",
            "served",
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        ),
        (
            "messages",
            {"thinking": {"type": "enabled", "budget_tokens": 20000}},
            "chat",
            "served",
            {"reasoning_effort": "high", "max_tokens": 16},
        ),
        (
            "messages",
            {"output_config": {"effort": "max"}, "max_tokens": 1},
            "responses",
            "served",
            {"reasoning": {"effort": "max", "summary": "auto"}, "max_output_tokens": 16, "store": False},
        ),
        (
            "messages",
            {"tools": [tool_in("messages")], "tool_choice": {"type": "tool", "name": "weather"}},
            "responses",
            "served",
            {"tool_choice": {"type": "function", "name": "weather"}},
        ),
        (
            "responses",
            {"input": [HI, {"type": "configuration_update", "reasoning": {"effort": "xhigh"}}]},
            "chat",
            "served",
            {"reasoning_effort": "high"},
        ),
        (
            "responses",
            {
                "tools": [tool_in("responses"), tool_in("responses", "clock")],
                "tool_choice": {
                    "type": "allowed_tools",
                    "mode": "auto",
                    "tools": [{"type": "function", "name": "clock"}],
                },
            },
            "chat",
            "served",
            {"tools": [tool_in("chat", "clock")]},
        ),
    ],
)
def test_settings(source, fields, target, model, expected):
    body = translated(source, plain(source) | fields, target, model=model)
    assert {key: body.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("source", "fields", "target", "named"),
    [
        ("responses", {"previous_response_id": "resp_1"}, "chat", "send the whole history"),
        ("responses", {"conversation": "conv_1"}, "chat", "`conversation`"),
        ("responses", {"background": True}, "messages", "`background`"),
        ("responses", {"input": [{"type": "item_reference", "id": "msg_1"}]}, "chat", "`input[0].id`"),
        ("responses", {"input": [{"type": "compaction", "encrypted_content": "x"}]}, "chat", "`compaction`"),
        (
            "responses",
            {"input": [HI, {"type": "web_search_call", "action": {"query": "x"}}]},
            "chat",
            "`web_search_call`",
        ),
        (
            "responses",
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "chat",
            "`tool_choice`",
        ),
        ("responses", {"moderation": {"model": "m"}}, "messages", "`moderation`"),
        ("responses", {"input": [{"type": "hologram", "caption": "x"}]}, "chat", "`hologram`"),
        ("chat", {"n": 2}, "responses", "`n`"),
        ("chat", {"logprobs": True}, "messages", "`logprobs`"),
        ("chat", {"stop": ["END"]}, "responses", "`stop`"),
        ("chat", {"structured_outputs": {"regex": "a"}}, "messages", "`structured_outputs`"),
        ("chat", {"response_format": {"type": "json_object"}}, "messages", "`json_object`"),
        (
            "chat",
            {"messages": [{"role": "user", "content": [{"type": "input_audio", "input_audio": "AAAA"}]}]},
            "messages",
            "`input_audio`",
        ),
        ("messages", {"messages": [HI, {"role": "assistant", "content": "Well,"}]}, "chat", "an assistant's turn"),
        ("messages", {"container": "container_1"}, "chat", "`container`"),
        ("messages", {"inference_geo": "us"}, "responses", "`inference_geo`"),
    ],
)
def test_what_has_no_counterpart_is_refused_by_name(source, fields, target, named):
    with pytest.raises(ApiError, match=re.escape(named)) as refusal:
        translation_of(source, plain(source) | fields, target)
    assert refusal.value.status == 400


@pytest.mark.parametrize(
    ("source", "fields", "target", "dropped"),
    [
        (
            "responses",
            {"tools": [{"type": "web_search"}, {"type": "tool_search"}]},
            "chat",
            ["tools.web_search", "tools.tool_search"],
        ),
        (
            "responses",
            {"text": {"verbosity": "low"}, "store": True, "mood": 1},
            "messages",
            ["mood", "text.verbosity", "store"],
        ),
        (
            "chat",
            {"seed": 1, "presence_penalty": 0.5, "n": 1, "logprobs": False},
            "messages",
            ["seed", "presence_penalty"],
        ),
        (
            "messages",
            {"system": [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]},
            "chat",
            ["system.cache_control"],
        ),
        ("messages", {"context_management": {"edits": []}}, "responses", ["context_management"]),
    ],
)
def test_what_is_harmless_is_dropped_and_named(source, fields, target, dropped):
    assert list(translation_of(source, plain(source) | fields, target).dropped) == dropped
