"""The deployment's status at one moment, for `/api/status` and the console."""

import asyncio
import time
from typing import NamedTuple

from cachewall.admin.headline import findings_of
from cachewall.admin.replicas import replica_rows
from cachewall.admin.tenants import count_by_level, levels_by_model, model_reports, worst_levels
from cachewall.admin.traffic import TrafficReport, read_figures
from cachewall.config.policy import DefaultPolicy
from cachewall.dialects.json_values import Json
from cachewall.isolation.report import LEVELS, Level
from cachewall.probes.budget import daily_tokens, spent_today
from cachewall.proxy.gateway import Gateway
from cachewall.reports.incidents import describe_incident
from cachewall.state.incidents import Incident

PAGE_SIZE = 25

_MAX_INCIDENTS = 50
_MAX_REPLICAS = 200


class TenantQuery(NamedTuple):
    """Which tenants to show."""

    text: str  # a level, or else a part of a tenant's name, which may be in quotes
    offset: int
    limit: int


class Status:
    """What every page starts from."""

    def __init__(self, gateway: Gateway, levels: dict[str, dict[str, Level]], traffic: TrafficReport) -> None:
        self.gateway = gateway
        self.time = time.time()
        self.levels_by_model = levels  # by tenant
        self.levels = worst_levels(levels)
        self.counts = count_by_level(self.levels.values())
        self.traffic = traffic
        self.replicas = replica_rows(gateway, traffic.figures)
        disabled = {tenant for tenant, policy in gateway.snapshot.config.policies.items() if not policy.enabled}
        self.enabled_counts = count_by_level(level for tenant, level in self.levels.items() if tenant not in disabled)
        self.findings = findings_of(gateway, self.enabled_counts, self.replicas, traffic.figures)

    def matching_tenants(self, text: str) -> list[str]:
        """List the tenants at a level, or those whose name has a text, worst first."""
        search = text.strip().lower()
        if search in LEVELS:
            return [tenant for tenant, level in self.levels.items() if level == search]
        return [tenant for tenant in self.levels if search.strip('"') in tenant.lower()]

    def describe(self, incidents: list[Incident]) -> list[Json]:
        """Describe incidents, with their states and next steps."""
        path, replicas = self.gateway.snapshot.config.path, {row["replica"] for row in self.replicas}
        return [describe_incident(self.gateway.probe_results, each, path, replicas) for each in incidents]

    def config_problems(self) -> list[Json]:
        """List what is wrong with the files and the managed tenants."""
        return [{**each.problem._asdict(), "tenant": each.tenant} for each in self.gateway.snapshot.config.problems]

    def probe_budgets(self) -> dict[str, Json]:
        """Return what the probes have spent today on each upstream, and may spend."""
        settings, results = self.gateway.snapshot.settings, self.gateway.probe_results
        return {
            name: {"spent_today": spent_today(results, name), "tokens_per_day": daily_tokens(settings, name)}
            for name in settings.upstreams
        }


async def read_status(gateway: Gateway) -> Status:
    """Work out the levels, and read the figures."""
    levels = await levels_by_model(gateway)
    return Status(gateway, levels, TrafficReport(gateway, await read_figures(gateway)))


async def status_json(status: Status, query: TenantQuery) -> Json:
    """Return the status, with one page of the tenants that match, worst first."""
    gateway, traffic = status.gateway, status.traffic
    matching = status.matching_tenants(query.text)
    incidents = gateway.probe_results.incidents
    unresolved = incidents.unresolved()
    return {
        "time": status.time,
        "summary": {
            "tenants": len(status.levels),
            **status.counts,
            "replicas": len(status.replicas),
            "incidents": len(incidents.collection),
            "unresolved_incidents": len(unresolved),
        },
        "findings": [{"tone": finding.tone, "text": finding.text} for finding in status.findings],
        "state_failure": gateway.state.failure,
        "config_problems": status.config_problems(),
        "models": list(gateway.snapshot.settings.models),
        "matching_tenants": len(matching),
        "tenants": await _tenant_rows(status, matching[query.offset : query.offset + query.limit]),
        "replicas": status.replicas[: max(_MAX_REPLICAS, query.limit)],
        "probe_budgets": status.probe_budgets(),
        "incidents": status.describe(incidents.newest_first()[:_MAX_INCIDENTS]),
        "traffic": traffic.row(traffic.figures.by_model),
        "traffic_by_model": {
            model: traffic.row({model: sums}) for model, sums in traffic.figures.by_model.items() if model
        },
        "savings": traffic.savings(),
        "history": traffic.history(),
    }


async def _tenant_rows(status: Status, tenants: list[str]) -> list[Json]:
    sums = status.traffic.figures.of_tenants(set(tenants))
    rows = []
    for tenant in tenants:
        policy = status.gateway.snapshot.config.policies.get(tenant)
        if policy:  # A reload may just have removed it.
            traffic = None if isinstance(policy, DefaultPolicy) else status.traffic.row(sums[tenant])
            models = model_reports(status.gateway, policy)
            rows.append({"tenant": tenant, "level": status.levels[tenant], "models": models, "traffic": traffic})
        await asyncio.sleep(0)  # Let tenants' requests run.
    return rows
