"""Writes the chart's values schema, from its values file and from the gateway's own settings."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import yaml

from cachewall.config.policy import Policy
from cachewall.config.settings import Settings, Upstream
from cachewall.config.values import Secret
from cachewall.upstreams.kinds import KINDS

CHART = Path(__file__).parent / "cachewall"

SET_BY_THE_CHART = ("version", "listen", "secret", "policies", "state", "admin", "drain_seconds")
OPEN_MAPS = ("resources", "annotations")  # whose keys are Kubernetes' own
CHOICES = {
    "logLevel": ["info", "warning", "error"],
    "check": ["canary", "neighbour", "timing", "boundary", "signals", "all"],
    "pullPolicy": ["Always", "IfNotPresent", "Never"],
    "type": ["ClusterIP", "NodePort", "LoadBalancer"],
}
SCALAR = {"type": ["string", "number", "boolean", "null"]}


def closed(properties: dict[str, Any], *more_types: str) -> dict[str, Any]:
    return {"type": ["object", *more_types], "additionalProperties": False, "properties": properties}


def of_default(key: str, value: Any) -> dict[str, Any]:
    if key in CHOICES:
        return {"enum": CHOICES[key]}
    if isinstance(value, dict) and value and key not in OPEN_MAPS:
        return closed({name: of_default(name, item) for name, item in value.items()})
    if type(value) is int:
        return {
            "type": "integer",
            "minimum": int(key in ("runAsUser", "workers", "port", "minReplicas", "maxReplicas")),
        }
    return {"type": {dict: "object", list: "array", bool: "boolean", str: "string"}[type(value)]}


def of_hint(hint: Any, leave_out: tuple[str, ...] = ()) -> dict[str, Any]:
    """Keys and words are checked here. The gateway reads numbers and names itself, in more forms than JSON has."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return {"enum": [*arguments, *[False] * ("off" in arguments)]}  # Helm turns `off` into `false`.
    if origin is not Annotated and type(None) in arguments:
        return of_hint(arguments[0])
    if origin is tuple:
        return {"if": {"type": "array"}, "then": {"items": of_hint(arguments[0])}, "else": of_hint(arguments[0])}
    if origin is Mapping:
        return {"type": ["object", "null"], "additionalProperties": of_hint(arguments[1])}
    if hint is Secret:
        return closed({"env": SCALAR, "file": SCALAR})
    if not dataclasses.is_dataclass(hint):
        return SCALAR
    hints = get_type_hints(hint, include_extras=True)
    properties = {
        field.name: of_hint(hints[field.name]) for field in dataclasses.fields(hint) if field.name not in leave_out
    }
    properties |= {"kind": {"enum": list(KINDS)}} if hint is Upstream else {}
    return closed(properties, "null", *["string"] * hasattr(hint, "SHORTHAND"))


def schema() -> str:
    values = of_default("", yaml.safe_load((CHART / "values.yaml").read_text()))
    values["properties"] |= {
        "global": {"type": "object"},
        "config": of_hint(Settings, SET_BY_THE_CHART),
        "tenants": {"type": "object", "additionalProperties": of_hint(Policy, ("tenant",))},
    }
    sections = (f"    {json.dumps(name)}: {json.dumps(part)}" for name, part in values.pop("properties").items())
    head = json.dumps({"$schema": "http://json-schema.org/draft-07/schema#", **values})[:-1]
    return head + ',\n  "properties": {\n' + ",\n".join(sections) + "\n  }\n}\n"


if __name__ == "__main__":
    (CHART / "values.schema.json").write_text(schema())
