"""Tool calls, in the form that a model's chat template has taught it."""

import json
import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Json = dict[str, Any]

_DECODER = json.JSONDecoder()
_SEPARATORS = re.compile(r"(?:</?tool_call>|<\|python_tag\|>|\[TOOL_CALLS\]|[\s;,])*")
_NAME_FIRST = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")


class ToolFormat(NamedTuple):
    openers: tuple[str, ...]
    bare: bool = False  # A reply that starts with a JSON object may be a call, with no opener.
    special: tuple[str, ...] = ()  # tokens that must stay in the text for it to be read


FORCED = ToolFormat((), bare=True)  # what the grammar of `tool_choice` makes


def format_of(template: str) -> ToolFormat | None:
    if "tools" not in template or "<function=" in template:
        return None
    if "<tool_call>" in template:  # Qwen, and the Hermes models
        return ToolFormat(("<tool_call>",), special=("<tool_call>", "</tool_call>"))
    if "[TOOL_CALLS]" in template:  # Mistral
        return ToolFormat(("[TOOL_CALLS]",), special=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"))
    if '"parameters"' in template:  # Llama 3
        return ToolFormat((), bare=True)
    return None


def forced_schema(functions: Collection[Json], *, parallel: bool) -> Json:
    """Each function's schema keeps its own `$defs`, since its references start from its own root."""

    def call(number: int, function: Json) -> Json:
        arguments = _rebased(
            function.get("parameters") or {"type": "object", "additionalProperties": False}, f"#/$defs/f{number}"
        )
        definitions[f"f{number}"] = arguments
        properties = {"name": {"const": function["name"]}, "arguments": {"$ref": f"#/$defs/f{number}"}}
        return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}

    definitions: Json = {}
    one: Json = {"anyOf": [call(number, function) for number, function in enumerate(functions)]}
    return ({"type": "array", "items": one, "minItems": 1} if parallel else one) | {"$defs": definitions}


@dataclass
class CallReader:
    """Splits one choice's text into content, which passes as it comes, and calls, which are read at the end."""

    form: ToolFormat
    names: Collection[str]
    parallel: bool
    calls: list[Json] = field(default_factory=list)
    _held: str = ""
    _in_calls: bool = False
    _begun: bool = False

    def push(self, text: str, *, last: bool) -> str:
        self._held += text
        cut = 0 if self._in_calls else self._content_end(last=last)
        content, self._held = self._held[:cut], self._held[cut:]
        self._begun = self._begun or bool(content)
        if last and self._in_calls:
            self.calls = self._read()[: None if self.parallel else 1]
            return content if self.calls else content + self._held  # What cannot be read is not lost.
        return content

    def _content_end(self, *, last: bool) -> int:
        text = self._held
        if self.form.bare and not self._begun:
            self._in_calls = text.lstrip().startswith(("{", "[{"))
            if self._in_calls or (text.strip() in ("", "[") and not last):
                return 0
        if found := [at for opener in self.form.openers if (at := text.find(opener)) >= 0]:
            self._in_calls = True
            return min(found)
        maybe = (
            at for at in range(len(text)) if not last and any(one.startswith(text[at:]) for one in self.form.openers)
        )
        return next(maybe, len(text))

    def _read(self) -> list[Json]:
        text, at = self._held, 0
        found: list[Any] = []
        with suppress(ValueError, RecursionError, KeyError, TypeError):
            while (gap := _SEPARATORS.match(text, at)) and (at := gap.end()) < len(text):
                named = _NAME_FIRST.match(text, at)
                value, at = _DECODER.raw_decode(text, named.end() if named else at)
                found += (
                    [{"name": named[1], "arguments": value}] if named else value if isinstance(value, list) else [value]
                )
            if all(call["name"] in self.names for call in found):
                return [_call(call["name"], call.get("arguments", call.get("parameters", {}))) for call in found]
        return []


def _call(name: str, arguments: object) -> Json:
    """Mistral's template takes only ids of nine letters and digits."""
    encoded = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": {"name": name, "arguments": encoded}}


def _rebased(value: Any, root: str) -> Any:
    if isinstance(value, list):
        return [_rebased(item, root) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: root + item[1:]
        if key == "$ref" and isinstance(item, str) and item.startswith("#")
        else _rebased(item, root)
        for key, item in value.items()
    }
