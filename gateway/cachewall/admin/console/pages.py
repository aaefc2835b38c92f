"""What each page of the console shows. A page takes the status and its query, and returns its template's values."""

import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from decimal import Decimal
from typing import NamedTuple

from starlette.datastructures import QueryParams

from cachewall.admin.headline import leaks_in
from cachewall.admin.status import PAGE_SIZE, Status
from cachewall.admin.tenants import count_by_level, model_reports, worst_level
from cachewall.config.policy import DefaultPolicy, Policy
from cachewall.dialects.json_values import Json
from cachewall.isolation.report import report_of
from cachewall.isolation.route_statuses import split_proof_key
from cachewall.reports.incidents import STATES, by_urgency, command_line
from cachewall.reports.tenants import keys_table, source_of
from cachewall.reports.usage import in_currency
from cachewall.state.incidents import Incident
from cachewall.state.records import day_of, month_of, tallied_days
from cachewall.state.store import StoreError

_OVERVIEW_ROWS = 5
_RELATED_INCIDENTS = 10
_VERDICTS = ("broken", "inconclusive", "proven", "not served")  # in the order that they are shown
_MONTH_S = 31 * 86400


class View(NamedTuple):
    """A template, and what it is given."""

    template: str
    values: Json
    status: int = 200


class Paging(NamedTuple):
    """Which part of a long list is shown."""

    page: str
    query: dict[str, str]  # beside the offset
    offset: int
    total: int
    size: int = PAGE_SIZE

    @property
    def part(self) -> slice:
        return slice(self.offset, self.offset + self.size)


Page = Callable[[Status, QueryParams], Awaitable[View]]


async def _overview(status: Status, query: QueryParams) -> View:
    if "q" in query or "offset" in query:  # An earlier release had the tenants at this address.
        return await _tenants(status, query)
    gateway, traffic = status.gateway, status.traffic
    unresolved = [each for each in by_urgency(gateway.probe_results) if _state_of(status, each) != "resolved"]
    values = {
        "counts": status.counts,
        "tenant_count": len(status.levels),
        "exposed_count": status.enabled_counts["exposed"],
        "has_leak": any(leaks_in(gateway, status.replicas)),
        "state_failure": gateway.state.failure,
        "config_problems": status.config_problems(),
        "incidents": status.describe(unresolved[:_OVERVIEW_ROWS]),
        "incident_count": len(unresolved),
        "replica_states": _count_replicas_by_state(status),
        "traffic": traffic.row(traffic.figures.by_model),
        "savings": traffic.savings(),
        "probe_tokens": sum(budget["spent_today"] for budget in status.probe_budgets().values()),
        "history": traffic.history(),
        "tenants": _tenant_rows(status, list(status.levels)[:_OVERVIEW_ROWS]),
    }
    return View("overview.html", values)


async def _tenants(status: Status, query: QueryParams) -> View:
    text = query.get("q", "")
    matching = status.matching_tenants(text)
    paging = Paging("tenants", {"q": text}, _offset_in(query), len(matching))
    values = {
        "text": text,
        "counts": status.counts,
        "paging": paging,
        "tenants": _tenant_rows(status, matching[paging.part]),
        "profiles": list(status.gateway.snapshot.config.sources.profiles),
    }
    return View("tenants.html", values)


async def _tenant(status: Status, query: QueryParams) -> View:
    gateway, name = status.gateway, query.get("name", "")
    with suppress(StoreError):  # Another process may just have changed it.
        if not gateway.state.failure:
            await gateway.state.sync_tenants()
    policy = gateway.snapshot.config.policies.get(name)
    if policy is None:
        return _missing("tenant", name)
    is_default = isinstance(policy, DefaultPolicy)
    sums = None if is_default else status.traffic.figures.of_tenants({name})[name]
    reports = model_reports(gateway, policy)
    keys = await keys_table(gateway.state.store, policy, gateway.state.tenants.records)
    values = {
        "name": name,
        "policy": policy,
        "level": worst_level(report["level"] for report in reports.values()),
        "source": "default" if is_default else source_of(policy),
        "config_problems": [each for each in status.config_problems() if each["tenant"] == name],
        "reports": reports,
        "traffic": status.traffic.row(sums),
        "traffic_by_model": {model: status.traffic.row({model: each}) for model, each in sorted((sums or {}).items())},
        "keys": keys.as_json()["keys"],
        "spent": None if is_default else await _spent(status, name),
        "incidents": _related(status, lambda each: name in each.receivers or name in each.owners),
    }
    return View("tenant.html", values)


async def _models(status: Status, _: QueryParams) -> View:
    rows = [_model_row(status, model) for model in status.gateway.snapshot.settings.models]
    return View("models.html", {"models": rows, "history": status.traffic.history()})


async def _model(status: Status, query: QueryParams) -> View:
    gateway, traffic, name = status.gateway, status.traffic, query.get("name", "")
    route = next((route for route in gateway.snapshot.shared_routes if route.model == name), None)
    if route is None:
        return _missing("model", name)
    replicas = {replica.name for replica in gateway.replica_pool.replicas(route)}
    names = gateway.snapshot.names_of(route)
    busiest = traffic.figures.busiest_tenants(name, PAGE_SIZE)
    values = {
        "model": _model_row(status, name),
        "history": {name: traffic.history().get(name, [])},
        "replicas": [row for row in status.replicas if row["replica"] in replicas and row["model"] in names],
        "tenants": [
            {
                "name": tenant,
                "level": status.levels_by_model.get(tenant, {}).get(name),
                "traffic": traffic.row({name: sums}),
            }
            for tenant, sums in busiest.items()
        ],
        "incidents": _related(status, lambda each: each.model in names),
    }
    return View("model.html", values)


async def _replicas(status: Status, query: QueryParams) -> View:
    paging = Paging("replicas", {}, _offset_in(query), len(status.replicas), size=4 * PAGE_SIZE)
    values = {"replicas": status.replicas[paging.part], "paging": paging, "probe_budgets": status.probe_budgets()}
    return View("replicas.html", values)


async def _replica(status: Status, query: QueryParams) -> View:
    results, name = status.gateway.probe_results, query.get("name", "")
    replica = _replica_controls(status, name)
    if replica is None:
        return _missing("replica", name)
    proofs = [(split_proof_key(key), proof) for key, proof in sorted(results.proofs.items())]
    proofs.sort(key=lambda pair: _VERDICTS.index(pair[1].verdict))
    values = {
        "replica": replica,
        "rows": [row for row in status.replicas if row["replica"] == name],
        "proofs": [(about, proof) for about, proof in proofs if about.replica == name],
        "incidents": _related(status, lambda each: each.replica == name),
    }
    return View("replica.html", values)


async def _incidents(status: Status, query: QueryParams) -> View:
    state = query.get("state", "")
    incidents = by_urgency(status.gateway.probe_results)
    states = Counter(_state_of(status, each) for each in incidents)
    if state in STATES:
        incidents = [each for each in incidents if _state_of(status, each) == state]
    paging = Paging("incidents", {"state": state}, _offset_in(query), len(incidents))
    values = {"incidents": status.describe(incidents[paging.part]), "paging": paging, "states": states, "state": state}
    return View("incidents.html", values)


async def _incident(status: Status, query: QueryParams) -> View:
    gateway = status.gateway
    incident = gateway.probe_results.incidents.collection.get(query.get("id", ""))
    if incident is None:
        return _missing("incident", query.get("id", ""))
    replica = _replica_controls(status, incident.replica)
    since = time.strftime("%Y-%m-%dT%H:%M", time.gmtime(incident.time - 86400))
    values = {
        "incident": status.describe([incident])[0],
        "replica": replica,
        "served_command": command_line(gateway.snapshot.config.path, "served", incident.replica, "--since", since),
    }
    return View("incident.html", values)


PAGES: dict[str, Page] = {
    "": _overview,
    "tenants": _tenants,
    "tenant": _tenant,
    "models": _models,
    "model": _model,
    "replicas": _replicas,
    "replica": _replica,
    "incidents": _incidents,
    "incident": _incident,
}


def _missing(what: str, name: str) -> View:
    return View("missing.html", {"what": what, "name": name}, 404)


def _offset_in(query: QueryParams) -> int:
    text = query.get("offset", "")
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else 0


def _state_of(status: Status, incident: Incident) -> str:
    return status.gateway.probe_results.incidents.state_of(incident)


def _related(status: Status, is_related: Callable[[Incident], bool]) -> list[Json]:
    return status.describe(list(filter(is_related, by_urgency(status.gateway.probe_results)))[:_RELATED_INCIDENTS])


def _tenant_rows(status: Status, tenants: list[str]) -> list[Json]:
    snapshot = status.gateway.snapshot
    sums = status.traffic.figures.of_tenants(set(tenants))
    policies = {tenant: snapshot.config.policies.get(tenant) for tenant in tenants}
    return [
        {
            "name": tenant,
            "level": status.levels[tenant],
            "enabled": policy.enabled,
            "why": _why(status, tenant, policy),
            "traffic": None if isinstance(policy, DefaultPolicy) else status.traffic.row(sums[tenant]),
        }
        for tenant, policy in policies.items()
        if policy  # A reload may just have removed it.
    ]


def _why(status: Status, tenant: str, policy: Policy) -> str:
    """Say in a few words why a tenant has its level, and on which model."""
    levels, snapshot = status.levels_by_model[tenant], status.gateway.snapshot
    worst = [model for model in snapshot.models_of(policy) if levels.get(model) == status.levels[tenant]]
    if not worst:
        return "no model"
    report = report_of(policy, snapshot.route(policy, worst[0]), status.gateway.isolation, snapshot.group_of(policy))
    return f"{worst[0]}: {report['label']}"


def _model_row(status: Status, name: str) -> Json:
    settings, traffic = status.gateway.snapshot.settings, status.traffic
    model = settings.models[name]
    by_model = traffic.figures.by_model
    return {
        "name": name,
        "settings": model,
        "kind": settings.upstreams[model.upstream].kind,
        "counts": count_by_level(levels[name] for levels in status.levels_by_model.values() if name in levels),
        "traffic": traffic.row({name: by_model[name]} if name in by_model else {}),
    }


def _count_replicas_by_state(status: Status) -> Counter[str]:
    """Count the replicas in each state. One with several rows counts by the first, which is its worst."""
    state_by_replica = {row["replica"]: row["state"] for row in reversed(status.replicas)}
    return Counter(state_by_replica.values())


def _replica_controls(status: Status, name: str) -> Json | None:
    """Return what the buttons for a replica need. One that is no longer configured can still be released."""
    results = status.gateway.probe_results
    rows = [row for row in status.replicas if row["replica"] == name]
    quarantine, caps = results.quarantines.get(name), results.caps_on(name)
    if not (rows or quarantine or caps):
        return None
    if rows:
        state = rows[0]["state"]
    elif quarantine:
        state = "quarantined"
    else:
        state = "unknown"
    return {
        "name": name,
        "state": state,
        "quarantine": quarantine,
        "cap_tokens": min(caps.values(), default=None),
        "asked_probe": rows[0]["asked_probe"] if rows else None,
    }


async def _spent(status: Status, tenant: str) -> dict[str, Decimal | int] | None:
    """Return what a tenant's budgets have been charged, by the names of its limits."""
    today = day_of(status.time)
    days = [day for day in tallied_days(status.time - _MONTH_S, status.time) if month_of(day) == month_of(today)]
    try:
        tallies = await status.gateway.state.store.tallies(days, tenant)
        usage = await status.gateway.state.store.usage(days[0], today, tenant)
    except StoreError:
        return None
    spent: dict[str, Decimal | int] = {}
    for period, first_day in (("day", today), ("month", days[0])):
        nanos = sum(tally.budget_nanos for key, tally in tallies.items() if key.by == "key" and key.day >= first_day)
        tokens = sum(counts.quota_tokens for key, counts in usage.items() if key.day >= first_day)
        spent[f"cost_per_{period}"] = in_currency(nanos)
        spent[f"tokens_per_{period}"] = tokens
    return spent
