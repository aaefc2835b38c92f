"""A folder of tokenizer files gives the prompt and the tokens that it gives in `transformers`."""

import json
import string

import pytest
from transformers import AutoTokenizer

from cachewall.config.problems import SetupError
from cachewall.dialects.plain_chat import as_plain_chat
from cachewall.upstreams.local_tokenizer import LocalTokenizer
from cachewall_backend.errors import StartupError
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_wire.chat_template import ChatTemplate
from cachewall_wire.errors import ApiError

SPACE = "\u2581"
PIECES = ["<unk>", "<s>", "</s>", "<end>", "<turn>", SPACE, *string.printable.replace(" ", "")]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi there"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<b>Zürich</b> & 'more'"}}]

TOKEN_NAMES = ["bos", "eos", "unk", "sep", "pad", "cls", "mask", "image", "add_bos"]
PRINT_TOKENS = "|".join(f"{{{{ {name}_token }}}}" for name in TOKEN_NAMES) + "|{{ turn_mark }}"


def added(content, **flags):
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {"content": content, **defaults, **flags}


def write_folder(folder, files=None, model_type="llama", **config):
    """Write a vocabulary of characters in SentencePiece's manner, its settings, and more files by name."""
    begin = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": number, **added(PIECES[number])} for number in range(3)],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": SPACE},
                {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
            ],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": begin,
            "pair": [*begin, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {"type": "BPE", "vocab": {piece: number for number, piece in enumerate(PIECES)}, "merges": []},
    }
    contents = {"tokenizer.json": tokenizer, "tokenizer_config.json": config, "config.json": {"model_type": model_type}}
    for name, content in (contents | (files or {})).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def load(folder):
    return Tokenizer(folder, len(PIECES) + 2)


def same_prompt(folder, messages=CHAT, tools=None, **variables):
    """Return the prompt, having checked that the backend, the gateway and `transformers` agree on it."""
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, tools, add_generation_prompt=True, tokenize=False, **variables
    )
    assert load(folder).render_chat(messages, tools or (), variables=variables) == expected
    assert LocalTokenizer(folder).template.render(messages, tools, variables=variables) == expected
    return expected


def named(**sources):
    return [{"name": name, "template": source} for name, source in sources.items()]


@pytest.mark.parametrize(
    ("setting", "files", "plain", "with_tools"),
    [
        ("A", {}, "A", "A"),
        (named(rag="{% broken", tool_use="T", default="A"), {}, "A", "T"),
        ({"default": "A", "tool_use": "T"}, {}, "A", "T"),
        (named(default="A", tool_use="T"), {"chat_template.jinja": "F\r\nG\n"}, "F\nG", "F\nG"),
        (None, {"chat_template.jinja": "F", "additional_chat_templates/tool_use.jinja": "T"}, "F", "T"),
        ("A", {"chat_template.jinja": "F", "additional_chat_templates/default.jinja": "D"}, "D", "D"),
        ("A", {"chat_template.json": {"chat_template": "J"}}, "A", "A"),
    ],
)
def test_templates_are_found_and_chosen(tmp_path, setting, files, plain, with_tools):
    write_folder(tmp_path, files, chat_template=setting)
    assert same_prompt(tmp_path) == plain
    assert same_prompt(tmp_path, tools=TOOLS) == with_tools
    assert load(tmp_path).template.source_for(has_tools=False).strip() == plain
    assert load(tmp_path).template.source_for(has_tools=True).strip() == with_tools


def test_a_processors_template_serves_when_there_is_no_other(tmp_path):
    write_folder(tmp_path, {"chat_template.json": {"chat_template": "{{ messages[1].content }}"}})
    assert load(tmp_path).render_chat(CHAT) == "Hi there"


@pytest.mark.parametrize(
    ("setting", "works", "fails", "cause"),
    [
        (named(tool_use="A"), TOOLS, None, "no default chat template"),
        (named(default="A", tool_use="{% broken %}"), None, TOOLS, "unknown tag 'broken'"),
    ],
)
def test_a_missing_or_broken_template_fails_only_the_chats_that_need_it(tmp_path, setting, works, fails, cause):
    write_folder(tmp_path, chat_template=setting)
    assert same_prompt(tmp_path, tools=works) == "A"
    with pytest.raises(ApiError, match=cause):
        load(tmp_path).render_chat(CHAT, fails or ())


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}\n  {%- generation -%} {{ m.content }} {%- endgeneration %}\n{% endfor %}",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
        "{% for n in range(9) %}{% if n == 1 %}{% continue %}{% elif n > 3 %}{% break %}{% endif %}{{ n }}{% endfor %}",
        "{{ tools | tojson }}{{ tools | tojson(true) }}{{ tools | tojson(false, 2) }}",
        "{{ tools | tojson(indent=1, sort_keys=true, separators=(',', ':'), ensure_ascii=true) }}",
        "{{ tools is none }} {{ tools is defined }} {{ documents is none }} {{ add_generation_prompt }}",
        "{{ strftime_now('%Y') }}{{ strftime_now(format='%Y') }}",
        "{{ dict(a=1) }}{{ dict([('b', 2)]) }}{{ dict.fromkeys('ab', 0) }}",
        "{% set ns = namespace({'a': 1}, b=2) %}{% set ns.a = ns.a + ns.b %}{{ ns.a }}",
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_tags_filters_and_globals(tmp_path, source, tools):
    write_folder(tmp_path, chat_template=source)
    assert same_prompt(tmp_path, tools=tools)


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_a_message_loses_its_nulls_and_has_its_reasoning_under_both_names(tmp_path, key):
    write_folder(tmp_path, chat_template="{{ messages | tojson }}")
    prompt = same_prompt(tmp_path, [{"role": "assistant", "content": "4", "tool_calls": None, key: "2 + 2"}])
    expected = {"role": "assistant", "content": "4", "thinking": "2 + 2", "reasoning_content": "2 + 2", key: "2 + 2"}
    assert json.loads(prompt) == [expected]


def test_a_requests_variables_reach_the_template(tmp_path):
    write_folder(tmp_path, chat_template="{{ bos_token }} {{ think }} {{ documents[0].text }}", bos_token="<s>")
    assert same_prompt(tmp_path, think=False, documents=[{"text": "D"}], bos_token="B") == "B False D"


@pytest.mark.parametrize("name", ["messages", "tools", "add_generation_prompt"])
def test_a_variable_cannot_replace_the_chat(name):
    with pytest.raises(ApiError, match=name) as caught:
        ChatTemplate("A", {}).render(CHAT, variables={name: None})
    assert (caught.value.status, caught.value.param) == (400, "chat_template_kwargs")


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("raise_exception('Roles must alternate.')", "Roles must alternate."),
        ("raise_exception('long ' * 9999)", "long long"),
        ("messages[5].content", "no element 5"),
        ("messages[0].content + 1", "TypeError"),
        ("messages[0].content.index('?')", "ValueError: substring not found"),
        ("'{name}'.format(**messages[0])", "KeyError: 'name'"),
        ("1 // (messages | length - 2)", "ZeroDivisionError"),
        ("messages | dictsort", "AttributeError"),
        ("range(10 ** 9)", "OverflowError"),
        ("messages.pop()", "unsafe"),
        ("dict.clear(messages[0])", "no attribute 'clear'"),
        ("namespace(_private=1)", "private name"),
    ],
)
def test_whatever_a_template_raises_is_a_400_with_its_cause(expression, cause):
    with pytest.raises(ApiError, match=cause) as caught:
        ChatTemplate("{{ " + expression + " }}", {}).render(CHAT)
    assert (caught.value.status, caught.value.param) == (400, "messages")
    assert len(caught.value.message) < 600


TOKEN_MAP = {"eos_token": {"content": "<end>"}, "image_token": "<turn>", "pad_token": None}


@pytest.mark.parametrize(
    ("config", "token_map"),
    [
        ({f"{name}_token": f"<{name}>" for name in TOKEN_NAMES[:-1]} | {"eos_token": "<end>"}, {}),
        ({"eos_token": {"__type": "AddedToken", **added("<end>")}, "add_bos_token": True, "bos_token": None}, {}),
        ({"extra_special_tokens": {"turn_mark": "<turn>", "image_token": "<end>"}, "image_token": "<s>"}, {}),
        ({"additional_special_tokens": ["<turn>"]}, TOKEN_MAP),
        ({"eos_token": "</s>", "image_token": "<s>", "pad_token": "<unk>"}, TOKEN_MAP),
        ({"eos_token": "</s>", "added_tokens_decoder": {"2": added("</s>")}}, TOKEN_MAP),
        ({"extra_special_tokens": {"turn_mark": "<s>"}}, {"extra_special_tokens": {"turn_mark": "<turn>"}}),
        ({"tokenizer_class": "LlamaTokenizer", "bos_token": None}, {}),
    ],
)
def test_special_tokens_are_found(tmp_path, config, token_map):
    write_folder(tmp_path, {"special_tokens_map.json": token_map}, chat_template=PRINT_TOKENS, **config)
    assert same_prompt(tmp_path).strip("|")
    assert load(tmp_path).eos_tokens == {AutoTokenizer.from_pretrained(tmp_path).eos_token_id} - {None}


@pytest.mark.parametrize(
    "model_type",
    ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text", "phi3", "smollm3"],
)
@pytest.mark.parametrize("class_name", [None, "LlamaTokenizerFast", "GPT2Tokenizer", "PreTrainedTokenizerFast"])
def test_tokens_that_no_file_names_are_those_of_the_class(tmp_path, model_type, class_name):
    write_folder(tmp_path, model_type=model_type, tokenizer_class=class_name, chat_template=PRINT_TOKENS)
    assert same_prompt(tmp_path)


def test_the_padding_of_the_vocabulary_names_a_token_too(tmp_path):
    write_folder(tmp_path, chat_template="{{ pad_token }}")
    file = tmp_path / "tokenizer.json"
    padding = {"strategy": "BatchLongest", "direction": "Left", "pad_id": 3, "pad_type_id": 0, "pad_token": "<end>"}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"padding": padding}))
    assert same_prompt(tmp_path) == "<end>"


def test_an_end_token_that_the_model_cannot_write_is_left_out(tmp_path):
    write_folder(tmp_path, eos_token="<end>")
    assert Tokenizer(tmp_path, 4).eos_tokens == {3}
    assert Tokenizer(tmp_path, 3).eos_tokens == set()


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"add_bos_token": False, "add_eos_token": True, "bos_token": "<s>", "eos_token": "</s>"},
        {"eos_token": "<end>", "additional_special_tokens": ["<turn>"]},
        {"added_tokens_decoder": {"2": added("</s>", rstrip=True), str(len(PIECES)): added("<new>", special=False)}},
        {"tokenizer_class": "LlamaTokenizer"},
        {"tokenizer_class": "LlamaTokenizer", "legacy": True},
        {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
        {"tokenizer_class": "LlamaTokenizer", "model_type": "mistral"},
    ],
)
@pytest.mark.parametrize("add_special", [False, True])
def test_the_settings_decide_how_text_is_split(tmp_path, config, add_special):
    write_folder(tmp_path, **config)
    text = "Hi <s>user one</s>  two<end>three<turn> <new>four"
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(text, add_special_tokens=add_special)
    assert load(tmp_path).encode(text, add_special=add_special) == expected
    assert LocalTokenizer(tmp_path).count_text(text, special=add_special) == len(expected)


def test_the_gateway_counts_a_developers_turn_and_a_tool_call_as_an_engine_renders_them(tmp_path):
    source = """{% for m in messages %}{{ m.role }}: {{ m.content }}{% for call in m.tool_calls %}
        {%- for key, value in call.function.arguments | items %}{{ key }}={{ value }}{% endfor %}
        {%- endfor %}{% endfor %}"""
    write_folder(tmp_path, chat_template=source)
    calls = [
        {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Bern"}'}},
        {"id": "2", "type": "function", "function": {"name": "time", "arguments": ""}},
    ]
    messages = [{"role": "developer", "content": "Go."}, {"role": "assistant", "content": None, "tool_calls": calls}]
    counted = LocalTokenizer(tmp_path).count_chat(as_plain_chat("chat", {"messages": messages}))
    assert counted == len(load(tmp_path).encode("system: Go.assistant: city=Bern", add_special=False))


def test_the_gateway_counts_arguments_that_are_not_json_as_text(tmp_path):
    write_folder(tmp_path, chat_template="{{ messages[0].tool_calls[0].function.arguments }}")
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city'}}
    chat = as_plain_chat("chat", {"messages": [{"role": "assistant", "tool_calls": [call]}]})
    assert LocalTokenizer(tmp_path).count_chat(chat) == len(SPACE + '{"city')


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"chat_template.jinja": "\n{% if %}"}, "chat template in .*line 2"),
        ({"chat_template.jinja": "{% break %}"}, "chat template in .*outside loop"),
        ({"tokenizer_config.json": {"chat_template": [{"name": "default"}]}}, "`chat_template` must be"),
        ({"tokenizer_config.json": {"chat_template": 7}}, "`chat_template` must be"),
        ({"tokenizer_config.json": []}, "tokenizer_config.json must hold a JSON object"),
        ({"special_tokens_map.json": "{"}, "cannot read .*special_tokens_map.json"),
    ],
)
def test_a_bad_file_stops_the_start_and_is_named(tmp_path, files, cause):
    write_folder(tmp_path, files)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path)
    with pytest.raises(SetupError, match=cause):
        LocalTokenizer(tmp_path)
