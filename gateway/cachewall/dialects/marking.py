"""Putting the partition's canary at the very front of each part of a request that may open its prompt."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from cachewall.dialects.forms import SYSTEM_ROLES, Rendering, opening_user_turns, strings_in
from cachewall.dialects.shapes import Json
from cachewall.walls.canary import line_of

_MAX_NAME_CHARACTERS = 64


class Marker(NamedTuple):
    canary: str
    rendering: Rendering
    system_only: bool = False  # for a probe that tests whether the system text covers the turns behind it

    @property
    def line(self) -> str:
        return line_of(self.canary)


def marked(content: Any, line: str, part_type: str = "text") -> Any:
    """A message's content, of either form, with `line` first."""
    if not isinstance(content, list):
        return line + (content or "")
    if content and content[0].get("type") == part_type:
        text = line + (content[0].get("text") or "")
        return [{"type": part_type, "text": text, **(content[0] | {"text": text})}, *content[1:]]
    return [{"type": part_type, "text": line}, *content]


def messages_to_mark(turns: Sequence[Json], marker: Marker, *, system_leads: bool) -> list[Json]:
    """Every system message and the user's opening turns, since a template may keep or hoist any one of them.

    The choice does not change as a conversation grows, so each turn's prompt still extends the one before.
    """
    messages = [turn for turn in turns if turn.get("type") in (None, "message")]
    chosen = [message for message in messages if message.get("role") in SYSTEM_ROLES]
    starts_with_system = system_leads or (bool(chosen) and chosen[0] is turns[0])
    if marker.system_only or (starts_with_system and marker.rendering.keeps_order):
        return chosen
    return chosen + opening_user_turns(messages)


def tools_to_mark(sorted_out: Iterable[tuple[Hashable, Json]], choice: object) -> list[Json]:
    """Those that may come first once an engine has left out a sort of tool, or all but the tools in `choice`.

    Each tool comes with its sort, such as its type.
    """
    chosen_names = _names_in(choice)
    found: list[Json] = []
    seen: set[Hashable] = set()
    for sort, tool in sorted_out:
        if sort not in seen or tool.get("name") in chosen_names:
            found.append(tool)
        seen.add(sort)
    return found


def _names_in(choice: object) -> set[str]:
    if isinstance(choice, list):
        return {name for element in choice for name in _names_in(element)}
    if isinstance(choice, dict):
        return set(strings_in(choice.get("name"))) | _names_in(list(choice.values()))
    return set()


def mark_name(holder: Json, prefix: str) -> None:
    """Start the name of a speaker or of an output schema with `prefix`. A name within providers' limit stays so."""
    if name := holder.get("name"):
        limit = _MAX_NAME_CHARACTERS if len(name) <= _MAX_NAME_CHARACTERS else None
        holder["name"] = (prefix + name)[:limit]


def describe(target: Json, line: str) -> None:
    """Start `target`'s description with `line`, and make that its first key."""
    description = target.pop("description", None)
    front = {"description": line + (description if isinstance(description, str) else "")}
    rest = dict(target)
    target.clear()
    target.update(front | rest)


def mark_format(wrapper: Json, marker: Marker, *, named: bool = True) -> None:
    """Providers differ on which comes first: the schema's name, the wrapper's description or the schema's own.

    In a dialect whose schemas are `named`, a probe's has a name, so one without gets the marker for a name.
    """
    schema = wrapper.get("schema")
    mark_name(wrapper, marker.canary)
    if named and not wrapper.get("name") and not marker.rendering.keeps_order:
        wrapper["name"] = marker.canary
    if wrapper.get("description") or not schema:
        describe(wrapper, marker.line)
    if schema:
        wrapper["schema"] = dict(schema)  # The tenant's own is not rebuilt, and a fallback starts from it again.
        describe(wrapper["schema"], marker.line)
