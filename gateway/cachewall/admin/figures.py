"""The whole deployment's traffic, summed over its processes."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

from cachewall.state.exposure import HitTotals
from cachewall.state.traffic import StoredTraffic
from cachewall.telemetry.traffic import ALL_TENANTS, TOTALS_SHARD, Sums, SumsByTenant, shard_of

RECENT_MINUTES = 5


class Figures:
    """Today's sums, and those of the last two hours by the minute. Its sums are worked out when they are first read.

    `stored` is None if the store could not be read. Then nothing is known.
    """

    def __init__(self, stored: StoredTraffic | None, hits: Mapping[str, HitTotals]) -> None:
        self.is_known = stored is not None
        self.hits = hits  # today's, by model
        self._stored = stored or StoredTraffic({}, {})

    @cached_property
    def by_model(self) -> dict[str, Sums]:
        """Today's sums for each model. Requests that reached none are under an empty name."""
        by_tenant, _ = self._read_shards({TOTALS_SHARD}, [ALL_TENANTS])
        return by_tenant.get(ALL_TENANTS, {})

    def of_tenants(self, tenants: Collection[str]) -> dict[str, dict[str, Sums] | None]:
        """Return today's sums of these tenants by model, with None where they are not known."""
        sums, partial_shards = self._read_shards(set(map(shard_of, tenants)), tenants)
        by_tenant: dict[str, dict[str, Sums] | None] = dict.fromkeys(tenants)
        for tenant in tenants:
            if self.is_known and shard_of(tenant) not in partial_shards:
                by_tenant[tenant] = sums.get(tenant, {})
        return by_tenant

    def busiest_tenants(self, model: str, most: int) -> dict[str, Sums]:
        """Return today's sums on a model of the tenants with the most requests."""
        requests: dict[str, int] = defaultdict(int)
        for number, shard in self._stored.todays_shards():
            for tenant, models in shard.tenants.items():
                if number != TOTALS_SHARD and model in models:
                    requests[tenant] += models[model].requests
        busiest = sorted(requests, key=lambda tenant: (-requests[tenant], tenant))[:most]
        return {tenant: models[model] for tenant, models in self.of_tenants(busiest).items() if models}

    @cached_property
    def minutes(self) -> dict[str, dict[int, Sums]]:
        """The sums by model, and then by the start of each minute that had requests."""
        by_model: dict[str, dict[int, Sums]] = defaultdict(lambda: defaultdict(Sums))
        for start, minutes in self._stored.recent_minutes().items():
            for minute in minutes:
                for model, sums in minute.models.items():
                    by_model[model][start].add(sums)
        return dict(by_model)

    @cached_property
    def recent_by_replica(self) -> dict[str, Sums]:
        """The attempts on each replica in the last few minutes."""
        by_replica: dict[str, Sums] = defaultdict(Sums)
        for minutes in self._stored.recent_minutes(RECENT_MINUTES).values():
            for minute in minutes:
                for replica, sums in minute.replicas.items():
                    by_replica[replica].add(sums)
        return dict(by_replica)

    def recent(self, model: str) -> Sums:
        """Return a model's sums over the last few minutes."""
        since = time.time() - 60 * RECENT_MINUTES
        return total(sums for start, sums in self.minutes.get(model, {}).items() if start > since)

    def _read_shards(self, numbers: set[int], tenants: Collection[str]) -> tuple[SumsByTenant, set[int]]:
        """Return the sums of some tenants in these shards, and the numbers of the shards that are not whole."""
        by_tenant: SumsByTenant = {}
        partial_shards = set()
        for number, shard in self._stored.todays_shards(numbers):
            if shard.is_partial:
                partial_shards.add(number)
            for tenant in shard.tenants.keys() & tenants:
                for model, sums in shard.tenants[tenant].items():
                    by_tenant.setdefault(tenant, {}).setdefault(model, Sums()).add(sums)
        return by_tenant, partial_shards


def total(parts: Iterable[Sums]) -> Sums:
    """Add sums up."""
    sums = Sums()
    for part in parts:
        sums.add(part)
    return sums
