"""One process's part in one tenant's shared limits: its allowance, and what the store has yet to be told.

Nothing here does I/O, and the caller passes in the time.
"""

import math
from dataclasses import dataclass, field

from msgspec.structs import replace

from cachewall.state.allowance import Allowance, Amounts
from cachewall.state.local_quota import LocalQuota
from cachewall.state.quota import Charge, Reservation
from cachewall.state.quota_messages import BudgetTotal, Question, TenantReply, TenantUpdate, limit_numbers
from cachewall.state.records import TallyKey, UsageKey
from cachewall.state.redis_scripts import spent_field, tally_field

_MAX_FREED_SLOTS = 10_000  # that wait for the store. Beyond this, a slot is left to expire.


@dataclass(slots=True)
class _Unreported:
    """What has happened since the last update."""

    begun: set[Reservation] = field(default_factory=set)  # These are running, and the store has no slot for them.
    freed_slots: list[str] = field(default_factory=list)
    requests: int = 0
    tokens: int = 0
    refunded_tokens: int = 0
    token_totals: dict[UsageKey, int] = field(default_factory=dict)
    cost_totals: dict[TallyKey, int] = field(default_factory=dict)


class SharedQuota:
    """Collects a tenant's requests in this process into updates for the store. Only one may be on its way at a time."""

    def __init__(self, first: Reservation, local: LocalQuota, writer: str) -> None:
        self.tenant = first.tenant
        self.limits = first.limits
        self.local = local
        self.allowance = Allowance(first.limits)
        self.store_has_allowance = False
        self.updated_at = -math.inf
        self._writer = writer
        self._day = first.day
        self._running: set[Reservation] = set()
        self._unreported = _Unreported()
        self._renewing: Allowance | None = None  # the one that the update on its way asks to renew
        self._has_new_requests = False  # that would use an allowance
        self._slots_are_due = False
        self._debts_are_due = False

    def take(self, reservation: Reservation, replacing: Reservation | None, now: float) -> bool:
        """Admit a reservation from the allowance if that covers it, and return whether it does."""
        self.follow(reservation)
        is_new = replacing is None
        self._has_new_requests |= is_new
        new_requests = 1 if is_new else 0  # Each takes a slot too.
        amounts = Amounts(new_requests, new_requests, reservation.tokens, reservation.nanos)
        if not self.allowance.take(amounts, now):
            return False
        self.add_unreported(reservation, replacing)
        return True

    def follow(self, reservation: Reservation) -> None:
        """Go over to a reservation's limits and day. An allowance that was granted under others ends."""
        has_same_limits = reservation.limits is self.limits or reservation.limits == self.limits
        if not has_same_limits or reservation.day > self._day:
            self.limits = reservation.limits
            self._day = max(self._day, reservation.day)
            self.allowance = Allowance(self.limits)

    def add_unreported(self, reservation: Reservation, replacing: Reservation | None) -> None:
        """Count a reservation that was admitted without the store."""
        if replacing is None:
            self._unreported.requests += 1
        else:
            self._remove(replacing)
        self._running.add(reservation)
        self._unreported.begun.add(reservation)
        self._unreported.tokens += reservation.tokens

    def add_reported(self, reservation: Reservation, replacing: Reservation | None) -> None:
        """Count a reservation that the store has admitted."""
        if replacing is not None:
            self._running.remove(replacing)
        self._running.add(reservation)

    def settle(self, reservation: Reservation, charge: Charge, now: float) -> bool:
        """Count a request's end. Returns whether the allowance covers it, so that the store can be told later."""
        unreported = self._unreported
        extra_tokens = charge.tokens - reservation.tokens
        extra_nanos = charge.nanos - reservation.nanos
        if reservation in unreported.begun:
            unreported.tokens += extra_tokens
            amounts = Amounts(0, -1, extra_tokens, extra_nanos)
        else:  # What the store set aside for it goes back to the store, and not to the allowance.
            unreported.tokens += max(0, extra_tokens)
            unreported.refunded_tokens += max(0, -extra_tokens)
            amounts = Amounts(0, 0, max(0, extra_tokens), max(0, extra_nanos))
        self._remove(reservation)

        limits = reservation.limits
        if charge.tokens and (limits.tokens_per_day or limits.tokens_per_month):
            unreported.token_totals[UsageKey(reservation.day, self.tenant, charge.model)] = charge.token_total
        if charge.cost and limits.counts_cost:
            unreported.cost_totals[charge.cost.tally] = charge.cost.tally_nanos
        has_same_limits = limits is self.limits or limits == self.limits
        return has_same_limits and self.allowance.take(amounts, now)

    def free(self, slot: str) -> None:
        """Have the next update remove a slot."""
        if len(self._unreported.freed_slots) < _MAX_FREED_SLOTS:
            self._unreported.freed_slots.append(slot)

    def renew_slots(self) -> bool:
        """Have the next update extend the slots of all running requests. Returns whether an update is needed."""
        self._slots_are_due = True
        return bool(self._running or self._unreported.freed_slots)

    def restore(self) -> bool:
        """Have the next update give the store what it may have lost. Returns whether an update is needed."""
        self._debts_are_due = True
        self.allowance.end()
        has_slots = self.renew_slots()
        return has_slots or self.store_has_allowance or self.local.request_debt > 0 or self.local.token_debt > 0

    def start_update(self, questions: list[Question], now: float) -> TenantUpdate:
        """Build the next update. The caller then calls `finish_update` or `fail_update`."""
        unreported, self._unreported = self._unreported, _Unreported()
        local = self.local
        local.advance(self.limits, self._day, now)
        is_needed = self._has_new_requests or (bool(questions) and self.store_has_allowance)
        kept, wanted = self.allowance.start_renewal(now, is_needed=is_needed)
        running = self._running if self._slots_are_due else unreported.begun
        update = TenantUpdate(
            tenant=self.tenant,
            day=local.day,
            limits=limit_numbers(self.limits),
            freed_slots=unreported.freed_slots,
            running_slots=[reservation.slot for reservation in running],
            refunded_tokens=unreported.refunded_tokens,
            requests=unreported.requests,
            tokens=unreported.tokens,
            charges=_budget_totals(unreported, self._writer),
            kept=_finite(kept) if kept else None,
            questions=questions,
            wanted=_finite(wanted) if wanted else None,
        )
        if self._debts_are_due:  # The local debts include what was not reported, and have drained meanwhile.
            update.least_debts = (local.request_debt, local.token_debt)
            update.requests = update.tokens = update.refunded_tokens = 0
        if update.limits.has_budget or any(question.limits.has_budget for question in questions):
            update.least_spent = (
                local.tokens_today,
                local.tokens_this_month,
                local.nanos_today,
                local.nanos_this_month,
            )
        self._renewing = self.allowance if wanted else None
        self._has_new_requests = self._slots_are_due = self._debts_are_due = False
        self.updated_at = now
        return update

    def finish_update(self, update: TenantUpdate, reply: TenantReply, now: float) -> bool:
        """Take the store's reply. Returns whether the store still has an allowance that has ended here."""
        if not self._debts_are_due:
            unreported = self._unreported
            request_debt = reply.usage.request_debt + unreported.requests
            token_debt = max(0, reply.usage.token_debt + unreported.tokens - unreported.refunded_tokens)
            self.local.advance(self.limits, update.day, now)
            self.local.adopt(update.day, replace(reply.usage, request_debt=request_debt, token_debt=token_debt))
        if self._renewing:
            self._renewing.finish_renewal(self.updated_at, is_granted=reply.is_granted)
        self.store_has_allowance = reply.is_granted or update.kept is not None
        if self.store_has_allowance and not reply.is_granted:
            self._has_new_requests = False
            return True
        return False

    def fail_update(self, update: TenantUpdate) -> None:
        """Note that the store may or may not have applied an update. The ledger's write makes up for its charges."""
        for slot in update.freed_slots:
            self.free(slot)
        self.store_has_allowance |= update.wanted is not None
        self.restore()

    def _remove(self, reservation: Reservation) -> None:
        self._running.remove(reservation)
        if reservation in self._unreported.begun:
            self._unreported.begun.remove(reservation)
        else:
            self.free(reservation.slot)


def _budget_totals(unreported: _Unreported, writer: str) -> list[BudgetTotal]:
    totals = []
    for usage_key, tokens in unreported.token_totals.items():
        totals.append(BudgetTotal("spent", usage_key.day, spent_field(usage_key), str(tokens)))
    for tally_key, nanos in unreported.cost_totals.items():
        totals.append(BudgetTotal("cost", tally_key.day, tally_field(writer, tally_key), str(nanos)))
    return totals


def _finite(amounts: Amounts) -> Amounts:
    """Put zero where there is no limit, since nothing need be set aside there."""
    return Amounts._make(0 if amount == math.inf else amount for amount in amounts)
