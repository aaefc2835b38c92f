"""Every field that the gateway forwards to the kind `cachewall` is served, or refused with a reason."""

import pytest

from cachewall.dialects.chat.request import Chat
from cachewall.dialects.completions import Completions
from cachewall.dialects.embeddings import Embeddings
from cachewall.dialects.rebuilders import forbidden
from cachewall.providers.kinds import KINDS
from cachewall_backend.api.refused_fields import REASONS
from cachewall_backend.api.schema import validate
from cachewall_backend.embeddings.jobs import EmbeddingRequest
from cachewall_wire.errors import ApiError

HELLO = [{"role": "user", "content": "Hello."}]
NOW = {"name": "now", "defer_loading": True}

# Each of these allows only the answer `7`.
FORMS = [
    {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 7}}}},
    {"response_format": {"type": "json_object", "schema": {"const": 7}}},
    {"response_format": {"type": "regex", "pattern": "7"}},
    {"response_format": {"type": "grammar", "grammar": 'root ::= "7"'}},
    {"structured_outputs": {"json": '{"const": 7}'}},
    {"structured_outputs": {"choice": ["7"]}},
    {"structured_outputs": {"grammar": 'start: "7"'}},
    {"guided_json": {"const": 7}, "guided_decoding_backend": "xgrammar"},
    {"guided_regex": "7"},
    {"guided_choice": ["7"]},
    {"guided_grammar": 'root ::= "7"'},
    {"nvext": {"guided_choice": ["7"]}},
    {"json_schema": '{"const": 7}'},
    {"regex": "7"},
    {"grammar": 'root ::= "7"', "grammar_lazy": False},
    {"ebnf": 'root ::= "7"'},
]
# None of these keeps a model from saying `a b`. Other tests show what each one does.
COMMON = {
    "model": "served",
    "max_tokens": 9,
    "min_tokens": 1,
    "n": 2,
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "seed": 1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "repetition_penalty": 1.1,
    "logit_bias": {"9": 1},
    "stop": "z",
    "stop_regex": "z+",
    "stop_token_ids": [2],
    "ignore_eos": True,
    "allowed_token_ids": list(range(1000)),
    "bad_words": ["z"],
    "skip_special_tokens": False,
    "user": "u",
    "logprobs": 2,
    "stream": False,
    "stream_options": None,
    "context_length_exceeded_behavior": "truncate",
}
CHAT = COMMON | {
    "messages": HELLO,
    "max_completion_tokens": 9,
    "top_logprobs": 2,
    "tools": [{"type": "function", "function": NOW, "defer_loading": True}],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning_effort": "low",
    "reasoning": {"max_tokens": 4, "summary": "auto"},
    "thinking_token_budget": 4,
    "chat_template_kwargs": {"enable_thinking": True},
}
OLDER_CHAT = {"model": "served", "messages": HELLO, "temperature": 0, "functions": [NOW], "function_call": "auto"}
COMPLETION = COMMON | {"prompt": "x", "suffix": "y", "echo": False, "best_of": 3}
EMBEDDING = {
    "model": "m",
    "input": "x",
    "user": "u",
    "dimensions": 8,
    "output_dimension": 8,
    "encoding_format": "base64",
    "prompt_name": "query",
}


def forwarded(dialect):
    kind = KINDS["cachewall"]
    withheld = (dialect.optional | kind.rejects) - kind.fields
    return {name for name, rebuilder in dialect.request_fields.items() if rebuilder is not forbidden} - withheld


@pytest.mark.parametrize(("dialect", "bodies"), [(Chat, [CHAT, OLDER_CHAT]), (Completions, [COMPLETION])])
def test_each_field_for_generation_is_served_or_refused_with_its_reason(llama, dialect, bodies):
    def post(body):
        return llama.backend.http.post("/v1" + dialect.path, json=body).json()

    def answer_to(body):
        choice = post(body)["choices"][0]
        return choice["message"]["content"] if "message" in choice else choice["text"]

    llama.will_say("a b")
    assert [answer_to(body) for body in bodies] == ["a b"] * len(bodies)
    plain = {name: bodies[0][name] for name in dialect.required}
    assert [answer_to(plain | form) for form in FORMS] == ["7"] * len(FORMS)
    for name in forwarded(dialect).difference(*bodies, *FORMS):
        error = post(plain | {name: "something"})["error"]
        assert (error["param"], error["message"]) == (name, f"This server does not support `{name}`: {REASONS[name]}.")


def test_each_field_for_embeddings_is_served_or_refused_with_its_reason():
    assert validate(EMBEDDING | {"dimensions": None}, EmbeddingRequest).dimensions == 8
    for name in forwarded(Embeddings).difference(EMBEDDING):
        with pytest.raises(ApiError, match=REASONS[name]):
            validate(EMBEDDING | {name: "something"}, EmbeddingRequest)
