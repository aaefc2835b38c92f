"""Reading nodes as the types that a dataclass declares, and collecting every problem on the way."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast, get_args, get_origin, get_type_hints

from cachewall.config.document import Document, Node, lookalike, read_text
from cachewall.config.problems import ConfigError, Problem, quoted, suggest
from cachewall.config.values import Secret, StateLocation, boolean, redis_url

Keys = tuple[str | int, ...]
Shape = TypeVar("Shape")

_FAILED: Any = object()


def read(document: Document, shape: type[Shape], base: Mapping[str, Any] | None = None, at: Keys = ()) -> Shape:
    """The mapping at `at` as `shape`. What it leaves out comes from `base`, else from the class."""
    node = document.root
    for key in at:
        node = cast(dict[Any, Node], node.value)[key]
    reader = _Reader(document)
    value = reader.read(node, shape, at, base)
    if reader.problems:
        raise ConfigError(*reader.problems)
    return cast(Shape, value)


class _Reader:
    def __init__(self, document: Document) -> None:
        self._document = document
        self.problems: list[Problem] = []

    def read(self, node: Node, hint: Any, keys: Keys, base: Mapping[str, Any] | None = None) -> Any:
        try:
            return self._read(node, hint, keys, base or {})
        except ValueError as error:
            self._report(keys, str(error))
            return _FAILED

    def _read(self, node: Node, hint: Any, keys: Keys, base: Mapping[str, Any]) -> Any:
        origin, args = get_origin(hint), get_args(hint)
        if origin is Annotated:
            return cast(Callable[[str], Any], args[1])(_text(node))
        if origin is Literal:
            return _word(_text(node), args)
        if type(None) in args:
            return self._read(node, args[0], keys, base)
        if origin is tuple:
            items = node.value if isinstance(node.value, list) else [node]
            return tuple(self.read(item, args[0], (*keys, i)) for i, item in enumerate(items))
        if origin is Mapping:
            return {key: self.read(item, args[1], (*keys, key)) for key, item in _entries(node).items()}
        if hint is Secret:
            return self._secret(node)
        if dataclasses.is_dataclass(hint):
            return self._dataclass(node, hint, keys, base)
        if hint is StateLocation:
            return self._state(node)
        if hint is Path:
            return self._path(node)
        return boolean(_text(node)) if hint is bool else _text(node)

    def _dataclass(self, node: Node, shape: Any, keys: Keys, base: Mapping[str, Any]) -> Any:
        hints, required = _fields(shape)
        shorthand = getattr(shape, "SHORTHAND", None)
        entries = {shorthand: node} if shorthand and isinstance(node.value, str) else _entries(node)
        values, before = dict(base), len(self.problems)
        for key, item in entries.items():
            if key not in hints:
                found = lookalike(key)
                self._report((*keys, key), f"the key has {found}" if found else f"unknown key; {suggest(key, hints)}")
            elif not item.is_null:
                inherited = base.get(key)
                nested = vars(inherited) if dataclasses.is_dataclass(inherited) else None
                values[key] = self.read(item, hints[key], (*keys, key), nested)
            elif _is_optional(hints[key]):
                if item.value:
                    values[key] = None
                elif get_origin(get_args(hints[key])[0]) is tuple:
                    # Commenting out a list's last entry must not turn "these" into "all".
                    self._report((*keys, key), "has no value; write [] for none, or remove the key")
        misspelt = len(self.problems) > before and entries.keys() - hints.keys()
        for key in required:
            if key not in values and not misspelt:
                self._report(keys, f"{key!r} is required")
        return _FAILED if len(self.problems) > before else shape(**values)

    def _secret(self, node: Node) -> Secret:
        entries = node.value if isinstance(node.value, dict) else {}
        if len(entries) != 1 or entries.keys() - {"env", "file"}:
            raise ValueError("expected {env: NAME} or {file: PATH}; a secret is never written here")
        if "env" in entries:
            variable = _text(entries["env"])
            source, value = f"the environment variable {quoted(variable)}", os.environ.get(variable)
        else:
            path = self._path(entries["file"])
            source = f"the file {path}"
            self._document.secret_files.add(path)
            try:
                value = read_text(path)
            except ValueError as error:
                raise ValueError(f"{source} {error}") from None
        if value is None or not value.strip():
            raise ValueError(f"{source} is {'not set' if value is None else 'empty'}")
        if not value.strip().isprintable():
            raise ValueError(f"{source} must hold one line of text")
        return Secret(value.strip())

    def _state(self, node: Node) -> StateLocation:
        """A URL with a password in it can come from where secrets do."""
        text = self._secret(node).value if isinstance(node.value, dict) else _text(node)
        if "://" in text or text.lower().startswith(("redis:", "rediss:")) or isinstance(node.value, dict):
            return redis_url(text)
        return self._path(node)

    def _path(self, node: Node) -> Path:
        return self._document.path.parent / os.path.expanduser(_text(node))  # noqa: PTH111 (Path's may raise)

    def _report(self, keys: Keys, message: str) -> None:
        self.problems.append(self._document.problem(keys, message))


@cache
def _fields(shape: Any) -> tuple[dict[str, Any], list[str]]:
    hints, fields = get_type_hints(shape, include_extras=True), dataclasses.fields(shape)
    required = [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING]
    return {f.name: hints[f.name] for f in fields}, required


def _is_optional(hint: Any) -> bool:
    return type(None) in get_args(get_args(hint)[0] if get_origin(hint) is Annotated else hint)


def _entries(node: Node) -> dict[str, Node]:
    if node.is_null:
        return {}
    if not isinstance(node.value, dict):
        found = "a list" if isinstance(node.value, list) else "a single value (is a space missing after a colon?)"
        raise ValueError(f"expected `key: value` entries, found {found}")
    return node.value


def _text(node: Node) -> str:
    if not isinstance(node.value, str):
        raise ValueError(f"expected a single value, found a {'list' if isinstance(node.value, list) else 'mapping'}")
    if node.is_null or not node.value.strip():
        raise ValueError("has no value")
    if node.plain and (found := lookalike(node.value.strip())):
        raise ValueError(f"the value has {found}")
    return node.value.strip()


def _word(text: str, words: tuple[str, ...]) -> str:
    word = text.lower()
    if word in ("false", "no") and "off" in words:  # Helm, like all of YAML 1.1, turns `off` into `false`.
        return "off"
    if word not in words:
        raise ValueError(f"{quoted(text)} is not a valid value; {suggest(text, words)}")
    return word
