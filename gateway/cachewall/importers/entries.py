"""Reads another program's YAML, and keeps track of what has been carried over, so that nothing is lost silently."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from cachewall.config.document import KeyPath, format_key_path, parse_document
from cachewall.config.nodes import Node, as_list
from cachewall.config.problems import ConfigError, Problem
from cachewall.config.scanner import read_content

Value = TypeVar("Value")

_ENVIRONMENT_PREFIX = "os.environ/"
_NO_COUNTERPART = "cachewall has no such setting"


class Remark(NamedTuple):
    """Something that was not carried over, or that now means something else. It never repeats a value."""

    file: str
    line: int
    place: str
    reason: str
    is_carried: bool = False

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.place}: {self.reason}"


class SourceFile:
    """One parsed file. Raises `ConfigError` unless it holds a mapping."""

    def __init__(self, path: Path, variables: dict[str, str]) -> None:
        self.path = path
        self.variables = variables  # those that the configuration itself defines
        self.settled: dict[KeyPath, Remark | None] = {}  # None for what was carried over as it is
        root = parse_document(path, read_content(str(path))).root
        if not isinstance(root.value, dict):
            raise ConfigError(Problem(str(path), root.line, "expected `key: value` entries, such as model_list"))
        self.root = Entry(self, (), root)

    def remarks(self) -> Iterator[Remark]:
        """Yield the remarks that were made, and one for each part of the file that nothing has looked at."""
        has_settled_part = {keys[:length] for keys in self.settled for length in range(len(keys))}

        def walk(entry: Entry) -> Iterator[Remark]:
            is_section = len(entry.keys) <= 1 and isinstance(entry.node.value, dict)
            if entry.keys in self.settled:
                if remark := self.settled[entry.keys]:
                    yield remark
            elif entry.keys in has_settled_part or is_section:
                for part in entry.parts():
                    yield from walk(part)
            elif not entry.node.is_null and entry.node.value not in ([], {}):
                yield entry.remark(_NO_COUNTERPART)

        return walk(self.root)


class Entry(NamedTuple):
    """A place in a file. One that the file does not have is false, and has nothing in it."""

    file: SourceFile
    keys: KeyPath
    node: Node

    def __bool__(self) -> bool:
        return not self.node.is_null

    def at(self, *names: str) -> "Entry":
        """Return the value of the first of these keys that a mapping has."""
        entries = self.node.value if isinstance(self.node.value, dict) else {}
        for name in names:
            if name in entries:
                return Entry(self.file, (*self.keys, name), entries[name])
        return Entry(self.file, (*self.keys, names[0]), Node("", self.node.line, plain=True))

    def by_key(self) -> dict[str, "Entry"]:
        """Return a mapping's values."""
        if not isinstance(self.node.value, dict):
            return {}
        return {name: self.at(name) for name in self.node.value}

    def items(self) -> list["Entry"]:
        """Return a list's items. Any other value stands for a list of itself alone."""
        if not isinstance(self.node.value, list):
            return [self] if self else []
        return [Entry(self.file, (*self.keys, index), node) for index, node in enumerate(as_list(self.node))]

    def parts(self) -> list["Entry"]:
        """Return the values of a mapping, or the items of a list."""
        if isinstance(self.node.value, list):
            return self.items()
        return list(self.by_key().values())

    @property
    def text(self) -> str:
        """The single value as it is written, or an empty string."""
        if self and isinstance(self.node.value, str):
            return self.node.value.strip()
        return ""

    @property
    def variable(self) -> str | None:
        """The environment variable that the value names, if it names one."""
        if self.text.startswith(_ENVIRONMENT_PREFIX):
            return self.text.removeprefix(_ENVIRONMENT_PREFIX)
        return None

    def resolved(self) -> str:
        """Return the value, or that of the variable which it names. Raises `ValueError` if that is not set."""
        name = self.variable
        if name is None:
            return self.text
        value = self.file.variables.get(name, os.environ.get(name))
        if value is None:
            raise ValueError(f"the variable {name} is not set; set it, and import again")
        return value.strip()

    def take(self, parse: Callable[[str], Value]) -> Value | None:
        """Carry a single value over. Returns None if there is none, or if it cannot be parsed, which is remarked."""
        if not self:
            return None
        try:
            text = self.resolved()
        except ValueError as error:
            self.leave(str(error))
            return None
        try:
            value = parse(text)
        except ValueError:
            self.leave("cachewall does not take this value")
            return None
        self.carry()
        return value

    def carry(self, difference: str = "") -> None:
        """Record that the value has been carried over, and how its meaning has changed, if it has."""
        if not self:
            return
        remark = None
        if difference:
            remark = self.remark(difference)._replace(is_carried=True)
        self.file.settled[self.keys] = remark

    def leave(self, reason: str) -> None:
        """Record why the value has not been carried over."""
        if self:
            self.file.settled[self.keys] = self.remark(reason)

    def remark(self, reason: str) -> Remark:
        """Make a remark about this place."""
        return Remark(str(self.file.path), self.node.line, format_key_path(self.keys), reason)
