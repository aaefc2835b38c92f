"""`cachewall usage`."""

import asyncio
from contextlib import aclosing
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from cachewall.cli.output import Format, print_rows
from cachewall.cli.times import Window, iso
from cachewall.config.load import load_settings
from cachewall.config.settings import Settings
from cachewall.state.records import Account, Counts, RequestRecord, day_of
from cachewall.state.state import open_store

_SUMS = [name.removesuffix("_nanos") for name in Counts._fields]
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
]


class Query(NamedTuple):
    window: Window
    tenant: str | None
    model: str | None

    def matches(self, row: Account | RequestRecord) -> bool:
        return self.tenant in (None, row.tenant) and self.model in (None, row.model)


def run_usage(path: Path, query: Query, output: Format, *, per_request: bool) -> None:
    settings = load_settings(path)
    if per_request:
        rows = [
            _request_row(record)
            for record in asyncio.run(read_requests(settings, query.window))
            if query.matches(record)
        ]
        print_rows("requests", [*_REQUEST_COLUMNS, "partial", *_SUMS[3:]], rows, output)
        return
    usage = {
        key: sums
        for key, sums in sorted(asyncio.run(_read_usage(settings, query.window)).items())
        if query.matches(key)
    }
    rows = [[*account, *_shown(counts)] for account, counts in usage.items()]
    if output == "table" and len(rows) > 1:
        rows.append(["total", "", "", *_shown(Counts(*map(sum, zip(*usage.values(), strict=True))))])
    columns = [name.removesuffix("_tokens").removesuffix("_requests") for name in _SUMS] if output == "table" else _SUMS
    print_rows("usage", [*Account._fields, *columns], rows, output)


async def read_requests(settings: Settings, window: Window) -> list[RequestRecord]:
    async with aclosing(open_store(settings)) as store:
        await store.connect()
        oldest = datetime.now(UTC).timestamp() - settings.ledger.keep_requests_days * 86400
        return await store.requests(max(window.since, oldest), window.until)


async def _read_usage(settings: Settings, window: Window) -> dict[Account, Counts]:
    async with aclosing(open_store(settings)) as store:
        await store.connect()
        return await store.usage(day_of(window.since), day_of(window.until))


def _request_row(record: RequestRecord) -> list[object]:
    replica, times = record.replicas[-1] if record.replicas else None, (record.started, record.first_byte, record.ended)
    head = [record.id, record.tenant, record.model, replica, len(record.replicas), *map(iso, times)]
    return [*head, record.status, record.outcome, bool(record.counts.partial_requests), *_shown(record.counts)[3:]]


def _shown(counts: Counts) -> list[object]:
    return [
        Decimal(total).scaleb(-9).normalize() if name.endswith("_nanos") else total
        for name, total in counts._asdict().items()
    ]
