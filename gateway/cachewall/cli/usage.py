"""`cachewall usage`: printing the ledger, by day or by request."""

import asyncio
import time
from functools import reduce
from pathlib import Path

from cachewall.cli.output import Format, print_rows
from cachewall.config.load import load_settings
from cachewall.config.settings import Settings
from cachewall.reports.times import Window, iso
from cachewall.reports.usage import (
    COUNT_COLUMNS,
    Grouping,
    LedgerPart,
    UsageFilter,
    count_cells,
    read_ledger,
    usage_table,
)
from cachewall.state.records import Counts, RequestRecord
from cachewall.state.state import connected_store
from cachewall.state.store import Store

_DAY_S = 86400
_TOKEN_AND_COST_COLUMNS = [name for name in COUNT_COLUMNS if not name.endswith("requests")]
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


def list_usage(path: Path, usage_filter: UsageFilter, by: Grouping | None, output: Format) -> None:
    """Print the sums. A table has shorter headings, and ends with the total unless its rows overlap."""
    ledger = asyncio.run(_read_ledger(load_settings(path), usage_filter, by))
    name, columns, rows = usage_table(ledger, usage_filter, by)
    if output == "table":
        if len(rows) > 1 and by not in ("tag", "unit"):
            matching = (counts for key, counts in ledger.usage.items() if usage_filter.matches(key))
            total = {"day": "total", **count_cells(reduce(Counts.plus, matching, Counts()))}
            rows = [*rows, [total.get(column) for column in columns]]
        columns = [column.removesuffix("_tokens").removesuffix("_requests") for column in columns]
    print_rows(name, columns, rows, output)


def list_requests(path: Path, usage_filter: UsageFilter, output: Format) -> None:
    """Print a row for each request."""
    records = asyncio.run(_read_requests(load_settings(path), usage_filter.window))
    rows = [_request_row(record) for record in records if usage_filter.matches(record)]
    print_rows("requests", _REQUEST_COLUMNS, rows, output)


async def kept_requests(store: Store, settings: Settings, window: Window) -> list[RequestRecord]:
    """Read the records of a window. Those older than the settings keep are left out, even if they are still stored."""
    oldest = time.time() - settings.ledger.keep_requests_days * _DAY_S
    return await store.requests(max(window.since, oldest), window.until)


async def _read_requests(settings: Settings, window: Window) -> list[RequestRecord]:
    async with connected_store(settings) as store:
        return await kept_requests(store, settings, window)


async def _read_ledger(settings: Settings, usage_filter: UsageFilter, by: Grouping | None) -> LedgerPart:
    async with connected_store(settings) as store:
        return await read_ledger(store, usage_filter, with_tallies=by is not None)


def _request_row(record: RequestRecord) -> list[object]:
    cells = count_cells(record.counts)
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
