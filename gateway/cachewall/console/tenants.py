"""Whether each tenant is apart from the others, model by model."""

import asyncio
from collections import Counter
from typing import Any

from cachewall.config.policy import Policy
from cachewall.isolation.report import LEVELS, Level, level_of, report_of
from cachewall.proxy.gateway import Gateway

Json = dict[str, Any]

_TENANTS_A_TURN = 200


async def levels_by_model(gateway: Gateway) -> dict[str, dict[str, Level]]:
    """By tenant and model. Tenants that agree in policy and in what they send are worked out once."""
    rules, isolation = gateway.rules, gateway.isolation
    found: dict[str, dict[str, Level]] = {}
    known: dict[object, Level] = {}
    for tenant, policy in rules.config.policies.items():
        found[tenant] = {}
        for model in rules.models_of(policy):
            route = rules.route(policy, model)
            alike = model, route.owner, policy.cache, policy.timing, isolation.use.of_tenant(tenant, model)
            if alike not in known:
                known[alike] = level_of(policy, route, isolation, rules.group_of(policy))
            found[tenant][model] = known[alike]
        if len(found) % _TENANTS_A_TURN == 0:
            await asyncio.sleep(0)
    return found


async def levels(gateway: Gateway) -> dict[str, Level]:
    """Each tenant's on its worst model, worst first."""
    found: dict[str, Level] = {
        tenant: min(by_model.values(), key=LEVELS.index, default="apart")
        for tenant, by_model in (await levels_by_model(gateway)).items()
    }
    return dict(sorted(found.items(), key=lambda item: (LEVELS.index(item[1]), item[0])))


def tally(found: dict[str, Level]) -> dict[str, int]:
    counts = Counter(found.values())
    return {level: counts[level] for level in LEVELS}


def cells(gateway: Gateway, policy: Policy) -> dict[str, Json]:
    rules = gateway.rules
    return {
        name: report_of(policy, rules.route(policy, name), gateway.isolation, rules.group_of(policy))
        for name in rules.models_of(policy)
    }


class LevelGauge:
    """The levels for the metrics, which are read on another thread and so get a copy."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._levels: dict[str, dict[str, Level]] = {}

    async def refresh(self) -> None:
        self._levels = await levels_by_model(self._gateway)

    def readings(self) -> list[tuple[float, dict[str, str]]]:
        return [
            (1, {"tenant": tenant, "model": model, "level": level})
            for tenant, by_model in self._levels.items()
            for model, level in by_model.items()
        ]
