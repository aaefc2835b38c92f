"""Counting tokens with a tokenizer that the operator has configured. All of this blocks, so run it on a thread."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import msgspec

from cachewall.config.problems import SetupError
from cachewall.dialects.json_values import Json, object_at
from cachewall.dialects.plain_chat import PlainChat, flat_text, framing_tokens
from cachewall_wire.chat_template import ChatTemplate
from cachewall_wire.large_json.decode import decode_json
from cachewall_wire.tokenizer import TokenizerFile

MakeRoom = Callable[[int], None]  # It is told a text's size in bytes before that is tokenized, and may raise.


class LocalTokenizer:
    """A `tokenizer.json`, with the chat template from the same folder if there is one."""

    def __init__(self, path: Path) -> None:
        tokenizer_path = path
        if path.is_dir():
            tokenizer_path = path / "tokenizer.json"
        try:
            self._tokenizer = TokenizerFile(tokenizer_path)
            self.template = ChatTemplate.load(tokenizer_path.parent, self._tokenizer.settings)
        except ValueError as error:
            raise SetupError(f"the tokenizer {path} cannot be used: {error}") from error

    def count_text(self, text: str, make_room: MakeRoom | None = None, *, special: bool = True) -> int:
        """Count the tokens of a text. With `special`, those that the tokenizer adds around it count too."""
        if make_room:
            make_room(len(text.encode()))
        return len(self._tokenizer.encode(text, add_special=special))

    def count_chat(self, chat: PlainChat, make_room: MakeRoom | None = None) -> int:
        """Count the tokens of a chat. Without a template, those around each turn are estimated."""
        if self.template is None:
            return self.count_text(flat_text(chat), make_room) + framing_tokens(chat)
        source = self.template.source_for(has_tools=bool(chat.tools))
        messages = [_as_engines_render(message, source) for message in chat.messages]
        return self.count_text(self.template.render(messages, chat.tools), make_room, special=False)


def _as_engines_render(message: Json, template_source: str) -> Json:
    """Return a message as an engine hands it to its template: with a role that it knows, and arguments as objects."""
    if message.get("role") == "developer" and "developer" not in template_source:
        message = message | {"role": "system"}
    if message.get("tool_calls"):
        message = message | {"tool_calls": [_with_decoded_arguments(call) for call in message["tool_calls"]]}
    return message


def _with_decoded_arguments(call: Json) -> Json:
    """Return a tool call with its arguments decoded, or as it is if they are not JSON."""
    function = object_at(call, "function")
    text = function.get("arguments")
    if not isinstance(text, str):
        return call
    try:
        arguments: object = decode_json(text.encode() or b"{}")
    except (ValueError, msgspec.DecodeError, RecursionError):
        return call
    return call | {"function": function | {"arguments": arguments}}


@lru_cache(maxsize=32)
def tokenizer_at(path: Path) -> LocalTokenizer:
    """Load the tokenizer in a file or a folder, or return the one that was loaded before."""
    return LocalTokenizer(path)
