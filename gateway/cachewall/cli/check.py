"""`cachewall check`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from cachewall.cli.output import print_json, print_table, printable
from cachewall.config.load import Config, load_config
from cachewall.config.policy import Policy
from cachewall.config.problems import ConfigError
from cachewall.proxy.posture import partitions_of, unenforced, walls_of
from cachewall.upstreams.routes import route_for


def run_check(path: Path, *, as_json: bool) -> int:
    try:
        config = load_config(path)
    except ConfigError as error:
        if as_json:
            print_json({"ok": False, "errors": [problem._asdict() for problem in error.problems]})
        raise
    tenants = {tenant: _describe(config, policy) for tenant, policy in sorted(config.policies.items())}
    warnings = [*config.warnings, *unenforced(config)]
    if as_json:
        print_json({"ok": True, "errors": [], "warnings": warnings, "tenants": tenants})
        return 0
    for tenant, description in tenants.items():
        _print_tenant(tenant, description)
    for warning in warnings:
        print(f"warning: {printable(warning)}")
    print(f"{printable(str(path))} is valid. Tenants: {len(tenants)}. Models: {len(config.settings.models)}.")
    return 0


def _describe(config: Config, policy: Policy) -> dict[str, Any]:
    routes = [route_for(config.settings, policy, name) for name in config.settings.models if policy.allows(name)]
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
            "partition": {name: wall._asdict() for name, wall in partitions_of(policy, route).items()},
            "walls": {name: wall._asdict() for name, wall in walls_of(policy, route).items()},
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
        walls = {f"partition: {dialect}": wall for dialect, wall in model["partition"].items()} | model["walls"]
        print_table([(key, wall["state"], wall["detail"]) for key, wall in walls.items()], indent="    ")
    print()


def _brief(value: object) -> str:
    if isinstance(value, dict):
        parts = [f"{key}: {_brief(item)}" for key, item in value.items() if item not in (None, (), [])]
        return "; ".join(parts) or "none"
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value)) or "none"
    return str(value)
