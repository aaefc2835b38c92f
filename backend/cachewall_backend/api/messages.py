"""The messages of a chat, and the turns that a chat template gets for them.

A client replays its history on every turn, so these take whatever a model or another provider may have put there.
Fields that are not declared, such as signatures and annotations, are left out of the prompt.
"""

from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct

from cachewall_backend.api.tools import CUSTOM_ARGUMENT

_ROLES_IN_TEMPLATES = {"developer": "system", "function": "tool"}
_REASONING_PARTS = ("thinking", "reasoning")
_UNPRINTED_PARTS = ("redacted_thinking", "reference", "tool_reference")


class Part(Struct):
    """One part of a message's content. There is none for media."""

    type: str = "text"
    text: str | None = None
    refusal: str = ""
    thinking: "str | list[Part]" = ""

    def __post_init__(self) -> None:
        if self.type not in ("text", "refusal", *_REASONING_PARTS, *_UNPRINTED_PARTS):
            raise ValueError(f"This server takes only text, and not a part of the type `{self.type[:40]}`")
        if self.type == "text" and self.text is None:
            raise ValueError("a text part needs `text`")

    def words(self) -> str:
        """Return what the part says."""
        if isinstance(self.thinking, list):
            return "".join(part.words() for part in self.thinking)
        return self.thinking or self.refusal or self.text or ""


class FunctionCall(Struct):
    """The function that a tool call names, and its arguments, which are usually JSON in a string."""

    name: str
    arguments: str | dict[str, Any] | list[Any] | None = None

    def for_template(self) -> dict[str, Any]:
        """Return the call with its arguments decoded. Those that are not a JSON object stay as they were written."""
        arguments = self.arguments or {}
        if isinstance(arguments, str):
            with suppress(msgspec.DecodeError, RecursionError):
                arguments = msgspec.json.decode(arguments, type=dict)
        return {"name": self.name, "arguments": arguments}


class CustomCall(Struct):
    """A call to a tool that takes free text."""

    name: str
    input: str = ""


class ToolCall(Struct):
    """A tool call in an earlier assistant message."""

    id: str | None = None
    function: FunctionCall | None = None
    custom: CustomCall | None = None

    def __post_init__(self) -> None:
        if self.function is None and self.custom is None:
            raise ValueError("a tool call needs `function`")

    def for_template(self) -> dict[str, Any]:
        """Return the call as chat templates expect it."""
        call: dict[str, Any] = {"id": self.id or "", "type": "function"}
        if self.function is not None:
            call["function"] = self.function.for_template()
        elif self.custom is not None:
            call["function"] = {"name": self.custom.name, "arguments": {CUSTOM_ARGUMENT: self.custom.input}}
        return call


class Audio(Struct):
    """A spoken reply of another model."""

    transcript: str | None = None


class Message(Struct, kw_only=True):
    """One message of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part] | None = None
    name: str | None = None
    refusal: str | None = None
    audio: Audio | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: FunctionCall | None = None
    tool_call_id: str | None = None
    prefix: bool | None = None  # Either of these two asks the model to go on from this message.
    partial: bool | None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role in ("system", "developer", "user"):
            raise ValueError(f"a {self.role} message needs `content`")

    def for_template(self) -> dict[str, Any]:
        """Return the message as chat templates expect it."""
        turn: dict[str, Any] = {"role": _ROLES_IN_TEMPLATES.get(self.role, self.role), "content": self.text()}
        if self.name:
            turn["name"] = self.name
        if reasoning := self.reasoning_content or self.reasoning or self._text_of_parts(*_REASONING_PARTS):
            turn["reasoning_content"] = reasoning
        if self.tool_calls:
            turn["tool_calls"] = [call.for_template() for call in self.tool_calls]
        elif self.function_call:
            turn["tool_calls"] = [ToolCall(function=self.function_call).for_template()]
        if self.tool_call_id:
            turn["tool_call_id"] = self.tool_call_id
        return turn

    def text(self) -> str:
        """Return what the message says as one text, without its reasoning."""
        text = self.content if isinstance(self.content, str) else self._text_of_parts("text", "refusal")
        if not text and self.audio is not None:
            text = self.audio.transcript or ""
        return text or self.refusal or ""

    def _text_of_parts(self, *types: str) -> str:
        if not isinstance(self.content, list):
            return ""
        return "\n".join(part.words() for part in self.content if part.type in types)
