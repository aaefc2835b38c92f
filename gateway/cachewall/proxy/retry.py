"""Deciding what follows a failed attempt. Nothing here does I/O."""

from collections import deque
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from cachewall.calls.errors import AccountRefusedError
from cachewall.proxy.alarms import ShortCountError
from cachewall.proxy.hold import HoldFullError
from cachewall.sharing.memory import MemoryFullError
from cachewall.upstreams.replicas import Replica
from cachewall.upstreams.transport import TimedOutError, UnreachableError
from cachewall.walls.canary import LeakError
from cachewall.walls.canary_scanner import ScanLimitError
from cachewall_wire.errors import ApiError, detached

_BACKOFF_S = 0.1  # for each retry so far


class Action(Enum):
    NEXT_REPLICA = auto()  # at once, one that has not been tried
    RETRY = auto()  # after a pause, one that has failed before
    FALL_BACK = auto()  # to the next model
    GIVE_UP = auto()  # and tell the client of this failure
    GIVE_UP_ON_FALLBACKS = auto()  # and tell the client how the model that it asked for failed


class Situation(NamedTuple):
    """How far a request has got, and what is left to try."""

    client_has_output: bool = False
    reply_begun: bool = False  # The upstream began its reply, which may still be held back from the client.
    may_retry: bool = False  # The upstream's `retries` are not used up.
    untried_replicas: int = 0
    retryable_replicas: int = 0
    fallbacks: int = 0
    on_fallback: bool = False  # What failed was itself a fallback.


def next_action(error: ApiError, situation: Situation) -> Action:
    """Decide what to do after a failure."""
    if situation.client_has_output or isinstance(error, LeakError):
        return Action.GIVE_UP

    is_transient = _is_transient(error)
    if is_transient and situation.may_retry and not situation.reply_begun:
        if situation.untried_replicas:
            return Action.NEXT_REPLICA
        if situation.retryable_replicas:
            return Action.RETRY

    # A fallback may refuse a request that the next one takes, so there any failure moves on.
    if situation.fallbacks and (is_transient or situation.on_fallback):
        return Action.FALL_BACK
    if situation.on_fallback:
        return Action.GIVE_UP_ON_FALLBACKS
    return Action.GIVE_UP


class ReplicaQueue:
    """The replicas that one call has left to try, and the failure to report if none answers."""

    def __init__(self, replicas: Iterable[Replica], max_retries: int) -> None:
        self._untried = deque(replicas)
        self._retryable: deque[Replica] = deque()
        self._max_retries = max_retries
        self._retries = 0
        self._errors: list[ApiError] = []  # the one to report, once there is one

    @property
    def backoff_s(self) -> float:
        return _BACKOFF_S * self._retries

    def take(self) -> Replica:
        """Return the next replica. Those not yet tried come first."""
        if self._untried:
            return self._untried.popleft()
        return self._retryable.popleft()

    def note_failure(self, replica: Replica, error: ApiError) -> None:
        """Record a failed attempt. A replica that could not be reached has seen nothing, and uses up no retry."""
        detached(error)  # Its traceback also leads back to this queue, and a cycle would wait for the collector.
        if isinstance(error, UnreachableError):
            if self._retries == 0:  # What a replica has answered tells the client more.
                self._errors = [error]
            return
        self._retries += 1
        self._errors = [error]
        if _is_worth_repeating(error):
            self._retryable.append(replica)

    def situation(self, *, reply_begun: bool) -> Situation:
        return Situation(
            reply_begun=reply_begun,
            may_retry=self._retries <= self._max_retries,
            untried_replicas=len(self._untried),
            retryable_replicas=len(self._retryable),
        )

    def take_error(self) -> ApiError:
        """Return the failure to report, and forget it, so that raising it makes no cycle."""
        return self._errors.pop()


def _is_transient(error: ApiError) -> bool:
    """Whether the failure is the upstream's, so that the same request may succeed elsewhere or later."""
    if isinstance(error, ShortCountError | HoldFullError | MemoryFullError | ScanLimitError):
        return False
    if "x-should-retry" in error.headers:  # The reply was generated and billed, and the next would be no better.
        return False
    return error.status in (408, 429) or error.code.startswith("upstream_")


def _is_worth_repeating(error: ApiError) -> bool:
    """Whether the same replica may answer a moment later: it broke, and neither stalled nor asked us to wait."""
    if isinstance(error, TimedOutError | AccountRefusedError):
        return False
    return error.status == 502 and "retry-after" not in error.headers
