"""The records that the ledger holds. These are stored formats: a new field goes last, with a default."""

import time
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import lru_cache
from operator import add
from typing import NamedTuple, Self

from msgspec import Struct

from cachewall.dialects.usage import NO_UNITS, Units

KEEP_TALLIES_DAYS = 400
NO_PROMPT_SENT = "no_prompt_sent"  # the protection of a request for which no model was run
BATCHED = "batched"  # that of a line of a batch on a shared account, which is neither proven nor held

_DAY_S = 86400


def day_of(moment: float) -> str:
    """Return the day in UTC of a Unix time, such as `2026-12-25`."""
    return _format_day(int(moment // _DAY_S))


def month_of(day: str) -> str:
    """Return the month of a day, such as `2026-12`."""
    return day[:7]


def tallied_days(since: float, until: float) -> list[str]:
    """List the days of a window for which there can be tallies."""
    today = int(time.time() // _DAY_S)
    first = max(int(since // _DAY_S), today - KEEP_TALLIES_DAYS)
    last = min(int(until // _DAY_S), today + 1)  # Another process's clock may be ahead.
    return [_format_day(day) for day in range(first, last + 1)]


@lru_cache(maxsize=16)
def _format_day(days_since_epoch: int) -> str:
    return datetime.fromtimestamp(days_since_epoch * _DAY_S, UTC).date().isoformat()


class Counts(NamedTuple):
    """The usage of one request, or the sum over many. The field names are the store's column names.

    Each token that an upstream reported is in exactly one of the five counts from `uncached_tokens` to `output_tokens`.
    """

    requests: int = 0
    failed_requests: int = 0
    partial_requests: int = 0  # cut short, by either side
    uncached_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_long_tokens: int = 0
    output_tokens: int = 0
    estimated_tokens: int = 0  # where the upstream gave no count
    quota_tokens: int = 0  # what the tenant's limits were charged
    cost_nanos: int = 0  # in billionths of the prices' currency
    estimated_cost_nanos: int = 0

    def plus(self, other: Self) -> "Counts":
        """Add two counts field by field."""
        return Counts._make(map(add, self, other))


class UsageKey(NamedTuple):
    """What usage is summed by."""

    day: str  # in UTC
    tenant: str
    model: str


class TallyKey(NamedTuple):
    """What usage is summed by in the tallies, which divide a tenant's usage further."""

    day: str
    tenant: str
    model: str
    by: str  # `key`, `user` or `tag`. Each request is in exactly one tally by key.
    label: str
    protection: str = ""  # This and the next are only in a tally by key.
    route: str = ""  # the key of the one that the requests were last sent on


class Tally(NamedTuple):
    """The sum over the requests that have one label."""

    counts: Counts = Counts()
    budget_nanos: int = 0  # what the tenant's budgets in money were charged
    last_at: float = 0
    units: Units = NO_UNITS

    def plus(self, other: Self) -> "Tally":
        """Add two tallies."""
        counts = self.counts.plus(other.counts)
        last_at = max(self.last_at, other.last_at)
        return Tally(counts, self.budget_nanos + other.budget_nanos, last_at, self.units.plus(other.units))


def sum_tallies(rows: Iterable[tuple[TallyKey, Tally]]) -> dict[TallyKey, Tally]:
    """Add up the tallies that have the same key."""
    sums: dict[TallyKey, Tally] = {}
    for key, tally in rows:
        sums[key] = sums[key].plus(tally) if key in sums else tally
    return sums


class Attribution(Struct, frozen=True):
    """What the tallies need to know of a request, beyond its record."""

    key: str = ""  # the label of its API key
    user: str | None = None
    tags: tuple[str, ...] = ()
    protection: str = ""
    route: str = ""
    budget_nanos: int = 0
    units: Units = NO_UNITS


class RequestRecord(Struct, array_like=True, gc=False):
    """One finished request. It is stored as an array, and its times are Unix seconds."""

    id: str
    tenant: str
    model: str
    replicas: list[str]  # each that the request was sent to; the last gave the reply
    started: float
    first_byte: float | None
    ended: float
    status: int | None
    outcome: str
    counts: Counts


class Batch(Struct):
    """One process's totals since it started, and its newest records. Writing it twice changes nothing."""

    writer: str  # the process's random id
    sequence: int  # counts the writer's batches from 1; 0 in a spool file
    totals: list[tuple[UsageKey, Counts]]
    records: list[RequestRecord]
    version: int = 1
    tallies: list[tuple[TallyKey, Tally]] = []


class Retention(NamedTuple):
    """How long request records are kept, and how many at most. Totals are kept for good."""

    seconds: float
    records: int
