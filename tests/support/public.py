"""Requests that start with a public prefix, and gateways that declare one."""

import json

from tests.support.deployment import QUICK_DEADLINES
from tests.support.requests import PATHS, SCHEMA, plain
from tests.support.servers import eventually

DECLARED = "\n".join(f"Rule {number} is that the support desk answers in plain words." for number in range(30))
FUNCTIONS = [
    {"name": "weather", "description": "Says what the weather is like.", "parameters": SCHEMA},
    {"name": "clock", "description": "Says what time it is.", "parameters": SCHEMA},
]


def tools_in(dialect, functions=FUNCTIONS):
    if dialect == "chat":
        return [{"type": "function", "function": dict(function)} for function in functions]
    if dialect == "responses":
        return [{"type": "function", **function} for function in functions]
    return [{"input_schema" if key == "parameters" else key: item for key, item in each.items()} for each in functions]


def with_system(dialect, system, question="Hello", **more):
    request = plain(dialect, question, **more)
    if dialect == "chat":
        return request | {"messages": [{"role": "system", "content": system}, *request["messages"]]}
    return request | {"instructions" if dialect == "responses" else "system": system}


def declaring(system=DECLARED, tools=None, name="served", **model):
    """The settings of a model with one public prefix, `support`."""
    prefix = {"system": system} | ({"tools": json.dumps(tools)} if tools else {})
    entry = {"upstream": "pool", "name": name, "deadlines": QUICK_DEADLINES, "public_prefixes": {"support": prefix}}
    return {"models": {"chat": entry | model}}


def wait_until_public(gateway, log_line, dialect, request, tenant="a", timeout=90):
    """Send a request until the probes have proved all that it needs, and it shares its prefix."""

    def is_shared():
        reply = gateway.post(PATHS[dialect], tenant, json=request)
        assert reply.status_code == 200, reply.text
        return "public_prefix" in log_line(reply)

    eventually(is_shared, timeout)
