"""Greedy decoding gives the tokens of `transformers`, whichever way the engine gets there."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.model import MODEL

pytestmark = pytest.mark.slow

STEPS = 20
CONVERSATIONS = [
    [{"role": "user", "content": "Explain how a rainbow forms."}],
    [{"role": "system", "content": "You write Python."}, {"role": "user", "content": "Write quicksort."}],
    [{"role": "user", "content": "Continue the story: " + "The keeper climbed the stairs and lit the lamp. " * 9}],
    [
        {"role": "user", "content": "Où est le café? 日本語 😀"},
        {"role": "assistant", "content": "Près de la gare."},
        {"role": "user", "content": "Describe a long walk there, in English."},
    ],
]


class Expected(NamedTuple):
    prompt_tokens: int
    tokens: list
    logprobs: list
    text: str


@pytest.fixture(scope="module")
def expected():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    results = []
    for messages in CONVERSATIONS:
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        out = model.generate(
            **inputs, max_new_tokens=STEPS, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        length = inputs["input_ids"].shape[1]
        ids = out.sequences[0, length:].tolist()
        logprobs = [float(logits[0].log_softmax(0)[token]) for logits, token in zip(out.logits, ids, strict=True)]
        text = tokenizer.decode(ids, skip_special_tokens=True)
        results.append(Expected(length, [tokenizer.decode([token]) for token in ids], logprobs, text))
    return results


def check(backend, expected, *, at_once):
    def ask(messages):
        options = {"max_tokens": STEPS, "temperature": 0, "logprobs": True, "extra_body": {"cache_salt": "s"}}
        return backend.sdk.chat.completions.create(model="served", messages=messages, **options)

    with ThreadPoolExecutor(at_once) as clients:
        replies = list(clients.map(ask, CONVERSATIONS))
    for reply, reference in zip(replies, expected, strict=True):
        choice = reply.choices[0]
        assert [entry.token for entry in choice.logprobs.content] == reference.tokens
        assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(reference.logprobs, abs=0.005)
        assert (choice.message.content, reply.usage.prompt_tokens) == (reference.text, reference.prompt_tokens)
    return [reply.usage.prompt_tokens_details.cached_tokens for reply in replies]


def test_alone_and_then_from_cache(start_backend, expected):
    backend = start_backend()
    assert check(backend, expected, at_once=1)[0] == 0
    assert check(backend, expected, at_once=1) == [(e.prompt_tokens - 1) // 16 * 16 for e in expected]


def test_batched(start_backend, expected, monkeypatch):
    backend, sizes = start_backend(), []
    plan = backend.engine.scheduler.plan
    monkeypatch.setattr(backend.engine.scheduler, "plan", lambda: (work := plan(), sizes.append(len(work)))[0])
    check(backend, expected, at_once=4)
    assert max(sizes) > 1


def test_chunked(start_backend, expected):
    check(start_backend(chunk_tokens=11), expected, at_once=4)


def test_after_preemption(start_backend, expected):
    """One request with many choices arrives in one piece, so the pool runs out however the clients are timed."""
    backend = start_backend(kv_tokens=160)
    options = {"max_tokens": STEPS, "temperature": 0, "logprobs": True, "n": 6}
    for messages, reference in list(zip(CONVERSATIONS, expected, strict=True))[:2]:
        before = backend.stats()["preemptions"]
        for choice in backend.sdk.chat.completions.create(model="served", messages=messages, **options).choices:
            assert [entry.token for entry in choice.logprobs.content] == reference.tokens
        assert backend.stats()["preemptions"] > before
    check(backend, expected, at_once=4)
