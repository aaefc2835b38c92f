"""Enforces tenants' limits: with the other processes while Redis can be reached, and in this process otherwise."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping

from msgspec import Struct

from cachewall.state.budget_events import BudgetEvents
from cachewall.state.local_quota import LocalQuota
from cachewall.state.quota import Charge, QuotaUsage, Refusal, Reservation, check_limits, check_tokens
from cachewall.state.quota_messages import SharedLimits
from cachewall.state.records import Counts, UsageKey, month_of
from cachewall.state.shared_limiter import SharedLimiter

_TENANTS_REFRESHED_PER_S = 500


class LimitCheck(Struct, frozen=True):
    """The limiter's answer to one request."""

    usage: QuotaUsage  # before this request
    refusal: Refusal | None


class Limiter:
    """Admits or refuses requests. It always counts locally too, so that it can go on when Redis fails."""

    def __init__(self, store: SharedLimits | None, writer: str) -> None:
        self.budget_events = BudgetEvents()
        self._budgets_due_at = -math.inf
        self._quotas: dict[str, LocalQuota] = defaultdict(LocalQuota)  # by tenant
        self.shared = SharedLimiter(store, writer, self._quotas, self.budget_events) if store else None

    def load_usage(self, usage: Mapping[UsageKey, Counts]) -> None:
        """Count the tokens that were spent before this process started."""
        for key, counts in sorted(usage.items()):
            self._quotas[key.tenant].spend(key.day, counts.quota_tokens)

    def load_costs(self, nanos_by_day_and_tenant: Mapping[tuple[str, str], int]) -> None:
        """Count the money that was spent before this process started."""
        for (day, tenant), nanos in sorted(nanos_by_day_and_tenant.items()):
            self._quotas[tenant].spend(day, 0, nanos)

    async def admit(self, reservation: Reservation, *, needs_fresh_usage: bool = False) -> LimitCheck:
        """Take the reservation, or say which limit refuses it. The caller must settle one that is not refused.

        Far from the limits, the usage may lack other processes' latest requests, unless it `needs_fresh_usage`.
        """
        checked = await self._decide(reservation, None, may_use_allowance=not needs_fresh_usage)
        if checked.refusal is None:
            self._quotas[reservation.tenant].reserve(reservation)
        else:
            self.budget_events.note_refusal(reservation, self._quotas[reservation.tenant])
        return checked

    async def admit_tokens(self, admitted: Reservation, reservation: Reservation) -> LimitCheck:
        """Replace a reservation that had no tokens with one that has. If that is refused, the first still stands."""
        checked = await self._decide(reservation, admitted, may_use_allowance=True)
        if checked.refusal is None:
            self._quotas[reservation.tenant].reserve_tokens(reservation)
        else:
            self.budget_events.note_refusal(reservation, self._quotas[reservation.tenant])
        return checked

    async def settle(self, reservation: Reservation, charge: Charge) -> None:
        """Free a reservation, and charge the tokens and the money that its request really used."""
        quota = self._quotas[reservation.tenant]
        quota.settle(reservation, charge.tokens, time.monotonic(), charge.nanos)
        if self.shared:
            await self.shared.settle(reservation, charge)
        if charge.cost and reservation.limits.counts_cost:
            self.budget_events.note_spending(reservation.tenant, reservation.limits, quota)

    async def refresh_budgets(self, day: str) -> None:
        """Learn what other processes have spent, in case the shared store goes away.

        The more tenants there are, the less often this acts, so that it takes a fixed share of the time.
        """
        if not self.shared or time.monotonic() < self._budgets_due_at:
            return
        store = self.shared.store
        spent_today = await store.tokens_spent(day)
        spent_this_month = await store.tokens_spent(month_of(day))
        for tenant, tokens_this_month in spent_this_month.items():
            self._quotas[tenant].raise_spending(day, spent_today.get(tenant, 0), tokens_this_month)
        nanos_today = await store.nanos_spent(day)
        for tenant, nanos_this_month in (await store.nanos_spent(month_of(day))).items():
            self._quotas[tenant].raise_cost(day, nanos_today.get(tenant, 0), nanos_this_month)
        self._budgets_due_at = time.monotonic() + len(spent_this_month) // _TENANTS_REFRESHED_PER_S

    async def _decide(
        self, reservation: Reservation, replacing: Reservation | None, *, may_use_allowance: bool
    ) -> LimitCheck:
        """Decide by the allowance, or else by the store, or else by this process's own count."""
        local = self._decide_locally(reservation, replacing)
        if not self.shared:
            return local
        if may_use_allowance and local.refusal is None and self.shared.take(reservation, replacing):
            return local
        shared_usage = await self.shared.ask(reservation, replacing)
        if shared_usage is not None:
            checked = _judge(reservation, replacing, shared_usage)
            if checked.refusal is None:
                self.shared.add_reported(reservation, replacing)
            return checked
        local = self._decide_locally(reservation, replacing)  # Others may have been admitted during the wait.
        if local.refusal is None:
            self.shared.add_unreported(reservation, replacing)
        return local

    def _decide_locally(self, reservation: Reservation, replacing: Reservation | None) -> LimitCheck:
        usage = self._quotas[reservation.tenant].usage_before(reservation, time.monotonic())
        return _judge(reservation, replacing, usage)


def _judge(reservation: Reservation, replacing: Reservation | None, usage: QuotaUsage) -> LimitCheck:
    """Check a reservation. One that replaces another has been counted as a request already."""
    check = check_tokens if replacing else check_limits
    return LimitCheck(usage, check(reservation, usage, time.time()))
