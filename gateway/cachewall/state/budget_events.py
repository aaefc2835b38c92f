"""Noticing that a tenant has spent 80% or all of a budget in money, and queueing that for the webhook.

Any process may notice, and more than once. The store takes each event only once.
"""

import time
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from hashlib import sha256
from typing import NamedTuple

from msgspec import Struct

from cachewall.config.policy import Limits
from cachewall.state.documents import UnwrittenDocuments
from cachewall.state.local_quota import LocalQuota
from cachewall.state.quota import Reservation, cost_budgets
from cachewall.state.records import month_of
from cachewall.state.store import Store
from cachewall.telemetry.logs import fields, log

OUTBOX = "budget-events"  # the collection of those that the webhook has yet to take

_THRESHOLDS = (80, 100)
_MAX_REMEMBERED = 200_000
_MAX_UNWRITTEN = 10_000


class BudgetEvent(Struct, frozen=True, kw_only=True):
    """A tenant has reached a share of a budget. This is a stored format, and the data of the webhook's event."""

    id: str
    time: float
    tenant: str
    limit: str  # as the policy names it
    period: str  # the day or the month
    percent: int
    budget: float
    spent: float


class QueuedEvent(Struct, frozen=True):
    """An event in the outbox. This is a stored format."""

    event: BudgetEvent
    attempts: int = 0
    next_at: float = 0


class _Budget(NamedTuple):
    """One of a tenant's budgets in money, in its present day or month."""

    limit: str
    period: str
    nanos: int
    spent_nanos: int


class BudgetEvents:
    """Collects the events that this process notices, until they are written to the store."""

    def __init__(self) -> None:
        self.has_webhook = False  # Without one, an event is only logged.
        self._noticed: set[tuple[object, ...]] = set()
        self._unwritten = UnwrittenDocuments()

    def note_spending(self, tenant: str, limits: Limits, quota: LocalQuota) -> None:
        """Report the thresholds that a tenant's budgets have reached after a charge."""
        for budget in _budgets(limits, quota):
            self._report_thresholds(tenant, budget, percent=100 * budget.spent_nanos // budget.nanos)

    def note_refusal(self, reservation: Reservation, quota: LocalQuota) -> None:
        """Count a budget as spent if over half is gone and the rest is too little for a request.

        Below the first threshold that may be only one large prompt, so the events are sent again when it is reached.
        """
        for budget in _budgets(reservation.limits, quota):
            has_room = budget.spent_nanos + reservation.prompt_nanos <= budget.nanos
            if not has_room and 2 * budget.spent_nanos > budget.nanos:
                is_early = 100 * budget.spent_nanos < _THRESHOLDS[0] * budget.nanos
                self._report_thresholds(reservation.tenant, budget, percent=100, is_early=is_early)

    async def flush(self, store: Store) -> None:
        """Put the new events in the outbox."""
        await self._unwritten.flush(partial(store.add_documents_once, OUTBOX))

    def _report_thresholds(self, tenant: str, budget: _Budget, percent: int, *, is_early: bool = False) -> None:
        """Log and queue an event for each threshold up to `percent` that has not had one."""
        for threshold in _THRESHOLDS:
            identity = (tenant, budget.limit, budget.period, budget.nanos, threshold, is_early)
            if percent < threshold or identity in self._noticed:
                continue
            if len(self._unwritten) >= _MAX_UNWRITTEN:  # A later charge or refusal notices it again.
                return
            if len(self._noticed) >= _MAX_REMEMBERED:
                self._noticed.clear()
            self._noticed.add(identity)
            event = BudgetEvent(
                id=sha256(repr(identity).encode()).hexdigest()[:24],
                time=time.time(),
                tenant=tenant,
                limit=budget.limit,
                period=budget.period,
                percent=threshold,
                budget=_in_currency(budget.nanos),
                spent=_in_currency(budget.spent_nanos),
            )
            log.warning("a budget is running out", extra=fields(tenant=tenant, limit=budget.limit, percent=threshold))
            if self.has_webhook:
                self._unwritten.put(event.id, QueuedEvent(event))


def _budgets(limits: Limits, quota: LocalQuota) -> Iterator[_Budget]:
    per_day, per_month = cost_budgets(limits)
    if per_day:
        yield _Budget("cost_per_day", quota.day, per_day, quota.nanos_today)
    if per_month:
        yield _Budget("cost_per_month", month_of(quota.day), per_month, quota.nanos_this_month)


def _in_currency(nanos: int) -> float:
    return float(Decimal(nanos).scaleb(-9))
