"""The sampler draws from the right tokens, and a row's result does not depend on the others."""

import json
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cachewall_backend.engine.request import Prompt, Request, SamplingParams
from cachewall_backend.engine.sampler import Sampler
from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.memory.prefix import partition_for
from cachewall_backend.model.sampling_defaults import SamplingDefaults, load_sampling_defaults
from cachewall_backend.runners.base import StepResult


def samples_of(logits, settings):
    partition = partition_for("salt", share_unsalted=False)
    sequences = [Sequence(Request([Prompt([1], 1)], 1, one, partition, "", print), 0) for one in settings]
    return (
        Sampler(len(settings), logits.device)
        .start(StepResult(logits), list(range(len(settings))), sequences)
        .read()
        .samples
    )


_SETTINGS = st.builds(
    SamplingParams,
    temperature=st.sampled_from([0, 0.7, 2]),
    top_k=st.sampled_from([0, 1, 3, 70, 999, 10**6]),
    top_p=st.sampled_from([0, 0.6, 1]),
    min_p=st.sampled_from([0, 0.2]),
    logprobs=st.sampled_from([None, 0, 2, 20]),
    seed=st.integers(0, 99),
)


@given(st.lists(_SETTINGS, min_size=2, max_size=6), st.integers(0, 99))
def test_a_row_gets_the_same_sample_alone_as_in_a_batch(settings, seed):
    logits = torch.randn(len(settings), 1003, generator=torch.Generator().manual_seed(seed)).round()  # full of ties
    alone = [samples_of(logits[row : row + 1], [one])[0] for row, one in enumerate(settings)]
    assert samples_of(logits, settings) == alone


def test_of_equal_tokens_the_lower_ranks_first():
    logits = torch.full((1, 500), -2.0)
    logits[0, [400, 30, 200]] = -1
    [drawn] = samples_of(logits, [SamplingParams(top_k=1, logprobs=5)])
    assert (drawn.token, [token for token, _ in drawn.alternatives]) == (30, [30, 200, 400, 0, 1])


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"min_p": 0.4}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"min_p": 0.4, "temperature": 0.5}, [0, 16 / 25, 0, 9 / 25]),
        ({"top_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"top_k": 3, "min_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
        ({"min_tokens": 1, "stop_tokens": frozenset([1])}, [1 / 6, 0, 2 / 6, 3 / 6]),
    ],
    ids=str,
)
def test_tokens_are_drawn_in_proportion_from_those_that_are_left(settings, shares):
    draws = 2000
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().repeat(draws, 1)
    samples = samples_of(logits, [SamplingParams(seed=seed, **settings) for seed in range(draws)])
    counts = Counter(drawn.token for drawn in samples)
    assert set(counts) == {token for token, share in enumerate(shares) if share}
    assert [counts[token] / draws for token in range(4)] == pytest.approx(shares, abs=0.035)


@pytest.mark.parametrize(
    ("settings", "defaults"),
    [
        ({}, SamplingDefaults()),
        (
            {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.1, "repetition_penalty": 1.05},
            SamplingDefaults(0.6, 20, 0.95, 0.1, 1.05),
        ),
        ({"do_sample": False, "temperature": 0.6}, SamplingDefaults(temperature=0)),
        ({"top_k": -1, "top_p": None, "temperature": "warm"}, SamplingDefaults()),
    ],
)
def test_the_defaults_are_those_of_the_generation_config(tmp_path, settings, defaults):
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    assert load_sampling_defaults(tmp_path) == defaults
