"""The backend's interface, through the official SDK and with the real model."""

import httpx
import openai
import pytest

from tests.support.model import MODEL, serve_engine
from tests.support.servers import cachewall, eventually

COUNT = {"model": "served", "prompt": "1, 2, 3, 4, 5,", "max_tokens": 8, "temperature": 0}
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
CHAT = {"model": "served", "messages": FRANCE, "max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module")
def backend(new_engine):
    with serve_engine(new_engine(kv_tokens=1024)) as running:
        yield running


def test_a_stream_says_what_the_whole_reply_says(backend):
    whole = backend.sdk.chat.completions.create(**CHAT, logprobs=True, top_logprobs=2)
    usage = {"include_usage": True}
    with backend.sdk.chat.completions.stream(**CHAT, logprobs=True, top_logprobs=2, stream_options=usage) as stream:
        streamed = stream.get_final_completion()
    choice = whole.choices[0]
    assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris.", "stop")
    assert (streamed.choices[0].message.content, streamed.usage) == (choice.message.content, whole.usage)
    for entry, other in zip(choice.logprobs.content, streamed.choices[0].logprobs.content, strict=True):
        assert entry.token == other.token == entry.top_logprobs[0].token
        assert 0 >= entry.logprob > entry.top_logprobs[1].logprob


def test_a_reply_can_be_sent_back_as_it_came(backend):
    message = backend.sdk.chat.completions.create(**CHAT).choices[0].message
    again = backend.sdk.chat.completions.create(**CHAT | {"messages": [*FRANCE, message.model_dump(), *FRANCE]})
    assert "Paris" in again.choices[0].message.content


def test_ignore_eos_runs_to_the_limit(backend):
    reply = backend.sdk.chat.completions.create(**CHAT, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (12, "length")


def test_a_stop_string_may_span_tokens(backend):
    whole = backend.sdk.completions.create(**COUNT, stop=[", 8"]).choices[0]
    streamed = "".join(e.choices[0].text for e in backend.sdk.completions.create(**COUNT, stop=", 8", stream=True))
    assert (whole.text, whole.finish_reason, streamed) == (" 6, 7", "stop", " 6, 7")


def test_a_seed_repeats_and_choices_differ(backend):
    def sample(seed):
        options = COUNT | {"prompt": "Once upon a time", "temperature": 1.2, "top_p": 0.95}
        return [c.text for c in backend.sdk.completions.create(**options, n=3, seed=seed).choices]

    first = sample(1)
    assert first == sample(1) != sample(2)
    assert len(set(first)) == 3


def test_prompts_as_token_ids_and_in_batches(backend):
    counted = backend.http.post("/tokenize", json={"prompt": COUNT["prompt"]}).json()
    by_text = backend.sdk.completions.create(**COUNT, logprobs=1)
    by_ids = backend.sdk.completions.create(**COUNT | {"prompt": [[504], counted["tokens"]]}, n=2)
    assert [choice.index for choice in by_ids.choices] == [0, 1, 2, 3]
    assert by_ids.choices[2].text == by_text.choices[0].text == "".join(by_text.choices[0].logprobs.tokens)
    assert by_ids.usage.prompt_tokens - 1 == by_text.usage.prompt_tokens == counted["count"]


@pytest.mark.parametrize(
    "body",
    [
        {"tools": [{"type": "function", "function": {"name": "f", "strict": True, "parameters": {"type": "thing"}}}]},
        {"tool_choice": "required"},
        {"chat_template_kwargs": {"messages": []}},
        {"chat_template_kwargs": {"bos_token": "x"}},
        {"min_tokens": 13},
        {"guided_regex": "("},
        {"guided_regex": "a", "response_format": {"type": "json_object"}},
        {"bad_words": [" "]},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [49152]},
        {"stop_regex": "("},
        {"grammar": "root ::= missing"},
        {"grammar": "start: missing"},
        {"json_schema": "[]"},
        {"tools": [{"type": "web_search"}]},
        {"response_format": {"type": "grammar"}},
        {"best_of": 3},
        {"min_p": 1.1},
        {"temperature": -1},
        {"temperature": "1"},
        {"n": 0},
        {"max_tokens": 0},
        {"top_logprobs": 3},
        {"stop": [""]},
        {"logit_bias": {"99999999": 1}},
        {"stream_options": {"include_usage": True}},
        {"messages": []},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
    ],
    ids=str,
)
def test_what_it_cannot_honour_is_a_400(backend, body):
    reply = backend.http.post("/v1/chat/completions", json=CHAT | body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, next(iter(body)))


@pytest.mark.parametrize("prompt", ["", [], [[]], [-1], [49152], [10**30], [1, "a"], [1.5], ["a"] * 129], ids=str)
def test_a_bad_prompt_is_a_400(backend, prompt):
    assert backend.http.post("/v1/completions", json=COUNT | {"prompt": prompt}).status_code == 400


def test_a_huge_prompt_is_refused_without_being_tokenized(backend):
    error = backend.http.post("/v1/completions", json=COUNT | {"prompt": "word " * 4_000_000}).json()["error"]
    assert (error["code"], "at least" in error["message"]) == ("context_length_exceeded", True)


def test_the_key_guards_all_but_health(backend):
    root = backend.url.removesuffix("/v1")
    statuses = [httpx.get(root + path).status_code for path in ("/healthz", "/readyz", "/v1/models", "/stats")]
    assert statuses == [200, 200, 401, 401]
    assert httpx.post(f"{root}/tokenize", json={"prompt": "x"}).status_code == 401
    with pytest.raises(openai.NotFoundError):
        backend.sdk.completions.create(**COUNT | {"model": "other"})


def test_a_full_queue_answers_503(start_backend):
    backend = start_backend(max_running=1, max_queue=0)
    endless = COUNT | {"max_tokens": 2000, "extra_body": {"ignore_eos": True}}
    with backend.sdk.completions.create(**endless, stream=True):
        reply = backend.http.post("/v1/completions", json=COUNT)
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    eventually(backend.is_idle)
    assert backend.http.post("/v1/completions", json=COUNT).status_code == 200


def test_a_length_beyond_the_pool_refuses_to_start(monkeypatch):
    monkeypatch.setenv("CACHEWALL_BACKEND_KV_TOKENS", "1024")
    result = cachewall("backend", "--model", MODEL, "--port", 0, "--max-model-len", 2048)
    assert result.returncode == 2
    assert "--max-model-len is 2048, but the KV pool holds only 1024 tokens" in result.stderr
