"""One tenant's use of its limits, as a single process counts it. The caller passes in the time."""

from dataclasses import dataclass

from cachewall.config.policy import Limits
from cachewall.state.quota import QuotaUsage, Reservation
from cachewall.state.records import month_of


@dataclass(slots=True)
class LocalQuota:
    """The counters behind one tenant's limits. Redis keeps the same ones for all processes together."""

    request_debt: float = 0
    token_debt: float = 0
    drained_at: float = 0
    running: int = 0
    reserved_tokens: int = 0
    day: str = ""  # the latest that has been seen
    tokens_today: int = 0
    tokens_this_month: int = 0
    reserved_nanos: int = 0
    nanos_today: int = 0
    nanos_this_month: int = 0

    def usage_before(self, reservation: Reservation, now: float) -> QuotaUsage:
        """Bring the counters up to the reservation's time and day, and return them."""
        self.advance(reservation.limits, reservation.day, now)
        return QuotaUsage(
            request_debt=self.request_debt,
            token_debt=self.token_debt,
            running=self.running,
            reserved_tokens=self.reserved_tokens,
            tokens_today=self.tokens_today,
            tokens_this_month=self.tokens_this_month,
            reserved_nanos=self.reserved_nanos,
            nanos_today=self.nanos_today,
            nanos_this_month=self.nanos_this_month,
        )

    def advance(self, limits: Limits, day: str, now: float) -> None:
        """Bring the counters up to a day and a time."""
        self._drain(limits, now)
        self._advance_to(day)

    def adopt(self, day: str, shared: QuotaUsage) -> None:
        """Take over what all processes have used, in case the shared store now goes away."""
        self.request_debt = shared.request_debt
        self.token_debt = shared.token_debt
        self.raise_spending(day, shared.tokens_today, shared.tokens_this_month)
        self.raise_cost(day, shared.nanos_today, shared.nanos_this_month)

    def raise_spending(self, day: str, tokens_today: int, tokens_this_month: int) -> None:
        """Raise the day's and the month's tokens to figures from the shared store, unless that day is over."""
        self._advance_to(day)
        if day == self.day:
            self.tokens_today = max(self.tokens_today, tokens_today)
            self.tokens_this_month = max(self.tokens_this_month, tokens_this_month)

    def raise_cost(self, day: str, nanos_today: int, nanos_this_month: int) -> None:
        """Raise the day's and the month's cost to figures from the shared store, unless that day is over."""
        self._advance_to(day)
        if day == self.day:
            self.nanos_today = max(self.nanos_today, nanos_today)
            self.nanos_this_month = max(self.nanos_this_month, nanos_this_month)

    def reserve(self, reservation: Reservation) -> None:
        """Count a request that has been admitted."""
        self.request_debt += 1
        self.running += 1
        self.reserve_tokens(reservation)

    def reserve_tokens(self, reservation: Reservation) -> None:
        """Set a running request's tokens and their cost aside."""
        self.token_debt += reservation.tokens
        self.reserved_tokens += reservation.tokens
        self.reserved_nanos += reservation.nanos

    def settle(self, reservation: Reservation, tokens: int, now: float, nanos: int = 0) -> None:
        """Replace what a request reserved with the tokens and the money that it really used."""
        self._drain(reservation.limits, now)
        self.token_debt = max(0, self.token_debt + tokens - reservation.tokens)
        self.running -= 1
        self.reserved_tokens -= reservation.tokens
        self.reserved_nanos -= reservation.nanos
        self.spend(reservation.day, tokens, nanos)

    def spend(self, day: str, tokens: int, nanos: int = 0) -> None:
        """Charge a day's and its month's budgets, unless that period is already over."""
        self._advance_to(day)
        if day == self.day:
            self.tokens_today += tokens
            self.nanos_today += nanos
        if month_of(day) == month_of(self.day):
            self.tokens_this_month += tokens
            self.nanos_this_month += nanos

    def _drain(self, limits: Limits, now: float) -> None:
        minutes = max(0, now - self.drained_at) / 60
        self.drained_at = now
        self.request_debt = _drained(self.request_debt, limits.requests_per_minute, minutes)
        self.token_debt = _drained(self.token_debt, limits.tokens_per_minute, minutes)

    def _advance_to(self, day: str) -> None:
        """Start the budgets again if `day` begins a new day or month."""
        if day <= self.day:
            return
        if month_of(day) != month_of(self.day):
            self.tokens_this_month = 0
            self.nanos_this_month = 0
        self.tokens_today = 0
        self.nanos_today = 0
        self.day = day


def _drained(debt: float, limit_per_minute: int | None, minutes: float) -> float:
    if not limit_per_minute:
        return 0
    return max(0, debt - minutes * limit_per_minute)
