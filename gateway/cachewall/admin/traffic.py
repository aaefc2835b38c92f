"""Traffic, spend and savings as plain data. What is not known is None."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal

from cachewall.admin.figures import Figures, total
from cachewall.dialects.json_values import Json
from cachewall.isolation.route_statuses import split_proof_key
from cachewall.proxy.gateway import Gateway
from cachewall.reports.usage import in_currency
from cachewall.state.exposure import read_totals
from cachewall.state.records import day_of
from cachewall.state.store import StoreError
from cachewall.telemetry.traffic import Sums

_READ_TIMEOUT_S = 2


async def read_figures(gateway: Gateway) -> Figures:
    """Read the figures from the store. If that cannot be done soon, none is known."""
    if gateway.state.ready and not gateway.state.failure:
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_READ_TIMEOUT_S):
                today = day_of(time.time())
                return Figures(await gateway.traffic_log.read(), await read_totals(gateway.state.store, today, today))
    return Figures(None, {})


class TrafficReport:
    """Turns sums into rows, knowing which models have prices and which report their cache hits."""

    def __init__(self, gateway: Gateway, figures: Figures) -> None:
        self.figures = figures
        snapshot = gateway.snapshot
        self._prices = {name: model.prices for name, model in snapshot.settings.models.items() if model.prices}
        proofs = gateway.probe_results.proofs
        counting_routes = {split_proof_key(key).route_key for key in proofs if proofs[key].verdict == "proven"}
        self._reporting_hits = {route.model for route in snapshot.shared_routes if route.key in counting_routes}
        self._reporting_hits |= {model for model, sums in figures.by_model.items() if sums.cached_tokens}

    def row(self, by_model: Mapping[str, Sums] | None) -> Json | None:
        """Sum up requests on one model or several."""
        if by_model is None or not self.figures.is_known:
            return None
        sums = total(by_model.values())
        reporting = total(each for model, each in by_model.items() if model in self._reporting_hits)
        used = [model for model, each in by_model.items() if each.prompt_tokens or each.cost_nanos or each.latencies]
        unpriced = [model for model in used if model not in self._prices]
        return {
            "requests": sums.requests,
            "sent": sums.sent,
            "failed": sums.failed,
            "refused": sums.refused,
            "median_seconds": sums.latency_s(0.5),
            "p95_seconds": sums.latency_s(0.95),
            "held": sums.held,
            "added_seconds": _ratio(sums.held_seconds, sums.held),
            "overruns": sums.overruns,
            "hit_rate": _ratio(reporting.cached_tokens, reporting.prompt_tokens),
            "cost": None if unpriced and unpriced == used else in_currency(sums.cost_nanos),
            "unpriced_models": unpriced,
            "last_error": sums.last_error or None,
            "last_error_at": sums.last_error_at or None,
        }

    def savings(self) -> Json | None:
        """Return what the caches have saved today, and what has crossed between tenants."""
        if not self.figures.is_known:
            return None
        by_model = self.figures.by_model
        cached = {model: sums.cached_tokens for model, sums in by_model.items()}
        public = {model: sums.public_tokens for model, sums in by_model.items()}
        reports_hits = not self._reporting_hits.isdisjoint(by_model)
        return {
            "cached_tokens": sum(cached.values()) if reports_hits else None,
            "saved": self._saved(cached) if reports_hits else None,
            "public_tokens": sum(public.values()),
            "public_saved": self._saved(public),
            "unexplained_tokens": sum(hits.unexplained_tokens for hits in self.figures.hits.values()),
        }

    def history(self) -> dict[str, list[Json]]:
        """Return each model's requests, hit rate and holds, minute by minute."""
        return {
            model: [self._minute_row(model, start, sums) for start, sums in minutes.items()]
            for model, minutes in self.figures.minutes.items()
            if model
        }

    def _minute_row(self, model: str, start: int, sums: Sums) -> Json:
        hit_rate = None
        if model in self._reporting_hits:
            hit_rate = _ratio(sums.cached_tokens, sums.prompt_tokens)
        return {
            "time": start,
            "requests": sums.requests,
            "failed": sums.failed,
            "hit_rate": hit_rate,
            "added_seconds": _ratio(sums.held_seconds, sums.held),
            "held": sums.held,
            "overruns": sums.overruns,
        }

    def _saved(self, tokens_by_model: Mapping[str, int]) -> Decimal | None:
        """Return how much less cached tokens cost than uncached ones, if each of their models has both prices."""
        saved = Decimal(0)
        for model, tokens in tokens_by_model.items():
            prices = self._prices.get(model)
            if prices and prices.cache_read is not None:
                saved += tokens * (prices.input - prices.cache_read) / 10**6
            elif tokens:
                return None
        return saved


def _ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None
