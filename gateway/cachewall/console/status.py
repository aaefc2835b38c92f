"""All that the console shows, as plain data."""

import asyncio
import time
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from cachewall.console.tenants import Json, cells, levels, tally
from cachewall.probes.budget import daily_tokens, spent_today
from cachewall.proxy.gateway import Gateway
from cachewall.state.facts import key_of
from cachewall.telemetry.history import MINUTES
from cachewall.upstreams.capacity import least
from cachewall.upstreams.fleet import Replica
from cachewall.upstreams.routes import Route

_MAX_INCIDENTS = 50
_MAX_REPLICAS = 200


class Query(NamedTuple):
    text: str = ""  # a part of a tenant's name, or a level
    offset: int = 0
    limit: int = 25


async def status_of(gateway: Gateway, query: Query) -> Json:
    found, wanted = await levels(gateway), query.text.strip().lower()
    names = [name for name, level in found.items() if wanted in name.lower() or wanted == level]
    rows = []
    for name in names[query.offset : query.offset + query.limit]:
        if policy := gateway.rules.config.policies.get(name):  # unless a reload has just removed it
            rows.append({"tenant": name, "level": found[name], "models": cells(gateway, policy)})
        await asyncio.sleep(0)
    replicas, incidents = sorted(_replicas(gateway), key=_trouble), gateway.facts.incidents.newest_first()
    settings = gateway.rules.settings
    return {
        "time": time.time(),
        "summary": {"tenants": len(found), **tally(found), "replicas": len(replicas), "incidents": len(incidents)},
        "state_failure": gateway.state.failure,
        "models": list(gateway.rules.settings.models),
        "matching_tenants": len(names),
        "tenants": rows,
        "replicas": replicas[: max(_MAX_REPLICAS, query.limit)],
        "probe_budgets": {
            name: {"spent_today": spent_today(gateway.facts, name), "tokens_per_day": daily_tokens(settings, name)}
            for name in settings.upstreams
        },
        "incidents": [msgspec.structs.asdict(incident) for incident in incidents[:_MAX_INCIDENTS]],
        "history": _history(gateway),
    }


def _replicas(gateway: Gateway) -> Iterator[Json]:
    seen = set()
    for route in gateway.rules.all_routes:
        for replica in gateway.fleet.replicas(route):
            if (key := key_of(replica.name, route.upstream_model)) not in seen:
                seen.add(key)
                yield _replica(gateway, route, replica, key)


def _replica(gateway: Gateway, route: Route, replica: Replica, key: str) -> Json:
    facts, readings = gateway.facts, gateway.isolation.engines.readings(route, replica)
    stored = {
        "quarantine": facts.quarantines.get(replica.name),
        "canary": facts.canaries.get(key),
        "boundary": facts.boundaries.get(key),
    }
    return {
        "replica": replica.name,
        "model": route.model,
        "kind": route.upstream.kind,
        "healthy": replica.healthy,
        "open_requests": replica.open_requests,
        "advertised_tokens": max((reading.advertised_tokens or 0 for reading in readings), default=0) or None,
        "pool_tokens": least(reading.pool_tokens for reading in readings),
        "door_tokens": gateway.isolation.engines.door(route, [replica]).total_tokens,
        **msgspec.to_builtins(stored),
    }


def _trouble(row: Json) -> tuple[bool, bool, str]:
    return row["quarantine"] is None, row["healthy"], row["replica"]


def _history(gateway: Gateway) -> dict[str, list[Json]]:
    oldest = time.time() - 60 * MINUTES
    return {
        model: [
            {
                "time": minute.start,
                "hit_rate": minute.cached_tokens / minute.prompt_tokens if minute.prompt_tokens else None,
                "added_seconds": minute.held_seconds / minute.held if minute.held else None,
                "held": minute.held,
                "overruns": minute.overruns,
            }
            for minute in minutes
            if minute.start > oldest
        ]
        for model, minutes in gateway.telemetry.history.by_model.items()
    }
