"""Gathering all that the console and `/api/status` show, as plain data."""

import asyncio
import time
from typing import NamedTuple

import msgspec

from cachewall.admin.tenants import Json, count_by_level, model_reports, worst_levels
from cachewall.isolation.report import Level
from cachewall.probes.budget import daily_tokens, spent_today
from cachewall.proxy.gateway import Gateway
from cachewall.state.probe_results import key_of
from cachewall.telemetry.history import MINUTES
from cachewall.upstreams.capacity import min_positive
from cachewall.upstreams.replicas import Replica
from cachewall.upstreams.routes import Route

PAGE_SIZE = 25

_MAX_INCIDENTS = 50
_MAX_REPLICAS = 200


class TenantQuery(NamedTuple):
    """Which tenants to show."""

    text: str  # a part of a tenant's name, or a level
    offset: int
    limit: int


async def status_of(gateway: Gateway, query: TenantQuery) -> Json:
    """Return the gateway's status, with one page of the tenants that match, worst first."""
    levels = await worst_levels(gateway)
    search = query.text.strip().lower()
    matching = [tenant for tenant, level in levels.items() if search in tenant.lower() or search == level]
    tenant_rows = await _tenant_rows(gateway, matching[query.offset : query.offset + query.limit], levels)
    replica_rows = _replica_rows(gateway)
    incidents = gateway.probe_results.incidents.newest_first()
    return {
        "time": time.time(),
        "summary": {
            "tenants": len(levels),
            **count_by_level(levels),
            "replicas": len(replica_rows),
            "incidents": len(incidents),
        },
        "state_failure": gateway.state.failure,
        "config_problems": [
            {**each.problem._asdict(), "tenant": each.tenant} for each in gateway.snapshot.config.problems
        ],
        "models": list(gateway.snapshot.settings.models),
        "matching_tenants": len(matching),
        "tenants": tenant_rows,
        "replicas": replica_rows[: max(_MAX_REPLICAS, query.limit)],
        "probe_budgets": _probe_budgets(gateway),
        "incidents": [msgspec.structs.asdict(incident) for incident in incidents[:_MAX_INCIDENTS]],
        "history": _history(gateway),
    }


async def _tenant_rows(gateway: Gateway, tenants: list[str], levels: dict[str, Level]) -> list[Json]:
    rows = []
    for tenant in tenants:
        policy = gateway.snapshot.config.policies.get(tenant)
        if policy:  # A reload may just have removed it.
            rows.append({"tenant": tenant, "level": levels[tenant], "models": model_reports(gateway, policy)})
        await asyncio.sleep(0)  # Let tenants' requests run.
    return rows


def _replica_rows(gateway: Gateway) -> list[Json]:
    """Return a row for each upstream model on each replica: quarantined ones first, and then unhealthy ones."""
    rows = {}
    for route in gateway.snapshot.all_routes:
        for replica in gateway.replica_pool.replicas(route):
            key = key_of(replica.name, route.upstream_model)
            if key not in rows:
                rows[key] = _replica_row(gateway, route, replica, key)
    return sorted(rows.values(), key=lambda row: (row["quarantine"] is None, row["healthy"], row["replica"]))


def _replica_row(gateway: Gateway, route: Route, replica: Replica, key: str) -> Json:
    probe_results = gateway.probe_results
    engines = gateway.isolation.engines
    readings = engines.readings(route, replica)
    advertised = [reading.advertised_tokens for reading in readings if reading.advertised_tokens]
    return {
        "replica": replica.name,
        "model": route.model,
        "kind": route.upstream.kind,
        "healthy": replica.healthy,
        "open_requests": replica.open_requests,
        "advertised_tokens": max(advertised, default=None),
        "pool_tokens": min_positive(reading.pool_tokens for reading in readings),
        "door_tokens": engines.door(route, [replica]).total_tokens,
        "quarantine": msgspec.to_builtins(probe_results.quarantines.get(replica.name)),
        "canary": msgspec.to_builtins(probe_results.canaries.get(key)),
        "boundary": msgspec.to_builtins(probe_results.boundaries.get(key)),
    }


def _probe_budgets(gateway: Gateway) -> dict[str, Json]:
    settings = gateway.snapshot.settings
    return {
        name: {"spent_today": spent_today(gateway.probe_results, name), "tokens_per_day": daily_tokens(settings, name)}
        for name in settings.upstreams
    }


def _history(gateway: Gateway) -> dict[str, list[Json]]:
    """Return each model's hit rate and holds in this process, minute by minute."""
    oldest = time.time() - 60 * MINUTES
    history = {}
    for model, minutes in gateway.telemetry.history.by_model.items():
        history[model] = [
            {
                "time": minute.start,
                "hit_rate": _ratio(minute.cached_tokens, minute.prompt_tokens),
                "added_seconds": _ratio(minute.held_seconds, minute.held),
                "held": minute.held,
                "overruns": minute.overruns,
            }
            for minute in minutes
            if minute.start > oldest
        ]
    return history


def _ratio(numerator: float, denominator: float) -> float | None:
    if not denominator:
        return None
    return numerator / denominator
