"""Expiry, erasure and the wipe: each with the data shown to be there before."""

import pytest
import torch

from cachewall_backend.memory import wipe
from cachewall_backend.memory.wipe import find_leftovers, zero_segments
from tests.support.random_model import run_until_idle, submit


def written_pages(engine):
    return int(engine.store.data.any(dim=(0, 2, 3)).sum())


def hit(engine, salt, owner="", prompt=range(40)):
    request, _ = submit(engine, prompt, 1, salt, owner)
    run_until_idle(engine)
    return request.cached_tokens


def test_a_prefix_expires_a_lifetime_after_its_last_use(tiny_engine):
    engine = tiny_engine(cache_seconds=100)
    for now, salt, cached in ((10, "a", 0), (10, "b", 0), (109, "a", 32)):
        engine.clock = lambda now=now: now
        assert hit(engine, salt) == cached
    for now, pages in ((109, 4), (110, 2), (208, 2), (209, 0)):
        engine.clock = lambda now=now: now
        engine.step()
        assert written_pages(engine) == pages


def test_an_erasure_takes_all_of_one_owners_and_none_of_anothers(tiny_engine):
    engine = tiny_engine()
    for salt, owner in (("user 1", "gone"), ("user 2", "gone"), ("own", "stays")):
        hit(engine, salt, owner)
    _, running = submit(engine, range(40), 50, "user 3", "gone")
    engine.step()
    assert written_pages(engine) == 9 and any(buffer.any() for buffer in engine.runner.scratch())
    assert engine.erase("gone") == 7 and "erased" in running[-1].message
    assert written_pages(engine) == 2 and not any(buffer.any() for buffer in engine.runner.scratch())
    assert [hit(engine, "own", "stays"), hit(engine, "user 1", "gone")] == [32, 0]


def test_a_page_that_a_group_shares_is_erased_once_the_other_member_lets_go(tiny_engine):
    engine = tiny_engine()
    hit(engine, "group", "gone")
    _, outputs = submit(engine, range(40), 4, "group", "stays")
    engine.step()
    engine.erase("gone")
    run_until_idle(engine)
    assert outputs[-1].finish_reason == "length" and written_pages(engine) == 0


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_the_wipe_leaves_no_page_buffer_or_weight(tiny_engine, dtype):
    hit(engine := tiny_engine(dtype=dtype), "a")
    tensors = [engine.store.data, *engine.runner.scratch(), *engine.model.weights()]
    assert sum(bool(tensor.any()) for tensor in tensors) > 15
    assert engine.wipe() == []
    assert not any(tensor.any() for tensor in tensors)


def penalized_request(engine, owner, prompt):
    return submit(engine, prompt, 9, owner, owner, repetition_penalty=1.2, presence_penalty=0.5, temperature=1)


def test_an_erasure_takes_an_owners_counts_and_the_step_in_flight(tiny_engine):
    engine = tiny_engine()
    engine.overlaps = True
    _, gone = penalized_request(engine, "gone", [300, 301])
    _, stays = penalized_request(engine, "stays", [7])
    engine.step()
    engine.step()
    assert [int(table.sum()) for table in engine.sampler.token_counts()] == [4 + 3, 2 + 2]
    assert all(buffer.any() for buffer in engine.sampler.scratch())

    engine.erase("gone")
    assert [int(table.sum()) for table in engine.sampler.token_counts()] == [3, 2]
    assert not any(buffer.any() for buffer in engine.sampler.scratch())
    run_until_idle(engine)
    assert "erased" in gone[-1].message and len(stays) == 9
    assert not any(table.any() for table in engine.sampler.token_counts())


@pytest.mark.parametrize("zeroes", [True, False])
def test_the_wipe_names_what_it_has_left(tiny_engine, monkeypatch, zeroes):
    engine = tiny_engine()
    penalized_request(engine, "a", [300, 301])
    engine.step()
    if not zeroes:
        monkeypatch.setattr("cachewall_backend.engine.engine.zero_tensors", lambda *_: None)
    parts = {"the pool", "the runner's buffers", "the sampler's buffers", "the penalties' counts", "the weights"}
    assert {leftover.partition(" (")[0] for leftover in engine.wipe()} == (set() if zeroes else parts)


def test_one_bit_is_found_in_a_tensor_and_in_memory_that_no_tensor_names(monkeypatch):
    named = torch.zeros(3, 5)
    freed = torch.zeros(1000, dtype=torch.uint8)
    monkeypatch.setattr(wipe, "allocator_segments", lambda device: [(freed.data_ptr(), 1000)])
    assert find_leftovers({"named": [named]}, freed.device) == []
    named[2, 4] = -0.0
    freed[999] = 1
    assert find_leftovers({"named": [named]}, freed.device) == [
        "named (tensor 0)",
        f"the 1000 bytes at {freed.data_ptr():#x}",
    ]
    wipe.wipe_device(freed.device)
    assert find_leftovers({}, freed.device) == []


def test_memory_that_no_tensor_names_is_wiped_by_its_address():
    memory = torch.ones(1000, dtype=torch.uint8)
    zero_segments([(memory.data_ptr() + 100, 800)], memory.device)
    assert memory.nonzero().flatten().tolist() == [*range(100), *range(900, 1000)]
