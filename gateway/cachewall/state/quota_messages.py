"""What a process tells a shared store about tenants' limits, and what the store answers."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from cachewall.config.policy import Limits
from cachewall.state.allowance import Amounts
from cachewall.state.quota import QuotaUsage, cost_budgets


class LimitNumbers(NamedTuple):
    """A tenant's limits as plain numbers. Zero means that there is none."""

    requests_per_minute: int
    tokens_per_minute: int
    concurrency: int
    tokens_per_day: int
    tokens_per_month: int
    nanos_per_day: int
    nanos_per_month: int

    @property
    def has_budget(self) -> bool:
        """Whether any limit is for a day or a month."""
        return bool(self.tokens_per_day or self.tokens_per_month or self.nanos_per_day or self.nanos_per_month)


class BudgetTotal(NamedTuple):
    """One of the ledger's running sums. A budget is charged by these, so that the ledger's own write adds nothing."""

    budget: Literal["spent", "cost"]  # in tokens, or in nanos
    day: str
    field: str  # what it is the sum of
    total: str  # in digits, since Lua's numbers are doubles


class Question(Struct, gc=False):
    """Asks whether something fits in a tenant's limits, and takes it if so.

    Without a `slot` it takes nothing, and only finds out whether the allowances still fit.
    """

    limits: LimitNumbers
    slot: str = ""
    replaced_slot: str = ""  # With one, the request is running already, and only its tokens are tested and added.
    prompt_tokens: int = 0
    tokens: int = 0
    prompt_nanos: int = 0
    nanos: int = 0


class TenantUpdate(Struct, kw_only=True, omit_defaults=True, gc=False):
    """All that one process has to say about one tenant. The store works through the fields in this order."""

    tenant: str
    day: str
    limits: LimitNumbers
    freed_slots: list[str]
    running_slots: list[str]  # to be created or extended
    refunded_tokens: int  # of reservations that the store was told of earlier
    requests: int
    tokens: int
    least_debts: tuple[float, float] | None = None  # of requests and of tokens, for a store that may have lost them
    charges: list[BudgetTotal]
    least_spent: tuple[int, int, int, int] | None = None  # tokens and then nanos, today and this month
    kept: Amounts | None = None  # the part of its allowance that the process goes on using
    questions: list[Question]
    wanted: Amounts | None = None  # the allowance that it would like in place of that


class Answer(NamedTuple):
    """The answer to a question. It is `wait` if allowances are in the way, which their holders are about to end."""

    verdict: Literal["fits", "refused", "wait"]
    usage: QuotaUsage  # before the question. Unless it fits, this counts all allowances as used.


class TenantReply(NamedTuple):
    """The store's reply to one update."""

    usage: QuotaUsage  # before the questions
    answers: list[Answer]
    is_granted: bool  # whether the process now has the allowance that it wanted


class SharedLimits(Protocol):
    """A store in which several processes enforce limits together. Any call may raise `StoreDownError`."""

    @property
    def is_down(self) -> bool:
        """Whether every call would fail just now."""

    @property
    def reconnections(self) -> int:
        """How often the store has been reached after a failure. It may have lost writes each time."""

    async def update_limits(self, writer: str, updates: Sequence[TenantUpdate]) -> list[TenantReply]:
        """Apply a process's updates atomically, and return a reply to each."""

    async def tokens_spent(self, period: str) -> dict[str, int]:
        """Return each tenant's quota tokens in a day (`2026-12-25`) or a month (`2026-12`)."""

    async def nanos_spent(self, period: str) -> dict[str, int]:
        """Return what each tenant's budget in money has been charged in a day or a month."""


@lru_cache(maxsize=4096)
def limit_numbers(limits: Limits) -> LimitNumbers:
    """Return the limits that the store enforces."""
    return LimitNumbers(
        limits.requests_per_minute or 0,
        limits.tokens_per_minute or 0,
        limits.concurrency or 0,
        limits.tokens_per_day or 0,
        limits.tokens_per_month or 0,
        *cost_budgets(limits),
    )
