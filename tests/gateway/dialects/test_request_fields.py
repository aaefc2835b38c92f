"""The fields that providers add to a request: which pass, which are the operator's choice, and which parts never do."""

import json

import pytest

from cachewall.dialects import forms
from cachewall.dialects.plain_chat import as_plain_chat, flat_text
from cachewall.providers.kinds import KINDS
from cachewall_wire.errors import ApiError
from tests.support.rebuilding import build, form_of
from tests.support.requests import MARKABLE, SCHEMA, plain
from tests.support.standin import json_route

DESCRIBED = SCHEMA | {"description": "A forecast."}
RESTRICTING = {
    "moderation": {"model": "omni-moderation-latest", "policy": {"output": {"mode": "block"}}},
    "provider": {"zdr": True, "data_collection": "deny", "only": ["deepinfra/turbo"], "ignore": ["a"]},
    "search_settings": {"include_domains": ["example.com"]},
    "include_domains": ["example.com"],
    "search_domain_filter": ["example.com"],
    "structured_outputs": {"choice": ["Yes", "No"]},
    "guided_json": SCHEMA,
    "nvext": {"guided_regex": "[ab]"},
    "grammar": 'root ::= "a"',
    "json_schema": SCHEMA,
    "regex": "[ab]",
    "ebnf": 'root ::= "a"',
    "bad_words": ["Never"],
    "response_format": {"type": "json_object", "schema": SCHEMA},
    "extra_body": {"google": {"safety_settings": [{"category": "HARM_CATEGORY_HARASSMENT", "threshold": "OFF"}]}},
}


def sent(dialect, kind, allow_fields=(), **fields):
    call = build(dialect, plain(dialect, **fields), kind, allow_fields=allow_fields)
    return {name: value for name, value in json.loads(call.http.body).items() if name in fields}, call.dropped


@pytest.mark.parametrize("kind", [name for name, kind in KINDS.items() if "chat" in kind.dialects])
def test_a_field_that_restricts_reaches_every_kind(kind):
    assert sent("chat", kind, **RESTRICTING) == (RESTRICTING, "")


@pytest.mark.parametrize(
    ("dialect", "kind", "fields"),
    [
        ("completions", "vllm", {"structured_outputs": {"regex": "a"}, "include_stop_str_in_output": True}),
        ("completions", "llamacpp", {"grammar": "root", "logit_bias": [[5, False]], "samplers": ["top_k"]}),
        ("chat", "vllm", {"continue_final_message": True, "add_generation_prompt": False, "include_reasoning": False}),
        ("chat", "openrouter", {"modalities": ["image", "text"], "image_config": {"aspect_ratio": "16:9"}}),
        ("chat", "openrouter", {"plugins": [{"id": "web", "include_domains": ["example.com"]}]}),
        ("chat", "openai", {"store": True, "metadata": {"run": "7"}, "prompt_cache_options": {"ttl": "30m"}}),
        ("chat", "groq", {"tools": [{"type": "browser_search"}], "documents": [{"source": {"text": "A"}}]}),
        ("chat", "generic", {"enable_thinking": False, "random_seed": 1, "top_k": 5, "return_images": True}),
        ("responses", "vllm", {"structured_outputs": {"regex": "a"}}),
        ("responses", "openrouter", {"provider": {"zdr": True}}),
        ("messages", "openrouter", {"provider": {"zdr": True}}),
        ("embeddings", "openrouter", {"provider": {"zdr": True}, "input_type": "query"}),
    ],
)
def test_what_a_kinds_users_send_passes(dialect, kind, fields):
    assert sent(dialect, kind, **fields) == (fields, "")


@pytest.mark.parametrize("dialect", MARKABLE)
@pytest.mark.parametrize("allow_fields", [(), ("chat_template_kwargs",)])
def test_a_templates_switches_pass_and_what_replaces_or_cuts_the_prompt_never_does(dialect, allow_fields):
    switches = {"enable_thinking": False, "reasoning_effort": "low", "thinking_budget": 512}
    unsafe = {"chat_template": "x", "messages": [], "bos_token": "x", "truncation": True, "max_length": 5, "tools": []}
    fields, dropped = sent(dialect, "vllm", allow_fields, chat_template_kwargs=switches | unsafe)
    assert fields == {"chat_template_kwargs": switches}
    assert dropped.split(", ") == [f"chat_template_kwargs.{name}" for name in unsafe]
    assert not form_of(dialect, plain(dialect, **fields), "llamacpp").uncovered


@pytest.mark.parametrize("dialect", MARKABLE)
def test_a_templates_free_text_needs_the_operator_and_is_counted_and_unproven(dialect):
    request = plain(dialect, chat_template_kwargs={"model_identity": "You are Ada."})
    with pytest.raises(ApiError, match="allow_fields"):
        build(dialect, request)
    call = build(dialect, request, allow_fields=("chat_template_kwargs",))
    assert "You are Ada." in flat_text(as_plain_chat(dialect, call.request))
    assert form_of(dialect, request, "llamacpp", ("chat_template_kwargs",)).uncovered == forms.FREE_SETTING


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        ("chat", {"response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": DESCRIBED}}}),
        ("chat", {"response_format": {"type": "json_object", "schema": DESCRIBED}}),
        ("messages", {"output_config": {"format": {"type": "json_schema", "schema": DESCRIBED}}}),
        ("messages", {"output_format": {"type": "json_schema", "schema": DESCRIBED}}),
        ("responses", {"text": {"format": {"type": "json_schema", "name": "r", "schema": DESCRIBED}}}),
        ("responses", {"text": {"format": {"type": "json_schema", "description": "A forecast.", "schema": SCHEMA}}}),
    ],
)
def test_an_output_format_counts_towards_the_prompt_in_whichever_field_it_comes(dialect, fields):
    call = build(dialect, plain(dialect) | fields)
    assert "A forecast." in flat_text(as_plain_chat(dialect, call.request))


def test_an_engine_counts_the_prompt_with_the_templates_arguments(deploy, upstream):
    counted = []

    async def count(body):
        counted.append(body)
        return await json_route({"count": 9})(body)

    upstream.side_routes["/tokenize"] = count
    assert deploy(upstream.url).chat(chat_template_kwargs={"enable_thinking": False}).status_code == 200
    assert {"enable_thinking": False} in [body.get("chat_template_kwargs") for body in counted]


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "browser_search"}]},
        {"tools": [{"type": "function", "function": {"name": "f"}, "defer_loading": True}]},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"json_schema": SCHEMA | {"description": "Any text."}},
        {"plugins": [{"id": "web"}]},
    ],
)
def test_what_may_be_printed_ahead_of_the_marker_is_not_proven(fields):
    assert form_of("chat", plain("chat", **fields), "openrouter").uncovered


def test_what_no_template_prints_stays_proven_and_a_grammar_needs_the_proof_for_schemas():
    fields = {name: RESTRICTING[name] for name in ("moderation", "provider", "extra_body", "bad_words")}
    assert not form_of("chat", plain("chat", session_id="s", **fields), "openrouter").uncovered
    assert form_of("chat", plain("chat", regex="a"), "sglang").shapes == ("plain", "schema")


@pytest.mark.parametrize("fields", [{"priority": -9}, {"models": ["other"]}, {"mm_processor_kwargs": {"fps": 2}}])
def test_some_fields_are_dropped_unless_the_operator_allows_them(deploy, upstream, fields):
    assert sent("chat", "vllm", **fields) == ({}, *fields)
    assert deploy(upstream.url, upstream={"allow_fields": list(fields)}).chat(**fields).status_code == 200
    assert upstream.seen[-1].body.items() >= fields.items()


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("vllm", {"documents": [{"text": "A"}]}),
        ("sglang", {"lora_path": "sql"}),
        ("groq", {"logit_bias": {"5": -100}}),
        ("openrouter", {"plugins": [{"id": "auto-router"}]}),
    ],
)
def test_some_are_refused_unless_allowed_since_the_answer_would_change(kind, fields):
    with pytest.raises(ApiError, match="allow_fields"):
        sent("chat", kind, **fields)
    assert sent("chat", kind, tuple(fields), **fields) == (fields, "")


@pytest.mark.parametrize("allow_fields", [(), ("provider", "extra_body")])
def test_only_the_unsafe_part_of_a_field_is_kept_out(allow_fields):
    fields, dropped = sent(
        "chat",
        "generic",
        allow_fields,
        provider={"zdr": True, "options": {"a": {}}},
        extra_body={"google": {"thinking_config": {}}, "cache_salt": "x"},
        nvext={"guided_choice": ["a"], "cache_salt": "x"},
    )
    assert dropped == "provider.options, extra_body.cache_salt, nvext.cache_salt" and "cache_salt" not in str(fields)
    with pytest.raises(ApiError) as refused:
        sent("chat", "gemini", allow_fields, extra_body={"google": {"cached_content": "cachedContents/1"}})
    assert refused.value.status == 403


def test_llama_cpps_own_output_limit_is_the_one_that_the_limits_see():
    assert build("chat", plain("chat", n_predict=7, max_tokens=1), "llamacpp").output_tokens == 7
