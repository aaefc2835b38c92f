"""Text to tokens and back, and the model's chat template."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cachewall_backend.errors import StartupError
from cachewall_backend.model.files import read_json
from cachewall_backend.model.grammar import Grammars
from cachewall_wire.chat_template import ChatTemplate
from cachewall_wire.errors import UnsupportedLibraryError, invalid
from cachewall_wire.tokenizer import TokenizerFile

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        spec = read_json(folder, "tokenizer.json")
        try:
            self._tokenizer = TokenizerFile(folder / "tokenizer.json")
        except (ValueError, UnsupportedLibraryError) as error:
            raise StartupError(str(error)) from error
        self.grammars = Grammars(folder, vocab_size)

        added = self._tokenizer.added
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        to_bytes = _byte_level if "ByteLevel" in json.dumps(spec.get("decoder")) else _sentencepiece
        # Each token's own bytes: a character can be split between two, and log probabilities report them.
        self.token_bytes = [
            added[token].content.encode() if token in added else to_bytes(self._tokenizer.id_to_token(token) or "")
            for token in range(vocab_size)
        ]
        self._longest_token = max(map(len, self.token_bytes))

        settings = read_json(folder, "tokenizer_config.json", required=False)
        try:
            self.template = ChatTemplate.load(folder, settings)
        except ValueError as error:
            raise StartupError(str(error)) from error

    def ids_of(self, tokens: Sequence[str]) -> frozenset[int]:
        return frozenset(number for token in tokens if (number := self._tokenizer.token_to_id(token)) is not None)

    def fewest_tokens(self, text: str) -> int:
        """A lower bound that costs nothing, for refusing a huge text without tokenizing it."""
        return len(text) // self._longest_token

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        return self._tokenizer.encode(text, add_special=add_special)

    def render_chat(
        self, messages: Sequence[dict[str, Any]], tools: Sequence[object] = (), *, add_generation_prompt: bool = True
    ) -> str:
        if self.template is None:
            raise invalid("This model has no chat template. Use /v1/completions.", "messages")
        return self.template.render(messages, tools, add_generation_prompt=add_generation_prompt)


# Byte-level vocabularies spell a visible byte as itself, and the others as code points from 256 on.
_HIDDEN_BYTES = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
_UNHIDE = {256 + rank: byte for rank, byte in enumerate(_HIDDEN_BYTES)}


def _byte_level(piece: str) -> bytes:
    return piece.translate(_UNHIDE).encode("latin-1", "replace")


def _sentencepiece(piece: str) -> bytes:
    if fallback := _BYTE_FALLBACK.fullmatch(piece):
        return bytes.fromhex(fallback[1])
    return piece.replace("\u2581", " ").encode()
