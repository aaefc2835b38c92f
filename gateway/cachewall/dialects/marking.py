"""Putting a line of the gateway's at the very front of a rebuilt request's parts."""

from itertools import takewhile
from typing import Any

from cachewall.dialects.shapes import Json

SYSTEM_ROLES = ("system", "developer")


def marked(content: Any, line: str, part_type: str = "text") -> Any:
    """A message's content, of either form, with `line` first."""
    if not isinstance(content, list):
        return line + (content or "")
    if content and content[0].get("type") == part_type:
        return [content[0] | {"text": line + (content[0].get("text") or "")}, *content[1:]]
    return [{"type": part_type, "text": line}, *content]


def opening_messages(messages: list[Json]) -> list[Json]:
    """Those that a chat template may put first: some keep only the last system message, and some hoist one."""
    leading = list(takewhile(lambda message: message.get("role") in SYSTEM_ROLES, messages))
    return leading or [messages[0], *[message for message in messages if message.get("role") in SYSTEM_ROLES][:1]]


def describe(target: Json, line: str, *ahead_of: str) -> None:
    """Start `target`'s description with `line`. It moves only if it would follow one of the keys named."""
    description = target.get("description")
    text = line + (description if isinstance(description, str) else "")
    keys = list(target)
    at = next((i for i, key in enumerate(keys) if key == "description" or key in ahead_of), len(keys))
    rest = {key: target.pop(key) for key in keys[at:]}
    rest.pop("description", None)
    target.update({"description": text} | rest)


def mark_format(wrapper: Json, line: str) -> None:
    """Providers differ on whether the wrapper's description or the schema's own comes first, or at all."""
    schema = wrapper.get("schema")
    if wrapper.get("description") or not schema:
        describe(wrapper, line, "schema")
    if schema:
        wrapper["schema"] = dict(schema)  # The tenant's own is not rebuilt, and a fallback starts from it again.
        describe(wrapper["schema"], line, *schema)
