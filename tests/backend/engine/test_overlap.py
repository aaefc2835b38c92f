"""The loop that launches a step before it has read the last, against the one that does not."""

import random
from collections import Counter

import pytest
import torch

from cachewall_backend.engine.capacity import Capacity
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.request import Constraint, Output
from cachewall_backend.memory.prefix import partition_for
from cachewall_wire.errors import ApiError
from tests.support.random_model import run_until_idle, submit
from tests.support.tiny import tokens_of

VOCAB_SIZE = 512
FAULTY = partition_for("faulty", share_unsalted=False).root


@pytest.fixture(scope="module")
def new_engine(tiny_engine):
    loaded = tiny_engine()

    def build(*, overlaps, kv_tokens=112, chunk_tokens=16):
        engine = Engine(loaded.model, loaded.tokenizer, Capacity(kv_tokens, kv_tokens, 5, 100, chunk_tokens))
        engine.overlaps = overlaps
        return engine

    return build


def plant_fault(engine, position, found_by):
    """The partition `FAULTY` fails its check at this position: before the step, or in it as on a GPU."""
    run = engine.runner.run

    def faulty_run(step):
        faults = [span.partition == FAULTY and span.start <= position < span.end for span in step.spans]
        if found_by == "device":
            return run(step)._replace(faults=torch.tensor(faults))
        spans = zip(step.spans, faults, strict=True)
        return run(step._replace(spans=[span._replace(partition=b"x") if fault else span for span, fault in spans]))

    engine.runner.run = faulty_run


def submit_with_grammar(engine, *arguments, **options):
    """Its grammar allows only tokens above the last, and is complete after one above 480."""

    def mask_above(token):
        return ((1 << VOCAB_SIZE) - (2 << token)).to_bytes(VOCAB_SIZE // 8, "little")

    def on_sampled(choice, token):
        engine.resume(request, choice, None if token > 480 else mask_above(token))

    request, outputs = submit(engine, *arguments, constraint=Constraint(mask_above(0), on_sampled), **options)
    return request, outputs


def random_options(rng, engine):
    likely = rng.sample(range(300, VOCAB_SIZE), 4)
    stop_text = engine.tokenizer.token_bytes[likely[0]].decode(errors="replace")
    choices = [
        {"temperature": 1, "seed": rng.randrange(99), "top_k": rng.choice([0, 9]), "top_p": rng.choice([1, 0.8])},
        {"repetition_penalty": 1.7},
        {"presence_penalty": 0.4, "frequency_penalty": 0.9},
        {"logit_bias": dict.fromkeys(likely, 7.0), "stop": (stop_text,)},
        {"stop_tokens": frozenset(rng.sample(range(VOCAB_SIZE), 90)), "min_tokens": rng.choice([0, 4])},
        {"n": 2},
    ]
    options = {"logprobs": 2}
    for choice in choices:
        if rng.random() < 0.35:
            options |= choice
    return options


def run_mix(engine, seed, found_by):
    """Return each request's outputs, and the numbers of those that were cancelled or may have been erased."""
    rng = random.Random(seed)
    plant_fault(engine, 35, found_by)
    stems = [rng.choices(range(VOCAB_SIZE), k=50) for _ in range(2)]
    sent = []
    cut_short = set()
    for number in range(30):
        owner = rng.choice("abc")
        prompt = rng.choice(stems)[: rng.choice([1, 15, 16, 17, 33, 50])]
        options = random_options(rng, engine)
        send = submit_with_grammar if rng.random() < 0.15 else submit
        if number % 10 == 3:
            sent.append(submit(engine, stems[0][:33], 9, "faulty", "faulty"))
        else:
            sent.append(send(engine, prompt, rng.choice([1, 2, 7, 24]), rng.choice([owner, None]), owner, **options))
        for _ in range(rng.randrange(7)):
            engine.step()
        if rng.random() < 0.15:
            victim = max(0, number - rng.randrange(3))
            engine.cancel(sent[victim][0])
            cut_short.add(victim)
        if number == 15:
            engine.erase("a")
            cut_short.update(index for index, (request, _) in enumerate(sent) if request.owner == "a")
    run_until_idle(engine)
    return [outputs for _, outputs in sent], cut_short


def outputs_of_choice(outputs, choice):
    return [output for output in outputs if isinstance(output, Output) and output.choice == choice]


def error_codes(outputs):
    return [output.code for output in outputs if isinstance(output, ApiError)]


@pytest.mark.parametrize(("seed", "found_by"), list(enumerate(["device", "host", "device", "host"])))
def test_seeded_mixes_give_the_same_outputs(new_engine, seed, found_by):
    expected, _ = run_mix(new_engine(overlaps=False), seed, found_by)
    engine = new_engine(overlaps=True)
    steps = []
    run = engine.runner.run
    engine.runner.run = lambda step: (steps.append(step), run(step))[1]
    delivered, cut_short = run_mix(engine, seed, found_by)

    endings = Counter()
    for number, (ours, theirs) in enumerate(zip(delivered, expected, strict=True)):
        for choice in (0, 1):
            got, wanted = outputs_of_choice(ours, choice), outputs_of_choice(theirs, choice)
            length = min(len(got), len(wanted)) if number in cut_short else None
            assert got[:length] == wanted[:length]
            endings.update(output.finish_reason for output in got)
        if number not in cut_short:
            assert error_codes(ours) == error_codes(theirs)
        assert not error_codes(ours[:-1])
        endings.update(error_codes(ours))

    assert endings["stop"] and endings["length"] and endings["kv_ownership_violation"]
    assert engine.counts["ownership_violations"] == endings["kv_ownership_violation"]
    assert engine.scheduler.counts["preemptions"] and engine.scheduler.counts["cached_tokens"]
    assert sum(step.carried is not None for step in steps) > len(steps) / 3
    counts = engine.scheduler.pool.counts()
    assert (counts.held, int(engine.store.data.any(dim=(0, 2, 3)).sum())) == (0, counts.cached)
    assert not any(table.any() for table in engine.sampler.token_counts())


def test_outputs_come_one_step_late_and_the_last_token_takes_no_further_step(new_engine):
    engine = new_engine(overlaps=True)
    _, outputs = submit(engine, [1, 2], 3)
    progress = [(engine.step(), len(outputs)) for _ in range(5)]
    assert progress == [(True, 0), (True, 1), (True, 2), (True, 3), (False, 3)]


@pytest.mark.parametrize("stops", [True, False])
def test_the_step_after_a_stop_gives_no_token_and_fills_no_cached_page(new_engine, stops):
    engine = new_engine(overlaps=True)
    stop_tokens = frozenset([77] if stops else [])
    _, outputs = submit(engine, range(15), 2, logit_bias={77: 100}, stop_tokens=stop_tokens)
    engine.step()
    engine.step()  # It computes the token 77, which fills the page.
    while engine.step():
        pass
    assert tokens_of(outputs) == ([77] if stops else [77, 77])
    assert engine.scheduler.pool.counts().cached == (0 if stops else 1)
    assert bool(engine.store.data.any()) != stops


@pytest.mark.parametrize("is_faulty", [True, False])
def test_a_span_is_not_cached_or_sampled_until_it_is_known_to_be_sound(new_engine, is_faulty):
    engine = new_engine(overlaps=True, chunk_tokens=64)
    plant_fault(engine, 3 if is_faulty else 99, "device")
    _, first = submit(engine, range(33), 2, "faulty", "a")
    engine.step()
    second_request, _ = submit(engine, range(33), 2, "faulty", "b")
    engine.step()  # It starts the second while the first's pages are written, but unchecked.
    assert second_request.cached_tokens == 0
    assert len(engine.scheduler.pool._by_digest) == (0 if is_faulty else 2)
    run_until_idle(engine)
    assert [type(output) for output in first] == ([ApiError] if is_faulty else [Output, Output])
    assert bool(engine.store.data.any()) != is_faulty


def test_pages_freed_under_a_step_in_flight_serve_the_next_owner(new_engine):
    def tokens_after(cancelled_prompt):
        engine = new_engine(overlaps=True, kv_tokens=16)
        cancelled, unwanted = submit(engine, cancelled_prompt, 5, "a", "a")
        engine.step()
        engine.cancel(cancelled)
        _, outputs = submit(engine, [4, 5], 5, "b", "b", logprobs=3)
        run_until_idle(engine)
        assert (unwanted, len(outputs), engine.counts["ownership_violations"]) == ([], 5, 0)
        return outputs

    assert tokens_after(range(10)) == tokens_after([300])


def test_a_sequence_that_grows_long_is_computed_again_at_the_same_token(new_engine):
    def long_spans(overlaps):
        engine = new_engine(overlaps=overlaps)
        engine.scheduler.long_after_tokens = 6
        spans = []
        run = engine.runner.run
        engine.runner.run = lambda step: (spans.extend(step.spans), run(step))[1]
        submit(engine, range(4), 6)
        run_until_idle(engine)
        return [(span.start, span.end) for span in spans if span.is_long]

    assert long_spans(overlaps=True) == long_spans(overlaps=False) == [(0, 7), (7, 8), (8, 9)]
