"""`cachewall check`: validating the configuration, and showing each tenant's policy and walls."""

import asyncio
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from cachewall.calls.size import load_tokenizers
from cachewall.cli.output import print_json, print_line, print_table
from cachewall.cli.session import idle_gateway
from cachewall.config.load import Config, load_config
from cachewall.config.policy import Policy
from cachewall.config.problems import ConfigError
from cachewall.isolation.report import report_of
from cachewall.probes.costs import DayOfProbes, day_of_probes
from cachewall.probes.prober import Prober
from cachewall.proxy.gateway import Gateway
from cachewall.state.sqlite_file import FILE_NAME
from cachewall.state.store import StoreDownError
from cachewall.upstreams.routes import Route

_ROTATION_WARNING = (
    "a new secret changes every marker, which breaks signed thinking blocks in conversations begun before it"
)
_READING_WAIT_S = 3

Json = dict[str, Any]


class _Report(NamedTuple):
    tenants: dict[str, Json]
    probe_budgets: dict[str, DayOfProbes]  # by upstream
    state_failure: str | None


def run_check(path: Path, *, as_json: bool) -> None:
    """Print what a configuration comes to. Raises `ConfigError` if it is not valid."""
    try:
        config = load_config(path)
    except ConfigError as error:
        if as_json:
            print_json({"ok": False, "errors": [problem._asdict() for problem in error.problems]})
        raise
    report = asyncio.run(_build_report(config))
    warnings = _warnings(config, report.state_failure)
    if as_json:
        print_json(
            {
                "ok": True,
                "errors": [],
                "warnings": warnings,
                "state_failure": report.state_failure,
                "upstreams": {name: budget._asdict() for name, budget in report.probe_budgets.items()},
                "tenants": report.tenants,
            }
        )
        return
    for tenant, description in report.tenants.items():
        _print_tenant(tenant, description)
    for name, budget in report.probe_budgets.items():
        print_line(f"upstream {name}: {_format_budget(budget)}")
    for warning in warnings:
        print_line(f"warning: {warning}")
    print_line(f"{path} is valid. Tenants: {len(report.tenants)}. Models: {len(config.settings.models)}.")


def _warnings(config: Config, state_failure: str | None) -> list[str]:
    warnings = list(config.warnings)
    if config.settings.previous_secrets:
        warnings.append(_ROTATION_WARNING)
    if state_failure:
        warnings.append(f"Redis was not read, so no proof is shown and everything counts as unproven: {state_failure}")
    return warnings


async def _build_report(config: Config) -> _Report:
    """Judge every tenant's routes. This writes nothing to the store, and sends no prompt."""
    load_tokenizers(config)
    async with idle_gateway(config, with_state=False) as gateway:
        state_failure = await _read_state(gateway)
        prober = Prober(gateway)
        # A stored proof stands only if the engine is still the same, so those that have one are read.
        routes = _routes_with_proofs(gateway, prober)
        await gateway.replica_pool.discover(routes)
        await gateway.isolation.engines.read_due(routes, _READING_WAIT_S)
        return _Report(
            tenants={tenant: _describe_tenant(gateway, policy) for tenant, policy in sorted(config.policies.items())},
            probe_budgets={name: day_of_probes(prober, name) for name in config.settings.upstreams},
            state_failure=state_failure,
        )


async def _read_state(gateway: Gateway) -> str | None:
    """Read the store, and return why Redis could not be read, if so. A folder with no store is left without one."""
    location = gateway.snapshot.settings.state
    if isinstance(location, Path):
        if (location / FILE_NAME).is_file():
            await gateway.state.read_once()
        return None
    try:
        await gateway.state.read_once()
    except StoreDownError as error:
        return error.reason
    return None


def _routes_with_proofs(gateway: Gateway, prober: Prober) -> list[Route]:
    # The key of a proof begins with the three parts of its route's key.
    route_keys = {"\t".join(key.split("\t")[:3]) for key in gateway.probe_results.proofs}
    return [route for route in prober.routes() if route.key in route_keys]


def _describe_tenant(gateway: Gateway, policy: Policy) -> Json:
    """Return a tenant's effective policy, without its secrets, and the report on each of its models."""
    snapshot = gateway.snapshot
    routes = [snapshot.route(policy, model) for model in snapshot.models_of(policy)]

    shown_policy = asdict(policy)
    shown_policy["api_keys"] = len(policy.api_keys)
    shown_policy["models"] = [route.model for route in routes]
    shown_policy["credentials"] = {}
    for upstream, credentials in policy.credentials.items():
        urls = [replica.url for replica in credentials.urls]
        shown_policy["credentials"][upstream] = {"urls": urls, "dedicated": credentials.dedicated}

    models = {}
    for route in routes:
        report = report_of(policy, route, gateway.isolation, snapshot.group_of(policy))
        models[route.model] = {"upstream": route.upstream_name, "kind": route.upstream.kind, **report}
    return {"policy": shown_policy, "models": models}


def _print_tenant(tenant: str, description: Json) -> None:
    print(f"tenant {tenant}")
    settings = {key: value for key, value in description["policy"].items() if key not in ("tenant", "version")}
    print_table([(key, _format_setting(value)) for key, value in settings.items()], indent="  ")
    for name, model in description["models"].items():
        print_line(f"  model {name}, on {model['upstream']} ({model['kind']}): {model['level']} ({model['label']})")
        rows = []
        for dialect, partition in model["partition"].items():
            rows.append((f"partition: {dialect}", _format_partition(partition), partition["detail"]))
        for wall_name, wall in model["walls"].items():
            rows.append((wall_name, wall["state"], wall["detail"]))
        print_table(rows, indent="    ")
    print()


def _format_partition(partition: Json) -> str:
    words = [partition["state"], partition["verdict"]]
    if partition["held"]:
        words.append("held")
    return ", ".join(dict.fromkeys(words))


def _format_setting(value: object) -> str:
    if isinstance(value, dict):
        parts = [f"{key}: {_format_setting(item)}" for key, item in value.items() if item not in (None, (), [])]
        return "; ".join(parts) or "none"
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value)) or "none"
    return str(value)


def _format_budget(budget: DayOfProbes) -> str:
    text = f"probes may spend {_format_tokens(budget.probe_tokens_per_day, budget.most_cost)} a day"
    if not budget.probe_tokens_per_day:
        return text
    text += f"; expect about {_format_tokens(budget.first_day_tokens, budget.first_day_cost)} on the first day of use"
    text += f", and {_format_tokens(budget.later_day_tokens, budget.later_day_cost)} a day after"
    if budget.most_cost is None:
        text += ". Give its models `prices` to see the cost"
    return text


def _format_tokens(tokens: int, cost: object) -> str:
    if cost is None:
        return f"{tokens} tokens"
    return f"{tokens} tokens (costing {cost})"
