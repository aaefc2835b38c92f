"""The text and the tools that an operator declares public, as they are read from a file or from cachewall.yaml."""

import json
from dataclasses import dataclass, field

from cachewall.config.json_members import unique_members


@dataclass(frozen=True)
class DeclaredText:
    """The start of a system text, with line feeds for line ends and no white space at its end."""

    value: str = field(repr=False)


@dataclass(frozen=True)
class DeclaredTools:
    """A list of tools in any one dialect's form."""

    json: str = field(repr=False)


def parse_text(text: str) -> DeclaredText:
    """Parse a declared text. Editors differ in their line ends, and in what they leave at the end of a file."""
    value = text.replace("\r\n", "\n").replace("\r", "\n").rstrip()
    if not value:
        raise ValueError("is empty")
    if "\0" in value:
        raise ValueError("is not plain text")
    return DeclaredText(value)


def parse_tools(text: str) -> DeclaredTools:
    """Parse the JSON of a request's `tools`."""
    try:
        tools = json.loads(text, object_pairs_hook=unique_members, parse_constant=_refuse_constant)
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON: {error.msg} on line {error.lineno}, column {error.colno}") from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    if not isinstance(tools, list):
        raise ValueError("must be a JSON list, as a request's `tools` is")
    for number, tool in enumerate(tools, start=1):
        if not isinstance(tool, dict) or not isinstance(tool.get("type") or tool.get("name"), str):
            raise ValueError(f"has no `type` or `name` in its tool number {number}")
    return DeclaredTools(json.dumps(tools))


def _refuse_constant(name: str) -> None:
    raise ValueError(f"is not JSON: it has {name}")
