"""Admitting a request within its tenant's limits, and accounting for it however it ends."""

import math
import operator
import time
from collections.abc import Iterator, Mapping

from cachewall.config.settings import Model, Prices
from cachewall.dialects.base import Usage
from cachewall.proxy.exchange import Exchange
from cachewall.proxy.outbound import Outbound
from cachewall.state.quota import Claim, rate_headers
from cachewall.state.records import Counts, RequestRecord, day_of
from cachewall.state.state import State
from cachewall_wire.errors import ApiError


class Metered:
    """Leave the block before a reply's last bytes, so that a client that calls again at once finds its slot free."""

    def __init__(self, state: State, exchange: Exchange, outbound: Outbound) -> None:
        policy, day = exchange.caller.policy, day_of(exchange.arrived)
        self._state = state
        self._exchange = exchange
        self._claim = Claim(
            exchange.id, policy.tenant, policy.limits, day, outbound.estimated_tokens, outbound.output_tokens
        )

    async def __aenter__(self) -> None:
        exchange, claim = self._exchange, self._claim
        standing, refusal = await self._state.limiter.admit(claim)
        exchange.reply.headers.update(rate_headers(claim, standing, taken=refusal is None))
        if refusal:
            exchange.limit = refusal.limit
            wait = {"retry-after": str(max(1, math.ceil(refusal.wait_seconds)))}
            if claim.tokens > (claim.limits.tokens_per_minute or claim.tokens):
                wait["x-should-retry"] = "false"
            raise ApiError("rate_limit_exceeded", refusal.message, headers=wait)

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        exchange = self._exchange
        status: int | None = 200
        if error:
            exchange.note(error)
            status = exchange.reply.status or (error.status if isinstance(error, ApiError) else None)
        await self._state.settle(self._claim, _record(exchange, self._claim, status))


def _record(exchange: Exchange, claim: Claim, status: int | None) -> RequestRecord:
    model = exchange.model or ""
    counts = _counts(exchange, claim, exchange.rules.settings.models)
    exchange.cost_nanos = counts.cost_nanos
    replicas = [attempt.replica for attempt in exchange.attempts]
    times = exchange.arrived, exchange.first_byte, time.time()
    return RequestRecord(exchange.id, claim.tenant, model, replicas, *times, status, exchange.outcome, counts)


def _counts(exchange: Exchange, claim: Claim, models: Mapping[str, Model]) -> Counts:
    """The operator's columns have the truth. The tenant's quota never depends on what was cached, nor on whether
    the upstream's count happened to arrive before the reply was cut short."""
    attempts, complete = exchange.attempts, exchange.outcome == "ok"
    partial = not complete and (exchange.outcome == "client_gone" or exchange.first_byte is not None)
    last, timeouts, cost = attempts[-1].usage if attempts else None, 0, 0
    for attempt in attempts:
        timeouts += attempt.error == "timeout"
        cost += _cost(attempt.usage, models[attempt.model].prices) if attempt.usage else 0
    guessed_in, guessed_out, quota = timeouts * claim.prompt_tokens, 0, claim.prompt_tokens if timeouts else 0
    if complete and last:
        quota = (last.prompt if exchange.own_count is None else exchange.own_count) + last.output
    elif (complete or partial) and exchange.dialect.runs_model:
        quota = claim.prompt_tokens + exchange.released_tokens
        guessed_in = guessed_in or (0 if last else claim.prompt_tokens)
        guessed_out = max(0, exchange.released_tokens - (last.output if last else 0))
    guessed = guessed_in + guessed_out
    guessed_cost = guessed and _cost(Usage(guessed_in, output=guessed_out), models[exchange.model or ""].prices)
    outcomes = 1, int(not complete and not partial), int(partial)
    return Counts(*outcomes, *exchange.usage or Usage(), guessed, quota, cost, guessed_cost)


def _cost(usage: Usage, prices: Prices | None) -> int:
    """In billionths of the currency; prices are for a million tokens."""
    if prices is None:
        return 0
    read = prices.input if prices.cache_read is None else prices.cache_read
    write = prices.input if prices.cache_write is None else prices.cache_write
    write_long = write if prices.cache_write_long is None else prices.cache_write_long
    each: Iterator[float] = map(operator.mul, usage, (prices.input, read, write, write_long, prices.output))
    return round(sum(each) * 1000)
