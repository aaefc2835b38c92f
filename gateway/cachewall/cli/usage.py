"""`cachewall usage`: printing the ledger, by day or by request."""

import asyncio
import time
from contextlib import aclosing
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from cachewall.cli.output import Format, print_rows
from cachewall.cli.times import Window, iso
from cachewall.config.load import load_settings
from cachewall.config.settings import Settings
from cachewall.state.records import Counts, RequestRecord, UsageKey, day_of
from cachewall.state.state import open_store

_DAY_S = 86400
_COUNT_COLUMNS = [name.removesuffix("_nanos") for name in Counts._fields]
_TOKEN_AND_COST_COLUMNS = [name for name in _COUNT_COLUMNS if not name.endswith("requests")]
_REQUEST_COLUMNS = [
    "id",
    "tenant",
    "model",
    "replica",
    "attempts",
    "started",
    "first_byte",
    "ended",
    "status",
    "outcome",
    "partial",
    *_TOKEN_AND_COST_COLUMNS,
]


class UsageFilter(NamedTuple):
    """Which part of the ledger to show. A tenant or a model of None means all."""

    window: Window
    tenant: str | None
    model: str | None

    def matches(self, row: UsageKey | RequestRecord) -> bool:
        """Return whether a row is of the tenant and the model."""
        return self.tenant in (None, row.tenant) and self.model in (None, row.model)


def list_usage(path: Path, usage_filter: UsageFilter, output: Format) -> None:
    """Print a row for each day, tenant and model. A table has shorter headings, and ends with the total."""
    usage = asyncio.run(_read_usage(load_settings(path), usage_filter.window))
    rows = []
    total = Counts()
    for key, counts in sorted(usage.items()):
        if usage_filter.matches(key):
            rows.append([*key, *_count_cells(counts).values()])
            total = total.plus(counts)
    columns = _COUNT_COLUMNS
    if output == "table":
        columns = [name.removesuffix("_tokens").removesuffix("_requests") for name in columns]
        if len(rows) > 1:
            rows.append(["total", "", "", *_count_cells(total).values()])
    print_rows("usage", [*UsageKey._fields, *columns], rows, output)


def list_requests(path: Path, usage_filter: UsageFilter, output: Format) -> None:
    """Print a row for each request."""
    records = asyncio.run(read_requests(load_settings(path), usage_filter.window))
    rows = [_request_row(record) for record in records if usage_filter.matches(record)]
    print_rows("requests", _REQUEST_COLUMNS, rows, output)


async def read_requests(settings: Settings, window: Window) -> list[RequestRecord]:
    """Read the records of a window. Those older than the settings keep are left out, even if they are still stored."""
    async with aclosing(open_store(settings)) as store:
        await store.connect()
        oldest = time.time() - settings.ledger.keep_requests_days * _DAY_S
        return await store.requests(max(window.since, oldest), window.until)


async def _read_usage(settings: Settings, window: Window) -> dict[UsageKey, Counts]:
    async with aclosing(open_store(settings)) as store:
        await store.connect()
        return await store.usage(day_of(window.since), day_of(window.until))


def _request_row(record: RequestRecord) -> list[object]:
    cells = _count_cells(record.counts)
    return [
        record.id,
        record.tenant,
        record.model,
        record.replicas[-1] if record.replicas else None,
        len(record.replicas),
        iso(record.started),
        iso(record.first_byte),
        iso(record.ended),
        record.status,
        record.outcome,
        bool(record.counts.partial_requests),
        *(cells[name] for name in _TOKEN_AND_COST_COLUMNS),
    ]


def _count_cells(counts: Counts) -> dict[str, object]:
    """Return the counts by column, with costs in whole units of the currency."""
    cells: dict[str, object] = {}
    for name, value in counts._asdict().items():
        if name.endswith("_nanos"):
            cells[name.removesuffix("_nanos")] = Decimal(value).scaleb(-9).normalize()
        else:
            cells[name] = value
    return cells
