"""Enforces tenants' limits: in Redis while it can be reached, and in this process otherwise."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from cachewall.state.budget_events import BudgetEvents
from cachewall.state.local_quota import LocalQuota
from cachewall.state.quota import Cost, QuotaUsage, Refusal, Reservation, check_limits, check_tokens
from cachewall.state.records import Counts, UsageKey, month_of
from cachewall.state.store import StoreDownError

_MAX_UNFREED_SLOTS = 10_000  # Beyond this, a slot is left to expire.
_TENANTS_REFRESHED_PER_S = 500


class SharedLimits(Protocol):
    """A store in which several processes enforce limits together. Any call may raise `StoreDownError`."""

    async def admit(self, reservation: Reservation, replacing: Reservation | None = None) -> QuotaUsage:
        """Take the reservation if it is within the limits. Returns what the tenant had used before.

        One that is `replacing` another has been counted as a request already, so only its tokens are checked.
        """

    async def settle(
        self,
        reservation: Reservation,
        tokens: int,
        writer: str,
        model: str,
        writer_total: int,
        cost: Cost | None = None,
    ) -> tuple[int, int]:
        """Free the reservation's slot, and charge what the request really used.

        With a `cost`, it returns the nanos that the tenant has now spent in the day and in the month.
        """

    async def tokens_spent(self, period: str) -> dict[str, int]:
        """Return each tenant's quota tokens in a day (`2026-12-25`) or a month (`2026-12`)."""

    async def nanos_spent(self, period: str) -> dict[str, int]:
        """Return what each tenant's budget in money has been charged in a day or a month."""

    async def update_slots(self, *, renew: list[Reservation], free: list[Reservation]) -> None:
        """Extend or create the slots of running requests, and remove those of ended ones."""


class Admission(NamedTuple):
    """The limiter's answer to one request."""

    usage: QuotaUsage  # before this request
    refusal: Refusal | None


class Limiter:
    """Admits or refuses requests. It always counts locally too, so that it can go on when Redis fails."""

    def __init__(self, shared: SharedLimits | None, writer: str) -> None:
        self._shared = shared
        self._writer = writer
        self.budget_events = BudgetEvents()
        self._budgets_due_at = -math.inf
        self._quotas: dict[str, LocalQuota] = defaultdict(LocalQuota)  # by tenant
        self._running: set[Reservation] = set()
        # These have ended, and may still have a slot in the store.
        self._unfreed: deque[Reservation] = deque(maxlen=_MAX_UNFREED_SLOTS)

    def load_usage(self, usage: Mapping[UsageKey, Counts]) -> None:
        """Count the tokens that were spent before this process started."""
        for key, counts in sorted(usage.items()):
            self._quotas[key.tenant].spend(key.day, counts.quota_tokens)

    def load_costs(self, nanos_by_day_and_tenant: Mapping[tuple[str, str], int]) -> None:
        """Count the money that was spent before this process started."""
        for (day, tenant), nanos in sorted(nanos_by_day_and_tenant.items()):
            self._quotas[tenant].spend(day, 0, nanos)

    async def admit(self, reservation: Reservation) -> Admission:
        """Take the reservation, or say which limit refuses it. The caller must settle one that is not refused."""
        usage = await self._usage_before(reservation)
        refusal = check_limits(reservation, usage, time.time())
        if refusal is None:
            self._quotas[reservation.tenant].reserve(reservation)
            self._running.add(reservation)
        else:
            self.budget_events.note_refusal(reservation, self._quotas[reservation.tenant])
        return Admission(usage, refusal)

    async def admit_tokens(self, admitted: Reservation, reservation: Reservation) -> Admission:
        """Replace a reservation that had no tokens with one that has. If that is refused, the first still stands."""
        usage = await self._usage_before(reservation, replacing=admitted)
        refusal = check_tokens(reservation, usage, time.time())
        if refusal is None:
            self._quotas[reservation.tenant].reserve_tokens(reservation)
            self._running.remove(admitted)
            self._running.add(reservation)
        else:
            self.budget_events.note_refusal(reservation, self._quotas[reservation.tenant])
        return Admission(usage, refusal)

    async def settle(
        self, reservation: Reservation, tokens: int, model: str, writer_total: int, cost: Cost | None = None
    ) -> None:
        """Free a reservation, and charge the tokens and the money that its request really used.

        `writer_total` is the ledger's running sum, which makes this and the ledger's own write count once.
        """
        self._running.remove(reservation)
        quota = self._quotas[reservation.tenant]
        quota.settle(reservation, tokens, time.monotonic(), cost.nanos if cost else 0)
        if not reservation.limits.counts_cost:  # No budget waits for the charge, so it is left to the ledger's write.
            cost = None
        if self._shared:
            try:
                spent = await self._shared.settle(reservation, tokens, self._writer, model, writer_total, cost)
                quota.raise_cost(reservation.day, *spent)
            except StoreDownError:
                self._unfreed.append(reservation)
        if cost:
            self.budget_events.note_spending(reservation, quota)

    async def refresh_budgets(self, day: str) -> None:
        """Learn what other processes have spent, in case the shared store goes away.

        The more tenants there are, the less often this acts, so that it takes a fixed share of the time.
        """
        if not self._shared or time.monotonic() < self._budgets_due_at:
            return
        spent_today = await self._shared.tokens_spent(day)
        spent_this_month = await self._shared.tokens_spent(month_of(day))
        for tenant, tokens_this_month in spent_this_month.items():
            self._quotas[tenant].raise_spending(day, spent_today.get(tenant, 0), tokens_this_month)
        nanos_today = await self._shared.nanos_spent(day)
        for tenant, nanos_this_month in (await self._shared.nanos_spent(month_of(day))).items():
            self._quotas[tenant].raise_cost(day, nanos_today.get(tenant, 0), nanos_this_month)
        self._budgets_due_at = time.monotonic() + len(spent_this_month) // _TENANTS_REFRESHED_PER_S

    async def renew_slots(self) -> None:
        """Keep the slots of running requests from expiring in the shared store.

        This also enters those that were taken during an outage, and frees those that ended in one.
        """
        if not self._shared:
            return
        running = list(self._running)
        unfreed = list(self._unfreed)
        if not running and not unfreed:
            return
        self._unfreed.clear()
        await self._shared.update_slots(renew=running, free=unfreed)
        ended_meanwhile = [reservation for reservation in running if reservation not in self._running]
        if ended_meanwhile:
            await self._shared.update_slots(renew=[], free=ended_meanwhile)

    async def _usage_before(self, reservation: Reservation, replacing: Reservation | None = None) -> QuotaUsage:
        """Return what the tenant has used. A shared store also takes the reservation, if it fits."""
        shared_usage = None
        if self._shared:
            try:
                shared_usage = await self._shared.admit(reservation, replacing)
            except StoreDownError:
                if replacing:
                    self._unfreed.append(replacing)

        quota = self._quotas[reservation.tenant]
        usage = quota.usage_before(reservation, time.monotonic())
        if shared_usage is None:
            return usage
        quota.adopt(reservation.day, shared_usage)
        return shared_usage
