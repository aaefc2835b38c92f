"""Parses YAML into a tree of untyped nodes that remember their lines.

YAML's own typing is left out: `off`, `no` and `0123` stay the text that was typed until the schema says
what they are.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from cachewall.config.problems import ConfigError, Problem, quoted

_MAX_DEPTH = 32
_MAX_NODES = 1_000_000  # with every alias written out
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_STANDARD_TAG_PREFIX = "tag:yaml.org,2002:"
_NULL_SPELLINGS = ("", "~", "null", "Null", "NULL")


@dataclass(slots=True)
class Node:
    """A scalar, a list or a mapping."""

    value: "str | list[Node] | dict[str, Node]"
    line: int  # of the key, for a value in a mapping
    plain: bool = False  # whether it is an unquoted scalar
    size: int = 1  # the number of nodes in it, with every alias written out

    @property
    def is_null(self) -> bool:
        """Whether the value is left out, or is an unquoted spelling of null."""
        return self.plain and self.value in _NULL_SPELLINGS


def parse_yaml(path: Path, text: str) -> list[Node]:
    """Return the root of each YAML document in a file's text. Raises `yaml.YAMLError` or `ConfigError`."""
    return list(_Composer(path, text).roots())


class _Composer:
    """Builds nodes from the parser's events. The library's own composer bounds neither depth nor aliases."""

    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._events: Iterator[Any] = yaml.parse(text, _LOADER)
        self._anchors: dict[str, Node] = {}

    def roots(self) -> Iterator[Node]:
        """Yield the root of each document."""
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                yield self._compose(next(self._events), depth=0)

    def _compose(self, event: Any, depth: int, line: int | None = None) -> Node:
        """Build the node that starts with `event`, and consume the events of its contents."""
        if line is None:
            line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            return self._resolve_alias(str(event.anchor), line)
        if event.tag and not event.tag.startswith(_STANDARD_TAG_PREFIX):
            raise self._error(line, f"the YAML tag {quoted(event.tag)} is not supported")
        if depth > _MAX_DEPTH:
            raise self._error(line, f"nested more than {_MAX_DEPTH} levels deep")

        if isinstance(event, yaml.ScalarEvent):
            plain = not event.style and event.tag != "tag:yaml.org,2002:str"
            node = Node(event.value, line, plain)
        elif isinstance(event, yaml.SequenceStartEvent):
            items = [self._compose(child, depth + 1) for child in self._child_events()]
            node = Node(items, line, size=1 + sum(item.size for item in items))
        else:
            entries = self._compose_entries(depth + 1)
            node = Node(entries, line, size=1 + sum(entry.size for entry in entries.values()))

        if node.size > _MAX_NODES:
            raise self._error(line, f"more than {_MAX_NODES} values once its aliases are written out")
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _resolve_alias(self, anchor: str, line: int) -> Node:
        target = self._anchors.get(anchor)
        if target is None:
            raise self._error(line, f"no anchor {quoted(anchor)} stands before this; quote a leading *")
        return Node(target.value, line, target.plain, target.size)

    def _child_events(self) -> Iterator[Any]:
        """Yield the first event of each child of the open list or mapping, up to its end."""
        for event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            yield event

    def _compose_entries(self, depth: int) -> dict[str, Node]:
        """Build a mapping's entries. Those written in it win over merged ones, and an earlier merge over a later."""
        written: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in self._child_events():
            key = self._compose(event, depth)
            value = self._compose(next(self._events), depth, key.line)
            if not isinstance(key.value, str):
                raise self._error(key.line, "a key must be a plain word")
            if key.value in written:
                first_line = written[key.value].line
                raise self._error(key.line, f"duplicate key {quoted(key.value)}, first on line {first_line}")
            if key.value == "<<" and key.plain:
                for source in self._merge_sources(value, key.line):
                    merged = source | merged
            else:
                written[key.value] = value
        return merged | written

    def _merge_sources(self, value: Node, line: int) -> Iterator[dict[str, Node]]:
        """Yield the mappings that a `<<` key names."""
        for source in as_list(value):
            if not isinstance(source.value, dict):
                raise self._error(line, "only mappings can be merged with <<")
            yield source.value

    def _error(self, line: int, message: str) -> ConfigError:
        return ConfigError(Problem(str(self._path), line, message))


def as_list(node: Node) -> list[Node]:
    """Return a list's items. Any other node stands for a list of itself alone."""
    if isinstance(node.value, list):
        return node.value
    return [node]
