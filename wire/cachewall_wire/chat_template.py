"""A model's chat templates, found, chosen and rendered as `transformers` does it."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from cachewall_wire.errors import invalid
from cachewall_wire.tokenizer import TokenizerSettings, read_json_object

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # The first that a message has counts.
_LONGEST_CAUSE_CHARACTERS = 500


class ChatTemplate:
    """Turns a chat into a model's prompt."""

    def __init__(self, sources: str | Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        """`sources` is one template, or several by name. Raises `ValueError` if the default one cannot be read."""
        if isinstance(sources, str):
            sources = {"default": sources}
        self.source = sources.get("default", "")
        self._tool_source = sources.get("tool_use", self.source)
        self._special_tokens = special_tokens
        self._environment = _new_environment()
        self._compiled: dict[str, jinja2.Template] = {}
        try:
            self._compile(self.source)
        except (jinja2.TemplateSyntaxError, SyntaxError) as error:
            raise ValueError(f"line {error.lineno}: {error}") from error

    @classmethod
    def load(cls, folder: Path, settings: TokenizerSettings) -> "ChatTemplate | None":
        """Return the folder's templates, or None if it has none for a chat. Raises `ValueError` for a bad file."""
        try:
            sources = _find_sources(folder, settings.config)
            if not sources.get("default") and not sources.get("tool_use"):
                return None
            return cls(sources, settings.special_tokens)
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot read the chat template in {folder}: {error}") from error

    def source_for(self, *, has_tools: bool) -> str:
        """Return the source of the template for a chat with tools, or for one without. It is empty if there is none."""
        if has_tools:
            return self._tool_source
        return self.source

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[object] | None = None,
        *,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the prompt for a chat, or raise a 400. `variables` are the request's `chat_template_kwargs`."""
        variables = variables or {}
        for name in _RESERVED_VARIABLES:
            if name in variables:
                raise invalid(f"`chat_template_kwargs` cannot set `{name}`.", "chat_template_kwargs")
        source = self.source_for(has_tools=bool(tools))
        if not source:
            raise invalid("This model has no default chat template. Use /v1/completions.", "messages")

        context = {
            **self._special_tokens,
            "documents": None,
            **variables,
            "messages": [_as_templates_expect(message) for message in messages],
            "tools": list(tools) if tools else None,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return self._compile(source).render(context)
        except MemoryError:
            raise  # The caller's budget deals with this.
        except RecursionError:
            raise invalid("The messages are nested too deeply for the model's chat template.", "messages") from None
        except Exception as error:  # noqa: BLE001 (A template can call any method of the request's data.)
            raise invalid(f"The model's chat template refused the messages: {_cause_of(error)}", "messages") from None

    def _compile(self, source: str) -> jinja2.Template:
        if source not in self._compiled:
            self._compiled[source] = self._environment.from_string(source)
        return self._compiled[source]


def _find_sources(folder: Path, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """Return the templates by name, from the first place that has any: Jinja files, the settings, the old JSON file."""
    sources = {}
    default_file = folder / "chat_template.jinja"
    if default_file.is_file():
        sources["default"] = default_file.read_text("utf-8")
    for file in folder.glob("additional_chat_templates/*.jinja"):
        sources[file.stem] = file.read_text("utf-8")
    if sources:
        return sources
    setting = tokenizer_config.get("chat_template")
    if not setting:
        setting = read_json_object(folder / "chat_template.json").get("chat_template")
    return _sources_by_name(setting or {})


def _sources_by_name(setting: object) -> dict[str, str]:
    """Read a `chat_template` setting: a text, a list of named texts, or an object of them."""
    if isinstance(setting, str):
        return {"default": setting}
    if isinstance(setting, list) and all(isinstance(entry, dict) for entry in setting):
        setting = {str(entry.get("name")): entry.get("template") for entry in setting}
    if isinstance(setting, dict) and all(isinstance(source, str) for source in setting.values()):
        return setting
    raise ValueError("`chat_template` must be a text, a list of names and templates, or an object of texts")


def _as_templates_expect(message: Mapping[str, Any]) -> dict[str, Any]:
    """Return a message without its null members, and with its reasoning under both names that templates read."""
    turn = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in turn:
            return {"thinking": turn[key], **turn, "reasoning_content": turn[key]}
    return turn


def _cause_of(error: Exception) -> str:
    cause = str(error)[:_LONGEST_CAUSE_CHARACTERS]
    if isinstance(error, jinja2.TemplateError):
        return cause
    return f"{type(error).__name__}: {cause}"


def _new_environment() -> jinja2.Environment:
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
