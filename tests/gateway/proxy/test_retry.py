"""What follows a failure, as a table."""

import pytest

from cachewall.calls.errors import AccountRefusedError
from cachewall.proxy.alarms import ShortCountError
from cachewall.proxy.hold import HoldFullError
from cachewall.proxy.retry import Action, ReplicaQueue, Situation, next_action
from cachewall.upstreams.transport import UnreachableError, timed_out
from cachewall.walls.canary import LeakError
from cachewall_wire.errors import ApiError

ERRORS = {
    "broke": lambda: ApiError("upstream_error", "broke"),
    "timed out": timed_out,
    "unreachable": lambda: UnreachableError("upstream_unavailable", "unreachable"),
    "overloaded": lambda: ApiError("upstream_unavailable", "overloaded", status=529),
    "rate limited": lambda: ApiError("rate_limit_exceeded", "rate limited"),
    "asked to wait": lambda: ApiError("upstream_error", "asked to wait", headers={"retry-after": "5"}),
    "request timeout": lambda: ApiError("invalid_request", "request timeout", status=408),
    "key refused": lambda: AccountRefusedError("upstream_error", "key refused"),
    "bad request": lambda: ApiError("invalid_request", "bad request"),
    "too long": lambda: ApiError("context_length_exceeded", "too long"),
    "short count": lambda: ShortCountError("upstream_error", "short count"),
    "hold full": lambda: HoldFullError("upstream_error", "hold full"),
    "leak": lambda: LeakError(None),
}
FINAL = ["bad request", "too long", "short count", "hold full"]
TRANSIENT = [name for name in ERRORS if name not in (*FINAL, "leak")]
ALL_LEFT = Situation(may_retry=True, untried_replicas=1, retryable_replicas=1, fallbacks=1)

# What differs from ALL_LEFT, the action after a transient failure, and the action after a final one.
TABLE = [
    ({}, "NEXT_REPLICA", "GIVE_UP"),
    ({"untried_replicas": 0}, "RETRY", "GIVE_UP"),
    ({"untried_replicas": 0, "retryable_replicas": 0}, "FALL_BACK", "GIVE_UP"),
    ({"may_retry": False}, "FALL_BACK", "GIVE_UP"),
    ({"may_retry": False, "fallbacks": 0}, "GIVE_UP", "GIVE_UP"),
    ({"reply_begun": True}, "FALL_BACK", "GIVE_UP"),
    ({"reply_begun": True, "client_has_output": True}, "GIVE_UP", "GIVE_UP"),
    ({"on_fallback": True}, "NEXT_REPLICA", "FALL_BACK"),
    ({"on_fallback": True, "may_retry": False}, "FALL_BACK", "FALL_BACK"),
    ({"on_fallback": True, "may_retry": False, "fallbacks": 0}, "GIVE_UP_ON_FALLBACKS", "GIVE_UP_ON_FALLBACKS"),
    ({"on_fallback": True, "client_has_output": True}, "GIVE_UP", "GIVE_UP"),
]


@pytest.mark.parametrize(("changes", "after_transient", "after_final"), TABLE)
def test_the_action_after_each_failure(changes, after_transient, after_final):
    situation = ALL_LEFT._replace(**changes)
    actions = {name: next_action(make(), situation).name for name, make in ERRORS.items()}
    expected = dict.fromkeys(TRANSIENT, after_transient) | dict.fromkeys(FINAL, after_final)
    assert actions == expected | {"leak": "GIVE_UP"}


@pytest.mark.parametrize(
    ("replicas", "retries", "failures", "tried", "reported"),
    [
        ("a", 2, ["broke"] * 3, "aaa", "broke"),
        ("ab", 2, ["broke"] * 3, "aba", "broke"),
        ("ab", 0, ["broke"], "a", "broke"),
        ("abc", 0, ["unreachable"] * 3, "abc", "unreachable"),
        ("ab", 2, ["rate limited", "unreachable"], "ab", "rate limited"),
        ("ab", 2, ["broke", "bad request"], "ab", "bad request"),
        ("a", 2, ["key refused"], "a", "key refused"),
        ("a", 2, ["asked to wait"], "a", "asked to wait"),
        ("a", 2, ["overloaded"], "a", "overloaded"),
        ("a", 2, ["timed out"], "a", "The upstream did not answer in time."),
    ],
)
def test_the_order_of_attempts_and_the_failure_that_is_reported(replicas, retries, failures, tried, reported):
    queue, order, actions = ReplicaQueue(replicas, retries), "", []
    for failure in failures:
        order += queue.take()
        error = ERRORS[failure]()
        queue.note_failure(order[-1], error)
        actions.append(next_action(error, queue.situation(reply_begun=False)))
    assert Action.GIVE_UP not in actions[:-1] and actions[-1] is Action.GIVE_UP
    assert (order, queue.take_error().message) == (tried, reported)
