"""The arithmetic of a tenant's limits. It knows nothing of any cache, and has no clock of its own.

A limit per minute is a leaky bucket, kept as a debt: each request adds to it, and it drains at the limit's rate.
A limit per day or month is a budget, in tokens or in money, which starts again at midnight in UTC. Money is
counted in nanos, the billionths of the prices' currency.
"""

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Literal, NamedTuple

from msgspec import Struct

from cachewall.config.policy import Limits
from cachewall.config.settings import Prices
from cachewall.state.records import TallyKey

SLOT_SECONDS = 15  # how long a slot outlives a process that has stopped renewing it

_Period = Literal["day", "month"]


@dataclass(slots=True, eq=False)
class Reservation:
    """What one request takes from its tenant's limits while it runs: a concurrency slot, tokens and money."""

    id: str
    tenant: str
    limits: Limits
    day: str
    prompt_tokens: int = 0  # Neither is known until the body has been read.
    output_tokens: int = 0  # the most that it asks for
    prices: Prices | None = None  # of its model, if the tenant has a budget in money
    unit_nanos: int = 0  # the cost of what it uses beside tokens
    tokens: int = field(init=False)  # what is set aside
    prompt_nanos: int = field(init=False, default=0)
    nanos: int = field(init=False, default=0)  # what is set aside

    def __post_init__(self) -> None:
        """Work out the tokens to set aside. They are at most a full bucket, so that the request can pass."""
        tokens = self.prompt_tokens + self._reserved_output_tokens()
        if self.limits.tokens_per_minute:
            tokens = min(tokens, self.limits.tokens_per_minute)
        self.tokens = max(self.prompt_tokens, tokens)
        if self.prices:
            self.prompt_nanos = self.prices.uncached_nanos(self.prompt_tokens, 0) + self.unit_nanos
            output_nanos = self.prices.uncached_nanos(0, self.output_tokens)
            least_budget = min(filter(None, cost_budgets(self.limits)))
            self.nanos = self.prompt_nanos + _reserved_output(self.prompt_nanos, output_nanos, least_budget)

    def _reserved_output_tokens(self) -> int:
        limits = self.limits
        if not self.output_tokens or not limits.counts_tokens:
            return self.output_tokens
        least_limit = min(filter(None, (limits.tokens_per_minute, limits.tokens_per_day, limits.tokens_per_month)))
        return _reserved_output(self.prompt_tokens, self.output_tokens, least_limit)

    @property
    def slot(self) -> str:
        """The reservation's member in Redis's set of slots. The script that admits reads the amounts from its end."""
        return f"{self.id}:{self.nanos}:{self.tokens}"


class Cost(Struct, frozen=True):
    """What a request's budgets in money are charged."""

    nanos: int
    tally: TallyKey  # that the ledger has it in
    tally_nanos: int  # this process's running sum there, which makes the charge and the ledger's write count once


class Charge(Struct, frozen=True):
    """What a request really used."""

    tokens: int = 0
    model: str = ""
    token_total: int = 0  # the ledger's running sum for the model, which makes the charge and its write count once
    cost: Cost | None = None

    @property
    def nanos(self) -> int:
        """What the budgets in money are charged."""
        return self.cost.nanos if self.cost else 0


class QuotaUsage(Struct, frozen=True, array_like=True):
    """What a tenant had used before a reservation. Redis returns these fields in this order."""

    request_debt: float = 0
    token_debt: float = 0
    running: int = 0
    reserved_tokens: int = 0  # by the running requests
    tokens_today: int = 0
    tokens_this_month: int = 0
    reserved_nanos: int = 0
    nanos_today: int = 0
    nanos_this_month: int = 0


class Refusal(NamedTuple):
    """Why a request is not admitted, and how long its client should wait."""

    limit: str  # as the policy names it
    wait_seconds: float
    message: str


def cost_budgets(limits: Limits) -> tuple[int, int]:
    """Return the budgets of a day and of a month in nanos. Zero means that there is none."""
    return _to_nanos(limits.cost_per_day), _to_nanos(limits.cost_per_month)


def check_limits(reservation: Reservation, usage: QuotaUsage, now: float) -> Refusal | None:
    """Return None if the reservation fits, or else the refusal of the limit that would keep it waiting longest."""
    limits = reservation.limits
    return _longest(
        _check_request_rate(limits.requests_per_minute, usage),
        _check_concurrency(limits.concurrency, usage),
        check_tokens(reservation, usage, now),
    )


def check_tokens(reservation: Reservation, usage: QuotaUsage, now: float) -> Refusal | None:
    """Check only the limits on tokens and on their cost, as `check_limits` does."""
    limits = reservation.limits
    rate_refusal = _check_token_rate(limits.tokens_per_minute, reservation, usage)
    if not limits.has_budget:
        return rate_refusal
    return _longest(
        rate_refusal,
        _check_budget("day", limits.tokens_per_day, reservation, usage, now),
        _check_budget("month", limits.tokens_per_month, reservation, usage, now),
        _check_cost("day", limits.cost_per_day, reservation, usage, now),
        _check_cost("month", limits.cost_per_month, reservation, usage, now),
    )


def _to_nanos(amount: Decimal | None) -> int:
    return round(amount * 10**9) if amount else 0


def _reserved_output(prompt: int, output: int, least_limit: int) -> int:
    """Return the part of the output limit to set aside. Many clients send one large limit with every request.

    That must not take all of a tenant's limit, or the tenant could be served only when it has used nothing.
    """
    if prompt + output > least_limit:  # It says no more than no limit at all would.
        return 0
    return min(output, least_limit // 2)


def _longest(*results: Refusal | None) -> Refusal | None:
    if not any(results):
        return None
    return max(filter(None, results), key=lambda refusal: refusal.wait_seconds)


def rate_headers(unit: Literal["requests", "tokens"], limit: int, debt: float) -> dict[str, str]:
    """Build a reply's `x-ratelimit-*` headers for one limit per minute."""
    remaining = max(0, math.floor(limit - debt))
    reset_seconds = math.ceil(debt / limit * 60)
    return {
        f"x-ratelimit-limit-{unit}": str(limit),
        f"x-ratelimit-remaining-{unit}": str(remaining),
        f"x-ratelimit-reset-{unit}": f"{reset_seconds}s",
    }


def _check_request_rate(limit: int | None, usage: QuotaUsage) -> Refusal | None:
    debt = usage.request_debt + 1
    if not limit or debt <= limit:
        return None
    wait_seconds = (debt - limit) / limit * 60
    return Refusal("requests_per_minute", wait_seconds, f"The limit of {limit} requests a minute is reached.")


def _check_token_rate(limit: int | None, reservation: Reservation, usage: QuotaUsage) -> Refusal | None:
    debt = usage.token_debt + reservation.tokens
    if not limit or debt <= limit:
        return None
    subject = f"The limit of {limit} tokens a minute"
    if reservation.tokens > limit:  # No wait will help.
        message = f"{subject} is less than this prompt, of about {reservation.prompt_tokens}."
        return Refusal("tokens_per_minute", 60, message)
    wait_seconds = (debt - limit) / limit * 60
    return Refusal("tokens_per_minute", wait_seconds, f"{subject} is reached.")


def _check_concurrency(limit: int | None, usage: QuotaUsage) -> Refusal | None:
    if not limit or usage.running < limit:
        return None
    return Refusal("concurrency", 1, f"The limit of {limit} requests at once is reached.")


def _check_budget(
    period: _Period, limit: int | None, reservation: Reservation, usage: QuotaUsage, now: float
) -> Refusal | None:
    if not limit:
        return None
    spent_tokens = usage.tokens_today if period == "day" else usage.tokens_this_month
    wait_seconds = _wait_for_room(period, limit, spent_tokens + reservation.prompt_tokens, usage.reserved_tokens, now)
    if wait_seconds is None:
        return None
    message = f"The budget of {limit} tokens a {period} has no room for this request."
    return Refusal(f"tokens_per_{period}", wait_seconds, message)


def _check_cost(
    period: _Period, limit: Decimal | None, reservation: Reservation, usage: QuotaUsage, now: float
) -> Refusal | None:
    if not limit:
        return None
    spent_nanos = usage.nanos_today if period == "day" else usage.nanos_this_month
    needed_nanos = spent_nanos + reservation.prompt_nanos
    wait_seconds = _wait_for_room(period, _to_nanos(limit), needed_nanos, usage.reserved_nanos, now)
    if wait_seconds is None:
        return None
    message = f"The cost budget of {limit.normalize():f} a {period} has no room for this request."
    return Refusal(f"cost_per_{period}", wait_seconds, message)


def _wait_for_room(period: _Period, limit: int, needed: int, reserved: int, now: float) -> float | None:
    """Return how long until a budget may have room, or None if it has now."""
    if needed + reserved <= limit:
        return None
    if needed > limit:
        return _seconds_left_in(period, now)
    return 1  # Only running requests are in the way, and they may use less than they reserved.


def _seconds_left_in(period: _Period, now: float) -> float:
    today = datetime.fromtimestamp(now, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    if period == "day":
        end = today + timedelta(days=1)
    else:
        in_next_month = today.replace(day=1) + timedelta(days=32)
        end = in_next_month.replace(day=1)
    return end.timestamp() - now
