"""Working out a finished request's row in the ledger: its true tokens and cost, and what its tenant is charged."""

import time
from decimal import Decimal

from msgspec import Struct

from cachewall.config.settings import Prices
from cachewall.dialects.usage import NO_UNITS, Units, Usage
from cachewall.proxy.downstream import Downstream
from cachewall.state.quota import Reservation
from cachewall.state.records import Counts, RequestRecord


class _LostReplyCharge(Struct, frozen=True):
    """The tokens of a reply that was generated and could not be passed on."""

    prompt_tokens: int
    output_tokens: int
    estimated_input: int  # that the upstream did not count
    estimated_output: int


class LedgerEntry(Struct, frozen=True):
    """What the ledger keeps of one request."""

    record: RequestRecord
    budget_nanos: int  # what its tenant's budgets are charged
    units: Units


def ledger_entry(client: Downstream, reservation: Reservation, status: int | None) -> LedgerEntry:
    """Return the ledger's entry for a request, and note the cost in the request's log."""
    log = client.log
    counts, budget_nanos = _counts(client, reservation)
    units = _units(client, counts)
    if units is not NO_UNITS and (prices := client.snapshot.settings.models[log.model or ""].prices):
        unit_nanos = prices.unit_nanos(*units)
        counts = counts._replace(cost_nanos=counts.cost_nanos + unit_nanos)
        budget_nanos += unit_nanos
    log.cost_nanos = counts.cost_nanos
    record = RequestRecord(
        id=log.id,
        tenant=reservation.tenant,
        model=log.model or "",
        replicas=[attempt.replica for attempt in log.attempts],
        started=log.arrived,
        first_byte=log.first_byte,
        ended=time.time(),
        status=status,
        outcome=log.outcome,
        counts=counts,
    )
    return LedgerEntry(record, budget_nanos, units)


def _units(client: Downstream, counts: Counts) -> Units:
    """Return what the upstream reported beside tokens or, if the reply was cut short or did not say, what was asked."""
    attempts = client.log.attempts
    if not attempts or (counts.failed_requests and attempts[-1].lost_output_tokens is None):
        return NO_UNITS
    reported = attempts[-1].units
    if reported is None or counts.partial_requests:
        return client.units
    return reported


def _counts(client: Downstream, reservation: Reservation) -> tuple[Counts, int]:
    """Return a request's counts, and the nanos that its tenant's budgets are charged.

    The operator's columns have what the upstreams reported, and estimates apart from that. The tenant's quota never
    depends on what was cached, nor on whether the upstream's count happened to arrive before the reply was cut short.
    Nor does the charge to its budgets in money, unless it is proven and is shown its hits.
    """
    log = client.log
    models = client.snapshot.settings.models
    is_complete = log.outcome == "ok"
    is_partial = not is_complete and (log.outcome == "client_gone" or client.has_output)

    cost_nanos = 0
    timeouts = 0
    last_usage = None
    for attempt in log.attempts:
        last_usage = attempt.usage
        if attempt.usage:
            cost_nanos += cost_in_nanos(attempt.usage, models[attempt.model].prices)
        if attempt.error == "timeout":
            timeouts += 1

    # An upstream that timed out has probably read the prompt, and may bill it.
    estimated_input = timeouts * reservation.prompt_tokens
    estimated_output = 0
    charged_prompt = 0
    charged_output = 0
    if is_complete and last_usage:
        charged_prompt = last_usage.prompt if client.own_prompt_tokens is None else client.own_prompt_tokens
        charged_output = last_usage.output
    elif (is_complete or is_partial) and client.dialect.runs_model:
        charged_prompt = reservation.prompt_tokens
        charged_output = client.output_tokens
        if last_usage:
            estimated_output = max(0, client.output_tokens - last_usage.output)
        else:
            estimated_input = max(estimated_input, reservation.prompt_tokens)
            estimated_output = client.output_tokens
    elif timeouts:
        charged_prompt = reservation.prompt_tokens

    prices = models[log.model or ""].prices
    quota_tokens = charged_prompt + charged_output
    if is_complete and last_usage and client.pays_true_cost:
        budget_nanos = cost_in_nanos(last_usage, prices)
    else:
        budget_nanos = _uncached_nanos(charged_prompt, charged_output, prices)

    if not is_partial:  # Else the charge would show whether a held reply had come by the time that its client left.
        for attempt in log.attempts:
            if attempt.lost_output_tokens is not None:
                charge = _lost_reply_charge(attempt.usage, attempt.lost_output_tokens, client, reservation)
                quota_tokens += charge.prompt_tokens + charge.output_tokens
                attempt_prices = models[attempt.model].prices
                budget_nanos += _uncached_nanos(charge.prompt_tokens, charge.output_tokens, attempt_prices)
                estimated_input += charge.estimated_input
                estimated_output += charge.estimated_output

    usage = log.usage or Usage()
    counts = Counts(
        requests=1,
        failed_requests=int(not is_complete and not is_partial),
        partial_requests=int(is_partial),
        uncached_tokens=usage.uncached,
        cache_read_tokens=usage.cache_read,
        cache_write_tokens=usage.cache_write,
        cache_write_long_tokens=usage.cache_write_long,
        output_tokens=usage.output,
        estimated_tokens=estimated_input + estimated_output,
        quota_tokens=quota_tokens,
        cost_nanos=cost_nanos,
        estimated_cost_nanos=_uncached_nanos(estimated_input, estimated_output, prices),
    )
    return counts, budget_nanos


def _lost_reply_charge(
    usage: Usage | None, estimated_output: int, client: Downstream, reservation: Reservation
) -> _LostReplyCharge:
    """Return the charge for a lost reply. `usage` is what it reported."""
    if usage is None:
        return _LostReplyCharge(
            reservation.prompt_tokens, estimated_output, reservation.prompt_tokens, estimated_output
        )
    shown_prompt = usage.prompt if client.own_prompt_tokens is None else client.own_prompt_tokens
    uncounted_output = max(0, estimated_output - usage.output)  # A stream may have counted only its start.
    return _LostReplyCharge(shown_prompt, usage.output + uncounted_output, 0, uncounted_output)


def _uncached_nanos(prompt_tokens: int, output_tokens: int, prices: Prices | None) -> int:
    return prices.uncached_nanos(prompt_tokens, output_tokens) if prices else 0


def cost_in_nanos(usage: Usage, prices: Prices | None) -> int:
    """Return the cost in billionths of the currency. Prices are for a million tokens."""
    if prices is None:
        return 0
    read_price = _price_or(prices.cache_read, prices.input)
    write_price = _price_or(prices.cache_write, prices.input)
    long_write_price = _price_or(prices.cache_write_long, write_price)
    micros = (
        usage.uncached * prices.input
        + usage.cache_read * read_price
        + usage.cache_write * write_price
        + usage.cache_write_long * long_write_price
        + usage.output * prices.output
    )
    return round(micros * 1000)


def _price_or(price: Decimal | None, default: Decimal) -> Decimal:
    return default if price is None else price
