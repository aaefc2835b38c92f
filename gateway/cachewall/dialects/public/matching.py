"""Finding a public prefix at the start of a rebuilt request, or saying why one that comes close is not there.

A reason is for the operator's log, so it holds none of the tenant's text.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from cachewall.dialects.base import SystemText
from cachewall.dialects.json_values import Json, text_of
from cachewall.dialects.public.declared import PublicPrefix, plain_tool

_NEAR_CHARACTERS = 32  # that a system text must have in common with a prefix to come close to it
_MAX_LEAD_CHARACTERS = 4096  # of other text, behind which a prefix is still noticed
_MAX_PARTS = 16  # over which the declared text may be spread
_TEXT_PARTS = ("text", "input_text")


class NearMiss(NamedTuple):
    """A prefix that a request does not use, although it comes close."""

    prefix: PublicPrefix
    reason: str


class Match(NamedTuple):
    """A prefix that a request starts with."""

    prefix: PublicPrefix
    rest: str | list[Json]  # of the system text, as a string or as parts, whichever it came as

    @property
    def has_own_system_text(self) -> bool:
        """Whether the tenant has anything of its own in that system text."""
        return bool(text_of(self.rest).strip())


def find_prefix(prefixes: Sequence[PublicPrefix], system: SystemText, tools: list[Json]) -> Match | NearMiss | None:
    """Return the first prefix that a request starts with, or else the one that it comes closest to."""
    other_tools = None
    for prefix in prefixes:
        rest = _rest_after(prefix.text, system.content)
        if rest is None:
            continue
        difference = _difference_in_tools(prefix, tools)
        if not difference:
            return Match(prefix, rest)
        other_tools = other_tools or NearMiss(prefix, difference)
    return other_tools or _closest(prefixes, system.content)


def _rest_after(declared: str, content: str | list[Json]) -> str | list[Json] | None:
    """Return what follows the declared text, or None if the content does not start with it.

    A break between two parts may stand for the line ends that the declared text has there.
    """
    if isinstance(content, str):
        return content[len(declared) :] if content.startswith(declared) else None
    for index, part in enumerate(content[:_MAX_PARTS]):
        text = part.get("text")
        if part.get("type") not in _TEXT_PARTS or not isinstance(text, str):
            return None
        if text.startswith(declared):
            return [part | {"text": text[len(declared) :]}, *content[index + 1 :]]
        if not declared.startswith(text):
            return None
        declared = declared[len(text) :]
        if index + 1 < len(content) and not text_of([content[index + 1]]).startswith(declared[:1]):
            declared = declared.lstrip("\r\n")
    return None


def _difference_in_tools(prefix: PublicPrefix, tools: list[Json]) -> str:
    if len(tools) != len(prefix.tools):
        return f"the request has {len(tools)} tools, and {len(prefix.tools)} are declared"
    for number, (tool, declared) in enumerate(zip(tools, prefix.tools, strict=True), start=1):
        if plain_tool(tool) != declared:
            return f"tool number {number} differs from the declared one"
    return ""


def _closest(prefixes: Sequence[PublicPrefix], content: str | list[Json]) -> NearMiss | None:
    if not isinstance(content, str):
        content = "\n\n".join(text_of([part])[: len(prefixes[0].text)] for part in content[:_MAX_PARTS])
    closest = max(prefixes, key=lambda prefix: _common_length(prefix.text, content))
    common = _common_length(closest.text, content)
    if common >= min(_NEAR_CHARACTERS, len(closest.text) // 2 + 1):
        line = closest.text.count("\n", 0, common) + 1
        return NearMiss(closest, f"the system text differs from it at character {common + 1}, on line {line}")
    for prefix in prefixes:
        position = content.find(prefix.text[: 2 * _NEAR_CHARACTERS], 0, _MAX_LEAD_CHARACTERS)
        if position > 0:
            return NearMiss(prefix, f"the system text has {position} other characters ahead of it")
    return None


def _common_length(declared: str, text: str) -> int:
    """Return how many characters two texts start with alike."""
    return bisect_left(range(len(declared)), True, key=lambda last: not text.startswith(declared[: last + 1]))
