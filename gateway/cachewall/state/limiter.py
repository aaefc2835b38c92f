"""Enforcing limits: in the shared store while there is one, and in this process otherwise."""

import time
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

from cachewall.state.quota import Claim, Refusal, Standing, Tally, refusal
from cachewall.state.records import Account, Counts
from cachewall.state.store import StoreDownError

_MAX_ORPHANS = 10_000  # beyond which a slot is left to expire


class SharedLimits(Protocol):
    async def admit(self, claim: Claim) -> Standing: ...

    async def settle(self, claim: Claim, tokens: int, writer: str, model: str, writer_total: int) -> None: ...

    async def spent(self, period: str) -> dict[str, int]: ...

    async def keep_slots(self, held: list[Claim], freed: list[Claim]) -> None: ...


class Limiter:
    def __init__(self, shared: SharedLimits | None, writer: str) -> None:
        self._shared = shared
        self._writer = writer
        self._tallies: dict[str, Tally] = defaultdict(Tally)
        self._held: set[Claim] = set()
        self._orphans: deque[Claim] = deque(maxlen=_MAX_ORPHANS)  # ended, and perhaps still in the store

    def recall(self, usage: Mapping[Account, Counts]) -> None:
        """Count what was spent before this process started."""
        for account, counts in sorted(usage.items()):
            self._tallies[account.tenant].spend(account.day, counts.quota_tokens)

    async def admit(self, claim: Claim) -> tuple[Standing, Refusal | None]:
        """Unless the claim is refused, the caller must settle it."""
        standing, tally = None, self._tallies[claim.tenant]
        if self._shared:
            with suppress(StoreDownError):
                standing = await self._shared.admit(claim)
        local = tally.standing(claim, time.monotonic())
        if standing is None:
            standing = local
        else:
            tally.adopt(standing)
        refused = refusal(claim, standing, time.time())
        if not refused:
            tally.take(claim)
            self._held.add(claim)
        return standing, refused

    async def settle(self, claim: Claim, tokens: int, model: str, writer_total: int) -> None:
        """`writer_total` is the ledger's running sum, which makes this and the ledger's own write count once."""
        self._held.remove(claim)
        self._tallies[claim.tenant].settle(claim, tokens, time.monotonic())
        if self._shared:
            try:
                await self._shared.settle(claim, tokens, self._writer, model, writer_total)
            except StoreDownError:
                self._orphans.append(claim)

    async def refresh_budgets(self, day: str) -> None:
        """Know what other processes have spent, should the shared store go away."""
        if self._shared:
            today, this_month = await self._shared.spent(day), await self._shared.spent(day[:7])
            for tenant, tokens in this_month.items():
                self._tallies[tenant].learn(day, today.get(tenant, 0), tokens)

    async def renew_slots(self) -> None:
        """Also enters those that were taken during an outage, and frees those that ended in one."""
        held, freed = list(self._held), list(self._orphans)
        if self._shared and (held or freed):
            self._orphans.clear()
            await self._shared.keep_slots(held, freed)
            if ended_meanwhile := [claim for claim in held if claim not in self._held]:
                await self._shared.keep_slots([], ended_meanwhile)
