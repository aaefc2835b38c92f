"""Any history that a client can have is rendered, whatever the template demands or lacks."""

import re

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from cachewall_backend.api.chat_renderer import ChatRenderer
from cachewall_backend.api.schema import ChatRequest, validate
from cachewall_backend.api.tools import HERMES
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_wire.errors import ApiError
from tests.backend.api.scripted import GEMMA, LLAMA, MISTRAL, QWEN

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
TOOL = {"type": "function", "function": {"name": "weather"}}
ASK = {"role": "user", "content": "Lima?"}


@pytest.fixture(scope="module")
def renderer_of(tmp_path_factory):
    def build(template):
        folder = tmp_path_factory.mktemp("template")
        tokenizers.Tokenizer(tokenizers.models.WordLevel({"x": 0}, "x")).save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(template)
        return ChatRenderer(Tokenizer(folder, 1))

    return build


@pytest.fixture(scope="module", params=[QWEN, MISTRAL, LLAMA, GEMMA], ids=["qwen", "mistral", "llama", "gemma"])
def renderer(request, renderer_of):
    return renderer_of(request.param)


def render(renderer, messages, tools=()):
    body = validate({"model": "m", "messages": messages, "tools": list(tools)}, ChatRequest)
    return renderer.render(body.messages, body.tools, {})


def calling(*arguments):
    calls = [{"id": "toolu_01-x", "function": {"name": "weather", "arguments": text}} for text in arguments]
    return {"role": "assistant", "content": None, "tool_calls": calls}


_MESSAGES = [
    *(lambda word, role=role: {"role": role, "content": word} for role in ("system", "developer", "user", "assistant")),
    lambda word: {"role": "tool", "tool_call_id": "toolu_01-x", "content": [{"type": "text", "text": word}]},
    lambda word: {"role": "function", "name": "weather", "content": word},
    lambda word: {"role": "assistant", "content": [{"type": "refusal", "refusal": word}]},
    lambda word: {"role": "assistant", "content": None, "refusal": word, "annotations": [{"type": "x"}]},
    lambda word: {"role": "assistant", "function_call": {"name": "weather", "arguments": {"city": word}}},
    lambda word: {"role": "assistant", "tool_calls": [{"type": "custom", "custom": {"name": "sh", "input": word}}]},
    lambda word: calling(f'{{"city": "{word}'),
    lambda word: calling("", f'["{word}"]'),
]


@settings(max_examples=50)
@given(st.lists(st.sampled_from(_MESSAGES), min_size=1, max_size=6), st.booleans())
def test_all_that_was_said_is_in_the_prompt_in_its_order(renderer, makers, has_tools):
    words = [f"word{number}" for number in range(len(makers))]
    messages = [make(word) for make, word in zip(makers, words, strict=True)]
    prompt = render(renderer, [*messages, {"role": "assistant", "content": None}], [TOOL] if has_tools else [])
    assert re.findall(r"word\d", prompt) == words


def test_a_history_is_rewritten_only_as_far_as_the_template_demands(renderer_of):
    messages = [{"role": "system", "content": "Be brief."}, ASK, ASK]
    assert render(renderer_of(TURNS), messages) == "[system]Be brief.[user]Lima?[user]Lima?"
    assert render(renderer_of(MISTRAL), messages) == "[system]Be brief.[user]Lima?\n\nLima?"
    assert render(renderer_of(GEMMA), messages) == "[user]Be brief.\n\nLima?\n\nLima?"


def test_an_empty_turn_is_filled_for_a_template_that_refuses_it(renderer_of):
    template = TURNS.replace("m.content", "m.content or raise_exception('empty')")
    assert render(renderer_of(template), [ASK, {"role": "assistant"}]) == "[user]Lima?[assistant]..."


def test_a_call_and_its_result_keep_the_same_id(renderer_of):
    result = {"role": "tool", "tool_call_id": "toolu_01-x", "content": "mild"}
    prompt = render(renderer_of(MISTRAL), [ASK, calling("{}"), result, ASK], [TOOL])
    [call_id] = re.findall(r'\[TOOL_CALLS\]{"id": "(\w{9})"', prompt)
    assert prompt.endswith(f"[tool{call_id}]mild[assistant][user]Lima?")


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_reaches_the_template_by_either_name(renderer_of, name):
    reply = {"role": "assistant", "content": "Mild.", name: "Hm."}
    assert "<think>Hm.</think>Mild." in render(renderer_of(QWEN), [ASK, reply])


@pytest.mark.parametrize(
    "template",
    [
        GEMMA,
        "{{ messages[0].tools }}" + TURNS,
        "{% if xml_tools %}<tool_call>{{ xml_tools }}{% endif %}" + TURNS,
        "{% if tools %}<tool_call><function=NAME>{{ tools }}{% endif %}" + TURNS,
        TURNS.replace("messages", "messages if m.role != 'system'"),
    ],
    ids=["refuses system", "tools in a message", "another variable", "another form", "drops system"],
)
def test_tools_are_described_where_the_templates_own_form_does_not_serve(renderer_of, template):
    renderer = renderer_of(template)
    assert renderer.tool_format == HERMES
    assert '<tools>\n{"name": "weather"}\n</tools>' in render(renderer, [ASK], [TOOL])


def test_calls_are_written_as_text_if_the_template_prints_only_the_tools(renderer_of):
    prompt = render(renderer_of("{{ tools[0].function.name }} in <tool_call>" + TURNS), [ASK, calling("{}")], [TOOL])
    assert (
        prompt
        == 'weather in <tool_call>[user]Lima?[assistant]<tool_call>{"name": "weather", "arguments": {}}</tool_call>'
    )


def test_a_refusal_that_no_rewriting_mends_names_its_cause(renderer_of):
    with pytest.raises(ApiError, match="closed on Sundays"):
        render(renderer_of("{{ raise_exception('closed on Sundays') }}"), [ASK, ASK])
