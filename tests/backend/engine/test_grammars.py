"""The engine's side of a grammar: a sequence pauses for its next mask, and no other does."""

import torch

from cachewall_backend.engine.request import Constraint
from tests.support.random_model import run_until_idle, submit
from tests.support.tiny import reference_tokens, tokens_of


def mask_of(*tokens):
    return sum(1 << token for token in tokens).to_bytes(512 // 8, "little")


def submit_constrained(engine, prompt, first_mask, **options):
    sampled = []
    constraint = Constraint(first_mask, lambda choice, token: sampled.append((choice, token)))
    return *submit(engine, prompt, 8, constraint=constraint, **options), sampled


def test_a_sequence_that_waits_for_its_mask_holds_up_no_other(tiny, tiny_engine):
    engine = tiny_engine()
    request, outputs, sampled = submit_constrained(engine, [1, 2, 3], mask_of(77), owner="slow")
    _, others = submit(engine, [4, 5], 6, owner="quiet")
    while engine.step():
        pass
    assert tokens_of(others) == reference_tokens(tiny[1], [4, 5], 6)
    assert (sampled, outputs) == ([(0, 77)], [])

    engine.resume(request, 0, mask_of(300))
    engine.step()
    engine.resume(request, 0, None)
    run_until_idle(engine)
    assert [(output.sample.token, output.finish_reason) for output in outputs] == [(77, None), (300, "stop")]


def test_a_paused_sequence_can_be_preempted_and_samples_no_token_twice(tiny, tiny_engine):
    engine = tiny_engine(max_running=2)
    anything = mask_of(*range(512))
    request, outputs, sampled = submit_constrained(engine, [1, 2, 3], anything, owner="slow", n=2)
    engine.step()
    _, others = submit(engine, [4, 5], 2, owner="quiet")
    while engine.step():
        pass
    assert (len(others), engine.scheduler.counts["preemptions"], len(sampled)) == (2, 1, 2)

    for choice, _ in sampled:  # The list grows as this goes.
        engine.resume(request, choice, anything)
        engine.step()
    for choice in (0, 1):
        own = [output for output in outputs if output.choice == choice]
        assert tokens_of(own) == reference_tokens(tiny[1], [1, 2, 3], 8)


def test_penalties_and_biases_are_as_defined(tiny, tiny_engine):
    engine = tiny_engine()
    prompt = [7, 8, 7]
    bias = {7: 6.0, 9: 7.0}
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.7, "repetition_penalty": 1.3}
    submit(engine, [1], 24)  # so that the other is not the batch's first row
    _, outputs = submit(engine, prompt, 24, logit_bias=bias, **penalties)
    run_until_idle(engine)

    generated = []
    for _ in range(24):
        with torch.inference_mode():
            scores = tiny[1](torch.tensor([prompt + generated])).logits[0, -1].tolist()
        for token in set(prompt + generated):
            scores[token] = scores[token] / 1.3 if scores[token] > 0 else scores[token] * 1.3
        for token in set(generated):
            scores[token] -= 0.5 + 0.7 * generated.count(token)
        for token, amount in bias.items():
            scores[token] += amount
        generated.append(scores.index(max(scores)))
    assert tokens_of(outputs) == generated and 2 < len(set(generated)) < 24
