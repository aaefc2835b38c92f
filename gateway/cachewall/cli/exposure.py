"""`cachewall exposure`: how much of the cache crossed between tenants, and what keeping them apart would cost."""

import asyncio
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

from cachewall.cli.output import print_json, print_line, print_table
from cachewall.config.load import load_settings
from cachewall.config.settings import Prices, Settings
from cachewall.dialects.json_values import Json
from cachewall.isolation.openings import LEAST_TENANTS, CommonPrefix, common_prefixes
from cachewall.reports.times import Window
from cachewall.state.exposure import HitTotals, read_openings, read_totals
from cachewall.state.records import Counts, day_of
from cachewall.state.state import connected_store

_MAX_PREFIXES = 20
_NAMED_TENANTS = 3


def run_exposure(path: Path, window: Window, *, as_json: bool) -> None:
    """Print a report for each model that was used in the days of the window."""
    models = asyncio.run(_read_models(load_settings(path), day_of(window.since), day_of(window.until)))
    if as_json:
        print_json({"models": models})
    elif not models:
        print("No usage recorded.")
    else:
        for model in models:
            _print_model(model)


async def _read_models(settings: Settings, first_day: str, last_day: str) -> list[Json]:
    async with connected_store(settings) as store:
        usage = await store.usage(first_day, last_day)
        totals = await read_totals(store, first_day, last_day)
        openings = await read_openings(store, first_day)

    counts_by_model: dict[str, Counts] = defaultdict(Counts)
    for key, counts in usage.items():
        counts_by_model[key.model] = counts_by_model[key.model].plus(counts)
    reports = []
    for model, counts in sorted(counts_by_model.items()):
        prices = settings.models[model].prices if model in settings.models else None
        prefixes = common_prefixes(openings.get(model, []))[:_MAX_PREFIXES]
        reports.append(_report(model, counts, totals.get(model, HitTotals()), prefixes, prices))
    return reports


def _report(model: str, counts: Counts, totals: HitTotals, prefixes: list[CommonPrefix], prices: Prices | None) -> Json:
    written_tokens = counts.cache_write_tokens + counts.cache_write_long_tokens
    return {
        "model": model,
        "prompt_tokens": counts.uncached_tokens + counts.cache_read_tokens + written_tokens,
        "cached_tokens": counts.cache_read_tokens,
        "unexplained_tokens": totals.unexplained_tokens,
        "unjudged_tokens": totals.unjudged_tokens,
        "isolation_cost": _cost_of_missing(totals.unexplained_tokens, prices),
        "common_prefixes": [
            {
                "digest": prefix.digest,
                "tokens": prefix.tokens,
                "tenants": len(prefix.tenants),
                "saving": _cost_of_missing(prefix.tokens * (len(prefix.tenants) - 1), prices),
                "characters": prefix.characters,
                "role": prefix.role,
                "has_tools": prefix.has_tools,
                "some_tenants": prefix.tenants[:_NAMED_TENANTS],
            }
            for prefix in prefixes
        ],
    }


def _cost_of_missing(tokens: int, prices: Prices | None) -> Decimal | None:
    return prices.cost_of_missing(tokens) if prices else None


def _print_model(report: Json) -> None:
    prompt_tokens = max(1, report["prompt_tokens"])

    def row(label: str, tokens: int) -> tuple[str, str, str]:
        return label, f"{tokens:,}", f"{tokens / prompt_tokens:.1%}"

    rows = [
        row("prompt tokens", report["prompt_tokens"]),
        row("read from the cache", report["cached_tokens"]),
        row("of those, not the tenant's own", report["unexplained_tokens"]),
    ]
    if report["unjudged_tokens"]:
        rows.append(row("of those, not judged", report["unjudged_tokens"]))
    rows.append(("keeping tenants apart would cost", _format_cost(report["isolation_cost"]), ""))
    print_line(f"model {report['model']}")
    print_table(rows, indent="  ", right=(1, 2))

    if not report["common_prefixes"]:
        print(f"  No leading text is sent by {LEAST_TENANTS} tenants or more.\n")
        return
    print(
        "  Leading texts that several tenants send, and what declaring one saves each time that their caches are cold:"
    )
    columns = ("digest", "role", "characters", "tokens", "tenants", "saving", "with tools", "sent by")
    print_table([columns, *map(_prefix_row, report["common_prefixes"])], indent="    ", right=(2, 3, 4, 5))
    print()


def _prefix_row(prefix: Json) -> list[str]:
    sizes = [f"{prefix[name]:,}" for name in ("characters", "tokens", "tenants")]
    senders = ", ".join(prefix["some_tenants"]) + (", ..." if prefix["tenants"] > _NAMED_TENANTS else "")
    has_tools = "yes" if prefix["has_tools"] else "no"
    return [prefix["digest"], prefix["role"], *sizes, _format_cost(prefix["saving"]), has_tools, senders]


def _format_cost(cost: Decimal | None) -> str:
    if cost is None:
        return "(no prices)"
    return f"{cost:,.4f}"
