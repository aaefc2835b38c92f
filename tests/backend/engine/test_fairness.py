"""One owner floods the engine. Each control is the same traffic under one owner, where there is nobody to protect."""

import pytest

from cachewall_wire.errors import ApiError
from tests.support.random_model import run_until_idle, submit

BOTH = pytest.mark.parametrize(("quiet", "protected"), [("quiet", True), ("busy", False)])


@BOTH
@pytest.mark.parametrize("at_once", [False, True])
def test_a_flood_of_fresh_prompts_does_not_flush_anothers_prefix(tiny_engine, quiet, protected, at_once):
    engine = tiny_engine()
    submit(engine, range(65), 1, "q", quiet)
    run_until_idle(engine)
    for number in range(30):
        submit(engine, range(40), 3, f"minted {number}", "busy")
        if not at_once:
            run_until_idle(engine)
    run_until_idle(engine)
    again, _ = submit(engine, range(65), 1, "q", quiet)
    run_until_idle(engine)
    assert again.cached_tokens == 64 * protected


@BOTH
@pytest.mark.parametrize("scarce", [{"max_running": 4, "kv_tokens": 1024}, {"max_running": 16}])
def test_long_generations_give_up_a_slot_or_pages(tiny_engine, quiet, protected, scarce):
    engine = tiny_engine(**scarce)
    flood = [submit(engine, range(49), 14, f"s{number}", "busy")[1] for number in range(8)]
    engine.step()
    _, outputs = submit(engine, range(20), 2, "q", quiet)
    engine.step()
    assert len(outputs) == protected
    run_until_idle(engine)
    assert [len(one) for one in flood] == [14] * 8


@BOTH
def test_a_long_prompt_takes_turns_with_anothers(tiny_engine, quiet, protected):
    engine = tiny_engine(chunk_tokens=16)
    submit(engine, range(200), 1, "s", "busy")
    engine.step()
    _, outputs = submit(engine, range(10), 1, "q", quiet)
    engine.step()
    engine.step()
    assert len(outputs) == protected


def test_a_stream_of_short_prompts_does_not_starve_a_long_one(tiny_engine):
    engine = tiny_engine(chunk_tokens=16)
    _, outputs = submit(engine, range(64), 1, "q", "quiet")
    for number in range(10):
        submit(engine, range(16), 1, f"s{number}", "busy")
        engine.step()
    assert len(outputs) == 1


def test_a_prompt_that_does_not_fit_is_passed_but_not_for_ever(tiny_engine):
    engine = tiny_engine()
    submit(engine, range(40), 8, "a", "streaming")
    engine.step()
    (_, large), small = submit(engine, range(250), 1, "b", "large"), []
    for number in range(16):
        small.append(submit(engine, [1], 3, f"s{number}", f"small {number}")[1])
        engine.step()
        assert len(small[0]) == min(3, number + 1)
    assert len(large) == 1


def test_one_owners_transfers_leave_room_for_the_others(tiny_engine):
    (engine := tiny_engine()).scheduler.transfer_id_prefix = "t"
    for number in range(8):
        submit(engine, range(30), 1, f"s{number}", "busy")
    engine.step()
    submit(engine, range(100), 1, "q", "quiet")
    engine.step()
    assert [transfer.owner for transfer in engine.scheduler.transfers] == ["busy"] * 3 + ["quiet"]


def test_a_full_queue_turns_away_its_largest_owner(tiny_engine):
    engine = tiny_engine(max_running=1, max_queue=3)
    flood = [submit(engine, [1], 2, owner="busy")[1] for _ in range(4)]
    with pytest.raises(ApiError, match="queue is full"):
        submit(engine, [1], 2, owner="busy")
    _, outputs = submit(engine, [1], 2, owner="quiet")
    run_until_idle(engine)
    assert len(outputs) == 2 and [len(one) for one in flood] == [2, 2, 2, 1] and flood[3][0].code == "overloaded"


@pytest.mark.parametrize(("max_model_len", "kept"), [(None, 64), (256, 0)], ids=["by default", "the control"])
def test_a_prompt_of_the_advertised_length_is_served_and_leaves_anothers_prefix(tiny_engine, max_model_len, kept):
    engine = tiny_engine(max_model_len=max_model_len)
    submit(engine, range(65), 1, "q", "quiet")
    run_until_idle(engine)
    for number in range(3):
        _, outputs = submit(engine, range(engine.capacity.max_model_len - 1), 1, f"s{number}", "busy")
        run_until_idle(engine)
        assert len(outputs) == 1
    again, _ = submit(engine, range(65), 1, "q", "quiet")
    run_until_idle(engine)
    assert again.cached_tokens == kept


@BOTH
def test_the_choices_of_one_request_do_not_grow_over_anothers_prefix(tiny_engine, quiet, protected):
    engine = tiny_engine(max_model_len=None)
    submit(engine, range(65), 1, "q", quiet)
    run_until_idle(engine)
    _, outputs = submit(engine, [1], 100, "b", "busy", n=8, temperature=1, seed=1)
    run_until_idle(engine)
    again, _ = submit(engine, range(65), 1, "q", quiet)
    run_until_idle(engine)
    assert (len(outputs), again.cached_tokens) == (800, 64 * protected)


def test_room_that_is_made_for_a_prompt_but_is_too_little_is_kept_for_it(tiny_engine):
    engine = tiny_engine(kv_tokens=128)
    _, large = submit(engine, range(70), 5, None, "busy")
    _, small = submit(engine, [1], 5, None, "busy")
    engine.step()
    _, newcomer = submit(engine, range(60), 1, None, "new")
    _, queued = submit(engine, [2], 5, None, "busy")
    run_until_idle(engine)
    assert engine.scheduler.counts["preemptions"] == 1
    assert [len(outputs) for outputs in (large, small, newcomer, queued)] == [5, 5, 1, 5]
