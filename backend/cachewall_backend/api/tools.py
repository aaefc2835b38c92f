"""Tool calls: recognising the format that a model's chat template has taught it, and parsing its replies."""

import json
import re
import secrets
from collections.abc import Collection
from typing import Any, NamedTuple

from cachewall_backend.engine.text import find_first, length_before_partial_match

Json = dict[str, Any]

_DECODER = json.JSONDecoder()
_SEPARATORS = re.compile(r"(?:</?tool_call>|<\|python_tag\|>|\[TOOL_CALLS\]|[\s;,])*")
_NAME_BEFORE_ARGUMENTS = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")  # in Mistral's format


class ToolFormat(NamedTuple):
    """How a model writes its tool calls."""

    openers: tuple[str, ...]  # the strings that begin the calls
    bare_json: bool = False  # A reply that starts with a JSON object may be a call, with no opener.
    special_tokens: tuple[str, ...] = ()  # those that must stay in the text for it to be parsed


class CallableTools(NamedTuple):
    """The tools that a reply may call, and how."""

    format: ToolFormat
    names: list[str]
    parallel: bool


FORCED_FORMAT = ToolFormat(openers=(), bare_json=True)  # what the grammar of `tool_choice` makes


def detect_tool_format(template: str) -> ToolFormat | None:
    """Return the format that a chat template's source uses, or None if it has no tools or an unsupported format."""
    if "tools" not in template or "<function=" in template:
        return None
    if "<tool_call>" in template:  # Qwen, and the Hermes models
        return ToolFormat(openers=("<tool_call>",), special_tokens=("<tool_call>", "</tool_call>"))
    if "[TOOL_CALLS]" in template:  # Mistral
        return ToolFormat(openers=("[TOOL_CALLS]",), special_tokens=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"))
    if '"parameters"' in template:  # Llama 3
        return ToolFormat(openers=(), bare_json=True)
    return None


def forced_call_schema(functions: Collection[Json], *, parallel: bool) -> Json:
    """Return the JSON schema of a call to one of the functions or, if `parallel`, of a list of such calls.

    Each function's schema keeps its own `$defs`, since its references start from its own root.
    """
    definitions = {}
    call_schemas = []
    for number, function in enumerate(functions):
        pointer = f"#/$defs/f{number}"
        parameters = function.get("parameters") or {"type": "object", "additionalProperties": False}
        definitions[f"f{number}"] = _rebase_references(parameters, pointer)
        call_schemas.append(
            {
                "type": "object",
                "properties": {"name": {"const": function["name"]}, "arguments": {"$ref": pointer}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    if parallel:
        return {"type": "array", "items": {"anyOf": call_schemas}, "minItems": 1, "$defs": definitions}
    return {"anyOf": call_schemas, "$defs": definitions}


class ToolCallParser:
    """Splits one choice's text into content, which passes as it comes, and calls, which are parsed at the end."""

    def __init__(self, tool_format: ToolFormat, tool_names: Collection[str], parallel: bool) -> None:
        self.calls: list[Json] = []  # set by the last `push`
        self._format = tool_format
        self._tool_names = tool_names
        self._parallel = parallel
        self._pending = ""
        self._held: list[str] = []  # what has come since the pending text was last looked at
        self._in_calls = False
        self._has_content = False

    def push(self, text: str, *, last: bool) -> str:
        """Add generated text, and return the part that is now known to be content."""
        self._held.append(text)
        if not last and (self._in_calls or self._is_leading_space(text)):
            return ""
        self._pending += "".join(self._held)
        self._held.clear()
        content = ""
        if not self._in_calls:
            content_length = self._scan_for_calls(last=last)
            content = self._pending[:content_length]
            self._pending = self._pending[content_length:]
        if content:
            self._has_content = True
        if last and self._in_calls:
            self.calls = self._parse_calls()
            if not self._parallel:
                self.calls = self.calls[:1]
            if not self.calls:
                content += self._pending  # What cannot be parsed is not lost.
        return content

    def _is_leading_space(self, text: str) -> bool:
        """Return whether the text is white space that a call with no opener may still follow."""
        return self._format.bare_json and not self._has_content and not text.strip()

    def _scan_for_calls(self, *, last: bool) -> int:
        """Note whether the calls begin in the pending text, and return how much of it is surely content."""
        text = self._pending
        if self._format.bare_json and not self._has_content:
            if text.lstrip().startswith(("{", "[{")):
                self._in_calls = True
                return 0
            if text.strip() in ("", "[") and not last:
                return 0
        opener_index = find_first(text, self._format.openers)
        if opener_index is not None:
            self._in_calls = True
            return opener_index
        if last:
            return len(text)
        return length_before_partial_match(text, self._format.openers)

    def _parse_calls(self) -> list[Json]:
        """Return the pending text's calls, or none at all if any is malformed or names an unknown tool."""
        try:
            raw_calls = _decode_calls(self._pending)
            if not all(raw_call["name"] in self._tool_names for raw_call in raw_calls):
                return []
            return [_to_openai_call(raw_call) for raw_call in raw_calls]
        except (ValueError, RecursionError, KeyError, TypeError):
            return []


def _decode_calls(text: str) -> list[Any]:
    """Decode a run of JSON objects, lists of them, and `name[ARGS]{...}` calls."""
    raw_calls: list[Any] = []
    position = _skip_separators(text, 0)
    while position < len(text):
        named = _NAME_BEFORE_ARGUMENTS.match(text, position)
        if named:
            arguments, position = _DECODER.raw_decode(text, named.end())
            raw_calls.append({"name": named[1], "arguments": arguments})
        else:
            value, position = _DECODER.raw_decode(text, position)
            if isinstance(value, list):
                raw_calls.extend(value)
            elif isinstance(value, dict):
                raw_calls.append(value)
            else:
                raise ValueError("this is not a call")
        position = _skip_separators(text, position)
    return raw_calls


def _skip_separators(text: str, position: int) -> int:
    separators = _SEPARATORS.match(text, position)
    return separators.end() if separators else position


def _to_openai_call(raw_call: Json) -> Json:
    arguments = raw_call.get("arguments", raw_call.get("parameters", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments)
    call_id = secrets.token_hex(5)[:9]  # Mistral's template takes only ids of nine letters and digits.
    return {"id": call_id, "type": "function", "function": {"name": raw_call["name"], "arguments": arguments}}


def _rebase_references(schema: Any, new_root: str) -> Any:
    """Return a copy of a schema whose local references start from `new_root`."""
    if isinstance(schema, list):
        return [_rebase_references(item, new_root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rebased = {}
    for key, value in schema.items():
        if key == "$ref" and isinstance(value, str) and value.startswith("#"):
            rebased[key] = new_root + value.removeprefix("#")
        else:
            rebased[key] = _rebase_references(value, new_root)
    return rebased
