"""Counting with a tokenizer that the operator has configured. All of this blocks, and runs on a thread."""

import json
from functools import lru_cache
from pathlib import Path

from cachewall.config.problems import SetupError
from cachewall.dialects.transcript import Transcript, flat_text, framing_tokens
from cachewall_wire.chat_template import ChatTemplate
from cachewall_wire.tokenizer import TokenizerFile


class LocalTokenizer:
    def __init__(self, path: Path) -> None:
        file = path / "tokenizer.json" if path.is_dir() else path
        settings = file.with_name("tokenizer_config.json")
        try:
            self._tokenizer = TokenizerFile(file)
            self.template = ChatTemplate.load(
                file.parent, json.loads(settings.read_bytes()) if settings.exists() else {}
            )
        except (ValueError, OSError) as error:
            raise SetupError(f"the tokenizer {path} cannot be used: {error}") from error

    def count_text(self, text: str, *, special: bool = True) -> int:
        return len(self._tokenizer.encode(text, add_special=special))

    def count_chat(self, transcript: Transcript) -> int:
        if self.template is None:
            return self.count_text(flat_text(transcript)) + framing_tokens(transcript)
        return self.count_text(self.template.render(transcript.messages, transcript.tools), special=False)


@lru_cache(maxsize=32)
def tokenizer_at(path: Path) -> LocalTokenizer:
    return LocalTokenizer(path)
