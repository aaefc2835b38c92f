"""The ledger's sums as tables: by model, by key, user or tag, or in the units that are not tokens."""

import math
from collections import defaultdict
from decimal import Decimal
from typing import Literal, NamedTuple

from cachewall.config.problems import UsageError
from cachewall.dialects.usage import Units
from cachewall.reports.rows import Table
from cachewall.reports.times import Window
from cachewall.state.records import Counts, RequestRecord, Tally, TallyKey, UsageKey, day_of
from cachewall.state.store import Store

Grouping = Literal["key", "user", "tag", "unit"]

COUNT_COLUMNS = [name.removesuffix("_nanos") for name in Counts._fields]

_NO_LABEL = "(none)"


class UsageFilter(NamedTuple):
    """Which part of the ledger to show. A tenant or a model of None means all."""

    window: Window
    tenant: str | None
    model: str | None

    def matches(self, row: UsageKey | TallyKey | RequestRecord) -> bool:
        """Return whether a row is of the tenant and the model."""
        return self.tenant in (None, row.tenant) and self.model in (None, row.model)


class LedgerPart(NamedTuple):
    """What has been read for one table."""

    usage: dict[UsageKey, Counts]
    tallies: dict[TallyKey, Tally]


async def read_ledger(
    store: Store, usage_filter: UsageFilter, *, with_tallies: bool, most_rows: float = math.inf
) -> LedgerPart:
    """Read the sums of a window, a day at a time, so that other work with the store goes on meanwhile.

    A day's tallies are read first, so that they count no request that its usage lacks. Raises `UsageError`.
    """
    window, tenant, _ = usage_filter
    ledger = LedgerPart({}, {})
    for day in await store.usage_days():
        if not day_of(window.since) <= day <= day_of(window.until):
            continue
        if with_tallies:
            ledger.tallies.update(await store.tallies([day], tenant))
        ledger.usage.update(await store.usage(day, day, tenant))
        if len(ledger.usage) + len(ledger.tallies) > most_rows:
            raise UsageError(f"there are over {most_rows} rows; ask for fewer days or one tenant, or use the command")
    return ledger


def usage_table(ledger: LedgerPart, usage_filter: UsageFilter, by: Grouping | None) -> Table:
    """Return a row for each day, tenant and model or, with `by`, for each label of those."""
    usage = {key: counts for key, counts in ledger.usage.items() if usage_filter.matches(key)}
    if by is None:
        rows = [[*key, *count_cells(counts).values()] for key, counts in sorted(usage.items())]
        return Table("usage", [*UsageKey._fields, *COUNT_COLUMNS], rows)
    if by == "unit":
        return _units_table(ledger, usage_filter)

    sums: dict[UsageKey, dict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))
    for key, tally in ledger.tallies.items():
        if key.by == by and usage_filter.matches(key):
            by_label = sums[UsageKey(key.day, key.tenant, key.model)]
            by_label[key.label] = by_label[key.label].plus(tally)
    rows = []
    for usage_key in sorted(usage.keys() | sums.keys()):
        rest = usage.get(usage_key, Counts())
        for label, tally in sorted(sums[usage_key].items()):
            rows.append([*usage_key, label, *count_cells(tally.counts).values(), in_currency(tally.budget_nanos)])
            rest = Counts._make(map(int.__sub__, rest, tally.counts))
        if by != "tag" and rest.requests > 0:  # Tags overlap, so there the rest is not known.
            rows.append([*usage_key, _NO_LABEL, *count_cells(rest).values(), None])
    return Table("usage", [*UsageKey._fields, by, *COUNT_COLUMNS, "budget_cost"], rows)


def _units_table(ledger: LedgerPart, usage_filter: UsageFilter) -> Table:
    sums: dict[UsageKey, Units] = defaultdict(Units)
    for key, tally in ledger.tallies.items():
        if key.by == "key" and any(tally.units) and usage_filter.matches(key):
            usage_key = UsageKey(key.day, key.tenant, key.model)
            sums[usage_key] = sums[usage_key].plus(tally.units)
    rows: list[list[object]] = [[*key, *units] for key, units in sorted(sums.items())]
    return Table("usage", [*UsageKey._fields, *Units._fields], rows)


def count_cells(counts: Counts) -> dict[str, object]:
    """Return the counts by column, with costs in whole units of the currency."""
    cells: dict[str, object] = {}
    for name, value in counts._asdict().items():
        if name.endswith("_nanos"):
            cells[name.removesuffix("_nanos")] = in_currency(value)
        else:
            cells[name] = value
    return cells


def in_currency(nanos: int) -> Decimal:
    """Convert billionths of the currency to whole units, exactly."""
    return Decimal(nanos).scaleb(-9).normalize()
