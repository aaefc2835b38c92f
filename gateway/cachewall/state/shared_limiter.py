"""Enforces tenants' limits together with other processes, and keeps the store off the path of most requests.

A process admits a busy tenant's requests from an allowance, and tells the store of them in the background. The store
counts every allowance as used, so the processes together never admit too much. A request that no allowance covers asks
the store. If it does not fit while there are allowances, the store stops renewing them, and the request waits until
they have been given back. So it is not refused for what nobody has used.
"""

import asyncio
import time
from collections.abc import Mapping

from cachewall.state import allowance
from cachewall.state.budget_events import BudgetEvents
from cachewall.state.local_quota import LocalQuota
from cachewall.state.quota import Charge, QuotaUsage, Reservation
from cachewall.state.quota_messages import Answer, Question, SharedLimits, limit_numbers
from cachewall.state.quota_sender import QuotaSender
from cachewall.state.shared_quota import SharedQuota

_ASK_AGAIN_S = 0.03


class SharedLimiter:
    """The limiter's dealings with the shared store. No call raises if the store is down."""

    def __init__(
        self, store: SharedLimits, writer: str, local_quotas: Mapping[str, LocalQuota], budget_events: BudgetEvents
    ) -> None:
        self.store = store
        self._writer = writer
        self._local_quotas = local_quotas
        self._budget_events = budget_events
        self._sender = QuotaSender(store, writer, self._note_spending)
        self._quotas: dict[str, SharedQuota] = {}  # by tenant
        self._reconnections = store.reconnections

    def take(self, reservation: Reservation, replacing: Reservation | None) -> bool:
        """Admit a reservation from this process's allowance if that covers it, and return whether it does."""
        quota = self._quota_of(reservation)
        if not quota.take(reservation, replacing, time.monotonic()):
            return False
        if quota.allowance.is_running_low:
            self._sender.send_soon(quota)
        return True

    async def ask(self, reservation: Reservation, replacing: Reservation | None) -> QuotaUsage | None:
        """Have the store take a reservation if it fits. Returns what the tenant had used, or None if the store is down.

        It has been taken exactly if `check_limits` finds nothing against it with that usage or, if it is
        `replacing` another, `check_tokens`.
        """
        quota = self._quota_of(reservation)
        quota.follow(reservation)
        if self.store.is_down:
            return None
        question = Question(
            limit_numbers(reservation.limits),
            slot=reservation.slot,
            replaced_slot=replacing.slot if replacing else "",
            prompt_tokens=reservation.prompt_tokens,
            tokens=reservation.tokens,
            prompt_nanos=reservation.prompt_nanos,
            nanos=reservation.nanos,
        )
        answer = None
        try:
            answer = await self._ask_until_decided(quota, question)
        finally:
            if answer is None:  # The store may have taken it all the same.
                quota.free(reservation.slot)
        return answer.usage if answer else None

    def add_reported(self, reservation: Reservation, replacing: Reservation | None) -> None:
        """Count a reservation that the store has taken."""
        self._quota_of(reservation).add_reported(reservation, replacing)

    def add_unreported(self, reservation: Reservation, replacing: Reservation | None) -> None:
        """Count a reservation that this process has admitted alone, since the store is down."""
        self._quota_of(reservation).add_unreported(reservation, replacing)

    async def settle(self, reservation: Reservation, charge: Charge) -> None:
        """Free a reservation, and charge what its request used. From its return on, that counts in every process."""
        quota = self._quota_of(reservation)
        if quota.settle(reservation, charge, time.monotonic()) or self.store.is_down:
            return
        self._sender.send_soon(quota)  # even if this task is cancelled
        await self._ask_until_decided(quota, Question(limit_numbers(reservation.limits)))

    def end_allowance(self, tenant: str) -> None:
        """Have a tenant's next request ask the store."""
        if tenant in self._quotas:
            self._quotas[tenant].allowance.end()

    def renew_slots(self) -> None:
        """Keep the slots of running requests from expiring, and free those that the store was not told of."""
        for quota in self._quotas.values():
            if quota.renew_slots():
                self._sender.send_soon(quota)

    def restore_after_outage(self) -> None:
        """Give the store this process's debts and slots, if it has been away since the last call."""
        if self._reconnections == self.store.reconnections:
            return
        self._reconnections = self.store.reconnections
        for quota in self._quotas.values():
            if quota.restore():
                self._sender.send_soon(quota)

    async def finish(self) -> None:
        """Tell the store all that is left, and give back every allowance."""
        self.restore_after_outage()
        self.renew_slots()
        await self._sender.finish()

    async def _ask_until_decided(self, quota: SharedQuota, question: Question) -> Answer | None:
        """Ask again while allowances are in the way. Those that outlast the wait count as used."""
        self.restore_after_outage()
        deadline = time.monotonic() + allowance.OVERDUE_S
        while True:
            answer = await self._sender.ask(quota, question)
            if answer is None or answer.verdict != "wait" or time.monotonic() >= deadline:
                return answer
            await asyncio.sleep(_ASK_AGAIN_S)

    def _quota_of(self, reservation: Reservation) -> SharedQuota:
        tenant = reservation.tenant
        if tenant not in self._quotas:
            self._quotas[tenant] = SharedQuota(reservation, self._local_quotas[tenant], self._writer)
        return self._quotas[tenant]

    def _note_spending(self, quota: SharedQuota) -> None:
        self._budget_events.note_spending(quota.tenant, quota.limits, quota.local)
