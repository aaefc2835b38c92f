"""A model's chat template, from the files that come with its tokenizer."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cachewall_wire.errors import invalid


class ChatTemplate:
    def __init__(self, source: str, settings: Mapping[str, Any]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        self.source = source
        self._template = environment.from_string(source)
        self._tokens = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in settings.items()
            if key in ("bos_token", "eos_token", "pad_token", "unk_token") and value
        }

    @classmethod
    def load(cls, folder: Path, settings: Mapping[str, Any]) -> "ChatTemplate | None":
        """`settings` is tokenizer_config.json. Raises `ValueError` if the template cannot be read."""
        file = folder / "chat_template.jinja"
        source = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
        if isinstance(source, list):
            source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
        try:
            return cls(source, settings) if source else None
        except jinja2.TemplateError as error:
            raise ValueError(f"cannot read the chat template in {folder}: {error}") from error

    def source_for(self, *, has_tools: bool) -> str:
        """Return the source of the template that renders a chat with tools, or one without."""
        return self.source

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[object] | None = None,
        *,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        variables = variables or {}
        for name in ("messages", "tools", "add_generation_prompt"):
            if name in variables:
                raise invalid(f"chat_template_kwargs cannot set '{name}'.", "chat_template_kwargs")
        given = {"tools": tools} if tools else {}
        try:
            return self._template.render(
                {**self._tokens, **variables}, messages=messages, add_generation_prompt=add_generation_prompt, **given
            )
        except RecursionError:
            raise invalid("The messages are nested too deeply for the model's chat template.", "messages") from None
        except (jinja2.TemplateError, TypeError) as error:
            raise invalid(f"The model's chat template refused the messages: {error}", "messages") from None


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
