"""`cachewall check`."""

import asyncio
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cachewall.cli.output import print_json, print_table, printable
from cachewall.cli.session import idle_gateway
from cachewall.config.load import Config, load_config
from cachewall.config.policy import Policy
from cachewall.config.problems import ConfigError
from cachewall.probes.budget import daily_tokens
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.measure import load_tokenizers
from cachewall.proxy.posture import partitions_of, walls_of
from cachewall.state.embedded import FILE_NAME

_ROTATION = "a new secret changes every marker, which breaks signed thinking blocks in conversations begun before it"


def run_check(path: Path, *, as_json: bool) -> int:
    try:
        config = load_config(path)
    except ConfigError as error:
        if as_json:
            print_json({"ok": False, "errors": [problem._asdict() for problem in error.problems]})
        raise
    tenants = asyncio.run(_describe_all(config))
    budgets = {
        name: {"probe_tokens_per_day": daily_tokens(upstream)} for name, upstream in config.settings.upstreams.items()
    }
    warnings = [*config.warnings, *([_ROTATION] if config.settings.previous_secrets else [])]
    if as_json:
        print_json({"ok": True, "errors": [], "warnings": warnings, "upstreams": budgets, "tenants": tenants})
        return 0
    for tenant, description in tenants.items():
        _print_tenant(tenant, description)
    for name, budget in budgets.items():
        print(printable(f"upstream {name}: probes may spend {budget['probe_tokens_per_day']} tokens a day"))
    for warning in warnings:
        print(f"warning: {printable(warning)}")
    print(f"{printable(str(path))} is valid. Tenants: {len(tenants)}. Models: {len(config.settings.models)}.")
    return 0


async def _describe_all(config: Config) -> dict[str, Any]:
    """It stays offline, so it shows the proofs of an embedded store and not those in Redis."""
    state = config.settings.state
    stored = isinstance(state, Path) and (state / FILE_NAME).is_file()
    load_tokenizers(config)
    async with idle_gateway(config, with_state=stored) as gateway:
        return {tenant: _describe(gateway, policy) for tenant, policy in sorted(config.policies.items())}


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
            "partition": {
                name: wall._asdict() for name, wall in partitions_of(policy, route, gateway.assessor).items()
            },
            "walls": {name: wall._asdict() for name, wall in walls_of(policy, route, gateway.assessor).items()},
        }
        for route in routes
    }
    return {"policy": effective, "models": models}


def _print_tenant(tenant: str, description: dict[str, Any]) -> None:
    print(f"tenant {tenant}")
    settings = {key: value for key, value in description["policy"].items() if key not in ("tenant", "version")}
    print_table([(key, _brief(value)) for key, value in settings.items()], indent="  ")
    for name, model in description["models"].items():
        print(printable(f"  model {name}, on {model['upstream']} ({model['kind']})"))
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
