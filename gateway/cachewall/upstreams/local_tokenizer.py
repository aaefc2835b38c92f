"""Counting with a tokenizer that the operator has configured. All of this blocks, and runs on a thread."""

import json
from functools import lru_cache
from pathlib import Path

from tokenizers import Tokenizer

from cachewall.config.problems import SetupError
from cachewall.dialects.transcript import Transcript, flat_text, framing_tokens
from cachewall_wire.chat_template import ChatTemplate


class LocalTokenizer:
    def __init__(self, path: Path) -> None:
        file = path / "tokenizer.json" if path.is_dir() else path
        settings = file.with_name("tokenizer_config.json")
        try:
            self._tokenizer = Tokenizer.from_file(str(file))
            self.template = ChatTemplate.load(
                file.parent, json.loads(settings.read_bytes()) if settings.exists() else {}
            )
        except Exception as error:  # The library raises nothing narrower.
            raise SetupError(f"cannot read {file}: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def count_text(self, text: str, *, special: bool = True) -> int:
        return len(self._tokenizer.encode_batch_fast([text], add_special_tokens=special)[0])  # which frees the GIL

    def count_chat(self, transcript: Transcript) -> int:
        if self.template is None:
            return self.count_text(flat_text(transcript)) + framing_tokens(transcript)
        return self.count_text(self.template.render(transcript.messages, transcript.tools), special=False)


@lru_cache(maxsize=32)
def tokenizer_at(path: Path) -> LocalTokenizer:
    return LocalTokenizer(path)
