"""Estimating what a day of probes costs on each upstream, for `check`."""

from decimal import Decimal
from typing import NamedTuple

from cachewall.config.settings import Settings
from cachewall.dialects.table import DIALECTS
from cachewall.probes import calibration, canary_probe, proof_probe
from cachewall.probes.budget import daily_tokens
from cachewall.probes.prober import Prober
from cachewall.upstreams.routes import Route

_SHAPES_IN_USE = 3
_DAYS_BETWEEN_HOSTED_PROOFS = 7 * 0.8
_TOKENS_PER_CANARY_RUN = canary_probe.REQUESTS_PER_ROUND * 450
_ENGINE_CANARY_RUNS_PER_DAY = 24
_HOSTED_CANARY_RUNS_PER_DAY = 24 / 7


class DayOfProbes(NamedTuple):
    """A day's probe tokens and their cost. The field names appear in the JSON of `cachewall check`."""

    probe_tokens_per_day: int  # the budget
    first_day_tokens: int
    later_day_tokens: int
    # At the highest input price of its models, with no discount for hits. None if they have no prices.
    most_cost: Decimal | None
    first_day_cost: Decimal | None
    later_day_cost: Decimal | None


class _RouteTokens(NamedTuple):
    first_day: int
    later_day: int


def day_of_probes(prober: Prober, upstream_name: str) -> DayOfProbes:
    """Estimate a day on the operator's account.

    It assumes that every model is calibrated, and is used in one dialect with three shapes.
    """
    settings = prober.gateway.snapshot.settings
    routes = [route for route in prober.routes() if route.upstream_name == upstream_name and not route.owner]
    estimates = [_estimate_tokens(prober, route) for route in routes]
    budget_tokens = daily_tokens(settings, upstream_name)
    first_day_tokens = min(budget_tokens, sum(estimate.first_day for estimate in estimates))
    later_day_tokens = min(budget_tokens, sum(estimate.later_day for estimate in estimates))
    price = _highest_input_price(settings, upstream_name)
    return DayOfProbes(
        probe_tokens_per_day=budget_tokens,
        first_day_tokens=first_day_tokens,
        later_day_tokens=later_day_tokens,
        most_cost=_cost(budget_tokens, price),
        first_day_cost=_cost(first_day_tokens, price),
        later_day_cost=_cost(later_day_tokens, price),
    )


def _estimate_tokens(prober: Prober, route: Route) -> _RouteTokens:
    replica_count = len(route.replicas)
    proof_tokens = replica_count * _SHAPES_IN_USE * proof_probe.proof_tokens(route.kind)
    if route.public_prefixes:
        public_shapes = 2 if any(prefix.tools for prefix in route.public_prefixes) else 1
        proof_tokens += replica_count * public_shapes * proof_probe.proof_tokens(route.kind, "public")
    canary_run_tokens = replica_count * _TOKENS_PER_CANARY_RUN
    if route.kind.self_hosted:  # Every dialect of an engine is proved, every day.
        proof_tokens *= sum(not DIALECTS[name].is_single_purpose for name in route.kind.dialects)
        first_day = proof_tokens + canary_run_tokens * _ENGINE_CANARY_RUNS_PER_DAY
        later_day = first_day
    else:
        canary_tokens = canary_run_tokens * _HOSTED_CANARY_RUNS_PER_DAY
        first_day = round(proof_tokens + canary_tokens)
        later_day = round(proof_tokens / _DAYS_BETWEEN_HOSTED_PROOFS + canary_tokens)
    if not route.deadlines:
        limits = prober.calibrator.limits(route, "generation", "calibration")
        first_day += min(calibration.first_day_tokens(limits), round(limits.daily_tokens))
        later_day += calibration.trickle_tokens(limits)
    return _RouteTokens(first_day, later_day)


def _highest_input_price(settings: Settings, upstream_name: str) -> Decimal | None:
    models = [model for model in settings.models.values() if model.upstream == upstream_name]
    return max((model.prices.input for model in models if model.prices), default=None)


def _cost(tokens: int, price_per_million: Decimal | None) -> Decimal | None:
    if price_per_million is None:
        return None
    return round(tokens * price_per_million / 10**6, 2)
