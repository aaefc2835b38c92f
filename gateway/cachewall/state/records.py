"""The records that the ledger holds. These are stored formats: a new field goes last, with a default."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple, Self

from msgspec import Struct

_DAY_S = 86400


def day_of(moment: float) -> str:
    """Return the day in UTC of a Unix time, such as `2026-12-25`."""
    return _format_day(int(moment // _DAY_S))


def month_of(day: str) -> str:
    """Return the month of a day, such as `2026-12`."""
    return day[:7]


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
        return Counts._make(map(int.__add__, self, other))


class UsageKey(NamedTuple):
    """What usage is summed by."""

    day: str  # in UTC
    tenant: str
    model: str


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


class Retention(NamedTuple):
    """How long request records are kept, and how many at most. Totals are kept for good."""

    seconds: float
    records: int
