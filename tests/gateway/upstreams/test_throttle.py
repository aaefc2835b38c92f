"""Whom a shared 429 slows, for how long, and how it is let back."""

import pytest

from cachewall.upstreams.throttle import Throttle


def used_by(*, held=False, **requests):
    throttle = Throttle()
    for tenant, count in requests.items():
        for _ in range(count):
            throttle.note_request(tenant, 0, 0, held=held)
    return throttle


def paused(throttle, now=0):
    return "".join(tenant for tenant in "abc" if throttle.is_paused(tenant, now))


@pytest.mark.parametrize(
    ("requests", "slowed"),
    [({"a": 100, "b": 20, "c": 1}, "a"), ({"a": 100, "b": 60, "c": 1}, "ab"), ({"a": 8}, "a"), ({"a": 7}, "")],
)
@pytest.mark.parametrize("refused", "ac")
def test_the_heaviest_users_are_slowed_whoever_got_the_429(requests, slowed, refused):
    throttle = used_by(**requests)
    retry_in_s = throttle.note_refusal(refused, 3, 0, held=False)
    assert paused(throttle) == paused(throttle, 3) == slowed
    assert paused(throttle, 4) == ""
    assert retry_in_s == (3 if slowed and refused not in slowed else None)


def test_a_request_that_is_too_large_slows_its_sender_and_nobody_else():
    throttle = used_by(a=50)
    throttle.note_request("b", 500_000, 0, held=False)
    assert throttle.note_refusal("b", 3, 0, held=False) is None
    assert paused(throttle) == "b"


def test_old_use_fades_and_is_forgotten():
    throttle = used_by(a=100)
    for _ in range(10):
        throttle.note_request("b", 0, 30, held=False)
    throttle.note_refusal("b", 1, 30, held=False)
    assert paused(throttle, 30) == "b"
    throttle.forget_idle_tenants(200)
    assert throttle.is_empty


@pytest.mark.parametrize(("heavy_is_held", "refused_is_held"), [(True, False), (False, True)])
def test_no_wait_shows_a_held_tenant_the_exact_retry_after(heavy_is_held, refused_is_held):
    waits = set()
    for retry_after_s in (6, 19):
        throttle = used_by(a=100, held=heavy_is_held)
        retry_in_s = throttle.note_refusal("b", retry_after_s, 0, held=refused_is_held)
        waits.add(throttle.wait_s("a", 0))
        assert retry_in_s == (20 if refused_is_held else retry_after_s)
    assert len(waits) == 1


def test_a_pause_is_bounded():
    throttle = used_by(a=100)
    throttle.note_refusal("a", 86400, 0, held=False)
    assert paused(throttle, 61) == ""


def test_a_slowed_tenant_comes_back_gradually():
    throttle = used_by(a=100)
    throttle.note_refusal("a", 1, 0, held=False)
    passed_in_second = [0] * 8
    now = throttle.wait_s("a", 0)
    while now < 8:
        throttle.let_pass("a", now)
        passed_in_second[int(now)] += 1
        now += throttle.wait_s("a", now)
    assert passed_in_second[0] == 0
    assert passed_in_second == sorted(set(passed_in_second))
    assert 5 * passed_in_second[1] < passed_in_second[-1]

    for _ in range(1000):
        throttle.let_pass("a", 30)
    assert throttle.wait_s("a", 30) == 0
