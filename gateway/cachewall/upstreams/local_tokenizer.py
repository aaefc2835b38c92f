"""Counting tokens with a tokenizer that the operator has configured. All of this blocks, so run it on a thread."""

import json
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from cachewall.config.problems import SetupError
from cachewall.dialects.plain_chat import PlainChat, flat_text, framing_tokens
from cachewall_wire.chat_template import ChatTemplate
from cachewall_wire.tokenizer import TokenizerFile


class LocalTokenizer:
    """A `tokenizer.json`, with the chat template from the same folder if there is one."""

    def __init__(self, path: Path) -> None:
        tokenizer_path = path
        if path.is_dir():
            tokenizer_path = path / "tokenizer.json"
        config_path = tokenizer_path.with_name("tokenizer_config.json")
        try:
            self._tokenizer = TokenizerFile(tokenizer_path)
            config = {}
            if config_path.exists():
                config = json.loads(config_path.read_bytes())
            self.template = ChatTemplate.load(tokenizer_path.parent, config)
        except (ValueError, OSError) as error:
            raise SetupError(f"the tokenizer {path} cannot be used: {error}") from error

    def count_text(self, text: str, before: Callable[[int], object] = int, *, special: bool = True) -> int:
        """Count the tokens of a text. With `special`, those that the tokenizer adds around it count too.

        `before` is told the text's size in bytes first, and may raise.
        """
        before(len(text.encode()))
        return len(self._tokenizer.encode(text, add_special=special))

    def count_chat(self, chat: PlainChat, before: Callable[[int], object] = int) -> int:
        """Count the tokens of a chat. Without a template, those around each turn are estimated."""
        if self.template is None:
            return self.count_text(flat_text(chat), before) + framing_tokens(chat)
        return self.count_text(self.template.render(chat.messages, chat.tools), before, special=False)


@lru_cache(maxsize=32)
def tokenizer_at(path: Path) -> LocalTokenizer:
    """Load the tokenizer in a file or a folder, or return the one that was loaded before."""
    return LocalTokenizer(path)
