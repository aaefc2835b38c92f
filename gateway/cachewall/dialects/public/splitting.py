"""Writing a request that uses a public prefix: first the declared part, the same for everyone, and then the marker."""

from collections.abc import Iterator
from typing import Literal

from cachewall.dialects.base import SystemText
from cachewall.dialects.json_values import Json, object_at
from cachewall.dialects.public.matching import Match
from cachewall_wire.long_job import checkpoint

# The field by which a part ends a cache entry, where an upstream ends none by itself.
Breakpoint = Literal["cache_control", "prompt_cache_breakpoint"]

_MAX_CACHE_CONTROLS = 4  # in one request, by Anthropic's rule
_SCHEMA_KEYS = ("parameters", "input_schema")
_LEADING_KEYS = ("type", "name", "description")  # of a tool's definition


def as_declared(tools: list[Json], match: Match) -> list[Json]:
    """Return a request's tools with the declared order of keys, and no breakpoint. A template may print that order."""
    written = []
    for tool, declared in zip(tools, match.prefix.tools, strict=True):
        checkpoint()
        tool_type = tool.get("type")
        if tool_type and object_at(tool, tool_type):
            written.append({"type": tool_type, tool_type: _definition(tool[tool_type], declared)})
        else:
            written.append(_definition(tool, declared))
    return written


def write_system_text(system: SystemText, match: Match, line: str, ending: Breakpoint | None) -> None:
    """Write the declared text, then a canary's `line` if there is one, and then the rest of the system text."""
    declared = match.prefix.text
    separator = f"\n{line}" if line else ""
    rest = match.rest
    if isinstance(rest, str):
        if not ending:
            system.write(declared + separator + rest)
            return
        rest = [{"type": system.part_type, "text": rest}]

    first, *others = rest
    if not ending:
        system.write([first | {"text": declared + separator + first["text"]}, *others])
        return
    public_part = {"type": system.part_type, "text": declared, ending: _breakpoint(ending)}
    system.write([public_part, first | {"text": separator + first["text"]}, *others])


def fit_cache_controls(request: Json, system: SystemText) -> None:
    """Make a Messages request valid again, once its public part has got a breakpoint.

    That part lives as long as the longest-lived that follows it, and the tenant's earliest gives way if it must.
    """
    holders = list(_with_cache_control([system.content, request["messages"]]))
    if object_at(request, "cache_control"):
        holders.append(request)
    public_part, *others = holders
    if any(holder["cache_control"].get("ttl") == "1h" for holder in others):
        public_part["cache_control"]["ttl"] = "1h"
    if len(others) == _MAX_CACHE_CONTROLS:
        del others[0]["cache_control"]


def _breakpoint(ending: Breakpoint) -> Json:
    if ending == "cache_control":
        return {"type": "ephemeral"}
    return {"mode": "explicit"}


def _with_cache_control(values: list[object]) -> Iterator[Json]:
    """Yield the blocks that have a breakpoint, in the order of the prompt."""
    for value in values:
        checkpoint()
        if isinstance(value, list):
            yield from _with_cache_control(value)
        elif isinstance(value, dict):
            yield from _with_cache_control([value.get("source"), value.get("content")])
            if object_at(value, "cache_control"):
                yield value


def _definition(definition: Json, declared: Json) -> Json:
    """Return a tool's definition with the declared values, which equal its own but for the order of their keys."""
    written = {}
    for key in sorted(definition, key=_place_of):
        declared_key = "parameters" if key in _SCHEMA_KEYS else key
        if key == "type":
            written[key] = definition[key]
        elif declared_key in declared:
            written[key] = declared[declared_key]
        elif key in _SCHEMA_KEYS:
            written[key] = {"type": "object", "properties": {}} | _if_closed(object_at(definition, key))
        elif definition[key] is False:  # Responses reads a missing `strict` as true.
            written[key] = False
    return written


def _if_closed(schema: Json) -> Json:
    """Return what a strict tool's empty schema must still say."""
    if schema.get("additionalProperties") is False:
        return {"required": [], "additionalProperties": False}
    return {}


def _place_of(key: str) -> tuple[int, str]:
    """Return what a definition's keys are sorted by: the leading ones in their order, and the rest by name."""
    if key in _LEADING_KEYS:
        return _LEADING_KEYS.index(key), key
    return len(_LEADING_KEYS), key
