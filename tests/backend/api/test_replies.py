"""Reasoning, tools and formats together, through the official SDK."""

import json

import pytest

from cachewall_backend.api.jobs import HelperState
from cachewall_backend.api.schema import Function
from cachewall_backend.api.tools import HERMES
from cachewall_backend.engine.engine import Engine
from cachewall_backend.model.grammar import Grammar
from tests.backend.api.scripted import CONTEXT_TOKENS, QWEN, Scripted, calls_in, reasoning_in, serve_folder, write_model
from tests.support.model import serve_engine

THOUGHT = "<think>\nTwo and two.\n</think>\n\n"
CALL = '{"name": "weather", "arguments": {"city": "Lima"}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
LIMA = ("weather", {"city": "Lima"})
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
STRICT = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
NOW = {"type": "function", "function": {"name": "now"}}
AS_CITY = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}

whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@whole_and_streamed
def test_reasoning_is_apart_from_the_answer(model, stream):
    def reply(text, **options):
        choice = model.chat(text, stream=stream, **options)
        return reasoning_in(choice), choice.message.content, choice.finish_reason

    assert reply(THOUGHT + "Four.") == ("Two and two.", "Four.", "stop")
    assert reply("Four.") == (None, "Four.", "stop")
    assert reply(THOUGHT + "Four.", reasoning={"exclude": True}) == (None, "Four.", "stop")
    opened = {"chat_template_kwargs": {"opens_block": True}}
    assert reply("Two.\n</think>\n\nFour.", **opened) == ("Two.", "Four.", "stop")
    assert reply("Two and two.", max_tokens=2, **opened) == ("Two and", "", "length")


def test_the_parser_can_be_turned_off(model):
    loaded = model.backend.engine
    engine = Engine(loaded.model, loaded.tokenizer, loaded.capacity)
    with serve_engine(engine, folder=model.backend.folder, reasoning_parser="none") as backend:
        choice = Scripted(backend).chat(THOUGHT + "Four.", skip_special_tokens=False)
    assert (reasoning_in(choice), choice.message.content) == (None, THOUGHT + "Four.")


@pytest.mark.parametrize(
    ("options", "thinks"),
    [
        ({"chat_template_kwargs": {"enable_thinking": False}}, False),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning": {"enabled": False}}, False),
        ({"reasoning_effort": "high"}, True),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
    ids=str,
)
def test_the_template_is_told_whether_to_think(model, options, thinks):
    messages = [{"role": "user", "content": "Go on."}]
    model.chat("Four.", messages=messages, **options)
    assert model.prompt.endswith("assistant\n" if thinks else "</think>\n\n")
    tokens = model.backend.http.post("/tokenize", json={"messages": messages, **options}).json()["tokens"]
    assert b"".join(model.backend.engine.tokenizer.token_bytes[token] for token in tokens).decode() == model.prompt


def test_a_reply_with_reasoning_and_a_call_can_be_sent_back(model):
    message = model.chat(THOUGHT + TAGGED, tools=[WEATHER], stream=True).message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "mild"}
    model.chat("Mild.", messages=[{"role": "user", "content": "Lima?"}, message.model_dump(), result])
    assert f"<think>Two and two.</think><tool_call>{CALL}</tool_call>" in model.prompt


def test_a_reply_goes_on_from_a_prefix(model):
    messages = [{"role": "user", "content": "Sum?"}, {"role": "assistant", "content": "<think>Two", "prefix": True}]
    choice = model.chat("more</think>Four.", messages=messages)
    assert (reasoning_in(choice), choice.message.content) == ("more", "Four.")
    assert model.prompt.endswith("<|im_start|>assistant\n<think>Two")


@whole_and_streamed
@pytest.mark.parametrize("tool", [WEATHER, STRICT], ids=["loose", "strict"])
def test_a_call_stands_between_reasoning_and_text(model, tool, stream):
    choice = model.chat(f"{THOUGHT}Wait.\n{TAGGED}\nI will check.", tools=[tool], stream=stream)
    assert (reasoning_in(choice), choice.message.content) == ("Two and two.", "Wait.\nI will check.")
    assert (calls_in(choice), choice.finish_reason) == ([LIMA], "tool_calls")


@whole_and_streamed
def test_a_reply_that_was_cut_off_says_so_even_after_a_call(model, stream):
    choice = model.chat(TAGGED + " so" * 60, tools=[WEATHER], max_tokens=50, stream=stream)
    assert (calls_in(choice), choice.finish_reason) == ([LIMA], "length")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}], ids=str)
@pytest.mark.parametrize("answer", [TAGGED, CALL, "No."], ids=["tagged", "bare", "unwilling"])
def test_a_model_may_think_before_a_forced_call(model, choice, answer):
    reply = model.chat(THOUGHT, answer, tools=[WEATHER], tool_choice=choice, parallel_tool_calls=False)
    assert (reasoning_in(reply), reply.message.content, calls_in(reply)) == ("Two and two.", None, [LIMA])


@whole_and_streamed
def test_a_format_binds_the_answer_alone(model, stream):
    def reply(text, **options):
        choice = model.chat(text, response_format=AS_CITY, stream=stream, **options)
        return reasoning_in(choice), json.loads(choice.message.content), choice.finish_reason

    assert reply(THOUGHT + "Graz") == ("Two and two.", LIMA[1], "stop")
    assert reply('{"city": "Lima"}') == (None, LIMA[1], "stop")
    assert reply("Hm.</think>Graz", chat_template_kwargs={"opens_block": True}) == ("Hm.", LIMA[1], "stop")
    assert reply(THOUGHT, chat_template_kwargs={"enable_thinking": False}) == (None, LIMA[1], "stop")


def test_a_strict_tool_leaves_text_free_and_binds_its_own_calls(model):
    text = model.chat("<think>No <tool_call> here.</think>It is <b>mild</b>.", tools=[STRICT])
    assert (text.message.content, calls_in(text), text.finish_reason) == ("It is <b>mild</b>.", [], "stop")
    wrong = TAGGED.replace("Lima", "Graz")
    assert calls_in(model.chat(wrong, tools=[STRICT])) == [LIMA]
    assert calls_in(model.chat("So <tool", wrong.removeprefix("<tool"), tools=[STRICT])) == [LIMA]
    loose = model.chat(wrong.replace("weather", "now"), tools=[STRICT, NOW])
    assert calls_in(loose) == [("now", {"city": "Graz"})]


def test_a_format_beside_tools_allows_a_call_or_such_an_answer(model):
    assert calls_in(model.chat(THOUGHT + TAGGED, tools=[WEATHER], response_format=AS_CITY)) == [LIMA]
    quoting = '{"tag": "a <tool_call"}'
    answer = model.chat(quoting, tools=[WEATHER], response_format={"type": "json_object"})
    assert (answer.message.content, calls_in(answer)) == (quoting, [])


def test_only_an_allowed_tool_is_called(model):
    allowed = {"mode": "auto", "tools": [NOW]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    reply = model.chat(TAGGED, tools=[WEATHER, NOW], tool_choice=choice, max_tokens=80)
    assert "weather" not in str(reply.message) and "now" in str(reply.message)


def test_the_older_functions_get_a_function_call(model):
    choice = model.chat(TAGGED, functions=[WEATHER["function"]])
    assert (choice.message.function_call.name, choice.finish_reason) == ("weather", "function_call")


def test_as_many_strict_tools_as_are_allowed_compile(model):
    state = HelperState(model.backend.folder, 49152, frozenset([2]))
    functions = [Function(name=f"f{number}", parameters=CITY, strict=True) for number in range(512)]
    writer = state.grammar_writer("tools")
    source = writer.source(writer.text_or_calls(HERMES, functions, parallel=True), None, "tools")
    grammar = Grammar(source, state.vocabulary)
    for token in state.tokenizer.encode(TAGGED.replace("weather", "f511"), add_special=False):
        assert grammar.advance(0, token)


@pytest.mark.parametrize("tool", [WEATHER, STRICT], ids=["loose", "strict"])
def test_mistrals_calls_and_reasoning(mistral, tool):
    listed = mistral.chat(f"[THINK]Hm.[/THINK]Wait.[TOOL_CALLS] [{CALL}", f", {CALL}]", tools=[tool])
    assert (reasoning_in(listed), listed.message.content, calls_in(listed)) == ("Hm.", "Wait.", [LIMA] * 2)
    assert calls_in(mistral.chat('[TOOL_CALLS]weather[ARGS]{"city": "Lima"}' * 2, tools=[tool])) == [LIMA] * 2


@pytest.mark.parametrize("tool", [WEATHER, STRICT], ids=["loose", "strict"])
def test_llamas_calls(llama, tool):
    call = CALL.replace("arguments", "parameters")
    assert calls_in(llama.chat(call, tools=[tool])) == [LIMA]
    assert calls_in(llama.chat("<|python_tag|>" + call, tools=[tool])) == [LIMA]
    assert llama.chat("Mild {so far}.", tools=[tool]).message.content == "Mild {so far}."


def test_a_strict_call_with_no_tag_meets_its_schema(llama):
    wrong = CALL.replace("Lima", "Graz")
    assert calls_in(llama.chat(wrong, tools=[STRICT])) == [LIMA]
    assert calls_in(llama.chat(THOUGHT + wrong, tools=[STRICT])) == []


@pytest.mark.parametrize(
    "form", [{"guided_regex": "a/b\\/c"}, {"guided_choice": ["a/b/c"]}, {"structured_outputs": {"regex": "a/b/c"}}]
)
def test_other_engines_ways_to_give_a_form(llama, form):
    assert llama.chat("No.", **form).message.content == "a/b/c"


def test_a_limit_beyond_the_context_is_lowered(llama):
    def complete(prompt_tokens):
        body = {"model": "served", "prompt": [9] * prompt_tokens, "max_tokens": 32000, "ignore_eos": True}
        return llama.backend.http.post("/v1/completions", json=body).json()

    reply = complete(CONTEXT_TOKENS - 1)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (1, "length")
    assert complete(CONTEXT_TOKENS)["error"]["code"] == "context_length_exceeded"
    assert llama.chat("Four.", max_completion_tokens=32000).message.content == "Four."


def test_nothing_stops_a_reply_before_min_tokens(llama):
    llama.will_say("a b a b")
    request = {"model": "served", "prompt": "x", "temperature": 0}
    assert llama.backend.sdk.completions.create(**request, extra_body={"min_tokens": 7}).usage.completion_tokens == 8
    assert llama.chat("a b a b", stop="b", min_tokens=2).message.content == "a b a "
    assert llama.chat("x", min_tokens=9, guided_regex="x+", logit_bias={"2": 40}).message.content == "x" * 9


def test_special_tokens_are_shown_on_request(llama):
    assert llama.chat("a<|im_start|>b").message.content == "ab"
    assert llama.chat("a<|im_start|>b", skip_special_tokens=False).message.content == "a<|im_start|>b"


def test_a_models_files_say_where_it_stops_and_how_it_samples(tmp_path):
    write_model(tmp_path, QWEN, top_k=1, temperature=0.7)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_start|>"}))
    with serve_folder(tmp_path) as backend:

        def different_choices(**options):
            reply = backend.sdk.completions.create(model="served", prompt="x", n=8, max_tokens=3, extra_body=options)
            return len({choice.text for choice in reply.choices})

        assert [different_choices(), different_choices(top_k=-1), different_choices(top_k=-1, min_p=1)] == [1, 8, 1]
        choice = Scripted(backend).chat("Four.<|im_start|>More.")
    assert (choice.message.content, choice.finish_reason) == ("Four.", "stop")
