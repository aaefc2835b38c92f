"""Sums over one process's requests, for the console: by the day for each tenant and model, and by the minute.

The structs are stored formats, which `state/traffic.py` shares among the processes.
"""

import math
from collections import defaultdict
from zlib import crc32

from msgspec import Struct, field

from cachewall.telemetry.request_log import Attempt, RequestLog

MINUTES = 120  # that are kept
ALL_TENANTS = "*"  # No tenant has this name.
TOTALS_SHARD = -1  # It has the sums of `ALL_TENANTS`.

_SHARDS = 64  # among which the tenants are divided, so that a write has only those that have changed
_MAX_ROWS = 20_000
_MAX_RECENT_ROWS = 256
_BUCKETS_PER_DOUBLING = 4
_FAILURES = frozenset(["upstream_error", "upstream_unavailable", "cross_tenant_leak", "internal_error", "overloaded"])
_CLIENTS_FAULTS = frozenset(["400", "413", "422", "invalid_request", "context_length_exceeded", "too_large"])


class Sums(Struct, array_like=True):
    """The sums over some requests."""

    requests: int = 0
    sent: int = 0  # to an upstream, or held on their way there
    failed: int = 0  # by the fault of an upstream or of the gateway
    refused: int = 0  # for a limit, or as wrong
    held: int = 0
    held_seconds: float = 0
    overruns: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    public_tokens: int = 0  # of the cached ones, in requests that shared a public prefix
    cost_nanos: int = 0
    latencies: dict[int, int] = field(default_factory=dict)  # of those that succeeded: their number by bucket
    last_error: str = ""  # in the gateway's own words
    last_error_at: float = 0

    def add(self, other: "Sums") -> None:
        """Add other sums to these."""
        self.requests += other.requests
        self.sent += other.sent
        self.failed += other.failed
        self.refused += other.refused
        self.held += other.held
        self.held_seconds += other.held_seconds
        self.overruns += other.overruns
        self.prompt_tokens += other.prompt_tokens
        self.cached_tokens += other.cached_tokens
        self.public_tokens += other.public_tokens
        self.cost_nanos += other.cost_nanos
        for bucket, count in other.latencies.items():
            self.latencies[bucket] = self.latencies.get(bucket, 0) + count
        if other.last_error_at > self.last_error_at:
            self.last_error, self.last_error_at = other.last_error, other.last_error_at

    def latency_s(self, share: float) -> float | None:
        """Return the time within which this share of the successful requests ended, to within a tenth."""
        left = share * sum(self.latencies.values())
        for bucket, count in sorted(self.latencies.items()):
            left -= count
            if left <= 0:
                return math.pow(2, bucket / _BUCKETS_PER_DOUBLING) / 1000
        return None


SumsByTenant = dict[str, dict[str, Sums]]  # and then by model. A request that reached no model is under "".


class Minute(Struct):
    """The requests that ended in one minute."""

    models: dict[str, Sums] = field(default_factory=dict)
    replicas: dict[str, Sums] = field(default_factory=dict)  # Here each attempt counts as a request.


class Shard(Struct):
    """A day's requests of some of the tenants."""

    tenants: SumsByTenant = field(default_factory=dict)
    is_partial: bool = False  # Some of its tenants' requests are only in the totals.


class Traffic:
    """Counts requests. Each time is the start of a day or a minute, in Unix seconds."""

    def __init__(self) -> None:
        self.shards: dict[tuple[int, int], Shard] = defaultdict(Shard)  # by day and number
        self.minutes: dict[int, Minute] = defaultdict(Minute)
        self.changed_shards: set[tuple[int, int]] = set()
        self.changed_minutes: set[int] = set()
        self._rows = 0
        self._recent: dict[tuple[int, str | None, str], Sums] = defaultdict(Sums)  # by minute, tenant and model

    def record(self, request: RequestLog) -> None:
        """Count a finished request. It is in the sums by tenant and by model from the next `add_up_recent` on."""
        start = int(request.ended) // 60 * 60
        _count_request(self._recent[start, request.tenant, request.model or ""], request)
        for attempt in request.attempts:
            _count_attempt(_row(self.minutes[start].replicas, attempt.replica), attempt)
        if len(self._recent) > _MAX_RECENT_ROWS:
            self.add_up_recent()

    def add_up_recent(self) -> None:
        """Add the latest requests to the sums of their days and minutes."""
        for (start, tenant, model), sums in self._recent.items():
            self.add_to_day(start, tenant, model, sums)
            _row(self.minutes[start].models, model).add(sums)
            self.changed_minutes.add(start)
        self._recent.clear()

    def add_to_day(self, moment: float, tenant: str | None, model: str, sums: Sums) -> None:
        """Add to the day's totals, and to the tenant's own sums while there is room for them."""
        day = int(moment) // 86400 * 86400
        self.changed_shards.add((day, TOTALS_SHARD))
        _row(self.shards[day, TOTALS_SHARD].tenants.setdefault(ALL_TENANTS, {}), model).add(sums)
        if tenant is None:
            return
        key = (day, shard_of(tenant))
        shard = self.shards[key]
        self.changed_shards.add(key)
        if model not in shard.tenants.get(tenant, ()):
            if self._rows >= _MAX_ROWS:
                shard.is_partial = True
                return
            self._rows += 1
        _row(shard.tenants.setdefault(tenant, {}), model).add(sums)

    def forget_before(self, day: int, minute: int) -> None:
        """Drop the sums of earlier days and minutes."""
        for key in [key for key in self.shards if key[0] < day]:
            tenants = self.shards.pop(key).tenants
            self._rows -= sum(len(models) for tenant, models in tenants.items() if tenant != ALL_TENANTS)
            self.changed_shards.discard(key)
        for start in [start for start in self.minutes if start < minute]:
            del self.minutes[start]
            self.changed_minutes.discard(start)


def shard_of(tenant: str) -> int:
    """Return the number of the shard that has a tenant."""
    return crc32(tenant.encode()) % _SHARDS


def _row(rows: dict[str, Sums], name: str) -> Sums:
    if name not in rows:
        rows[name] = Sums()
    return rows[name]


def _count_request(sums: Sums, request: RequestLog) -> None:
    sums.requests += 1
    sums.cost_nanos += request.cost_nanos
    if request.attempts or request.held_seconds is not None:
        sums.sent += 1
    if request.outcome == "ok":
        if request.attempts:
            milliseconds = max(1, 1000 * (request.ended - request.arrived))
            bucket = round(_BUCKETS_PER_DOUBLING * math.log2(milliseconds))
            sums.latencies[bucket] = sums.latencies.get(bucket, 0) + 1
    elif request.outcome != "client_gone":
        _count_error(sums, request)
    if usage := request.usage:
        sums.prompt_tokens += usage.prompt
        sums.cached_tokens += usage.cache_read
        if request.public_prefix:
            sums.public_tokens += usage.cache_read
    if request.held_seconds is not None:
        sums.held += 1
        sums.held_seconds += request.held_seconds
        if request.overran:
            sums.overruns += 1


def _count_error(sums: Sums, request: RequestLog) -> None:
    if request.outcome in _FAILURES or any(map(_has_failed, request.attempts[-1:])):
        sums.failed += 1
    else:
        sums.refused += 1
    sums.last_error = ": ".join(filter(None, [request.outcome, request.cause or request.limit]))
    sums.last_error_at = request.ended


def _count_attempt(sums: Sums, attempt: Attempt) -> None:
    sums.requests += 1
    if _has_failed(attempt):
        sums.failed += 1
        sums.last_error = attempt.cause or str(attempt.error)
        sums.last_error_at = attempt.ended


def _has_failed(attempt: Attempt) -> bool:
    return attempt.error is not None and attempt.error not in _CLIENTS_FAULTS
