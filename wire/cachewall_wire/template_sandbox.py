"""The Jinja sandbox in which chat templates run."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


def new_sandbox() -> jinja2.Environment:
    """Return a sandbox with the tags, filters and functions that chat templates are written for."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=_strftime_now, dict=_DictMaker(), namespace=_PublicNamespace
    )
    return environment


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Its body is printed, in a scope of its own."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_print_body"), [], [], body).set_lineno(line)

    def _print_body(self, caller: Callable[[], str]) -> str:
        return caller()


class _DictMaker:
    """Stands in for the class `dict`, through whose methods a template could change the request's data."""

    fromkeys = dict.fromkeys

    def __call__(self, /, *items: Any, **members: Any) -> dict[Any, Any]:
        return dict(*items, **members)


class _PublicNamespace(Namespace):
    """A namespace without private names, with which a template could pose as another kind of object."""

    def __init__(self, /, *items: Any, **members: Any) -> None:
        super().__init__()
        for name, value in dict(*items, **members).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold the private name {name!r}")
        super().__setitem__(name, value)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Return a value as JSON. Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
