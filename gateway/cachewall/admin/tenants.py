"""Each tenant's level of isolation on each model, for the console and the metrics."""

import asyncio
from collections import Counter
from collections.abc import Iterable

from cachewall.config.policy import Policy
from cachewall.dialects.json_values import Json
from cachewall.isolation.report import LEVELS, Level, level_of, report_of
from cachewall.proxy.gateway import Gateway

GaugeReadings = list[tuple[float, dict[str, str]]]  # values with their labels

_TENANTS_PER_LOOP_TURN = 200


async def levels_by_model(gateway: Gateway) -> dict[str, dict[str, Level]]:
    """Return the levels by tenant and model.

    Tenants that agree in policy and in what they send have the same level, so it is worked out once for them all.
    """
    snapshot = gateway.snapshot
    isolation = gateway.isolation
    levels: dict[str, dict[str, Level]] = {}
    cache: dict[object, Level] = {}
    for tenant, policy in snapshot.config.policies.items():
        levels[tenant] = {}
        for model in snapshot.models_of(policy):
            route = snapshot.route(policy, model)
            cache_key = (
                model,
                route.owner,
                policy.cache,
                policy.timing,
                isolation.forms_in_use.of_tenant(tenant, model),
            )
            if cache_key not in cache:
                cache[cache_key] = level_of(policy, route, isolation, snapshot.group_of(policy))
            levels[tenant][model] = cache[cache_key]
        if len(levels) % _TENANTS_PER_LOOP_TURN == 0:
            await asyncio.sleep(0)
    return levels


def worst_levels(levels: dict[str, dict[str, Level]]) -> dict[str, Level]:
    """Return each tenant's level on its worst model, with the worst tenants first."""
    worst: dict[str, Level] = {}
    for tenant, by_model in levels.items():
        worst[tenant] = worst_level(by_model.values())
    tenants = sorted(worst, key=lambda tenant: (LEVELS.index(worst[tenant]), tenant))
    return {tenant: worst[tenant] for tenant in tenants}


def worst_level(levels: Iterable[Level]) -> Level:
    """Return the worst of a tenant's levels. One that has no model is apart."""
    return min(levels, key=LEVELS.index, default="apart")


def count_by_level(levels: Iterable[Level]) -> dict[str, int]:
    """Count the tenants at each level, even where there are none."""
    counts = Counter(levels)
    return {level: counts[level] for level in LEVELS}


def model_reports(gateway: Gateway, policy: Policy) -> dict[str, Json]:
    """Return a tenant's row of the console: the report on each of its models."""
    snapshot = gateway.snapshot
    return {
        model: report_of(policy, snapshot.route(policy, model), gateway.isolation, snapshot.group_of(policy))
        for model in snapshot.models_of(policy)
    }


class LevelGauge:
    """Keeps a copy of the levels for the metrics, which are read on another thread."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._levels: dict[str, dict[str, Level]] = {}

    async def refresh(self) -> None:
        """Work out the levels again."""
        self._levels = await levels_by_model(self._gateway)

    def readings(self) -> GaugeReadings:
        """Return a 1 for each tenant and model, with its level as a label."""
        readings: GaugeReadings = []
        for tenant, by_model in self._levels.items():
            for model, level in by_model.items():
                readings.append((1, {"tenant": tenant, "model": model, "level": level}))
        return readings
