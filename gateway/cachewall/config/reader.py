"""Converts YAML nodes to the types that a dataclass declares, and collects every problem on the way.

| Type hint | Read from |
|---|---|
| `Annotated[T, parse]` | A scalar, by `parse(text)` |
| `Literal[...]` | One of the words, in any case |
| `tuple[T, ...]` | A list, or a single item |
| `Mapping[str, T]`, a dataclass | A mapping |
| `Secret` | `{env: NAME}` or `{file: PATH}`; in a managed policy, the text itself |
| `DeclaredText`, `DeclaredTools` | `{file: PATH}`, or the text itself |
| `HeaderValue`, `ProxyUrl` | The text itself, or as a `Secret` |
| `Path` | A scalar, relative to the file |
| `NamedFile` | The same, or `{file: PATH}` |
"""

import dataclasses
import os
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, cast, get_args, get_origin, get_type_hints

from cachewall.config.declared_text import DeclaredText, DeclaredTools, parse_text, parse_tools
from cachewall.config.document import Document, KeyPath, describe_lookalike
from cachewall.config.network import HeaderValue, NamedFile, ProxyUrl, parse_proxy
from cachewall.config.nodes import Node, as_list
from cachewall.config.problems import ConfigError, Problem, quoted, suggest
from cachewall.config.redis_url import parse_redis_url
from cachewall.config.values import Secret, StateLocation, parse_boolean

Schema = TypeVar("Schema")

_INVALID: Any = object()  # stands for a value whose problem has been reported


def read_as(schema: type[Schema], document: Document, *, defaults: Mapping[str, Any], keys: KeyPath = ()) -> Schema:
    """Read the mapping at `keys`, which must exist, as the dataclass `schema`. Raises `ConfigError`.

    What the file leaves out comes from `defaults`, or else from the class.
    """
    reader = _Reader(document)
    value = reader.read(document.deepest_node(keys), schema, keys, defaults)
    if reader.problems:
        raise ConfigError(*reader.problems)
    return cast(Schema, value)


class _Reader:
    """Reads the nodes of one document. A private method raises `ValueError`, and `read` makes a problem of it."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self.problems: list[Problem] = []

    def read(self, node: Node, hint: Any, keys: KeyPath, defaults: Mapping[str, Any] | None = None) -> Any:
        """Convert a node to the type `hint`. If it cannot be, report that and return `_INVALID`."""
        try:
            return self._convert(node, hint, keys, defaults or {})
        except ValueError as error:
            self._report(keys, str(error))
            return _INVALID

    def _convert(self, node: Node, hint: Any, keys: KeyPath, defaults: Mapping[str, Any]) -> Any:
        origin = get_origin(hint)
        arguments = get_args(hint)
        if origin is Annotated:
            parse = arguments[1]
            return parse(_scalar_text(node))
        if origin is Literal:
            return _parse_choice(_scalar_text(node), arguments)
        if type(None) in arguments:  # `T | None`
            return self._convert(node, arguments[0], keys, defaults)
        if origin is tuple:
            item_hint = arguments[0]
            return tuple(self.read(item, item_hint, (*keys, index)) for index, item in enumerate(as_list(node)))
        if origin is Mapping:
            value_hint = arguments[1]
            return {key: self.read(value, value_hint, (*keys, key)) for key, value in _mapping_entries(node).items()}
        if hint is Secret:
            return self._read_secret(node)
        if hint is DeclaredText:
            return self._read_text(node, parse_text)
        if hint is DeclaredTools:
            return self._read_text(node, parse_tools)
        if hint is HeaderValue:
            return HeaderValue(self._read_text_or_secret(node), is_secret=isinstance(node.value, dict))
        if hint is ProxyUrl:
            return parse_proxy(self._read_text_or_secret(node))
        if hint is NamedFile:
            return self._read_named_file(node)
        if dataclasses.is_dataclass(hint):
            return self._read_dataclass(node, hint, keys, defaults)
        if hint is StateLocation:
            return self._read_state_location(node)
        if hint is Path:
            return self._read_path(node)
        if hint is bool:
            return parse_boolean(_scalar_text(node))
        return _scalar_text(node)

    def _read_dataclass(self, node: Node, schema: Any, keys: KeyPath, defaults: Mapping[str, Any]) -> Any:
        fields = fields_of(schema)
        earlier_problem_count = len(self.problems)
        values = dict(defaults)
        has_unknown_key = False
        for key, child in _dataclass_entries(node, schema).items():
            hint = fields.hints.get(key)
            child_keys = keys if child is node else (*keys, key)  # A shorthand has no key in the file.
            if hint is None:
                has_unknown_key = True
                self._report((*keys, key), _unknown_key_message(key, fields))
            elif not child.is_null:
                values[key] = self.read(child, hint, child_keys, _nested_defaults(defaults.get(key)))
            elif _is_optional(hint):
                if child.value:  # A written `null` clears what is inherited. A key with nothing after it does not.
                    values[key] = None
                elif _is_optional_list(hint):
                    # Commenting out a list's last entry must not turn "these" into "all".
                    self._report((*keys, key), "has no value; write [] for none, or remove the key")

        if not has_unknown_key:  # which may be the required one, misspelt
            for key in fields.required:
                if key not in values:
                    self._report(keys, f"{key!r} is required")
        if len(self.problems) > earlier_problem_count:
            return _INVALID
        return schema(**values)

    def _read_secret(self, node: Node) -> Secret:
        if self._document.holds_secrets:
            if not isinstance(node.value, str):
                raise ValueError("expected the key itself; a managed policy can name no {file} or {env}")
            return _parse_secret(node.value, "the key")
        if not isinstance(node.value, dict) or list(node.value) not in (["env"], ["file"]):
            raise ValueError("expected {env: NAME} or {file: PATH}; a secret is never written here")
        if "env" in node.value:
            return _secret_from_environment(_scalar_text(node.value["env"]))
        path = self._read_path(node.value["file"])
        return _secret_from_file(self._document, path)

    def _read_text(self, node: Node, parse: Callable[[str], Schema]) -> Schema:
        """Parse a text that is given in place, or in a file."""
        if isinstance(node.value, str):
            return parse(node.value)
        if not isinstance(node.value, dict) or list(node.value) != ["file"]:
            raise ValueError("expected {file: PATH}, or the text itself in quotes or after a |")
        path = self._read_path(node.value["file"])
        try:
            return parse(self._document.read_named_file(path))
        except ValueError as error:
            raise ValueError(f"the file {path} {error}") from None

    def _read_text_or_secret(self, node: Node) -> str:
        if isinstance(node.value, dict):
            return self._read_secret(node).value
        return _scalar_text(node)

    def _read_named_file(self, node: Node) -> NamedFile:
        if isinstance(node.value, dict) and list(node.value) == ["file"]:
            node = node.value["file"]
        if "\n" in _scalar_text(node):  # It may be a private key, which the error for a missing file would quote.
            raise ValueError("expected the path of a file, not what it holds")
        path = self._read_path(node)
        try:
            return NamedFile(path, self._document.read_named_file(path))
        except ValueError as error:
            raise ValueError(f"the file {path} {error}") from None

    def _read_state_location(self, node: Node) -> StateLocation:
        """Read a folder or a Redis URL. A URL with a password in it can come from where secrets do."""
        if isinstance(node.value, dict):
            return parse_redis_url(self._read_secret(node).value)
        text = _scalar_text(node)
        if "://" in text or text.lower().startswith(("redis:", "rediss:")):
            return parse_redis_url(text)
        return self._read_path(node)

    def _read_path(self, node: Node) -> Path:
        expanded = os.path.expanduser(_scalar_text(node))  # noqa: PTH111 (Path's may raise)
        return self._document.path.parent / expanded

    def _report(self, keys: KeyPath, message: str) -> None:
        self.problems.append(self._document.problem(keys, message))


class Fields(NamedTuple):
    """The keys that a dataclass accepts."""

    hints: dict[str, Any]
    required: list[str]


@cache
def fields_of(schema: Any) -> Fields:
    """Return a dataclass's keys, each with its type hint. The result is shared, and must not be changed."""
    all_hints = get_type_hints(schema, include_extras=True)  # This has the class variables too.
    hints = {}
    required = []
    for field in dataclasses.fields(schema):
        hints[field.name] = all_hints[field.name]
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            required.append(field.name)
    return Fields(hints, required)


def _nested_defaults(inherited: object) -> Mapping[str, Any] | None:
    """Return the fields of an inherited section, so that the file overrides it key by key."""
    if dataclasses.is_dataclass(inherited):
        return vars(inherited)
    return None


def _unknown_key_message(key: str, fields: Fields) -> str:
    lookalike = describe_lookalike(key)
    if lookalike:
        return f"the key has {lookalike}"
    if key.isdigit():
        return "unknown key; between braces a comma ends a value, so write numbers without one, as 1000 or 1.5"
    return f"unknown key; {suggest(key, fields.hints)}"


def _is_optional(hint: Any) -> bool:
    if get_origin(hint) is Annotated:
        hint = get_args(hint)[0]
    return type(None) in get_args(hint)


def _is_optional_list(optional_hint: Any) -> bool:
    return get_origin(get_args(optional_hint)[0]) is tuple


def _dataclass_entries(node: Node, schema: Any) -> dict[str, Node]:
    """Return a mapping's entries. If the class has a `SHORTHAND`, a scalar stands for that one key."""
    shorthand_key = getattr(schema, "SHORTHAND", None)
    if shorthand_key and isinstance(node.value, str):
        return {shorthand_key: node}
    return _mapping_entries(node)


def _mapping_entries(node: Node) -> dict[str, Node]:
    if node.is_null:
        return {}
    if isinstance(node.value, list):
        raise ValueError("expected `key: value` entries, found a list")
    if isinstance(node.value, str):
        raise ValueError("expected `key: value` entries, found a single value (is a space missing after a colon?)")
    return node.value


def _scalar_text(node: Node) -> str:
    if isinstance(node.value, list):
        raise ValueError("expected a single value, found a list")
    if isinstance(node.value, dict):
        raise ValueError("expected a single value, found a mapping")
    text = node.value.strip()
    if node.is_null or not text:
        raise ValueError("has no value")
    if node.plain:
        lookalike = describe_lookalike(text)
        if lookalike:
            raise ValueError(f"the value has {lookalike}")
    return text


def _parse_choice(text: str, choices: tuple[str, ...]) -> str:
    word = text.lower()
    if word in ("false", "no") and "off" in choices:  # Helm, like all of YAML 1.1, turns `off` into `false`.
        return "off"
    if word not in choices:
        raise ValueError(f"{quoted(text)} is not a valid value; {suggest(text, choices)}")
    return word


def _secret_from_environment(variable: str) -> Secret:
    source = f"the environment variable {quoted(variable)}"
    text = os.environ.get(variable)
    if text is None:
        raise ValueError(f"{source} is not set")
    return _parse_secret(text, source)


def _secret_from_file(document: Document, path: Path) -> Secret:
    source = f"the file {path}"
    try:
        text = document.read_named_file(path)
    except ValueError as error:
        raise ValueError(f"{source} {error}") from None
    return _parse_secret(text, source)


def _parse_secret(text: str, source: str) -> Secret:
    value = text.strip()
    if not value:
        raise ValueError(f"{source} is empty")
    if not value.isprintable():
        raise ValueError(f"{source} must hold one line of text")
    return Secret(value)
