"""The rules for a reply's tokens, and the older parameters of completions."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.backend.api.scripted import reasoning_in

THOUGHT = "<think>One two three four</think>Done."
AS_ONE = {"type": "json_schema", "json_schema": {"name": "one", "schema": {"const": 1}}}
SHELL = {"type": "custom", "custom": {"name": "shell", "description": "Runs a line."}}


def complete(model, *pieces, **options):
    model.will_say(*pieces)
    return model.backend.http.post("/v1/completions", json={"model": "served", "temperature": 0, **options}).json()


def ids_of(model, text):
    return model.backend.engine.tokenizer.encode(text, add_special=False)


def test_only_allowed_tokens_come_even_within_a_form(llama):
    allowed = ids_of(llama, "b")
    assert llama.chat("a a", allowed_token_ids=allowed, max_tokens=3).message.content == "bbb"
    assert llama.chat("a", allowed_token_ids=allowed, guided_regex="[ab]{2}").message.content == "bb"
    with pytest.raises(openai.BadRequestError, match="leave no token"):
        llama.chat("ba", allowed_token_ids=allowed, guided_regex="b[ac]")


def test_a_bad_word_is_never_completed(llama):
    assert llama.chat("a red fox", bad_words=["fox"]).message.content == "a red"
    assert llama.chat("fox", bad_words="fox").message.content != "fox"
    assert llama.chat("a fox or red fox", bad_words=["red fox"]).message.content == "a fox or red"


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_ends_with_the_match_of_a_stop_pattern(llama, stream):
    choice = llama.chat("a 1 b 23 c", stop_regex=["x", r"\d\d"], stream=stream)
    assert (choice.message.content, choice.finish_reason) == ("a 1 b 23", "stop")
    assert llama.chat("a b c d", stop_regex="a", min_tokens=2, stream=stream).message.content == "a b c"


def test_a_stop_pattern_that_never_finishes_is_a_400(llama):
    with pytest.raises(openai.BadRequestError, match="`stop_regex` allows next takes more"):
        llama.chat("a" * 64, stop_regex="((a*)*)*b")


def test_rules_and_grammars_share_a_batch(start_backend):
    backend = start_backend()

    def text(options):
        request = {"model": "served", "prompt": "1, 2,", "max_tokens": 4, "temperature": 0}
        return backend.sdk.completions.create(**request, extra_body=options).choices[0].text

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(text, [{"regex": "[ 3,4]+"}, {"bad_words": "cat"}])) == [" 3, "] * 2


@pytest.mark.parametrize("budget", [{"thinking_token_budget": 2}, {"reasoning": {"max_tokens": 2}}], ids=str)
def test_reasoning_is_closed_at_its_budget(model, budget):
    choice = model.chat("<think>", "One two three four", **budget)
    assert (reasoning_in(choice), choice.finish_reason) == ("One two", "stop")
    choice = model.chat("<think>", "One two three four", response_format=AS_ONE, stream=True, **budget)
    assert (reasoning_in(choice), choice.message.content) == ("One two", "1")
    assert model.chat("One two three four", **budget).message.content == "One two three four"


def test_a_budget_of_none_of_all_or_to_spare(model):
    opened = {"chat_template_kwargs": {"opens_block": True}}
    choice = model.chat(thinking_token_budget=0, response_format=AS_ONE, **opened)
    assert (reasoning_in(choice), choice.message.content) == (None, "1")
    for budget in (-1, 20):
        choice = model.chat(THOUGHT, thinking_token_budget=budget)
        assert (reasoning_in(choice), choice.message.content) == ("One two three four", "Done.")


@pytest.mark.parametrize(
    "grammar", ['root ::= "(" item+ ")"\nitem ::= [a-c] | root', 'start: "(" item+ ")"\nitem: /[a-c]/ | start']
)
def test_a_grammar_binds_the_answer_after_reasoning(model, grammar):
    choice = model.chat("<think>Hm.</think>", "(a(b))", " and more", grammar=grammar)
    assert (reasoning_in(choice), choice.message.content, choice.finish_reason) == ("Hm.", "(a(b))", "stop")


def test_a_custom_tool_gets_free_text(model):
    def input_of(arguments, tool=SHELL, **options):
        call = json.dumps({"name": "shell", "arguments": arguments})
        choice = model.chat(f"<tool_call>{call}</tool_call>", tools=[tool], **options)
        [call] = choice.message.tool_calls
        assert (call.type, call.custom.name, choice.finish_reason) == ("custom", "shell", "tool_calls")
        return call.custom.input

    assert input_of({"input": 'ls "a b"\n'}) == 'ls "a b"\n'
    assert '"description": "Runs a line.", "parameters"' in model.prompt
    assert input_of("ls") == "ls"
    assert input_of({"line": "ls"}) == '{"line": "ls"}'
    only_pwd = {"name": "shell", "format": {"type": "grammar", "grammar": {"syntax": "regex", "definition": "pwd"}}}
    named = {"type": "custom", "custom": {"name": "shell"}}
    assert input_of({"input": "ls"}, SHELL | {"custom": only_pwd}, tool_choice=named) == "pwd"
    in_lark = {"name": "shell", "format": {"type": "grammar", "grammar": {"syntax": "lark", "definition": "start: L"}}}
    assert input_of("ls", SHELL | {"custom": in_lark}) == "ls" and "start: L" in model.prompt


def test_echo_puts_each_prompt_before_its_choices(llama):
    reply = complete(llama, " z", prompt=["x", "y"], n=2, echo=True)
    assert [choice["text"] for choice in reply["choices"]] == ["x z", "x z", "y z", "y z"]
    chunks = llama.backend.sdk.completions.create(
        model="served", prompt=ids_of(llama, "x é"), echo=True, stream=True, temperature=0
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == "x é z"
    assert "not computed" in complete(llama, prompt="x", echo=True, logprobs=0)["error"]["message"]


def test_best_of_returns_the_likeliest_choices_of_each_prompt(start_backend):
    sdk = start_backend().sdk
    request = {"model": "served", "prompt": ["Once", "The"], "max_tokens": 2, "seed": 1, "temperature": 1.5}
    everything = sdk.completions.create(**request, n=4, logprobs=0)
    expected = []
    for choices in (everything.choices[:4], everything.choices[4:]):
        expected += sorted(choices, key=lambda choice: -sum(choice.logprobs.token_logprobs))[:2]
    assert [choice.index for choice in expected] != [0, 1, 4, 5]
    best = sdk.completions.create(**request, n=2, best_of=4)
    assert [(choice.index, choice.text, choice.logprobs) for choice in best.choices] == [
        (index, choice.text, None) for index, choice in enumerate(expected)
    ]
    assert best.usage.completion_tokens == everything.usage.completion_tokens
    for options in ({"n": 5}, {"stream": True}):
        with pytest.raises(openai.BadRequestError, match="best_of"):
            sdk.completions.create(**request, **options, best_of=4)


def test_a_suffix_needs_the_models_tokens_for_a_gap(llama, mistral):
    assert complete(llama, "b", prompt="a {x}", suffix="c")["choices"][0]["text"] == "b"
    assert llama.prompt == "<|fim_prefix|>a {x}<|fim_suffix|>c<|fim_middle|>"
    assert complete(llama, prompt=[9], suffix="c")["error"]["param"] == "suffix"
    assert "no tokens for filling a gap" in complete(mistral, prompt="a", suffix="c")["error"]["message"]
