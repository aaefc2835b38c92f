"""Working out what a batch is charged, and entering that in the ledger exactly once."""

from decimal import Decimal

from cachewall.config.settings import Prices, Settings
from cachewall.proxy.accounting import cost_in_nanos
from cachewall.proxy.files.results import ModelUse
from cachewall.state.file_records import BatchCharge, BatchContent, BatchRecord, ModelCharge, ModelShare
from cachewall.state.records import Batch, Counts, RequestRecord, Tally, TallyKey, UsageKey, day_of
from cachewall.state.state import State

_NO_PRICES = Prices(input=Decimal(0))


def most_tokens_and_nanos(content: BatchContent, settings: Settings) -> tuple[int, int]:
    """Estimate what a batch's budgets would be charged if each line generated all that it asks for."""
    tokens = 0
    nanos = 0
    for model, share in content.models.items():
        prices = _prices_of(model, settings)
        tokens += share.prompt_tokens + share.output_tokens
        full_nanos = prices.uncached_nanos(share.prompt_tokens, share.output_tokens) + prices.unit_nanos(*share.units)
        nanos += _at_batch_price(full_nanos, prices)
    return tokens, nanos


def charges_of(content: BatchContent, use_by_model: dict[str, ModelUse], settings: Settings) -> dict[str, ModelCharge]:
    """Return the charge for each model's results."""
    return {
        model: _charge_for(share, use_by_model[model], _prices_of(model, settings), show_cache=content.show_cache)
        for model, share in content.models.items()
    }


def unknown_use(content: BatchContent) -> dict[str, ModelUse]:
    """Return the use of a batch whose results cannot be had. Each line counts as answered, by its estimate."""
    return {
        model: ModelUse(answered=share.lines, uncounted=share.lines, units=share.units)
        for model, share in content.models.items()
    }


async def enter_in_ledger(state: State, record: BatchRecord, charge: BatchCharge, replica: str) -> None:
    """Write a charge as the totals of a writer that is the batch's own, so that writing it again adds nothing."""
    tenant = record.content.tenant
    day = day_of(charge.at)
    entry = Batch(f"batch-{record.id}", 0, totals=[], records=[], tallies=[])
    for number, (model, each) in enumerate(charge.models.items()):
        entry.totals.append((UsageKey(day, tenant, model), each.counts))
        tally = Tally(each.counts, each.budget_nanos, charge.at, each.units)
        entry.tallies.append((TallyKey(day, tenant, model, "key", record.key_label, record.content.protection), tally))
        entry.tallies.extend((TallyKey(day, tenant, model, "tag", tag), tally) for tag in set(record.tags))
        request_id = f"{record.id}-{number}" if number else record.id
        entry.records.append(
            RequestRecord(request_id, tenant, model, [replica], record.created, None, charge.at, 200, "ok", each.counts)
        )
    await state.store.write_ledger(entry, state.ledger.keep)


def count_in_local_limits(state: State, record: BatchRecord, charge: BatchCharge) -> None:
    """Charge the budgets that a gateway without Redis keeps in memory. Redis charges its own with the ledger."""
    if state.limiter.shared:
        state.limiter.shared.end_allowance(record.content.tenant)
        return
    day = day_of(charge.at)
    for model, each in charge.models.items():
        state.limiter.load_usage({UsageKey(day, record.content.tenant, model): each.counts})
        state.limiter.load_costs({(day, record.content.tenant): each.budget_nanos})


def _charge_for(share: ModelShare, use: ModelUse, prices: Prices, *, show_cache: bool) -> ModelCharge:
    usage = use.usage
    estimated_tokens = share.prompt_tokens * min(use.uncounted, share.lines) // share.lines
    estimated_nanos = _at_batch_price(prices.uncached_nanos(estimated_tokens, 0), prices)
    unit_nanos = prices.unit_nanos(*use.units)
    true_nanos = _at_batch_price(cost_in_nanos(usage, prices) + unit_nanos, prices)
    uncached_nanos = _at_batch_price(prices.uncached_nanos(usage.prompt, usage.output) + unit_nanos, prices)
    counts = Counts(
        requests=share.lines,
        failed_requests=max(0, share.lines - use.answered),
        uncached_tokens=usage.uncached,
        cache_read_tokens=usage.cache_read,
        cache_write_tokens=usage.cache_write,
        cache_write_long_tokens=usage.cache_write_long,
        output_tokens=usage.output,
        estimated_tokens=estimated_tokens,
        quota_tokens=usage.prompt + usage.output + estimated_tokens,
        cost_nanos=true_nanos,
        estimated_cost_nanos=estimated_nanos,
    )
    return ModelCharge(counts, estimated_nanos + (true_nanos if show_cache else uncached_nanos), use.units)


def _prices_of(model: str, settings: Settings) -> Prices:
    if model not in settings.models:
        return _NO_PRICES
    return settings.models[model].prices or _NO_PRICES


def _at_batch_price(nanos: int, prices: Prices) -> int:
    return nanos * prices.batch_percent // 100
