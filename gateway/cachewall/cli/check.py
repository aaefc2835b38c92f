"""`cachewall check`."""

import asyncio
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from cachewall.cli.output import print_json, print_table, printable
from cachewall.cli.session import idle_gateway
from cachewall.config.load import Config, load_config
from cachewall.config.policy import Policy
from cachewall.config.problems import ConfigError
from cachewall.isolation.report import report_of
from cachewall.probes.costs import DayOfProbes, day_of_probes
from cachewall.probes.prober import Prober
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.measure import load_tokenizers
from cachewall.state.embedded import FILE_NAME
from cachewall.state.store import StoreDownError

_ROTATION = "a new secret changes every marker, which breaks signed thinking blocks in conversations begun before it"
_READING_S = 3


class _Findings(NamedTuple):
    tenants: dict[str, Any]
    budgets: dict[str, DayOfProbes]
    state_failure: str | None


def run_check(path: Path, *, as_json: bool) -> int:
    try:
        config = load_config(path)
    except ConfigError as error:
        if as_json:
            print_json({"ok": False, "errors": [problem._asdict() for problem in error.problems]})
        raise
    tenants, budgets, state_failure = asyncio.run(_describe_all(config))
    warnings = [*config.warnings, *([_ROTATION] if config.settings.previous_secrets else [])]
    if state_failure:
        warnings.append(f"Redis was not read, so no proof is shown and everything counts as unproven: {state_failure}")
    if as_json:
        upstreams = {name: budget._asdict() for name, budget in budgets.items()}
        found = {"state_failure": state_failure, "upstreams": upstreams, "tenants": tenants}
        print_json({"ok": True, "errors": [], "warnings": warnings, **found})
        return 0
    for tenant, description in tenants.items():
        _print_tenant(tenant, description)
    for name, budget in budgets.items():
        print(printable(f"upstream {name}: {_budget_text(budget)}"))
    for warning in warnings:
        print(f"warning: {printable(warning)}")
    print(f"{printable(str(path))} is valid. Tenants: {len(tenants)}. Models: {len(config.settings.models)}.")
    return 0


async def _describe_all(config: Config) -> _Findings:
    """It writes nothing to the store, and sends no prompt."""
    load_tokenizers(config)
    async with idle_gateway(config, with_state=False) as gateway:
        state_failure = await _read_state(gateway)
        prober = Prober(gateway)
        # A stored proof stands only if the engine is still the same, so those that have one are asked.
        proved = {tuple(key.split("\t")[:3]) for key in gateway.facts.proofs}
        routes = [route for route in prober.routes() if tuple(route.key.split("\t")) in proved]
        await gateway.fleet.discover(routes)
        await gateway.isolation.engines.read_due(routes, _READING_S)
        tenants = {tenant: _describe(gateway, policy) for tenant, policy in sorted(config.policies.items())}
        budgets = {name: day_of_probes(prober, name) for name in config.settings.upstreams}
        return _Findings(tenants, budgets, state_failure)


async def _read_state(gateway: Gateway) -> str | None:
    """Returns why Redis could not be read, if it could not. A folder that has no store yet is left without one."""
    location = gateway.rules.settings.state
    if isinstance(location, Path):
        if (location / FILE_NAME).is_file():
            await gateway.state.read_once()
        return None
    try:
        await gateway.state.read_once()
    except StoreDownError as error:
        return error.reason
    return None


def _budget_text(budget: DayOfProbes) -> str:
    def amount(tokens: int, cost: object) -> str:
        return f"{tokens} tokens" if cost is None else f"{tokens} tokens (costing {cost})"

    text = f"probes may spend {amount(budget.probe_tokens_per_day, budget.most_cost)} a day"
    if budget.probe_tokens_per_day:
        text += f"; expect about {amount(budget.first_day_tokens, budget.first_day_cost)} on the first day of use"
        text += f", and {amount(budget.later_day_tokens, budget.later_day_cost)} a day after"
    if budget.probe_tokens_per_day and budget.most_cost is None:
        text += ". Give its models `prices` to see the cost"
    return text


def _describe(gateway: Gateway, policy: Policy) -> dict[str, Any]:
    routes = [gateway.rules.route(policy, name) for name in gateway.rules.models_of(policy)]
    effective = asdict(policy) | {
        "api_keys": len(policy.api_keys),
        "models": [route.model for route in routes],
        "credentials": {
            name: {"urls": [replica.url for replica in own.urls], "dedicated": own.dedicated}
            for name, own in policy.credentials.items()
        },
    }
    models = {
        route.model: {
            "upstream": route.upstream_name,
            "kind": route.upstream.kind,
            **report_of(policy, route, gateway.isolation, gateway.rules.group_of(policy)),
        }
        for route in routes
    }
    return {"policy": effective, "models": models}


def _print_tenant(tenant: str, description: dict[str, Any]) -> None:
    print(f"tenant {tenant}")
    settings = {key: value for key, value in description["policy"].items() if key not in ("tenant", "version")}
    print_table([(key, _brief(value)) for key, value in settings.items()], indent="  ")
    for name, model in description["models"].items():
        print(
            printable(f"  model {name}, on {model['upstream']} ({model['kind']}): {model['level']} ({model['label']})")
        )
        rows = [
            (
                f"partition: {dialect}",
                ", ".join(dict.fromkeys([wall["state"], wall["verdict"], *["held"] * wall["held"]])),
                wall["detail"],
            )
            for dialect, wall in model["partition"].items()
        ]
        print_table(
            rows + [(key, wall["state"], wall["detail"]) for key, wall in model["walls"].items()], indent="    "
        )
    print()


def _brief(value: object) -> str:
    if isinstance(value, dict):
        parts = [f"{key}: {_brief(item)}" for key, item in value.items() if item not in (None, (), [])]
        return "; ".join(parts) or "none"
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value)) or "none"
    return str(value)
