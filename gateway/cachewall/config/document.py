"""A YAML file as a tree of untyped nodes that remember their lines.

YAML's own typing is left out: `off`, `no` and `0123` stay the text that was typed until the schema says
what they are.
"""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from cachewall.config.problems import ConfigError, Problem, quoted

MAX_FILE_BYTES = 4 * 1024 * 1024
_MAX_DEPTH = 32
_MAX_NODES = 1_000_000  # with every alias written out
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_BOMS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_LOOKALIKES = {
    "\t": "a tab; indent with spaces",
    "\u00a0": "a no-break space; use a plain one",
    "\u200b": "a zero-width space; delete it",
    **dict.fromkeys("\u2018\u2019\u201c\u201d", "a typographic quote; use a straight one"),
}


@dataclass(slots=True)
class Node:
    value: "str | list[Node] | dict[str, Node]"
    line: int  # of the key, for a value in a mapping
    plain: bool = False  # an unquoted scalar
    size: int = 1

    @property
    def is_null(self) -> bool:
        return self.plain and self.value in ("", "~", "null", "Null", "NULL")


@dataclass(frozen=True)
class Document:
    path: Path
    root: Node
    secret_files: set[Path] = field(default_factory=set)  # those that reading it has opened

    def problem(self, keys: tuple[str | int, ...], message: str) -> Problem:
        """A problem at the deepest part of `keys` that the file has."""
        node = self.root
        for key in keys:
            if isinstance(node.value, dict) and key in node.value:
                node = node.value[str(key)]
            elif isinstance(node.value, list) and isinstance(key, int):
                node = node.value[key]
            else:
                break
        where = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")
        return Problem(str(self.path), node.line, f"{where}: {message}" if where else message)


def read_text(path: Path) -> str:
    """A file's text, in whichever Unicode encoding it was saved. Raises `ValueError` with the reason."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"is larger than {MAX_FILE_BYTES} bytes")
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"is not UTF-8 or UTF-16 text (see line {line}); save it as UTF-8") from None


def read_document(path: Path) -> Document:
    try:
        text = read_text(path)
    except ValueError as error:
        raise ConfigError(Problem(str(path), None, str(error))) from None
    try:
        roots = [root for root in _Composer(path, text).documents() if not root.is_null]
    except yaml.YAMLError as error:
        raise ConfigError(_syntax_problem(path, text, error)) from None
    if not roots:
        raise ConfigError(Problem(str(path), None, "is empty"))
    if len(roots) > 1:
        raise ConfigError(Problem(str(path), roots[1].line, "a second YAML document; keep one in each file"))
    return Document(path, roots[0])


def lookalike(text: str) -> str | None:
    """A character that word processors and web pages put in place of a plain one, if `text` has any."""
    if text.isascii() and "\t" not in text:
        return None
    return next((name for character, name in _LOOKALIKES.items() if character in text), None)


def _syntax_problem(path: Path, text: str, error: yaml.YAMLError) -> Problem:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return Problem(str(path), None, "is not valid YAML: it holds a control character")
    message = f"not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    line = error.problem_mark.line
    if found := lookalike("".join(text.splitlines()[max(0, line - 1) : line + 1])):
        message += f"; there is {found}"
    return Problem(str(path), line + 1, message)


class _Composer:
    """Builds nodes from the parser's events. The library's composer bounds neither depth nor aliases."""

    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._events: Iterator[Any] = yaml.parse(text, _LOADER)
        self._anchors: dict[str, Node] = {}

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                yield self._node(next(self._events), 0)

    def _node(self, event: Any, depth: int, line: int | None = None) -> Node:
        line = line or event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if (target := self._anchors.get(str(event.anchor))) is None:
                raise self._error(line, f"no anchor {quoted(str(event.anchor))} stands before this; quote a leading *")
            return Node(target.value, line, target.plain, target.size)
        if event.tag and not event.tag.startswith("tag:yaml.org,2002:"):
            raise self._error(line, f"the YAML tag {quoted(event.tag)} is not supported")
        if depth > _MAX_DEPTH:
            raise self._error(line, f"nested more than {_MAX_DEPTH} levels deep")
        if isinstance(event, yaml.ScalarEvent):
            node = Node(event.value, line, plain=not event.style and event.tag != "tag:yaml.org,2002:str")
        elif isinstance(event, yaml.SequenceStartEvent):
            items = [self._node(child, depth + 1) for child in self._children()]
            node = Node(items, line, size=1 + sum(item.size for item in items))
        else:
            entries = self._entries(depth + 1)
            node = Node(entries, line, size=1 + sum(item.size for item in entries.values()))
        if node.size > _MAX_NODES:
            raise self._error(line, f"more than {_MAX_NODES} values once its aliases are written out")
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _entries(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in self._children():
            key = self._node(event, depth)
            value = self._node(next(self._events), depth, key.line)
            if not isinstance(key.value, str):
                raise self._error(key.line, "a key must be a plain word")
            if key.value in own:
                raise self._error(key.line, f"duplicate key {quoted(key.value)}, first on line {own[key.value].line}")
            if key.value != "<<" or not key.plain:
                own[key.value] = value
                continue
            for source in value.value if isinstance(value.value, list) else [value]:
                if not isinstance(source.value, dict):
                    raise self._error(key.line, "only mappings can be merged with <<")
                merged = source.value | merged
        return merged | own

    def _error(self, line: int, message: str) -> ConfigError:
        return ConfigError(Problem(str(self._path), line, message))
