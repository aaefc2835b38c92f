"""A public prefix as the operator declared it, in a form that a request of any dialect can be compared with."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256

from cachewall.config.settings import PublicPrefixSettings
from cachewall.dialects.json_values import Json, object_at


@dataclass(frozen=True)
class PublicPrefix:
    """A system text's start, and the tools that go with it."""

    name: str
    digest: str  # of the text and the tools; a changed prefix is another one
    text: str = field(compare=False, repr=False)
    tools: list[Json] = field(compare=False, repr=False)  # as `plain_tool` gives them
    size_bytes: int = field(compare=False)

    @classmethod
    def of(cls, name: str, text: str, tools: list[Json]) -> "PublicPrefix":
        """Make a prefix of a text, and of tools in any dialect's form."""
        plain_tools = [plain_tool(tool) for tool in tools]
        content = json.dumps([text, plain_tools])
        size_bytes = len(text.encode(errors="surrogatepass")) + len(json.dumps(plain_tools))
        return cls(name, sha256(content.encode()).hexdigest(), text, plain_tools, size_bytes)


def prefixes_of(declared: Mapping[str, PublicPrefixSettings]) -> tuple[PublicPrefix, ...]:
    """Return a model's prefixes, the longest first. A text of several lines also counts with Windows' line ends."""
    prefixes = []
    for name, settings in declared.items():
        tools = json.loads(settings.tools.json) if settings.tools else []
        text = settings.system.value
        for spelling in dict.fromkeys([text, text.replace("\n", "\r\n")]):
            prefixes.append(PublicPrefix.of(name, spelling, tools))
    return tuple(sorted(prefixes, key=lambda prefix: len(prefix.text), reverse=True))


def plain_tool(tool: Json) -> Json:
    """Return a tool in the one form that is the same in every dialect, with nothing that only repeats a default."""
    tool_type = tool.get("type") or "custom"
    fields = {**tool, **object_at(tool, tool_type)}  # Chat has the definition under the type's name.
    if "input_schema" in fields or not tool.get("type"):  # as in Messages
        fields["parameters"] = fields.pop("input_schema", None)
        tool_type = "function"

    plain = {"type": tool_type}
    for key, value in fields.items():
        is_default = value is False or value in (None, "")  # Zero equals False, but is a value.
        if key not in ("type", "function", "custom", "cache_control", "parameters") and not is_default:
            plain[key] = value
    parameters = object_at(fields, "parameters")
    if any(value for key, value in parameters.items() if key != "type"):
        plain["parameters"] = parameters if "type" in parameters else {"type": "object", **parameters}
    return plain
