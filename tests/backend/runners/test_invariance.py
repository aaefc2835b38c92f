"""A request's numbers are the same bit for bit, whatever was cached and whoever ran beside it."""

import random
from functools import partial

import pytest
import torch

from cachewall_backend.engine.loading import load_engine
from cachewall_backend.runners import cpu_operations
from cachewall_backend.settings import Settings
from tests.support.families import FAMILIES
from tests.support.random_model import engine_of, run_until_idle, submit
from tests.support.tiny import write_tiny_model

OUTPUT_TOKENS = 20


def samples_of(model, prompt, rng=None):
    """With `rng`, it runs in chunks of any size, on a hit or not, among others, and is preempted now and then."""
    engine = engine_of(model, 1024, 128, 16, 16, rng.choice([1, 5, 16, 23, 256]) if rng else 256)
    if rng:
        submit(engine, [*prompt[: rng.choice([1, 17, 32, len(prompt)])], 7], 3)
        run_until_idle(engine)
        for _ in range(rng.randrange(11)):
            submit(
                engine, rng.choices(range(250), k=rng.randint(1, 40)), rng.randint(1, 30), "other", "other", logprobs=9
            )
    request, outputs = submit(engine, prompt, OUTPUT_TOKENS, logprobs=5, temperature=1, seed=1)
    while len(outputs) < OUTPUT_TOKENS:
        engine.step()
        own = [sequence for sequence in engine.scheduler.running if sequence.request is request]
        if rng and own and outputs and rng.random() < 0.05:
            engine.scheduler._preempt(own[0])
    return [output.sample for output in outputs]


@pytest.mark.parametrize(
    "family", ["Llama 3", "Mistral", "Gemma 2", "Gemma 3", "Qwen3 with experts", "Phi-4 with LongRoPE"]
)
def test_seeded_mixes_of_hits_chunks_neighbours_threads_and_preemptions(tmp_path, family, monkeypatch):
    name, settings = FAMILIES[family]
    write_tiny_model(
        tmp_path, name, **settings | {"original_max_position_embeddings": 48} if name == "Phi3" else settings
    )
    model = load_engine(Settings(str(tmp_path), kv_tokens=32, device="cpu")).model
    rng = random.Random(family)
    for length in (1, 16, 33, 47, 70):
        prompt = rng.choices(range(500), k=length)
        alone = samples_of(model, prompt)
        for _ in range(3):
            monkeypatch.setattr(cpu_operations, "HAS_AVX512", rng.random() < 0.5)
            monkeypatch.setattr(torch, "get_num_threads", partial(int, rng.randint(1, 2)))
            assert samples_of(model, prompt, rng) == alone


@pytest.mark.slow
def test_a_hit_on_the_real_model_that_leaves_one_token(loaded):
    engine = engine_of(loaded.model, 256, 128, 4, 4, 256)
    runs = []
    for _ in range(2):
        runs.append(submit(engine, range(100, 133), 4, logprobs=20))
        run_until_idle(engine)
    (_, missed), (hit_request, hit) = runs
    assert (hit_request.cached_tokens, hit) == (32, missed)
