"""Putting the partition's canary at the very front of each part of a request that may open its prompt."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from msgspec import Struct

from cachewall.dialects.conversations import SYSTEM_ROLES, is_message, opening_user_turns
from cachewall.dialects.json_values import Json, strings_in
from cachewall.providers.kinds import Rendering
from cachewall.walls.canary import line_of

_MAX_NAME_CHARACTERS = 64  # the providers' limit


class Marker(Struct, frozen=True):
    """The canary that partitions a request's cache, and what decides where it must go."""

    canary: str
    rendering: Rendering
    system_only: bool = False  # for a probe that tests whether the system text covers the turns behind it

    @property
    def line(self) -> str:
        """The canary as it stands at the front of a text."""
        return line_of(self.canary)


class CategorizedTool(Struct, frozen=True):
    """A tool's definition, and a category such as its type. An engine may leave a whole category out of the prompt."""

    category: Hashable
    definition: Json


def messages_to_mark(turns: Sequence[Json], marker: Marker, *, has_separate_system: bool) -> list[Json]:
    """Return every system message and the user's opening turns, since a template may keep or hoist any one of them.

    The choice does not change as a conversation grows, so each turn's prompt still extends the one before.
    """
    system_messages = [turn for turn in turns if turn.get("role") in SYSTEM_ROLES and is_message(turn)]
    starts_with_system = has_separate_system or (bool(system_messages) and system_messages[0] is turns[0])
    if marker.system_only or (starts_with_system and marker.rendering.keeps_order):
        return system_messages
    return system_messages + opening_user_turns(filter(is_message, turns))


def tools_to_mark(tools: Iterable[CategorizedTool], tool_choice: object) -> list[Json]:
    """Return the tools that may come first: the first of each category, and those that `tool_choice` names."""
    chosen_names = _names_in(tool_choice)
    definitions: list[Json] = []
    seen_categories: set[Hashable] = set()
    for tool in tools:
        if tool.category not in seen_categories or tool.definition.get("name") in chosen_names:
            definitions.append(tool.definition)
        seen_categories.add(tool.category)
    return definitions


def mark_content(message: Json, line: str, part_type: str = "text") -> None:
    """Start a message's content with `line`. In a list of parts it joins the first, if that is of `part_type`."""
    content: Any = message.get("content")
    if not isinstance(content, list):
        message["content"] = line + (content or "")
    elif content and content[0].get("type") == part_type:
        first_part, *other_parts = content
        # The type and the text become the part's first keys.
        marked_part = {"type": part_type, "text": ""} | first_part
        marked_part["text"] = line + (first_part.get("text") or "")
        message["content"] = [marked_part, *other_parts]
    else:
        message["content"] = [{"type": part_type, "text": line}, *content]


def mark_name(named: Json, prefix: str) -> None:
    """Start the name of a speaker or of an output schema with `prefix`. A name within the providers' limit stays so."""
    name = named.get("name")
    if not name:
        return
    marked_name = prefix + name
    if len(name) <= _MAX_NAME_CHARACTERS:
        marked_name = marked_name[:_MAX_NAME_CHARACTERS]
    named["name"] = marked_name


def mark_description(described: Json, line: str) -> None:
    """Start the description of a tool or a schema with `line`, and make that its first key."""
    description = described.pop("description", None)
    if not isinstance(description, str):
        description = ""
    other_fields = dict(described)
    described.clear()
    described["description"] = line + description
    described.update(other_fields)


def mark_output_format(output_format: Json, marker: Marker, *, has_name_field: bool = True) -> None:
    """Mark an output format's name, its description and its schema's. Providers differ on which comes first.

    In a dialect whose formats have a name field, a probe's has a name, so one without gets the marker for a name.
    """
    mark_name(output_format, marker.canary)
    if has_name_field and not output_format.get("name") and not marker.rendering.keeps_order:
        output_format["name"] = marker.canary
    schema = output_format.get("schema")
    if output_format.get("description") or not schema:
        mark_description(output_format, marker.line)
    if schema:
        # A copy: this is still the tenant's own object, and a fallback starts from it again.
        output_format["schema"] = dict(schema)
        mark_description(output_format["schema"], marker.line)


def _names_in(tool_choice: object) -> set[str]:
    """Return every string under a key `name`, at any depth."""
    names: set[str] = set()
    if isinstance(tool_choice, dict):
        names.update(strings_in(tool_choice.get("name")))
        tool_choice = list(tool_choice.values())
    if isinstance(tool_choice, list):
        for element in tool_choice:
            names |= _names_in(element)
    return names
