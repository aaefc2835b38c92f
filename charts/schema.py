"""Writes the chart's values.schema.json, from its values file and from the gateway's own settings.

Run it as `python -m charts.schema`.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import yaml

from cachewall.config.declared_text import DeclaredText, DeclaredTools
from cachewall.config.network import HeaderValue, NamedFile, ProxyUrl
from cachewall.config.policy import Policy
from cachewall.config.reader import fields_of
from cachewall.config.settings import Settings, Upstream
from cachewall.config.values import Secret
from cachewall.providers.kinds import KINDS

JsonSchema = dict[str, Any]

CHART = Path(__file__).parent / "cachewall"

SETTINGS_SET_BY_THE_CHART = ("version", "listen", "secret", "policies", "state", "admin", "drain_seconds", "tls")
FREE_FORM_KEYS = ("resources", "annotations", "labels")  # maps whose keys are Kubernetes' own
POSITIVE_KEYS = ("runAsUser", "workers", "port", "minReplicas", "maxReplicas")
CHOICES_BY_KEY = {
    "logLevel": ["info", "warning", "error"],
    "check": ["canary", "neighbour", "timing", "boundary", "signals", "all"],
    "pullPolicy": ["Always", "IfNotPresent", "Never"],
    "type": ["ClusterIP", "NodePort", "LoadBalancer"],
}
JSON_TYPES = {dict: "object", list: "array", bool: "boolean", str: "string"}
ANY_SCALAR = {"type": ["string", "number", "boolean", "null"]}


def strict_object(properties: dict[str, JsonSchema], *other_types: str) -> JsonSchema:
    """Describe an object that has no keys but these. A value of one of `other_types` may stand in its place."""
    return {"type": ["object", *other_types], "additionalProperties": False, "properties": properties}


def schema_of_default(key: str, value: Any) -> JsonSchema:
    """Describe an entry of values.yaml, going by its default value."""
    if key in CHOICES_BY_KEY:
        return {"enum": CHOICES_BY_KEY[key]}
    if isinstance(value, dict) and value and key not in FREE_FORM_KEYS:
        return strict_object({name: schema_of_default(name, item) for name, item in value.items()})
    if type(value) is int:
        if key in POSITIVE_KEYS:
            return {"type": "integer", "minimum": 1}
        return {"type": "integer", "minimum": 0}
    return {"type": JSON_TYPES[type(value)]}


def schema_of_hint(hint: Any) -> JsonSchema:
    """Describe one of the gateway's settings, going by its type hint.

    Only keys and choices are checked here. The gateway reads numbers and names itself, in more forms than JSON has.
    """
    origin = get_origin(hint)
    arguments = get_args(hint)
    if origin is Literal:
        choices = list(arguments)
        if "off" in choices:
            choices.append(False)  # Helm turns `off` into `false`.
        return {"enum": choices}
    if origin is not Annotated and type(None) in arguments:
        return schema_of_hint(arguments[0])
    if origin is tuple:  # A single item may stand for a list.
        item_schema = schema_of_hint(arguments[0])
        return {"if": {"type": "array"}, "then": {"items": item_schema}, "else": item_schema}
    if origin is Mapping:
        return {"type": ["object", "null"], "additionalProperties": schema_of_hint(arguments[1])}
    if hint is Secret:
        return strict_object({"env": ANY_SCALAR, "file": ANY_SCALAR})
    if hint in (HeaderValue, ProxyUrl):
        return strict_object({"env": ANY_SCALAR, "file": ANY_SCALAR}, "string", "number", "boolean")
    if hint in (DeclaredText, DeclaredTools, NamedFile):
        return strict_object({"file": ANY_SCALAR}, "string")
    if dataclasses.is_dataclass(hint):
        return schema_of_dataclass(hint)
    return ANY_SCALAR


def schema_of_dataclass(section: Any, leave_out: tuple[str, ...] = ()) -> JsonSchema:
    """Describe a section of the gateway's settings or of a policy."""
    properties = {
        name: schema_of_hint(hint) for name, hint in fields_of(section).hints.items() if name not in leave_out
    }
    if section is Upstream:
        properties["kind"] = {"enum": list(KINDS)}
    if hasattr(section, "SHORTHAND"):
        return strict_object(properties, "null", "string")
    return strict_object(properties, "null")


def format_schema(root: JsonSchema) -> str:
    """Write a schema as JSON with one line for each top-level value, so that a diff shows which of them changed."""
    header = {keyword: value for keyword, value in root.items() if keyword != "properties"}
    opening = json.dumps(header).removesuffix("}")
    lines = [f"    {json.dumps(name)}: {json.dumps(part)}" for name, part in root["properties"].items()]
    return opening + ',\n  "properties": {\n' + ",\n".join(lines) + "\n  }\n}\n"


def schema() -> str:
    """Return the text of values.schema.json."""
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    root = {"$schema": "http://json-schema.org/draft-07/schema#", **schema_of_default("", defaults)}
    policy_schema = schema_of_dataclass(Policy, leave_out=("tenant",))
    root["properties"] |= {
        "global": {"type": "object"},
        "config": schema_of_dataclass(Settings, leave_out=SETTINGS_SET_BY_THE_CHART),
        "tenants": {"type": "object", "additionalProperties": policy_schema},
    }
    return format_schema(root)


if __name__ == "__main__":
    (CHART / "values.schema.json").write_text(schema())
