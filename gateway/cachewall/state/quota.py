"""The arithmetic of a tenant's limits. It knows nothing of any cache, and has no clock of its own.

A limit a minute is a bucket kept as a debt: each request adds to it, and it drains at the limit's rate.
"""

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cachewall.config.policy import Limits

SLOT_SECONDS = 15  # how long a slot outlives a process that has stopped renewing it


@dataclass(slots=True, eq=False)
class Claim:
    """What one request takes while it runs."""

    id: str
    tenant: str
    limits: Limits
    day: str
    prompt_tokens: int
    output_tokens: int  # the most that it asks for
    tokens: int = field(init=False)  # what is set aside

    def __post_init__(self) -> None:
        """A generous `max_tokens` takes at most a full bucket; it does not bar the request."""
        asked, limit = self.prompt_tokens + self.output_tokens, self.limits.tokens_per_minute
        self.tokens = max(self.prompt_tokens, min(asked, limit or asked))

    @property
    def slot(self) -> str:
        return f"{self.id}:{self.tokens}"


class Standing(NamedTuple):
    """What a tenant had used before a claim."""

    requests: float = 0
    tokens: float = 0
    running: int = 0
    reserved_tokens: int = 0
    tokens_today: int = 0
    tokens_this_month: int = 0


class Refusal(NamedTuple):
    limit: str
    wait_seconds: float
    message: str


def refusal(claim: Claim, standing: Standing, now: float) -> Refusal | None:
    """The limit that would keep the claim waiting longest."""
    limits, found = claim.limits, []
    if (limit := limits.requests_per_minute) and standing.requests + 1 > limit:
        wait = (standing.requests + 1 - limit) / limit * 60
        found.append(Refusal("requests_per_minute", wait, f"The limit of {limit} requests a minute is reached."))
    if (limit := limits.tokens_per_minute) and standing.tokens + claim.tokens > limit:
        wait, message = (standing.tokens + claim.tokens - limit) / limit * 60, "is reached"
        if claim.tokens > limit:
            wait, message = 60, f"is less than this prompt, of about {claim.prompt_tokens}"
        found.append(Refusal("tokens_per_minute", wait, f"The limit of {limit} tokens a minute {message}."))
    if (limit := limits.concurrency) and standing.running >= limit:
        found.append(Refusal("concurrency", 1, f"The limit of {limit} requests at once is reached."))
    for period, limit, spent in (
        ("day", limits.tokens_per_day, standing.tokens_today),
        ("month", limits.tokens_per_month, standing.tokens_this_month),
    ):
        if limit and spent + standing.reserved_tokens + claim.prompt_tokens > limit:
            wait = _seconds_left(period, now) if spent + claim.prompt_tokens > limit else 1
            message = f"The budget of {limit} tokens a {period} has no room for this request."
            found.append(Refusal(f"tokens_per_{period}", wait, message))
    return max(found, key=lambda refused: refused.wait_seconds) if found else None


def rate_headers(claim: Claim, standing: Standing, *, taken: bool) -> dict[str, str]:
    headers = {}
    for unit, limit, debt in (
        ("requests", claim.limits.requests_per_minute, standing.requests + taken),
        ("tokens", claim.limits.tokens_per_minute, standing.tokens + taken * claim.tokens),
    ):
        if limit:
            headers[f"x-ratelimit-limit-{unit}"] = str(limit)
            headers[f"x-ratelimit-remaining-{unit}"] = str(max(0, math.floor(limit - debt)))
            headers[f"x-ratelimit-reset-{unit}"] = f"{math.ceil(debt / limit * 60)}s"
    return headers


@dataclass(slots=True)
class Tally:
    """One tenant's use, as one process knows it."""

    requests: float = 0
    tokens: float = 0
    at: float = 0
    running: int = 0
    reserved_tokens: int = 0
    day: str = ""
    tokens_today: int = 0
    tokens_this_month: int = 0

    def standing(self, claim: Claim, now: float) -> Standing:
        self._drain(claim.limits, now)
        self._turn_to(claim.day)
        return Standing(
            self.requests, self.tokens, self.running, self.reserved_tokens, self.tokens_today, self.tokens_this_month
        )

    def adopt(self, shared: Standing) -> None:
        """Start from what all processes have used, should the shared store now go away."""
        self.requests, self.tokens = shared.requests, shared.tokens
        self.learn(self.day, shared.tokens_today, shared.tokens_this_month)

    def learn(self, day: str, today: int, this_month: int) -> None:
        self._turn_to(day)
        self.tokens_today = max(self.tokens_today, today)
        self.tokens_this_month = max(self.tokens_this_month, this_month)

    def take(self, claim: Claim) -> None:
        self.requests += 1
        self.tokens += claim.tokens
        self.running += 1
        self.reserved_tokens += claim.tokens

    def settle(self, claim: Claim, tokens: int, now: float) -> None:
        self._drain(claim.limits, now)
        self.tokens = max(0, self.tokens + tokens - claim.tokens)
        self.running -= 1
        self.reserved_tokens -= claim.tokens
        self.spend(claim.day, tokens)

    def spend(self, day: str, tokens: int) -> None:
        self._turn_to(day)
        self.tokens_today += tokens * (day == self.day)
        self.tokens_this_month += tokens * (day[:7] == self.day[:7])

    def _drain(self, limits: Limits, now: float) -> None:
        minutes, self.at = max(0, now - self.at) / 60, now
        requests, tokens = limits.requests_per_minute, limits.tokens_per_minute
        self.requests = max(0, self.requests - minutes * requests) if requests else 0
        self.tokens = max(0, self.tokens - minutes * tokens) if tokens else 0

    def _turn_to(self, day: str) -> None:
        if day > self.day:
            self.tokens_this_month *= day[:7] == self.day[:7]
            self.day, self.tokens_today = day, 0


def _seconds_left(period: str, now: float) -> float:
    midnight = datetime.fromtimestamp(now, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    if period == "day":
        return (midnight + timedelta(days=1)).timestamp() - now
    return (midnight.replace(day=1) + timedelta(days=32)).replace(day=1).timestamp() - now
