"""A model's chat templates, found, chosen and rendered as `transformers` does it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from cachewall_wire.errors import invalid
from cachewall_wire.template_sandbox import new_sandbox
from cachewall_wire.tokenizer_settings import TokenizerSettings, read_json_object

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # The first that a message has counts.
_LONGEST_CAUSE_CHARACTERS = 500


class ChatTemplate:
    """Turns a chat into a model's prompt."""

    def __init__(self, sources: str | Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        """`sources` is one template, or several by name. Raises `ValueError` if the default one cannot be read."""
        if isinstance(sources, str):
            sources = {"default": sources}
        self._default_source = sources.get("default", "")
        self._tool_source = sources.get("tool_use", self._default_source)
        self._special_tokens = special_tokens
        self._environment = new_sandbox()
        self._compiled: dict[str, jinja2.Template] = {}
        try:
            self._compile(self._default_source)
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
        return self._default_source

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
