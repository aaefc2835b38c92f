"""Whether each tenant is apart from the others, model by model."""

import asyncio
from collections import Counter
from typing import Any, Literal

from cachewall.config.policy import Policy
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.posture import PartitionWall, partitions_of, walls_of
from cachewall.state.facts import key_of
from cachewall.upstreams.routes import Route

Json = dict[str, Any]
Level = Literal["exposed", "held", "apart"]

LEVELS: tuple[Level, ...] = ("exposed", "held", "apart")  # worst first


async def levels(gateway: Gateway) -> dict[str, Level]:
    """Each tenant's on its worst model, worst first. Tenants whose policies agree on that are worked out once."""
    found: dict[str, Level] = {}
    known: dict[object, Level] = {}
    for tenant, policy in gateway.rules.config.policies.items():
        alike = policy.models, policy.cache, policy.timing, (policy.credentials and tenant) or None
        if alike not in known:
            known[alike] = min(
                (cell["level"] for cell in cells(gateway, policy).values()), key=LEVELS.index, default="apart"
            )
            await asyncio.sleep(0)
        found[tenant] = known[alike]
    return dict(sorted(found.items(), key=lambda item: (LEVELS.index(item[1]), item[0])))


def tally(found: dict[str, Level]) -> dict[str, int]:
    counts = Counter(found.values())
    return {level: counts[level] for level in LEVELS}


def cells(gateway: Gateway, policy: Policy) -> dict[str, Json]:
    rules = gateway.rules
    return {name: _cell(gateway, policy, rules.route(policy, name)) for name in rules.models_of(policy)}


def _cell(gateway: Gateway, policy: Policy, route: Route) -> Json:
    """It is judged by the dialects in use; before any is, by the first that the upstream serves."""
    partitions = partitions_of(policy, route, gateway.assessor)
    served = [name for name, wall in partitions.items() if wall.verdict != "not served"] or list(partitions)
    used = [name for name in served if key_of(route.key, name, "plain") in gateway.facts.in_use] or served[:1]
    level, label, checked_at = min(
        ((*_judge(partitions[name]), partitions[name].checked_at) for name in used),
        key=lambda judged: LEVELS.index(judged[0]),
    )
    if not gateway.assessor.in_service(route):
        level, label, checked_at = "held", "no replica in service", None
    return {
        "level": level,
        "label": label,
        "checked_at": checked_at,
        "partition": {name: wall._asdict() for name, wall in partitions.items()},
        "walls": {name: wall._asdict() for name, wall in walls_of(policy, route, gateway.assessor).items()},
    }


def _judge(wall: PartitionWall) -> tuple[Level, str]:
    if wall.verdict in ("proven", "operator's word"):
        return "apart", f"{wall.state}, {wall.verdict}" + ", held" * wall.held
    what = "no partition" if wall.state == "none" else f"{wall.state} {wall.verdict}"
    return ("held", f"{what}, held") if wall.held else ("exposed", f"{what}, not held")
