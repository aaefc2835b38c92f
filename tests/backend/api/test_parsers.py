"""Reasoning, content and calls are told apart, however a reply's text is split."""

import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachewall_backend.api.choice_parser import ChoiceParser
from cachewall_backend.api.lenient_json import LenientReader
from cachewall_backend.api.reasoning import THINK, ReasoningBlock
from cachewall_backend.api.tools import HERMES, LLAMA, MISTRAL, CallableTools

CALL = '{"name": "weather", "arguments": {"city": "Lima"}}'
BARE = CALL.replace("arguments", "parameters")
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
LIMA = ("weather", {"city": "Lima"})
UNCHANGED = None


def parse(text, step, tool_format=HERMES, finish_reason="stop", is_open=False):
    parser = ChoiceParser(ReasoningBlock(THINK, is_open), CallableTools(tool_format, frozenset(["weather"])))
    pieces = [parser.push(text[at : at + step], None) for at in range(0, len(text), step)]
    pieces.append(parser.push("", finish_reason))
    calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in pieces[-1].calls]
    return "".join(piece.reasoning for piece in pieces), "".join(piece.content for piece in pieces), calls


@pytest.mark.parametrize(
    ("text", "is_open", "reasoning", "content"),
    [
        ("<think>\nTwo and\n\ntwo.\n</think>\n\nFour.\n", False, "Two and\n\ntwo.", "Four.\n"),
        ("\n<think></think>Four.", False, "", "Four."),
        ("Two and two.</think>Four.", True, "Two and two.", "Four."),
        ("<think>Two.</think>Four.", True, "Two.", "Four."),
        ("<think>Two </thi", False, "Two </thi", ""),
        ("<th", True, "<th", ""),
        (" <th", False, "", " <th"),
        (" Write <think>x</think>.", False, "", " Write <think>x</think>."),
        ("<think>a</think>b</think>c", False, "a", "b</think>c"),
        (f"<think>{TAGGED}</think>No.", False, TAGGED, "No."),
    ],
)
def test_only_a_block_at_the_start_is_reasoning(text, is_open, reasoning, content):
    for step in (1, 3, 1000):
        assert parse(text, step, is_open=is_open) == (reasoning, content, [])


@pytest.mark.parametrize(
    ("tool_format", "text", "content", "calls"),
    [
        (HERMES, f"Let me look.\n{TAGGED}\n{TAGGED}\n", "Let me look.", [LIMA] * 2),
        (HERMES, f"{TAGGED}\nI will check.", "I will check.", [LIMA]),
        (HERMES, f"One.{TAGGED} Two. {TAGGED} [Three]", "One.\nTwo.\n[Three]", [LIMA] * 2),
        (HERMES, TAGGED.replace("weather", "forecast"), "", [("forecast", LIMA[1])]),
        (HERMES, f"<tool_call>{CALL}<tool_call>{CALL}", "", [LIMA] * 2),
        (HERMES, f"<tool_call>{CALL}\n{CALL}</tool_call>", "", [LIMA] * 2),
        (HERMES, f"<tool_call>{CALL[:-1]}</tool_call><tool_call>{CALL}}}</tool_call>", "", [LIMA] * 2),
        (HERMES, f"<tool_call>\n```json\n{CALL}\n```\n</tool_call>", "", [LIMA]),
        (HERMES, "<tool_call>{'name': 'weather', arguments: {'city': 'Lima',},}</tool_call>", "", [LIMA]),
        (HERMES, '<tool_call>{"name": "weather", "arguments": "{\\"city\\": \\"Lima\\"}"}', "", [LIMA]),
        (HERMES, '<tool_call>{"name": "weather", "city": "Lima"}', "", [LIMA]),
        (HERMES, f'<tool_call>{{"type": "function", "function": {CALL}}}', "", [LIMA]),
        (HERMES, '<tool_call>{"name": "now"}</tool_call>', "", [("now", {})]),
        (HERMES, TAGGED.replace("Lima", "</tool_call>"), "", [("weather", {"city": "</tool_call>"})]),
        (HERMES, f'<tool_call>{{"name": "a}}</tool_call>{TAGGED}', '<tool_call>{"name": "a}</tool_call>', [LIMA]),
        (HERMES, f"{TAGGED} It was {CALL}", f"It was {CALL}", [LIMA]),
        (HERMES, "a < b <tool_call>{broken", UNCHANGED, []),
        (HERMES, '<tool_call>{"name": "\\ud800"}', UNCHANGED, []),
        (HERMES, CALL, UNCHANGED, []),
        (MISTRAL, f"[TOOL_CALLS] [{CALL}, {CALL}]\n\nDone.", "Done.", [LIMA] * 2),
        (MISTRAL, f'[TOOL_CALLS] [{CALL}, {{"name": ?}}, {CALL}]', '{"name": ?},', [LIMA] * 2),
        (MISTRAL, 'Wait.[TOOL_CALLS]weather[ARGS]{"city": "Lima"}' * 2, "Wait.\nWait.", [LIMA] * 2),
        (MISTRAL, '[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Lima",}', "", [LIMA]),
        (MISTRAL, f'[TOOL_CALLS][{CALL}] Like {{"name": "Ann"}}', 'Like {"name": "Ann"}', [LIMA]),
        (MISTRAL, f"[TOOL_CALLS][{CALL}]" * 70 + "Done.", "Done.", [LIMA] * 70),
        (LLAMA, f" {BARE}; {BARE}", "", [LIMA] * 2),
        (LLAMA, f"<|python_tag|>{BARE}", "", [LIMA]),
        (LLAMA, f"Let me look. {BARE} One moment.", "Let me look.\nOne moment.", [LIMA]),
        (LLAMA, f"Let me look.\n```json\n{BARE}\n```", "Let me look.\n```json\n```", [LIMA]),
        (LLAMA, BARE.replace("weather", "forecast"), "", [("forecast", LIMA[1])]),
        (LLAMA, '{"name": "Ann", "age": 4}', UNCHANGED, []),
        (LLAMA, 'Such as {"name": "f", "parameters": {}} is.', UNCHANGED, []),
    ],
)
def test_each_call_is_read_on_its_own(tool_format, text, content, calls):
    for step in (1, 3, 1000):
        assert parse(text, step, tool_format) == ("", text if content is UNCHANGED else content, calls)


def test_a_call_that_was_cut_off_is_not_completed():
    cut = '<tool_call>{"name": "weather", "arguments": {"days": 1'
    assert parse(TAGGED + cut, 1, finish_reason="length") == ("", cut, [LIMA])
    assert parse(cut, 1, finish_reason="stop") == ("", "", [("weather", {"days": 1})])


def test_many_calls_that_all_have_a_slip_are_all_read():
    assert parse(TAGGED.replace("}}", "},}") * 200, 1000) == ("", "", [LIMA] * 200)


def read(text):
    return LenientReader(text, 0, len(text), is_whole=True).value()


def test_plain_slips_are_forgiven():
    text = """{a: True, 'b': 'it\\'s "so"', // why\n "c": [None, 1.5,] "d": "x\ny \\d", /* end */"""
    assert read(text) == {"a": True, "b": 'it\'s "so"', "c": [None, 1.5], "d": "x\ny \\d"}


@pytest.mark.parametrize("text", ['{"a": Lima}', '{"a": "Li', '{"a":', '{"a": 1.2.3}', '{"a"}', "[" * 1000])
def test_no_value_is_guessed(text):
    with pytest.raises(ValueError, match=r"missing|nested"):
        read(text)


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()


@settings(max_examples=50)
@given(st.recursive(_SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8))
def test_valid_json_is_read_as_it_is(value):
    assert read(json.dumps(value)) == value


_PIECES = [*HERMES.tags, *MISTRAL.tags, *LLAMA.tags, *THINK, CALL, BARE, '{"name"', *'{}[]",: \nx']


@settings(max_examples=50)
@given(st.lists(st.sampled_from(_PIECES)).map("".join), st.sampled_from([HERMES, MISTRAL, LLAMA]), st.integers(1, 9))
def test_a_stream_is_read_as_the_whole_is(text, tool_format, step):
    assert parse(text, step, tool_format) == parse(text, len(text) + 1, tool_format)


@pytest.mark.parametrize("unit", [" ", "{", '{"name"', "<tool_call>", '<tool_call>{"a', '{"name": "', "/*", "'"])
@pytest.mark.parametrize("tool_format", [HERMES, LLAMA], ids=["hermes", "llama"])
def test_a_repetitive_reply_is_read_in_little_time(tool_format, unit):
    text = tool_format.opener + "{" + unit * 30_000
    started = time.thread_time()
    assert parse(text, 1000, tool_format)[2] == []
    assert time.thread_time() - started < 1
