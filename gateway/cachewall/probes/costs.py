"""What a day of probes costs on each upstream, for `check`."""

from decimal import Decimal
from typing import NamedTuple

from cachewall.probes import calibration, wall
from cachewall.probes.budget import daily_tokens
from cachewall.probes.calibrator import Calibrator
from cachewall.probes.prober import Prober

_SHAPES_IN_USE = 3
_HOSTED_DAYS = 7 * 0.8  # between renewals of a proof
_CANARY_TOKENS = 12 * 450  # of one run


class DayOfProbes(NamedTuple):
    probe_tokens_per_day: int  # the most
    first_day_tokens: int
    later_day_tokens: int
    # At the highest input price of its models, with no discount for hits. None if they have no prices.
    most_cost: Decimal | None
    first_day_cost: Decimal | None
    later_day_cost: Decimal | None


def day_of_probes(prober: Prober, upstream_name: str) -> DayOfProbes:
    """For the operator's account, if every model is used in one dialect with three shapes, and calibrated."""
    settings, calibrator = prober.gateway.rules.settings, Calibrator(prober)
    routes = [route for route in prober.routes() if route.upstream_name == upstream_name and not route.owner]
    first = later = 0
    for route in routes:
        means, replicas = calibrator.means(route, "generation", "calibration"), len(route.replicas)
        dialects = len(route.kind.dialects) if route.kind.self_hosted else 1
        proofs = replicas * dialects * _SHAPES_IN_USE * wall.proof_tokens(route.kind)
        canaries = replicas * _CANARY_TOKENS * (24 if route.kind.self_hosted else 24 / 7)
        first += round(proofs + canaries)
        later += round(canaries + (proofs if route.kind.self_hosted else proofs / _HOSTED_DAYS))
        if not route.deadlines:
            first += min(calibration.first_day_tokens(means), round(means.daily_tokens))
            later += calibration.trickle_tokens(means)
    most = daily_tokens(settings, upstream_name)
    tokens = most, min(first, most), min(later, most)
    prices = [
        model.prices.input for model in settings.models.values() if model.upstream == upstream_name and model.prices
    ]
    if not prices:
        return DayOfProbes(*tokens, None, None, None)
    most_cost, first_cost, later_cost = (round(count * max(prices) / 10**6, 2) for count in tokens)
    return DayOfProbes(*tokens, most_cost, first_cost, later_cost)
