"""The engine stepped by hand, on a small random model."""

import random
from collections import Counter

import pytest
import torch

from cachewall_backend.errors import StartupError
from cachewall_wire.errors import ApiError
from tests.support.random_model import run_until_idle, submit
from tests.support.tiny import reference_choices, tokens_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(3))
def test_random_traffic_in_a_tight_pool_gives_the_reference_tokens_and_loses_no_page(tiny, tiny_engine, seed):
    rng = random.Random(seed)
    engine = tiny_engine(kv_tokens=160, chunk_tokens=rng.choice([7, 16, 50]), max_running=6)
    stems = [[rng.randrange(512) for _ in range(70)] for _ in range(2)]
    requests = []
    for _ in range(40):
        prompt, count = rng.choice(stems)[: rng.randint(1, 70)], rng.randint(1, 40)
        requests.append((prompt, count, *submit(engine, prompt, count, rng.choice(["a", "b", None]))))
        for _ in range(rng.randrange(6)):
            engine.step()
        if rng.random() < 0.25:
            engine.cancel(rng.choice(requests)[2])
    run_until_idle(engine)
    for prompt, _, _, outputs in requests:
        assert tokens_of(outputs) == reference_choices(tiny[1], prompt, tokens_of(outputs))
    assert sum(len(outputs) == count for _, count, _, outputs in requests) >= 25
    assert engine.scheduler.counts["preemptions"] and any(request.cached_tokens for _, _, request, _ in requests)
    counts = engine.scheduler.pool.counts()
    assert (counts.held, engine.counts["ownership_violations"]) == (0, 0)
    assert int(engine.store.data.any(dim=(0, 2, 3)).sum()) == counts.cached  # every other page is zeros


def test_an_unsalted_request_leaves_nothing_behind(tiny_engine):
    engine = tiny_engine()
    submit(engine, range(40), 3, salt=None)
    engine.step()
    assert engine.store.data.any()
    run_until_idle(engine)
    assert not engine.store.data.any()


def test_a_long_prefill_does_not_stop_a_running_stream(tiny_engine):
    engine = tiny_engine(chunk_tokens=16)
    _, running = submit(engine, [1], 50)
    engine.step()
    _, long = submit(engine, range(160), 1)
    for step in range(10):
        assert (len(running), long) == (step + 1, [])
        engine.step()
    assert len(long) == 1


def test_refusals_come_at_once_and_touch_no_page(tiny_engine):
    engine = tiny_engine(max_running=1, max_queue=1)
    with pytest.raises(ApiError, match=r"256 tokens.* 250 .* 7 more"):
        submit(engine, range(250), 7)
    submit(engine, [1], 1, n=2)
    with pytest.raises(ApiError, match="queue is full"):
        submit(engine, [1], 1)
    assert engine.scheduler.pool.counts().free == 16


def test_the_advertised_length_is_the_least_of_the_model_and_half_the_pool(tiny_engine):
    assert [tiny_engine(kv_tokens=n, max_model_len=None).capacity.max_model_len for n in (100, 4096)] == [48, 512]
    with pytest.raises(StartupError, match=r"is 257, .* only 256"):
        tiny_engine(max_model_len=257)
    with pytest.raises(StartupError, match=r"is 513, .* only 512"):
        tiny_engine(kv_tokens=4096, max_model_len=513)


@pytest.mark.parametrize(("sampling", "kept"), [({}, 512), ({"top_k": 3}, 3), ({"top_p": 0.5}, None)])
def test_samples_follow_the_models_distribution(tiny, tiny_engine, sampling, kept):
    engine = tiny_engine(max_queue=2000)
    _, outputs = submit(engine, [5, 6], 1, n=2000, temperature=0.5, seed=1, **sampling)
    run_until_idle(engine)
    with torch.inference_mode():
        expected, order = (tiny[1](torch.tensor([[5, 6]])).logits[0, -1] / 0.5).softmax(0).sort(descending=True)
    kept = kept or int((expected.cumsum(0) < 0.5).sum()) + 1
    counts = Counter(tokens_of(outputs))
    assert set(counts) <= set(order[:kept].tolist())
    for token, probability in zip(order[:3].tolist(), expected[:kept] / expected[:kept].sum(), strict=False):
        assert counts[token] / 2000 == pytest.approx(float(probability), abs=0.04)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties_follow_their_definitions(tiny, tiny_engine, penalty):
    engine, tokens = tiny_engine(), [5, 6]
    bias = dict.fromkeys([7, 8, 9], 8.0)  # so that the model would repeat itself
    _, outputs = submit(engine, tokens, 30, logit_bias=bias, **{penalty: 1.9})
    run_until_idle(engine)
    for _ in range(30):
        logits = tiny[1](torch.tensor([tokens])).logits[0, -1].detach()
        for token, count in Counter(tokens if penalty == "repetition_penalty" else tokens[2:]).items():
            if penalty == "repetition_penalty":
                logits[token] *= 1 / 1.9 if logits[token] > 0 else 1.9
            else:
                logits[token] -= 1.9 * (count if penalty == "frequency_penalty" else 1)
        logits[list(bias)] += 8
        tokens = [*tokens, int(logits.argmax())]
    assert tokens_of(outputs) == tokens[2:]
