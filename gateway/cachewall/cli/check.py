"""`cachewall check`: validating the configuration, and showing each tenant's policy and walls."""

import asyncio
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from cachewall.calls.size import load_tokenizers
from cachewall.cli.output import print_json, print_line, print_table
from cachewall.cli.session import has_store, idle_gateway, load_managed_tenants, read_proven_engines
from cachewall.config.load import Config, load_config
from cachewall.config.policy import ManagedPolicy, Policy
from cachewall.config.problems import ConfigError, UsageError, suggest
from cachewall.config.warnings import tenant_warnings
from cachewall.dialects.json_values import Json
from cachewall.isolation.report import report_of
from cachewall.probes.costs import DayOfProbes, day_of_probes
from cachewall.probes.prober import Prober
from cachewall.proxy.gateway import Gateway
from cachewall.state.state import durability_warnings
from cachewall.state.store import StoreDownError

_ROTATION_WARNING = (
    "a new secret changes every marker, which breaks signed thinking blocks in conversations begun before it"
)


class _Report(NamedTuple):
    tenants: dict[str, Json]
    probe_budgets: dict[str, DayOfProbes]  # by upstream
    state_failure: str | None
    warnings: list[str]


def run_check(path: Path, tenant: str | None, *, as_json: bool) -> None:
    """Print what a configuration comes to, for all tenants or for one. Raises `ConfigError` if it is not valid."""
    try:
        config = load_config(path)
        report = asyncio.run(_build_report(config, tenant))
    except ConfigError as error:
        if as_json:
            print_json({"ok": False, "errors": [problem._asdict() for problem in error.problems]})
        raise
    warnings = report.warnings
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
    for name, description in report.tenants.items():
        _print_tenant(name, description)
    for name, budget in report.probe_budgets.items():
        print_line(f"upstream {name}: {_format_budget(budget)}")
    for warning in warnings:
        print_line(f"warning: {warning}")
    print_line(f"{path} is valid. Tenants: {len(report.tenants)}. Models: {len(config.settings.models)}.")


async def _build_report(file_config: Config, only_tenant: str | None) -> _Report:
    """Judge the tenants' routes. This writes nothing to the store, and sends no prompt."""
    load_tokenizers(file_config)
    async with idle_gateway(file_config, with_state=False) as gateway:
        state_failure = await _read_state(gateway)
        config = gateway.snapshot.config
        if problems := [each.problem for each in config.problems if only_tenant in (None, each.tenant)]:
            raise ConfigError(*problems)
        if only_tenant is not None and only_tenant not in config.policies:
            reason = f"Redis was not read: {state_failure}" if state_failure else suggest(only_tenant, config.policies)
            raise UsageError(f"there is no such tenant; {reason}")
        await read_proven_engines(gateway)
        prober = Prober(gateway)
        names = sorted(config.policies) if only_tenant is None else [only_tenant]
        return _Report(
            tenants={name: _describe_tenant(gateway, config.policies[name]) for name in names},
            probe_budgets={name: day_of_probes(prober, name) for name in config.settings.upstreams},
            state_failure=state_failure,
            warnings=await _warnings(gateway, names, state_failure),
        )


async def _warnings(gateway: Gateway, tenants: list[str], state_failure: str | None) -> list[str]:
    config = gateway.snapshot.config
    warnings = list(config.warnings)
    if any(isinstance(config.policies[name], ManagedPolicy) for name in tenants):
        about_tenants = tenant_warnings(config.settings, config.policies)
        if len(tenants) == 1:
            about_tenants = (warning for warning in about_tenants if warning.startswith(f"{tenants[0]} "))
        warnings = list(dict.fromkeys([*warnings, *about_tenants]))
        warnings += await durability_warnings(gateway.state.store)
    if config.settings.previous_secrets:
        warnings.append(_ROTATION_WARNING)
    if state_failure:
        effect = "no proof or managed tenant is shown and everything counts as unproven"
        warnings.append(f"Redis was not read, so {effect}: {state_failure}")
    return warnings


async def _read_state(gateway: Gateway) -> str | None:
    """Read the store, and return why Redis could not be read, if so."""
    if not has_store(gateway.snapshot.settings):
        return None
    try:
        await gateway.state.read_once()
        await load_managed_tenants(gateway)
    except StoreDownError as error:
        if not gateway.state.is_shared:
            raise
        return error.reason
    return None


def _describe_tenant(gateway: Gateway, policy: Policy) -> Json:
    """Return a tenant's effective policy, without its secrets, and the report on each of its models."""
    snapshot = gateway.snapshot
    routes = [snapshot.route(policy, model) for model in snapshot.models_of(policy)]

    shown_policy = asdict(policy)
    shown_policy.pop("incarnation", None)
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
