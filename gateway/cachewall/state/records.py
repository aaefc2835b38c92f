"""What the ledger holds. These are stored formats: a new field goes last, with a default."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple, Self

from msgspec import Struct


def day_of(moment: float) -> str:
    return _day(int(moment // 86400))


@lru_cache(maxsize=16)
def _day(number: int) -> str:
    return datetime.fromtimestamp(number * 86400, UTC).date().isoformat()


class Counts(NamedTuple):
    """Sums over requests. Each token that an upstream reported is in exactly one of the five true counts."""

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
    cost_nanos: int = 0
    estimated_cost_nanos: int = 0

    def plus(self, other: Self) -> "Counts":
        return Counts._make(map(int.__add__, self, other))


class Account(NamedTuple):
    day: str  # in UTC
    tenant: str
    model: str


class RequestRecord(Struct, array_like=True, gc=False):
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

    writer: str
    sequence: int
    totals: list[tuple[Account, Counts]]
    records: list[RequestRecord]
    version: int = 1


class Retention(NamedTuple):
    seconds: float
    records: int
