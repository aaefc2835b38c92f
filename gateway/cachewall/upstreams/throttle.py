"""Deciding whom a 429 on a shared account slows down. Nothing here does I/O, and every time is an argument.

The heaviest recent users are paused for as long as the upstream asked, and are then let back at a rate that keeps
doubling. Use is counted from what was sent, never from the upstream's counts, which depend on its cache.
"""

import math
from dataclasses import dataclass

from cachewall.walls.timing import rounded_wait

_HALF_LIFE_S = 5.0  # of a tenant's recent use
_TOKENS_PER_UNIT = 1000  # A request is one unit of use, and this many of its tokens are another.
_MAX_REQUEST_TOKENS = 2_000_000  # A request can claim any `max_tokens`.
_MIN_HEAVY_UNITS = 8.0  # With less, a tenant has not used up the account, whatever the others did.
_HEAVY_SHARE = 0.5  # of the heaviest user's use

_DEFAULT_PAUSE_S = 1.0
_MAX_PAUSE_S = 60.0
_HEAD_START_S = 0.25  # that a light user's retry has
_MIN_RATE = 1.0  # requests a second
_DOUBLING_S = 2.0
_RECOVERY_S = 20.0  # after which a tenant is no longer slowed
_CATCH_UP_S = 0.05  # Timers are coarse, so a request that is let go late does not delay the next.

_RANK_EVERY_S = 0.05  # Ranking visits every tenant, and 429s come in bursts.
_FORGET_AFTER_S = _MAX_PAUSE_S + _RECOVERY_S + 1


@dataclass(slots=True)
class _Use:
    """One tenant's recent use, and how it is slowed."""

    updated_at: float
    units: float = 0
    accepted_requests: float = 0
    is_held: bool = False  # Its last request was held.

    paused_until: float = -math.inf
    first_rate: float = _MIN_RATE  # at the end of the pause
    next_request_at: float = -math.inf

    def decay(self, now: float) -> None:
        factor = math.exp2((self.updated_at - now) / _HALF_LIFE_S)
        self.units *= factor
        self.accepted_requests *= factor
        self.updated_at = now

    def pause(self, until: float, now: float) -> None:
        if now >= self.paused_until:
            accepted_rate = self.accepted_requests * math.log(2) / _HALF_LIFE_S
            self.first_rate = max(_MIN_RATE, accepted_rate / 2)
        self.paused_until = max(self.paused_until, until)
        self.next_request_at = max(self.next_request_at, self.paused_until)


class Throttle:
    """The tenants' recent use of one model on one shared replica."""

    def __init__(self) -> None:
        self._uses: dict[str, _Use] = {}
        self._heavy: dict[str, _Use] = {}
        self._ranked_at = -math.inf
        self._paused_for_s = 0.0  # the longest wait that the heavy users were given since then

    @property
    def is_empty(self) -> bool:
        """Whether no tenant's use is remembered."""
        return not self._uses

    def note_request(self, tenant: str, tokens: int, now: float, *, held: bool) -> None:
        """Count a request that goes upstream, with the tokens that it has and asks for."""
        use = self._uses.get(tenant)
        if use is None:
            use = self._uses[tenant] = _Use(now)
        use.decay(now)
        use.units += 1 + min(tokens, _MAX_REQUEST_TOKENS) / _TOKENS_PER_UNIT
        use.accepted_requests += 1
        use.is_held = held

    def note_refusal(self, tenant: str, retry_after_s: int | None, now: float, *, held: bool) -> float | None:
        """Slow the heaviest users after a tenant's request got a 429.

        If that tenant is not among them, this returns the seconds after which it may try again. The refused request
        still counts as its use, so a tenant cannot have others slowed by sending what is too large to be accepted.
        """
        own_use = self._uses.get(tenant)
        if own_use:
            own_use.accepted_requests = max(0, own_use.accepted_requests - 1)
        wait_s = _wait_s(retry_after_s, held=held)
        is_first_heavy = not self._heavy and own_use is not None and own_use.units >= _MIN_HEAVY_UNITS
        if now - self._ranked_at >= _RANK_EVERY_S or is_first_heavy:
            self._rank(now)
        if wait_s > self._paused_for_s:
            self._paused_for_s = wait_s
            for use in self._heavy.values():
                pause_s = min(_wait_s(retry_after_s, held=held or use.is_held), _MAX_PAUSE_S)
                use.pause(now + pause_s + _HEAD_START_S, now)
        if not self._heavy or tenant in self._heavy:
            return None
        return wait_s

    def is_paused(self, tenant: str, now: float) -> bool:
        """Return whether a tenant may send nothing at all for now."""
        use = self._uses.get(tenant)
        return use is not None and now < use.paused_until

    def wait_s(self, tenant: str, now: float) -> float:
        """Return how long a tenant's next request must wait."""
        use = self._uses.get(tenant)
        if use is None:
            return 0
        return max(0, use.next_request_at - now)

    def let_pass(self, tenant: str, now: float) -> None:
        """Note that a request has stopped waiting, which sets the time of the next one if its tenant is slowed."""
        use = self._uses.get(tenant)
        if use is None or now > use.paused_until + _RECOVERY_S:
            return
        rate = use.first_rate * math.exp2((now - use.paused_until) / _DOUBLING_S)
        use.next_request_at = max(use.next_request_at, now - _CATCH_UP_S) + 1 / rate

    def forget_idle_tenants(self, now: float) -> None:
        """Drop the tenants whose use has faded and whose slowing is over."""
        self._uses = {tenant: use for tenant, use in self._uses.items() if now - use.updated_at < _FORGET_AFTER_S}

    def _rank(self, now: float) -> None:
        for use in self._uses.values():
            use.decay(now)
        most_units = max((use.units for use in self._uses.values()), default=0)
        threshold = max(_MIN_HEAVY_UNITS, most_units * _HEAVY_SHARE)
        self._heavy = {tenant: use for tenant, use in self._uses.items() if use.units >= threshold}
        self._ranked_at = now
        self._paused_for_s = 0


def _wait_s(retry_after_s: int | None, *, held: bool) -> float:
    """Return the wait that a 429 calls for. Its exact `retry-after` can show a hit, so a held tenant's is rounded."""
    if retry_after_s is None:
        return _DEFAULT_PAUSE_S
    if held:
        return rounded_wait(retry_after_s)
    return retry_after_s or _DEFAULT_PAUSE_S
