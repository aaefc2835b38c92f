"""Gathers what an operator can hand to one tenant as evidence of its isolation.

It must name no other tenant. So it takes no free text from an incident, names no group, prefix or server, and gives
replicas numbers.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from cachewall.config.policy import DefaultPolicy, Policy
from cachewall.config.problems import UsageError
from cachewall.config.values import is_name
from cachewall.dialects.json_values import Json
from cachewall.isolation.report import report_of
from cachewall.isolation.route_statuses import split_proof_key
from cachewall.isolation.status import PROTECTIONS
from cachewall.proxy.gateway import Gateway
from cachewall.reports import evidence_text
from cachewall.reports.times import Window, iso, window_of
from cachewall.reports.usage import LedgerPart, UsageFilter, read_ledger
from cachewall.state.evidence_log import ProofRuns, Receipt, read_proof_runs, read_receipts, runs_of
from cachewall.state.incidents import Incident
from cachewall.state.records import BATCHED, NO_PROMPT_SENT, day_of, tallied_days
from cachewall.tenants.authenticator import find_default_policy
from cachewall.tenants.managed.editor import has_file, no_such_tenant
from cachewall.upstreams.routes import Route

_DAY_S = 86400
_NOT_RECORDED = "not_recorded"
_REQUEST_CLASSES = (*reversed(PROTECTIONS), BATCHED, NO_PROMPT_SENT, _NOT_RECORDED)


class _ReplicaNumbers(dict[str, str]):
    """Gives each replica a number when it is first named."""

    def __missing__(self, name: str) -> str:
        self[name] = f"replica {len(self) + 1}"
        return self[name]


async def gather_evidence(gateway: Gateway, tenant: str, window: Window) -> Json:
    """Return a tenant's evidence for the whole days of a window. Raises `ApiError` or `StoreError`."""
    config = gateway.snapshot.config
    store = gateway.state.store
    if not is_name(tenant):
        raise no_such_tenant(tenant)
    policy = config.policies.get(tenant) or find_default_policy(config, tenant)
    record = None if has_file(policy) else gateway.state.tenants.records.get(tenant)
    now = time.time()
    start = window.since // _DAY_S * _DAY_S
    if record and record.earlier_incarnations:  # What came before was another tenant's, of the same name.
        start = max(start, record.created)
    period = Window(start, min(now, (window.until // _DAY_S + 1) * _DAY_S - 0.001))

    ledger = await read_ledger(store, UsageFilter(period, tenant, None), with_tallies=True)
    requests_by_model = _requests_by_model(ledger)
    receipts = [each for each in await read_receipts(store, tenant) if period.since <= each.time <= period.until]
    if policy is None and record is None and not requests_by_model and not receipts:
        raise no_such_tenant(tenant)
    if not window.since:  # With no start given, the period is the tenant's own time.
        first_days = [key.day for key in ledger.usage]
        period = Window(max(period.since, _first_moment(first_days, record.created if record else now)), period.until)

    if period.since > period.until:
        raise UsageError("the period is in the future, or from before the tenant was added")

    snapshot = gateway.snapshot
    routes = {model: snapshot.route(policy, model) for model in snapshot.models_of(policy)} if policy else {}
    route_keys = _route_keys_by_model(ledger, routes)
    proof_runs = await _proof_runs(gateway, period)
    numbers = _ReplicaNumbers()
    models = {}
    for model in dict.fromkeys([*routes, *requests_by_model]):
        models[model] = {
            **_present_walls(gateway, policy, routes.get(model)),
            "requests": _request_counts(requests_by_model.get(model, Counter())),
            "proofs": _proof_rows([runs for runs in proof_runs if _route_in(runs) in route_keys[model]], numbers),
        }
    replicas = _replicas_of(gateway, set().union(*route_keys.values()), proof_runs)
    incidents = _incidents(gateway, tenant, replicas, period)
    evidence = {
        "version": 1,
        "tenant": tenant,
        "generated": iso(now),
        "since": iso(period.since),
        "until": iso(period.until),
        "removed": policy is None,
        "requests": _request_counts(sum(requests_by_model.values(), Counter())),
        "models": models,
        "incidents": [_incident_row(incident, tenant, models, numbers) for incident in incidents],
        "erasures": [_erasure_row(receipt, numbers) for receipt in receipts],
    }
    has_namesake = bool(record and record.earlier_incarnations and period.since == record.created)
    evidence["not_covered"] = evidence_text.not_covered(
        evidence, has_default_policy=isinstance(policy, DefaultPolicy), has_namesake=has_namesake
    )
    return evidence


def _first_moment(days_with_usage: list[str], created: float) -> float:
    """Return the start of the first day on which a tenant existed, as far as is known."""
    return window_of(min([*days_with_usage, day_of(created)]), None).since


def _requests_by_model(ledger: LedgerPart) -> dict[str, Counter[str]]:
    """Count a tenant's requests by their protection. One that the ledger has and no tally has was not recorded."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for usage_key, usage in ledger.usage.items():
        counts[usage_key.model][_NOT_RECORDED] += usage.requests
    for key, tally in ledger.tallies.items():
        if key.by == "key":
            counts[key.model][key.protection] += tally.counts.requests
            counts[key.model][_NOT_RECORDED] -= tally.counts.requests
    return {model: +counter for model, counter in sorted(counts.items())}  # The sign drops what is not above zero.


def _request_counts(counter: Counter[str]) -> dict[str, int]:
    return {"total": counter.total(), **{name: counter[name] for name in _REQUEST_CLASSES}}


def _route_keys_by_model(ledger: LedgerPart, present_routes: dict[str, Route]) -> dict[str, set[str]]:
    """Return the routes that the tenant's requests took or, for a model with none recorded, the one they would take."""
    route_keys: dict[str, set[str]] = defaultdict(set)
    for key in ledger.tallies:
        if key.route:
            route_keys[key.model].add(key.route)
    for model, route in present_routes.items():
        route_keys.setdefault(model, {route.key})
    return route_keys


def _present_walls(gateway: Gateway, policy: Policy | None, route: Route | None) -> Json:
    """Describe the walls as they are now, as the console judges them. A model that is no longer offered has none."""
    if policy is None or route is None:
        return {"kind": None, "level": None, "group_size": 0, "walls": {}}
    group = gateway.snapshot.group_of(policy)
    report = report_of(policy, route, gateway.isolation, group)
    walls = {}
    for path, partition in report["partition"].items():
        if partition["in_use"]:
            walls[f"partition: {path}"] = evidence_text.partition_wall(partition, policy, route)
    walls |= report["walls"]
    if "public" in walls:
        walls["public"] = evidence_text.public_wall(walls["public"]["state"])
    return {"kind": route.upstream.kind, "level": report["level"], "group_size": len(group), "walls": walls}


async def _proof_runs(gateway: Gateway, period: Window) -> list[ProofRuns]:
    """Return the period's runs, and each stored proof that they lack, such as an earlier one that was still valid."""
    runs = await read_proof_runs(gateway.state.store, tallied_days(*period))
    logged = {(each.proof_key, each.verdict, day_of(each.last_at)) for each in runs}
    for key, proof in gateway.probe_results.proofs.items():
        is_in_period = proof.at <= period.until and proof.expires >= period.since
        if is_in_period and (key, proof.verdict, day_of(proof.at)) not in logged:
            runs.append(runs_of(key, proof))
    return runs


def _proof_rows(runs: list[ProofRuns], numbers: _ReplicaNumbers) -> list[Json]:
    """Sum up the runs of each proof that had one verdict."""
    groups: dict[tuple[str, str], list[ProofRuns]] = defaultdict(list)
    for each in sorted(runs, key=lambda each: each.last_at):
        groups[each.proof_key, each.verdict].append(each)
    rows = []
    for (key, verdict), group in sorted(groups.items()):
        _, replica, path, mechanism, shape = split_proof_key(key)
        rows.append(
            {
                "replica": numbers[replica],
                "path": path,
                "mechanism": mechanism,
                "shape": shape,
                "verdict": verdict,
                "runs": sum(each.count for each in group),
                "first": iso(min(each.first_at for each in group)),
                "last": iso(group[-1].last_at),
                # Any other result may quote an upstream's error.
                "evidence": group[-1].evidence if verdict in ("proven", "broken") else "",
            }
        )
    return rows


def _route_in(runs: ProofRuns) -> str:
    return split_proof_key(runs.proof_key).route_key


def _replicas_of(gateway: Gateway, route_keys: set[str], proof_runs: list[ProofRuns]) -> set[str]:
    """Name the replicas that these routes have now, or had when a proof ran, and their upstreams."""
    replicas = {key.partition("\t")[0] for key in route_keys}  # An incident about a whole upstream has its name.
    replicas.update(split_proof_key(runs.proof_key).replica for runs in proof_runs if _route_in(runs) in route_keys)
    for route in gateway.snapshot.all_routes:
        if route.key in route_keys:
            replicas.update(replica.name for replica in gateway.replica_pool.replicas(route))
    return replicas


def _incidents(gateway: Gateway, tenant: str, replicas: set[str], period: Window) -> Iterator[Incident]:
    """Yield the incidents that name the tenant, and those that concern all users of one of these replicas."""
    for incident in gateway.probe_results.incidents.newest_first():
        if incident.time > period.until or incident.last_time < period.since:
            continue
        names_the_tenant = tenant in incident.receivers or tenant in incident.owners
        concerns_all = not incident.receivers and incident.replica in replicas
        if names_the_tenant or concerns_all:
            yield incident


def _incident_row(incident: Incident, tenant: str, models: Json, numbers: _ReplicaNumbers) -> Json:
    role = "replica"
    if tenant in incident.receivers:
        role = "receiver"
    elif tenant in incident.owners:
        role = "owner"
    return {
        "id": incident.id,
        "kind": incident.kind,
        "role": role,
        "description": evidence_text.describe_incident(incident.kind, role),
        "first": iso(incident.time),
        "last": iso(incident.last_time),
        "count": incident.count,
        "model": incident.model if incident.model in models else None,
        "replica": numbers[incident.replica],
        "request_ids": incident.request_ids if role == "receiver" else [],
    }


def _erasure_row(receipt: Receipt, numbers: _ReplicaNumbers) -> Json:
    return {
        "receipt": receipt.id,
        "time": iso(receipt.time),
        "complete": receipt.complete,
        "pages": receipt.pages,
        "replicas": [{"replica": numbers[each.replica], "result": each.result} for each in receipt.replicas],
    }
